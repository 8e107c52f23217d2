"""Filling segments with many bytes, on as many threads as it takes to keep a GPU's bus busy.

For a GPU, each thread reads into the pinned buffer that was sent longest ago, and sends it. It
gives up the GIL only to read: with a second handover for each buffer, the threads queue for it.
"""

import collections
import contextlib
import mmap
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from weighthost._common.closing import Closing
from weighthost._segments import base, cuda
from weighthost._segments.base import FILL_BYTES, GpuSegment, HostSegment, round_up
from weighthost._segments.spans import THREADS, Bytes, pieces

# A thread that reads a streamed source mostly waits for the network.
STREAM_THREADS = 32

# Buffers that are on the bus while every thread reads. More would leave the processor's cache.
_SPARE_LANES = 4

# With larger buffers, all the threads' together leave the processor's cache. With smaller ones,
# the threads queue for the interpreter.
BUFFER_BYTES = 4 << 20

# How much of host memory one thread fills before it takes the next task.
_RUN_BYTES = 6 * FILL_BYTES

_REPORT_SECONDS = 0.05

T = TypeVar("T")

# One task's pieces: each one's segment, its offset there, its offset in a buffer, and its bytes.
Batch = list[tuple[T, int, int, Bytes]]


def batches(copies: Iterable[tuple[T, int, Bytes]], limit: int) -> Generator[Batch[T], None, None]:
    batch: Batch[T] = []
    used = 0
    for segment, offset, source in copies:
        for start, piece in pieces(source, limit):
            if used + piece.size > limit:
                yield batch
                batch, used = [], 0
            batch.append((segment, offset + start, used, piece))
            used = round_up(used + piece.size, 64)  # For any dtype that a source converts to.
    if batch:
        yield batch


class Lane:
    """A pinned buffer and a stream, for one thread at a time. `owned` frees them."""

    def __init__(self, gpu: cuda.Gpu, owned: contextlib.ExitStack) -> None:
        # In huge pages if there are any, which are pinned much sooner than the driver's own.
        pages = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.buffer = memoryview(pages)
        self._address = base.address_of(self.buffer)
        with gpu.current():
            self._stream = cuda.fetch("cuStreamCreate", cuda.STREAM_NON_BLOCKING)
            owned.callback(gpu.release, "cuStreamDestroy_v2", self._stream)
            cuda.call("cuMemHostRegister_v2", self._address, BUFFER_BYTES, 0)
            owned.callback(gpu.release, "cuMemHostUnregister", self._address)

    def send(self, batch: Batch[GpuSegment], sent: list[int]) -> None:
        """Read and queue the pieces, and put each one's size into `sent`."""
        self.wait()
        for segment, offset, at, source in batch:
            size = source.size
            source.read_into(self.buffer[at : at + size])
            segment.put(offset, self._address + at, size, self._stream)
            sent.append(size)

    def wait(self) -> None:
        if not cuda.is_done(self._stream):
            cuda.call("cuStreamSynchronize", self._stream)


class Lanes(Closing):
    """Lanes are made when none is idle, and kept, since pinning takes longer than a small copy."""

    def __init__(self) -> None:
        self._idle: dict[cuda.Gpu, list[Lane]] = collections.defaultdict(list)
        self._lock = threading.Lock()
        self._owned = contextlib.ExitStack()

    @contextlib.contextmanager
    def take(self, gpu: cuda.Gpu, count: int) -> Iterator[list[Lane]]:
        with self._lock:
            idle = self._idle[gpu]
            while len(idle) < count:
                idle.append(Lane(gpu, self._owned))
            taken = [idle.pop() for _ in range(count)]
        try:
            yield taken
        finally:
            with self._lock:
                idle.extend(taken)

    def close(self) -> None:
        self._owned.close()
        self._idle.clear()  # Only now, since that unmaps the buffers.


# A loader keeps its lanes for the next job.
_LANES_OF_THE_PROCESS = Lanes()


class Copier(Closing):
    """`report` hears how many of `total` bytes are done. The caller owns `lanes`."""

    def __init__(
        self,
        total: int = 0,
        report: Callable[[int, int], None] = lambda done, total: None,
        *,
        streamed: bool = False,
        lanes: Lanes = _LANES_OF_THE_PROCESS,
    ) -> None:
        self._threads = STREAM_THREADS if streamed else THREADS
        self._run_bytes, self._piece_bytes = _RUN_BYTES, FILL_BYTES
        if streamed:  # Each piece is a request: as large as leaves one for each thread.
            share = round_up(total // STREAM_THREADS, FILL_BYTES)
            self._run_bytes = self._piece_bytes = max(FILL_BYTES, min(share, _RUN_BYTES))
        self.pool = ThreadPoolExecutor(self._threads, "weighthost-copy")
        self._lanes = lanes
        self._done, self._total, self._report, self._reported = 0, total, report, 0.0

    def advance(self, size: int) -> None:
        self._done = min(self._done + size, self._total)
        if time.monotonic() - self._reported >= _REPORT_SECONDS or self._done == self._total:
            self._reported = time.monotonic()
            self._report(self._done, self._total)

    def copy(self, copies: Iterable[tuple[base.WritableSegment, int, Bytes]]) -> None:
        """Put bytes at an offset in a segment, for each copy. They are there when this returns."""
        to_gpus = collections.defaultdict(list)
        to_host = []
        for segment, offset, source in copies:
            if isinstance(segment, GpuSegment):
                to_gpus[segment.gpu].append((segment, offset, source))
            else:
                to_host.append((segment, offset, source))
        for gpu, to_gpu in to_gpus.items():
            self._upload(gpu, to_gpu)
        for copied in self.pool.map(self._fill, batches(to_host, self._run_bytes)):
            self.advance(copied)

    def _upload(self, gpu: cuda.Gpu, copies: list[tuple[GpuSegment, int, Bytes]]) -> None:
        # Cut as they are needed, so that the bus need not wait for that.
        tasks, lock, counted = batches(copies, BUFFER_BYTES), threading.Lock(), 0
        sent: list[int] = []

        def take() -> Batch[GpuSegment]:
            with lock:
                return next(tasks, [])

        def send(queue: collections.deque[Lane]) -> None:
            gpu.make_current()
            while batch := take():
                lane = queue.popleft()  # Never empty: there is a lane for each thread.
                lane.send(batch, sent)
                queue.append(lane)

        buffers = -(-sum(source.size for *_, source in copies) // BUFFER_BYTES)
        with self._lanes.take(gpu, min(buffers, self._threads + _SPARE_LANES)) as lanes:
            queue = collections.deque(lanes)
            working = {self.pool.submit(send, queue) for _ in range(min(buffers, self._threads))}
            try:
                while working:
                    ended, working = wait(working, _REPORT_SECONDS, FIRST_EXCEPTION)
                    for each in ended:
                        each.result()
                    new = sent[counted:]
                    counted += len(new)
                    self.advance(sum(new))
            finally:
                with lock:
                    tasks.close()  # After an error, the other threads stop too.
                wait(working)
                with gpu.current():
                    for lane in lanes:
                        lane.wait()

    def _fill(self, batch: Batch[HostSegment]) -> int:
        for segment, offset, _, source in batch:
            for start, piece in pieces(source, self._piece_bytes):
                segment.fill(offset + start, piece.size, piece.read_into)
        return sum(source.size for *_, source in batch)

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
