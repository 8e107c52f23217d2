"""The link from one of a module's tensors to the hosted one, which an update follows."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from weighthost._common.torch import torch
from weighthost._eager.slots import Slot


class Link:
    """A later version may host the tensor under any of `names`. A link keeps no tensor alive."""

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
        # Whether the module has a private copy of the hosted tensor.
        self.own = own
        self.persistent = slot.persistent
        # Whether the module has a part of the hosted tensor, or another shape of it.
        self.is_view = False
        # Whether a library made the tensor up, and no version has had it yet.
        self.is_made_up = is_made_up
        self.address = 0 if self.is_computed else tensor.data_ptr()  # It may be sparse.
        self._form = _form(tensor)

    @property
    def is_computed(self) -> bool:
        """Whether it is a buffer that the module computed. A published module brings such ones."""
        return self.index is None and not self.persistent

    def tensor(self) -> torch.Tensor | None:
        return getattr(self._holder(), self._attribute, None)

    def is_replaced(self) -> bool:
        """Whether the module has replaced the tensor. A non-persistent one may be replaced."""
        tensor = self.tensor()
        return self.persistent and tensor is not None and tensor.data_ptr() != self.address

    def is_written(self) -> bool:
        """Whether it is a buffer with other values but its old form, as after `b = b + 1`."""
        if not self.own or self.is_view or not self.is_replaced():
            return False
        tensor = self.tensor()
        assert tensor is not None
        return not isinstance(tensor, torch.nn.Parameter) and _form(tensor) == self._form

    def put(self, value: torch.Tensor) -> None:
        """Give the module's tensor the memory of `value`. The tensor keeps its identity."""
        if self.is_written():  # What stands there may be a call's result, which must not change.
            setattr(self._holder(), self._attribute, value)
        elif (tensor := self.tensor()) is not None:
            tensor.data = value
        self.address = value.data_ptr()


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
