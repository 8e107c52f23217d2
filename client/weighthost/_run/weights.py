"""What counts as a model's weights under `run`, and which of them cannot be shared."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS, PARAMETERS, pytree
from weighthost._eager import hooks
from weighthost._eager.aliases import script_constants
from weighthost._eager.figures import mark_of
from weighthost._eager.slots import Slot, dense_slots, slots_of, weights_of
from weighthost._eager.tensors import has_own_memory, is_dense

if TYPE_CHECKING:
    from torch.nn import Module

# A build costs each process more memory than this, and its first call some milliseconds.
TINY_BYTES = 32 << 10

OPAQUE = "they are packed, sparse or on another kind of device, and only dense tensors are shared"


def are_tiny(layers: Iterable[Module]) -> bool:
    """A quick look at the layers' own tensors, since every new module gets one."""
    total, script = 0, torch.jit.ScriptModule
    for layer in layers:
        if isinstance(layer, script) or _is_packed(layer):
            return False
        for tensor in (*getattr(layer, PARAMETERS).values(), *getattr(layer, BUFFERS).values()):
            total += 0 if tensor is None else size_of(tensor)
        if total >= TINY_BYTES:
            return False
    return True


def size_of(tensor: torch.Tensor) -> int:
    """A lazy tensor may turn out to have any size."""
    return TINY_BYTES if torch.nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.itemsize


def size(slots: Mapping[str, Slot]) -> int:
    return sum(slot.tensor.nbytes for slot in slots.values())


def are_stand_ins(module: Module) -> bool:
    """Whether its tensors are for this call alone, as lazy ones and `functional_call`'s are."""
    first = next(module.parameters(), None)
    if first is None or isinstance(first, torch.nn.Parameter):
        return first is not None and torch.nn.parameter.is_lazy(first)
    return not any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())


def shareable(model: Module, left_alone: Iterable[Module]) -> dict[str, Slot]:
    """The dense weights, but for those of modules that are bound to a name, which updates them."""
    bound = [module for module in hooks.guarded() if _is_bound(module)]
    skipped = {layer for module in (*left_alone, *bound) for layer in module.modules()}
    slots = weights_of(model, hidden=True)
    if size(slots) < TINY_BYTES:  # Beside other weights, non-persistent buffers are caches.
        slots = dense_slots(model)
    found = {name: slot for name, slot in slots.items() if slot.owner not in skipped}
    for name, layer, tensor in _constants(model):
        if is_dense(tensor):
            found[name] = Slot(name, tensor, layer, tensor, persistent=True)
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
