"""A new process's first answer

Each sample is a fresh process, timed from the end of `import torch` until the reference model's
output is in host memory. That includes starting CUDA and, for weighthost, importing it. On the
CPU there is no CUDA to start, so only the comparison with the stock loader tells anything.
"""

import dataclasses
from collections.abc import Iterator

from benchmarks import devices, models, starts
from benchmarks.contest import OURS
from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import Group, each, profiled

PACKAGES = ("reference",)

FLOOR, STOCK = "Only starting CUDA and one matrix product", "The stock loader"
TIME = "Time to the first answer"


def measure(run: Run, record: Record) -> None:
    package, repeats = run.reference, run.sizes.repeats
    turns = [OURS, FLOOR] * (repeats + 1) + [STOCK] * repeats
    x = models.answer(dataclasses.replace(package, device="cpu").example())
    with Daemon(run.device) as daemon, Group(len(turns) + 1, fresh=True) as group:
        expected = run.expected
        daemon.client.load(package.path, "reference")
        each(group, devices.ready)
        daemon.rest()
        # First, so that no sample reads CUDA's libraries from the disk.
        record.profiles["A new process's first answer"] = group[-1].call(
            profiled, starts.with_weighthost, package, daemon.socket
        )
        for row, worker in zip(turns, group, strict=False):
            with record.attempt(row):
                if row == FLOOR:
                    seconds, answer = worker.call(starts.one_product, package)
                    models.check(answer, x @ x.T, exact=False)
                else:
                    seconds, answer = (
                        worker.call(starts.with_weighthost, package, daemon.socket)
                        if row == OURS
                        else worker.call(starts.with_stock_loader, package)
                    )
                    models.check(answer, expected)
                record.add(row, TIME, "s", [seconds])


def compare(record: Record) -> Iterator[Comparison]:
    label = "Time, over that of one matrix product's process"
    yield Comparison(label, record.ratio(OURS, FLOOR, TIME), at_most=1.3)
    yield Comparison("Times faster than the stock loader", record.ratio(STOCK, OURS, TIME))
