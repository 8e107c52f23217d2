"""Watching a program's imports, to tell the parent which libraries to import."""

import _thread
import os
import sys
import time

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any

    from .hidden import Hidden

STANDARD, INSTALLED, OWN = "standard", "installed", "own"

_STANDARD = os.path.dirname(os.__file__) + os.sep
_PACKAGE = os.path.abspath(os.path.join(__file__, "../../..")) + os.sep
_bootstrap: "Any" = sys.modules["_frozen_importlib"]
_IMPORTLIB = "<frozen importlib._bootstrap>"

# Programs are meant to replace these modules' functions, and nobody keeps a reference to them.
_HOOKS = ("sys", "warnings", "__main__", "__mp_main__")


def kind_of(path: str) -> str:
    """Whose a file or folder is. Editable installs count as the program's own."""
    path = os.path.normpath(path) + os.sep
    if "/site-packages/" in path or "/dist-packages/" in path or path.startswith(_PACKAGE):
        return INSTALLED
    return STANDARD if path.startswith((_STANDARD, "<frozen")) else OWN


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

    def note(self, names: "Iterable[str]") -> None:
        for name in names:
            module = sys.modules.get(name)
            if issubclass(type(module), type(sys)) and name not in _HOOKS:
                now = object.__getattribute__(module, "__dict__")
                public = {k: v for k, v in now.copy().items() if callable(v) and k[:1] != "_"}
                self._known[name] = now, public

    def note_new(self) -> None:
        self.note(sys.modules.keys() - self._known.keys())

    def patched(self, names: "Iterable[str] | None" = None) -> list[str]:
        """Those of the modules in which a function or class has been replaced."""
        found = []
        for name in list(names or self._known):
            now, then = self._known.get(name, ({}, {}))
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
    """Sees each import that the program makes, and not those which a library's import makes."""

    def __init__(
        self, address: str, token: str | None, functions: Functions, hidden: "Hidden | None" = None
    ) -> None:
        """Without the parent's `token`, the parent is told nothing."""
        self._address, self._token = address, token
        self._functions, self._hidden = functions, hidden
        self._initial, self._arguments = dict(os.environ), sys.argv[1:]
        self._began = time.time_ns()
        self._environ, self._modules = self._initial, set(sys.modules)
        # What the program has put into os.environ and sys.modules, and not a library's import.
        self._changed: dict[str, str | None] = {}
        self._taken: set[str] = set()
        self._importing: set[int] = set()

    def begin(self) -> None:
        # Python calls this function, by its name, for each module that is not in sys.modules.
        original: Callable[[str, object], object] = _bootstrap._find_and_load

        def _find_and_load(name: str, import_: object) -> object:
            if name in sys.modules:
                return original(name, import_)
            step = self._before(name)
            if step is None:
                return original(name, import_)
            try:
                module = original(name, import_)
            finally:
                self._after(step)
            self._tell(step)
            return module

        # Tracebacks and warnings leave out the frames of that file.
        _find_and_load.__code__ = _find_and_load.__code__.replace(co_filename=_IMPORTLIB)
        _bootstrap._find_and_load = _find_and_load
        self._functions.note_new()

    def _before(self, name: str) -> "dict[str, Any] | None":
        package, thread = name.partition(".")[0], _thread.get_ident()
        is_nested = thread in self._importing
        if self._hidden and self._hidden.has(package):
            self._reveal(package, self._hidden, is_nested)
        if is_nested or not self._token or name in sys.modules:
            return None
        kind = _kind_of_package(package)
        if kind == OWN:
            return None
        self._note_changes()
        self._importing.add(thread)
        if kind == STANDARD:
            return {}
        files = (file_of(sys.modules.get(each)) for each in {"__main__", *self._taken})
        return {
            "name": name,
            "token": self._token,
            "opens_group": package not in sys.modules and _is_from_own_top_level(),
            "began": self._began,
            "environ": self._initial,
            "arguments": self._arguments,
            "current": dict(os.environ),
            "changed": dict(self._changed),
            "path": [os.path.abspath(each) for each in sys.path if isinstance(each, str)],
            "patched": self._functions.patched(),
            "taken": set(self._taken),
            "main": file_of(sys.modules.get("__main__")),
            "own_files": [os.path.abspath(f) for f in files if f and kind_of(f) == OWN],
        }

    def _reveal(self, package: str, hidden: "Hidden", is_nested: bool) -> None:
        if not is_nested:
            self._note_changes()
        self._importing.add(_thread.get_ident())
        try:
            if hidden.reveal(package, self._changed, self._taken):
                return
        finally:
            if not is_nested:
                self._after({})
        self._send("end")  # So the next start is cold.
        raise RuntimeError(
            f"weighthost: before it imports {package}, the program has changed the environment, "
            "sys.path or a module in another way than last time, which a warm start cannot follow; "
            "run it again, or leave --warm out"
        )

    def _note_changes(self) -> None:
        now = dict(os.environ)
        self._changed |= {name: now.get(name) for name in differing(now, self._environ)}
        self._taken |= sys.modules.keys() - self._modules

    def _after(self, step: "dict[str, Any]") -> None:
        self._importing.discard(_thread.get_ident())
        self._environ, self._modules = dict(os.environ), set(sys.modules)
        if step and not step["patched"]:
            self._functions.note(self._functions.patched())
        self._functions.note_new()

    def _tell(self, step: "dict[str, Any]") -> None:
        # The parent must not do a later import without this one.
        if step and (not self._send(step) or step["patched"]):
            self._token = None

    def _send(self, message: object) -> bool:
        try:
            connection = wire.connect(self._address, 0)
            try:
                wire.send(connection, message)
            finally:
                connection.close()
        except (OSError, ValueError):
            return False
        return True


def _kind_of_package(name: str) -> str:
    if name.startswith(("_weighthost", "sitecustomize", "usercustomize")):
        return OWN  # Each child runs these for itself.
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
    else:
        spec = _bootstrap._find_spec(name, None)
    if spec is None:
        return OWN
    if spec.origin in ("built-in", "frozen"):
        return STANDARD
    return kind_of(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))


def _is_from_own_top_level() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename == _IMPORTLIB:
        frame = frame.f_back
    return frame.f_code.co_name == "<module>" and kind_of(frame.f_code.co_filename) == OWN
