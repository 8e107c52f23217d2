"""What a Model holds while it is open: the mapped weights, and whatever runs on them."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from typing import Any

from weighthost._common.torch import torch
from weighthost._common.torch_private import storage_users
from weighthost._protocol.manifest import Runner
from weighthost._rpc.lease import Lease
from weighthost._runner.exported import Exported
from weighthost._runner.program import Options, Program
from weighthost._segments.cuda import Gpu
from weighthost._weights.views import Weights
from weighthost.errors import IncompatibleError, MismatchError, ModelNotFoundError, UsageError


class MappedVersion:
    def __init__(
        self, lease: Lease, gpu: Gpu | None, options: Options, private: Sequence[str]
    ) -> None:
        self._name = name = lease.model.name
        self._options, self._private = options, private
        self._runner = runner = _pick(name, lease.manifest.runners, options.model_name)
        self.weights = weights = Weights(lease, gpu, private)
        self._copies = weights.copies()
        # By each storage that `state_dict` has given out: how many tensors of ours look into it.
        self._own_users: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )
        self._program: Program | Exported | None = None
        if runner and runner.route == "exported":
            self._program = Exported(runner, weights)
        elif runner:
            self._program = Program(runner, weights, options)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._program is None:
            raise UsageError(
                f"{self._name} is weights without code, so it cannot be called; give them to a "
                "module with bind(module), or use weighthost.from_pretrained"
            )
        return self._program.run(args, kwargs)

    def can_swap(self, new: Lease) -> bool:
        """Whether `new` has this version's code and layout, so that only the weights differ."""
        old, ours = self.weights.lease, self._runner
        theirs = _pick(self._name, new.manifest.runners, self._options.model_name)
        if ours is None or theirs is None:
            return ours is theirs and self.weights.mapping.fits(new.manifest)
        same_code = old.parts[ours.descriptor] == new.parts[theirs.descriptor] or (
            ours.code == theirs.code != b"" and ours.constants == theirs.constants
        )
        return same_code and not ours.folded and self.weights.mapping.fits(new.manifest)

    def rebuilt_on(self, new: Lease) -> MappedVersion:
        """The version of `new`, at new addresses and with the same options."""
        rebuilt = MappedVersion(new, self.weights.gpu, self._options, self._private)
        if self._runner and not rebuilt._runner:
            raise MismatchError(f"{new.model.name}@{new.model.version} is weights without code")
        return rebuilt

    def hosted(self) -> dict[str, int]:
        """The model's tensors by name, as indices into the manifest."""
        tensors = self.weights.manifest.tensors
        if self._runner is None:
            return {tensor.name: index for index, tensor in enumerate(tensors)}
        if self._runner.route == "private":
            raise IncompatibleError(
                f"{self._name}'s weights are not shared, so there are no views of them; "
                f"`weightctl show {self._name}` says why"
            )
        return {tensors[each.tensor].name: each.tensor for each in self._runner.constants}

    def state_dict(self) -> dict[str, torch.Tensor]:
        hosted = self.hosted()
        if self._program is not None:
            views = self._program.state_dict()
        else:
            views = {name: self._copies.view(index) for name, index in hosted.items()}
        counts = collections.Counter(view.untyped_storage() for view in views.values())
        for storage, count in counts.items():
            self._own_users.setdefault(storage, storage_users(storage) - count)
        return views

    def has_views(self) -> bool:
        """Whether the program still has a tensor from `state_dict`, or a view of one."""
        # Unlike the dictionary's own iterators, `keyrefs` allows another thread to add meanwhile.
        storages = (reference() for reference in self._own_users.keyrefs())
        return any(s is not None and storage_users(s) > self._own_users[s] for s in storages)


def _pick(name: str, runners: Sequence[Runner], model_name: str | None) -> Runner | None:
    by_name = {runner.model_name: runner for runner in runners}
    if model_name is None and len(runners) <= 1:
        return next(iter(runners), None)
    if (model_name := model_name or "model") not in by_name:
        raise ModelNotFoundError(
            f"{name} holds no model called {model_name!r}; model_name may be {[*by_name] or None}"
        )
    return by_name[model_name]
