"""Updating the modules that a library has loaded, to a version whose tensors it must interpret."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._common.transformers import form_of
from weighthost._eager.binding import Binding, Faults
from weighthost._eager.link import Offer
from weighthost._eager.slots import Slot, slots_of, weights_of
from weighthost._rpc.lease import Lease
from weighthost._weights.views import Weights
from weighthost.errors import MismatchError
from weighthost.integrations._huggingface.belongings import Belongings
from weighthost.integrations._huggingface.steps import Keys


class Loaded(NamedTuple):
    """A module that a library filled from `tensors`, the hosted ones of one subfolder."""

    subfolder: str
    module: torch.nn.Module
    tensors: Mapping[str, int]
    keys: Callable[[], Keys]

    def named(self, keys: Iterable[str]) -> list[str]:
        return [f"{self.subfolder}.{key}".lstrip(".") for key in keys]

    def slots(self) -> list[Slot]:
        return slots_of(self.module, self.subfolder)

    def is_made_up(self) -> bool:
        """Whether the library has found none of the module's parameters."""
        missing = set(self.keys().missing)
        return bool(missing) and all(name in missing for name, _ in self.module.named_parameters())


Reload = Callable[[Weights, dict[str, int]], list[Loaded]]


def bind_loaded(
    weights: Weights,
    loaded: Sequence[Loaded],
    reload: Reload,
    belongings: Belongings | None,
    was_loaded: Callable[[Slot], bool] = lambda slot: True,
) -> Binding:
    """A version with the same names updates as for `bind`. For any other, the library loads again.

    So a trainer's names, fused experts and a tied head all mean what they do to the library.
    """
    slots = [slot for each in loaded for slot in each.slots() if was_loaded(slot)]
    missing, unexpected = _keys(loaded)
    # bitsandbytes keeps scales in a parameter's attributes, which have no place to link.
    scales = [
        name for each in loaded for name, slot in weights_of(each.module).items() if not slot.places
    ]

    def faults(new: Lease) -> Faults:
        others = belongings.faults(new) if belongings else {}
        return {"an update cannot reach the quantisation state": scales} | others

    binding = Binding(
        weights,
        slots,
        harmless=unexpected,
        convert=functools.partial(_convert, reload),
        faults=faults,
        on_update=belongings.follow if belongings else None,
    )
    binding.link_loaded(slots, _views(weights, loaded), missing)
    return binding


def _convert(reload: Reload, weights: Weights, hosted: Mapping[str, int]) -> Offer:
    try:
        with torch.random.fork_rng(devices=[]):
            loaded = reload(weights, dict(hosted))
    except Exception as error:
        name, version, _ = weights.lease.model
        why = render.one_line(str(error))[:300]
        raise MismatchError(
            render.plain(f"the library cannot load {name}@{version} as it did the first: {why}")
        ) from None
    missing, unexpected = _keys(loaded)
    exact = {form_of(view): at for at, view in _views(weights, loaded).items()}
    indices: dict[str, int] = {}
    converted: dict[str, torch.Tensor] = {}
    for slot in (slot for each in loaded for slot in each.slots()):
        if slot.persistent and not missing.issuperset(slot.places):
            if (index := exact.get(form_of(slot.tensor))) is not None:
                indices.update(dict.fromkeys(slot.places, index))
            else:
                converted.update(dict.fromkeys(slot.places, slot.tensor))
    return Offer(indices, converted, sorted(unexpected))


def _views(weights: Weights, loaded: Sequence[Loaded]) -> dict[int, torch.Tensor]:
    views = ((at, weights.view(at)) for each in loaded for at in each.tensors.values())
    return {at: view for at, view in views if view.numel()}


def _keys(loaded: Sequence[Loaded]) -> tuple[set[str], set[str]]:
    return (
        {name for each in loaded for name in each.named(each.keys().missing)},
        {name for each in loaded for name in each.named(each.keys().unexpected)},
    )
