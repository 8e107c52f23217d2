"""Keeping torch's commonest layers out of the guard's kernels, which are slow Python.

These layers only read their weights, but may pass them to an operator that writes something else,
as in `output.add_(bias)`. Whether they do depends on the device and the input. Once a class has
done so, its layers run with the guard's keys turned off. Any other class is called as on stock.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from weighthost._common import torch_private
from weighthost._common.torch import torch

# Gets each layer that is called from here, where `run` would otherwise miss the call.
before_layer: Callable[[Any], None] | None = None

# The classes that are still called as on stock, by the function that calls their operator.
_unspared = {
    "Linear.forward": ["Linear"],
    "Conv1d._conv_forward": ["Conv1d"],
    "Conv2d._conv_forward": ["Conv2d"],
    "Conv3d._conv_forward": ["Conv3d"],
    "batch_norm": ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"],
}


def note_operator(caller: FrameType | None, keys: Any) -> None:
    """The function of this frame has called an operator that reached a kernel at these keys."""
    for name in _unspared.pop(caller.f_code.co_qualname, ()) if caller else ():
        kind = getattr(torch.nn, name)
        # A `forward` that the program has put in its place may write.
        if getattr(kind.forward, "__globals__", {}).get("__name__", "").startswith("torch.nn."):
            # `Module.__call__` prefers this attribute, which no compiler reads.
            kind._compiled_call_impl = _call_without(keys, kind)


def _call_without(keys: Any, kind: Any) -> Callable[..., Any]:
    forward, is_tracing = kind.forward, torch._C._get_tracing_state
    is_compiling = torch.compiler.is_dynamo_compiling
    has_global_hooks: Callable[[], object] = torch.nn.modules.module._has_any_global_hook

    class Thread(threading.local):
        def __init__(self) -> None:
            # Making one for each call would take as long as all else here.
            self.without_keys = torch._C._ExcludeDispatchKeyGuard(keys)

    thread = Thread()

    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return layer._call_impl(*args, **kwargs)
        if before_layer:
            before_layer(layer)
        state = layer.__dict__
        try:
            if (
                state["training"]
                or type(layer) is not kind
                or kind.forward is not forward
                or "forward" in state
                or state["_forward_pre_hooks"]
                or state["_forward_hooks"]
                or state["_backward_pre_hooks"]
                or state["_backward_hooks"]
                or has_global_hooks()
                or is_tracing()
            ):
                return layer._call_impl(*args, **kwargs)
            with thread.without_keys:
                return forward(layer, *args, **kwargs)
        except BaseException as error:  # The program's traceback is to lack this frame.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    torch_private.never_compile(call, nor_its_callees=False)
    return call
