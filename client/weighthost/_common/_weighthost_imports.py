"""Running a function just after a module has been imported.

The sitecustomize of `weightctl run` imports this file without its package, hence the file's name.
"""

import sys

TYPE_CHECKING = False  # Every Python under `weightctl run` reads this file, so it imports nothing.
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name not in self.waiting or name in self._finding:
            return None
        from importlib.util import find_spec

        self._finding.add(name)
        try:
            spec: Any = find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: "ModuleType") -> None:
                execute(module)
                for action in self.waiting.pop(module.__name__, ()):
                    action(module)

            spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


_finder = _Finder()


def when_imported(name: str, action: "Callable[[ModuleType], None]") -> None:
    # A program keeps a library from being imported by putting None in its place.
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    is_under_way = getattr(spec, "_initializing", False)
    if module is not None and not is_under_way:
        action(module)
        return
    _finder.waiting.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if is_under_way:
        _act_at_the_end(spec)


def _act_at_the_end(spec: "Any") -> None:
    """For an import that has passed the finders. importlib ends it by clearing `_initializing`."""
    kind: Any = type(spec)

    def set_attribute(self: object, name: str, value: object) -> None:
        kind.__setattr__(spec, name, value)
        if not spec._initializing and spec.name in sys.modules:
            for action in _finder.waiting.pop(spec.name, ()):
                action(sys.modules[spec.name])

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute})
    set_attribute(spec, "name", spec.name)  # Another thread may have ended the import meanwhile.
