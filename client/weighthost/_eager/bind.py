"""Giving a module the shared views as its tensors."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._common.transformers import Translator
from weighthost._eager import aliases, extras
from weighthost._eager.binding import Binding
from weighthost._eager.buffers import recompute
from weighthost._eager.matching import Offer, difference
from weighthost._eager.slots import Slot, settle_wrappers, slots_of
from weighthost._protocol.keys import spellings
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
    slots, further = slots_of(module), list(extras.extras_of(module))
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
    for slot in slots:
        # Every buffer is writable, even a quantised one, unless the caller names it in `shared`.
        is_writable = slot.is_buffer or slot.may_be_written
        found, offered = offer.find(weights, binding.names_of(slot))
        if offered and (why := difference(slot.tensor, list(slot.places), offered)):
            problems[_MISMATCHED].append(f"{slot.name} ({why})")
        elif found:
            own = any(map(weights.is_private, found)) or (
                is_writable and weights.storage_key(found[0]) not in read_only
            )
            values.append((slot, binding.copies.view(found[0]) if own else offered[0]))
            links.append((slot, found[0], own))
        elif offered:
            values.append((slot, offered[0].to(weights.device_for(ours[slot.name]))))
            links.append((slot, None, is_writable))
        elif (value := _own_value(module, slot, strict=strict)) is not None:
            values.append((slot, value.to(weights.device_for(ours[slot.name]))))
            if not slot.persistent:
                computed.append(slot)
        else:
            problems[_MISSING if slot.persistent else _LOST].append(slot.name)
    for each in further:
        if each.is_extra_state and ours[each.name] in theirs:
            entry = weights.manifest.tensors[theirs[ours[each.name]]]
            binding.extra_states[entry.name] = each.owner
        elif strict and each.value is not None:
            problems[_UNHOSTED].append(each.name)
    unexpected = [key for key in offer.unexpected if not is_compilers(key)]
    if strict and unexpected:
        problems[_UNEXPECTED] = unexpected
    left = aliases.left_behind(module, (s.tensor for s in slots), (s.tensor for s, *_ in links))
    for kind, attributes in zip((_LOST, _VIEWS), left, strict=True):
        if attributes:
            problems[kind] += attributes
    if not (problems or links or binding.extra_states) and (slots or further):
        problems[_NOTHING] = [
            f"{render.some(list(hosted), 3)} against {render.some(list(ours), 3)}"
        ]
    if problems:
        raise _mismatch(weights.lease.model.name, module, problems)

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
    _warn_of_copies(binding, offer)
    return binding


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


def _warn_of_copies(binding: Binding, offer: Offer) -> None:
    copied = binding.copies.copied_bytes + sum(each.nbytes for each in offer.converted.values())
    if copied <= max(_NOTABLE_BYTES, _NOTABLE_SHARE * binding.weights.size):
        return
    if offer.converted:
        why = "transformers converted those tensors; weighthost.share(model) shares the result"
    else:
        why = (
            "on a GPU, buffers are copied in case forward writes them; name those that it only "
            "reads with bind(module, shared=[patterns])"
        )
    name = binding.weights.lease.model.name
    message = f"this process has its own copy of {render.size(copied)} of {name}: {why}"
    warnings.warn(message, stacklevel=4)
