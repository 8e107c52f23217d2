"""Copying many bytes to a GPU: each thread reads into a pinned buffer of its own, and sends it."""

import collections
import contextlib
import mmap
from collections.abc import Iterable, Iterator

from weighthost._segments import cuda
from weighthost._segments.base import address_of, round_up
from weighthost._segments.spans import Bytes

# With larger buffers, all the threads' together leave the processor's cache. With smaller ones,
# the threads queue for the interpreter.
BUFFER_BYTES = 4 << 20

# Enough for any dtype that a source converts to.
_ALIGNMENT = 64

# What fits one buffer: each piece's address on the GPU, its offset in the buffer, and its bytes.
Batch = list[tuple[int, int, Bytes]]


class Lane:
    """A pinned buffer and a stream, which last as long as the process."""

    def __init__(self, gpu: cuda.Gpu) -> None:
        self._gpu = gpu
        # In huge pages if there are any, which are pinned much sooner than the driver's own.
        pages = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self._view = memoryview(pages)
        self._address = address_of(self._view)
        with gpu.current():
            self._stream = cuda.fetch("cuStreamCreate", cuda.STREAM_NON_BLOCKING)
            cuda.call("cuMemHostRegister_v2", self._address, BUFFER_BYTES, 0)

    def send(self, batches: Iterator[Batch], sent: list[int]) -> None:
        """Take batches until none is left. Each piece's size goes into `sent`."""
        self._gpu.make_current()
        view, address, stream = self._view, self._address, self._stream
        try:
            for batch in batches:
                for target, at, source in batch:
                    size = source.size
                    source.read_into(view[at : at + size])
                    cuda.call("cuMemcpyHtoDAsync_v2", target, address + at, size, stream)
                    sent.append(size)
                cuda.call("cuStreamSynchronize", stream)
        finally:
            collections.deque(batches, maxlen=0)  # After an error, the other threads stop too.


_lanes: dict[cuda.Gpu, list[Lane]] = collections.defaultdict(list)


def lanes(gpu: cuda.Gpu, count: int) -> list[Lane]:
    while len(_lanes[gpu]) < count:
        _lanes[gpu].append(Lane(gpu))
    return _lanes[gpu][:count]


def batches(copies: Iterable[tuple[int, Bytes]]) -> list[Batch]:
    """Each copy is an address on the GPU, and the bytes for it."""
    found: list[Batch] = []
    used = BUFFER_BYTES
    for target, source in copies:
        for start in range(0, source.size, BUFFER_BYTES):
            size = min(BUFFER_BYTES, source.size - start)
            if used + size > BUFFER_BYTES:
                found.append([])
                used = 0
            found[-1].append((target + start, used, source.part(start, size)))
            used = round_up(used + size, _ALIGNMENT)
    return found
