"""Finding the C++ extensions that call `Tensor::type()`, which torch has deprecated.

That function takes the guard's keys for a backend, and throws. It is compiled into the extension,
so the guard has to keep its keys from such an extension's functions and operators.
"""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import gc
import mmap
import os
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

from weighthost._common.patches import patch
from weighthost._common.torch import torch

# Whatever calls `type()` imports this symbol from torch.
_SYMBOL = "_ZN2at38globalDeprecatedTypePropertiesRegistryEv"


def loaded() -> list[str]:
    """The files of those that this process has loaded."""
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    paths = {line[line.index("/") :] for line in lines if " r-xp " in line and "/" in line}
    return [path for path in paths if _calls_type(path)]


@functools.cache
def _calls_type(path: str) -> bool:
    """`path` has no symbolic link in it."""
    if path.startswith(_torch_folder()):
        return False
    try:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        is_linked_to_torch = hasattr(library, _SYMBOL)
        _ctypes.dlclose(library._handle)
        return is_linked_to_torch and _SYMBOL.encode() in _symbol_names(path)
    except OSError:
        return False


@functools.cache
def _torch_folder() -> str:
    return os.path.realpath(torch.__path__[0]) + os.sep


def _symbol_names(path: str) -> bytes:
    """Such a library may have a gigabyte of kernels, which need not be read."""
    from elftools.elf.elffile import ELFFile

    with open(path, "rb") as file:
        section = ELFFile(file).get_section_by_name(".dynstr")
        return bytes(section.data()) if section else b""


@functools.cache
def _contains(path: str, text: str) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        return contents.find(text.encode()) >= 0


def may_define(paths: list[str], operator: str) -> bool:
    """Whether one of these files may have the code of an operator, such as "my_ops::scale"."""
    namespace, _, name = operator.partition("::")
    return any(_contains(path, f"{namespace}\0") and _contains(path, name) for path in paths)


def wrap_functions(wrapper: Callable[..., Any]) -> None:
    """From now on, call each of their functions as `wrapper(function, ...)`."""

    def wrap(paths: list[str]) -> None:
        # `sys.modules` lacks those that `cpp_extension.load` has built.
        modules = [vars(each) for each in gc.get_objects() if type(each) is ModuleType]
        ours = [each for each in modules if os.path.realpath(str(each.get("__file__"))) in paths]
        prefixes = tuple(f"{each['__name__']}." for each in ours)
        for variables in modules:  # Any of them may have imported a function by its name.
            for name, value in variables.copy().items():
                is_native = type(value) is BuiltinFunctionType
                if is_native and f"{value.__module__}.".startswith(prefixes):
                    wrapped = functools.partial(wrapper, value)
                    variables[name] = functools.update_wrapper(wrapped, value)

    def on_import(execute: Callable[..., None], loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        if _calls_type(path := os.path.realpath(loader.path)):
            wrap([path])

    patch(ExtensionFileLoader, "exec_module", on_import)
    if paths := loaded():
        wrap(paths)
