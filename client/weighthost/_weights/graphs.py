"""This process's CUDA graphs, which keep the addresses of the tensors that they read.

CUDA does not say what a graph reads. But it can read only what existed when its capture ended.
"""

from __future__ import annotations

import functools
import gc
import math
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

from weighthost._common import storages
from weighthost._common.locks import reentrant_lock
from weighthost._common.patches import patch
from weighthost._common.torch import torch

# When each graph's capture ended.
_ended: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()
# The addresses that torch's allocator had given out at those times.
_addresses: set[int] = set()

# No capture begins while another thread has this lock. `run` holds it while it moves weights.
lock = reentrant_lock()
on_capture: list[Callable[[], None]] = []


@functools.cache
def watch() -> None:
    """From now on, see each capture."""

    def begin(method: Callable[..., None], graph: object, /, *args: Any, **kwargs: Any) -> None:
        with lock:
            if not _ended:
                _addresses.clear()
            _ended[graph] = math.inf
            for listener in on_capture:
                listener()
            try:
                method(graph, *args, **kwargs)
            except BaseException:
                _ended[graph] = time.monotonic()
                raise

    def end(method: Callable[..., None], graph: object, /, *args: Any, **kwargs: Any) -> None:
        try:
            method(graph, *args, **kwargs)
        finally:
            _note_addresses()
            _ended[graph] = time.monotonic()

    patch(torch.cuda.CUDAGraph, "capture_begin", begin)
    patch(torch.cuda.CUDAGraph, "capture_end", end)


def _leave_lock_to_parent() -> None:
    global lock
    lock = reentrant_lock()


os.register_at_fork(after_in_child=_leave_lock_to_parent)


def _allocator_lists_blocks() -> bool:
    return bool(torch.cuda.get_allocator_backend() == "native")


def _note_addresses() -> None:
    if _allocator_lists_blocks():
        for segment in torch.cuda.memory_snapshot(include_traces=False):
            used = (each for each in segment["blocks"] if each["state"] != "inactive")
            _addresses.update(each["address"] for each in used)


@functools.cache
def _find_unwatched() -> None:
    """Search the heap for the graphs from before `watch`."""
    watch()
    kind = torch.cuda.CUDAGraph
    for each in gc.get_referrers(kind, *kind.__subclasses__()):
        if issubclass(type(each), kind):
            _ended.setdefault(each, 0.0)
    if _ended:
        _note_addresses()


def captured_since(moment: float) -> bool:
    """Whether a graph lives whose capture ended after that moment, which came after `watch`."""
    return any(end >= moment for end in _ended.copy().values())


def is_capturing() -> bool:
    """Whether any thread captures a graph, and has begun that after `watch`."""
    return captured_since(math.inf)


def may_read(device: torch.device) -> bool:
    """Whether a graph lives that may read any of the device's memory."""
    if device.type != "cuda":
        return False
    _find_unwatched()
    return bool(_ended)


def may_have_address(storage: torch.UntypedStorage) -> bool:
    """False if the storage got its memory after the last capture, as a later model's did."""
    if not may_read(storage.device):
        return False
    is_listed = _allocator_lists_blocks() and storages.is_allocated(storage)
    return not is_listed or is_capturing() or storage.data_ptr() in _addresses
