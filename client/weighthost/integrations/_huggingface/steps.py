"""The step in which a library fills an empty module, and where that step's tensors come from."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from weighthost._common.torch import torch
from weighthost._share import loads, program
from weighthost.integrations._huggingface.placement import placement_of


class Keys(NamedTuple):
    """What a library reports of a load."""

    missing: Collection[str]
    unexpected: Collection[str]


@dataclass
class Step:
    """`run` does the step on the files or, given tensors and a device map, on those.

    `settings` are the options that decide its result. With `initialises`, the step also makes up
    the missing tensors. With `is_one_rank`, the result is only this process's part of the model.
    """

    module: torch.nn.Module
    files: Sequence[str]
    settings: object
    device_map: dict[str, Any] | None
    run: Callable[..., Any]
    keys: Callable[[Any], Keys]
    initialises: bool
    is_one_rank: bool = False

    def as_load(self, placement: loads.Placement | None, *arguments: object) -> loads.Load:
        def initialised(result: Any) -> Collection[str]:
            return set(self.keys(result).missing) if self.initialises else ()

        run = functools.partial(self.run, *arguments)
        return loads.Load(self.module, self.settings, placement, run, initialised)


# By the path of a stand-in for a weights file: what does the step that would read it.
stand_ins: dict[str, Callable[[Step], Any]] = {}


def perform(step: Step) -> Any:
    if step.files and (hosted := stand_ins.get(str(step.files[0]))):
        with program.busy():
            return hosted(step)
    if (running := program.current()) is None:
        return step.run()
    with program.busy():
        # Tensors that the program passed in have no files to name them, only their content.
        has_files = bool(step.files) and all(map(os.path.isfile, step.files))
        source = [loads.identity(file) for file in step.files] if has_files else None
        # A rank's load may be a collective, which no rank can leave to another process.
        has_key = has_files and not step.is_one_rank
        load = step.as_load(placement_of(step.device_map) if has_key else None)
        return loads.SharedLoad(load, source, running.options)()
