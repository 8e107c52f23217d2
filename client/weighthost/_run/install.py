"""`install`, and its patches: the functions through which a program's weights arrive or change."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from weighthost._common import arguments, heap, torch_private
from weighthost._common.patches import Adapter, Library, Wrapper, adapt
from weighthost._common.torch import torch
from weighthost._eager import hooks
from weighthost._eager.tensors import is_dense
from weighthost._model.attach import attach, load_package
from weighthost._model.model import Model
from weighthost._run import following, program, shortcuts, site
from weighthost._share import aliased
from weighthost._share.conversions import Conversion
from weighthost._share.options import Options, busy
from weighthost._sleep import sleep_when_idle
from weighthost._transport.address import StrPath
from weighthost.errors import UsageError
from weighthost.integrations._huggingface import steps

TORCH = Library("torch", "2.11", "2.14")
PEFT = Library("peft", "0.18", "0.22")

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


def _running(module: torch.nn.Module) -> program.Program | None:
    is_eager = not (torch.compiler.is_compiling() or isinstance(module, torch.jit.ScriptModule))
    return program.current() if is_eager else None


def _load_state_dict(load: Wrapper, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (running := _running(module)) is None:
        return load(module, *args, **kwargs)
    with busy():
        result = load(module, *args, **kwargs)
    state = args[0] if args else kwargs["state_dict"]
    assigns = args[2] if len(args) > 2 else kwargs.get("assign")
    if assigns:
        aliased.note_given(state)
    running.has_loaded(module, result.missing_keys)
    # The state dict is one more copy of the weights. A dict frees its last value last.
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
    named = args[0] if args else kwargs.get("device")
    return Conversion(torch.device(method if named is None else named))


def _convert(convert: Wrapper, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Within a shared model's call, its layers are being cast or offloaded for that call alone.
    if (running := _running(module)) is None or hooks.is_called(module):
        return convert(module, *args, **kwargs)
    stock = functools.partial(convert, module, *args, **kwargs)
    conversion = _conversion(convert.__name__, args, kwargs)
    if conversion.dtype and not conversion.dtype.is_floating_point:
        return stock()
    return running.convert(module, conversion, stock)


class SharedPackage:
    """Stands in for the stock loader's model. To do more than call it, the program gets that."""

    def __init__(self, model: Model, stock: Callable[[], Any], options: Options) -> None:
        self._model: Any = model
        self._stock, self._options, self._lock = stock, options, threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> SharedPackage:
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in ("get_constant_fqns", "get_metadata", "load_constants", "loader"):
            raise AttributeError(name)
        with self._lock:
            if isinstance(self._model, Model):
                with self._options.attempt(self._model.name):
                    raise UsageError(f"the program uses its {name}, which needs a private copy")
                with busy():
                    self._model = self._stock()
        return getattr(self._model, name)


def _load_package(load: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    stock = functools.partial(load, *args, **kwargs)
    if running := program.current():
        options, given = running.options, inspect.signature(load).bind(*args, **kwargs).arguments
        path = given.pop("path")
        given |= {"socket": options.socket, "label": options.label}
        with options.attempt("a package"):
            if not isinstance(path, str | os.PathLike):
                raise UsageError("the program reads it from an open file; give the path instead")
            if options.follow and (name := following.name_to_follow(path, options)):
                return SharedPackage(attach(name, follow=True, **given), stock, options)
            return SharedPackage(load_package(path, **given), stock, options)
    with busy():
        return stock()


def _rewrite(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Processes that merge the same adapter, or quantise the same weights, share the result."""
    stock = functools.partial(original, *args, **kwargs)
    if (running := program.current()) is None:
        return stock()
    return running.rewrite(args[0] if args else kwargs["model"], stock)


_CONVERSIONS = {f"nn.Module.{method}": _convert for method in ("to", "cuda", "cpu", *_DTYPES)}
_MERGES = {"BaseTuner.merge_adapter": _rewrite, "BaseTuner._unload_and_optionally_merge": _rewrite}
ADAPTERS = (
    Adapter(TORCH, "torch", {"nn.Module.load_state_dict": _load_state_dict, **_CONVERSIONS}),
    # `aoti_load_package` looks this function up at each call.
    Adapter(TORCH, "torch._inductor.package", {"load_package": _load_package}),
    Adapter(TORCH, "torch._inductor.package.package", {"load_package": _load_package}),
    *shortcuts.ADAPTERS,
    Adapter(PEFT, "peft.tuners.tuners_utils", _MERGES),
    Adapter(steps.TORCHAO, "torchao.quantization", {"quantize_": _rewrite}),
    Adapter(steps.TORCHAO, "torchao", {"quantize_": _rewrite}),
)
