"""torch.nn.Module: `load_state_dict`, and the methods that move or convert a module."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from weighthost._common import heap
from weighthost._common.patches import Adapter, Library
from weighthost._common.torch import torch
from weighthost._eager import hooks
from weighthost._eager.tensors import is_dense
from weighthost._run import program
from weighthost._share import aliased
from weighthost._share.conversions import Conversion
from weighthost._share.options import busy

TORCH = Library("torch", "2.11", "2.14")

_DTYPES = {"half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64"}


def _running(module: torch.nn.Module) -> program.Program | None:
    is_eager = not (torch.compiler.is_compiling() or isinstance(module, torch.jit.ScriptModule))
    return program.current() if is_eager else None


def _load_state_dict(load: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (running := _running(module)) is None:
        return load(module, *args, **kwargs)
    with busy():
        result = load(module, *args, **kwargs)
    state = args[0] if args else kwargs["state_dict"]
    assigns = args[2] if len(args) > 2 else kwargs.get("assign")
    if assigns:
        aliased.note_given(state)
    running.has_loaded(module, result.missing_keys)
    _trim_once_dropped(state)
    return result


def _trim_once_dropped(state: object) -> None:
    """The state dict is one more copy of the weights. A dict frees its last value last."""
    values = reversed(state.values()) if isinstance(state, dict) else iter(())
    if (last := next(filter(is_dense, values), None)) is not None:
        weakref.finalize(last.untyped_storage(), heap.trim).atexit = False


def _conversion(method: str, args: Any, kwargs: dict[str, Any]) -> Conversion:
    """Relies on `_parse_to`, with which `Module.to` reads its arguments."""
    if method == "to":
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        return Conversion(device, dtype, memory_format)
    if method in _DTYPES:
        return Conversion(dtype=getattr(torch, _DTYPES[method]))
    named = args[0] if args else kwargs.get("device")
    return Conversion(torch.device(method if named is None else named))


def _convert(convert: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Within a shared model's call, its layers are being cast or offloaded for that call alone.
    if (running := _running(module)) is None or hooks.is_called(module):
        return convert(module, *args, **kwargs)
    stock = functools.partial(convert, module, *args, **kwargs)
    conversion = _conversion(convert.__name__, args, kwargs)
    if conversion.dtype is not None and not conversion.dtype.is_floating_point:
        return stock()
    return running.convert(module, conversion, stock)


_CONVERSIONS = {f"nn.Module.{method}": _convert for method in ("to", "cuda", "cpu", *_DTYPES)}
ADAPTERS = (
    Adapter(TORCH, "torch", {"nn.Module.load_state_dict": _load_state_dict, **_CONVERSIONS}),
)
