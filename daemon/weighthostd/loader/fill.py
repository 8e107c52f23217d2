"""Making a source's replica on each device: reusing equal segments, and filling the rest."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence

from weighthost._protocol import manifest, messages
from weighthost._protocol.names import CPU
from weighthost._segments import reuse
from weighthost._segments.base import Handle, SegmentKind, writer
from weighthost._segments.huge_pages import HugeMemfd
from weighthost._segments.layout import Plan
from weighthost._segments.manifest_builder import ManifestBuilder, code_of
from weighthost._segments.memfd import Memfd
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.spans import Mapped, Span
from weighthostd.core.jobs import Job, LoadResult
from weighthostd.loader.contents import Code, Contents, Image, Storage
from weighthostd.loader.copies.copying import Copier
from weighthostd.loader.daemon_channel import DaemonChannel
from weighthostd.loader.formats import small_files
from weighthostd.loader.formats.pt2.external_weights import for_hosted_package
from weighthostd.loader.placement import start_context
from weighthostd.loader.prefixes import Hashes, StreamedHashes

Files = Sequence[tuple[str, Span]]


def fill(daemon: DaemonChannel, job: Job, contents: Contents, kinds: Sequence[SegmentKind]) -> None:
    code = sum(each.library.filled_bytes for each in contents.codes)
    total = len(kinds) * (contents.weight_bytes + code)
    with Copier(total, daemon.report, streamed=job.request.is_streamed) as copier:
        for kind in kinds:
            with HugeMemfd() as host:
                _Filler(daemon, job, kind, host, copier).make(contents)


class _Filler:
    def __init__(
        self, daemon: DaemonChannel, job: Job, kind: SegmentKind, host: Memfd, copier: Copier
    ) -> None:
        self._daemon, self._job, self._copier = daemon, job, copier
        self._kind, self._host = kind, host
        self._name = job.request.name
        self._uuid = kind.gpu.uuid if kind.gpu else None

    def make(self, contents: Contents) -> None:
        hashes_of = StreamedHashes if self._job.request.is_streamed else Hashes
        kind, hashes = self._kind, hashes_of(contents)
        update = self._job.update and not contents.codes
        with (
            self._borrow(hashes, update) as reusable,
            ManifestBuilder(kind, reusable) as builder,
        ):
            current = reusable.current
            package = current if update and current and current.runners else None
            if package:
                contents = for_hosted_package(self._name, contents, package, reusable, self._host)
                hashes = hashes_of(contents)
            # A runner knows its constants by their indices, so their order has to stay.
            views = contents.views
            views = views if package or contents.codes else (*reuse.in_order_of(current, views),)

            def equal(storage: Storage, index: int, offset: int) -> bool:
                theirs = Mapped(*reusable.map(index), reusable.parts[index].size)
                return self._copier.equal(storage.span, theirs.part(offset, storage.size))

            # Before `_reserve`, which closes the current version's files.
            small = self._files(small_files.for_version(contents, reusable), builder)
            likely = (
                hashes if reusable.parts else {}
            )  # With nothing to compare, none is needed yet.
            plans, tensors = reuse.arrange(views, current, reusable.parts, kind.name, likely, equal)
            self._reserve(contents, plans, reusable, code_of(package) if package else set())
            for plan, made in zip(plans, self._fill(plans, hashes), strict=True):
                builder.add_segment(plan, hashes, made)
            runners = builder.current_runners() if package else ()
            configuration = tuple(
                messages.ConfigurationFile(name, span.read()) for name, span in contents.files
            ) or (() if contents.codes else reusable.configuration)
            described = manifest.Manifest(
                self._uuid,
                tuple(builder.segments),
                tensors,
                runners + tuple(self._runner(c, contents.target, builder) for c in contents.codes),
                # A released client writes files by base name, so the top config.json comes last.
                small + builder.add_configuration(configuration),
            )
            loaded = LoadResult(
                device=str(kind.gpu or CPU),
                device_bytes=kind.total_bytes(),
                gpu_uuid=self._uuid,
                handles=kind.name,
                manifest=manifest.MANIFEST.pack(described),
                starts=hashlib.sha256(b"".join(sorted(hashes.values()))).digest(),
                parts=tuple(builder.parts),
                used=manifest.used_bytes(described, len(builder.parts)),
                bytes=contents.weight_bytes + contents.private_bytes,
                shared_bytes=contents.shared_bytes,
                private_bytes=contents.private_bytes,
                tensors=len(tensors),
                segments=len(plans),
                keeps_code=bool(package),
                runners=contents.runners,
                unshared=contents.unshared,
                notes=contents.notes,
                configuration=configuration,
            )
            self._daemon.send(loaded, builder.fds)

    def _borrow(self, hashes: Hashes, update: bool) -> ReusableParts:
        """With a sample first. Only if that finds another model's segments are all hashes sent."""

        def ask(some: Mapping[Storage, bytes]) -> ReusableParts:
            wanted = reuse.wanted(some)
            request = messages.Borrow(self._name, self._uuid, self._kind.name, wanted, update)
            return self._daemon.find_reusable(request, self._kind.gpu)

        reusable = ask(sample := hashes.sample())
        own = {each.descriptor for each in reusable.current.segments} if reusable.current else ()
        others = (part.kind != "file" and at not in own for at, part in enumerate(reusable.parts))
        if len(sample) == len(hashes) or not any(others):
            return reusable
        reusable.close()
        return ask(hashes)

    def _reserve(
        self,
        contents: Contents,
        plans: Sequence[Plan[Storage]],
        reusable: ReusableParts,
        code: set[int],
    ) -> None:
        kind, new = self._kind, [plan for plan in plans if plan.reused is None]
        kept = reusable.keep_only(code | {p.reused for p in plans if p.reused is not None})
        on_device = sum(kind.rounded(p.size) for p in new if not (p.on_host and kind.gpu))
        room = messages.Reserve(self._name, self._uuid, on_device, kind.total_bytes(), kept)
        self._daemon.ask(room, messages.Reserved)
        start_context(kind.gpu)
        on_host = sum(each.library.filled_bytes for each in contents.codes)
        on_host += sum(plan.size for plan in new if plan.on_host)
        for where, needed in ((self._host, on_host), (kind, on_device)):
            if needed and needed > where.free_bytes():
                raise where.no_room(self._name, needed)

    def _fill(self, plans: Sequence[Plan[Storage]], hashes: Hashes) -> list[Handle | None]:
        """A handle for each plan that reuses no segment."""
        new = {index: plan for index, plan in enumerate(plans) if plan.reused is None}
        size = sum(plan.size for plan in new.values())
        with self._kind.explaining_no_room(self._name, size):
            self._copier.prepare(self._kind, size)
            self._copier.advance(0)
            writables = {
                index: (self._host if plan.on_host else self._kind).create(plan.size)
                for index, plan in new.items()
            }
        self._copier.copy(
            (writables[index], offset, source)
            for index, plan in new.items()
            for offset, source in hashes.to_copy(plan.storages)
        )
        spared = (s.size for plan in plans if plan.reused is not None for s in plan.storages)
        self._copier.advance(sum(spared))
        return [writables[index].export() if index in new else None for index in range(len(plans))]

    def _runner(
        self, code: Code, target: manifest.Target | None, builder: ManifestBuilder
    ) -> manifest.Runner:
        return manifest.Runner(
            code.model_name,
            code.route,
            code.library_name,
            builder.add_file(self._image(code.library)),
            self._files(code.files, builder),
            code.constants,
            code.folded,
            code.digest,
            target,
        )

    def _files(self, files: Files, builder: ManifestBuilder) -> tuple[manifest.File, ...]:
        """The files go into one part."""
        if not files:
            return ()
        spans = [span for _, span in files]
        offsets = list(itertools.accumulate((span.size for span in spans), initial=0))
        bundle = Image(offsets[-1], tuple(zip(offsets, spans, strict=False)))
        index = builder.add_file(self._image(bundle))
        return tuple(
            manifest.File(name, index, offset, span.size)
            for (name, span), offset in zip(files, offsets, strict=False)
        )

    def _image(self, image: Image) -> Handle:
        writable = self._host.create_file(image.size)
        self._copier.copy((writable, at, p) for at, p in image.pieces if isinstance(p, Span))
        for offset, piece in image.pieces:
            if not isinstance(piece, Span):
                writable.fill(offset, len(piece), writer(piece))
        return writable.export()
