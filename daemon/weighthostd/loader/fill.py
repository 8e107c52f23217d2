"""Making a source's replica on each device: reusing equal segments, and filling the rest."""

from __future__ import annotations

import bisect
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from weighthost._protocol.manifest import MANIFEST, File, Runner, Target, used_bytes
from weighthost._protocol.messages import ConfigurationFile
from weighthost._protocol.names import CPU
from weighthost._segments import layout
from weighthost._segments.base import Handle, SegmentKind
from weighthost._segments.copier import STREAM_THREADS, Copier
from weighthost._segments.hashing import PREFIX_BYTES, prefix_hash
from weighthost._segments.layout import Plan
from weighthost._segments.memfd import HugeMemfd
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.spans import Bytes, InMemory, Mapped, Span, equal, read
from weighthost._segments.writer import ReplicaWriter
from weighthostd.core.jobs import Job, LoadResult
from weighthostd.loader.contents import Code, Contents, Image, Storage
from weighthostd.loader.daemon_channel import DaemonChannel
from weighthostd.loader.formats import small_files
from weighthostd.loader.formats.pt2.external_weights import for_hosted_package
from weighthostd.loader.placement import start_context
from weighthostd.loader.streams import joined


def fill(daemon: DaemonChannel, job: Job, contents: Contents, kinds: Sequence[SegmentKind]) -> None:
    name, total = job.request.name, len(kinds) * (contents.weight_bytes + contents.code_bytes)
    with Copier(total, daemon.report, streamed=job.request.is_streamed) as copier:
        for kind in kinds:
            with HugeMemfd() as host, ReplicaWriter(daemon.ask, name, kind, host) as writer:
                try:
                    daemon.send(_write(writer, copier, job, contents), writer.fds)
                except BaseException:
                    copier.close()  # Its threads may still be in segments that are about to go.
                    raise


def _write(writer: ReplicaWriter, copier: Copier, job: Job, contents: Contents) -> LoadResult:
    kind, streamed = writer.kind, job.request.is_streamed
    hashes = Hashes(contents, streamed=streamed)
    update = job.update and not contents.codes
    offered = _borrow(writer, hashes, update)
    current = offered.current
    package = current if update and current and current.runners else None
    if package:
        contents = for_hosted_package(writer.name, contents, package, offered, writer.host)
        hashes = Hashes(contents, streamed=streamed)
    views: Sequence[layout.Item[Storage]] = contents.views
    if not (package or contents.codes):  # A runner knows its constants by their indices.
        views = layout.in_order_of(current, views)

    def is_equal(storage: Storage, theirs: Mapped) -> bool:
        return equal(storage.span, theirs, copier.pool)

    def fill_segments(plans: Sequence[Plan[Storage]]) -> Iterator[Handle]:
        needed = writer.device_bytes(plans)
        if kind.gpu:
            start_context(kind.gpu)
            kind.check_room(writer.name, needed)
        copier.advance(0)
        writables = list(writer.create(plans, contents.code_bytes))
        with kind.explaining_no_room(writer.name, needed):  # For the pinned buffers.
            copier.copy(
                (writable, offset, source)
                for plan, writable in zip(plans, writables, strict=True)
                for offset, source in joined(plan.storages)
            )
        for plan, writable in zip(plans, writables, strict=True):
            hashes.complete_from(plan, Mapped(writer.kind_for(plan), writable.address, plan.size))
        copied = sum(storage.size for plan in plans for storage in plan.storages)
        copier.advance(contents.weight_bytes - copied)  # What is reused counts as done.
        return (writable.export() for writable in writables)

    # Before `write`, which closes the current version's files.
    small = _bundle(writer, copier, small_files.for_version(contents, offered))
    kept = package.runners if package else ()
    manifest = writer.write(views, hashes, is_equal, fill_segments, kept)
    runners = tuple(_runner(writer, copier, code, contents.target) for code in contents.codes)
    configuration = tuple(ConfigurationFile(name, span.read()) for name, span in contents.files)
    if not (configuration or contents.codes):
        configuration = offered.configuration
    # A released client writes files by base name, so the top config.json comes last.
    files = small + writer.add_configuration(configuration)
    manifest = dataclasses.replace(manifest, runners=manifest.runners + runners, files=files)
    return LoadResult(
        device=str(kind.gpu or CPU),
        device_bytes=kind.total_bytes(),
        gpu_uuid=writer.gpu_uuid,
        handles=kind.name,
        manifest=MANIFEST.pack(manifest),
        starts=hashlib.sha256(b"".join(sorted(hashes.values()))).digest(),
        parts=tuple(writer.parts),
        used=used_bytes(manifest, len(writer.parts)),
        bytes=contents.weight_bytes + contents.private_bytes,
        shared_bytes=contents.shared_bytes,
        private_bytes=contents.private_bytes,
        tensors=len(manifest.tensors),
        segments=len(manifest.segments),
        keeps_code=bool(package),
        runners=contents.runners,
        unshared=contents.unshared,
        notes=contents.notes,
        key=contents.key,
        configuration=configuration,
    )


