"""Seeing the next use of modules' tensors, by whatever route.

A program may read a parameter, save its model, or call a method that no hook sees. While a tripwire
is set, each tensor has a class that sees all of torch's operations. Then it gets its own back.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from weighthost._common.torch import torch

# What reads no value and makes no view, so that a health check trips nothing.
_FORM = {
    *("device", "dtype", "layout", "shape", "ndim", "nbytes", "itemsize", "requires_grad", "grad"),
    *("grad_fn", "_base", "_version", "size", "stride", "dim", "numel", "element_size"),
    *("get_device", "storage_offset", "__len__", "__hash__"),
}

# Every tripwire that is set.
_set: list[Tripwire] = []


class Tripwire:
    """Calls `on_trip` before each use of the modules' tensors, other than the `harmless` ones."""

    def __init__(
        self,
        modules: Iterable[torch.nn.Module],
        on_trip: Callable[[], None],
        harmless: Collection[str] = (),
    ) -> None:
        self.on_trip, self.harmless = on_trip, harmless
        # Whether every tensor was of a class that a tripwire can stand in for.
        self.is_complete = True
        self._tensors: dict[int, weakref.ref[torch.Tensor]] = {}
        _set.append(self)
        for module in modules:
            for tensor in (*module.parameters(), *module.buffers()):
                kind = getattr(type(tensor), "own_class", type(tensor))
                if kind in (torch.Tensor, torch.nn.Parameter):
                    self._tensors[id(tensor)] = weakref.ref(tensor)
                    tensor.__class__ = _wired(kind)
                else:
                    self.is_complete = False

    def covers(self, tensor: object) -> bool:
        return id(tensor) in self._tensors

    def remove(self) -> None:
        if self not in _set:
            return
        others = [wire for wire in _set if wire is not self]
        for reference in self._tensors.values():
            tensor: Any = reference()
            if tensor is not None and not any(wire.covers(tensor) for wire in others):
                tensor.__class__ = getattr(type(tensor), "own_class", type(tensor))
        _set.remove(self)


@functools.cache
def _wired(kind: Any) -> Any:
    class Wired(kind):  # type: ignore[misc]
        own_class = kind

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return kind(*args, **kwargs)  # A deep copy calls the original's class.

        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name = (func.__self__ if func.__name__ == "__get__" else func).__name__
            if not (name in _FORM or name.startswith("is_")):
                for wire in _set.copy():
                    if name not in wire.harmless:
                        wire.on_trip()
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    return Wired
