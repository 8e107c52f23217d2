"""Loading into host memory

A checkpoint is loaded from the page cache for the CPU, beside `memcpy` on all cores. A load has to
get new pages from the kernel, which costs more than the copy, so `memcpy` is shown both into
memory that is already in use and into new memory. Where `load_file` only maps the file, its
tensors are then cloned.
"""

import ctypes
import mmap
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from benchmarks import contest
from benchmarks.contest import OURS, RATE
from benchmarks.results import Comparison, Record
from benchmarks.run import Run

PACKAGES = ()

USED, NEW = "memcpy into used memory", "memcpy into new memory"


def measure(run: Run, record: Record) -> None:
    file = run.large if run.device == "cpu" else run.small
    record.notes["Checkpoint"] = str(file.contents)
    contest.load_ours(run, record, file, "cpu")
    with record.attempt("memcpy"):
        source = np.ones(file.contents.size, np.uint8)
        for _ in run.rounds(seconds=2):
            with mmap.mmap(-1, source.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
                target = np.frombuffer(memory, np.uint8)
                for row in (NEW, USED):
                    record.add(row, RATE, "B/s", [_copy(target, source)])
                complete = target.min() == 1
                del target
            if not complete:
                raise AssertionError("the copy is incomplete")
        del source
    contest.load_rivals(run, record, file, "cpu")


def _copy(target: NDArray[np.uint8], source: NDArray[np.uint8]) -> float:
    threads = len(os.sched_getaffinity(0))
    share = -(-source.size // threads)

    def copy(at: int) -> None:
        count = min(share, source.size - at)
        ctypes.memmove(target.ctypes.data + at, source.ctypes.data + at, count)

    began = time.monotonic()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy, range(0, source.size, share)))
    return source.size / (time.monotonic() - began)


def compare(record: Record) -> Iterator[Comparison]:
    for row in (USED, NEW):
        yield Comparison(f"Rate, over {row}", record.ratio(OURS, row, RATE))
    ahead = record.median(OURS, RATE) / contest.fastest_rate(record)
    yield Comparison("Rate, over the fastest rival's", ahead)
