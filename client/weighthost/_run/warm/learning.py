"""One import in the parent: done as the program did it, and watched for what it reads and does."""

import _thread
import contextlib
import ctypes
import functools
import logging
import os
import random
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from . import imports, libraries, reads, surroundings
from .program import Step

_PROBES = ((os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file"))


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

    def __init__(self, terminals: list[bool]) -> None:
        # What the imports depended on: files, variables, and the packages that they looked for.
        self.stamps: dict[str, reads.Stamp] = {}
        self.variables = reads.Variables()
        self.variables.native = reads.native_names(reads.mapped_files())
        self.sought: set[str] = set()
        # What each child has to repeat or renew.
        self.environ: dict[str, str | None] = {}
        self.output: list[tuple[str, str]] = []
        self.pids: list[tuple[dict[str, Any], str]] = []
        self.generators: list[random.Random] = []
        self.copies: list[str] = []  # Of variables' values, from walks through os.environ.
        self.spare = -1  # A pipe to the process that takes over if an import spoils this one.
        self.arguments = Arguments(sys.argv)
        self._terminals = terminals
        # These belong to the import that is under way.
        self._code: object = None
        self._read = reads.Variables()
        self._listed: list[reads.Listed] = []
        self._undo = contextlib.ExitStack()
        sys.addaudithook(self._audit)

    def learn(self, step: Step, *, is_lazy: bool) -> reads.Variables:
        """Returns the variables that the import has used. An error leaves this process spoilt."""
        self._read = read = reads.Variables()
        modules, mapped, state = set(sys.modules), reads.mapped_files(), _unforkable()
        randomness, environ = libraries.randomness(), surroundings.digests()
        visible = _visible(self.output)
        # With the program's file and line, which a library's warning may name.
        code = compile("\n" * (step.line - 1) + step.text, step.file, "exec")
        with self._keeping_output(), self._watching(code):
            exec(code, {"__name__": step.module})
            libraries.prepare()
        if _unforkable() != state:
            raise UnfitError("it leaves a thread, an open file, a signal handler or another folder")
        if not randomness.items() <= libraries.randomness().items():
            raise UnfitError("it seeds or draws from a random generator")
        if self.arguments.is_read:
            raise UnfitError("it reads the program's arguments")
        if is_lazy and _visible(self.output) != visible:
            raise UnfitError("it prints, sets up logging or draws from `random`")
        for name in sys.modules.keys() - modules:
            self._note_module(sys.modules[name])
        mapped = reads.mapped_files() - mapped
        for file in mapped:
            self._stamp(os.fsdecode(file))
        for name in imports.differing(surroundings.digests(), environ):
            self.environ[name] = os.environ.get(name)
            read.names.add(name)
        # A name that was listed, and not tested for a prefix, may have been put to any use.
        read.prefixes = tuple({p for name in self._listed for p in name.prefixes or [""]})
        self._listed.clear()
        read.native = reads.native_names(mapped)
        self.variables.update(read)
        return read

    def give_up(self, why: str) -> NoReturn:
        os.write(self.spare, os.fsencode(why))
        os._exit(1)

    def _note_module(self, module: object) -> None:
        file = imports.file_of(module)
        if file and os.path.isabs(file):
            self._stamp(file)
            values = object.__getattribute__(module, "__dict__")
            self.pids += [(values, key) for key, each in values.items() if type(each) is Pid]

    def _stamp(self, path: str) -> None:
        if path not in self.stamps:
            self.stamps[path] = reads.stamp(path)

    @contextlib.contextmanager
    def _keeping_output(self) -> Iterator[None]:
        for fd in (1, 2):
            memory = ctypes.CDLL(None).memfd_create(b"output", 0)  # conda's `os` lacks it.
            os.dup2(memory, fd)
            os.close(memory)
        yield
        for fd, name in ((1, "stdout"), (2, "stderr")):
            getattr(sys, name).flush()
            text = os.pread(fd, os.lseek(fd, 0, os.SEEK_CUR), 0).decode(errors="replace")
            if text:
                self.output.append((name, text))

    @contextlib.contextmanager
    def _watching(self, code: object) -> Iterator[None]:
        with self._undo as undo:
            self._code = code
            undo.callback(setattr, self, "_code", None)
            undo.callback(setattr, sys, "argv", sys.argv)
            sys.argv = self.arguments
            sys.meta_path.insert(0, self)
            undo.callback(sys.meta_path.remove, self)
            self._wrap(type(os.environ), "__getitem__", self._get_variable)
            self._wrap(type(os.environ), "__iter__", self._list_variables)
            for owner, name in _PROBES:
                self._wrap(owner, name, self._probe)
            self._wrap(random, "seed", lambda *_, **__: self.give_up("it seeds `random`"))
            self._wrap(random.Random, "seed", self._seed)
            self._wrap(os, "getpid", lambda getpid: Pid(getpid()))
            self._wrap(os, "isatty", lambda _, fd: fd < 3 and self._terminals[fd])
            for fd, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
                self._wrap(stream, "isatty", lambda _, fd=fd: self._terminals[fd])
            yield

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            # A library may keep this function beyond the import.
            return wrapper(original, *args, **kwargs) if self._code else original(*args, **kwargs)

        def restore() -> None:
            if getattr(owner, name) is wrapped:
                setattr(owner, name, original)

        setattr(owner, name, wrapped)
        self._undo.callback(restore)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        libraries.answer_in_forks(self._undo, name)  # torch may arrive within any import.
        if path is None:
            self.sought.add(name)

    def _audit(self, event: str, given: tuple[Any, ...]) -> None:
        if self._code is None:
            return
        if event == "open" and not isinstance(given[0], int) and not given[2] & os.O_ACCMODE:
            path = os.path.abspath(os.fsdecode(given[0]))
            is_data = not (path.startswith(("/proc/", "/sys/", "/dev/")) or path.endswith(".pyc"))
            if is_data and not os.path.isdir(path):
                self._stamp(path)
        elif event == "exec" and given[0] is not self._code:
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
        if isinstance(name, reads.Listed):
            self.copies.append(get(environ, name))
            return self.copies[-1]
        self._read.names.add(os.fsdecode(name))
        return get(environ, name)

    def _list_variables(self, iterate: Callable[..., Any], environ: object) -> Any:
        for name in iterate(environ):
            self._listed.append(reads.Listed(os.fsdecode(name)))
            yield self._listed[-1] if isinstance(name, str) else name

    def _seed(self, seed: Callable[..., None], generator: Any, a: Any = None, **more: Any) -> None:
        if a is None:
            self.generators.append(generator)
        seed(generator, a, **more)


def _unforkable() -> list[object]:
    """What a fork loses or shares, or the parent cannot live with. CUDA opens files."""
    handlers = [signal.getsignal(each) for each in signal.valid_signals()]
    return [_thread._count(), surroundings.descriptors(), handlers, sys.path[0], os.getcwd()]


def _visible(output: list[tuple[str, str]]) -> list[object]:
    """What a program would notice if an import changed it ahead of its time."""
    return [
        [text for stream, text in output if stream == "stdout"],
        [*logging.root.handlers],
        random.getstate(),
    ]
