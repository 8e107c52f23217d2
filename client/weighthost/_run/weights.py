"""What counts as a model's weights under `run`, and which of them cannot be shared."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS, PARAMETERS, SUBMODULES, pytree
from weighthost._eager import hooks
from weighthost._eager.aliases import script_constants
from weighthost._eager.figures import mark_of
from weighthost._eager.slots import Slot, dense_slots, slots_of, weights_of
from weighthost._eager.tensors import has_own_memory, is_dense
from weighthost._weights import guard

if TYPE_CHECKING:
    from torch.nn import Module

# A build costs each process more memory than this, and its first call some milliseconds.
TINY_BYTES = 32 << 10

_TABLES = PARAMETERS, BUFFERS, SUBMODULES

OPAQUE = "they are packed, sparse or on another kind of device, and only dense tensors are shared"
IN_ATTRIBUTES = "they are plain attributes of a module, which it may use as caches"


def are_tiny(layers: Iterable[Module]) -> bool:
    """A quick look at the layers' own tensors, since every new module gets one."""
    total = 0
    for layer in layers:
        state = vars(layer)
        tensors: list[torch.Tensor] = []
        # Most of torch's own layers have nothing but their parameters and buffers.
        if not type(layer).__module__.startswith("torch.nn."):
            if isinstance(layer, torch.jit.ScriptModule) or _is_packed(layer):
                return False
            tensors += _attributes_of(layer).values()
        for tensor in (*tensors, *state[PARAMETERS].values(), *state[BUFFERS].values()):
            if tensor is not None:
                total += size_of(tensor)
        if total >= TINY_BYTES:
            return False
    return True


def size_of(tensor: torch.Tensor) -> int:
    try:
        return tensor.numel() * tensor.itemsize
    except ValueError:  # A lazy tensor, which may turn out to have any size.
        return TINY_BYTES


def size(slots: Mapping[str, Slot]) -> int:
    return sum(slot.tensor.nbytes for slot in slots.values())


def are_stand_ins(module: Module, model: Module) -> bool:
    """Whether the tensors are for this call alone, as lazy ones and `functional_call`'s are."""
    first = next(itertools.chain(module.parameters(), model.parameters()), None)
    if first is None or isinstance(first, torch.nn.Parameter):
        return first is not None and torch.nn.parameter.is_lazy(first)
    return not any(isinstance(each, torch.jit.ScriptModule) for each in model.modules())


def shareable(model: Module, left_alone: Iterable[Module]) -> dict[str, Slot]:
    """The dense weights, but for those of modules that are bound to a name, which updates them."""
    bound = [module for module in hooks.guarded() if _is_bound(module)]
    skipped = {layer for module in (*left_alone, *bound) for layer in module.modules()}
    slots = weights_of(model, hidden=True)
    further = list(_constants(model))
    # Beside other weights, non-persistent buffers and plain attributes are caches.
    if size(slots) < TINY_BYTES:
        slots = dense_slots(model)
        # Kernels often write an attribute through its address, which no guard would see.
        further += [each for each in _attributes(model) if not guard.is_needed(each[2].device)]
    for name, layer, tensor in further:
        if is_dense(tensor):
            slots[name] = Slot(name, tensor, layer, tensor, persistent=True)
    return {name: slot for name, slot in slots.items() if slot.owner not in skipped}


def in_attributes(model: Module, slots: Mapping[str, Slot]) -> dict[str, int]:
    """By name, the bytes of the plain attributes that have memory apart from these slots."""
    known, sizes = {slot.tensor.untyped_storage() for slot in slots.values()}, {}
    for name, _, tensor in _attributes(model):
        if tensor.untyped_storage() not in known and not mark_of(tensor):
            known.add(tensor.untyped_storage())
            sizes[name] = tensor.untyped_storage().nbytes()
    return sizes


def _attributes(model: Module) -> Iterator[tuple[str, Module, torch.Tensor]]:
    for prefix, layer in model.named_modules():
        for name, tensor in _attributes_of(layer).items():
            if is_dense(tensor) and tensor.is_leaf:
                yield f"{prefix}.{name}".lstrip("."), layer, tensor


def _attributes_of(layer: Module) -> dict[str, torch.Tensor]:
    """The tensors in a layer's plain attributes, and in its lists, tuples and dicts of tensors."""
    found, tensor_class = {}, torch.Tensor
    for name, value in vars(layer).copy().items():
        if issubclass(type(value), tensor_class):
            found[name] = value
        elif type(value) in (list, tuple, dict) and value and name not in _TABLES:
            values = iter(value.values() if type(value) is dict else value)
            # A vocabulary, say, is left at its first word.
            for at, tensor in enumerate(itertools.takewhile(torch.is_tensor, values)):
                found[f"{name}.{at}"] = tensor
    return found


def _is_bound(module: Module) -> bool:
    marks = map(mark_of, module.parameters())
    return any(mark and not mark.origin for mark in marks)


def opaque(model: Module) -> dict[str, int]:
    """By name, the bytes of the weights that no shape, strides and storage describe."""
    found = [(slot.name, slot.tensor) for slot in slots_of(model) if slot.persistent]
    found += [(name, tensor) for name, _, tensor in _constants(model)]
    for name, layer in model.named_modules():
        if _is_packed(layer):
            found += [
                (name, each) for each in pytree.tree_leaves(torch_private.custom_state(layer))
            ]
        elif isinstance(layer, torch.jit.ScriptModule):
            found += [(name, each) for each in _packed_in(layer)]
    sizes: dict[str, int] = {}
    for name, tensor in found:
        if has_own_memory(tensor) and not (is_dense(tensor) or tensor.is_meta):
            sizes[name] = sizes.get(name, 0) + size_of(tensor)
    return sizes


def _is_packed(layer: Module) -> bool:
    """Whether it may keep its weights in a C++ object, as torch's own quantised layers do."""
    return type(layer).__module__.startswith("torch.ao.nn.quantized")


def _packed_in(script: Module) -> list[Any]:
    """The tensors of a quantised layer that has been scripted."""
    packed: Any = getattr(script, "_packed_params", None)
    return pytree.tree_leaves(packed.unpack()) if hasattr(packed, "unpack") else []


def _constants(model: Module) -> Iterator[tuple[str, Module, torch.Tensor]]:
    for prefix, layer in model.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            for at, tensor in enumerate(script_constants(layer)):
                yield f"{prefix}.constant{at}".lstrip("."), layer, tensor
