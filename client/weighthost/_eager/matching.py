"""Finding what a version has for each of a module's tensors, for a first bind and for an update."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from weighthost._common.torch import torch
from weighthost._weights.views import Weights


class Offer(NamedTuple):
    """A version's tensors by the module's names, which the module's library may have given them.

    `indices` are the hosted tensors that serve as they are, and `converted` the tensors that the
    library has made. `unexpected` are the hosted names that it neither uses nor knows as harmless.
    """

    indices: Mapping[str, int]
    converted: Mapping[str, torch.Tensor] = {}
    unexpected: Sequence[str] = ()

    def find(self, weights: Weights, names: Sequence[str]) -> tuple[list[int], list[torch.Tensor]]:
        """The tensors that have any of these names, after their indices if they are hosted."""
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
