"""The helper process that suspends and restores this process's CUDA context, and asks NVML.

NVML hangs in a process whose context is suspended, so another process has to ask how much room
there is. `Helper` starts this file as that process. It keeps no state: each request takes its
parent from wherever it is, so a new helper can finish what a killed one began.
"""

import contextlib
import ctypes
import functools
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from weighthost.errors import DeviceError

_RUNNING, _CHECKPOINTED = 0, 2

# How long the driver waits for the parent's CUDA calls and queued work to end.
_LOCK_MILLISECONDS = 5000

# The helper runs this file by its path, since an import would import the whole folder.
_START = f"""
import runpy, sys
sys.path += sys.argv[1:]
runpy.run_path({__file__!r}, run_name="__main__")
"""


class Helper:
    """The process starts on first use, starts again if it dies, and ends with this process."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._lock = threading.Lock()

    def ask(self, request: str, *arguments: object) -> Any:
        with self._lock:
            for _ in range(5):
                try:
                    self._running = self._running or _start()
                    sock = self._running[1]
                    packet = json.dumps([request, os.getpid(), *arguments]).encode()
                    sock.send(packet, socket.MSG_NOSIGNAL)
                    if packet := sock.recv(4096):
                        break
                    why = "it ended"
                except OSError as error:
                    why = str(error)
                self.close()
            else:
                raise DeviceError(f"the helper process for sleeping gives no answer: {why}")
        value, failure = json.loads(packet)
        if failure:
            raise DeviceError(failure)
        return value

    def close(self) -> None:
        if self._running:
            (process, sock), self._running = self._running, None
            sock.close()
            process.kill()
            process.wait()

    def leave_to_parent(self) -> None:
        if self._running:
            self._running[1].close()
            self._running[0].returncode = 0  # This child cannot wait for the parent's helper.
        self._running, self._lock = None, threading.Lock()


def _start() -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    folders = [str(Path(__file__).parents[2]), *map(str, sys.path)]
    with ours, theirs:
        # Without `site`, no customisation of the program's runs in the helper. In a session of its
        # own, Ctrl-C and Ctrl-Z do not reach it.
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START, *folders],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        kept = socket.socket(fileno=ours.detach())
    # A context of tens of gigabytes moves in under a minute, so a slower helper is stuck.
    kept.settimeout(120)
    return process, kept


def _serve() -> None:
    """The helper's own side, from here on."""
    from weighthost._segments import nvml

    requests: dict[str, Callable[..., Any]] = {
        "state": _state,
        "suspend": _suspend,
        "resume": _resume,
        "free_bytes": lambda pid, uuid: nvml.free_bytes(uuid),
        "used_bytes": lambda pid, uuid: nvml.used_bytes(uuid, pid),
    }
    with contextlib.suppress(ConnectionError), socket.socket(fileno=sys.stdin.fileno()) as parent:
        while packet := parent.recv(4096):
            name, *arguments = json.loads(packet)
            try:
                reply = [requests[name](*arguments), None]
            except (DeviceError, OSError, AttributeError) as error:
                reply = [None, str(error)]
            parent.send(json.dumps(reply).encode())


@functools.cache
def _cuda() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    if not hasattr(driver, "cuCheckpointProcessLock"):
        raise DeviceError("the driver is too old to suspend a context; that takes driver 570")
    driver.cuInit(0)  # Without persistence mode, a restore needs this.
    return driver


def _checkpoint(step: str, pid: int, argument: object = None) -> None:
    # Each step's options are 64 bytes, which are reserved but for Lock's timeout.
    argument = argument or (ctypes.c_uint * 16)(_LOCK_MILLISECONDS if step == "Lock" else 0)
    if status := getattr(_cuda(), f"cuCheckpointProcess{step}")(pid, argument):
        text = ctypes.c_char_p()
        _cuda().cuGetErrorString(status, ctypes.byref(text))
        why = (text.value or b"unknown").decode()
        raise DeviceError(f"CUDA's cuCheckpointProcess{step} failed: {why} (error {status})")


def _state(pid: int) -> int:
    state = ctypes.c_int()
    _checkpoint("GetState", pid, ctypes.pointer(state))
    return state.value


def _suspend(pid: int) -> None:
    if _state(pid) == _RUNNING:
        _checkpoint("Lock", pid)
    if _state(pid) != _CHECKPOINTED:
        _checkpoint("Checkpoint", pid)


def _resume(pid: int) -> str | None:
    """Returns why, if the driver refuses the restore itself. That cannot be tried again."""
    if _state(pid) == _CHECKPOINTED:
        try:
            _checkpoint("Restore", pid)
        except DeviceError as error:
            return str(error)
    if _state(pid) != _RUNNING:
        _checkpoint("Unlock", pid)
    return None


if __name__ == "__main__":
    _serve()
