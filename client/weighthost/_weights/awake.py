"""Keeping this process from falling asleep while it uses its models, and waking it if it has."""

import contextlib
import os
from collections.abc import Callable, Iterator

from weighthost._common.read_write_lock import Entry, ReadWriteLock

# Every use of a model enters this lock, and falling asleep needs the lock alone.
lock = ReadWriteLock()

# Grows with every use, so that an idle process can tell that it is idle.
entries = 0

# Set for as long as any part of the process sleeps. Returns once all of it is awake.
wake: Callable[[], None] | None = None

# Whether weights or the CUDA context have left the GPU. A sleeper on the CPU gives nothing back.
has_given_back = False

# Until a process shows that it may sleep, `run` spares its calls the lock.
may_sleep = False
before_first_sleep: list[Callable[[], None]] = []


def expect_sleep() -> None:
    """From now on, every call of a model enters the lock."""
    global may_sleep
    may_sleep = True
    while before_first_sleep:
        before_first_sleep.pop()()


def enter(entry: Entry) -> None:
    """The process is awake from now until `entry` ends."""
    global entries
    entries += 1
    lock.enter(entry)
    if waker := wake:
        waker()


@contextlib.contextmanager
def stay_awake() -> Iterator[None]:
    """Keep the process awake for a block that uses its tensors outside a model's call."""
    with Entry() as entry:
        enter(entry)
        yield


os.register_at_fork(after_in_child=lock.after_fork)
