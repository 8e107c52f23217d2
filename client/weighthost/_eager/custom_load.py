"""Running a bound module's own loading code: its `load_state_dict` hooks and overrides.

The module has the hosted tensors by then, and `load_state_dict` gets the same ones. A copy that
would change nothing is left out, so only what that code really changes becomes private.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection
from typing import Any

from weighthost._common import render, torch_private
from weighthost._common.torch import torch
from weighthost._common.torch_private import pytree
from weighthost._eager.slots import places_of
from weighthost._eager.tensors import is_dense
from weighthost._protocol.keys import spellings
from weighthost._protocol.names import bare_keys
from weighthost._weights import writes
from weighthost._weights.views import Weights
from weighthost.errors import MismatchError

# What may be done to a tensor before it is loaded, since it does not depend on its values.
_BLIND = {
    *("__get__", "__set__", "__getitem__", "__hash__", "__len__", "copy_", "detach", "dim"),
    *("element_size", "is_contiguous", "is_floating_point", "numel", "size", "stride", "view"),
    *("empty_like", "full_like", "ones_like", "zeros_like", "new_empty", "new_ones", "new_zeros"),
}


def has_custom_load(module: torch.nn.Module) -> bool:
    """torch's own hooks and overrides only serve older checkpoints, and do not count."""
    code: list[object] = [module.load_state_dict]
    for each in module.modules():
        code += [each._load_from_state_dict, *torch_private.load_hooks(each)]
    return not all(str(getattr(each, "__module__", "")).startswith("torch.") for each in code)


class CustomLoad:
    """Loads one version after another. The module's `unhosted` tensors are no part of any."""

    def __init__(self, module: torch.nn.Module, unhosted: Collection[str]) -> None:
        self._module, self._unhosted = weakref.ref(module), unhosted

    def __call__(self, weights: Weights) -> None:
        module = self._module()
        if module is None:
            return
        own = {
            place.name: tensor
            for place, owner, tensor in places_of(module, repeat=True)
            if place.is_persistent(owner) and place.name not in self._unhosted
        }
        indices = {tensor.name: at for at, tensor in enumerate(weights.manifest.tensors)}
        copies = weights.copies()  # The code may write what it is given.
        hosted = {bare: copies.view(indices[key]) for key, bare in bare_keys(indices).items()}
        state, unloaded = {}, {}
        for name, bare in bare_keys(own).items():
            found = [hosted.pop(each) for each in spellings(bare) if each in hosted]
            # A wrapper, or a tensor that a library has renamed, has no hosted one of its name.
            state[name] = found[0] if found else own[name].detach()
            if found and is_dense(own[name]):
                unloaded[own[name].untyped_storage()] = name
        with torch.inference_mode(False), _loading()(unloaded):
            module.load_state_dict(state | hosted, strict=False)


def _has_same_values(target: torch.Tensor, source: torch.Tensor) -> bool:
    """As far as that is known without reading them."""
    if not (is_dense(target) and is_dense(source)):
        return False
    forms = {(t.dtype, t.shape, t.stride(), t.storage_offset()) for t in (target, source)}
    storages = {target.untyped_storage(), source.untyped_storage()}
    if len(forms) > 1 or len(storages) == 1:
        return len(forms) == 1
    places = {loan and loan.place for loan in map(writes.loan_of, storages)}
    return len(places) == 1 and None not in places and not any(map(writes.is_written, storages))


@functools.cache
def _loading() -> Any:
    class Loading(torch.overrides.TorchFunctionMode):
        """`unloaded` names the storages that, on stock, would still have their earlier values."""

        def __init__(self, unloaded: dict[torch.UntypedStorage, str]) -> None:
            super().__init__()
            self.unloaded = unloaded

        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name = getattr(func, "__name__", "")
            if name == "copy_" and is_dense(args[0]):
                self.unloaded.pop(args[0].untyped_storage(), None)
                if len(args) > 1 and _has_same_values(*args[:2]):
                    return args[0]
            if name not in _BLIND:
                self.check_are_loaded(args[:1] if name in ("to", "type_as") else (args, kwargs))
            return func(*args, **(kwargs or {}))

        def check_are_loaded(self, arguments: object) -> None:
            for each in filter(is_dense, pytree.tree_leaves(arguments)):
                if name := self.unloaded.get(each.untyped_storage()):
                    raise MismatchError(
                        f"the module's own loading code uses the values that {render.plain(name)} "
                        "had before the load, which bind does not keep; load the module as usual, "
                        "and call weighthost.share on it"
                    )

    return Loading
