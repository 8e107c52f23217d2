"""Loading into host memory

A checkpoint is loaded from the page cache for the CPU, in turns with the rivals and with `memcpy`
on as many threads. A load has to get new pages from the kernel, which costs more than the copy. So
`memcpy` is shown both into memory that is already in use and into new memory. The kernel's limit is
the fastest of three ways to fill a new memfd from memory. Where `load_file` only maps the file, its
tensors are then cloned.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from benchmarks import contest
from benchmarks.contest import OURS, RATE
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from weighthost._segments.memfd import HUGE_BYTES, Mapping, new_memfd
from weighthost._segments.spans import THREADS

PACKAGES = ()

USED, NEW = "memcpy into used memory", "memcpy into new memory"
WRITTEN, SMALL = "A memfd for each thread, by `write`", "A memfd, mapped in small pages"
HUGE = "A memfd, mapped in huge pages"

_PIECE_BYTES = 2 * HUGE_BYTES


def measure(run: Run, record: Record) -> None:
    file = run.large if run.device == "cpu" else run.small
    record.notes["Checkpoint"] = str(file.contents)
    source = np.ones(file.contents.size, np.uint8)

    def fill(row: str) -> None:
        record.add(row, RATE, "B/s", [_fill_memfd(source, row)])

    def copy() -> None:
        with mmap.mmap(-1, source.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
            target = np.frombuffer(memory, np.uint8)
            for row in (NEW, USED):
                move = functools.partial(_move, target.ctypes.data, source)
                record.add(row, RATE, "B/s", [_rate(source.size, move)])
            complete = target.min() == 1
            del target
        if not complete:
            raise AssertionError("the copy is incomplete")

    fills = {row: functools.partial(fill, row) for row in (WRITTEN, SMALL, HUGE)}
    contest.in_turns(run, record, file, "cpu", {"memcpy": copy, **fills})


def _move(target: int, source: NDArray[np.uint8], at: int, count: int) -> None:
    ctypes.memmove(target + at, source.ctypes.data + at, count)


def _rate(size: int, copy: Callable[[int, int], None]) -> float:
    """Each thread copies one share, given by its offset and size."""
    share = -(-size // THREADS // _PIECE_BYTES) * _PIECE_BYTES
    began = time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda at: copy(at, min(share, size - at)), range(0, size, share)))
    return size / (time.monotonic() - began)


def _fill_memfd(source: NDArray[np.uint8], way: str) -> float:
    with contextlib.ExitStack() as owned:
        owned.callback(os.close, fd := new_memfd("benchmark", source.size))
        mapping = owned.enter_context(Mapping(fd, source.size, writable=True))

        def write(at: int, count: int) -> None:
            owned.callback(os.close, own := os.memfd_create("benchmark"))
            if os.write(own, source[at : at + count].data) != count:
                raise AssertionError("a write came short")

        def move(start: int, size: int) -> None:
            for at in range(start, start + size, _PIECE_BYTES):
                count = min(_PIECE_BYTES, start + size - at)
                if way == HUGE:
                    mapping.allocate(at, count)
                _move(mapping.address, source, at, count)

        return _rate(source.size, write if way == WRITTEN else move)


def compare(record: Record) -> Iterator[Comparison]:
    ours = record.median(OURS, RATE)
    used, limit = record.ratio(OURS, USED, RATE), ours / record.most((WRITTEN, SMALL, HUGE), RATE)
    # The target is either of the two, so only the one that is nearer shows it.
    by_limit = limit / 0.9 > used / 0.5
    yield Comparison(f"Rate, over {USED}", used, at_least=None if by_limit else 0.5)
    yield Comparison("Rate, over the kernel's limit", limit, at_least=0.9 if by_limit else None)
    yield Comparison(f"Rate, over {NEW}", record.ratio(OURS, NEW, RATE))
    yield Comparison("Rate, over the fastest rival's", ours / contest.fastest_rate(record))
