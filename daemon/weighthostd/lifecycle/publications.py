"""Taking over the parts that a client has filled with `weighthost.publish`."""

import asyncio
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Sequence

from weighthost._common import render
from weighthost._protocol import MAX_CONFIGURATION_BYTES
from weighthost._protocol import manifest as manifests
from weighthost._protocol.loading import CONFIGURATION, MAX_SMALL_BYTES
from weighthost._protocol.manifest import Manifest, Part
from weighthost._protocol.messages import ConfigurationFile, Publish
from weighthost._protocol.names import CPU
from weighthost._protocol.reports import ClientInfo, RunnerInfo
from weighthost._protocol.shards import Shard
from weighthost.errors import NameConflictError, ProtocolError, WaitTimeoutError
from weighthostd.common.job_channel import MAX_FRAME_BYTES
from weighthostd.core.gathering import Gathering
from weighthostd.core.history import Version
from weighthostd.core.jobs import LoadResult
from weighthostd.core.pool import Pool
from weighthostd.core.replicas import PUBLISHED_IDENTITY_BYTES, Replica, Source
from weighthostd.lifecycle.loads import Loads
from weighthostd.lifecycle.reservations import Reservation
from weighthostd.lifecycle.seals import sealed_size
from weighthostd.memory.budgets import Budgets
from weighthostd.state.daemon_state import DaemonState

log = logging.getLogger(__name__)

# A larger manifest is read on a thread, so as not to hold up other requests.
_SMALL_BYTES = 256 << 10

# A model's configuration, that of its generation, and its small files.
_MOST_CONFIGURED = 2 * MAX_CONFIGURATION_BYTES + MAX_SMALL_BYTES


class Publications:
    def __init__(self, state: DaemonState, budgets: Budgets, loads: Loads) -> None:
        self._state, self._budgets, self._loads = state, budgets, loads
        self._gatherings: dict[Reservation, Gathering] = {}
        # By name: the gathering that a further rank joins.
        self._open: dict[str, Gathering] = {}

    async def wait_for_load(self, name: str) -> None:
        """A load under way may bring a package, whose code the published weights must keep."""
        while name in self._loads.running:
            await self._state.wait_for_change(name)

    def begin(self, reservation: Reservation, shard: Shard) -> None:
        """From now on, the version fails for all its ranks if this reservation ends."""
        name, reservation.shard = reservation.name, shard
        if (gathering := self._gatherings.get(reservation)) is None:
            gathering = Gathering(name, shard.world_size)
            if shard.world_size > 1:
                if name not in self._open or self._open[name].has_ended:
                    self._open[name] = gathering
                gathering = self._open[name]
            self._gatherings[reservation] = gathering
            reservation.on_close = functools.partial(self._leave, reservation)
        try:
            gathering.join(reservation, shard)
        finally:
            self._state.notify_change(name)

    def _leave(self, reservation: Reservation) -> None:
        reservation.on_close = lambda: None
        (gathering := self._gatherings.pop(reservation)).leave(reservation)
        if self._open.get(gathering.name) is gathering:
            del self._open[gathering.name]
            self._state.notify_change(gathering.name)

    async def take(self, reservation: Reservation, request: Publish, fds: Sequence[int]) -> None:
        """Take over one replica, which is not visible yet."""
        self._gatherings[reservation].check()
        if (shard := request.shard) != reservation.shard:
            raise ProtocolError("Borrow and Publish name the same shard")
        loaded = await _describe(
            reservation, fds, self._state.pool, self._budgets, request.own_code
        )
        loaded = dataclasses.replace(loaded, shard=shard)
        reservation.finished.append(reservation.take(loaded, fds[:-1]))

    async def commit(
        self, reservation: Reservation, request: Publish, publisher: ClientInfo, user: str
    ) -> list[Replica]:
        """Wait for the other ranks. Returns the version's replicas, this rank's first."""
        gathering = self._gatherings[reservation]
        terms = {"user": user, "metadata": json.loads(request.metadata), "stage": request.stage}
        terms |= {"pin": request.pin, "transient": request.transient, "own_code": request.own_code}
        gathering.arrive(reservation.finished, terms)
        try:
            async with asyncio.timeout(request.timeout):
                while gathering.missing and not gathering.has_ended:
                    await self._state.wait_for_change(request.name)
        except TimeoutError:
            if late := render.some([*map(str, gathering.missing)]):
                why = f"rank {late} did not publish within {request.timeout:g} s"
                gathering.fail(WaitTimeoutError, f"{why}; all ranks publish at once, to one daemon")
        if not gathering.has_ended:
            await self.wait_for_load(request.name)
        gathering.check()
        if not gathering.replicas:
            gathering.replicas = self._add(reservation, gathering.results, request, publisher, user)
        return sorted(gathering.replicas, key=lambda r: r.shard.rank != request.shard.rank)

    def _add(
        self,
        reservation: Reservation,
        results: Sequence[LoadResult],
        request: Publish,
        publisher: ClientInfo,
        user: str,
    ) -> list[Replica]:
        name, pool = request.name, self._state.pool
        current = self._state.catalog.ready(name)
        keeps = (_has_the_code_of(r, results[0]) for r in current)
        if current and not request.own_code and not any(keeps):
            raise NameConflictError(
                f"{name} got other code while these weights were being published; publish again"
            )
        source = Source.published_by(publisher, os.urandom(PUBLISHED_IDENTITY_BYTES))
        # Freeing the previous version takes longer than a copy, so it follows the reply.
        before = object()
        pool.hold(before, [id for each in current for id in each.part_ids])
        asyncio.get_running_loop().call_soon(pool.release, before)
        about = Version(source=source.path, user=user, metadata=request.metadata)
        replicas = self._loads.add(
            reservation, source, results, about, request, transient=request.transient
        )
        for each in replicas[0].shards:
            log.info("%s was %s: %s", each, source.path, render.size(each.loaded.bytes))
        return replicas


