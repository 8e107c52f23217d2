"""A package's compiled code, bound to shared weights and callable like the exported module."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from weighthost._common import fork
from weighthost._common.torch import torch
from weighthost._common.torch_private import pytree
from weighthost._protocol.manifest import Runner
from weighthost._runner import native
from weighthost._runner.files import RunnerFiles
from weighthost._runner.options import Options
from weighthost._segments.cuda import Gpu
from weighthost._weights import release
from weighthost._weights.views import Weights
from weighthost.errors import IncompatibleError, UsageError


class Program:
    """Lives until the last call that is using it has returned."""

    def __init__(
        self,
        name: str,
        runner: Runner,
        fds: Sequence[int],
        weights: Weights,
        gpu: Gpu | None,
        options: Options,
    ) -> None:
        self._gpu = gpu
        tensors = weights.manifest.tensors
        self._names = {each.key: tensors[each.tensor].name for each in runner.constants}
        self._constants: native.Constants = {}

        owned = contextlib.ExitStack()
        release.when_unreachable(self, gpu, owned.close)
        # The runner sits in a list so that the release, not this object, decides when it goes.
        self._native: list[Any] = []
        owned.callback(_detach, self._native, self._constants, weights)

        self._copies = copies = weights.copies()
        for constant in runner.constants:
            private = (
                constant.private
                or weights.is_private(constant.tensor)
                or any(native.may_write(use.operator, use.argument) for use in constant.uses)
            )
            # As with the stock loader, no two constants that are written have one storage.
            storage = copies.clone(constant.tensor) if private else None
            self._constants[constant.key] = weights.view(constant.tensor, storage)

        with contextlib.ExitStack() as starting:
            # Kernels are read on first use. On the CPU there are none, and nothing is left behind.
            files = (starting if gpu is None else owned).enter_context(RunnerFiles(runner, fds))
            if gpu is None:
                fork.protect_openmp()
            else:
                starting.enter_context(torch.cuda.device(gpu.index))
                if copies.clones:
                    # The first call may come on another stream than the one that copied.
                    torch.cuda.current_stream().synchronize()
            self._native.append(
                native.construct(name, runner, files, self._constants, gpu, options)
            )

    @functools.cached_property
    def _signature(self) -> Signature:
        # Not before the first call: the classes that it names may be imported after attaching.
        return Signature(self._native[0].get_call_spec())

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature, gpu = self._signature, self._gpu
        inputs = signature.flatten(args, kwargs)
        if gpu is None or torch.cuda.current_device() == gpu.index:
            return signature.unflatten(self._native[0].run(inputs))
        # The runner takes the current stream of the current device.
        with torch.cuda.device(gpu.index):
            return signature.unflatten(self._native[0].run(inputs))

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {self._names[key]: tensor.detach() for key, tensor in self._constants.items()}


def _detach(runners: list[Any], constants: native.Constants, weights: Weights) -> None:
    """`weights` is an argument only to keep the lease alive, even if there are no constants."""
    runners.clear()
    # The runner has leaked a reference to each tensor, which must not keep a segment mapped.
    for tensor in constants.values():
        tensor.set_(tensor.new_empty(0).untyped_storage())


class Signature:
    """From a call's arguments to a runner's flat tensors, and from its results back."""

    def __init__(self, call_spec: list[str]) -> None:
        try:
            self._inputs, self._outputs = map(pytree.treespec_loads, call_spec)
        except (NotImplementedError, ImportError, AttributeError) as error:
            raise IncompatibleError(
                f"the model takes or returns a class that this process does not know ({error}); "
                "import the module that defines and registers the class before attaching"
            ) from None
        self._keywords: list[str] = self._inputs.child(1).context
        self._one_output = self._outputs.is_leaf()

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if not (kwargs or self._keywords) and all(isinstance(arg, torch.Tensor) for arg in args):
            return list(args)
        if kwargs.keys() != set(self._keywords):
            raise UsageError(
                f"the model was exported with the keywords {self._keywords}, "
                f"but was called with {list(kwargs)}"
            )
        call = (args, {keyword: kwargs[keyword] for keyword in self._keywords})
        try:
            # By key, so that a dictionary in another order does not swap its tensors.
            leaves = self._inputs.flatten_up_to(call)
        except ValueError:
            # The stock loader also takes, say, a list where a tuple was exported.
            leaves = pytree.tree_leaves(call)
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def unflatten(self, outputs: list[torch.Tensor]) -> Any:
        if self._one_output and len(outputs) == 1:
            return outputs[0]
        return pytree.tree_unflatten(outputs, self._outputs)
