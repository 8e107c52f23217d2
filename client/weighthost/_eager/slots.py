"""Listing a module's tensors.

`places_of` is the walk. `slots_of` joins the places of tied tensors, and looks inside wrappers and
offloading hooks for the tensors that have memory.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS, PARAMETERS
from weighthost._eager.tensors import (
    attached_to,
    dressed_as,
    is_dense,
    is_distributed,
    is_wrapper,
    parts,
)
from weighthost._weights import guard

ATTRIBUTES = "__dict__"

# A kernel may write a buffer through a raw pointer, unseen by the guard. Counters, statistics and
# workspaces are this small, and sharing them gains little. Quantised weights are larger.
MOST_SMALL_BUFFER_BYTES = 1 << 20


class Place(NamedTuple):
    """Where a module keeps a value: in which submodule, which of its tables, and under what key."""

    prefix: str
    registry: str
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.prefix}.{self.attribute}" if self.prefix else self.attribute

    def is_persistent(self, owner: torch.nn.Module) -> bool:
        """False for a buffer that the module computes, and that no checkpoint holds."""
        return self.attribute not in torch_private.non_persistent_buffers(owner)

    def clear(self, root: torch.nn.Module) -> None:
        """Delete the attribute, whichever table has it."""
        owner = root.get_submodule(self.prefix)
        for registry in (PARAMETERS, BUFFERS, ATTRIBUTES):
            getattr(owner, registry).pop(self.attribute, None)

    def put(self, root: torch.nn.Module, value: Any) -> None:
        owner = root.get_submodule(self.prefix)
        table = getattr(owner, self.registry)
        if self.attribute not in table:
            self.clear(root)
        table[self.attribute] = value
        if isinstance(owner, torch.nn.RNNBase) and self.registry == PARAMETERS:
            setattr(owner, self.attribute, value)  # It also keeps a list of its weights.


def places_of(
    root: torch.nn.Module,
    registries: Collection[str] = (PARAMETERS, BUFFERS),
    kind: Any = None,
    *,
    prefix: str = "",
    repeat: bool = False,
) -> Iterator[tuple[Place, torch.nn.Module, Any]]:
    """Each tensor, or each value of another `kind`, with its place and the submodule that owns it.

    With `repeat`, a submodule that has several names comes up under each.
    """
    kind = kind or torch.Tensor
    for path, owner in root.named_modules(prefix=prefix, remove_duplicate=not repeat):
        for registry in registries:
            for attribute, value in list(getattr(owner, registry).items()):
                if isinstance(value, kind):
                    yield Place(path, registry, attribute), owner, value


@dataclass
class Slot:
    """One tensor with memory of its own. Tied weights are one slot with several places."""

    name: str
    tensor: torch.Tensor
    # The submodule, and what it has registered: the tensor itself, a wrapper or a DTensor around
    # it, or the meta tensor that stands for it while it is offloaded.
    owner: torch.nn.Module
    registered: torch.Tensor
    persistent: bool = False
    # By each of the tensor's names: the object and the attribute that hold it.
    places: dict[str, tuple[Any, str]] = field(default_factory=dict)

    @property
    def is_buffer(self) -> bool:
        return self.tensor is self.registered and not isinstance(self.tensor, torch.nn.Parameter)

    @property
    def is_state(self) -> bool:
        """Whether a write is part of the module's own work, so that an update may undo it."""
        return self.is_buffer or getattr(self.owner, "max_norm", None) is not None

    @property
    def is_small_gpu_buffer(self) -> bool:
        """Each process has its own copy of such a one, from the start."""
        holder, attribute = self.places.get(self.name, (None, ""))
        if holder is not self.owner or attribute not in getattr(holder, BUFFERS):
            return False
        tensor = self.current()
        if not (is_dense(tensor) and guard.is_needed(tensor.device)):
            return False
        return tensor.untyped_storage().nbytes() <= MOST_SMALL_BUFFER_BYTES

    def put(self, tensor: torch.Tensor) -> None:
        """Replace the tensor in all its places. The new one gets its class and attributes."""
        if type(self.tensor) is not torch.Tensor or vars(self.tensor):
            tensor = dressed_as(self.tensor, tensor, requires_grad=False)
        for holder, attribute in self.places.values():
            setattr(holder, attribute, tensor)

    def current(self) -> torch.Tensor:
        tensor: torch.Tensor = getattr(*self.places[self.name])
        return tensor


