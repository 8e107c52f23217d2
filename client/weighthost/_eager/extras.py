"""What a module's `state_dict` has beyond its parameters and buffers, and what loading one runs.

Relies on `Module._save_to_state_dict` and the dicts of `load_state_dict`'s hooks. A whole
`state_dict()` would run hooks that rename or gather.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from weighthost._common.torch import torch

_EXTRA_STATE = "_extra_state"
_SAVING = ("get_extra_state", "_save_to_state_dict")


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
    base = torch.nn.Module
    for prefix, owner in module.named_modules(remove_duplicate=False):
        if any(getattr(type(owner), name) is not getattr(base, name) for name in _SAVING):
            saved: dict[str, Any] = {}
            owner._save_to_state_dict(saved, "", True)
            for key, value in saved.items():
                if key not in owner._parameters and key not in owner._buffers:
                    yield Extra(f"{prefix}.{key}".lstrip("."), owner, value)


def with_load_hooks(module: torch.nn.Module) -> list[str]:
    """The submodules with load hooks, other than torch's own for older checkpoints."""

    def is_own(hook: Any) -> bool:
        return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith("torch.")

    return [
        name or type(owner).__name__
        for name, owner in module.named_modules()
        if not all(map(is_own, owner._load_state_dict_pre_hooks.values()))
        or not all(map(is_own, owner._load_state_dict_post_hooks.values()))
    ]
