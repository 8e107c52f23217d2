"""Moving and comparing many bytes, with as many threads as it takes to keep a GPU's bus busy."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from weighthost._common.closing import Closing
from weighthost._segments.base import FILL_BYTES, SegmentKind, WritableSegment, round_up
from weighthost._segments.spans import THREADS as THREADS
from weighthost._segments.spans import Bytes
from weighthost._segments.spans import pieces as pieces
from weighthost._segments.spans import read as read
from weighthostd.loader.copies import comparing, upload

# A thread that reads a streamed source mostly waits for the network.
STREAM_THREADS = 32

# How much of host memory one thread fills before it takes the next task.
_RUN_BYTES = 6 * FILL_BYTES

_REPORT_SECONDS = 0.05

# Bytes, and the segment and offset that they go to.
Transfer = tuple[WritableSegment, int, Bytes]


class Copier(Closing):
    def __init__(
        self, total: int, report: Callable[[int, int], None], *, streamed: bool = False
    ) -> None:
        self._threads = STREAM_THREADS if streamed else THREADS
        self._run_bytes, self._piece_bytes = _RUN_BYTES, FILL_BYTES
        if streamed:  # Each piece is a request: as large as leaves one for each thread.
            share = round_up(total // STREAM_THREADS, FILL_BYTES)
            self._run_bytes = self._piece_bytes = max(FILL_BYTES, min(share, _RUN_BYTES))
        self._pool = ThreadPoolExecutor(self._threads)
        self._lanes: list[upload.Lane] = []
        self._done, self._total, self._report, self._reported = 0, total, report, 0.0

    def prepare(self, kind: SegmentKind, size: int) -> None:
        """Call this before a copy of `size` bytes to a GPU's segments."""
        count = min(self._threads, 1 + size // upload.BUFFER_BYTES)
        self._lanes = upload.lanes(kind.gpu, count) if kind.gpu else []

    def advance(self, size: int) -> None:
        self._done = min(self._done + size, self._total)
        if time.monotonic() - self._reported >= _REPORT_SECONDS or self._done == self._total:
            self._reported = time.monotonic()
            self._report(self._done, self._total)

    def copy(self, transfers: Iterable[Transfer]) -> None:
        to_gpu, to_host = [], []
        for writable, offset, source in transfers:
            if writable.address is None:
                to_host.append((writable, offset, source))
            else:
                to_gpu.append((writable.address + offset, source))
        self._upload(upload.batches(to_gpu))
        self._fill(to_host)

    def _upload(self, batches: Sequence[upload.Batch]) -> None:
        assert self._lanes or not batches, "prepare() was not called"
        shared, sent, counted = iter(batches), list[int](), 0
        working = {
            self._pool.submit(each.send, shared, sent) for each in self._lanes[: len(batches)]
        }
        while working:
            ended, working = wait(working, _REPORT_SECONDS)
            for each in ended:
                each.result()
            self.advance(sum(new := sent[counted:]))
            counted += len(new)

    def _fill(self, transfers: Iterable[Transfer]) -> None:
        runs: list[list[Transfer]] = [[]]
        size = 0
        for writable, offset, source in transfers:
            for start, piece in pieces(source, self._run_bytes):
                if (size := size + piece.size) > self._run_bytes:
                    runs.append([])
                    size = piece.size
                runs[-1].append((writable, offset + start, piece))
        for copied in self._pool.map(self._copy_run, filter(None, runs)):
            self.advance(copied)

    def _copy_run(self, run: Sequence[Transfer]) -> int:
        for writable, offset, source in run:
            for start, piece in pieces(source, self._piece_bytes):
                writable.fill(offset + start, piece.size, piece.read_into)
        return sum(source.size for _, _, source in run)

    def equal(self, left: Bytes, right: Bytes) -> bool:
        return comparing.equal(left, right, self._pool)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
