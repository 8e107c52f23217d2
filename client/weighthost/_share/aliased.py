"""Which of a module's tensors the program also reaches through tensors of its own."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from weighthost._common import render, torch_private
from weighthost._common.torch import torch
from weighthost._eager import hooks
from weighthost._eager.figures import mark_of
from weighthost._eager.slots import Slot, dense_slots, weights_of
from weighthost._eager.tensors import is_dense
from weighthost.errors import UsageError


def _aliased(modules: Iterable[torch.nn.Module], slots: Mapping[str, Slot]) -> list[str]:
    """The slots whose memory a tensor outside these modules looks into."""
    own = [slot.tensor for module in modules for slot in dense_slots(module).values()]
    with torch_private.no_torch_function():
        # A view keeps its base alive.
        known: dict[int, Any] = {
            id(each): each for tensor in own for each in (tensor, torch_private.base_of(tensor))
        }
        uses = collections.Counter(
            each.untyped_storage() for each in known.values() if is_dense(each)
        )
        storages = {name: slot.tensor.untyped_storage() for name, slot in slots.items()}
    return [n for n, each in storages.items() if torch_private.storage_users(each) > uses[each]]


def check_no_views() -> None:
    """Raise if the program holds views of what it has shared. Reading one wakes no sleeper."""
    modules = hooks.guarded()
    shared = {
        f"{type(module).__name__}.{name}": slot
        for module in modules
        for name, slot in weights_of(module, hidden=True).items()
        if (mark := mark_of(slot.tensor)) and mark.origin
    }
    if names := _aliased(modules, shared):
        raise UsageError(
            f"this process stays awake while it reaches {render.some(names, 3)} through a "
            "state_dict, a view or an output's autograd graph; delete those, or use torch.no_grad()"
        )
