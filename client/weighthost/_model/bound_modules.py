"""The modules that are bound to one attached model."""

from __future__ import annotations

import weakref

from weighthost._eager.binding import Binding
from weighthost._model.mapped_version import MappedVersion
from weighthost._rpc.lease import Lease


class BoundModules:
    """No call may be running while a method changes the modules."""

    def __init__(self) -> None:
        self.bindings: weakref.WeakSet[Binding] = weakref.WeakSet()

    def can_stay_on(self, new: Lease) -> bool:
        """Whether the modules' tensors can stay as they are. Raises if a module refuses `new`."""
        for binding in self.bindings:
            binding.check_can_update(new)
        return all(binding.ties_hold(new.manifest.tensors) for binding in self.bindings)

    def check_fit(self, mapped: MappedVersion) -> None:
        """Raise what `rebind` would."""
        for binding in self.bindings:
            binding.prepare(mapped.weights, mapped.hosted())

    def rebind(self, mapped: MappedVersion) -> None:
        """Give the modules views of `mapped`, or raise and change nothing. Then call `catch_up`."""
        moves = [each.prepare(mapped.weights, mapped.hosted()) for each in self.bindings]
        mapped.weights.synchronize()
        for move in moves:
            move()

    def catch_up(self, mapped: MappedVersion) -> None:
        for binding in self.bindings:
            binding.catch_up(mapped.weights)
        if self.bindings:
            mapped.weights.synchronize()  # The next call may come on another stream.
