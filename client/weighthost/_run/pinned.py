"""Whether a model's weights must stay where they are: for training, a thread or a capture."""

from __future__ import annotations

import contextlib
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from weighthost._common import torch_private
from weighthost._common.patches import Wrapper, patch
from weighthost._common.torch import torch
from weighthost._eager import derived
from weighthost._eager.slots import fully_sharded, places_of
from weighthost._eager.tripwire import Tripwire
from weighthost._model import idle
from weighthost._weights import graphs

if TYPE_CHECKING:
    from torch.nn import Module

# A thread that runs a model stops at the next layer that it calls, so this is for one layer's work.
_LAYER_SECONDS = 2.0

_CALLS = ("forward", "_call_impl", "_wrapped_call_impl")

_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def watch() -> None:
    def add_group(add: Wrapper, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        _optimizers.add(optimizer)
        return add(optimizer, *args, **kwargs)

    patch(torch.optim.Optimizer, "add_param_group", add_group)
    graphs.watch()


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


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """One thread shares at a time. A thread that waits here runs no operator."""
    with graphs.lock:
        yield


def is_within_call(modules: Sequence[Module]) -> bool:
    """Whether this thread is running one of these modules."""
    return _runs(sys._getframe(1), set(map(id, modules)))


def wait_for_threads(layers: Sequence[Module]) -> bool:
    """Within a `turn`, wait until no other thread runs these layers. They must be unseen."""
    members, end = set(map(id, layers)), time.monotonic() + _LAYER_SECONDS
    while time.monotonic() < end:
        if not any(_runs(frame, members) for frame in sys._current_frames().values()):
            return True
        time.sleep(0.001)
    return False


@contextlib.contextmanager
def unused(model: Module) -> Iterator[bool]:
    """Within a `turn`: whether no thread can be using the weights, or begin to during the block.

    Outside a call, another thread may be doing anything with a model, such as loading it.
    """

    def wait() -> None:
        with turn():
            pass

    wire = Tripwire([model], wait)
    try:
        with torch_private.no_torch_function():
            is_viewed = derived.viewed([*model.parameters(), *model.buffers()])
        yield wire.is_complete and not is_viewed and not idle.is_computing()
    finally:
        wire.remove()


def _runs(frame: FrameType | None, members: set[int]) -> bool:
    while frame is not None:
        if frame.f_globals is globals():  # The thread has the turn, or waits for it.
            return False
        if frame.f_code.co_name in _CALLS and id(frame.f_locals.get("self")) in members:
            return True
        frame = frame.f_back
    return False
