"""What a module has got since it was bound, and may have made from its weights.

An update replaces the weights, and cannot reach a cache, a fused layer or a quantised copy. Nothing
records where a tensor came from. So every new or changed tensor in a module counts as derived,
unless there is a reason why it cannot be.
"""

from __future__ import annotations

import collections
import functools
import gc
import inspect
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS, PARAMETERS, SUBMODULES
from weighthost._eager.slots import places_of, slots_of
from weighthost._eager.tensors import is_dense

# How deep to look into an attribute's collections and objects.
_DEPTH = 4

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})

_MEMOISED = type(functools.cache(id))

# The names of what is made from a sequence's length, or lasts for only one sequence.
_POSITIONAL = re.compile(r"rotary|(?<!p)rope|position|pos_?emb|sinusoid|kv_?cache", re.IGNORECASE)


class State:
    """The tensors that a module has now besides its weights, to compare with later."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)
        # By each layer: the attributes that hold its weights.
        self._weights: weakref.WeakKeyDictionary[torch.nn.Module, set[str]] = (
            weakref.WeakKeyDictionary({layer: set() for layer in module.modules()})
        )
        for place, owner, _ in places_of(module):
            if place.is_persistent(owner):
                self._weights[owner].add(place.attribute)
        # A rotary table or a cache of keys and values has a layer to itself, with no weights in it.
        self._positional = weakref.WeakSet(
            layer
            for name, layer in module.named_modules()
            if _POSITIONAL.search(f"{name.rpartition('.')[2]} {type(layer).__name__} ")
            if layer is not module and not any(self._weights[each] for each in layer.modules())
        )
        self._buffers = {name for name, _ in module.named_buffers()}
        self.accept()

    def accept(self) -> None:
        """Nothing that the module has now is out of date."""
        self._known = [(weakref.ref(value), _version(value)) for _, _, value in self._others()]

    def derived(self, *, has_moved: bool = False) -> list[str]:
        """The names of what may be derived. A module that `has_moved` has all its buffers anew."""
        known = {id(each()): version for each, version in self._known}
        found = [
            (name, value)
            for name, layer, value in self._others()
            if known.get(id(value)) != _version(value)
            if not (has_moved and name in self._buffers)
            if not _is_harmless(layer, name, value)
        ]
        if not found:
            return []
        # A weight under a further name, or a view of one, follows the weight.
        weights = {_memory(tensor) for tensor in self.weights()} - {None}
        return [name for name, value in found if _memory(value) not in weights]

    def roots(self) -> list[torch.nn.Module]:
        """The module or, if the program has kept only some layers, the outermost of those."""
        if (module := self._module()) is not None:
            return [module]
        layers = list(self._weights)
        inner = {id(child) for layer in layers for child in layer.children()}
        return [layer for layer in layers if id(layer) not in inner]

    def weights(self) -> list[torch.Tensor]:
        """The tensors that stand where the module had its weights."""
        return [
            slot.tensor
            for root in self.roots()
            for slot in slots_of(root)
            if slot.persistent and self._weights.get(slot.owner)
        ]

    def note_update(self) -> None:
        """Tell the caches that watch a weight's version counter, as `load_state_dict` would."""
        # The update itself may have written a buffer that is no weight.
        self._known = [(reference, _version(reference())) for reference, _ in self._known]
        tensors = [
            table[attribute]
            for layer, attributes in self._weights.items()
            for table in (getattr(layer, PARAMETERS), getattr(layer, BUFFERS))
            for attribute in attributes
            if table.get(attribute) is not None
        ]
        torch.autograd.graph.increment_version(tensors)
        torch.clear_autocast_cache()

    def _others(self) -> Iterator[tuple[str, torch.nn.Module, Any]]:
        """Each tensor that is no weight, with its name and its layer."""
        seen, torchs = set[int](), _attributes_of_every_module()
        pending = [("", root) for root in self.roots()]
        while pending:
            prefix, layer = pending.pop()
            if id(layer) in seen:
                continue
            seen.add(id(layer))
            attributes = vars(layer)
            weights = self._weights.get(layer)
            # PEFT names the parts of its layers that come from an adapter's file.
            adapters = getattr(type(layer), "adapter_layer_names", ()) if weights is None else ()
            for name, child in attributes[SUBMODULES].items():
                if child is not None and name not in adapters:
                    pending.append((f"{prefix}{name}.", child))
            if layer in self._positional:
                continue
            values = {} if id(type(layer)) in seen else _kept_in_classes(layer, seen)
            for name in attributes.keys() - torchs:
                if type(attributes[name]) not in _ATOMS:
                    values[name] = attributes[name]
            for name, tensor in (*attributes[PARAMETERS].items(), *attributes[BUFFERS].items()):
                if not (weights and name in weights):
                    values[name] = tensor
                elif kept_on_weight := getattr(tensor, "__dict__", None):
                    values[name] = kept_on_weight
            for name, value in values.items():
                if value is not None and id(value) not in seen:
                    for each in _tensors_in(value, seen, _DEPTH):
                        yield prefix + name, layer, each


