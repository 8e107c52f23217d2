"""Giving a module the shared views as its tensors."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._common.transformers import Translator
from weighthost._eager import aliases, extras
from weighthost._eager.binding import Binding, Convert, Renamed
from weighthost._eager.buffers import recompute
from weighthost._eager.slots import Slot, settle_wrappers, slots_of
from weighthost._protocol.keys import find_key
from weighthost._protocol.names import bare_keys, is_compilers
from weighthost._weights.views import Weights
from weighthost.errors import MismatchError

# Less than this is not worth a warning, whatever the model's size.
_NOTABLE_BYTES = 16 << 20
_NOTABLE_SHARE = 0.05

_MISSING, _UNEXPECTED, _MISMATCHED = "missing", "unexpected", "mismatched"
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
    name = weights.lease.model.name
    slots, further = slots_of(module), list(extras.extras_of(module))
    ours = bare_keys([*(p for slot in slots for p in slot.places), *(e.name for e in further)])
    theirs = {bare: hosted[key] for key, bare in bare_keys(hosted).items()}
    read_only = weights.matching(shared, "shared")
    convert = _converting(translate) if translate else None
    binding = Binding(weights, slots, strict=strict, convert=convert)
    copies = binding.copies
    links: list[tuple[Slot, int | None, bool]] = []
    computed: list[Slot] = []
    problems: dict[str, list[str]] = defaultdict(list)
    values: list[tuple[Slot, torch.Tensor]] = []

    indices, converted = _match(slots, ours, theirs, weights, convert, strict=strict)
    for slot in slots:
        # Every buffer is writable, even a quantised one, unless the caller names it in `shared`.
        is_writable = slot.is_buffer or slot.may_be_written
        found = [indices[place] for place in slot.places if place in indices]
        if found and (difference := _difference(slot, [weights.view(each) for each in found])):
            problems[_MISMATCHED].append(f"{slot.name} ({difference})")
        elif found:
            own = any(map(weights.is_private, found)) or (
                is_writable and weights.storage_key(found[0]) not in read_only
            )
            values.append((slot, copies.view(found[0]) if own else weights.view(found[0])))
            links.append((slot, found[0], own))
        elif made := [converted[place] for place in slot.places if place in converted]:
            if difference := _difference(slot, made):
                problems[_MISMATCHED].append(f"{slot.name} ({difference})")
            values.append((slot, made[0].to(weights.device_for(ours[slot.name]))))
            links.append((slot, None, is_writable))
        elif (value := _own_value(module, slot, strict=strict)) is not None:
            values.append((slot, value.to(weights.device_for(ours[slot.name]))))
            if not slot.persistent:
                computed.append(slot)
        else:
            problems[_MISSING if slot.persistent else _LOST].append(slot.name)
    for each in further:
        if each.is_extra_state and (index := theirs.pop(ours[each.name], None)) is not None:
            binding.extra_states[weights.manifest.tensors[index].name] = each.owner
        elif strict and each.value is not None:
            problems[_UNHOSTED].append(each.name)
    if strict and (extra := [key for key in theirs if not is_compilers(key)]):
        problems[_UNEXPECTED] = extra
    left = aliases.left_behind(module, (s.tensor for s in slots), (s.tensor for s, *_ in links))
    for kind, attributes in zip((_LOST, _VIEWS), left, strict=True):
        if attributes:
            problems[kind] += attributes
    if not (problems or links or binding.extra_states) and (slots or further):
        problems[_NOTHING] = [f"{render.some([*hosted], 3)} against {render.some([*ours], 3)}"]
    if problems:
        raise _mismatch(name, module, problems)

    for slot, value in values:
        slot.put(value)
    settle_wrappers(slots)
    aliases.redirect(module, {id(slot.tensor): slot.current() for slot, _ in values})
    for slot, index, own in links:
        binding.link(slot, index, own=own)
    for slot in computed:
        binding.link(slot, None, own=True)
    binding.set_extra_states()
    if hooked := extras.with_load_hooks(module):
        message = (
            f"bind does not run the load_state_dict hooks of {render.some(hooked, 4)}. If they "
            "change weights, load the module as usual and publish it; if they derive values from "
            "them, do that after bind"
        )
        warnings.warn(render.plain(message), stacklevel=3)
    _warn_of_copies(
        name,
        copies.copied_bytes + sum(tensor.nbytes for tensor in converted.values()),
        weights,
        "transformers converted those tensors; weighthost.share(model) shares the result"
        if converted
        else "on a GPU, buffers are copied in case forward writes them; name those that it only "
        "reads with bind(module, shared=[patterns])",
    )
    return binding


def _match(
    slots: Sequence[Slot],
    ours: Mapping[str, str],
    theirs: dict[str, int],
    weights: Weights,
    convert: Convert | None,
    *,
    strict: bool,
) -> tuple[dict[str, int], dict[str, torch.Tensor]]:
    """By place: the hosted tensors' indices, and the tensors that the library has converted.

    The hosted names that are accounted for leave `theirs`.
    """
    hosted, indices = dict(theirs), {}
    for place in (place for slot in slots for place in slot.places):
        if key := find_key(ours[place], ours[place], theirs):
            indices[place] = theirs.pop(key)
    lacking = any(s.persistent and indices.keys().isdisjoint(s.places) for s in slots)
    found = convert(weights, hosted) if convert and theirs and (lacking or strict) else None
    if found is None:
        return indices, {}
    converted = {}
    for place in (place for slot in slots for place in slot.places):
        if ours[place] in found.indices:
            indices[place] = found.indices[ours[place]]
        elif ours[place] in found.converted:
            converted[place] = found.converted[ours[place]]
            indices.pop(place, None)
    places = set(ours.values())
    # A tensor for a part that was taken off the module is as unexpected as an unknown one.
    used = set(indices.values())
    spare = [*found.converted, *(name for name, at in found.indices.items() if at not in used)]
    states = {name: theirs[name] for name in theirs.keys() & places}
    unexpected = [name for name in (*found.unexpected, *spare) if name not in places]
    theirs.clear()
    theirs |= dict.fromkeys(unexpected, -1) | states
    return indices, converted


def _converting(translate: Translator) -> Convert:
    """A library's translation of checkpoints, for hosted versions."""

    def convert(weights: Weights, hosted: Mapping[str, int]) -> Renamed | None:
        found = translate({key: weights.view(index) for key, index in hosted.items()})
        if found is None:
            return None
        indices = {name: hosted[key] for name, key in found.keys.items()}
        return Renamed(indices, found.converted, found.unexpected)

    return convert