def _borrow(writer: ReplicaWriter, hashes: Hashes, update: bool) -> ReusableParts:
    """With a sample first. Only if that finds another model's segments are all hashes sent."""
    sample = hashes.sample()
    offered = writer.borrow(layout.wanted(sample), update=update)
    own = {each.descriptor for each in offered.current.segments} if offered.current else ()
    others = (part.kind != "file" and at not in own for at, part in enumerate(offered.parts))
    if len(sample) == len(hashes) or not any(others):
        return offered
    return writer.borrow(layout.wanted(hashes), update=update)


def _runner(writer: ReplicaWriter, copier: Copier, code: Code, target: Target | None) -> Runner:
    return Runner(
        code.model_name,
        code.route,
        code.library_name,
        _add_image(writer, copier, code.library),
        _bundle(writer, copier, code.files),
        code.constants,
        code.folded,
        code.digest,
        target,
    )


def _bundle(
    writer: ReplicaWriter, copier: Copier, files: Sequence[tuple[str, Span]]
) -> tuple[File, ...]:
    """Put the files into one part."""
    if not files:
        return ()
    sources = [span for _, span in files]
    *offsets, size = itertools.accumulate((span.size for span in sources), initial=0)
    index = _add_image(writer, copier, Image(size, tuple(zip(offsets, sources, strict=True))))
    return tuple(
        File(name, index, offset, span.size)
        for (name, span), offset in zip(files, offsets, strict=True)
    )


def _add_image(writer: ReplicaWriter, copier: Copier, image: Image) -> int:
    writable = writer.host.create_file(image.size)
    copier.copy((writable, at, piece) for at, piece in image.pieces if isinstance(piece, Span))
    for offset, piece in image.pieces:
        if not isinstance(piece, Span):
            writable.fill(offset, len(piece), InMemory(piece).read_into)
    return writer.add_file(writable.export())


def _hash(source: Bytes) -> bytes:
    return prefix_hash(source.size, read(source.part(0, min(source.size, PREFIX_BYTES))))


class Hashes(Mapping[Storage, bytes]):
    """Each storage's prefix hash.

    Each read of a `streamed` source is a request, so most of its hashes are taken after the copy.
    """

    def __init__(self, contents: Contents, *, streamed: bool) -> None:
        self._storages = [s for s in dict.fromkeys(v.storage for v in contents.views) if s.size]
        self._known: dict[Storage, bytes] = {}
        self._at_once = 1
        if not streamed:
            self._read(self._storages)

    def __iter__(self) -> Iterator[Storage]:
        return iter(self._storages)

    def __len__(self) -> int:
        return len(self._storages)

    def __getitem__(self, storage: Storage) -> bytes:
        if known := self._known.get(storage):
            return known
        # Ever more at once: a comparison mostly ends at its first storage, or needs them all.
        after = self._storages[self._storages.index(storage) :]
        self._fetch([each for each in after if each not in self._known][: self._at_once])
        self._at_once *= 2
        return self._known[storage]

    def _read(self, storages: Sequence[Storage]) -> None:
        for each in storages:
            self._known[each] = _hash(each.span)

    def _fetch(self, storages: Sequence[Storage]) -> None:
        # Neighbours go to one thread, since they may share a block.
        step = -(-len(storages) // STREAM_THREADS)
        shares = (storages[at : at + step] for at in range(0, len(storages), step))
        with ThreadPoolExecutor(STREAM_THREADS) as pool:
            list(pool.map(self._read, shares))

    def sample(self) -> dict[Storage, bytes]:
        """Enough to find out whether anything hosted is alike: all, or a few, evenly spread."""
        if self._storages and not self._known:
            ends = list(itertools.accumulate(each.size for each in self._storages))
            marks = range(0, ends[-1], -(-ends[-1] // STREAM_THREADS))
            chosen = dict.fromkeys(self._storages[bisect.bisect(ends, mark)] for mark in marks)
            self._fetch(list(chosen))
        return dict(self._known)

    def complete_from(self, plan: Plan[Storage], segment: Mapped) -> None:
        for storage, offset in plan.storages.items():
            if storage.size and storage not in self._known:
                self._known[storage] = _hash(segment.part(offset, storage.size))
