"""Switching between two models

Two Llamas with different weights share a budget, and a client attaches them in turn. The budget
is one model and 1 GiB for the loaders' contexts, or exactly one and a half models. The other
settings are the defaults, except that the loaders stay. The wait is the client's, from `attach`
until it has a `state_dict`. After each switch the client checks every bit, and another process
makes a plain copy of one model's bytes.

The first switch is the one after both models were loaded from their files. It comes when the
daemon has finished its work in the background or, in the row that says so, at once.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from benchmarks import clients, devices
from benchmarks.daemons import Daemon
from benchmarks.devices import PLAIN
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.weights import File, Weights
from benchmarks.workers import Worker

PACKAGES = ()

ONE, ROOMY = "bfloat16, room for one", "bfloat16, room for one and a half"
HALF = "float16, room for one"
FIRST, AT_ONCE, LATER = "the first switch", "the first switch, at once", "a later switch"
WAIT, COPY = "Wait", "The copy alone"

_CONTEXTS_BYTES = 1 << 30


def measure(run: Run, record: Record) -> None:
    record.notes["Each Llama"] = str(run.weights)
    size, repeats = run.weights.size, run.sizes.repeats
    one = size + (_CONTEXTS_BYTES if run.device == "cuda" else size // 10)
    with run.workers(2) as (client, copier):

        def case(name: str, budget: int, files: list[File], firsts: list[str]) -> None:
            with (
                record.attempt(name),
                Daemon(run.device, "--budget", str(budget), warm=True) as daemon,
            ):
                named = dict(zip("ab", files, strict=True))
                pair = _Pair(run, record, daemon, client, copier, named)
                for first in firsts:
                    pair.load()
                    if first != AT_ONCE:
                        pair.visit("b")  # So that no switch is its client's first attach.
                    pair.switch(f"{name}: {first}", "a")
                for model in itertools.islice(itertools.cycle("ba"), repeats):
                    pair.switch(f"{name}: {LATER}", model)

        with run.written(run.weights.reseeded(1)) as second:
            case(ONE, one, [run.llama, second], [*[FIRST] * max(1, repeats // 2), AT_ONCE])
            case(ROOMY, size * 3 // 2, [run.llama, second], [FIRST])
        with contextlib.ExitStack() as owned:
            halves = [Weights.of(run.sizes.llama, torch.float16, seed) for seed in range(2)]
            case(HALF, one, [owned.enter_context(run.written(each)) for each in halves], [FIRST])


@dataclass(frozen=True)
class _Pair:
    run: Run
    record: Record
    daemon: Daemon
    client: Worker
    copier: Worker
    files: Mapping[str, File]

    def load(self) -> None:
        for name in {model.name for model in self.daemon.client.list()}:
            self.daemon.client.unload(name)
        for name, file in self.files.items():
            self.daemon.client.load(file.path, name)

    def visit(self, name: str) -> float:
        """The client's wait. Afterwards the daemon is idle."""
        daemon, contents = self.daemon, self.files[name].contents
        wait = self.client.call(clients.visit, daemon.socket, name, contents, self.run.device)
        daemon.await_no_clients(name)
        daemon.rest()
        return wait

    def switch(self, row: str, name: str) -> None:
        if self.daemon.client.show(name).state != "parked":
            raise AssertionError(f"{name} is not parked, so this would be a mere attach")
        self.record.add(row, WAIT, "s", [self.visit(name)])
        self.record.add(row, COPY, "s", [self.daemon.fill_seconds(name)])
        # Each time, since a shared host's bus changes its rate from one moment to the next.
        plain = self.copier.call(devices.plain_copy, self.run.device, self.run.weights.size)
        self.record.add(row, PLAIN, "s", [plain])


def compare(record: Record) -> Iterator[Comparison]:
    targets = {f"{ONE}: {FIRST}": 2, f"{ONE}: {LATER}": 0.95, f"{ROOMY}: {LATER}": 0.6}
    for row in record.rows(WAIT):
        ratio = record.median(row, WAIT) / record.median(row, PLAIN)
        yield Comparison(f"{row}, over a plain copy", ratio, at_most=targets.get(row))
