"""Steps of a worker that is weighthost's client."""

import time

import weighthost
from benchmarks import devices
from benchmarks.weights import Weights
from benchmarks.workers import held

OURS = "weighthost"


def attach_tensors(socket: str, name: str, timeout: float | None = None) -> float:
    """Seconds to a usable state_dict, which the worker then holds."""
    began = time.monotonic()
    model = held["model"] = weighthost.attach(name, socket=socket, timeout=timeout)
    held["tensors"] = model.state_dict()
    return time.monotonic() - began


def visit(socket: str, name: str, contents: Weights, device: str) -> float:
    """Attach, check every bit and let go. Returns the seconds to a usable state_dict."""
    try:
        seconds = attach_tensors(socket, name)
        contents.check(held["tensors"], device)
    finally:
        devices.release(device)
    return seconds
