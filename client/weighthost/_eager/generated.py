"""Seeing the calls of what torch.fx, torch.export and `aot_compile` make, which run no hook."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from weighthost._common import torch_private
from weighthost._common._weighthost_imports import when_imported
from weighthost._common.patches import replace

# Compiled code has no weights of its own, and may read any.
COMPILED = object()

# Gets a frame that lasts for the call, and what runs: a module, COMPILED, or anything else.
Begin = Callable[[FrameType, object], None]

# Each method that runs such code, and how to find what runs among its arguments.
_ENTRIES: dict[tuple[str, str, str], Callable[[tuple[Any, ...]], object]] = {
    torch_private.RUNS_GRAPH: lambda args: args[1],
    # Inductor has an interpreter of its own, which runs no module.
    ("torch.fx.interpreter", "Interpreter", "run"): lambda args: getattr(args[0], "module", None),
    torch_private.RUNS_PRECOMPILED: lambda args: COMPILED,
}


def see_calls(begin: Begin) -> None:
    for (module, kind, name), find in _ENTRIES.items():
        when_imported(module, functools.partial(_wrap, kind, name, find, begin))


def _wrap(kind: str, name: str, find: Callable[..., Any], begin: Begin, module: ModuleType) -> None:
    """Not with `patch`, whose frame torch.compile would compile in place of the program's."""
    from torch.compiler import is_dynamo_compiling

    owner = getattr(module, kind)
    method = getattr(owner, name)

    def announce(args: tuple[Any, ...]) -> None:
        begin(sys._getframe(1), find(args))

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            announce(args)
        return method(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_qualname=method.__qualname__)  # What `ps` shows.
    torch_private.never_compile(announce)
    torch_private.never_compile(call, nor_its_callees=False)
    replace(owner, name, functools.wraps(method)(call))
