"""How cost grows

Each step is ten times the one before, so no time should be more than ten times longer. Bytes and
tensors are measured on the device. Models and clients burden only the daemon, and are measured on
the CPU, where a hundred clients need no hundred CUDA contexts. The models are published one after
another. The clients are separate processes that attach at one instant, timed until the last has
its `state_dict`. `weightctl list` is the whole command, with all of them in place.
"""

import itertools
import json
import time
from collections.abc import Iterator

import weighthost
from benchmarks import checkpoints, clients, devices
from benchmarks.checkpoints import Checkpoint, File
from benchmarks.contest import FILL
from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import Group, Worker, each, sleep_until

PACKAGES = ()

LOAD, ATTACH = "Whole load", "Attach and state_dict"
PUBLISH, AT_ONCE, LIST = "Publishing them all", "Attaching them all", "`weightctl list`"

_LITTLE = Checkpoint.of(1 << 16, count=16)
_TENSOR_BYTES = 1024
# Long enough for a hundred workers to get their message.
_LEAD_SECONDS = 0.1


def measure(run: Run, record: Record) -> None:
    with Daemon(run.device) as daemon, run.worker() as worker:
        for file in (run.small, run.large):
            row = f"Bytes: {file.contents.size / 1e9:.3g} GB"
            with record.attempt(row):
                _load(run, record, row, daemon, worker, file)
        for count in run.sizes.tensors:
            row, contents = f"Tensors: {count:,}", Checkpoint.of(count * _TENSOR_BYTES, count)
            with record.attempt(row), run.written(contents, "many") as file:
                _load(run, record, row, daemon, worker, file)
    for count in run.sizes.crowd:
        with record.attempt(row := f"Models: {count}"):
            _models(run, record, row, count)
    with record.attempt("Clients"):
        _clients(run, record)


def _load(run: Run, record: Record, row: str, daemon: Daemon, worker: Worker, file: File) -> None:
    for _ in run.rounds(seconds=1.5):
        daemon.rest()
        began = time.monotonic()
        daemon.client.load(file.path, "weights")
        whole, fill = time.monotonic() - began, daemon.fill_seconds("weights")
        try:
            daemon.rest()
            arguments = daemon.socket, "weights", file.contents, run.device
            attaches = [worker.call(clients.visit, *arguments) for _ in run.rounds(seconds=0.5)]
        finally:
            daemon.client.unload("weights", force=True)
        record.add(row, LOAD, "s", [whole])
        record.add(row, FILL, "s", [fill])
        record.add(row, ATTACH, "s", attaches)


def _models(run: Run, record: Record, row: str, count: int) -> None:
    with Daemon("cpu") as daemon, Worker() as worker:
        record.add(row, PUBLISH, "s", [worker.call(_publish, daemon.socket, count)])
        daemon.rest()
        for index in range(count):
            contents = _LITTLE.reseeded(index)
            seconds = worker.call(clients.visit, daemon.socket, f"m{index}", contents, "cpu")
            record.add(row, ATTACH, "s", [seconds])
        _list(run, record, row, daemon, models=count, attached=0)


def _clients(run: Run, record: Record) -> None:
    with Daemon("cpu") as daemon, Group(1) as group:
        group[0].call(_publish, daemon.socket, 1)
        for count in run.sizes.crowd:
            row = f"Clients: {count}"
            each(group.resize(count), clients.visit, daemon.socket, "m0", _LITTLE, "cpu")
            daemon.rest()
            for _ in run.rounds():
                each(group, devices.release, "cpu")
                start = time.monotonic() + _LEAD_SECONDS
                ended = max(each(group, _attach_at, start, daemon.socket))
                each(group, checkpoints.check_held, _LITTLE, "cpu")
                record.add(row, AT_ONCE, "s", [ended - start])
            _list(run, record, row, daemon, models=1, attached=count)


def _list(run: Run, record: Record, row: str, daemon: Daemon, models: int, attached: int) -> None:
    listed = json.loads(daemon.weightctl("list", "--json")[1])
    found = len(listed), sum(len(model["clients"]) for model in listed)
    if found != (models, attached):
        raise AssertionError(f"the list has {found[0]} models and {found[1]} clients")
    record.add(row, LIST, "s", [daemon.weightctl("list")[0] for _ in run.rounds()])


def _publish(socket: str, count: int) -> float:
    models = [_LITTLE.reseeded(index).tensors("cpu") for index in range(count)]
    began = time.monotonic()
    for index, tensors in enumerate(models):
        weighthost.publish(f"m{index}", tensors, socket=socket)
    return time.monotonic() - began


def _attach_at(start: float, socket: str) -> float:
    sleep_until(start)
    clients.attach_tensors(socket, "m0")
    return time.monotonic()


def compare(record: Record) -> Iterator[Comparison]:
    for column in (LOAD, FILL, ATTACH, PUBLISH, AT_ONCE, LIST):
        for fewer, more in itertools.pairwise(record.rows(column)):
            (what, _), (other, amount) = fewer.split(": "), more.split(": ")
            if what == other:
                label = f"{fewer} to {amount}. {column}: times longer"
                yield Comparison(label, record.ratio(more, fewer, column), at_most=10)
    longest = record.most(record.rows(LIST), LIST)
    yield Comparison(f"{LIST}, at its longest", longest, "s", at_most=0.2)
