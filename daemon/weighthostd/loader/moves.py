"""Jobs on parts that exist: parking segments, bringing them back, and taking their digests."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from weighthost._protocol.manifest import Part
from weighthost._segments.base import Handle, SegmentKind
from weighthost._segments.memfd import Memfd
from weighthost._segments.vmm import Vmm
from weighthost.errors import OutOfMemoryError
from weighthostd import jobs
from weighthostd.loader.contents import Bytes
from weighthostd.loader.copying import THREADS, Copier, pieces
from weighthostd.loader.link import Link
from weighthostd.loader.mapped import Mapped, to_read_once
from weighthostd.loader.placement import find_gpu, start_context
from weighthostd.loader.spans import Span


def _kind(gpu_uuid: str | None) -> SegmentKind:
    if gpu_uuid is None:
        return Memfd()
    start_context(gpu := find_gpu(gpu_uuid))
    return Vmm(gpu)


def _sources(
    kind: SegmentKind, parts: Sequence[Part], descriptors: Sequence[int]
) -> Iterator[Bytes]:
    for part, descriptor in zip(parts, descriptors, strict=True):
        if part.kind == "vmm":
            yield Mapped(kind, kind.map(Handle(part.size, descriptor)), part.size)
        else:
            yield Span(descriptor, 0, part.size)


def move(link: Link, job: jobs.Move, descriptors: Sequence[int]) -> None:
    device, size = _kind(job.gpu_uuid), sum(part.size for part in job.parts)
    target = device if job.back else Memfd(device)
    if size > target.free_bytes():
        raise target.no_room(job.name, size)
    if job.back:
        sources: list[Bytes] = [
            to_read_once(Handle(part.size, descriptor))
            for part, descriptor in zip(job.parts, descriptors, strict=True)
        ]
    else:
        sources = list(_sources(device, job.parts, descriptors))
    with Copier(size, link.report) as copier:
        try:
            copier.prepare(device, size)
            copier.advance(0)
            drafts = [target.create(part.size) for part in job.parts]
        except OutOfMemoryError:
            raise target.no_room(job.name, size) from None
        copier.copy((draft, 0, source) for draft, source in zip(drafts, sources, strict=True))
    link.send(jobs.Done(), [draft.export().descriptor for draft in drafts])


def digest(link: Link, job: jobs.Digest, descriptors: Sequence[int]) -> None:
    """SHA-256 over each 4 MiB, and then over those digests. Stored records rely on this."""

    def of_piece(piece: tuple[int, Bytes]) -> bytes:
        with kind.staging(piece[1].size) as buffer:
            piece[1].read_into(buffer)
            return hashlib.sha256(buffer).digest()

    os.nice(10)
    on_gpu = any(part.kind == "vmm" for part in job.parts)
    kind = _kind(job.gpu_uuid if on_gpu else None)
    with ThreadPoolExecutor(THREADS) as pool:
        digests = tuple(
            hashlib.sha256(b"".join(pool.map(of_piece, pieces(source, 4 << 20)))).digest()
            for source in _sources(kind, job.parts, descriptors)
        )
    link.send(jobs.Done(digests))