@functools.cache
def _attributes_of_every_module() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module()))


def _kept_in_classes(layer: torch.nn.Module, seen: set[int]) -> dict[str, Any]:
    """The attributes of the layer's classes, since a cache may be one, or a memoised method."""
    kinds = [kind for kind in type(layer).__mro__ if id(kind) not in seen]
    seen.update(map(id, kinds))
    return {
        name: value
        for kind in kinds
        for name, value in vars(kind).items()
        if isinstance(value, dict | list | torch.Tensor | _MEMOISED) and not name.startswith("__")
    }


def _tensors_in(value: Any, seen: set[int], depth: int) -> list[Any]:
    """Also numpy's arrays, and the opaque objects in which torch keeps packed weights."""
    if isinstance(value, dict):
        children: Iterable[Any] = value.values()
    elif isinstance(value, list | tuple | set | collections.deque):
        children = value
    elif isinstance(value, torch.Tensor | torch.ScriptObject) or _is_array(value):
        return [value]
    elif isinstance(value, _MEMOISED):
        children = gc.get_referents(value)
    elif id(value) not in seen and _may_keep_tensors(value):
        seen.add(id(value))
        children = vars(value).values()
    else:
        return []
    if not depth or _ATOMS.issuperset(map(type, children)):
        return []
    others = [child for child in children if type(child) not in _ATOMS]
    return [each for child in others for each in _tensors_in(child, seen, depth - 1)]


def _is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _may_keep_tensors(value: object) -> bool:
    # transformers keeps a key-value cache between two calls of `generate`, and resets it.
    cache = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    is_elsewhere = isinstance(value, (type, ModuleType, torch.nn.Module, cache))
    return hasattr(value, "__dict__") and not is_elsewhere


def _is_harmless(layer: torch.nn.Module, name: str, value: Any) -> bool:
    # The old weight_norm and spectral_norm compute `weight` from `weight_v` before each call.
    is_renewed = hasattr(layer, f"{name.rpartition('.')[2]}_v")
    kind: type = type(layer)
    return is_renewed or _watches_versions(kind) or _are_positions(name, value)


def _are_positions(name: str, value: Any) -> bool:
    """Other integers may come from the weights, as an order of channels does."""
    if not (is_dense(value) and value.dtype == torch.int64):
        return False
    return bool(_POSITIONAL.search(name) or (value.flatten().diff() == 1).all())


@functools.cache
def _watches_versions(kind: type) -> bool:
    """Whether the layer's code reads version counters, as one does that renews its own cache."""
    bases = (base for base in kind.__mro__ if not base.__module__.startswith("torch."))
    methods = (each for base in bases for each in vars(base).values() if inspect.isfunction(each))
    return any(torch_private.VERSION in inspect.unwrap(each).__code__.co_names for each in methods)


def _version(value: Any) -> int:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return 0
    return 0 if value.is_inference() else int(getattr(value, torch_private.VERSION))


def _memory(value: Any) -> int | None:
    return value.untyped_storage().data_ptr() if is_dense(value) else None


def viewed(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    """The storages of these tensors that further tensors look into."""
    # A view keeps its base alive.
    known = {id(each): each for one in tensors for each in (one, torch_private.base_of(one))}
    uses = collections.Counter(each.untyped_storage() for each in known.values() if is_dense(each))
    return [each for each, count in uses.items() if torch_private.storage_users(each) > count]
