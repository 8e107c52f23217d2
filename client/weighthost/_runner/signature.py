"""From a call's arguments to a runner's flat tensors, and from its results back."""

from __future__ import annotations

from typing import Any

from weighthost._common.torch import torch
from weighthost._common.torch_private import pytree
from weighthost.errors import IncompatibleError, UsageError


class Signature:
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
