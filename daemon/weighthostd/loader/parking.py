"""Moving a GPU's segments into pinned host memory, which the bus reaches directly, and back.

The thread that copies must have the GPU's context.
"""

import contextlib
import fcntl
import mmap
import os
from collections.abc import Generator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from weighthost._segments import cuda
from weighthost._segments.base import GpuSegment, Handle, round_up
from weighthost._segments.copier import Copier
from weighthost._segments.memfd import FIXED_SIZE, Mapping, Memfd, libc, new_memfd
from weighthost._segments.spans import THREADS, Mapped
from weighthost._segments.vmm import Vmm
from weighthost.errors import DeviceError, OutOfMemoryError

# Unlike F_SEAL_WRITE, this leaves the loader its pinned mapping. No client gets a parked segment.
_F_SEAL_FUTURE_WRITE = 0x10  # Linux 5.1 and later

# Cores are left for the thread that pins, and the one that waits for the bus.
_ALLOCATORS = max(1, THREADS - 2)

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


class _Leaving:
    """A mapped segment, and the memfd for its bytes. This closes the segment's descriptor."""

    def __init__(self, gpu: cuda.Gpu, segment: Handle) -> None:
        self.kind = Vmm(gpu)
        self.address = self.kind.map(segment)
        os.close(segment.fd)
        self.memfd = new_memfd("weighthost-parked", segment.size)
        self.copy = HostCopy(gpu, self.memfd, segment.size, writable=True)


def park(
    gpu: cuda.Gpu, segments: Sequence[Handle]
) -> Generator[tuple[Handle, HostCopy], None, None]:
    """Each segment's memfd and its mapping, as soon as this process has let go of the segment.

    This closes the segments' descriptors. Later segments are copied while the caller works: some
    threads allocate host memory, and one pins it and queues the copies.
    """
    with contextlib.ExitStack() as owned:
        stream = cuda.fetch("cuStreamCreate", cuda.STREAM_NON_BLOCKING)
        owned.callback(gpu.release, "cuStreamDestroy_v2", stream)
        allocators = owned.enter_context(ThreadPoolExecutor(_ALLOCATORS))
        pinner = owned.enter_context(ThreadPoolExecutor(1, initializer=gpu.make_current))
        for pool in (allocators, pinner):
            owned.callback(pool.shutdown, wait=False, cancel_futures=True)
        # All mappings first: the kernel makes a new one wait while pages are allocated or pinned.
        leaving = [_Leaving(gpu, segment) for segment in segments]
        queued = []
        for each in leaving:
            allocations = each.copy.start_allocating(allocators)
            queued.append(pinner.submit(each.copy.receive, each.address, allocations, stream))
        for each, last_event in zip(leaving, queued, strict=True):
            event = last_event.result()
            cuda.call("cuEventSynchronize", event)
            cuda.call("cuEventDestroy_v2", event)
            each.kind.close()
            with contextlib.suppress(OSError):  # The seals only guard against a fault of ours.
                fcntl.fcntl(each.memfd, fcntl.F_ADD_SEALS, FIXED_SIZE | _F_SEAL_FUTURE_WRITE)
            yield Handle(each.copy.size, each.memfd), each.copy


def unpark(
    device: Vmm,
    parked: Sequence[tuple[Handle, HostCopy | None]],
    copier: Copier,
    *,
    may_wait: bool = False,
) -> list[GpuSegment]:
    """A new segment for each memfd: by a pinned copy as far as possible, and else a staged one.

    The copies may only be queued, so synchronise the GPU before a segment is exported. `may_wait`
    says that the caller has nothing to do meanwhile.
    """
    in_turns = may_wait and all(copy and copy.pinned == copy.size for _, copy in parked)
    segments = []
    with ThreadPoolExecutor(1) as maker:
        made = maker.map(device.create, [memfd.size for memfd, _ in parked])
        for segment, (memfd, copy) in zip(made, parked, strict=True):
            sent = copy.send(segment.address, in_turns=in_turns) if copy else 0
            copier.advance(sent)
            if sent < memfd.size:
                with Memfd() as host:
                    # Quicker than a first `read`, which moves each page to the kernel's active
                    # list, under a lock. A sequential mapping leaves the pages where they are.
                    address = host.map(memfd)
                    libc.madvise(address, memfd.size, mmap.MADV_SEQUENTIAL)
                    rest = Mapped(host, address + sent, memfd.size - sent)
                    copier.copy([(segment, sent, rest)])
            segments.append(segment)
    return segments
