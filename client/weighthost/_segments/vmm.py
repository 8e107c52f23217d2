"""CUDA virtual-memory segments: they live while any process holds or maps their descriptor."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator

from weighthost._segments import cuda
from weighthost._segments.base import GpuKind, GpuSegment, Handle
from weighthost.errors import WeightHostError


class Vmm(GpuKind):
    name = "vmm"
    # The other GPUs that may reach what is mapped.
    _peers: tuple[cuda.Gpu, ...] = ()

    @functools.cached_property
    def _properties(self) -> cuda.AllocationProperties:
        location = cuda.Location(cuda.LOCATION_DEVICE, self.gpu.index)
        flags = cuda.AllocationFlags(gpuDirectRDMACapable=self.gpu.has_rdma)
        return cuda.AllocationProperties(
            cuda.ALLOCATION_PINNED, cuda.HANDLE_POSIX, location, None, flags
        )

    @functools.cached_property
    def unit(self) -> int:  # type: ignore[override]
        # With no context, which would take memory before any room has been made.
        return cuda.fetch(
            "cuMemGetAllocationGranularity", self._properties, cuda.GRANULARITY_RECOMMENDED
        )

    def create(self, size: int) -> GpuSegment:
        size = self.rounded(size)
        with self.gpu.current():
            memory = cuda.fetch("cuMemCreate", size, self._properties, 0)
            self._owned.callback(self.gpu.release, "cuMemRelease", memory)
            address = self._reserve(size)
            self._map(address, memory, size, cuda.ACCESS_READ_WRITE)

        def export() -> Handle:
            fd = ctypes.c_int()
            with self.gpu.current():
                to = ctypes.byref(fd)
                cuda.call("cuMemExportToShareableHandle", to, memory, cuda.HANDLE_POSIX, 0)
            os.set_inheritable(fd.value, False)
            return Handle(size, fd.value)

        return GpuSegment(export, self.gpu, address)

    def map(self, handle: Handle) -> int:
        with self.gpu.current(), _imported(handle) as memory:
            address = self._reserve(handle.size)
            self._map(address, memory, handle.size, cuda.ACCESS_READ)
        return address

    def remap(self, address: int, old: Handle, new: Handle) -> None:
        # Import first: if that fails, `old` may not be importable again either.
        with self.gpu.current(), _imported(new) as memory:
            cuda.call("cuMemUnmap", address, old.size)
            try:
                self._map(address, memory, new.size, cuda.ACCESS_READ)
            except WeightHostError:
                self.gpu.release("cuMemUnmap", address, old.size)
                self.map_at(address, old)
                raise

    def unmap(self, address: int, size: int) -> None:
        with self.gpu.current():
            cuda.call("cuMemUnmap", address, size)

    def map_at(self, address: int, handle: Handle) -> None:
        with self.gpu.current(), _imported(handle) as memory:
            try:
                self._map(address, memory, handle.size, cuda.ACCESS_READ)
            except WeightHostError:
                self.gpu.release("cuMemUnmap", address, handle.size)
                raise

    def open_to_peers(self, address: int, size: int) -> None:
        self._peers = tuple(each for each in cuda.gpus() if each.can_read(self.gpu))
        if self._peers:
            with self.gpu.current():
                self._allow_peers(address, size, cuda.ACCESS_READ)

    def make_own(self, address: int, size: int) -> None:
        with self.gpu.current(), cuda.beside_a_capture(), contextlib.ExitStack() as passing:
            memory = cuda.fetch("cuMemCreate", size, self._properties, 0)
            passing.callback(cuda.call, "cuMemRelease", memory)
            staged = cuda.fetch("cuMemAddressReserve", size, 0, 0, 0)
            passing.callback(cuda.call, "cuMemAddressFree", staged, size)
            self._map(staged, memory, size, cuda.ACCESS_READ_WRITE)
            passing.callback(cuda.call, "cuMemUnmap", staged, size)
            stream = cuda.fetch("cuStreamCreate", cuda.STREAM_NON_BLOCKING)
            passing.callback(cuda.call, "cuStreamDestroy_v2", stream)
            cuda.call("cuMemcpyDtoDAsync_v2", staged, address, size, stream)
            cuda.call("cuStreamSynchronize", stream)
            cuda.call("cuMemUnmap", address, size)
            self._map(address, memory, size, cuda.ACCESS_READ_WRITE)

    def _reserve(self, size: int) -> int:
        address = cuda.fetch("cuMemAddressReserve", size, 0, 0, 0)
        self._owned.callback(self.gpu.release, "cuMemAddressFree", address, size)
        self._owned.callback(self.gpu.release, "cuMemUnmap", address, size)
        return address

    def _map(self, address: int, memory: int, size: int, access: int) -> None:
        cuda.call("cuMemMap", address, size, 0, memory, 0)
        _allow(self.gpu, address, size, access)
        self._allow_peers(address, size, access)

    def _allow_peers(self, address: int, size: int, access: int) -> None:
        for peer in self._peers:
            with contextlib.suppress(WeightHostError):  # A GPU can have only so many peers.
                _allow(peer, address, size, access)


def _allow(gpu: cuda.Gpu, address: int, size: int, access: int) -> None:
    rights = cuda.AccessDescription(cuda.Location(cuda.LOCATION_DEVICE, gpu.index), access)
    cuda.call("cuMemSetAccess", address, size, rights, 1)


@contextlib.contextmanager
def _imported(handle: Handle) -> Iterator[int]:
    """A mapping made in the block keeps the memory by itself."""
    memory = cuda.fetch("cuMemImportFromShareableHandle", handle.fd, cuda.HANDLE_POSIX)
    try:
        yield memory
    finally:
        cuda.call("cuMemRelease", memory)
