"""Memory against workers

Workers on the reference model, with their CUDA contexts and with whatever holds the shared copy.
On a GPU the figure is the whole device's memory by NVML, and on the CPU the processes' PSS. Steady
is after every worker has answered. The peak is the most that was seen, every few milliseconds,
while all of them got their weights at once and answered. "Each further worker" is the slope from
the fewest workers to the most.

In the recipe a parent sends its `state_dict` by `torch.multiprocessing`. An AOTI worker then loads
the package and calls `load_constants`, and an eager one assigns the tensors to a module on the
meta device. The AOTI rivals construct the stock loader's runner on a package that is unpacked once
for all of them. With smaller contexts, every worker calls `weighthost.shrink_context()` first.

On a GPU the forms share their workers, and an eager call leaves about 96 MiB in a context. So every
AOTI row but the first is too high by that much for each worker, except with the most workers.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import weighthost
from benchmarks import clients, devices, meters, models
from benchmarks.daemons import Daemon
from benchmarks.models import Answer, Package
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import Group, Worker, each, gather, held

PACKAGES = ("reference",)

FURTHER, BEYOND = "Each further worker", "Beyond the weights"
SMALLER = ", smaller contexts"
_STEADY = "Steady, "
_HOSTS = {
    "shared": "weighthost's daemon",
    "ipc": "weighthost's daemon with `ipc` handles",
    "recipe": "The recipe's parent",
}


@dataclass(frozen=True)
class Form:
    name: str
    weights: str
    eager: bool = False


FORMS = (
    Form("weighthost, AOTI", "shared"),
    Form("weighthost with `ipc` handles, AOTI", "ipc"),
    Form("Private copies, AOTI", "private"),
    Form("The recipe, AOTI", "recipe"),
    Form("weighthost, eager", "shared", eager=True),
    Form("Private copies, eager", "private", eager=True),
    Form("The recipe, eager", "recipe", eager=True),
)


def curve(record: Record, row: str) -> dict[int, float]:
    """Steady bytes, by the number of workers."""
    return {
        int(figure.column.removeprefix(_STEADY)): figure.median
        for figure in record.figures
        if figure.row == row and figure.column.startswith(_STEADY)
    }


class _Stand:
    """Holds the weights in every shared form at once, and counts only the form that is in use."""

    def __init__(self, run: Run, record: Record, daemon: Daemon, parent: Worker) -> None:
        self._run, self._record, self._daemon, self._parent = run, record, daemon, parent
        self._library, self._expected = run.library, run.expected
        self._pids = {"shared": [daemon.process.pid], "recipe": [parent.pid], "private": []}
        self._host_bytes = {"private": 0}
        with self._hosting("shared"):
            self._weights = daemon.client.load(run.reference.path, "shared").bytes
        if run.device == "cuda":
            with record.attempt(_HOSTS["ipc"]), self._hosting("ipc"):
                daemon.client.load(run.reference.path, "ipc", handles="ipc")
        with record.attempt(_HOSTS["recipe"]), self._hosting("recipe"):
            parent.call(_hold_module, run.reference)
        self._idle = self._settled_gpu_bytes()
        self.forms = [form for form in FORMS if form.weights in self._host_bytes]

    def _settled_gpu_bytes(self) -> int:
        self._daemon.rest()
        meters.settle(self._run.device)
        return meters.gpu_bytes() if self._run.device == "cuda" else 0

    @contextlib.contextmanager
    def _hosting(self, weights: str) -> Iterator[None]:
        before = self._settled_gpu_bytes()
        yield
        added = self._host_bytes[weights] = self._settled_gpu_bytes() - before
        if self._run.device == "cuda":
            self._record.add(_HOSTS[weights], BEYOND, "B", [added - self._weights])

    def measure(self, form: Form, group: Group) -> tuple[int, int]:
        """Steady and peak bytes."""
        device = self._run.device

        def used() -> int:
            if device == "cuda":
                return meters.gpu_bytes() - self._idle + self._host_bytes[form.weights]
            pids = [worker.pid for worker in group]
            return meters.proportional_bytes(pids + self._pids[form.weights])

        messages = [
            self._parent.call(clients.share) if form.weights == "recipe" else b"" for _ in group
        ]
        arguments = form, self._run.reference, self._library, self._daemon.socket
        try:
            with meters.sampling(device, used) as samples:
                pairs = zip(group, messages, strict=True)
                answers = gather([worker.start(_take, *arguments, sent) for worker, sent in pairs])
        finally:
            each(group, devices.release, device)
        for answer in answers:
            models.check(answer, self._expected, exact=not form.eager)
        if device == "cuda" and used() - samples[0] > len(group) * self._weights / 2:
            raise AssertionError("the workers have kept their copies, which spoils what follows")
        return samples[-1], max(samples)


def measure(run: Run, record: Record) -> None:
    with Daemon(run.device) as daemon, Worker() as parent:
        stand = _Stand(run, record, daemon, parent)
        if run.device == "cuda":
            # Starting contexts is what takes long, so the forms share their workers.
            turns = [(stand.forms, ""), (stand.forms, SMALLER)]
        else:
            # A runner's library stays mapped, and here that would count for the next form.
            turns = [([form], "") for form in stand.forms]
        for forms, suffix in turns:
            found: dict[Form, dict[int, tuple[int, int]]] = {form: {} for form in forms}
            with record.attempt(f"the workers{suffix}"), Group() as group:
                # The first form has the group while it grows, before any other has left kernels
                # in the contexts. The others have it while it shrinks.
                steps = [(count, forms[:1]) for count in run.sizes.workers]
                steps += [(count, forms[1:]) for count in reversed(run.sizes.workers)]
                for count, measured in steps:
                    each(group.resize(count), _start, run.device, bool(suffix))
                    meters.settle(run.device)
                    for form in measured:
                        with record.attempt(f"{form.name}{suffix}"):
                            found[form][count] = stand.measure(form, group)
            for form in forms:
                _add(record, f"{form.name}{suffix}", dict(sorted(found[form].items())))


def _add(record: Record, row: str, cells: dict[int, tuple[int, int]]) -> None:
    for count, (used, _) in cells.items():
        record.add(row, f"{_STEADY}{count}", "B", [used])
    if len(cells) > 1:
        fewest, most = min(cells), max(cells)
        record.add(row, FURTHER, "B", [(cells[most][0] - cells[fewest][0]) / (most - fewest)])
    for count, (_, peak) in cells.items():
        record.add(f"{row} (peak)", f"Peak, {count}", "B", [peak])


def _start(device: str, smaller: bool) -> None:
    devices.start(device)
    if smaller:
        weighthost.shrink_context()


def _hold_module(package: Package) -> None:
    held["tensors"] = package.module(package.device).state_dict()
    devices.finish(package.device)


def _take(form: Form, package: Package, library: Path, socket: str, message: bytes) -> Answer:
    model: Any
    if form.weights in ("shared", "ipc"):
        model = weighthost.attach(form.weights, socket=socket)
        if form.eager:
            with model:
                model = model.bind(package.module("meta"))
    elif form.weights == "private":
        model = (
            package.module(package.device)
            if form.eager
            else models.Private(library, package.device)
        )
    else:
        clients.receive(message)
        if form.eager:
            model = package.module("meta")
            model.load_state_dict(held["tensors"], assign=True)
        else:
            model = models.Private(library, package.device)
            model.load_constants(held["tensors"])
    held["model"] = model
    return models.answer(model(package.example()))


def compare(record: Record) -> Iterator[Comparison]:
    ours, private = FORMS[0].name, FORMS[2].name
    yield Comparison(FURTHER, record.median(ours, FURTHER), "B")
    if record.rows(BEYOND):
        smaller = record.median(ours + SMALLER, FURTHER)
        yield Comparison(f"{FURTHER}, with smaller contexts", smaller, "B", at_most=480 << 20)
    yield Comparison(f"{FURTHER}: times less than private", record.ratio(private, ours, FURTHER))
