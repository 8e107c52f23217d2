"""Saying what a process waits for, once the wait has lasted longer than a person would expect."""

import contextlib
import contextvars
import math
import time
from collections.abc import Iterator

from weighthost._common import render

_QUIET_SECONDS = 3.0

# How long the daemon may make no progress on a request that the program never asked for.
STALL_SECONDS = 60.0

is_unasked = contextvars.ContextVar("weighthost.is_unasked", default=False)


@contextlib.contextmanager
def unasked() -> Iterator[None]:
    """In the block, a request without a timeout has a `Notice`, and ends if the daemon stalls."""
    outer = is_unasked.set(True)
    try:
        yield
    finally:
        is_unasked.reset(outer)


class Notice:
    """Call this while the wait goes on. It says once that the process is waiting for `what`."""

    def __init__(self, what: str, most_seconds: float | None = None) -> None:
        self._what, self._most = what, most_seconds
        self._due = time.monotonic() + _QUIET_SECONDS

    def __call__(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = math.inf
        import logging  # Most processes never wait, and need not pay for the import.

        limit = f", for {self._most:.0f} s at most" if self._most else ""
        # Not a warning, which a program may have made an error.
        text = render.plain(f"weighthost: waiting for {self._what}{limit}")
        logging.getLogger("weighthost").warning(text)
