"""The weights that a `device_map` has left on the CPU, beside a GPU.

accelerate puts such a parameter on the meta device, and copies the real tensor to the GPU for each
call. Relies on its hooks' `weights_map`: a dict, perhaps inside `dataset` or `state_dict`.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from weighthost._common.torch import torch


class Offloaded:
    """Owns the tensors of a hook's dict, as attributes."""


_owners: weakref.WeakKeyDictionary[object, Offloaded] = weakref.WeakKeyDictionary()


def offloaded_places(root: torch.nn.Module, prefix: str) -> dict[str, tuple[Offloaded, str]]:
    """By name, each tensor that is offloaded to host memory: its owner and attribute."""
    return {
        f"{path}.{name}".lstrip("."): place
        for path, module in root.named_modules(prefix=prefix, remove_duplicate=False)
        if (hook := vars(module).get("_hf_hook"))
        for each in getattr(hook, "hooks", [hook])
        if getattr(each, "offload", False)
        for name, place in _places(module, each)
    }


def _places(module: torch.nn.Module, hook: Any) -> Iterator[tuple[str, tuple[Offloaded, str]]]:
    tensors, prefix = hook.weights_map, ""
    while hasattr(tensors, "dataset"):
        tensors, prefix = tensors.dataset, tensors.prefix + prefix
    tensors = getattr(tensors, "state_dict", tensors)
    if not isinstance(tensors, dict):
        return
    owner = _owners.setdefault(hook, Offloaded())
    owner.__dict__ = tensors
    for listing in (module.named_parameters, module.named_buffers):
        for name, tensor in listing(recurse=hook.place_submodules, remove_duplicate=False):
            if tensor.is_meta and prefix + name in tensors:  # Any other is on the disk.
                yield name, (owner, prefix + name)
