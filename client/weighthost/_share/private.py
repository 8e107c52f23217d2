"""Telling the program and the operator of weights that stay private, which no lease can show."""

from __future__ import annotations

import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Mapping

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._protocol.reports import Unshared
from weighthost._rpc import presence
from weighthost._share import uncalled

# By reason, the bytes of each tensor that stays private.
Reasons = dict[str, dict[str, int]]

# By model, what withdraws its report.
_reported: weakref.WeakKeyDictionary[object, Callable[[], object]] = weakref.WeakKeyDictionary()


def warn(text: str) -> None:
    """Warn at the line that loads or calls the model, rather than at one of ours or of torch's."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("weighthost", "torch", "contextlib"):
            break
        level += 1
    warnings.warn(render.plain(f"weighthost: {text}"), stacklevel=level)


def report(model: object, reasons: Mapping[str, Mapping[str, int]]) -> None:
    """Show these in `weightctl ps`, in place of earlier reports on the model or on its layers."""
    parts = [*model.modules()] if isinstance(model, torch.nn.Module) else [model]
    uncalled.forget(parts)
    for part in parts:
        if withdraw := _reported.pop(part, None):
            withdraw()
    if reasons:
        name, key = type(model).__name__, id(model)
        found = [Unshared(why, sum(each.values()), (*each,)[:4]) for why, each in reasons.items()]
        presence.report(key, name, found)
        _reported[model] = finalizer = weakref.finalize(model, presence.report, key, name)
        finalizer.atexit = False
