"""How a process shares, what happens where it cannot, and whether a thread is sharing now."""

from __future__ import annotations

import contextlib
import fnmatch
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from weighthost._common import render
from weighthost._rpc.contact import Contact
from weighthost._weights.awake import stay_awake
from weighthost.errors import AccessDeniedError, DaemonUnavailableError, WeightHostError

_told: set[str] = set()


@dataclass(frozen=True)
class Options(Contact):
    """The arguments of `share` and of `install`, which `weightctl run` takes as flags."""

    private: tuple[str, ...] = ()
    strict: bool = True
    follow: bool = False

    def is_private(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.private)

    @contextlib.contextmanager
    def attempt(
        self, what: str, outcome: str = "is not shared, and loads as usual"
    ) -> Iterator[None]:
        """Without `strict`, a block that fails to share gives one warning for each reason."""
        try:
            yield
        except WeightHostError as error:
            if self.strict:
                raise
            general = isinstance(error, DaemonUnavailableError | AccessDeniedError)
            if (reason := error.code if general else str(error)) not in _told:
                _told.add(reason)
                message = f"weighthost: {what} {outcome}: {error}"
                warnings.warn(render.plain(message), stacklevel=3)


_thread = threading.local()


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """In the block, this thread's loads and conversions are part of one that is being shared."""
    before, _thread.busy = is_busy(), True
    try:
        with stay_awake():
            yield
    finally:
        _thread.busy = before


def is_busy() -> bool:
    return getattr(_thread, "busy", False)