def publication_of(loaded: LoadResult) -> bytes:
    """What another daemon needs beside the manifest, to host the same replica."""
    facts = loaded.parts, loaded.unshared, loaded.notes, loaded.private_bytes
    return manifests.PUBLICATION.pack(manifests.Publication(b"", *facts))


def _has_the_code_of(current: Replica, published: LoadResult) -> bool:
    """Versions share files only by keeping their code."""
    files = {part.id for part in published.parts if part.kind == "file"}
    if current.loaded.runners and published.runners:
        return not files.isdisjoint(current.part_ids)
    return not (current.loaded.runners or published.runners)


async def _describe(
    reservation: Reservation, fds: Sequence[int], pool: Pool, budgets: Budgets, own_code: bool
) -> LoadResult:
    """The replica that these make. The last holds the Publication, and is not a part of it."""
    if (size := sealed_size(fds[-1])) > MAX_FRAME_BYTES:
        raise ProtocolError(f"a publication of {size} bytes is over the limit")
    publication = manifests.PUBLICATION.unpack(os.pread(fds[-1], size, 0))
    packed, parts = publication.manifest, publication.parts
    manifest = (
        manifests.read_manifest(packed)
        if size < _SMALL_BYTES
        else await asyncio.to_thread(manifests.MANIFEST.unpack, packed)
    )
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
        needed += part.size * (part.kind == ("memfd" if tier == CPU else "vmm"))
    if needed > reservation.reserved[tier]:
        raise ProtocolError("a publication takes more than was reserved for it")


def _check_manifest(manifest: Manifest, parts: Sequence[Part]) -> None:
    """A mistake here would be a fault in every client."""
    kinds = {"vmm", "memfd", "file"} if manifest.gpu_uuid else {"memfd", "file"}
    # A package may keep all its weights inside its library.
    if not (manifest.segments or manifest.runners) or not kinds.issuperset(
        part.kind for part in parts
    ):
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
