"""When a process sleeps, and when its CUDA context must not. No I/O."""

import math
from collections.abc import Callable, Mapping

# How often a process is looked at. An idle process agrees to sleep after one such period.
TICK_SECONDS = 0.1

# A busy process keeps the GPU for so long after waking, whoever else wants the room.
TURN_SECONDS = 5.0

# For running calls to end, when that turn is over.
DRAIN_SECONDS = 1.0

# How long the daemon waits for a process that it has asked to sleep.
ASKED_SECONDS = 10.0

# How long a call waits for room, and for the daemon, before it fails.
WAKE_SECONDS = 30.0

# After a failure to fall asleep.
RETRY_SECONDS = 5.0

_SHARED = "it shares GPU memory with another process or a network card, as NCCL does"

# What NVIDIA does not promise to restore, by the start of the name of a function that makes it.
_OBSTACLES = {
    "cuMemAllocManaged": "it uses managed memory",
    "cuIpcGet": _SHARED,
    "cuIpcOpen": _SHARED,
    "cuMemExportToShareableHandle": _SHARED,
    "cuMemImportFromShareableHandle": _SHARED,
    "cuMemGetHandleForAddressRange": _SHARED,
    "cuMemPoolExport": _SHARED,
    "cuMemPoolImport": _SHARED,
    "cuMulticastCreate": _SHARED,
    "cuImportExternal": "it uses memory of a graphics library's",
    "cuGraphics": "it uses memory of a graphics library's",
}


def obstacle(count: Callable[[str], int], own_calls: Mapping[str, int]) -> str:
    """Why the contexts must stay on the GPU, if they must.

    `count` tells how often functions were called. `own_calls` were made for shared weights.
    """
    for start, reason in _OBSTACLES.items():
        if count(start) > own_calls.get(start, 0):
            return reason
    return ""


def is_capturing(count: Callable[[str], int]) -> bool:
    """Whether a CUDA graph is half captured, which a sleep would spoil."""
    return count("cuStreamBeginCapture") > count("cuStreamEndCapture")


class Turn:
    """A process's time awake, from `now` on. Waking took `cost` seconds."""

    def __init__(self, now: float, cost: float = 0.0) -> None:
        self._began = self._used_at = self._not_before = now
        self._cost = cost
        self._activity: object = None

    def note(self, now: float, activity: object, *, is_running: bool) -> bool:
        """`activity` changes with each use. Returns whether the process has been used."""
        is_used = is_running or activity != self._activity
        if is_used:
            self._activity, self._used_at = activity, now
        return is_used

    def is_asked(self, now: float, asked_at: float) -> bool:
        return max(self._began, now - ASKED_SECONDS) <= asked_at

    def is_idle(self, now: float, seconds: float, asked_at: float = -math.inf) -> bool:
        """Whether the process has been idle for long enough to sleep."""
        if self.is_asked(now, asked_at):
            # Sleeping through a pause that is shorter than a wake would cost more than it gives.
            seconds = min(seconds, self._cost)
        return now >= self._not_before and now > self._used_at and now - self._used_at >= seconds

    def is_over(self, now: float, asked_at: float) -> bool:
        """Whether the process has to sleep between two calls, however busy it is."""
        has_had_its_turn = now >= max(self._began + TURN_SECONDS, self._not_before)
        return has_had_its_turn and self.is_asked(now, asked_at)

    def note_failure(self, now: float) -> None:
        self._not_before = now + RETRY_SECONDS
