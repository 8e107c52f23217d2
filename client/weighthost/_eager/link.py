"""Which hosted tensor each of a module's tensors takes, at a first bind and at an update."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._common.torch_private import PARAMETERS
from weighthost._eager.slots import Slot
from weighthost._eager.tensors import assign
from weighthost._weights.views import Weights
from weighthost._weights.writes import is_written, loan_of, make_own
from weighthost.errors import MismatchError


class Offer(NamedTuple):
    """A version's tensors by the module's names, which the module's library may have given them.

    `indices` are the hosted tensors that serve as they are, and `converted` the tensors that the
    library has made. `unexpected` are the hosted names that it neither uses nor knows as harmless.
    """

    indices: Mapping[str, int]
    converted: Mapping[str, torch.Tensor] = {}
    unexpected: Sequence[str] = ()

    def find(self, weights: Weights, names: Sequence[str]) -> tuple[list[int], list[torch.Tensor]]:
        """The hosted tensors' indices, and all the tensors, that have any of these names."""
        if made := [self.converted[name] for name in names if name in self.converted]:
            return [], made
        found = [self.indices[name] for name in names if name in self.indices]
        return found, [weights.view(index) for index in found]


# Asks a library about a version, whose tensors' indices it gets by name. None if it cannot say.
Convert = Callable[[Weights, Mapping[str, int]], Offer | None]


def difference(
    tensor: torch.Tensor, names: Sequence[str], values: Sequence[torch.Tensor]
) -> str | None:
    """Why the module's tensor cannot take the values that were found for its names, if so."""
    first = values[0]
    if not torch.nn.parameter.is_lazy(tensor) and first.shape != tensor.shape:
        return f"{list(first.shape)} hosted, {list(tensor.shape)} in the module"
    if first.dtype != tensor.dtype:
        return f"{first.dtype} hosted, {tensor.dtype} in the module"
    if not all(other.is_set_to(first) or torch.equal(other, first) for other in values[1:]):
        return f"tied to {', '.join(names[1:])} in the module, but hosted apart"
    return None


def take_values(slots: Mapping[str, Slot], values: Mapping[str, torch.Tensor]) -> None:
    """Give each slot's tensor the memory of the value of its name, or raise and change nothing."""
    for name, slot in slots.items():
        value, device = values.get(name), slot.tensor.device
        if value is None:
            why: str | None = "not hosted"
        elif value.device != device:
            why = f"hosted on {value.device}, but on {device} in the module"
        else:
            why = difference(slot.tensor, [name], [value])
        if why:
            raise MismatchError(render.plain(f"the current version does not fit: {name} is {why}"))
    for name, slot in slots.items():
        _give(slot.tensor, values[name].detach())


def _give(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """A tensor that was made in inference mode has no version counter, and can never get one."""
    if tensor.is_inference() and not value.is_inference():
        assign(tensor, value)
    else:
        tensor.data = value


class Link:
    """Joins one of a module's tensors to the hosted tensor from which an update refills it.

    A later version may host that under any of `names`. A link keeps no tensor alive.
    """

    def __init__(
        self, slot: Slot, names: Iterable[str], index: int | None, *, own: bool, is_made_up: bool
    ) -> None:
        holder, self._attribute = slot.places[slot.name]
        self._holder = weakref.ref(holder)
        tensor = slot.current()
        self.names = tuple(dict.fromkeys(names))
        # The hosted tensor's place in the manifest. None if the module has a tensor of its own:
        # one that a library has converted or initialised, or a buffer that the module computes.
        self.index = index
        # Whether an update may undo the module's writes: to its state, or to a private copy.
        self.own = own
        self.persistent = slot.persistent
        # What the module computed for a non-persistent buffer, while a version has other values.
        self.own_values: torch.Tensor | None = None
        # Whether the module has a part of the hosted tensor, or another shape of it.
        self.is_view = False
        # Whether a library made the tensor up, and no version has had it yet.
        self.is_made_up = is_made_up
        # Whether it has its own copy from the start, since a kernel may write it unseen.
        self.is_copied = own and index is not None and slot.is_small_gpu_buffer
        if self.is_copied:
            make_own(tensor.untyped_storage())
        # A computed buffer may be sparse or lazy, and so have no address or shape.
        self.address = 0 if self.is_computed else _address(tensor)
        self._form = None if self.is_computed else _form(tensor)

    @property
    def is_computed(self) -> bool:
        """Whether it is a buffer that the module computed. A published module brings such ones."""
        return self.index is None and not self.persistent

    def tensor(self) -> torch.Tensor | None:
        holder = self._holder()
        # A module finds its parameters only after a failed lookup, and calls wait for each update.
        tensor = getattr(holder, PARAMETERS, {}).get(self._attribute)
        return getattr(holder, self._attribute, None) if tensor is None else tensor

    def is_replaced(self) -> bool:
        """Whether the module has replaced the tensor. A non-persistent one may be replaced."""
        tensor = self.tensor()
        return self.persistent and tensor is not None and _address(tensor) != self.address

    def is_reassigned(self) -> bool:
        """Whether the module has put a tensor of the same form in a buffer's place: `b = b + 1`."""
        if not self.own or self.is_view or not self.is_replaced():
            return False
        tensor = self.tensor()
        assert tensor is not None
        return not isinstance(tensor, torch.nn.Parameter) and _form(tensor) == self._form

    def is_changed(self) -> bool:
        """Whether an update would undo, or miss, what the program has done to the tensor."""
        tensor = self.tensor()
        if tensor is None or self.is_computed:
            return False
        if self.persistent and tensor.data_ptr() != self.address and self.is_replaced():
            return not self.is_reassigned()
        return not self.own and is_written(tensor.untyped_storage())

    def overwrite(self, brought: torch.Tensor | None) -> None:
        """Give a computed buffer a version's values or, if that brings none, its own again."""
        buffer, values = self.tensor(), self.own_values if brought is None else brought
        if brought is None:
            self.own_values = None
        if buffer is None or values is None or torch.equal(buffer, values.to(buffer.device)):
            return
        if brought is not None and self.own_values is None:
            self.own_values = buffer.clone()
        if 0 in buffer.stride() or buffer.shape != values.shape:  # It has no room for them.
            _give(buffer, values.to(buffer.device, copy=True))
        else:
            # In place, since a graph may read it. It may have been made in inference mode.
            with torch.inference_mode():
                buffer.copy_(values)

    def put(self, value: torch.Tensor) -> None:
        """Give the module's tensor the memory of `value`. The tensor keeps its identity."""
        if self.is_reassigned():  # What stands there may be a call's result, which must not change.
            setattr(self._holder(), self._attribute, value)
        elif (tensor := self.tensor()) is not None:
            _give(tensor, value)
        self.address = _address(value)


def _address(tensor: torch.Tensor) -> int:
    """Where the tensor lies or, if a write has given it a copy, where it lay."""
    storage = tensor.untyped_storage()
    loan = loan_of(storage)
    return tensor.data_ptr() + (loan.address - storage.data_ptr() if loan else 0)


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
