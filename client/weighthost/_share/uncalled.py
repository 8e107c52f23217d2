"""The layers that have weights and no call yet. `weightctl ps` shows their weights as private."""

from __future__ import annotations

import contextlib
import math
import os
import time
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from weighthost._common import torch_private
from weighthost._eager.figures import mark_of
from weighthost._eager.tensors import is_dense
from weighthost._protocol.reports import Unshared
from weighthost._rpc import lease_monitor, presence

if TYPE_CHECKING:
    from torch.nn import Module

REASON = "their module has not been called; they are shared at a later call of any model"
# A layer that has lasted this long is no longer taken to be waiting for its load.
LASTING_SECONDS = 3.0
# Fewer bytes are not worth a line in `weightctl ps`.
_LEAST_BYTES = 32 << 10
# The counts come ever more rarely, and end with a pause this long.
_LONGEST_PAUSE_SECONDS = 300.0


class Entry(NamedTuple):
    # A weak reference to a tensor would break `swap_tensors`.
    layer: weakref.ref[Module]
    # From when on its weights are worth sharing without a call.
    due: float


# By the layer's id.
entries: dict[int, Entry] = {}
_next_count = math.inf


def note(layer: Module, *, is_loaded: bool) -> None:
    key, due = id(layer), 0.0 if is_loaded else time.monotonic() + LASTING_SECONDS
    entries[key] = Entry(weakref.ref(layer, lambda _: _drop(key)), due)
    _plan_count(LASTING_SECONDS)


def forget(layers: Iterable[object]) -> None:
    for layer in layers:
        _drop(id(layer))


def _drop(key: int) -> None:
    if entries.pop(key, None):
        _plan_count(LASTING_SECONDS)


def _plan_count(pause: float) -> None:
    global _next_count
    if (moment := time.monotonic() + pause) < _next_count:
        _next_count = moment
        with contextlib.suppress(RuntimeError, OSError):  # There may be no thread to spare.
            lease_monitor.call_later(pause, lambda: _count(moment, pause))


def _count(moment: float, pause: float) -> None:
    global _next_count
    if moment != _next_count:  # An earlier count has taken this one's place.
        return
    _next_count, sizes = math.inf, {}
    for entry in entries.copy().values():
        layer = entry.layer()
        sizes.update({} if layer is None else _own_tensors(layer))
    size = sum(sizes.values())
    found = [Unshared(REASON, size, ())] if size >= _LEAST_BYTES else []
    presence.report(REASON, "the program", found)
    # A load that is under way may yet share them.
    if found and pause < _LONGEST_PAUSE_SECONDS:
        _plan_count(2 * pause)


def _own_tensors(layer: Module) -> dict[int, int]:
    """By id, the bytes of each one that is not shared."""
    state = vars(layer)
    tensors = [*state[torch_private.PARAMETERS].values(), *state[torch_private.BUFFERS].values()]
    with torch_private.no_torch_function():
        return {id(each): each.nbytes for each in tensors if is_dense(each) and not mark_of(each)}


def _leave_count_to_parent() -> None:
    global _next_count
    _next_count = math.inf


os.register_at_fork(after_in_child=_leave_count_to_parent)
