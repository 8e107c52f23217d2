"""Checking what a publisher has sent, and describing it as a loader would have."""

import asyncio
import os
from collections.abc import Sequence

from weighthost._common import render
from weighthost._protocol import MAX_CONFIGURATION_BYTES
from weighthost._protocol import manifest as manifests
from weighthost._protocol.loading import CONFIGURATION, MAX_SMALL_BYTES
from weighthost._protocol.manifest import Manifest, Part
from weighthost._protocol.messages import ConfigurationFile, Publish
from weighthost._protocol.names import CPU
from weighthost._protocol.reports import RunnerInfo
from weighthost.errors import ProtocolError
from weighthostd.common.job_channel import MAX_FRAME_BYTES
from weighthostd.core.jobs import LoadResult
from weighthostd.core.pool import Pool
from weighthostd.lifecycle.reservations import Reservation
from weighthostd.lifecycle.seals import sealed_size
from weighthostd.memory.budgets import Budgets

# A larger manifest is read on a thread, so as not to hold up other requests.
_SMALL_BYTES = 256 << 10

# A model's configuration, that of its generation, and its small files.
_MOST_CONFIGURED = 2 * MAX_CONFIGURATION_BYTES + MAX_SMALL_BYTES


def publication_of(loaded: LoadResult) -> bytes:
    """What another daemon needs beside the manifest, to host the same replica."""
    return manifests.PUBLICATION.pack(
        manifests.Publication(
            b"", loaded.parts, loaded.unshared, loaded.notes, loaded.private_bytes
        )
    )


async def describe(
    request: Publish, fds: Sequence[int], reservation: Reservation, pool: Pool, budgets: Budgets
) -> LoadResult:
    """The replica that these make. The last holds the Publication, and is not a part of it."""
    size, own_code = sealed_size(fds[-1]), request.own_code
    if size > MAX_FRAME_BYTES:
        raise ProtocolError(f"a publication of {size} bytes is over the limit")
    publication = manifests.PUBLICATION.unpack(os.pread(fds[-1], size, 0))
    packed, parts = publication.manifest, publication.parts
    if size < _SMALL_BYTES:
        manifest = manifests.read_manifest(packed)
    else:
        manifest = await asyncio.to_thread(manifests.MANIFEST.unpack, packed)
    _check_manifest(manifest, parts)
    if not own_code and bool(manifest.runners) != (manifest.gpu_uuid in reservation.packages):
        raise ProtocolError("a publication has the runners that were offered to it, and no others")
    tier = manifest.gpu_uuid or CPU
    device = await budgets.name_of(tier)
    _check_parts(reservation, parts, fds[:-1], pool, tier)
    used, private = manifests.used_bytes(manifest, len(parts)), max(0, publication.private_bytes)
    return LoadResult(
        device=device,
        device_bytes=budgets.totals.get(tier, 0),
        gpu_uuid=manifest.gpu_uuid,
        handles="vmm" if manifest.gpu_uuid else "memfd",
        manifest=packed,
        parts=parts,
        used=used,
        bytes=sum(used) + private,
        shared_bytes=sum(used) - (_written_bytes(manifest) if own_code else 0),
        private_bytes=private,
        tensors=len(manifest.tensors),
        segments=len(manifest.segments),
        keeps_code=bool(manifest.runners) and not own_code,
        runners=tuple(RunnerInfo(render.plain(r.model_name), r.route) for r in manifest.runners),
        unshared=publication.unshared,
        notes=tuple(map(render.plain, publication.notes)),
        configuration=tuple(
            ConfigurationFile(f.name, os.pread(fds[f.descriptor], f.size, f.offset))
            for f in manifest.files
            if f.name in CONFIGURATION
        ),
        shard=request.shard,
    )


def _written_bytes(manifest: Manifest) -> int:
    """The size of the storages that each client of a package copies."""
    constants = (each for runner in manifest.runners for each in runner.constants if each.private)
    tensors = (manifest.tensors[each.tensor] for each in constants)
    return sum(size for _, _, size in {(t.segment, t.offset, t.nbytes) for t in tensors})


def _check_parts(
    reservation: Reservation, parts: Sequence[Part], fds: Sequence[int], pool: Pool, tier: str
) -> None:
    if not len(parts) == len({part.id for part in parts}) == len(fds):
        raise ProtocolError("a publication has one descriptor for each of its different parts")
    needed = 0
    for part, fd in zip(parts, fds, strict=True):
        if entry := pool.get(part.id):
            if reservation not in entry.users or entry.part != part:
                raise ProtocolError("a publication names a part that was not offered to it")
            continue
        if (
            len(part.id) != manifests.PART_ID_BYTES
            or len(part.samples) % manifests.HASH_ENTRY.size
            or part.size < 0
        ):
            raise ProtocolError("a part's id, size or samples are malformed")
        if part.kind != "vmm" and sealed_size(fd) != part.size:
            raise ProtocolError("a part's size is not that of its memfd")
        if part.kind == ("memfd" if tier == CPU else "vmm"):
            needed += part.size
    if needed > reservation.reserved[tier]:
        raise ProtocolError("a publication takes more than was reserved for it")


def _check_manifest(manifest: Manifest, parts: Sequence[Part]) -> None:
    """A mistake here would be a fault in every client."""
    kinds = {"vmm", "memfd", "file"} if manifest.gpu_uuid else {"memfd", "file"}
    # A package may keep all its weights inside its library.
    if not (manifest.segments or manifest.runners) or any(p.kind not in kinds for p in parts):
        raise ProtocolError("a publication has segments: memfds and, on a GPU, vmm ones")
    by_index = dict(enumerate(parts))
    for segment in manifest.segments:
        part = by_index.get(segment.descriptor)
        if part is None or (part.kind, part.size) != (segment.kind, segment.size):
            raise ProtocolError("a segment is not the part that it names")
    for file in (*manifest.files, *(each for runner in manifest.runners for each in runner.files)):
        part = by_index.get(file.descriptor)
        room = part.size if part and part.kind == "file" else -1
        if not 0 <= file.offset <= file.offset + file.size <= room:
            raise ProtocolError(f"the manifest puts {file.name!r} outside its part")
    for runner in manifest.runners:
        library = by_index.get(runner.descriptor)
        known = (0 <= each.tensor < len(manifest.tensors) for each in runner.constants)
        if library is None or library.kind != "file" or not all(known):
            raise ProtocolError("a runner's library or one of its constants is not in the manifest")
    if sum(file.size for file in manifest.files) > _MOST_CONFIGURED:
        raise ProtocolError("a publication's configuration is over the limit")
    sizes = dict(enumerate(segment.size for segment in manifest.segments))
    for tensor in manifest.tensors:
        if not 0 <= tensor.offset <= tensor.offset + tensor.nbytes <= sizes.get(tensor.segment, -1):
            raise ProtocolError(f"the manifest puts {tensor.name!r} outside its segment")
