"""Moving a GPU's segments into pinned host memory, which the bus reaches directly, and back.

The thread that copies must have the GPU's context.
"""

import contextlib
import mmap
import os
from collections.abc import Generator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait

from weighthost._common import linux
from weighthost._common.closing import Closing
from weighthost._segments import cuda
from weighthost._segments.base import GpuSegment, Handle
from weighthost._segments.copier import Copier
from weighthost._segments.memfd import Mapping, Memfd, libc, new_memfd, write_all
from weighthost._segments.spans import THREADS, Mapped
from weighthost._segments.vmm import Vmm
from weighthost.errors import DeviceError, OutOfMemoryError
from weighthostd.loader.packer import Packer, Rows, unpack
from weighthostd.loader.packing import PIECE_BYTES, Layout

# Unlike SEAL_WRITE, this leaves the loader its pinned mapping. No client gets a parked segment.
_SEALS = linux.FIXED_SIZE | linux.SEAL_FUTURE_WRITE

# Cores are left for the thread that pins, and the one that waits for the bus.
_ALLOCATORS = max(1, THREADS - 2)

# Small enough that all threads work on the first pieces, for which the bus waits.
_ALLOCATED_BYTES = 16 << 20

# A copy engine serves another process only once its queue is empty. A context's restore makes over
# a hundred small copies: beside 14 GB that are queued at once, it takes 0.2 s longer.
_TURN_BYTES = 16 << 20


