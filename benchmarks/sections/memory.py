"""Memory against workers

Workers run the reference model, compiled (AOTI) or eagerly. Each row has new workers, since a call
leaves kernels in a CUDA context. A figure is taken after every worker has answered, and includes
the contexts and whatever holds the shared copy. It is the whole GPU's memory by NVML, or on the CPU
the processes' PSS. "Each further worker" is the slope from the fewest workers to the most.

With smaller contexts, every worker calls `weighthost.shrink_context()` first. With torch's IPC, a
parent sends its `state_dict` by `torch.multiprocessing`.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import weighthost
from benchmarks import devices, meters, models
from benchmarks.daemons import Daemon
from benchmarks.models import Answer, Package
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import Group, Worker, gather, held

PACKAGES = ("reference",)

OURS, SMALLER = "weighthost, AOTI", "weighthost, AOTI, smaller contexts"
PRIVATE = "Private copies, AOTI"
OURS_EAGER, PRIVATE_EAGER, IPC = "weighthost, eager", "Private copies, eager", "torch's IPC, eager"

# In a worker: gives it its model.
Maker = Callable[[], Any]


def measure(run: Run, record: Record) -> None:
    expected, device = run.expected, run.device
    for row in (OURS, SMALLER, PRIVATE, OURS_EAGER, PRIVATE_EAGER, IPC):
        if row == SMALLER and device != "cuda":
            continue
        meters.settle(device)
        before = meters.used_bytes(device, [])
        with record.attempt(row), _holder(run, row) as (pids, maker), Group() as group:
            used = {}
            for count in run.sizes.workers:
                new = group.resize(count)
                for answer in gather([each.start(_take, maker(), run.reference) for each in new]):
                    models.check(answer, expected, exact=row in (OURS, SMALLER, PRIVATE))
                meters.settle(device)
                used[count] = meters.used_bytes(device, pids + [w.pid for w in group]) - before
            meters.add_curve(record, row, used)


@contextlib.contextmanager
def _holder(run: Run, row: str) -> Iterator[tuple[list[int], Callable[[], Maker]]]:
    """The processes that hold the row's shared copy, and a source of a maker for each worker."""
    package = run.reference
    if row == PRIVATE:
        yield [], lambda: partial(models.Private, run.library, run.device)
    elif row == PRIVATE_EAGER:
        yield [], lambda: partial(package.module, run.device)
    elif row == IPC:
        with Worker() as parent:
            parent.call(_hold_module, package)
            yield [parent.pid], lambda: partial(_receive, package, parent.call(_send))
    else:
        with Daemon(run.device) as daemon:
            daemon.client.load(package.path, "reference")
            daemon.rest()
            yield [daemon.process.pid], lambda: partial(_attach, row, package, daemon.socket)


def _take(maker: Maker, package: Package) -> Answer:
    devices.start(package.device)
    model = held["model"] = maker()
    return models.answer(model(package.example()))


def _attach(row: str, package: Package, socket: str) -> Any:
    if row == SMALLER:
        weighthost.shrink_context()
    model = weighthost.attach("reference", socket=socket)
    if row != OURS_EAGER:
        return model
    with model:
        return model.bind(package.module("meta"))


def _hold_module(package: Package) -> None:
    held["tensors"] = package.module(package.device).state_dict()
    devices.finish(package.device)


def _send() -> bytes:
    """The held tensors as torch.multiprocessing sends them, for one receiver."""
    return bytes(ForkingPickler.dumps(held["tensors"]))


def _receive(package: Package, message: bytes) -> Any:
    module = package.module("meta")
    module.load_state_dict(pickle.loads(message), assign=True)
    return module


def compare(record: Record) -> Iterator[Comparison]:
    ratio = record.ratio(PRIVATE, OURS, meters.FURTHER)
    yield Comparison("A further worker: times less than with a private copy, AOTI", ratio)
