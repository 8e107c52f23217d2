"""Moving a GPU's segments into host memory, and back. The calling thread has the GPU's context."""

import contextlib
import fcntl
import os
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

from weighthost._segments import cuda
from weighthost._segments.base import Handle, WritableSegment
from weighthost._segments.memfd import FIXED_SIZE, Memfd, new_memfd
from weighthost._segments.spans import THREADS
from weighthost._segments.vmm import Vmm
from weighthostd.loader.copies.copying import Copier
from weighthostd.loader.copies.host_copy import HostCopy
from weighthostd.loader.copies.mapped import to_read_once

# Unlike F_SEAL_WRITE, this leaves the loader its pinned mapping. No client gets a parked segment.
_F_SEAL_FUTURE_WRITE = 0x10  # Linux 5.1 and later

# Small enough that all threads work on the first pieces, for which the bus waits.
_ALLOCATED_BYTES = 16 << 20

# Cores are left for the thread that pins, and the one that waits for the bus.
_ALLOCATORS = max(1, THREADS - 2)

# A copy engine serves another process only once its queue is empty. A context's restore makes over
# a hundred small copies: beside 14 GB that are queued at once, it takes 0.2 s longer.
_TURN_BYTES = 16 << 20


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
    with ExitStack() as owned:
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
            allocations = [
                allocators.submit(
                    each.copy.allocate, at, min(_ALLOCATED_BYTES, each.copy.size - at)
                )
                for at in range(0, each.copy.size, _ALLOCATED_BYTES)
            ]
            queued.append(pinner.submit(_copy_out, each.address, each.copy, allocations, stream))
        for each, last_event in zip(leaving, queued, strict=True):
            cuda.wait_for(event := last_event.result())
            cuda.call("cuEventDestroy_v2", event)
            each.kind.close()
            with contextlib.suppress(OSError):  # The seals only guard against a fault of ours.
                fcntl.fcntl(each.memfd, fcntl.F_ADD_SEALS, FIXED_SIZE | _F_SEAL_FUTURE_WRITE)
            yield Handle(each.copy.size, each.memfd), each.copy


def _copy_out(source: int, copy: HostCopy, allocations: Sequence[Future[None]], stream: int) -> int:
    """Queue the copies, and return the event that follows them."""
    for offset, size in copy.pieces():
        for each in allocations[
            offset // _ALLOCATED_BYTES : -(-(offset + size) // _ALLOCATED_BYTES)
        ]:
            each.result()
        # Into memory that it will not pin, the driver copies through a buffer of its own.
        copy.pin(offset, size)
        cuda.call("cuMemcpyDtoHAsync_v2", copy.address + offset, source + offset, size, stream)
    event = cuda.fetch("cuEventCreate", cuda.EVENT_DISABLE_TIMING)
    cuda.call("cuEventRecord", event, stream)
    return event


def map_if_huge(gpu: cuda.Gpu, memfd: Handle) -> HostCopy | None:
    """Small pages take longer to pin than to copy into buffers that are pinned already."""
    with contextlib.suppress(OSError), ExitStack() as owned:
        copy = owned.enter_context(HostCopy(gpu, memfd.fd, memfd.size, writable=False))
        if copy.ends_in_a_huge_page():
            owned.pop_all()
            return copy
    return None


def unpark_pinned(device: Vmm, copies: Sequence[HostCopy], copier: Copier) -> list[WritableSegment]:
    """With nothing to do meanwhile, wait for each piece, so that others get turns on the bus."""
    writables: list[WritableSegment] = []
    with ThreadPoolExecutor(1) as maker:
        made = maker.map(device.create, [copy.size for copy in copies])
        for writable, copy in zip(made, copies, strict=True):
            target = writable.address
            assert target is not None
            for at in range(0, copy.size, _TURN_BYTES):
                size = min(_TURN_BYTES, copy.size - at)
                cuda.call("cuMemcpyHtoDAsync_v2", target + at, copy.address + at, size, None)
                cuda.call("cuStreamSynchronize", None)
            copier.advance(copy.size)
            writables.append(writable)
    return writables


def unpark(device: Vmm, memfd: Handle, copy: HostCopy | None, copier: Copier) -> WritableSegment:
    """The copies may only be queued, so synchronise the GPU before the segment is exported."""
    writable, sent = device.create(memfd.size), 0
    assert writable.address is not None
    for offset, size in copy.pieces() if copy else ():
        assert copy is not None
        if copy.pin(offset, size):
            target = writable.address + offset
            cuda.call("cuMemcpyHtoDAsync_v2", target, copy.address + offset, size, None)
            sent += size
    copier.advance(sent)
    if rest := memfd.size - sent:
        copier.prepare(device, rest)
        with Memfd() as host:
            copier.copy([(writable, sent, to_read_once(host, memfd).part(sent, rest))])
    return writable
