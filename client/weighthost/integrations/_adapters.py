"""Applying a library's adapter when that library is imported."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from weighthost._common._weighthost_imports import when_imported
from weighthost._share import program
from weighthost.errors import IncompatibleError

Adapter = Callable[[Any], None]


@functools.cache
def adapt(module: str, adapter: Adapter) -> None:
    """An adapter that does not fit the library's release leaves the program working."""

    def apply(imported: Any) -> None:
        try:
            adapter(imported)
        except AttributeError as error:
            misfit = IncompatibleError(
                f"this release of {module.partition('.')[0]} is not supported ({error}); upgrade "
                "weighthost, or call weighthost.share on the loaded model"
            )
            if (running := program.current()) is None:
                raise misfit from None
            with running.options.attempt("its model"):
                raise misfit from None

    when_imported(module, apply)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function or method. `wrapper` gets the original, and then the call's arguments."""
    found = inspect.getattr_static(owner, name)
    original = getattr(found, "__func__", found)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_decorated = isinstance(found, classmethod | staticmethod)
    setattr(owner, name, type(found)(wrapped) if is_decorated else wrapped)


def rewriting(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for a function that changes the weights of its first argument, a module."""
    stock = functools.partial(original, *args, **kwargs)
    running = program.current()
    return running.rewrite(args[0] if args else kwargs["model"], stock) if running else stock()


def unless_sharing(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """A wrapper for a loader's warm-up, which reserves a whole model's memory in one block."""
    if not program.is_busy():
        original(*args, **kwargs)
