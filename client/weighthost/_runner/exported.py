"""A `torch.export.save` archive's graph, run as its exported module on shared weights."""

from __future__ import annotations

import os
from typing import Any

from weighthost._common import render, torch_private
from weighthost._common.torch import torch
from weighthost._protocol.manifest import Runner
from weighthost._weights.views import Weights
from weighthost.errors import IncompatibleError


class Exported:
    def __init__(self, runner: Runner, weights: Weights) -> None:
        # These also hold the lease, where there are no tensors to do so.
        self._copies = weights.copies()
        # A key is the archive's folder, "weights" or "constants", and then the tensor's name.
        tables: dict[str, dict[str, Any]] = {"weights": {}, "constants": {}}
        for constant in runner.constants:
            table, _, key = constant.key.partition("/")
            tables[table][key] = self._copies.view(constant.tensor)
        name, graph = weights.lease.model.name, weights.lease.fds[runner.descriptor]
        text = os.pread(graph, os.fstat(graph).st_size, 0)
        try:
            program = torch_private.exported_program(text, tables["weights"], tables["constants"])
        except Exception as error:
            cause = render.one_line(str(error.__cause__ or error))[:300]
            raise IncompatibleError(
                f"{name}'s graph does not open under torch {torch.__version__}: {cause}; use the "
                "torch that exported it, and import its custom operators before attaching"
            ) from error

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
