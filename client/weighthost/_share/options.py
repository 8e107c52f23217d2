"""How a process shares, what happens where it cannot, and whether a thread is sharing now."""

from __future__ import annotations

import contextlib
import fnmatch
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._protocol.reports import Unshared
from weighthost._rpc import presence
from weighthost._rpc.contact import Contact
from weighthost._weights.awake import stay_awake
from weighthost.errors import AccessDeniedError, DaemonUnavailableError, WeightHostError

if TYPE_CHECKING:
    from torch.nn import Module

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
    def attempt(self, what: str | Module, outcome: str = _NOT_SHARED) -> Iterator[None]:
        """Forgive a block that fails to share. `weightctl ps` shows the reason for a module."""
        try:
            yield
        except WeightHostError as error:
            if not isinstance(what, str):
                sizes = {name: each.numel() * each.itemsize for name, each in _weights(what)}
                report_private(what, {str(error): sizes})
            self.forgive(what if isinstance(what, str) else type(what).__name__, error, outcome)

    def forgive(self, what: str, error: WeightHostError, outcome: str = _NOT_SHARED) -> None:
        """Raise the error under `strict`. Otherwise give one warning for each reason."""
        if self.strict:
            raise error
        general = isinstance(error, DaemonUnavailableError | AccessDeniedError)
        if (reason := error.code if general else str(error)) not in _told:
            _told.add(reason)
            warnings.warn(render.plain(f"weighthost: {what} {outcome}: {error}"), stacklevel=4)


def _weights(module: Module) -> Iterator[tuple[str, torch.Tensor]]:
    return (each for each in module.named_parameters() if not torch.nn.parameter.is_lazy(each[1]))


_reported: weakref.WeakKeyDictionary[object, Callable[[], object]] = weakref.WeakKeyDictionary()


def report_private(model: object, private: Mapping[str, Mapping[str, int]]) -> None:
    """Tell the daemon each tensor's private bytes, by reason, in place of earlier reports."""
    for part in model.modules() if _reported and isinstance(model, torch.nn.Module) else [model]:
        if withdraw := _reported.pop(part, None):
            withdraw()
    if private:
        name, key = type(model).__name__, id(model)
        parts = [Unshared(why, sum(each.values()), (*each,)[:4]) for why, each in private.items()]
        presence.report(key, name, parts)
        _reported[model] = finalizer = weakref.finalize(model, presence.report, key, name)
        finalizer.atexit = False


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
