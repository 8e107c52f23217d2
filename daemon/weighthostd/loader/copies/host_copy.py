"""A GPU segment's copy in host memory, pinned so that the bus reaches it with no other copy."""

import contextlib

from weighthost._segments import cuda
from weighthost._segments.huge_pages import Mapping
from weighthost.errors import DeviceError, OutOfMemoryError

# One piece is pinned while the one before is on the bus. Much larger or smaller ones are slower.
PIECE_BYTES = 64 << 20


class HostCopy(Mapping):
    """The first `pinned` bytes stay pinned until `close()`."""

    def __init__(self, gpu: cuda.Gpu, fd: int, size: int, *, writable: bool) -> None:
        super().__init__(fd, size, writable=writable)
        self.pinned = 0
        self._gpu = gpu
        self._flags = 0 if writable else cuda.HOST_REGISTER_READ_ONLY

    def pieces(self) -> list[tuple[int, int]]:
        """Each piece's offset and size."""
        return [(at, min(PIECE_BYTES, self.size - at)) for at in range(0, self.size, PIECE_BYTES)]

    def pin(self, offset: int, size: int) -> bool:
        """Whether the piece is pinned now. The driver may refuse, and then no later piece is."""
        if offset == self.pinned:
            with contextlib.suppress(DeviceError, OutOfMemoryError):
                cuda.call("cuMemHostRegister_v2", self.address + offset, size, self._flags)
                self.pinned += size
        return offset < self.pinned

    def close(self) -> None:
        for offset in range(0, self.pinned, PIECE_BYTES):
            self._gpu.release("cuMemHostUnregister", self.address + offset)
        self.pinned = 0
        super().close()
