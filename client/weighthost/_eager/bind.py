"""Giving a module the shared views as its tensors."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS, PARAMETERS, SUBMODULES
from weighthost._common.transformers import Translator
from weighthost._eager.aliases import Aliases
from weighthost._eager.binding import Binding
from weighthost._eager.custom_load import CustomLoad, has_custom_load
from weighthost._eager.link import Offer, difference
from weighthost._eager.slots import (
    ATTRIBUTES,
    Place,
    Slot,
    extras_of,
    places_of,
    settle_wrappers,
    slots_of,
)
from weighthost._eager.tensors import has_own_memory, is_dense
from weighthost._protocol.keys import spellings
from weighthost._protocol.names import bare_keys, is_compilers
from weighthost._weights.views import StorageKey, Weights
from weighthost.errors import MismatchError

_LOST = (
    "on the meta device and not among the weights (build the module inside "
    "`with weighthost.empty_parameters():` or, if they are made from parameters, as usual)"
)
_VIEWS = "views of tensors that are to be replaced (take them in forward instead)"
_NOTHING = "no hosted name is one of the module's (bind the submodule that has these weights)"
_UNHOSTED = "state that is not hosted (pass strict=False, and set it yourself)"


def bind(
    module: torch.nn.Module,
    weights: Weights,
    hosted: dict[str, int],
    translate: Translator | None = None,
    shared: Sequence[str] = (),
    *,
    strict: bool = True,
) -> Binding:
    """`hosted` gives each tensor's index by its name. The module changes only if all fits.

    `translate` asks the module's library about hosted names that are not the module's.
    """
    slots, further = slots_of(module), list(extras_of(module))
    ours = bare_keys([*(p for slot in slots for p in slot.places), *(e.name for e in further)])
    theirs = {bare: hosted[key] for key, bare in bare_keys(hosted).items()}
    read_only = weights.matching(shared, "shared")
    convert = functools.partial(_convert, translate) if translate else None
    binding = Binding(weights, slots, strict=strict, convert=convert)
    known = {spelling for bare in ours.values() for spelling in spellings(bare)}
    offer = Offer(theirs, {}, [key for key in theirs if key not in known])
    if convert and offer.unexpected:
        lacking = (s.persistent and theirs.keys().isdisjoint(binding.names_of(s)) for s in slots)
        if strict or any(lacking):
            offer = _with_renamed(offer, convert(weights, theirs), known)

    problems: dict[str, list[str]] = defaultdict(list)
    # For each slot that the version has a tensor for: its index, and whether it is a private copy.
    links: list[tuple[Slot, int | None, bool]] = []
    values: list[tuple[Slot, torch.Tensor]] = []
    computed: list[Slot] = []
    # By name: what the module has computed for a buffer of which the version has other values.
    own_values: dict[str, torch.Tensor | None] = {}
    for slot in slots:
        is_writable = slot.is_state
        found, offered = offer.find(weights, binding.names_of(slot))
        if offered and (why := difference(slot.tensor, list(slot.places), offered)):
            problems["mismatched"].append(f"{slot.name} ({why})")
        elif found:
            own = any(map(weights.is_private, found)) or (
                is_writable and weights.storage_key(found[0]) not in read_only
            )
            links.append((slot, found[0], own))
            if not slot.persistent:
                own_values[slot.name] = _if_other(
                    _own_value(module, slot, strict=strict), offered[0]
                )
        elif offered:
            values.append((slot, offered[0].to(weights.device_for(ours[slot.name]))))
            links.append((slot, None, is_writable))
        elif (value := _own_value(module, slot, strict=strict)) is not None:
            values.append((slot, value.to(weights.device_for(ours[slot.name]))))
            if not slot.persistent:
                computed.append(slot)
        else:
            problems["missing" if slot.persistent else _LOST].append(slot.name)
    for each in further:
        if each.is_extra_state and ours[each.name] in theirs:
            entry = weights.manifest.tensors[theirs[ours[each.name]]]
            binding.extra_states[entry.name] = each.owner
        elif strict and each.value is not None:
            problems[_UNHOSTED].append(each.name)
    unexpected = [key for key in offer.unexpected if not is_compilers(key)]
    if strict and unexpected:
        problems["unexpected"] = unexpected
    indexed = [(slot, index) for slot, index, _ in links if index is not None]
    aliases, movable = _movable(weights, indexed)
    moved = {storage.data_ptr() for storage in movable}
    for kind, name in _left_behind(module, slots, [slot for slot, *_ in links], moved):
        problems[kind].append(name)
    if not (problems or links or binding.extra_states) and (slots or further):
        problems[_NOTHING] = [
            f"{render.some(list(hosted), 3)} against {render.some(list(ours), 3)}"
        ]
    if problems:
        raise _mismatch(weights.lease.model.name, module, problems)

    if movable:
        weights.synchronize()  # Queued work may be reading the memory that is freed.
    for storage, at in movable.items():
        aliases.guard(storage)
        binding.copies.adopt(at, storage, keeps_writes=False)
    values += [(slot, binding.copies.view(index)) for slot, index in indexed]
    for slot, value in values:
        slot.put(value)
    settle_wrappers(slots)
    successors = {id(slot.tensor): slot.current() for slot, _ in values}
    for place, owner, held in _attributes(module):
        # setattr would register a parameter.
        vars(owner)[place.attribute] = _replaced(held, successors)
    for slot, index, own in links:
        binding.link(slot, index, own=own).own_values = own_values.get(slot.name)
    for slot in computed:
        binding.link(slot, None, own=True)
    binding.set_extra_states()
    if has_custom_load(module):
        offered_slots = {id(slot) for slot, *_ in links}
        unhosted = {name for slot in slots if id(slot) not in offered_slots for name in slot.places}
        binding.load = CustomLoad(module, unhosted)
        binding.load(weights)
    _warn_of_copies(weights, offer)
    return binding


def _movable(weights: Weights, hosted: list[tuple[Slot, int]]) -> tuple[Aliases, dict[Any, int]]:
    """The storages with several tensors that can take hosted memory whole, each with its index.

    Their other tensors then have the hosted values too, as after `load_state_dict`.
    """
    alike = [
        (s.tensor, at) for s, at in hosted if is_dense(s.tensor) and weights.is_like(at, s.tensor)
    ]
    aliases = Aliases(tensor for tensor, _ in alike)
    found: dict[Any, dict[StorageKey, int]] = defaultdict(dict)
    for tensor, index in alike:
        found[tensor.untyped_storage()][weights.storage_key(index)] = index
    return aliases, {
        storage: next(iter(indices.values()))
        for storage, indices in found.items()
        if len(indices) == 1 and aliases.has_further(storage) and not aliases.obstacle(storage)
    }


def _convert(translate: Translator, weights: Weights, hosted: Mapping[str, int]) -> Offer | None:
    found = translate({key: weights.view(index) for key, index in hosted.items()})
    if found is None:
        return None
    indices = {name: hosted[key] for name, key in found.keys.items()}
    return Offer(indices, found.converted, found.unexpected)


def _with_renamed(plain: Offer, renamed: Offer | None, known: set[str]) -> Offer:
    """Add what the library makes of the version. The `known` names are the module's."""
    if renamed is None:
        return plain
    indices = {**plain.indices, **renamed.indices}
    used = {indices[name] for name in (indices.keys() & known) - renamed.converted.keys()}
    # A tensor for a part that was taken off the module is as unexpected as an unknown one.
    spare = [*renamed.converted, *(name for name, at in renamed.indices.items() if at not in used)]
    unexpected = [name for name in (*renamed.unexpected, *spare) if name not in known]
    return Offer(indices, renamed.converted, unexpected)


