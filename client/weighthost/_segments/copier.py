"""Filling segments with many bytes, on as many threads as it takes to keep a GPU's bus busy."""

import collections
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from weighthost._common.closing import Closing
from weighthost._segments import staged
from weighthost._segments.base import FILL_BYTES, GpuSegment, HostSegment, WritableSegment, round_up
from weighthost._segments.cuda import Gpu
from weighthost._segments.spans import THREADS, Bytes, pieces

# A thread that reads a streamed source mostly waits for the network.
STREAM_THREADS = 32

# How much of host memory one thread fills before it takes the next task.
_RUN_BYTES = 6 * FILL_BYTES

_REPORT_SECONDS = 0.05

# A loader keeps its lanes for the next job.
_LANES_OF_THE_PROCESS = staged.Lanes()

# Bytes, and the segment and offset that they go to.
_ToHost = tuple[HostSegment, int, Bytes]


class Copier(Closing):
    """`report` hears how many of `total` bytes are done. The caller owns `lanes`."""

    def __init__(
        self,
        total: int = 0,
        report: Callable[[int, int], None] = lambda done, total: None,
        *,
        streamed: bool = False,
        lanes: staged.Lanes = _LANES_OF_THE_PROCESS,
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

    def copy(self, copies: Iterable[tuple[WritableSegment, int, Bytes]]) -> None:
        """Put bytes at an offset in a segment, for each copy. They are there when this returns."""
        to_gpus: dict[Gpu, list[tuple[int, Bytes]]] = collections.defaultdict(list)
        to_host: list[_ToHost] = []
        for segment, offset, source in copies:
            if isinstance(segment, GpuSegment):
                to_gpus[segment.gpu].append((segment.address + offset, source))
            else:
                to_host.append((segment, offset, source))
        for gpu, to_gpu in to_gpus.items():
            self._upload(gpu, staged.batches(to_gpu))
        self._fill(to_host)

    def _upload(self, gpu: Gpu, batches: Sequence[staged.Batch]) -> None:
        shared, counted = iter(batches), 0
        sent: list[int] = []
        with self._lanes.take(gpu, min(self._threads, len(batches))) as lanes:
            working = {self.pool.submit(lane.send, shared, sent) for lane in lanes}
            try:
                while working:
                    ended, working = wait(working, _REPORT_SECONDS, FIRST_EXCEPTION)
                    for each in ended:
                        each.result()
                    new = sent[counted:]
                    counted += len(new)
                    self.advance(sum(new))
            finally:
                collections.deque(shared, maxlen=0)  # After an error, the other threads stop too.
                wait(working)

    def _fill(self, copies: Iterable[_ToHost]) -> None:
        runs: list[list[_ToHost]] = []
        room = 0
        for segment, offset, source in copies:
            for start, piece in pieces(source, self._run_bytes):
                if piece.size > room:
                    runs.append([])
                    room = self._run_bytes
                runs[-1].append((segment, offset + start, piece))
                room -= piece.size
        for copied in self.pool.map(self._fill_run, runs):
            self.advance(copied)

    def _fill_run(self, run: Sequence[_ToHost]) -> int:
        for segment, offset, source in run:
            for start, piece in pieces(source, self._piece_bytes):
                segment.fill(offset + start, piece.size, piece.read_into)
        return sum(source.size for _, _, source in run)

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
