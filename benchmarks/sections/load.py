"""Loading a checkpoint

The Llama's safetensors file is loaded from memory onto the device. The contestants take turns, each
in a process of its own that has started CUDA and loaded the file before. fastsafetensors has
`nogds=True, bbuf_size_kb=65536`, and InstantTensor `copy=False`: for each, the fastest of four
settings on an H200. `load_file` is so much slower that it gets one turn.

All are timed from before the file is opened until every tensor is on the device. For weighthost
that is a call of `Client.load`, which includes the daemon's work.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import clients, devices
from benchmarks.clients import OURS
from benchmarks.daemons import Daemon
from benchmarks.devices import PLAIN
from benchmarks.results import Comparison, Record
from benchmarks.rivals import FASTSAFETENSORS, INSTANTTENSOR, SAFETENSORS
from benchmarks.run import Run

PACKAGES = ()

COLD = "weighthost, with no loader running"
RATE, TIME = "Rate", "Time"

_RIVALS = FASTSAFETENSORS, INSTANTTENSOR


def measure(run: Run, record: Record) -> None:
    file, device = run.llama, run.device
    size = file.contents.size
    record.notes["The Llama"] = str(file.contents)

    def add(row: str, seconds: float) -> None:
        record.add(row, RATE, "B/s", [size / seconds])
        record.add(row, TIME, "s", [seconds])

    def ours() -> float:
        began = time.monotonic()
        daemon.client.load(file.path, "weights")
        seconds = time.monotonic() - began
        checker.call(clients.visit, daemon.socket, "weights", file.contents, device)
        daemon.client.unload("weights", force=True)
        daemon.rest()
        return seconds

    rivals = [rival for rival in _RIVALS if device in rival.devices]
    with Daemon(device, warm=True) as daemon, run.workers(2 + len(rivals)) as group:
        checker, copier, *others = group
        turns: dict[str, Callable[[], float]] = {
            OURS: ours,
            PLAIN: partial(copier.call, devices.plain_copy, device, size),
        }
        for rival, worker in zip(rivals, others, strict=True):
            turns[rival.name] = partial(worker.call, rival.time, file, device)
            with record.attempt(rival.name):
                turns[rival.name]()  # Warms the library up.
        add(COLD, ours())
        for _ in range(run.sizes.repeats):
            for row, turn in turns.items():
                if row not in record.failures:
                    daemon.await_idle()  # The driver may still be clearing what the last one freed.
                    with record.attempt(row):
                        add(row, turn())
        with record.attempt(SAFETENSORS.name):
            add(SAFETENSORS.name, checker.call(SAFETENSORS.time, file, device))


def compare(record: Record) -> Iterator[Comparison]:
    # A rival that failed might have been the fastest.
    if not any(rival.name in record.failures for rival in _RIVALS):
        fastest = record.most((rival.name for rival in (*_RIVALS, SAFETENSORS)), RATE)
        ahead = record.median(OURS, RATE) / fastest
        yield Comparison("Rate, over the fastest rival's", ahead, at_least=1)
    for rival in _RIVALS:
        yield Comparison(f"Rate, over {rival.name}", record.ratio(OURS, rival.name, RATE))
    yield Comparison("Rate, over a plain copy's", record.ratio(OURS, PLAIN, RATE))