def slots_of(root: torch.nn.Module, prefix: str = "", without: Collection[str] = ()) -> list[Slot]:
    """The slots of the parameters and buffers, with or without values."""
    slots: dict[int, Slot] = {}
    offloaded = dict(_offloaded(root, prefix))
    for place, owner, registered in places_of(root, prefix=prefix, repeat=True):
        path = place.name
        if path in without:
            continue
        home = offloaded.get(path, (owner, place.attribute))
        outer = getattr(*home) if path in offloaded else registered
        for name, tensor, holder in parts(path, outer, home):
            if isinstance(tensor, torch.Tensor):
                slot = slots.setdefault(id(tensor), Slot(name, tensor, owner, registered))
                slot.places[name] = holder
                slot.persistent |= place.is_persistent(owner)
    return list(slots.values())


class _Offloaded:
    """Holds the tensors in the dict of one of accelerate's hooks, as attributes."""


_owners: weakref.WeakKeyDictionary[object, _Offloaded] = weakref.WeakKeyDictionary()


def _offloaded(root: torch.nn.Module, prefix: str) -> Iterator[tuple[str, tuple[object, str]]]:
    """The tensors that a `device_map` has left in host memory: name, then holder and attribute.

    accelerate puts such a parameter on the meta device, and copies the real one to the GPU for each
    call. Relies on its hooks' `weights_map`: a dict, perhaps inside `dataset` or `state_dict`.
    """
    for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
        outer = vars(module).get("_hf_hook")
        for hook in getattr(outer, "hooks", [outer]):
            if not getattr(hook, "offload", False):
                continue
            tensors, start = hook.weights_map, ""
            while hasattr(tensors, "dataset"):
                tensors, start = tensors.dataset, tensors.prefix + start
            tensors = getattr(tensors, "state_dict", tensors)
            if not isinstance(tensors, dict):
                continue
            holder = _owners.setdefault(hook, _Offloaded())
            holder.__dict__ = tensors
            for listing in (module.named_parameters, module.named_buffers):
                for name, tensor in listing(recurse=hook.place_submodules, remove_duplicate=False):
                    if tensor.is_meta and start + name in tensors:  # Any other is on the disk.
                        yield f"{path}.{name}".lstrip("."), (holder, start + name)


def dense_slots(root: torch.nn.Module, without: Collection[str] = ()) -> dict[str, Slot]:
    """By name, the slots that have values, and the tensors in their attributes, such as scales."""
    slots = [slot for slot in slots_of(root, without=without) if is_dense(slot.tensor)]
    seen = {id(slot.tensor) for slot in slots}
    found = {}
    for slot in slots:
        found[slot.name] = slot
        attached = list(attached_to(slot.name, slot.tensor, seen))
        if is_wrapper(slot.registered):
            attached += attached_to(slot.name.rpartition(".")[0], slot.registered, seen)
        for name, tensor in attached:
            found[name] = replace(slot, name=name, tensor=tensor, places={})
    return found


def weights_of(
    root: torch.nn.Module, without: Collection[str] = (), *, hidden: bool = False
) -> dict[str, Slot]:
    """The dense slots that a checkpoint fills.

    With `hidden`, also the offloaded ones, and this rank's parts of DTensor parameters.
    """
    takes_parts = hidden and not fully_sharded(root)

    def is_wanted(registered: torch.Tensor) -> bool:
        if is_distributed(registered):
            return takes_parts and isinstance(registered, torch.nn.Parameter)
        return hidden or not registered.is_meta

    slots = dense_slots(root, without).items()
    return {name: slot for name, slot in slots if slot.persistent and is_wanted(slot.registered)}


def fully_sharded(root: torch.nn.Module) -> list[Any]:
    """FSDP keeps a view of these modules' local parts, and would go on reading the old memory."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [module for module in root.modules() if isinstance(module, kind)] if kind else []


def settle_wrappers(slots: Iterable[Slot]) -> None:
    """A wrapper has a device of its own, which has to become that of its new inner tensors."""
    for slot in slots:
        wrapper, _ = slot.places[slot.name]
        if isinstance(wrapper, torch.Tensor) and wrapper.device != slot.current().device:
            old: Any = wrapper
            names, context = old.__tensor_flatten__()
            inner = {name: getattr(old, name) for name in names}
            new = type(old).__tensor_unflatten__(inner, context, old.size(), old.stride())
            vars(new).update(vars(old) | vars(new))
            torch.utils.swap_tensors(old, new)


class Extra(NamedTuple):
    """What a module's `state_dict` has beyond its parameters and buffers."""

    name: str
    owner: torch.nn.Module
    value: Any

    @property
    def is_extra_state(self) -> bool:
        return self.name.rpartition(".")[2] == "_extra_state"

    @property
    def can_be_hosted(self) -> bool:
        return self.is_extra_state and isinstance(self.value, torch.Tensor)


def extras_of(module: torch.nn.Module) -> Iterator[Extra]:
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for key, value in torch_private.custom_state(owner).items():
            if key not in getattr(owner, PARAMETERS) and key not in getattr(owner, BUFFERS):
                yield Extra(f"{prefix}.{key}".lstrip("."), owner, value)
