"""Finding code other than the libraries' own on the path by which a module is loaded.

Such code may depend on anything, so no key can stand for its result. A hook, a patch or a mode
rules a short cut out. A model's own classes do not, as long as none of their methods runs during
the step. The builder watches for that, and the key names the methods.
"""

from __future__ import annotations

import collections
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._eager.reachable import KNOWN_PACKAGES

# The modules whose functions do the step.
_LOADERS = (
    *("accelerate.utils.modeling", "safetensors", "safetensors.torch"),
    *("diffusers.models.modeling_utils", "diffusers.models.model_loading_utils"),
    *("transformers.modeling_utils", "transformers.core_model_loading"),
    *("torch", "torch.serialization", "torch.nn.modules.module"),
)

# Methods that no step calls. Libraries of kernels replace the first, and namedtuple makes the last.
_IDLE = ("forward", "__init__", "__new__")

# Values that lead to no Python code. Most of what is searched is of these types.
_PLAIN = {type(None), bool, int, float, str, bytes, ModuleType}
_PLAIN |= {BuiltinFunctionType, MethodDescriptorType, GetSetDescriptorType, WrapperDescriptorType}
# Each layer has a dozen of these, mostly empty.
_TABLES = {dict, collections.OrderedDict, set}


class OwnCode:
    """What is found from a `model` that is about to be loaded with these `options`."""

    def __init__(self, model: torch.nn.Module, options: object) -> None:
        # The methods of the model's own classes, by name.
        self.methods: dict[str, CodeType] = {}
        # Something of the program's own that the step may call, if there is any.
        self.on_path = self._search([model, options, *torch_private.active_modes(), *_globals()])

    def _search(self, left: list[Any]) -> object:
        seen = {}
        while left:
            value = left.pop()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if not isinstance(value, (type, FunctionType)) or _package(value) in KNOWN_PACKAGES:
                parts = (each for each in _parts(value) if type(each) not in _PLAIN)
                left += [each for each in parts if type(each) not in _TABLES or each]
            elif isinstance(value, type) and _makes_a_model(value):
                for kind in value.__mro__:
                    left += [kind] if _package(kind) in KNOWN_PACKAGES else self._note_methods(kind)
            else:
                return value
        return None

    def _note_methods(self, kind: type) -> list[object]:
        """Returns the class's other attributes."""
        others = []
        for name, value in vars(kind).items():
            if codes := [each.__code__ for each in _functions(value)]:
                for at, code in enumerate(codes):
                    self.methods[f"{kind.__qualname__}.{name}.{at}"] = code
            elif not name.startswith("__"):
                others.append(value)
        return others

    def has_run_in(self, step: Callable[[], object]) -> bool:
        """Do the step. Returns whether it, or a thread that it started, called a method."""
        if not self.methods:
            step()
            return False
        watched, called = set(map(id, self.methods.values())), set()

        def on_call(frame: FrameType, *_: object) -> None:
            if id(frame.f_code) in watched:
                called.add(frame.f_code)

        here, in_threads = sys.gettrace(), threading.gettrace()
        sys.settrace(on_call)
        threading.settrace(on_call)
        try:
            step()
        finally:
            sys.settrace(here)
            threading.settrace(in_threads)
        return bool(called)


def _package(code: type | FunctionType) -> str:
    # Unlike `__module__`, a function's globals are not copied from the function that it wraps.
    name = code.__module__ if isinstance(code, type) else code.__globals__.get("__name__")
    return str(name).partition(".")[0]


def _makes_a_model(kind: type) -> bool:
    return issubclass(kind, torch.nn.Module) or hasattr(kind, "to_json_string")


def _globals() -> Iterator[object]:
    """The loaders' functions, and the hooks that torch calls for every module."""
    yield from (torch.Tensor, torch.nn.Parameter)
    for module in filter(None, map(sys.modules.get, _LOADERS)):
        for name, value in list(vars(module).items()):
            if type(value) in _PLAIN or (isinstance(value, type) and issubclass(value, Exception)):
                continue  # A loader may import the exceptions of any library.
            if callable(value) or name.endswith("_registration_hooks"):
                yield value


def _functions(method: object) -> Iterator[FunctionType]:
    """The functions of the program's own that make up a method, with its decorators."""
    if isinstance(method, FunctionType) and _package(method) not in KNOWN_PACKAGES:
        yield method
    if isinstance(method, FunctionType | classmethod | staticmethod | property):
        for part in _parts(method):
            yield from _functions(part)


def _parts(value: Any) -> Iterable[object]:
    """What may run, or hold what may run, when `value` is used."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, FunctionType):
        return [getattr(value, "__wrapped__", None)]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, MethodType | classmethod | staticmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    kind = value if isinstance(value, type) else type(value)
    # A class that is made within `exec` may claim to be a builtin.
    if _package(kind) in sys.stdlib_module_names and kind.__module__ != "builtins":
        return []  # Such as a logger, which leads to the whole program.
    if kind is value:
        return [*kind.__bases__, *(each for name, each in vars(kind).items() if name not in _IDLE)]
    return [kind, *getattr(value, "__dict__", {}).values()]
