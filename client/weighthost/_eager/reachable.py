"""Finding the data that a layer's call can read, by following references as its code would.

Data is a tensor, an array, a float, or one of the opaque objects in which torch packs weights.
The search goes through collections and objects and, in the program's own functions, through their
closures and the global variables that they name.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from weighthost._common.torch import torch

# Their loading depends on its arguments alone, and they keep nothing of a model outside it.
KNOWN_PACKAGES = sys.stdlib_module_names | {
    *("accelerate", "bitsandbytes", "compressed_tensors", "diffusers", "huggingface_hub"),
    *("kernels", "numpy", "packaging", "peft", "safetensors", "timm", "torch", "torchao"),
    *("pybind11_builtins", "tqdm", "transformers", "typing_extensions", "weighthost"),
}

# Integers count calls and lengths far more often than they come from weights.
ATOMS = frozenset({type(None), bool, int, str, bytes})

# How deep to look into a variable's collections and objects.
_DEPTH = 4

_MEMOISED = type(functools.cache(id))
_AROUND_FUNCTIONS = _MEMOISED, functools.partial, MethodType, property, staticmethod, classmethod

Named = tuple[str, Any]


class Search:
    """Looks into each class, object and function once."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def class_attributes(self, kind: type) -> dict[str, Any]:
        """What may be a cache in the class or its bases, and the program's own methods."""
        found: dict[str, Any] = {}
        if id(kind) in self._seen:
            return found
        caches = dict, list, torch.Tensor, _MEMOISED
        for base in [each for each in kind.__mro__ if id(each) not in self._seen]:
            self._seen.add(id(base))
            is_own = not _is_known(base.__module__)
            for name, value in vars(base).items():
                is_used = name == "__call__" or not name.startswith("__")
                if is_used and (is_own or isinstance(value, caches)):
                    found[f"{base.__name__}.{name}"] = value
        return found

    def data_in(
        self, name: str, value: Any, depth: int = _DEPTH, *, floats: bool = True
    ) -> Iterator[Named]:
        """Each piece of data, with the name of the attribute or variable that leads to it."""
        if id(value) in self._seen:
            return
        if isinstance(value, float) or _is_numpy(value, "floating"):
            if floats:
                yield name, value
        elif isinstance(value, torch.Tensor | torch.ScriptObject) or _is_numpy(value, "ndarray"):
            yield name, value
        elif isinstance(value, FunctionType) and not _is_known(value.__globals__.get("__name__")):
            self._seen.add(id(value))
            yield from self.data_in(name, [vars(value), value.__defaults__])
            for variable, content in _variables_of(value):
                yield from self.data_in(f"the variable {variable}", content)
        elif depth:
            children = self._children(value)
            if not ATOMS.issuperset(map(type, children)):
                kind: type = type(value)
                floats = floats and not _holds_settings(kind)
                for child in children:
                    if type(child) not in ATOMS:
                        yield from self.data_in(name, child, depth - 1, floats=floats)

    def _children(self, value: Any) -> list[Any]:
        """As a list, since another thread may change a collection meanwhile."""
        if isinstance(value, dict):
            return list(value.values())
        if isinstance(value, list | tuple | set | collections.deque):
            return list(value)
        if isinstance(value, _AROUND_FUNCTIONS):
            return gc.get_referents(value)
        if _has_attributes_to_search(value):
            self._seen.add(id(value))
            return list(vars(value).values())
        return []


def _variables_of(function: FunctionType) -> Iterable[Named]:
    code, known = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents
    yield from ((name, known.get(name)) for name in _names_in(code))


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


def _is_known(module: object) -> bool:
    return str(module).partition(".")[0] in KNOWN_PACKAGES


@functools.lru_cache(maxsize=4096)
def _holds_settings(kind: type) -> bool:
    """Whether a library has defined it, as it does a configuration. Python's own are containers."""
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return not packages.isdisjoint(KNOWN_PACKAGES - sys.stdlib_module_names)


def _is_numpy(value: object, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), kind, ()))


def _has_attributes_to_search(value: object) -> bool:
    # transformers keeps a key-value cache between two calls of `generate`, and resets it.
    cache = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    is_elsewhere = isinstance(value, (type, ModuleType, torch.nn.Module, cache))
    is_ours = str(type(value).__module__).startswith("weighthost.")
    return not (is_elsewhere or is_ours) and hasattr(value, "__dict__")
