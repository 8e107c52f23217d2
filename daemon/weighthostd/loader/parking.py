"""Moving a GPU's segments into host memory, and back. The calling thread has the GPU's context."""

import contextlib
import fcntl
import mmap
import os
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from weighthost._segments import cuda
from weighthost._segments.base import GpuSegment, Handle
from weighthost._segments.copier import Copier
from weighthost._segments.memfd import FIXED_SIZE, Memfd, libc, new_memfd
from weighthost._segments.pinned import HostCopy
from weighthost._segments.spans import THREADS, Mapped
from weighthost._segments.vmm import Vmm

# Unlike F_SEAL_WRITE, this leaves the loader its pinned mapping. No client gets a parked segment.
_F_SEAL_FUTURE_WRITE = 0x10  # Linux 5.1 and later

# Cores are left for the thread that pins, and the one that waits for the bus.
_ALLOCATORS = max(1, THREADS - 2)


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
            allocations = each.copy.start_allocating(allocators)
            queued.append(pinner.submit(each.copy.receive, each.address, allocations, stream))
        for each, last_event in zip(leaving, queued, strict=True):
            event = last_event.result()
            cuda.wait_for(event)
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
                    rest = _to_read_once(host, memfd).part(sent, memfd.size - sent)
                    copier.copy([(segment, sent, rest)])
            segments.append(segment)
    return segments


def _to_read_once(host: Memfd, memfd: Handle) -> Mapped:
    """Quicker than `read`, where the pages have only been written so far.

    A first `read` moves each page to the kernel's active list, under a lock for which all threads
    wait. A mapping that is declared sequential leaves them where they are.
    """
    address = host.map(memfd)
    libc.madvise(address, memfd.size, mmap.MADV_SEQUENTIAL)
    return Mapped(host, address, memfd.size)
