"""Watching a running program, to tell the parent which modules its libraries import lazily."""

import _thread
import os
import sys

from . import surroundings, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from importlib.machinery import ModuleSpec
    from typing import Any

STANDARD, INSTALLED, OWN = "standard", "installed", "own"

_STANDARD = os.path.dirname(os.__file__) + os.sep
_PACKAGE = os.path.abspath(os.path.join(__file__, "../../..")) + os.sep
_bootstrap: "Any" = sys.modules["_frozen_importlib"]
find_spec: "Callable[[str, None], ModuleSpec | None]" = _bootstrap._find_spec
_IMPORTLIB = "<frozen importlib._bootstrap>"

# Programs are meant to replace these modules' functions, and nobody keeps a reference to them.
_HOOKS = ("sys", "warnings", "__main__")


def kind_of(path: str) -> str:
    """Whose a file or folder is. Editable installs count as the program's own."""
    path = os.path.normpath(path) + os.sep
    if "/site-packages/" in path or "/dist-packages/" in path or path.startswith(_PACKAGE):
        return INSTALLED
    return STANDARD if path.startswith((_STANDARD, "<frozen")) else OWN


def kind_of_spec(spec: "ModuleSpec") -> str:
    if spec.origin in ("built-in", "frozen"):
        return STANDARD
    return kind_of(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))


def file_of(module: object) -> str | None:
    """Asks in a way that does not wake a lazy module."""
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return file if isinstance(file, str) else None


def differing(one: "Mapping[str, object]", other: "Mapping[str, object]") -> set[str]:
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


class Functions:
    """Notices a monkey patch, which a library that is imported afterwards may build on."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}

    def note(self, changed: list[str]) -> None:
        """Take the new modules, and these known ones, as they now are."""
        for name in [*(sys.modules.keys() - self._known.keys()), *changed]:
            module = sys.modules.get(name)
            is_own = kind_of(file_of(module) or _STANDARD) == OWN
            if issubclass(type(module), type(sys)) and not is_own and name not in _HOOKS:
                now = object.__getattribute__(module, "__dict__")
                public = {k: v for k, v in now.copy().items() if callable(v) and k[:1] != "_"}
                self._known[name] = now, public

    def patched(self) -> list[str]:
        """The modules in which a function or class has been replaced."""
        found = []
        for name, (now, then) in list(self._known.items()):
            for key, value in then.items():
                if now.get(key) is not value and not _is_ours(now.get(key)):
                    found.append(name)
                    break
        return found


def _is_ours(function: "Any") -> bool:
    if type(function) is not type(_is_ours):
        return False
    return os.path.normpath(function.__code__.co_filename).startswith(_PACKAGE)


class Watch:
    """Reports each import of a library's module, but not those within another such import."""

    def __init__(self, address: str, functions: Functions) -> None:
        self._address, self._functions = address, functions
        self._importing: set[int] = set()
        self._is_heard = True

    def begin(self) -> None:
        # Python calls this function, by its name, for each module that is not in sys.modules.
        original: Callable[[str, object], object] = _bootstrap._find_and_load

        def _find_and_load(name: str, import_: object) -> object:
            thread = _thread.get_ident()
            if name in sys.modules or thread in self._importing or not self._wants(name):
                return original(name, import_)
            importer = sys._getframe().f_back
            report = {
                "name": name,
                "is_own": importer is not None and kind_of(importer.f_code.co_filename) == OWN,
                "environ": surroundings.digests(),
                "patched before": self._functions.patched(),
            }
            self._importing.add(thread)
            try:
                module = original(name, import_)
            finally:
                self._importing.discard(thread)
                patched = self._functions.patched()
                self._functions.note([] if report["patched before"] else patched)
            self._send(report | {"patched": patched})
            return module

        # Tracebacks and warnings leave out the frames of that file.
        _find_and_load.__code__ = _find_and_load.__code__.replace(co_filename=_IMPORTLIB)
        _bootstrap._find_and_load = _find_and_load

    def _wants(self, name: str) -> bool:
        package = name.partition(".")[0]
        if not self._is_heard or package.startswith(("_weighthost", "sitecustomize")):
            return False
        spec = getattr(sys.modules.get(package), "__spec__", None) or find_spec(package, None)
        return spec is not None and kind_of_spec(spec) == INSTALLED

    def _send(self, message: object) -> None:
        try:
            connection = wire.connect(self._address, 0)
            try:
                wire.send(connection, message)
            finally:
                connection.close()
        except (OSError, ValueError):
            self._is_heard = False