def _difference(slot: Slot, views: Sequence[torch.Tensor]) -> str | None:
    view, tensor = views[0], slot.tensor
    if not torch.nn.parameter.is_lazy(tensor) and view.shape != tensor.shape:
        return f"{list(view.shape)} hosted, {list(tensor.shape)} in the module"
    if view.dtype != tensor.dtype:
        return f"{view.dtype} hosted, {tensor.dtype} in the module"
    if not all(other.is_set_to(view) or torch.equal(other, view) for other in views[1:]):
        return f"tied to {', '.join(list(slot.places)[1:])} in the module, but hosted apart"
    return None


def _own_value(module: torch.nn.Module, slot: Slot, *, strict: bool) -> torch.Tensor | None:
    """The value for a tensor that is not hosted, or None if the tensor must be hosted."""
    tensor = slot.tensor
    if slot.name.rpartition(".")[2] == "num_batches_tracked":
        # Packages and older checkpoints lack this counter, and load_state_dict allows that.
        return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor
    if slot.persistent:
        return None if strict or tensor.is_meta else tensor.detach()
    return recompute(module, slot) if tensor.is_meta else tensor


def _mismatch(name: str, module: object, problems: dict[str, list[str]]) -> MismatchError:
    def line(kind: str, names: Iterable[str]) -> str:
        return render.plain(f"  {kind}: {', '.join(names)}")

    lines = "\n".join(line(kind, names) for kind, names in problems.items())
    remedy = "Build the module as the weights were saved"
    if any("torch." in each for each in problems.get(_MISMATCHED, ())):
        remedy += ", with module.to(dtype) if need be"
    elif problems.keys() == {_UNEXPECTED}:
        remedy += ", or pass strict=False to leave those tensors unused"
    return MismatchError(f"{name} does not fit this {type(module).__name__}:\n{lines}\n{remedy}.")


def _warn_of_copies(name: str, copied_bytes: int, weights: Weights, why: str) -> None:
    if copied_bytes > max(_NOTABLE_BYTES, _NOTABLE_SHARE * weights.size):
        message = f"this process has its own copy of {render.size(copied_bytes)} of {name}: {why}"
        warnings.warn(message, stacklevel=4)