def _own_value(module: torch.nn.Module, slot: Slot, *, strict: bool) -> torch.Tensor | None:
    """The value for a tensor that is not hosted, or None if the tensor must be hosted."""
    tensor = slot.tensor
    if slot.name.rpartition(".")[2] == "num_batches_tracked":
        # Packages and older checkpoints lack this counter, and load_state_dict allows that.
        return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor
    if slot.persistent:
        return None if strict or tensor.is_meta else tensor.detach()
    return _recompute(module, slot) if tensor.is_meta else tensor


def _if_other(own: torch.Tensor | None, hosted: torch.Tensor) -> torch.Tensor | None:
    if own is None or not is_dense(own) or torch.equal(own.to(hosted.device), hosted):
        return None
    return own.detach().clone()


def _recompute(root: torch.nn.Module, slot: Slot) -> torch.Tensor | None:
    """A meta buffer's value, if one of the module's own initialisers sets all of it."""
    if not slot.is_buffer:
        return None
    # transformers has the initialiser in a model above; timm and torch, in the module itself.
    initialisers: list[Callable[[], object]] = []
    path = slot.name.split(".")[:-1]
    for depth in range(len(path), -1, -1):
        above: Any = root.get_submodule(".".join(path[:depth]))
        if hasattr(above, "base_model_prefix") and hasattr(above, "_init_weights"):
            initialisers.append(functools.partial(above._init_weights, slot.owner))
    for method in ("init_non_persistent_buffers", "reset_parameters"):
        if hasattr(slot.owner, method):
            initialisers.append(getattr(slot.owner, method))
    for initialise in initialisers:
        # From two different starts: only what was really computed comes out the same.
        first, second = (_attempt(slot, initialise, start) for start in (0, 1))
        if first is not None and second is not None and torch.equal(first, second):
            return first
    return None


