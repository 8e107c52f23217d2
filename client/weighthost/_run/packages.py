"""AOTInductor: `aoti_load_package`, which looks up the `load_package` here at each call."""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any

from weighthost._common.patches import Adapter
from weighthost._model.attach import attach, load_package
from weighthost._model.model import Model
from weighthost._run import program
from weighthost._run.following import name_to_follow
from weighthost._run.modules import TORCH
from weighthost._share.options import Options, busy
from weighthost.errors import UsageError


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


def _load_package(load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    stock = functools.partial(load, *args, **kwargs)
    if running := program.current():
        options, given = running.options, inspect.signature(load).bind(*args, **kwargs).arguments
        path = given.pop("path")
        given |= {"socket": options.socket, "label": options.label}
        with options.attempt("a package"):
            if not isinstance(path, str | os.PathLike):
                raise UsageError("the program reads it from an open file; give the path instead")
            if options.follow and (name := name_to_follow(path, options)):
                return SharedPackage(attach(name, follow=True, **given), stock, options)
            return SharedPackage(load_package(path, **given), stock, options)
    with busy():
        return stock()


ADAPTERS = (
    Adapter(TORCH, "torch._inductor.package", {"load_package": _load_package}),
    Adapter(TORCH, "torch._inductor.package.package", {"load_package": _load_package}),
)
