"""What a module has got since it was bound, and may have made from its weights.

An update replaces the weights, and cannot reach a cache, a fused layer or a quantised copy. Nothing
records where a value came from. So all new or changed data that a call can read counts as derived,
unless there is a reason why it cannot be.
"""

from __future__ import annotations

import collections
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS, HOOKS, PARAMETERS, PRE_HOOKS, SUBMODULES
from weighthost._eager.reachable import ATOMS, Search
from weighthost._eager.slots import places_of, slots_of
from weighthost._eager.tensors import is_dense

# The names of what is made from a sequence's length, or lasts for only one sequence.
_POSITIONAL = re.compile(r"rotary|(?<!p)rope|position|pos_?emb|sinusoid|kv_?cache", re.IGNORECASE)


class State:
    """The data that a module has now besides its weights, to compare with later."""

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
        self._known = [(_reference(value), _version(value)) for _, _, value in self._others()]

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

    def shares_with(self, other: torch.nn.Module) -> bool:
        """Whether `other` has any of the weights, as what torch exports or scripts of them has."""
        theirs = {_identity(tensor) for _, _, tensor in places_of(other)}
        ours = (each for root in self.roots() for each in places_of(root)) if theirs else ()
        return any(
            place.is_persistent(owner) and _identity(tensor) in theirs
            for place, owner, tensor in ours
        )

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
        """The data that is no weight, with its name and its layer."""
        search, seen, torchs = Search(), set[int](), _attributes_of_every_module()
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
            for name, value in search.class_attributes(type(layer)).items():
                yield from ((at, layer, each) for at, each in search.data_in(name, value))
            values = {
                name: value
                for name, value in attributes.items()
                if name not in torchs and type(value) not in ATOMS
            }
            if attributes[PRE_HOOKS] or attributes[HOOKS]:
                values["hooks"] = [*attributes[PRE_HOOKS].values(), *attributes[HOOKS].values()]
            for name, tensor in (*attributes[PARAMETERS].items(), *attributes[BUFFERS].items()):
                if not (weights and name in weights):
                    values[name] = tensor
                elif kept_on_weight := getattr(tensor, "__dict__", None):
                    values[name] = kept_on_weight
            for name, value in values.items():
                if isinstance(value, float) and name in getattr(layer, "__constants__", ()):
                    continue  # A setting of one of torch's layers, such as a dropout's rate.
                for at, each in search.data_in(prefix + name, value, floats=not adapters):
                    yield at, layer, each


@functools.cache
def _attributes_of_every_module() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module()))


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


def _reference(value: Any) -> Callable[[], Any]:
    """A weak one, unless the value is a number. Whatever is computed anew is another object."""
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value


def _version(value: Any) -> int:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return 0
    return 0 if value.is_inference() else int(getattr(value, torch_private.VERSION))


def _memory(value: Any) -> int | None:
    return value.untyped_storage().data_ptr() if is_dense(value) else None


def _identity(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views, if it has memory of its own."""
    return (torch_private.has_storage(tensor) and _memory(tensor)) or id(tensor)


def viewed(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    """The storages of these tensors that further tensors look into."""
    # A view keeps its base alive.
    known = {id(each): each for one in tensors for each in (one, torch_private.base_of(one))}
    uses = collections.Counter(each.untyped_storage() for each in known.values() if is_dense(each))
    return [each for each, count in uses.items() if torch_private.storage_users(each) > count]
