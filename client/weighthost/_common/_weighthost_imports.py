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

    def catch_up(self) -> None:
        """Act on the modules that a warm start has put into sys.modules without an import."""
        for name in [name for name in self.waiting if sys.modules.get(name) is not None]:
            for action in self.waiting.pop(name, ()):
                action(sys.modules[name])


_finder = _Finder()


def when_imported(name: str, action: "Callable[[ModuleType], None]") -> None:
    # A program keeps a library from being imported by putting None in its place.
    if sys.modules.get(name) is not None:
        action(sys.modules[name])
        return
    _finder.waiting.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
