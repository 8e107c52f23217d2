"""A base and ten fine-tunes

Each fine-tune is a whole checkpoint that differs from the base in every twentieth tensor, which
is 5% of its bytes, and no two change the same tensors. Measured memory is the device's by NVML,
or on the CPU the size of the segments that the daemon holds.
"""

import dataclasses
import time
from collections.abc import Iterator

from benchmarks import clients, meters
from benchmarks.checkpoints import Checkpoint
from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.run import Run

PACKAGES = ()

BASE, ALL = "The base", "The base and ten fine-tunes"
MEASURED, REPORTED, LOAD = "Measured memory", "The daemon's figure", "Each whole load"

_TENSORS, _EVERY = 280, 20


def measure(run: Run, record: Record) -> None:
    base = Checkpoint.of(run.sizes.small, _TENSORS)
    record.notes["Checkpoint"] = str(base)
    tunes = {
        f"tune{at}": dataclasses.replace(
            base, changed=range(at, _TENSORS, _EVERY), changed_seed=at + 1
        )
        for at in range(10)
    }
    with Daemon(run.device) as daemon:

        def used() -> int:
            daemon.rest()
            meters.settle(run.device)
            return meters.device_bytes(run.device, [daemon.process.pid])

        idle = used()
        cells = []
        for row, models in ((BASE, {"base": base}), (ALL, tunes)):
            loads = []
            for name, contents in models.items():
                with run.written(contents, name) as file:
                    began = time.monotonic()
                    daemon.client.load(file.path, name)
                    loads.append(time.monotonic() - began)
            cells.append((row, used() - idle, daemon.client.status().resident_bytes, loads))
        with run.worker() as worker:
            for name, contents in {"base": base, **tunes}.items():
                worker.call(clients.visit, daemon.socket, name, contents, run.device)
    for row, measured, reported, loads in cells:
        record.add(row, MEASURED, "B", [measured])
        record.add(row, REPORTED, "B", [reported])
        record.add(row, LOAD, "s", loads)


def compare(record: Record) -> Iterator[Comparison]:
    yield Comparison("Memory, over the base's", record.ratio(ALL, BASE, MEASURED), at_most=1.6)
