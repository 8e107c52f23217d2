"""What a process that shares weights asks of its supervisor, and the socket for that."""

from __future__ import annotations

import ctypes
import itertools
import os
import pickle
import select
from dataclasses import dataclass
from typing import Any

from weighthost._common.native import unpatched
from weighthost._gate.claim import Claim
from weighthost.errors import DeviceError

MOST_BYTES = 200 << 10

# What the gate sends for a caller that waits.
BELL = b"!"

# A context of tens of gigabytes moves in under a minute, so a slower supervisor is stuck.
_ANSWER_SECONDS = 180

_RTLD_DL_LINKMAP = 2


@dataclass(frozen=True)
class Place:
    """Where the manifest's segment number `segment` is mapped."""

    segment: int
    gpu_uuid: str
    address: int
    size: int
    is_open_to_peers: bool


@dataclass
class Weights:
    """One mapped version. `fds` are the program's, one for each place, unless it has let go."""

    claim: Claim
    places: list[Place]
    fds: list[int]
    # The version that the supervisor has mapped again, if any.
    shown: int = 0


@dataclass(frozen=True)
class Report:
    """`calls` changes with each call of the driver. `note` says what has gone wrong."""

    calls: int
    is_running: bool
    has_woken: bool
    asked_at: float
    note: str


class Requests:
    """Calls the methods of `Supervisor` that say so. One thread at a time may ask."""

    def __init__(self, fd: int) -> None:
        self._fd, self._numbers = fd, itertools.count()

    @classmethod
    def behind(cls, function: Any) -> Requests | None:
        """Given any function of the driver's. None unless the process has a supervisor."""
        # A Dl_info begins with the path of the library in which the address lies.
        about, library = (ctypes.c_char_p * 4)(), ctypes.c_void_p()
        ctypes.CDLL(None).dladdr1(function, about, ctypes.byref(library), _RTLD_DL_LINKMAP)
        if not (about[0] or b"").endswith(b"/gate.so"):
            return None
        fd = ctypes.c_int.in_dll(ctypes.CDLL("gate", handle=library.value), "weighthost_requests")
        return cls(fd.value) if fd.value >= 0 else None

    def ask(self, method: str, *arguments: object) -> Any:
        number = next(self._numbers)
        poller = unpatched(select, "poll")()
        poller.register(self._fd, select.POLLIN)
        try:
            os.write(self._fd, pickle.dumps((number, method, arguments)))
            while poller.poll(1000 * _ANSWER_SECONDS):
                answered, result = pickle.loads(os.read(self._fd, MOST_BYTES))
                if answered == number:  # The successor of a killed supervisor may answer again.
                    if isinstance(result, Exception):
                        raise result
                    return result
        except (EOFError, BrokenPipeError):
            pass
        raise DeviceError("this process's supervisor gives no answer; restart the process")
