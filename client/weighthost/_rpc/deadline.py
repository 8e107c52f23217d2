"""A caller's timeout, and the one loop that waits and tries again until it is over."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from weighthost._common import arguments
from weighthost.errors import (
    DaemonUnavailableError,
    OutOfMemoryError,
    UsageError,
    WaitTimeoutError,
    WeightHostError,
)

R = TypeVar("R")

# The errors that waiting may cure. After any other, the same request would fail again.
PASSING = DaemonUnavailableError, OutOfMemoryError, WaitTimeoutError

_PAUSE_SECONDS = 0.05


class Deadline:
    """The moment `seconds` from now. With None, the caller gave no timeout, and it never passes."""

    def __init__(self, seconds: float | None = None) -> None:
        arguments.check(timeout=seconds)
        if seconds is not None and not seconds >= 0:
            raise UsageError(f"a timeout must be 0 seconds or more, not {seconds}")
        self.seconds = seconds
        self._end = math.inf if seconds is None else time.monotonic() + seconds

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end

    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def at_least(self, seconds: float) -> "Deadline":
        """The same timeout, but with so many seconds left if it has fewer."""
        if self.left() >= seconds:
            return self
        later = Deadline(seconds)
        later.seconds = self.seconds
        return later

    def retry(
        self,
        attempt: Callable[[], R],
        on: type[WeightHostError] | tuple[type[WeightHostError], ...] | None = None,
        *,
        pause: float = _PAUSE_SECONDS,
        gave_up: str | None = None,
    ) -> R:
        """Repeat `attempt` while it raises one of `on`. With no timeout, try it once.

        At the deadline the last error is raised, with `gave_up` before its text. Without `on`,
        this waits for a daemon that is away, and ends in a WaitTimeoutError.
        """
        passing = on or DaemonUnavailableError
        while True:
            try:
                return attempt()
            except passing as error:
                if self.seconds is None:
                    raise
                if self.passed:
                    kind = type(error) if on else WaitTimeoutError
                    gave_up = gave_up or f"gave up after {self.seconds:g} s"
                    raise kind(f"{gave_up}: {error}") from None
            time.sleep(min(pause, self.left()))
