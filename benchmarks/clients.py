"""Steps of a worker that is weighthost's client, or that gets tensors by torch's own IPC."""

import pickle
import time
from multiprocessing.reduction import ForkingPickler

import weighthost
from benchmarks import devices
from benchmarks.checkpoints import Checkpoint
from benchmarks.models import Answer, Package, answer
from benchmarks.workers import held


def attach_tensors(socket: str, name: str, timeout: float | None = None) -> float:
    """Seconds to a usable state_dict, which the worker then holds."""
    began = time.monotonic()
    model = held["model"] = weighthost.attach(name, socket=socket, timeout=timeout)
    held["tensors"] = model.state_dict()
    return time.monotonic() - began


def visit(socket: str, name: str, contents: Checkpoint, device: str) -> float:
    """Attach, check and let go. Returns the seconds to a usable state_dict."""
    try:
        seconds = attach_tensors(socket, name)
        contents.check(held["tensors"], device)
    finally:
        devices.release(device)
    return seconds


def attach_package(socket: str, name: str, package: Package) -> tuple[float, Answer]:
    """Seconds to a runner, and what it answers."""
    x = package.example()
    began = devices.finish(package.device)
    with weighthost.attach(name, socket=socket) as model:
        return time.monotonic() - began, answer(model(x))


def share() -> bytes:
    """The held tensors as torch.multiprocessing sends them, for one receiver."""
    return bytes(ForkingPickler.dumps(held["tensors"]))


def receive(message: bytes) -> float:
    began = time.monotonic()
    held["tensors"] = pickle.loads(message)
    return time.monotonic() - began
