"""Keeping the parent's libraries out of a child's sight until its program imports them."""

import _imp
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from . import imports, reads


class Group:
    """The packages that appear with one import statement, and what else their import has done.

    A package's later, lazy imports belong to the group before them: the package is whole from the
    start, so no import would ask for them.
    """

    def __init__(self, changed: dict[str, str | None]) -> None:
        self.packages: set[str] = set()
        # What the imports depended on: the program's changes to the environment, the variables
        # that were read, the packages that were looked for, and what the program's folders had.
        self.changed = changed
        self.variables = reads.Variables()
        self.sought: set[str] = set()
        self.entries: set[str] = set()
        # What the imports did.
        self.environ: dict[str, str | None] = {}
        self.path: list[str] = []
        # Output, warnings, log records and exit handlers, in their order.
        self.events: list[Callable[[], object]] = []
        self.first_filters: list[Any] = []
        self.last_filters: list[Any] = []
        self.levels: dict[logging.Logger, int] = {}

    def replay(self) -> None:
        for name, value in self.environ.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        sys.path += [each for each in self.path if each not in sys.path]
        for logger, level in self.levels.items():
            logger.disabled = False  # `dictConfig` disables the loggers that it finds.
            if level not in (logging.NOTSET, logger.level):
                logger.setLevel(level)
        for event in self.events:
            event()
        set_filters([*self.first_filters, *warnings.filters, *self.last_filters])


def set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # Which also drops what Python remembers of the old filters.
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def own_folders(path: list[str], usual: list[str]) -> list[str]:
    """Those of the path's folders that may change without a package being installed."""
    return [each for each in path if each not in usual or imports.kind_of(each) == imports.OWN]


class Hidden:
    def __init__(self, groups: list[Group], functions: imports.Functions) -> None:
        self._groups, self._functions = list(groups), functions
        self._path = list(sys.path)
        self._modules: dict[str, dict[str, Any]] = {}
        for group in groups:
            self._modules |= {package: {} for package in group.packages}
        for name in list(sys.modules):
            modules = self._modules.get(name.partition(".")[0])
            if modules is not None:
                modules[name] = sys.modules.pop(name)
        self._standard = list(sys.modules)

    def has(self, package: str) -> bool:
        return package in self._modules

    def reveal(self, package: str, changed: dict[str, str | None], taken: set[str]) -> bool:
        """Show the package, and those before it. False if a real import might differ from them."""
        shown = []
        _imp.acquire_lock()
        try:
            while self.has(package):
                if not self._fits(self._groups[0], changed, taken):
                    return False
                shown.append(self._groups.pop(0))
                for each in shown[-1].packages:
                    sys.modules.update(self._modules[each])
                for each in shown[-1].packages:
                    del self._modules[each]
        finally:
            _imp.release_lock()
        for group in shown:
            group.replay()
        for finder in list(sys.meta_path):
            if hasattr(finder, "catch_up"):  # It is that of `when_imported`.
                finder.catch_up()
        return True

    def _fits(self, group: Group, changed: dict[str, str | None], taken: set[str]) -> bool:
        folders = own_folders([each for each in sys.path if isinstance(each, str)], self._path)
        return not (
            any(name in group.variables for name in imports.differing(changed, group.changed))
            or taken & group.packages
            or reads.entries(folders, group.packages) - group.entries
            or self._functions.patched(self._standard)
        )
