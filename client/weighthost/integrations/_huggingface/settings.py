"""A loader's options, as a part of a build's key."""

from __future__ import annotations

import enum
import re
import sys
from typing import Any

from weighthost._common.torch import torch

# Deeper than any library nests its options. It also ends a cycle.
_DEPTH = 12

# Where a configuration came from, which differs between processes that load the same.
_PLACES = ("_name_or_path", "_commit_hash", "name_or_path")

_QUANTISERS = ("bitsandbytes", "torchao")


def as_key(settings: dict[str, Any], library: str) -> object:
    quantisers = _QUANTISERS if settings.get("hf_quantizer") else ()
    versions = [
        getattr(sys.modules.get(name), "__version__", "") for name in (library, *quantisers)
    ]
    return _plain(settings, _DEPTH), versions


def _plain(value: Any, depth: int) -> object:
    """JSON's values. What is unknown keeps its `repr`, which at worst makes equal keys differ."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if not depth or isinstance(value, enum.Enum | torch.Tensor):
        return repr(value)
    if isinstance(value, dict):
        kept = {str(key): each for key, each in value.items() if key not in _PLACES}
        # diffusers lists these from a set.
        kept.pop("_use_default_values", None)
        return {key: _plain(each, depth - 1) for key, each in kept.items()}
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(each, depth - 1)) for each in value)
    if isinstance(value, list | tuple):
        return [_plain(each, depth - 1) for each in value]
    if isinstance(value, type | torch.nn.Module):
        return getattr(value, "__qualname__", type(value).__qualname__)
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    state = getattr(value, "__dict__", {}) | {name: getattr(value, name, None) for name in slots}
    if callable(value) or not (state or hasattr(value, "__dict__")):
        return repr(value)
    if "modules_to_not_convert" in state:  # transformers makes this list from a set.
        state["modules_to_not_convert"] = set(state["modules_to_not_convert"] or ())
    return type(value).__qualname__, _plain(state, depth - 1)
