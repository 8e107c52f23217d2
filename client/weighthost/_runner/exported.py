"""A `torch.export.save` archive's graph, run as its exported module on shared weights."""

from __future__ import annotations

import operator
import os
from typing import Any

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._protocol.manifest import Runner
from weighthost._weights.views import Weights
from weighthost.errors import IncompatibleError


class Exported:
    def __init__(self, runner: Runner, weights: Weights) -> None:
        # A key is the archive's folder, "weights" or "constants", and then the tensor's name.
        indices = {each.key.partition("/")[2]: each.tensor for each in runner.constants}
        tables: dict[str, dict[str, Any]] = {"weights": {}, "constants": {}}
        for constant in runner.constants:
            table, _, key = constant.key.partition("/")
            tables[table][key] = weights.view(constant.tensor)
        name, graph = weights.lease.model.name, weights.lease.fds[runner.descriptor]
        text = os.pread(graph, os.fstat(graph).st_size, 0)
        try:
            program = torch_private.exported_program(text, tables["weights"], tables["constants"])
        except Exception as error:
            cause = " ".join(str(error.__cause__ or error).split())[:300]
            raise IncompatibleError(
                f"{name}'s graph does not open under torch {torch.__version__}: {cause}; use the "
                "torch that exported it, and import its custom operators before attaching"
            ) from error

        written = {weights.storage_key(indices[key]) for key in _written(program) if key in indices}
        # These also hold the lease, where there are no tensors to do so.
        self._copies = copies = weights.copies()
        for key, tensor in (*program.state_dict.items(), *program.constants.items()):
            if weights.storage_key(indices[key]) in written or weights.is_private(indices[key]):
                tensor.data = copies.view(indices[key])
        if weights.device.type == "cuda":
            from torch.export.passes import move_to_device_pass

            # The graph names the GPU by the number that it had where it was exported.
            theirs = ["cuda", *(f"cuda:{index}" for index in range(64))]
            program = move_to_device_pass(program, dict.fromkeys(theirs, str(weights.device)))
        self._tensors = {**program.state_dict, **program.constants}
        self._module = program.module()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._module(*args, **kwargs)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: tensor.detach() for name, tensor in self._tensors.items()}


def _written(program: Any) -> set[str]:
    """The names of the tensors that the graph may write, or give to a caller who may."""
    signature = program.graph_signature
    names = {spec.target for spec in signature.output_specs if spec.target}
    nodes = {node.name: node for node in program.graph.nodes}
    for spec in signature.input_specs:
        # Where the graph does not tell, a buffer counts as written and a parameter does not.
        doubt = spec.target not in signature.parameters
        if spec.target and _may_write(nodes[spec.arg.name], doubt=doubt):
            names.add(spec.target)
    return names


def _may_write(start: Any, *, doubt: bool) -> bool:
    pending, seen = [start], {start}
    while pending:
        node = pending.pop()
        for user in node.users:
            if user.op == "output":
                return True
            schema = getattr(user.target, torch_private.SCHEMA, None)
            # The norms update their running statistics without declaring it.
            if doubt and (schema is None or schema.name.endswith(("batch_norm", "instance_norm"))):
                return True
            is_view = user.target is operator.getitem  # One view of several.
            for at, argument in enumerate(schema.arguments if schema else ()):
                value = user.args[at] if at < len(user.args) else user.kwargs.get(argument.name)
                passed = node in value if isinstance(value, list | tuple) else value is node
                if passed and argument.alias_info is not None:
                    if argument.alias_info.is_write:
                        return True
                    is_view = True
            if is_view and user not in seen:
                seen.add(user)
                pending.append(user)
    return False
