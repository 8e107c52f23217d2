"""Loading a checkpoint from the page cache

A safetensors file in `/dev/shm` is loaded onto the device. The ceiling is a copy from pinned host
memory, or on the CPU a copy on all cores. weighthost's time from first byte to ready is its
loader's own, and the whole command is `weightctl load` against a running daemon. A rival is timed
in a process that has started CUDA and loaded the file before. The fastest one is then timed in a
fresh process, from its start until the tensors are ready.
"""

import time
from collections.abc import Iterator

from benchmarks import contest, rivals
from benchmarks.contest import COMMAND, OURS, RATE
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import Worker

PACKAGES = ()

CEILING = "The ceiling"
FRESH = "The fastest rival in a fresh process"
IMPORTED = "The same, without its imports"


def measure(run: Run, record: Record) -> None:
    file = run.large
    record.notes["Checkpoint"] = str(file.contents)
    contest.load_ours(run, record, file, run.device)
    contest.ceiling(run, record, CEILING, run.device, file.contents.size)
    run.fastest = contest.load_rivals(run, record, file, run.device)
    if run.fastest:
        record.notes["The fastest rival"] = run.fastest[0].name
        for _ in run.rounds(seconds=8):
            began = time.monotonic()
            with Worker(fresh=True) as worker:
                timing = worker.call(rivals.load, *run.fastest, file, run.device)
            record.add(FRESH, COMMAND, "s", [timing.ready - began])
            record.add(IMPORTED, COMMAND, "s", [timing.ready - timing.imported])


def compare(record: Record) -> Iterator[Comparison]:
    yield Comparison("Rate, over the ceiling", record.ratio(OURS, CEILING, RATE), at_least=0.8)
    ahead = record.median(OURS, RATE) / contest.fastest_rate(record)
    yield Comparison("Rate, over the fastest rival's", ahead, at_least=1.2)
    label = "Whole command: times faster than the fastest rival's process"
    yield Comparison(label, record.ratio(FRESH, OURS, COMMAND), at_least=3)
    yield Comparison(f"{label} without its imports", record.ratio(IMPORTED, OURS, COMMAND))
