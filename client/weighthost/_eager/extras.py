"""What a module's `state_dict` has beyond its parameters and buffers, and what loading one runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS, PARAMETERS

_EXTRA_STATE = "_extra_state"


class Extra(NamedTuple):
    name: str
    owner: torch.nn.Module
    value: Any

    @property
    def is_extra_state(self) -> bool:
        return self.name.rpartition(".")[2] == _EXTRA_STATE

    @property
    def can_be_hosted(self) -> bool:
        return self.is_extra_state and isinstance(self.value, torch.Tensor)


def extras_of(module: torch.nn.Module) -> Iterator[Extra]:
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for key, value in torch_private.custom_state(owner).items():
            if key not in getattr(owner, PARAMETERS) and key not in getattr(owner, BUFFERS):
                yield Extra(f"{prefix}.{key}".lstrip("."), owner, value)


def with_load_hooks(module: torch.nn.Module) -> list[str]:
    """The submodules with load hooks, other than torch's own for older checkpoints."""
    return [
        name or type(owner).__name__
        for name, owner in module.named_modules()
        if not all(
            str(getattr(hook, "__module__", "")).startswith("torch.")
            for hook in torch_private.load_hooks(owner)
        )
    ]
