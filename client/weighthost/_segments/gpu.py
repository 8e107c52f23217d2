"""What the two CUDA kinds have in common."""

from typing import Self

from weighthost._segments import cuda
from weighthost._segments.base import SegmentKind, address_of
from weighthost.errors import OutOfMemoryError, ProtocolError


class GpuKind(SegmentKind):
    gpu: cuda.Gpu

    def __init__(self, gpu: cuda.Gpu) -> None:
        super().__init__()
        self.gpu = gpu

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

    def read(self, address: int, buffer: memoryview) -> None:
        with self.gpu.current():
            cuda.call("cuMemcpyDtoH_v2", address_of(buffer), address, len(buffer))
