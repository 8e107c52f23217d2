"""Telling the program and the operator of weights that stay private, which no lease can show."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Mapping

from weighthost._common import render, torch_private
from weighthost._common.torch import torch
from weighthost._eager.figures import mark_of
from weighthost._eager.tensors import is_dense
from weighthost._protocol.reports import Unshared
from weighthost._rpc import lease_monitor, presence

# By reason, the bytes of each tensor that stays private.
Reasons = dict[str, dict[str, int]]

UNCALLED = "no call of their module has been seen; module(x) is seen, module.forward(x) may not be"
UNCALLED_SECONDS = 3.0

# By model, what withdraws its report.
_reported: weakref.WeakKeyDictionary[object, Callable[[], object]] = weakref.WeakKeyDictionary()
# By id, the layers that have had no report. A weak reference to a tensor breaks `swap_tensors`.
_uncalled: dict[int, weakref.ref[torch.nn.Module]] = {}
# The process that has planned to count those. A forked child has to plan for itself.
_planned_in: int | None = None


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
    for part in model.modules() if isinstance(model, torch.nn.Module) else [model]:
        _uncalled.pop(id(part), None)
        if withdraw := _reported.pop(part, None):
            withdraw()
    if reasons:
        name, key = type(model).__name__, id(model)
        found = [Unshared(why, sum(each.values()), (*each,)[:4]) for why, each in reasons.items()]
        presence.report(key, name, found)
        _reported[model] = finalizer = weakref.finalize(model, presence.report, key, name)
        finalizer.atexit = False


def note_uncalled(layer: torch.nn.Module) -> None:
    """Show a layer's parameters as private, until they are shared or its model has a report."""
    _uncalled[id(layer)] = weakref.ref(layer)
    _plan_count()


def _plan_count() -> None:
    global _planned_in
    if _planned_in != os.getpid():
        _planned_in = os.getpid()
        with contextlib.suppress(RuntimeError, OSError):  # There may be no thread to spare.
            lease_monitor.call_later(UNCALLED_SECONDS, _count_uncalled)


def _count_uncalled() -> None:
    global _planned_in
    _planned_in, sizes = None, {}
    for key, reference in _uncalled.copy().items():
        layer = reference()
        own = {} if layer is None else _own_parameters(layer)
        if not own:
            _uncalled.pop(key, None)
        sizes.update(own)
    found = [Unshared(UNCALLED, sum(sizes.values()), ())] if sizes else []
    presence.report(UNCALLED, "the program", found)
    if sizes:
        _plan_count()


def _own_parameters(layer: torch.nn.Module) -> dict[int, int]:
    """By id, the bytes of each one that is not shared."""
    parameters = list(vars(layer)[torch_private.PARAMETERS].values())
    with torch_private.no_torch_function():
        return {
            id(each): each.nbytes for each in parameters if is_dense(each) and not mark_of(each)
        }
