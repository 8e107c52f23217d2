"""How a process shares, what happens where it cannot, and whether a thread is sharing now."""

from __future__ import annotations

import contextlib
import fnmatch
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from weighthost._common.torch import torch
from weighthost._rpc import waiting
from weighthost._rpc.contact import Contact
from weighthost._share.private import report, warn
from weighthost._weights.awake import stay_awake
from weighthost.errors import AccessDeniedError, DaemonUnavailableError, WeightHostError

_NOT_SHARED = "is not shared, and loads as usual"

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
    def attempt(self, what: str | torch.nn.Module, outcome: str = _NOT_SHARED) -> Iterator[None]:
        """Forgive a block that fails to share. `weightctl ps` shows the reason for a module."""
        try:
            with waiting.unasked():
                yield
        except WeightHostError as error:
            if not isinstance(what, str):
                is_lazy = torch.nn.parameter.is_lazy
                named = [each for each in what.named_parameters() if not is_lazy(each[1])]
                report(what, {str(error): {n: t.numel() * t.itemsize for n, t in named}})
                what = type(what).__name__
            self.forgive(what, error, outcome)

    def forgive(self, what: str, error: WeightHostError, outcome: str = _NOT_SHARED) -> None:
        """Raise the error under `strict`. Otherwise give one warning for each reason."""
        if self.strict:
            raise error
        general = isinstance(error, DaemonUnavailableError | AccessDeniedError)
        if (reason := error.code if general else str(error)) not in _told:
            _told.add(reason)
            warn(f"{what} {outcome}: {error}")


_thread = threading.local()


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """In the block, this thread's loads and conversions are part of one that is being shared."""
    before, _thread.busy = is_busy(), True
    try:
        with stay_awake(), waiting.unasked():
            yield
    finally:
        _thread.busy = before


def is_busy() -> bool:
    return getattr(_thread, "busy", False)
