"""The step in which a library fills an empty module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from weighthost._common.torch import torch
from weighthost._share import loads


class Keys(NamedTuple):
    """What a library reports of a load."""

    missing: Collection[str]
    unexpected: Collection[str]


@dataclass
class Step:
    """`run` does the step on the files or, given tensors and a device map, on those.

    `settings` gives the options that decide its result. With `initialises`, the step also makes
    up the missing tensors. With `is_one_rank`, the result is only this process's part of the model.
    """

    module: torch.nn.Module
    files: Sequence[str]
    settings: Callable[[], object]
    device_map: dict[str, Any] | None
    run: Callable[..., Any]
    keys: Callable[[Any], Keys]
    initialises: bool
    is_one_rank: bool = False

    def as_load(self, placement: loads.Placement | None, *arguments: object) -> loads.Load:
        def initialised(result: Any) -> Collection[str]:
            return set(self.keys(result).missing) if self.initialises else ()

        run = functools.partial(self.run, *arguments)
        return loads.Load(self.module, self.settings(), placement, run, initialised)


# Does a step in the library's place, and returns its result.
Perform = Callable[[Step], Any]
