"""The staged copy to a GPU: each thread reads into a pinned buffer of its own, and sends it.

Two buffers for each thread, so that it reads while it sends, are slower. So are more threads.
"""

import collections
import contextlib
import mmap
import threading
from collections.abc import Iterable, Iterator

from weighthost._common.closing import Closing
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
    """A pinned buffer and a stream, for one thread at a time. `owned` frees them."""

    def __init__(self, gpu: cuda.Gpu, owned: contextlib.ExitStack) -> None:
        self._gpu = gpu
        # In huge pages if there are any, which are pinned much sooner than the driver's own.
        pages = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.buffer = memoryview(pages)
        self._address = address_of(self.buffer)
        with gpu.current():
            self._stream = cuda.fetch("cuStreamCreate", cuda.STREAM_NON_BLOCKING)
            owned.callback(gpu.release, "cuStreamDestroy_v2", self._stream)
            cuda.call("cuMemHostRegister_v2", self._address, BUFFER_BYTES, 0)
            owned.callback(self._unpin)

    def _unpin(self) -> None:
        self._gpu.release("cuMemHostUnregister", self._address)

    def send(self, batches: Iterator[Batch], sent: list[int]) -> None:
        """Take batches until none is left. Each piece's size goes into `sent`.

        This sets the thread's context, so it is not for a thread that torch uses.
        """
        self._gpu.make_current()
        buffer, address, stream = self.buffer, self._address, self._stream
        for batch in batches:
            for target, at, source in batch:
                size = source.size
                source.read_into(buffer[at : at + size])
                cuda.call("cuMemcpyHtoDAsync_v2", target, address + at, size, stream)
                sent.append(size)
            cuda.call("cuStreamSynchronize", stream)


class Lanes(Closing):
    """Lanes are made when none is idle, and kept, since pinning takes longer than a small copy."""

    def __init__(self) -> None:
        self._idle: dict[cuda.Gpu, list[Lane]] = collections.defaultdict(list)
        self._lock = threading.Lock()
        self._owned = contextlib.ExitStack()

    @contextlib.contextmanager
    def take(self, gpu: cuda.Gpu, count: int) -> Iterator[list[Lane]]:
        with self._lock:
            idle = self._idle[gpu]
            while len(idle) < count:
                idle.append(Lane(gpu, self._owned))
            taken = [idle.pop() for _ in range(count)]
        try:
            yield taken
        finally:
            with self._lock:
                idle.extend(taken)

    def close(self) -> None:
        self._idle.clear()
        self._owned.close()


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
