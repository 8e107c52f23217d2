"""`install`, and the short cuts by which a model is shared before its first call."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any

from weighthost._common import arguments, heap, torch_private
from weighthost._common.patches import Adapter, Wrapper, adapt
from weighthost._common.torch import torch
from weighthost._common.torch_private import TORCH
from weighthost._eager.tensors import is_dense
from weighthost._run import checkpoints, following, packages, program, shortcuts, site
from weighthost._share.conversions import Conversion
from weighthost._share.options import Options, busy
from weighthost._sleep import sleep_when_idle
from weighthost._transport.address import StrPath

_DTYPES = {"half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64"}


def install(
    *,
    follow: bool = False,
    sleep_after: float | None = None,
    mps: bool = False,
    strict: bool = False,
    private: Sequence[str] = (),
    socket: StrPath | None = None,
    label: str | None = None,
) -> None:
    """From now on, share the weights that this process and its children load.

    >>> weighthost.install()
    >>> model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to("cuda")

    This is what `weightctl run` does. What cannot be shared loads as usual, with a warning or, with
    `strict`, an error. With `follow`, a source that is hosted under a name updates to that name's
    new versions. `sleep_after` is for `sleep_when_idle`. `mps` starts or joins NVIDIA's MPS, and
    must come before CUDA starts. Tensors whose names match a shell pattern in `private` stay each
    process's own.
    """
    arguments.check(follow=follow, strict=strict, mps=mps)
    options = Options(socket, label, None, arguments.patterns("private", private), strict, follow)
    if sleep_after is not None:
        arguments.check(timeout=sleep_after)
        sleep_when_idle(sleep_after)
    inherited = {
        "label": label,
        "follow": follow,
        "sleep_after": sleep_after and float(sleep_after),
        "strict": strict,
        "private": options.private,
        "socket": socket and os.path.abspath(socket),
    }
    site.pass_on(inherited, with_mps=mps)
    running = program.start(options)
    for adapter in ADAPTERS + following.ADAPTERS if follow else ADAPTERS:
        adapt(adapter, lambda: running.options.attempt("its model"))
    if follow:
        checkpoints.watch_safetensors()


def _running(module: torch.nn.Module, *, is_load: bool = False) -> program.Program | None:
    running = None if torch.compiler.is_compiling() else program.current()
    return running if running and running.cares_for(module, is_load=is_load) else None


def _load_state_dict(load: Wrapper, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (running := _running(module, is_load=True)) is None:
        return load(module, *args, **kwargs)
    with busy():
        result = load(module, *args, **kwargs)
    running.has_loaded(module, set(result.missing_keys))
    # The state dict is one more copy of the weights. A dict frees its last value last.
    state = args[0] if args else kwargs["state_dict"]
    values = reversed(state.values()) if isinstance(state, dict) else ()
    if (last := next(filter(is_dense, values), None)) is not None:
        weakref.finalize(last.untyped_storage(), heap.trim).atexit = False
    return result


def _conversion(method: str, args: Any, kwargs: dict[str, Any]) -> Conversion:
    if method == "to":
        device, dtype, _, memory_format = torch_private.parse_to(*args, **kwargs)
        return Conversion(device, dtype, memory_format)
    if method in _DTYPES:
        return Conversion(dtype=getattr(torch, _DTYPES[method]))
    named = args[0] if args and method == "cuda" else kwargs.get("device")
    return Conversion(torch.device(method if named is None else named))


def _convert(convert: Wrapper, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (running := _running(module)) is None:
        return convert(module, *args, **kwargs)
    stock = functools.partial(convert, module, *args, **kwargs)
    conversion = _conversion(convert.__name__, args, kwargs)
    if conversion.dtype and not conversion.dtype.is_floating_point:
        return stock()
    return running.convert(module, conversion, stock)


_CONVERSIONS = {f"nn.Module.{method}": _convert for method in ("to", "cuda", "cpu", *_DTYPES)}
ADAPTERS = (
    Adapter(TORCH, "torch", {"nn.Module.load_state_dict": _load_state_dict, **_CONVERSIONS}),
    # `aoti_load_package` looks this function up at each call.
    Adapter(TORCH, "torch._inductor.package", {"load_package": packages.load}),
    Adapter(TORCH, "torch._inductor.package.package", {"load_package": packages.load}),
    *shortcuts.ADAPTERS,
)
