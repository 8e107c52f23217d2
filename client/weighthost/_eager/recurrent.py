"""Keeping cuDNN from copying a recurrent layer's shared weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from weighthost._common.patches import patch
from weighthost._common.torch import torch
from weighthost._eager.figures import FLATTENED, mark_of


@functools.cache
def watch() -> None:
    patch(torch.nn.RNNBase, "flatten_parameters", _flatten)


def _flatten(flatten: Callable[[Any], None], layer: Any) -> None:
    """cuDNN copies a layer's weights into a new block, even if they lie in one already."""
    if torch.compiler.is_compiling():
        return flatten(layer)
    weights = list(layer.parameters(recurse=False))
    marks = [mark_of(weight) for weight in weights]
    if all(marks) and len({mark.address for mark in marks if mark}) == 1:
        return None
    flatten(layer)
    for weight, mark in zip(weights, marks, strict=True):
        if mark and mark.figures and mark_of(weight) is not mark:
            mark.figures.lose(mark.name, FLATTENED)
            mark.figures.report()
    return None
