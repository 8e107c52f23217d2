"""Tensors that a module keeps in plain attributes, where replacing a parameter does not reach."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS, PARAMETERS, SUBMODULES
from weighthost._eager.slots import ATTRIBUTES, Place, places_of
from weighthost._eager.tensors import has_own_memory

# How deep to look into lists, tuples and dicts. The limit also ends a cycle.
_DEPTH = 3


def _attributes(module: torch.nn.Module) -> list[tuple[Place, torch.nn.Module, Any]]:
    """The attributes that may hold tensors, other than the module's own tables."""
    found = places_of(module, [ATTRIBUTES], (torch.Tensor, list, tuple, dict))
    return [each for each in found if each[0].attribute not in (PARAMETERS, BUFFERS, SUBMODULES)]


def _within(value: Any, depth: int = _DEPTH) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _within(each, depth - 1)


def _memory(tensor: torch.Tensor) -> int | None:
    if not has_own_memory(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        return None
    return tensor.untyped_storage().data_ptr() or None


def left_behind(
    module: torch.nn.Module, registered: Iterable[torch.Tensor], hosted: Iterable[torch.Tensor]
) -> tuple[list[str], list[str]]:
    """The attributes that are on the meta device, and those that are views of `hosted` tensors."""
    known, memory = set(map(id, registered)), set(filter(None, map(_memory, hosted)))
    attributes = _attributes(module)
    # The old weight_norm and spectral_norm compute `weight` from `weight_v` before each call.
    known.update(
        id(value) for at, owner, value in attributes if hasattr(owner, f"{at.attribute}_v")
    )
    on_meta, views = [], []
    for place, _, value in attributes:
        others = [tensor for tensor in _within(value) if id(tensor) not in known]
        if any(tensor.is_meta for tensor in others):
            on_meta.append(place.name)
        if any(_memory(tensor) in memory for tensor in others):
            views.append(place.name)
    return on_meta, views


def redirect(module: torch.nn.Module, successors: Mapping[int, torch.Tensor]) -> None:
    """Replace each tensor that has one of these ids, wherever the module holds the tensor."""
    for place, owner, value in _attributes(module):
        # setattr would register a parameter.
        vars(owner)[place.attribute] = _replaced(value, successors)


# Not a closure: one that calls itself is a cycle, and would keep the views and their lease.
def _replaced(value: Any, successors: Mapping[int, torch.Tensor], depth: int = _DEPTH) -> Any:
    if not any(id(tensor) in successors for tensor in _within(value, depth)):
        return value
    if isinstance(value, torch.Tensor):
        return successors[id(value)]
    if isinstance(value, tuple):
        items = [_replaced(each, successors, depth - 1) for each in value]
        return getattr(type(value), "_make", type(value))(items)
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        value[key] = _replaced(value[key], successors, depth - 1)
    return value
