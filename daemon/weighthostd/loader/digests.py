"""The jobs that take digests of parts, of a version's content, and of a source."""

import array
import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from weighthost._protocol import messages
from weighthost._protocol.manifest import Part, Tensor, read_manifest
from weighthost._segments import hashing
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.spans import Bytes, Span, read
from weighthostd.core import jobs
from weighthostd.core.history import digest_of_files
from weighthostd.loader import dtypes
from weighthostd.loader.contents import View
from weighthostd.loader.daemon_channel import DaemonChannel
from weighthostd.loader.packing import Layout, Unpacked
from weighthostd.loader.placement import find_gpu, start_context

NICENESS = 10

# By dtype: an unsigned integer of its width, and the greatest bits, less the sign, that are no NaN.
_GREATEST = {
    "float64": ("Q", 0x7FF0 << 48),
    "float32": ("I", 0x7F80 << 16),
    "bfloat16": ("H", 0x7F80),
    "float16": ("H", 0x7C00),
    "float8_e5m2": ("B", 0x7C),
    "float8_e4m3fn": ("B", 0x7E),
}
_WITHOUT_SIGN = bytes(range(128)) * 2
# One thread looks for NaN, so looking at every number would take far longer than the digest.
_WINDOWS, _WINDOW_BYTES = 16, 64 << 10


@contextlib.contextmanager
def readable(
    gpu_uuid: str | None, lent: messages.Lent, fds: Sequence[int]
) -> Iterator[list[Bytes]]:
    """Each part's bytes. A memfd is not mapped, since reading a mapping would fill its holes."""
    on_gpu = [part.kind in ("vmm", "ipc") for part in lent.parts]
    gpu = find_gpu(gpu_uuid) if gpu_uuid and any(on_gpu) else None
    start_context(gpu)
    with ReusableParts(lent, fds, gpu) as held:
        yield [
            held.mapped(at) if on_gpu[at] else _on_host(part, fds[at])
            for at, part in enumerate(lent.parts)
        ]


def _on_host(part: Part, fd: int) -> Bytes:
    """A parked segment comes as a memfd, and may be packed."""
    if part.kind == "memfd" and (layout := Layout.of(fd, part.size)).packed:
        return Unpacked(fd, layout, 0, part.size)
    return Span(fd, 0, part.size)


def digest_parts(daemon: DaemonChannel, job: jobs.Digest, fds: Sequence[int]) -> None:
    os.nice(NICENESS)
    with readable(job.gpu_uuid, messages.Lent(None, job.parts), fds) as parts:
        daemon.send(jobs.Done(tuple(hashing.digests(parts))))


def _bytes_of(tensor: Tensor | View, storage: Bytes) -> Bytes:
    size = dtypes.reach(tensor.dtype, tensor.shape, tensor.strides, 0)
    start = tensor.storage_offset * dtypes.width(tensor.dtype) if size else 0
    return storage.part(start, size)


def _has_nan(tensor: Tensor, storage: Bytes) -> bool:
    """Looks at all of a small tensor, and at evenly spread windows of a large one."""
    if tensor.dtype not in _GREATEST:
        return False
    (code, greatest), width = _GREATEST[tensor.dtype], dtypes.width(tensor.dtype)
    harmless = bytes(range(greatest >> 8 * (width - 1)))
    whole = _bytes_of(tensor, storage)
    step = _WINDOW_BYTES * max(1, whole.size // (_WINDOW_BYTES * _WINDOWS))
    for start in range(0, whole.size, step):
        data = read(whole.part(start, min(_WINDOW_BYTES, whole.size - start)))
        tops = data[width - 1 :: width].translate(_WITHOUT_SIGN)
        if tops.translate(None, harmless):  # Rare, so the slow comparison of whole numbers is too.
            data[width - 1 :: width] = tops
            if max(array.array(code, data)) > greatest:
                return True
    return False


def _of_content(
    tensors: Sequence[tuple[Tensor | View, Bytes]], codes: Sequence[tuple[str, bytes]]
) -> bytes:
    """The same wherever the tensors lie, on any device, and whatever file they came from."""
    forms, sources = [], []
    for tensor, storage in tensors:
        forms.append(("tensor", tensor.name, tensor.dtype, tensor.shape, tensor.strides))
        sources.append(_bytes_of(tensor, storage))
    facts: list[object] = [("code", *code) for code in codes]
    facts += zip(forms, hashing.digests(sources), strict=True)
    return hashlib.sha256("\n".join(sorted(map(ascii, facts))).encode()).digest()


def _of_files(files: Iterable[tuple[str, Bytes]]) -> bytes:
    return digest_of_files((name, read(file)) for name, file in files)


def digest_content(daemon: DaemonChannel, job: jobs.DigestContent, fds: Sequence[int]) -> None:
    if job.background:
        os.nice(NICENESS)
    manifest = read_manifest(job.manifest)
    with readable(manifest.gpu_uuid, messages.Lent(job.manifest, job.parts), fds) as parts:
        segments = [parts[segment.descriptor] for segment in manifest.segments]
        tensors = [(t, segments[t.segment].part(t.offset, t.nbytes)) for t in manifest.tensors]
        # A runner with no digest of its code may have weights inside its library.
        codes = [
            (runner.model_name, runner.code or hashing.digests([parts[runner.descriptor]])[0])
            for runner in manifest.runners
        ]
        files = [(f.name, parts[f.descriptor].part(f.offset, f.size)) for f in manifest.files]
        nan = tuple(tensor.name for tensor, storage in tensors if _has_nan(tensor, storage))
        daemon.send(jobs.Done((_of_content(tensors, codes), _of_files(files)), nan=nan))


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
