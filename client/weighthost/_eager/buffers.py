"""Computing again the non-persistent buffers of a module that was built on the meta device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from weighthost._common.torch import torch
from weighthost._eager.slots import Slot, slots_of


def recompute(root: torch.nn.Module, slot: Slot) -> torch.Tensor | None:
    """The buffer's value, if one of the module's own initialisers sets all of it."""
    if not slot.is_buffer:
        return None
    for initialise in _initialisers(root, slot.name, slot.owner):
        # From two different starts: only what was really computed comes out the same.
        first, second = (_attempt(slot, initialise, start) for start in (0, 1))
        if first is not None and second is not None and torch.equal(first, second):
            return first
    return None


def _initialisers(
    root: torch.nn.Module, name: str, owner: torch.nn.Module
) -> Iterator[Callable[[], object]]:
    # transformers has the initialiser in a model above; timm and torch, in the module itself.
    path = name.split(".")[:-1]
    for depth in range(len(path), -1, -1):
        above = root.get_submodule(".".join(path[:depth]))
        if hasattr(above, "base_model_prefix") and hasattr(above, "_init_weights"):
            yield functools.partial(getattr(above, "_init_weights"), owner)  # noqa: B009
    for method in ("init_non_persistent_buffers", "reset_parameters"):
        if hasattr(owner, method):
            yield getattr(owner, method)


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
