"""The helper process that suspends and restores its parent's CUDA context, and asks NVML.

NVML hangs in a process whose context is suspended, so another process has to ask how much room
there is. This file runs as a script, and its arguments are the folders to import from.
It keeps no state: each request takes the parent from wherever it is, so a new helper can finish
what a killed one began.
"""

import contextlib
import ctypes
import functools
import json
import socket
import sys
from collections.abc import Callable
from typing import Any

_RUNNING, _LOCKED, _CHECKPOINTED = 0, 1, 2

# How long the driver waits for the parent's CUDA calls and queued work to end.
_LOCK_MILLISECONDS = 5000


class RefusedError(Exception):
    """`step` is the checkpoint call that the driver has refused, if it got that far."""

    def __init__(self, message: str, step: str = "") -> None:
        super().__init__(message)
        self.step = step


@functools.cache
def _cuda() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    if not hasattr(driver, "cuCheckpointProcessLock"):
        raise RefusedError("the driver is too old to suspend a context; that takes driver 570")
    driver.cuInit(0)  # Without persistence mode, a restore needs this.
    return driver


def _checkpoint(step: str, pid: int, argument: object = None) -> None:
    # Each step's options are 64 bytes, which are reserved but for Lock's timeout.
    argument = argument or (ctypes.c_uint * 16)(_LOCK_MILLISECONDS if step == "Lock" else 0)
    if status := getattr(_cuda(), f"cuCheckpointProcess{step}")(pid, argument):
        text = ctypes.c_char_p()
        _cuda().cuGetErrorString(status, ctypes.byref(text))
        raise RefusedError(
            f"CUDA's cuCheckpointProcess{step} failed: {(text.value or b'unknown').decode()} "
            f"(error {status})",
            step,
        )


def _state(pid: int) -> int:
    state = ctypes.c_int()
    _checkpoint("GetState", pid, ctypes.pointer(state))
    return state.value


def suspend(pid: int) -> None:
    if _state(pid) == _RUNNING:
        _checkpoint("Lock", pid)
    if _state(pid) != _CHECKPOINTED:
        _checkpoint("Checkpoint", pid)


def resume(pid: int) -> None:
    if _state(pid) == _CHECKPOINTED:
        _checkpoint("Restore", pid)
    if _state(pid) != _RUNNING:
        _checkpoint("Unlock", pid)


def is_running(pid: int) -> bool:
    return _state(pid) == _RUNNING


def main() -> None:
    sys.path += sys.argv[1:]
    from weighthost._segments import nvml
    from weighthost.errors import DeviceError

    requests: dict[str, Callable[..., Any]] = {
        "suspend": suspend,
        "resume": resume,
        "is_running": is_running,
        "free_bytes": lambda pid, uuid: nvml.free_bytes(uuid),
        "used_bytes": lambda pid, uuid: nvml.used_bytes(uuid, pid),
    }
    with socket.socket(fileno=sys.stdin.fileno()) as parent:
        while packet := parent.recv(4096):
            name, *arguments = json.loads(packet)
            try:
                reply = {"value": requests[name](*arguments)}
            except RefusedError as error:
                reply = {"error": str(error), "step": error.step}
            except (DeviceError, OSError, AttributeError) as error:
                reply = {"error": str(error), "step": ""}
            parent.send(json.dumps(reply).encode())


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # The parent has ended.
        main()
