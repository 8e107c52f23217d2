"""One import in the parent: done as the program did it, and watched for what it reads and does."""

import _thread
import atexit
import contextlib
import functools
import importlib
import logging
import os
import random
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from . import hidden, imports, libraries, reads, surroundings

_PROBES = ((os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file"))
_EVERY_WARNING = ("always", None, Warning, None, 0)


class UnfitError(Exception):
    """A child would not get from this import what a cold start gets."""


class Pid(int):
    """Marks the parent's pid where a module keeps it, so that a child can put in its own."""


class Arguments(list[str]):
    """sys.argv during an import. Notes whether more than the program's name is looked at."""

    is_read = False

    def __getitem__(self, index: Any) -> Any:
        self.is_read |= index != 0
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.is_read = True
        return super().__iter__()

    def __contains__(self, value: object) -> bool:
        self.is_read = True
        return super().__contains__(value)


class Learner:
    """Holds all that the parent's imports have left, for the checks and for the children."""

    def __init__(self) -> None:
        self.groups: list[hidden.Group] = []
        self.stamps: dict[str, reads.Stamp] = {}
        self.arguments = Arguments()
        self.pids: list[tuple[dict[str, Any], str]] = []
        self.generators: list[random.Random] = []
        self.has_drawn = False  # From `random`, as sentence-transformers' import does.
        self.terminals = [False] * 3
        self.spare = -1  # A pipe to the process that takes over if an import spoils this one.
        self._path = list(sys.path)
        self._warned: dict[str, Any] = {}
        self._filters: list[Any] = [_EVERY_WARNING]
        # These belong to the import that is under way.
        self._group: hidden.Group | None = None
        self._variables = reads.Variables()
        self._listed: list[reads.Listed] = []
        self._undo = contextlib.ExitStack()
        sys.addaudithook(self._audit)

    def learn(self, step: dict[str, Any]) -> reads.Variables:
        """Returns the variables that the import has read. An error leaves this process spoilt."""
        if step["opens_group"] or not self.groups:
            self.groups.append(hidden.Group(step["changed"]))
        group, self._variables = self.groups[-1], reads.Variables()
        modules, mapped, state = set(sys.modules), reads.mapped_files(), _unforkable()
        randomness, own_randomness = libraries.randomness(), random.getstate()
        with self._as_in_program(step, group), self._watching(group):
            importlib.import_module(step["name"])
            libraries.prepare()
        if _unforkable() != state:
            raise UnfitError("it leaves a thread, a file descriptor or a handler")
        if not randomness.items() <= libraries.randomness().items():
            raise UnfitError("it seeds or draws from a generator that the program may have seeded")
        self.has_drawn = random.getstate() != own_randomness
        self._sort(sys.modules.keys() - modules, modules, group)
        if group.sought & step["taken"]:
            raise UnfitError("it looks for a module that the program has supplied or blocked")
        group.entries |= reads.entries(hidden.own_folders(step["path"], self._path), group.sought)
        mapped = reads.mapped_files() - mapped
        for file in mapped:
            self._stamp(os.fsdecode(file))
        # A name that was listed, and not tested for a prefix, may have been put to any use.
        self._variables.prefixes = tuple(
            {p for name in self._listed for p in name.prefixes or [""]}
        )
        self._listed.clear()
        self._variables.native = reads.native_names(mapped)
        group.variables.update(self._variables)
        return self._variables

    def give_up(self, why: str) -> NoReturn:
        os.write(self.spare, os.fsencode(why))
        os._exit(1)

    def _sort(self, new: set[str], old: set[str], group: hidden.Group) -> None:
        for name in new:
            file = imports.file_of(sys.modules[name])
            kind = imports.kind_of(file) if file and os.path.isabs(file) else None
            if file and kind:
                self._stamp(file)
                values = object.__getattribute__(sys.modules[name], "__dict__")
                self.pids += [(values, key) for key, each in values.items() if type(each) is Pid]
            if kind == imports.OWN and not name.startswith("__"):
                raise UnfitError(f"it imports {file}, which is the program's own")
            package = name.partition(".")[0]
            if kind == imports.INSTALLED and package not in old:
                group.packages.add(package)

    def _stamp(self, path: str) -> None:
        if path not in self.stamps:
            self.stamps[path] = reads.stamp(path)

    @contextlib.contextmanager
    def _as_in_program(self, step: dict[str, Any], group: hidden.Group) -> Iterator[None]:
        """Give the import the program's settings, and move what it does to them into the group."""
        set_environment(step["current"])
        sys.path[:] = step["path"]
        importlib.invalidate_caches()
        self.arguments[:] = [sys.argv[0], *step["arguments"]]
        usual_filters, loggers = list(warnings.filters), _loggers()
        hidden.set_filters(self._filters)
        for fd in (1, 2):
            memory = os.memfd_create("output")
            os.dup2(memory, fd)
            os.close(memory)
        yield
        self._keep_output()
        filters = list(warnings.filters)
        middle = max(i for i, each in enumerate(filters) if each == _EVERY_WARNING)
        group.first_filters[:0] = [each for each in filters[:middle] if each not in self._filters]
        group.last_filters += [each for each in filters[middle:] if each not in self._filters]
        self._filters = filters
        hidden.set_filters(usual_filters)
        group.levels |= {logger: logger.level for logger in _loggers() - loggers}
        now = dict(os.environ)
        group.environ |= {name: now.get(name) for name in imports.differing(now, step["current"])}
        group.path += [each for each in sys.path if each not in step["path"]]
        sys.path[:] = self._path
        set_environment({})

    @contextlib.contextmanager
    def _watching(self, group: hidden.Group) -> Iterator[None]:
        with self._undo as undo:
            self._group = group
            undo.callback(setattr, self, "_group", None)
            undo.callback(setattr, sys, "argv", sys.argv)
            sys.argv = self.arguments
            sys.meta_path.insert(0, self)
            undo.callback(sys.meta_path.remove, self)
            self._wrap(type(os.environ), "__getitem__", self._get_variable)
            self._wrap(type(os.environ), "__iter__", self._list_variables)
            for owner, name in _PROBES:
                self._wrap(owner, name, self._probe)
            self._wrap(warnings, "_showwarnmsg_impl", self._show_warning)
            self._wrap(atexit, "register", self._register_at_exit)
            self._wrap(logging.Logger, "callHandlers", lambda _, *log: self._keep(_log, *log))
            self._wrap(random, "seed", lambda *_, **__: self.give_up("it seeds `random`"))
            self._wrap(random.Random, "seed", self._seed)
            self._wrap(os, "getpid", lambda getpid: Pid(getpid()))
            self._wrap(os, "isatty", lambda _, fd: fd < 3 and self.terminals[fd])
            for fd, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
                self._wrap(stream, "isatty", lambda _, fd=fd: self.terminals[fd])
            yield

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            # A library may keep this function beyond the import.
            return wrapper(original, *args, **kwargs) if self._group else original(*args, **kwargs)

        def restore() -> None:
            if getattr(owner, name) is wrapped:
                setattr(owner, name, original)

        setattr(owner, name, wrapped)
        self._undo.callback(restore)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        libraries.answer_in_forks(self._undo)  # torch may arrive within any import.
        if self._group and path is None:
            self._group.sought.add(name)

    def _audit(self, event: str, given: tuple[Any, ...]) -> None:
        if self._group is None:
            return
        if event == "open" and not isinstance(given[0], int) and not given[2] & os.O_ACCMODE:
            path = os.path.abspath(os.fsdecode(given[0]))
            is_data = not (path.startswith(("/proc/", "/sys/", "/dev/")) or path.endswith(".pyc"))
            if is_data and not os.path.isdir(path):
                self._stamp(path)
        elif event == "exec":
            file = getattr(given[0], "co_filename", "")
            if os.path.lexists(file) and imports.kind_of(file) == imports.OWN:
                # An error could be caught, and the program's code must not run twice.
                self.give_up(f"it runs {file}, which is not an installed library's")

    def _probe(self, exists: Callable[..., bool], path: Any, **more: Any) -> bool:
        """A file that was missing, such as one with settings, has to be missing still."""
        found = exists(path, **more)
        if not found and isinstance(path, str | Path) and not os.path.lexists(path):
            self._stamp(os.path.abspath(path))
        return found

    def _get_variable(self, get: Callable[..., Any], environ: object, name: Any) -> Any:
        if not isinstance(name, reads.Listed):
            self._variables.names.add(os.fsdecode(name))
        return get(environ, name)

    def _list_variables(self, iterate: Callable[..., Any], environ: object) -> Any:
        for name in iterate(environ):
            self._listed.append(reads.Listed(os.fsdecode(name)))
            yield self._listed[-1] if isinstance(name, str) else name

    def _keep(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Leave a call to the child, for when its program does this import."""
        self._keep_output()
        self.groups[-1].events.append(functools.partial(function, *args, **kwargs))

    def _keep_output(self) -> None:
        for fd, name in ((1, "stdout"), (2, "stderr")):
            getattr(sys, name).flush()
            text = os.pread(fd, os.lseek(fd, 0, os.SEEK_CUR), 0).decode(errors="replace")
            os.lseek(fd, 0, os.SEEK_SET)
            if text:
                self.groups[-1].events.append(functools.partial(_write, name, text))

    def _show_warning(self, _: object, shown: warnings.WarningMessage) -> None:
        """Keep it for the child, where the program's filters decide."""
        modules = sys.modules.copy().items()
        module = next((n for n, each in modules if imports.file_of(each) == shown.filename), "")
        what = shown.message, shown.category, shown.filename, shown.lineno, module
        self._keep(warnings.warn_explicit, *what, self._warned.setdefault(module, {}))

    def _register_at_exit(self, register: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A library's handler is only for a program that has imported the library."""
        if imports.kind_of(sys._getframe(2).f_code.co_filename) == imports.STANDARD:
            return register(function, *args, **kwargs)
        self._keep(register, function, *args, **kwargs)
        return function

    def _seed(self, seed: Callable[..., None], generator: Any, a: Any = None, **more: Any) -> None:
        if a is None:
            self.generators.append(generator)
        seed(generator, a, **more)


def _write(stream: str, text: str) -> None:
    getattr(sys, stream).write(text)


def _log(logger: logging.Logger, record: logging.LogRecord) -> None:
    if logger.isEnabledFor(record.levelno):
        logger.callHandlers(record)


def _unforkable() -> list[object]:
    """What a fork loses or shares, or a program would meet before its import. CUDA opens files."""
    handlers = [signal.getsignal(each) for each in signal.valid_signals()]
    return [_thread._count(), surroundings.descriptors(), handlers, [*logging.root.handlers]]


def _loggers() -> set[logging.Logger]:
    found = logging.root.manager.loggerDict.values()
    return {each for each in found if isinstance(each, logging.Logger)}


def set_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
