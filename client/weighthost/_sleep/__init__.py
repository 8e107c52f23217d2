"""Giving an idle process's GPU memory back: its models' and its CUDA context's.

To fall asleep, `process` waits until no call runs, unmaps every model, and has a helper process
suspend the CUDA context (`context`, `helper`, `driver`). A model's next call wakes the process, and
so does any other use that `tripwires`, `dormant` or `blocked` notices. `returns` then gets each
model's weights back while the context is restored. `idle` decides when to sleep unasked.
"""

import functools
import numbers

from weighthost._common.background import uninterrupted
from weighthost._common.read_write_lock import Entry
from weighthost._eager import hooks
from weighthost._rpc.deadline import Deadline
from weighthost._sleep import idle, process
from weighthost._sleep.context import why_contexts_cannot_sleep
from weighthost._weights import awake
from weighthost.errors import UsageError

__all__ = ["sleep", "sleep_when_idle", "wake", "why_contexts_cannot_sleep"]

# How long `sleep` first waits for other threads' calls. It doubles, like an update's wait.
_DRAIN_SECONDS = 0.25


def sleep() -> None:
    """Unmap this process's models, and move its CUDA context to host memory.

    >>> weighthost.sleep()
    >>> model(x)  # Wakes the process.

    Other threads' calls finish first. The next call or `hold()` wakes the process, with every
    tensor at its old address. Call `wake` before any other use of the weights or of the GPU.
    """
    if awake.lock.entered:
        raise UsageError("sleep() cannot be used inside hold() or a call")
    seconds = _DRAIN_SECONDS
    while not uninterrupted(functools.partial(process.fall_asleep, seconds)):
        seconds *= 2


def wake(timeout: float = process.WAKE_SECONDS) -> None:
    """Bring back the models and the CUDA context, if this process sleeps.

    Waits up to `timeout` seconds for room and for the daemon. After an error the process
    sleeps on, and may try again.
    """
    if Deadline(timeout).seconds is None:
        raise UsageError("wake needs a timeout; to wait without end, pass math.inf")
    with Entry() as entry:
        awake.lock.enter(entry)
        awake.entries += 1
        if awake.wake:
            process.wake(timeout)


def sleep_when_idle(seconds: float) -> None:
    """Sleep after `seconds` without a call, and sooner if the daemon needs the room.

    With `math.inf`, the process sleeps only when the daemon asks. Forked children do the same.
    """
    if isinstance(seconds, bool) or not (isinstance(seconds, numbers.Real) and seconds >= 0):
        raise UsageError(f"sleep_when_idle takes 0 seconds or more, not {seconds!r}")
    hooks.watch_all_submodules()
    idle.watch(seconds)
