"""Changing another library's functions, in a way that can be listed and undone.

`patch` wraps one function. An `Adapter` declares the patches of one module, and `adapt` makes them
all or none, once that module is imported. `weightctl doctor` lists what the adapters declare.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

from weighthost._common._weighthost_imports import when_imported
from weighthost.errors import IncompatibleError

# Gets the original function, and then the call's arguments.
Wrapper = Callable[..., Any]


def replace(owner: Any, name: str, value: object) -> contextlib.ExitStack:
    """Set an attribute. Closing the result, or leaving it as a `with` block, undoes that."""
    undo = contextlib.ExitStack()
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)  # It was inherited.
    setattr(owner, name, value)
    return undo


def patch(owner: Any, name: str, wrapper: Wrapper) -> contextlib.ExitStack:
    """Send the calls of a module's, class's or instance's function through `wrapper`.

    The result undoes the patch, as that of `replace` does. An instance's original comes bound.
    """
    found = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
    is_decorated = isinstance(found, classmethod | staticmethod)
    original = found.__func__ if is_decorated else found

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replace(owner, name, type(found)(patched) if is_decorated else patched)


def prepend(function: Any, statement: str, **names: object) -> None:
    """Make a function begin with a statement, in which `{name}` stands for each of `names`.

    This is for a function that is called too often for a wrapper. It keeps its identity, and
    tracebacks show its own lines: for the statement, the line of its `def`.
    """
    function = inspect.unwrap(function)
    aliases = {name: f"_weighthost_{name}" for name in names}
    function.__globals__.update({aliases[name]: value for name, value in names.items()})
    lines, first_line = inspect.getsourcelines(function)
    tree: Any = ast.parse(textwrap.dedent("".join(lines)))
    added, line = ast.parse(statement.format_map(aliases)), tree.body[0].lineno
    for node in ast.walk(added):
        vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    tree.body[0].body[:0] = added.body
    ast.increment_lineno(tree, first_line - 1)
    before = function.__code__
    constants = compile(tree, before.co_filename, "exec", dont_inherit=True).co_consts
    codes = {each.co_name: each for each in constants if isinstance(each, CodeType)}
    function.__code__ = codes[before.co_name].replace(co_qualname=before.co_qualname)


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor numbers of a version such as "2.13.0+cpu"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


@dataclass(frozen=True)
class Library:
    """A library, and the range of its releases that our patches are written for."""

    name: str
    oldest: str
    newest: str

    @property
    def releases(self) -> str:
        return self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"

    def is_too_old(self, version: str) -> bool:
        return release_of(version) < release_of(self.oldest)

    def covers(self, version: str) -> bool:
        return release_of(self.oldest) <= release_of(version) <= release_of(self.newest)


@dataclass(frozen=True, eq=False)
class Adapter:
    """The wrappers for a library's `module`, by names such as "function" and "Class.method"."""

    library: Library
    module: str
    wrappers: Mapping[str, Wrapper]


# The registry: each adapter that is in use or waits for its module, and what undoes it.
adapted: dict[Adapter, contextlib.ExitStack] = {}


def adapt(
    adapter: Adapter,
    attempt: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> None:
    """Make the adapter's patches once, as soon as its module has been imported.

    A release outside the library's range is tried too. If it lacks one of the names, it stays
    unpatched, and an IncompatibleError is raised within `attempt`, which may forgive that.
    """
    if adapter in adapted:
        return
    undo = adapted[adapter] = contextlib.ExitStack()

    def apply(module: ModuleType) -> None:
        try:
            for path, wrapper in adapter.wrappers.items():
                *owners, name = path.split(".")
                undo.push(patch(functools.reduce(getattr, owners, module), name, wrapper))
        except AttributeError as error:
            undo.close()
            with attempt():
                raise IncompatibleError(
                    f"this release of {adapter.library.name} is not supported ({error}); install "
                    f"{adapter.library.releases}, upgrade weighthost, or call weighthost.share on "
                    "the loaded model"
                ) from None

    try:
        when_imported(adapter.module, apply)
    except IncompatibleError:
        del adapted[adapter]  # The next caller is to get the error too.
        raise
