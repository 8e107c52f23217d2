"""A process's first attach

Each sample is a new process that has imported torch and weighthost, and started CUDA. One at a
time, each gets a runner for the reference model. For weighthost that includes connecting.
"""

import time
from collections.abc import Iterator

import weighthost
from benchmarks import devices, models
from benchmarks.clients import OURS
from benchmarks.daemons import Daemon
from benchmarks.models import Answer, Package
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import Group, each

PACKAGES = ("reference",)

STOCK, TIME = "The stock loader", "Time to a runner"


def measure(run: Run, record: Record) -> None:
    package, turns = run.reference, [OURS, STOCK, OURS] * run.sizes.repeats
    with Daemon(run.device) as daemon, Group(len(turns), fresh=True) as group:
        expected = run.expected
        daemon.client.load(package.path, "reference")
        each(group, _prepare, run.device)
        daemon.rest()
        for row, worker in zip(turns, group, strict=True):
            with record.attempt(row):
                if row == STOCK:
                    seconds, answer = worker.call(models.load_stock, package)
                else:
                    seconds, answer = worker.call(_attach, daemon.socket, package)
                models.check(answer, expected)
                record.add(row, TIME, "s", [seconds])


def _prepare(device: str) -> None:
    """Being in this module, it also makes the worker import weighthost."""
    devices.start(device)


def _attach(socket: str, package: Package) -> tuple[float, Answer]:
    """Seconds to a runner, and what it answers."""
    x = package.example()
    began = devices.finish(package.device)
    with weighthost.attach("reference", socket=socket) as model:
        return time.monotonic() - began, models.answer(model(x))


def compare(record: Record) -> Iterator[Comparison]:
    yield Comparison("Times faster than the stock loader", record.ratio(STOCK, OURS, TIME))
