"""The jobs that take digests of parts, of a version's content, and of a source."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from weighthost._protocol.manifest import MANIFEST, Part, Tensor
from weighthost._segments import hashing
from weighthost._segments.base import Handle, SegmentKind
from weighthost._segments.ipc import Ipc
from weighthost._segments.memfd import Memfd
from weighthost._segments.spans import Bytes, Mapped, Span, read
from weighthost._segments.vmm import Vmm
from weighthostd.core import jobs
from weighthostd.core.history import digest_of_files
from weighthostd.loader import dtypes
from weighthostd.loader.contents import View
from weighthostd.loader.daemon_channel import DaemonChannel
from weighthostd.loader.placement import find_gpu, start_context

_NICENESS = 10


def _sources(
    kind: SegmentKind, parts: Sequence[Part], fds: Sequence[int], tokens: Mapping[int, bytes]
) -> list[Bytes]:
    """`tokens` are the ipc handles, by the index of their part."""
    return [
        Mapped(kind, kind.map(Handle(part.size, fd, tokens.get(index, b""))), part.size)
        if part.kind in ("vmm", "ipc")
        else Span(fd, 0, part.size)
        for index, (part, fd) in enumerate(zip(parts, fds, strict=True))
    ]


def _kind(gpu_uuid: str | None, parts: Sequence[Part]) -> SegmentKind:
    kind = next((part.kind for part in parts if part.kind in ("vmm", "ipc")), None)
    if kind is None or gpu_uuid is None:
        return Memfd()
    start_context(gpu := find_gpu(gpu_uuid))
    return Vmm(gpu) if kind == "vmm" else Ipc(gpu)


def digest_parts(daemon: DaemonChannel, job: jobs.Digest, fds: Sequence[int]) -> None:
    os.nice(_NICENESS)
    kind = _kind(job.gpu_uuid, job.parts)
    daemon.send(jobs.Done(tuple(hashing.digests(_sources(kind, job.parts, fds, {})))))


def _of_content(
    tensors: Sequence[tuple[Tensor | View, Bytes]],
    codes: Sequence[tuple[str, bytes]],
) -> bytes:
    """The same wherever the tensors lie, on any device, and whatever file they came from."""
    labelled: list[tuple[object, Bytes]] = []
    facts: list[object] = [("code", *code) for code in codes]
    for tensor, storage in tensors:
        size = dtypes.reach(tensor.dtype, tensor.shape, tensor.strides, 0)
        start = tensor.storage_offset * dtypes.width(tensor.dtype) if size else 0
        form = "tensor", tensor.name, tensor.dtype, tensor.shape, tensor.strides
        labelled.append((form, storage.part(start, size)))
    digests = hashing.digests([source for _, source in labelled])
    facts += zip((label for label, _ in labelled), digests, strict=True)
    return hashlib.sha256("\n".join(sorted(map(ascii, facts))).encode()).digest()


def _of_files(files: Iterable[tuple[str, Bytes]]) -> bytes:
    return digest_of_files((name, read(file)) for name, file in files)


def digest_content(daemon: DaemonChannel, job: jobs.DigestContent, fds: Sequence[int]) -> None:
    os.nice(_NICENESS * job.background)
    manifest = MANIFEST.unpack(job.manifest)
    kind = _kind(manifest.gpu_uuid, job.parts)
    parts = _sources(kind, job.parts, fds, {s.descriptor: s.handle for s in manifest.segments})
    segments = [parts[segment.descriptor] for segment in manifest.segments]
    tensors = [(t, segments[t.segment].part(t.offset, t.nbytes)) for t in manifest.tensors]
    # A runner with no digest of its code may have weights inside its library.
    codes = [
        (r.model_name, r.code or hashing.digests([parts[r.descriptor]])[0])
        for r in manifest.runners
    ]
    files = [(f.name, parts[f.descriptor].part(f.offset, f.size)) for f in manifest.files]
    daemon.send(jobs.Done((_of_content(tensors, codes), _of_files(files))))
    kind.close()  # An ipc segment must outlive its mappings.


def digest_source(daemon: DaemonChannel, job: jobs.DigestSource, fds: Sequence[int]) -> None:
    from weighthostd.loader import formats

    contents = formats.read(job.request, fds)
    tensors = [(view, view.storage.span) for view in contents.views]
    codes = [(code.model_name, code.digest) for code in contents.codes]
    files = _of_files(contents.files + contents.small_files)
    daemon.send(jobs.Done((_of_content(tensors, codes), files)))


JOBS: dict[type, Callable[[DaemonChannel, Any, Sequence[int]], None]] = {
    jobs.Digest: digest_parts,
    jobs.DigestContent: digest_content,
    jobs.DigestSource: digest_source,
}
