"""`aoti_load_package` under `run`: a model of the stock class, on shared weights."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import weakref
from typing import Any

from weighthost._common import torch_private
from weighthost._common.locks import reentrant_lock
from weighthost._common.patches import Wrapper
from weighthost._model.attach import attach, load_package
from weighthost._model.model import Model, attached_of
from weighthost._rpc import presence, waiting
from weighthost._run import latecomers, program
from weighthost._share import private
from weighthost._share.options import Options, busy
from weighthost._weights import graphs
from weighthost.errors import UsageError, WeightHostError

# Before any of `presence.chances`, so that the next try is due.
_LONG_AGO = -1


def load(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    running = program.current()
    if running is None:
        return original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    path = given.pop("path")
    if not isinstance(path, str | os.PathLike):
        why = UsageError("the program reads it from an open file; give the path instead")
        running.options.forgive("a package", why)
        model = original(*args, **kwargs)
        private.report(model, {str(why): {}})
        return model
    return _stock_subclass()(Package(original, os.path.abspath(path), given, running.options))


class Package:
    """Holds the shared model or, for as long as it must, the stock loader's."""

    def __init__(self, stock: Wrapper, path: str, given: dict[str, Any], options: Options) -> None:
        self.path, self.given = path, given
        self._stock, self._options, self._lock = stock, options, reentrant_lock()
        self.sources = latecomers.sources_at(path)
        # `presence.chances` when the daemon was away or refused the package, if it may yet join.
        self.refused_at: int | None = None
        self._has_own_loader = False
        chances, self._stamp = presence.chances, _stamp(path)
        try:
            self.model: Any = self._shared()
        except WeightHostError as error:
            self.model, self.refused_at = self._private(error), chances
        self.latecomer = _Latecomer(self, options) if options.follow and not self.follows else None

    @property
    def follows(self) -> bool:
        return isinstance(self.model, Model) and attached_of(self.model).follows

    @waiting.unasked()
    def _shared(self) -> Model:
        options = self._options
        given: dict[str, Any] = self.given | {"socket": options.socket, "label": options.label}
        name = None
        if options.follow:
            with options.attempt(self.path, "is not followed"):
                name = latecomers.name_to_follow(self.sources, options)
        return attach(name, follow=True, **given) if name else load_package(self.path, **given)

    def _private(self, why: WeightHostError) -> Any:
        self._options.forgive("a package", why)
        with busy():
            model = self._stock(self.path, **self.given)
        private.report(model, {str(why): {"constants": os.path.getsize(self.path)}})
        return model

    def join(self, *, has_name: bool = False) -> None:
        """Take the shared model, if it has the same file and calls have left no state behind."""
        with self._lock, contextlib.suppress(WeightHostError):
            if has_name and not (self.follows or self._has_own_loader):
                self.refused_at = _LONG_AGO
            if self.refused_at in (None, presence.chances) or graphs.is_capturing():
                return
            self.refused_at = presence.chances
            shared = self._shared()
            runners = attached_of(shared).lease.manifest.runners
            has_state = any(each.private or each.uses for r in runners for each in r.constants)
            # An update, too, brings other weights and a new state.
            is_other = has_state or _stamp(self.path) != self._stamp
            if (is_other and not attached_of(shared).follows) or graphs.may_read(shared.device):
                why = "the package was in use before it could be shared; restart the process"
                private.report(self.model, {why: {"constants": os.path.getsize(self.path)}})
            else:
                attached_of(shared).mapped.weights.synchronize()  # Before the old model is freed.
                self.model = shared
            self.refused_at = None

    def own_loader(self) -> Any:
        with self._lock:
            self.refused_at, self._has_own_loader = None, True
            if isinstance(self.model, Model):
                own = self._private(UsageError("the program reads or loads its constants"))
                # Calls may have written buffers, and an update may have brought other weights.
                state = self.model.state_dict()
                current = {name: state[name] for name in own.get_constant_fqns() if name in state}
                own.load_constants(current, check_full_update=False)
                self.model = own
                if self._options.follow:
                    why = "the program has read or loaded the package's constants"
                    latecomers.Refusal(self.sources, self._options, self, why)
            return self.model.loader


class _Latecomer(latecomers.Latecomer):
    """A package that is to follow a name joins without waiting for a call."""

    def __init__(self, package: Package, options: Options) -> None:
        self._package = weakref.ref(package)
        super().__init__(package.sources, options)
        presence.await_name(id(self), self.sources)

    def on_name(self) -> None:
        if package := self._package():
            self.tell_why_behind("it still runs the package that it loaded from its own file")
            package.join(has_name=True)
            if package.follows:
                self.stop()


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError):  # Either loader has its own words for a missing file.
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None


@functools.cache
def _stock_subclass() -> Any:
    from torch.export.pt2_archive._package import AOTICompiledModel

    class SharedPackage(AOTICompiledModel):
        """The other stock methods go through `loader`, which gives the program a private copy."""

        def __init__(self, package: Package) -> None:
            self._package = package

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            package = self._package
            if package.latecomer:
                package.latecomer.look_after_fork()
            if package.refused_at is not None:
                package.join()
            return package.model(*args, **kwargs)

        def __deepcopy__(self, memo: object) -> SharedPackage:
            return self

        def get_metadata(self) -> dict[str, str]:
            package, loader = self._package, torch_private.aoti().AOTIModelPackageLoader
            name = package.given.get("model_name", "model")
            return dict(loader.load_metadata_from_package(package.path, name))

        @property
        def loader(self) -> Any:  # type: ignore[override]
            return self._package.own_loader()

    return SharedPackage
