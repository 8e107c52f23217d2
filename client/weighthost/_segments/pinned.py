"""The pinned copy: a GPU segment's bytes in host memory, which the bus reaches directly.

The thread that copies must have the GPU's context.
"""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Executor, Future

from weighthost._segments import cuda
from weighthost._segments.base import Handle, round_up
from weighthost._segments.memfd import Mapping
from weighthost.errors import DeviceError, OutOfMemoryError

# One piece is pinned while the one before is on the bus. Much larger or smaller ones are slower.
_PIECE_BYTES = 64 << 20

# Small enough that all threads work on the first pieces, for which the bus waits.
_ALLOCATED_BYTES = 16 << 20

# A copy engine serves another process only once its queue is empty. A context's restore makes over
# a hundred small copies: beside 14 GB that are queued at once, it takes 0.2 s longer.
_TURN_BYTES = 16 << 20


class HostCopy(Mapping):
    """The first `pinned` bytes stay pinned until `close()`."""

    def __init__(self, gpu: cuda.Gpu, fd: int, size: int, *, writable: bool) -> None:
        super().__init__(fd, size, writable=writable)
        self.pinned = 0
        self._gpu = gpu
        self._flags = 0 if writable else cuda.HOST_REGISTER_READ_ONLY

    def _pieces(self, step: int) -> list[tuple[int, int]]:
        """Each piece's offset and size."""
        return [(at, min(step, self.size - at)) for at in range(0, self.size, step)]

    def pin(self, offset: int, size: int) -> bool:
        """Whether the piece is pinned now. The driver may refuse, and then no later piece is."""
        if offset == self.pinned:
            with contextlib.suppress(DeviceError, OutOfMemoryError):
                cuda.call("cuMemHostRegister_v2", self.address + offset, size, self._flags)
                self.pinned += size
        return offset < self.pinned

    def start_allocating(self, threads: Executor) -> list[Future[None]]:
        return [threads.submit(self.allocate, *piece) for piece in self._pieces(_ALLOCATED_BYTES)]

    def receive(self, source: int, allocations: Sequence[Future[None]], stream: int) -> int:
        """Queue the copies from the GPU, and return the event that follows them."""
        for offset, size in self._pieces(_PIECE_BYTES):
            end = round_up(offset + size, _ALLOCATED_BYTES)
            for each in allocations[offset // _ALLOCATED_BYTES : end // _ALLOCATED_BYTES]:
                each.result()
            # Into memory that it will not pin, the driver copies through a buffer of its own.
            self.pin(offset, size)
            cuda.call("cuMemcpyDtoHAsync_v2", self.address + offset, source + offset, size, stream)
        event = cuda.fetch("cuEventCreate", cuda.EVENT_DISABLE_TIMING)
        cuda.call("cuEventRecord", event, stream)
        return event

    def send(self, target: int, *, in_turns: bool) -> int:
        """Queue the copies to the GPU, as far as the driver pins the memory. Returns how far.

        With `in_turns`, which needs all of it pinned, wait for each, so that others get the bus.
        """
        for offset, size in self._pieces(_TURN_BYTES if in_turns else _PIECE_BYTES):
            if not self.pin(offset, size):
                break
            cuda.call("cuMemcpyHtoDAsync_v2", target + offset, self.address + offset, size, None)
            if in_turns:
                cuda.call("cuStreamSynchronize", None)
        return self.pinned

    def close(self) -> None:
        for offset in range(0, self.pinned, _PIECE_BYTES):
            self._gpu.release("cuMemHostUnregister", self.address + offset)
        self.pinned = 0
        super().close()


def map_if_huge(gpu: cuda.Gpu, memfd: Handle) -> HostCopy | None:
    """Small pages take longer to pin than to copy into buffers that are pinned already."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as owned:
        copy = owned.enter_context(HostCopy(gpu, memfd.fd, memfd.size, writable=False))
        if copy.ends_in_a_huge_page():
            owned.pop_all()
            return copy
    return None
