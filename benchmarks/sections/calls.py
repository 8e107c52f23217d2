"""Time per call

One process holds the model both ways and alternates between short bursts of calls, waiting for
the device after each call. The stock loader's model is what `aoti_load_package` returns. Its bare
runner takes and returns flat lists, and shows the least that a call can cost.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import weighthost
from benchmarks import devices
from benchmarks.clients import OURS
from benchmarks.daemons import Daemon
from benchmarks.models import Package
from benchmarks.results import Comparison, Record
from benchmarks.run import Run

PACKAGES = ("reference", "tiny")

STOCK, BARE = "The stock loader", "The stock loader's bare runner"
REFERENCE, TINY = "Reference model", "Tiny model"


def measure(run: Run, record: Record) -> None:
    rounds, burst = 5 * run.sizes.repeats, run.sizes.window_seconds / 10
    with Daemon(run.device) as daemon, run.worker() as worker:
        for column, package in ((REFERENCE, run.reference), (TINY, run.tiny)):
            with record.attempt(column):
                name = daemon.client.load(package.path, column.split()[0].lower()).name
                daemon.rest()
                times = worker.call(_time, daemon.socket, name, package, rounds, burst)
                for row, samples in times.items():
                    record.add(row, column, "s", samples)


def _time(
    socket: str, name: str, package: Package, rounds: int, burst: float
) -> dict[str, list[float]]:
    # Here, since it brings the compiler's imports, which no other worker should have.
    from torch.export.pt2_archive._package import AOTICompiledModel

    x, loader = package.example(), package.stock()
    stock, expected = AOTICompiledModel(loader), loader.run([x])[0]
    with weighthost.attach(name, socket=socket) as shared:
        ways: dict[str, Callable[[], Any]] = {
            OURS: lambda: shared(x),
            STOCK: lambda: stock(x),
            BARE: lambda: loader.run([x])[0],
        }
        times: dict[str, list[float]] = {row: [] for row in ways}
        for _ in range(1 + rounds):
            for row, call in ways.items():
                calls, began = 1, devices.finish(package.device)
                output = call()
                while devices.finish(package.device) - began < burst:
                    calls, output = calls + 1, call()
                times[row].append((time.monotonic() - began) / calls)
                if not torch.equal(output, expected):
                    raise AssertionError(f"{row} gave a wrong answer")
    return {row: samples[1:] for row, samples in times.items()}


def compare(record: Record) -> Iterator[Comparison]:
    for column in (REFERENCE, TINY):
        label = f"{column}: time, over the stock loader's"
        yield Comparison(label, record.ratio(OURS, STOCK, column))
