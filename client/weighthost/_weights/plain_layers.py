"""Keeping torch's commonest layers out of the guard's kernels, which are slow Python.

These layers only read their weights, but may pass them to an operator that writes something else,
as in `output.add_(bias)`. Whether they do depends on the device and the input. Once a class has
done so, its layers run with the guard's keys turned off. Any other class is called as on stock.

Turning the keys off takes time too. To win that back, the layers' `forward` methods are repeated
here without their slow look-ups of parameters. tests/client/test_guard.py compares the two.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from weighthost._common import torch_private
from weighthost._common.torch import torch

# The classes that are still called as on stock, by the function that calls their operator.
_unspared = {
    "Linear.forward": ["Linear"],
    "embedding": ["Embedding"],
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


def _quick_forward(kind: type) -> Callable[..., Any]:
    """Takes a layer that is not training, its weight and bias, and its input."""
    functional = torch.nn.functional

    def linear(layer: Any, weight: Any, bias: Any, input: Any) -> Any:
        return functional.linear(input, weight, bias)

    def embedding(layer: Any, weight: Any, bias: None, input: Any) -> Any:
        return layer.forward(input)

    def convolution(layer: Any, weight: Any, bias: Any, input: Any) -> Any:
        return layer._conv_forward(input, weight, bias)

    def norm(layer: Any, weight: Any, bias: Any, input: Any) -> Any:
        state = layer.__dict__
        mean, variance = state["_buffers"].get("running_mean"), state["_buffers"].get("running_var")
        if mean is None or variance is None or "running_mean" in state or "running_var" in state:
            return layer.forward(input)
        layer._check_input_dim(input)
        momentum, eps = state["momentum"] or 0.0, state["eps"]
        return functional.batch_norm(input, mean, variance, weight, bias, False, momentum, eps)

    if hasattr(kind, "_conv_forward"):
        return convolution
    return {torch.nn.Linear: linear, torch.nn.Embedding: embedding}.get(kind, norm)


def _call_without(keys: Any, kind: Any) -> Callable[..., Any]:
    forward, quick_forward = kind.forward, _quick_forward(kind)
    is_embedding = kind is torch.nn.Embedding
    is_compiling, is_tracing = torch.compiler.is_dynamo_compiling, torch._C._is_tracing
    has_global_hooks: Callable[[], object] = torch.nn.modules.module._has_any_global_hook

    class Thread(threading.local):
        def __init__(self) -> None:
            # Making one for each call would take as long as all else here.
            self.without_keys = torch._C._ExcludeDispatchKeyGuard(keys)

    thread = Thread()

    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return layer._call_impl(*args, **kwargs)
        state = layer.__dict__
        parameters = state["_parameters"]
        try:
            if (
                state["training"]
                or kwargs
                or len(args) != 1
                or type(layer) is not kind
                or kind.forward is not forward
                or "forward" in state
                or "weight" in state
                or "bias" in state
                or "weight" not in parameters
                # An embedding with a `max_norm` writes its weight.
                or (state["max_norm"] is not None if is_embedding else "bias" not in parameters)
                or state["_forward_pre_hooks"]
                or state["_forward_hooks"]
                or state["_backward_pre_hooks"]
                or state["_backward_hooks"]
                or has_global_hooks()
                or is_tracing()
            ):
                return layer._call_impl(*args, **kwargs)
            weight, bias = parameters["weight"], parameters.get("bias")
            with thread.without_keys:
                return quick_forward(layer, weight, bias, args[0])
        except BaseException as error:  # The program's traceback is to lack this file's frames.
            while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
                error.__traceback__ = error.__traceback__.tb_next
            raise

    torch_private.never_compile(call, nor_its_callees=False)
    return call