class HostCopy(Mapping):
    """The first `pinned` bytes stay pinned until `close()`."""

    def __init__(self, gpu: cuda.Gpu, fd: int, layout: Layout, *, writable: bool) -> None:
        super().__init__(fd, layout.stored_bytes, writable=writable)
        self.layout, self.pinned = layout, 0
        self._gpu = gpu
        self._flags = 0 if writable else cuda.HOST_REGISTER_READ_ONLY

    def pin(self, start: int) -> bool:
        """Whether the piece is pinned now. The driver may refuse, and then no later piece is."""
        if start == self.pinned:
            size = min(PIECE_BYTES, self.size - start)
            with contextlib.suppress(DeviceError, OutOfMemoryError):
                cuda.call("cuMemHostRegister_v2", self.address + start, size, self._flags)
                self.pinned += size
        return start < self.pinned

    def start_allocating(self, threads: Executor) -> list[Future[None]]:
        starts = range(0, self.size, _ALLOCATED_BYTES)
        sizes = (min(_ALLOCATED_BYTES, self.size - start) for start in starts)
        return [threads.submit(self.allocate, *each) for each in zip(starts, sizes, strict=True)]

    def receive(
        self, source: int, allocations: Sequence[Future[None]], packer: Packer, stream: int
    ) -> int:
        """Queue the copies from the GPU, and return the event that follows them."""
        for start, runs in self.layout.pieces():
            for each in allocations[: (start + PIECE_BYTES) // _ALLOCATED_BYTES]:
                each.result()
            # Into memory that it will not pin, the driver copies through a buffer of its own.
            self.pin(start)
            for run in runs:
                target, stored = self.address + run.at, packer.stored(source, run)
                cuda.call("cuMemcpyDtoHAsync_v2", target, stored, run.stored_bytes, stream)
        wait(allocations)
        return _event_after(stream)

    def send(self, targets: Sequence[GpuSegment], *, in_turns: bool) -> None:
        """Queue the copies to the GPU, as far as the driver pins the memory.

        `targets` take the plain and the packed runs. With `in_turns`, wait for each copy, so that
        others get the bus.
        """
        for start, runs in self.layout.pieces(_TURN_BYTES if in_turns else PIECE_BYTES):
            if not self.pin(start):
                break
            for run in runs:
                if in_turns:
                    cuda.call("cuStreamSynchronize", None)
                targets[run.is_packed].put(
                    run.offset, self.address + run.at, run.stored_bytes, None
                )

    def close(self) -> None:
        for offset in range(0, self.pinned, PIECE_BYTES):
            self._gpu.release("cuMemHostUnregister", self.address + offset)
        self.pinned = 0
        super().close()


def _new_stream(gpu: cuda.Gpu, owned: contextlib.ExitStack) -> int:
    stream = cuda.fetch("cuStreamCreate", cuda.STREAM_NON_BLOCKING)
    owned.callback(gpu.release, "cuStreamDestroy_v2", stream)
    return stream


def _event_after(stream: int | None) -> int:
    event = cuda.fetch("cuEventCreate", cuda.EVENT_DISABLE_TIMING)
    cuda.call("cuEventRecord", event, stream)
    return event


def _await(event: int) -> None:
    cuda.call("cuEventSynchronize", event)
    cuda.call("cuEventDestroy_v2", event)


def map_if_huge(gpu: cuda.Gpu, memfd: Handle) -> HostCopy | None:
    """Small pages take longer to pin than to copy into buffers that are pinned already."""
    layout = Layout.of(memfd.fd, memfd.size)
    with contextlib.suppress(OSError), contextlib.ExitStack() as owned:
        copy = owned.enter_context(HostCopy(gpu, memfd.fd, layout, writable=False))
        if copy.ends_in_a_huge_page():
            owned.pop_all()
            return copy
    return None


class _Leaving:
    """A mapped segment, and the memfd for its bytes. This closes the segment's descriptor."""

    def __init__(self, gpu: cuda.Gpu, segment: Handle, packer: Packer) -> None:
        self.kind = Vmm(gpu)
        self.address = self.kind.map(segment)
        os.close(segment.fd)
        layout = packer.survey(self.address, segment.size)
        self.memfd = new_memfd("weighthost-parked", layout.stored_bytes)
        self.copy = HostCopy(gpu, self.memfd, layout, writable=True)


def park(gpu: cuda.Gpu, segments: Sequence[Handle]) -> Generator[tuple[int, HostCopy], None, None]:
    """Each segment's memfd and its mapping, as soon as this process has let go of the segment.

    This closes the segments' descriptors. Later segments are copied while the caller works: some
    threads allocate host memory, and one pins it and queues the copies.
    """
    with contextlib.ExitStack() as owned:
        stream = _new_stream(gpu, owned)
        packer = owned.enter_context(Packer(gpu, stream))
        allocators = owned.enter_context(ThreadPoolExecutor(_ALLOCATORS))
        pinner = owned.enter_context(ThreadPoolExecutor(1, initializer=gpu.make_current))
        for pool in (allocators, pinner):
            owned.callback(pool.shutdown, wait=False, cancel_futures=True)
        # All mappings first: the kernel makes a new one wait while pages are allocated or pinned.
        leaving = [_Leaving(gpu, segment, packer) for segment in segments]
        queued = []
        for each in leaving:
            allocated = each.copy.start_allocating(allocators)
            queued.append(pinner.submit(each.copy.receive, each.address, allocated, packer, stream))
        for each, last_event in zip(leaving, queued, strict=True):
            _await(last_event.result())
            each.kind.close()
            table = each.copy.layout.table
            write_all(each.memfd, memoryview(table), each.copy.size - len(table))
            with contextlib.suppress(OSError):  # The seals only guard against a fault of ours.
                linux.add_last_seals(each.memfd, _SEALS)
            yield each.memfd, each.copy


class Returns(Closing):
    """Parked segments on their way back.

    The caller's thread keeps the bus busy. Another makes the segments, and lets go of each once
    it is full and unpacked.
    """

    def __init__(self, gpu: cuda.Gpu, copier: Copier) -> None:
        self._gpu, self._copier, self._owned = gpu, copier, contextlib.ExitStack()
        self._unpacking = _new_stream(gpu, self._owned)
        self._helper = ThreadPoolExecutor(1, initializer=gpu.make_current)
        self._finished: list[Future[int]] = []

    def start(self, parked: Sequence[tuple[Handle, HostCopy | None]], *, may_wait: bool) -> None:
        """By a pinned copy as far as possible, and else a staged one.

        Each handle has its segment's size. `may_wait` lets this leave the bus to others.
        """
        in_turns = may_wait and all(copy and copy.pinned for _, copy in parked)
        kinds = [self._owned.enter_context(Vmm(self._gpu)) for _ in parked]
        made = self._helper.map(Vmm.create, kinds, [memfd.size for memfd, _ in parked])
        for kind, segment, (memfd, copy) in zip(kinds, made, parked, strict=True):
            layout = copy.layout if copy else Layout.of(memfd.fd, memfd.size)
            targets = segment, Rows(segment.export, segment.gpu, segment.address)
            if copy:
                copy.send(targets, in_turns=in_turns)
            self._stage(memfd.fd, layout, targets, copy.pinned if copy else 0)
            sent = _event_after(None)
            cuda.call("cuStreamWaitEvent", self._unpacking, sent, 0)
            cuda.call("cuEventDestroy_v2", sent)
            unpack(segment, layout, self._unpacking)
            unpacked = _event_after(self._unpacking)
            self._finished.append(self._helper.submit(_finish, kind, segment, unpacked))

    def _stage(self, fd: int, layout: Layout, targets: Sequence[GpuSegment], start: int) -> None:
        """Copy the chunks from `start` in the memfd on."""
        chunks = [each for each in layout.chunks if each.at >= start]
        self._copier.advance(layout.size - sum(each.stored_bytes for each in chunks))
        if not chunks:
            return
        with Memfd() as host:
            # Quicker than a first `read`, which moves each page to the kernel's active list,
            # under a lock. A sequential mapping leaves the pages where they are.
            whole = Mapped(host, host.map(Handle(layout.stored_bytes, fd)), layout.stored_bytes)
            libc.madvise(whole.address, whole.size, mmap.MADV_SEQUENTIAL)
            self._copier.copy(
                (targets[each.is_packed], each.offset, whole.part(each.at, each.stored_bytes))
                for each in chunks
            )

    def finish(self) -> list[int]:
        """Wait for the segments, and return their descriptors."""
        return [each.result() for each in self._finished]

    def close(self) -> None:
        self._helper.shutdown(cancel_futures=True)
        self._gpu.release("cuCtxSynchronize")
        self._owned.close()


def _finish(kind: Vmm, segment: GpuSegment, unpacked: int) -> int:
    fd = segment.export().fd
    _await(unpacked)
    kind.close()
    return fd
