"""Saying what a process waits for, once the wait has lasted longer than a person would expect."""

import math
import time

from weighthost._common import render

_QUIET_SECONDS = 3.0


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
