"""A base and ten fine-tunes

Each fine-tune is a whole checkpoint that differs from the base in every twentieth tensor, which
is 5% of its bytes, and no two change the same tensors. Measured memory is the device's by NVML,
or on the CPU the size of the segments that the daemon holds. A fine-tune's load has to read and
compare both sides. Last, a model that has nothing in common with those is loaded beside them, and
by turns into an empty daemon.
"""

import dataclasses
import time
from collections.abc import Iterator

from benchmarks import clients, meters
from benchmarks.checkpoints import Checkpoint
from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import Worker

PACKAGES = ()

BASE, ALL = "The base", "The base and ten fine-tunes"
MEASURED, REPORTED, LOAD = "Measured memory", "The daemon's figure", "Each whole load"

ALONE, BESIDE = "An unrelated model, alone", "An unrelated model, beside the eleven"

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
            unrelated = _unrelated(run, daemon, worker, base.reseeded(len(tunes) + 1))
    for row, measured, reported, loads in cells:
        record.add(row, MEASURED, "B", [measured])
        record.add(row, REPORTED, "B", [reported])
        record.add(row, LOAD, "s", loads)
    for row, seconds in unrelated:
        record.add(row, LOAD, "s", [seconds])


def _unrelated(
    run: Run, full: Daemon, worker: Worker, contents: Checkpoint
) -> list[tuple[str, float]]:
    samples = []
    with run.written(contents, "unrelated") as file, Daemon(run.device) as empty:
        for _ in run.rounds(seconds=12):
            for row, daemon in ((ALONE, empty), (BESIDE, full)):
                daemon.rest()
                began = time.monotonic()
                common = daemon.client.load(file.path, "unrelated").common_bytes
                samples.append((row, time.monotonic() - began))
                if common:
                    raise AssertionError(f"it has {common} bytes in common with the others")
                worker.call(clients.visit, daemon.socket, "unrelated", contents, run.device)
                daemon.client.unload("unrelated", force=True)
    return samples


def compare(record: Record) -> Iterator[Comparison]:
    yield Comparison("Memory, over the base's", record.ratio(ALL, BASE, MEASURED), at_most=1.6)
    yield Comparison(
        "An unrelated load: times longer beside them", record.ratio(BESIDE, ALONE, LOAD)
    )
