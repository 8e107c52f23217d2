"""What the two CUDA kinds have in common: filling device memory through pinned buffers."""

import contextlib
import functools
import itertools
import mmap
import threading
from collections.abc import Callable, Iterator
from typing import Self

from weighthost._segments import cuda
from weighthost._segments.base import FILL_BYTES, Draft, Handle, Read, SegmentKind, address_of
from weighthost.errors import OutOfMemoryError, ProtocolError

# A pinned buffer's address and bytes, and the event that ends its last copy.
_Buffer = tuple[int, memoryview, int]

# Of the same pinned memory, one large buffer gives more than two small ones.
_BUFFERS_PER_THREAD = 1


class GpuKind(SegmentKind):
    gpu: cuda.Gpu

    def __init__(self, gpu: cuda.Gpu) -> None:
        super().__init__()
        self.gpu = gpu
        self._copying = False
        self._spare: list[list[_Buffer]] = []
        self._thread = threading.local()

    @classmethod
    def on(cls, gpu: cuda.Gpu | None) -> Self:
        if gpu is None:
            raise ProtocolError(f"a {cls.name} segment cannot belong to a model on the CPU")
        return cls(gpu)

    def free_bytes(self) -> int:
        try:
            return self.gpu.free_bytes()
        except OutOfMemoryError:
            return 0  # There is not even room for the context that would tell.

    def total_bytes(self) -> int:
        return self.gpu.total_bytes()

    def prepare(self, threads: int) -> None:
        with self.gpu.current():
            memory, buffers = self._pinned(threads * _BUFFERS_PER_THREAD * FILL_BYTES), []
            for start in range(0, len(memory), FILL_BYTES):
                event = cuda.fetch("cuEventCreate", cuda.EVENT_DISABLE_TIMING)
                self._owned.callback(self.gpu.release, "cuEventDestroy_v2", event)
                view = memory[start : start + FILL_BYTES]
                buffers.append((address_of(view), view, event))
        self._spare += [buffers[first::threads] for first in range(threads)]

    def _pinned(self, size: int) -> memoryview:
        """In huge pages if there are any, which are pinned much sooner than the driver's own."""
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory = memoryview(pages)
        cuda.call("cuMemHostRegister_v2", address_of(memory), size, 0)
        self._owned.callback(lambda: self.gpu.release("cuMemHostUnregister", address_of(memory)))
        return memory

    def _buffers(self) -> Iterator[_Buffer]:
        """This thread's, in turn. Its own stay in its core's cache."""
        while not hasattr(self._thread, "buffers"):
            try:
                self._thread.buffers = itertools.cycle(self._spare.pop())
            except IndexError:
                self.prepare(1)
            self.gpu.make_current()
        buffers: Iterator[_Buffer] = self._thread.buffers
        return buffers

    def _draft(self, address: int, export: Callable[[], Handle]) -> Draft:
        def finish() -> Handle:
            if self._copying:
                self.gpu.synchronize()
            return export()

        return Draft(functools.partial(self._fill, address), finish, address)

    def _fill(self, address: int, offset: int, size: int, read: Read) -> None:
        self._copying = True
        source, view, event = next(self._buffers())
        cuda.wait_for(event)
        read(view[:size])
        cuda.call("cuMemcpyHtoDAsync_v2", address + offset, source, size, None)
        cuda.call("cuEventRecord", event, None)

    def read(self, address: int, buffer: memoryview) -> None:
        with self.gpu.current():
            cuda.call("cuMemcpyDtoH_v2", address_of(buffer), address, len(buffer))

    def close(self) -> None:
        if self._copying:
            self.gpu.release("cuCtxSynchronize")
        super().close()
