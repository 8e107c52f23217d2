"""What the two CUDA kinds have in common: filling device memory through pinned buffers."""

import contextlib
import functools
import mmap
import threading
from collections.abc import Callable
from typing import Self

from weighthost._segments import cuda
from weighthost._segments.base import FILL_BYTES, Draft, Handle, Read, SegmentKind, address_of
from weighthost.errors import OutOfMemoryError, ProtocolError

# A pinned buffer's address and bytes, and the event that ends its last copy.
_Buffer = tuple[int, memoryview, int]


class GpuKind(SegmentKind):
    gpu: cuda.Gpu

    def __init__(self, gpu: cuda.Gpu) -> None:
        super().__init__()
        self.gpu = gpu
        self._copying = False
        self._spare: list[_Buffer] = []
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
        # One large buffer for each gives more than two small ones.
        with self.gpu.current():
            memory = self._pinned(threads * FILL_BYTES)
            for start in range(0, len(memory), FILL_BYTES):
                event = cuda.fetch("cuEventCreate", cuda.EVENT_DISABLE_TIMING)
                self._owned.callback(self.gpu.release, "cuEventDestroy_v2", event)
                view = memory[start : start + FILL_BYTES]
                self._spare.append((address_of(view), view, event))

    def _pinned(self, size: int) -> memoryview:
        """In huge pages if there are any, which are pinned much sooner than the driver's own."""
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory = memoryview(pages)
        cuda.call("cuMemHostRegister_v2", address_of(memory), size, 0)
        self._owned.callback(lambda: self.gpu.release("cuMemHostUnregister", address_of(memory)))
        return memory

    def _buffer(self) -> _Buffer:
        """This thread's own."""
        while not hasattr(self._thread, "buffer"):
            try:
                self._thread.buffer = self._spare.pop()
            except IndexError:
                self.prepare(1)
            self.gpu.make_current()
        buffer: _Buffer = self._thread.buffer
        return buffer

    def _draft(self, address: int, export: Callable[[], Handle]) -> Draft:
        def finish() -> Handle:
            if self._copying:
                self.gpu.synchronize()
            return export()

        return Draft(functools.partial(self._fill, address), finish, address)

    def _fill(self, address: int, offset: int, size: int, read: Read) -> None:
        self._copying = True
        source, view, event = self._buffer()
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
