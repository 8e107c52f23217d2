"""Whether a model's weights must stay where they are: for training, a thread or a capture."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from weighthost._common.patches import Wrapper, patch
from weighthost._common.torch import torch
from weighthost._eager.slots import fully_sharded, places_of

if TYPE_CHECKING:
    from torch.nn import Module

# A thread that runs a model stops at the next layer that it calls, so this is for one layer's work.
_LAYER_SECONDS = 2.0

_CALLS = ("forward", "_call_impl", "_wrapped_call_impl")

_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
# The CUDA graphs that any thread is capturing.
_capturing: weakref.WeakSet[object] = weakref.WeakSet()
_lock = threading.RLock()


def watch() -> None:
    def add_group(add: Wrapper, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        _optimizers.add(optimizer)
        return add(optimizer, *args, **kwargs)

    def begin_capture(begin: Wrapper, graph: object, /, *args: Any, **kwargs: Any) -> None:
        with turn():
            begin(graph, *args, **kwargs)
            _capturing.add(graph)

    def end_capture(end: Wrapper, graph: object, /, *args: Any, **kwargs: Any) -> None:
        try:
            end(graph, *args, **kwargs)
        finally:
            _capturing.discard(graph)

    def leave_to_parent() -> None:
        global _lock
        _lock = threading.RLock()

    patch(torch.optim.Optimizer, "add_param_group", add_group)
    patch(torch.cuda.CUDAGraph, "capture_begin", begin_capture)
    patch(torch.cuda.CUDAGraph, "capture_end", end_capture)
    os.register_at_fork(after_in_child=leave_to_parent)


def is_training() -> bool:
    """Whether this process trains any module."""
    return bool(_optimizers)


def is_trained(model: Module) -> bool:
    """Whether an optimiser has one of its parameters, or one has a gradient.

    Neither `training` nor the grad mode tells: validation sets them, and inference may not.
    """
    groups = [group for each in list(_optimizers) for group in each.param_groups]
    optimized = {id(each) for group in groups for each in group["params"]}
    for _, _, tensor in places_of(model, kind=torch.nn.Parameter):
        if id(tensor) in optimized or (tensor.is_leaf and tensor.grad is not None):
            return True
    return False


def is_sharded(model: Module) -> bool:
    """Whether FSDP, old or new, gathers and frees the model's weights around each call."""
    old = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return bool(fully_sharded(model)) or any(isinstance(each, old) for each in model.modules())


def is_capturing() -> bool:
    """Whether any thread captures a CUDA graph, which sharing would spoil."""
    return bool(_capturing)


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """One thread shares at a time. A thread that waits here runs no operator."""
    with _lock:
        yield


def wait_for_threads(layers: Sequence[Module]) -> bool:
    """Within a `turn`, wait until no other thread runs these layers. They must be unseen."""
    members, end = set(map(id, layers)), time.monotonic() + _LAYER_SECONDS
    while time.monotonic() < end:
        if not any(_runs(frame, members) for frame in sys._current_frames().values()):
            return True
        time.sleep(0.001)
    return False


def _runs(frame: FrameType | None, members: set[int]) -> bool:
    while frame is not None:
        if frame.f_globals is globals():  # The thread has the turn, or waits for it.
            return False
        if frame.f_code.co_name in _CALLS and id(frame.f_locals.get("self")) in members:
            return True
        frame = frame.f_back
    return False
