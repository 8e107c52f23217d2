"""Work on a thread of its own, where no signal handler's exception can cut it short."""

import _thread
import math
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from weighthost._common.native import unpatched

R = TypeVar("R")

# A waiter that is interrupted may fail to wake the other waiters, so they also look this often.
_LOOK_SECONDS = 0.05


class NoThreadError(RuntimeError):
    """The process has as many threads as it may, or is exiting."""


class Background(Generic[R]):
    """The first `wait` starts the work. A waiter may be interrupted at any point."""

    def __init__(self, work: Callable[[], R]) -> None:
        self.done = self._started = False
        self._work = [work]
        self._results: list[R] = []
        self._errors: list[BaseException] = []
        self._finished = unpatched(_thread, "allocate_lock")()
        self._finished.acquire()

    def _run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:  # An interrupted waiter has started a thread already.
            return
        try:
            self._results.append(work())
        except BaseException as error:
            self._errors.append(error)
        del work
        self.done = True
        self._finished.release()

    def wait(self, seconds: float = math.inf) -> bool:
        """Returns whether the work is done."""
        if not self._started:
            try:
                # Unlike Thread.start, this is one step, which an exception cannot split.
                unpatched(_thread, "start_new_thread")(self._run, ())
            except RuntimeError as error:
                raise NoThreadError(str(error)) from None
            self._started = True
        end = time.monotonic() + seconds
        while not self.done and (left := end - time.monotonic()) > 0:
            if self._finished.acquire(timeout=min(left, _LOOK_SECONDS)):
                self._finished.release()
        return self.done

    def result(self) -> R:
        """Wait for the work, and return or raise what it did. Only one caller may ask."""
        self.wait()
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()


def uninterrupted(work: Callable[[], R]) -> R:
    """Do `work` whole. An interrupt is raised after the work, and a second one at once."""
    job = Background(work)
    try:
        job.wait()
    except BaseException:
        job.wait()
        raise
    return job.result()