def _attempt(slot: Slot, initialise: Callable[[], object], start: int) -> torch.Tensor | None:
    owner, attribute = slot.places[slot.name]
    with contextlib.ExitStack() as restore:
        # The initialiser sets the other tensors too, and some of those may be shared.
        for other in slots_of(owner):
            for holder, name in other.places.values():
                restore.callback(setattr, holder, name, other.tensor)
            other.put(torch.empty_like(other.tensor, device="meta"))
        setattr(owner, attribute, torch.full_like(slot.tensor, start, device="cpu"))
        try:
            with torch.no_grad(), torch.device("cpu"):
                initialise()
        except Exception:
            return None  # The initialiser cannot run this way. The caller reports the buffer.
        value: torch.Tensor = getattr(owner, attribute)
    return None if value.is_meta else value.to(slot.tensor.dtype)


# How deep to look into lists, tuples and dicts. The limit also ends a cycle.
_DEPTH = 3


def _attributes(module: torch.nn.Module) -> list[tuple[Place, torch.nn.Module, Any]]:
    """The plain attributes that may hold tensors, where replacing a parameter does not reach."""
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


def _left_behind(
    module: torch.nn.Module, slots: list[Slot], hosted: list[Slot], moved: set[int]
) -> Iterator[tuple[str, str]]:
    """Each fault and name of an attribute that is on the meta device, or a view of `hosted`.

    The views of the memory at the `moved` addresses follow it.
    """
    known = {id(slot.tensor) for slot in slots}
    memory = {_memory(slot.tensor) for slot in hosted} - {None} - moved
    replaced = set(map(id, hosted))
    for slot in slots:
        if id(slot) not in replaced and _memory(slot.tensor) in memory:
            yield _VIEWS, slot.name
    attributes = _attributes(module)
    # The old weight_norm and spectral_norm compute `weight` from `weight_v` before each call.
    known.update(
        id(value) for at, owner, value in attributes if hasattr(owner, f"{at.attribute}_v")
    )
    for place, _, value in attributes:
        others = [tensor for tensor in _within(value) if id(tensor) not in known]
        if any(tensor.is_meta for tensor in others):
            yield _LOST, place.name
        if any(_memory(tensor) in memory for tensor in others):
            yield _VIEWS, place.name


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


def _mismatch(name: str, module: object, problems: dict[str, list[str]]) -> MismatchError:
    lines = "\n".join(render.plain(f"  {kind}: {', '.join(problems[kind])}") for kind in problems)
    remedy = "Build the module as the weights were saved"
    if any("torch." in each for each in problems.get("mismatched", ())):
        remedy += ", with module.to(dtype) if need be"
    elif problems.keys() == {"unexpected"}:
        remedy += ", or pass strict=False to leave those tensors unused"
    return MismatchError(f"{name} does not fit this {type(module).__name__}:\n{lines}\n{remedy}.")


def _warn_of_copies(weights: Weights, offer: Offer) -> None:
    copied = sum(each.nbytes for each in offer.converted.values())
    if copied > max(16 << 20, 0.05 * weights.size):
        message = (
            f"this process has its own copy of {render.size(copied)} of "
            f"{weights.lease.model.name}: transformers converted those tensors; "
            "weighthost.share(model) shares the result"
        )
        warnings.warn(message, stacklevel=4)
