"""The interface that every kind of segment has."""

import abc
import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import ClassVar

from weighthost._common import render
from weighthost._common.closing import Closing
from weighthost._protocol.manifest import Kind
from weighthost._protocol.names import CPU
from weighthost._protocol.record import record
from weighthost._segments import cuda
from weighthost._segments.cuda import Gpu
from weighthost.errors import OutOfMemoryError, UsageError

# Writes the source's bytes into the buffer that it is given, all of it.
Read = Callable[[memoryview], None]

# What a thread fills of host memory at once. More would fall out of the processor's cache.
FILL_BYTES = 5 << 20


@record
class Handle:
    """What another process needs to map a segment. The memory lives while `fd` does."""

    size: int
    fd: int
    token: bytes = b""


@record
class GpuSegment:
    """A segment that is being filled, by copies to `address`.

    `export()` gives a handle whose descriptor is the caller's. It does not wait for the copies.
    """

    export: Callable[[], Handle]
    gpu: Gpu
    address: int

    def put(self, offset: int, source: int, size: int, stream: int | None) -> None:
        """Queue a copy from pinned memory."""
        cuda.call("cuMemcpyHtoDAsync_v2", self.address + offset, source, size, stream)


@record
class HostSegment:
    """A memfd that is being filled. Several threads may call `fill(offset, size, read)`.

    `export()` seals the memfd, and gives a handle whose descriptor is the caller's. Until then, a
    mapped one can also be written at `address`, where `fill` has allocated the pages.
    """

    export: Callable[[], Handle]
    fill: Callable[[int, int, Read], None]
    address: int = 0


WritableSegment = GpuSegment | HostSegment


class SegmentKind(Closing):
    """One kind of segment on one device. Owns what it creates and maps, until `close()`."""

    name: ClassVar[Kind]
    gpu: Gpu | None
    unit: int  # A segment's size is a multiple of this.

    def __init__(self) -> None:
        self._owned = ExitStack()

    @abc.abstractmethod
    def free_bytes(self) -> int:
        """How much more can be created."""

    @abc.abstractmethod
    def total_bytes(self) -> int:
        """The device's size."""

    def rounded(self, size: int) -> int:
        """What a segment for `size` bytes takes."""
        return round_up(max(size, 1), self.unit)

    @abc.abstractmethod
    def create(self, size: int) -> WritableSegment:
        """A new segment of at least `size` bytes."""

    @abc.abstractmethod
    def map(self, handle: Handle) -> int:
        """Map a segment and return its address. Except with ipc, no write reaches the segment."""

    @abc.abstractmethod
    def read(self, address: int, buffer: memoryview) -> None:
        """Copy mapped memory into all of `buffer`."""

    def remap(self, address: int, old: Handle, new: Handle) -> None:
        """Map `new` in place of `old`, which has the same size. Nothing may be reading `old`."""
        raise UsageError(f"{self.name} segments cannot keep their addresses")

    def unmap(self, address: int, size: int) -> None:
        """Let go of a mapped segment's memory, and keep its addresses for `map_at`."""
        raise UsageError(f"{self.name} segments cannot keep their addresses")

    def map_at(self, address: int, handle: Handle) -> None:
        """Map a segment where one of the same size was unmapped."""
        raise UsageError(f"{self.name} segments cannot keep their addresses")

    def open_to_peers(self, address: int, size: int) -> None:
        """Let other GPUs read a mapped segment, and its successors, as torch assumes they can."""

    def make_own(self, address: int, size: int) -> None:
        """Put a writable copy in place of a mapped segment. Nothing may be reading the segment."""
        raise UsageError(f"{self.name} segments cannot keep their addresses")

    def check(self) -> None:
        """Raise if what was mapped has ceased to exist."""

    def no_room(self, name: str, needed: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"there is not enough memory on {self.gpu or CPU} for {name}: it needs "
            f"{render.size(needed)}, and {render.size(self.free_bytes())} is free; unload another "
            "model, or stop what else is using that memory"
        )

    def check_room(self, name: str, needed: int) -> None:
        if needed and needed > self.free_bytes():
            raise self.no_room(name, needed)

    @contextmanager
    def explaining_no_room(self, name: str, needed: int) -> Iterator[None]:
        """If the block runs out of memory, free this kind's segments and raise `no_room`."""
        try:
            yield
        except OutOfMemoryError:
            if self.gpu:
                with suppress(OutOfMemoryError):  # With no room for a context, nothing is queued.
                    self.gpu.release("cuCtxSynchronize")
            self.close()  # So that the message does not count what this attempt took.
            raise self.no_room(name, needed) from None

    def close(self) -> None:
        self._owned.close()


class GpuKind(SegmentKind):
    """What the two CUDA kinds have in common."""

    gpu: Gpu

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu

    def free_bytes(self) -> int:
        try:
            with self.gpu.current():
                return cuda.fetch("cuMemGetInfo_v2", ctypes.c_size_t())
        except OutOfMemoryError:
            return 0  # There is not even room for the context that would tell.

    def total_bytes(self) -> int:
        return self.gpu.total_bytes()

    def read(self, address: int, buffer: memoryview) -> None:
        with self.gpu.current():
            cuda.call("cuMemcpyDtoH_v2", address_of(buffer), address, len(buffer))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
