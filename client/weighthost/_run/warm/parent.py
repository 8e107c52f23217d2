"""The process that has done a program's imports, and forks a child for each start that fits."""

import contextlib
import gc
import importlib
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from . import child, imports, reads, surroundings, wire
from .learning import Learner, UnfitError
from .program import Program, Step

# Without a start for so long, a parent ends. WEIGHTHOST_WARM_IDLE gives another time.
IDLE_SECONDS = 900.0

_IMPORT_SECONDS = 300
_TICK_SECONDS = 1.0


def serve(key: str, at_start: set[str]) -> None:
    """Returns in each child. `at_start` are the modules that Python has in any program."""
    try:
        Parent(key, at_start).serve()
    except BaseException:
        traceback.print_exc()  # Which is seen only if a child has the command's streams by now.
        os._exit(1)  # This process must never go on to run the program.


class Parent:
    def __init__(self, key: str, at_start: set[str]) -> None:
        self._key = key
        self._app, self._settings, _ = key.split("\n")
        self._listener = wire.Socket(fileno=os.dup(0))
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)
        os.close(null)
        self._address = self._listener.getsockname().decode()
        self._idle = float(os.environ.get("WEIGHTHOST_WARM_IDLE", IDLE_SECONDS))
        stat = surroundings.stat_fields(os.getpid())
        self._environment_block = range(int(stat[50]), int(stat[51]))
        child.retitle(b"weighthost-warm", b"weighthost: a warm parent\0", b"")
        self._learner = Learner([each == "1" for each in key[-3:]])
        self._functions = imports.Functions()
        self._is_learning, self._has_imported = True, False
        self._why = ""  # The program has to do some imports itself.
        # What a start must match.
        self._surroundings = surroundings.of_process(os.getpid())
        self._environ = surroundings.digests()
        self._learner.learn(Step("import weighthost._rpc.presence"), is_lazy=False)
        self._needed = {name.partition(".")[0] for name in sys.modules.keys() - at_start}
        self._needed.remove("weighthost")  # Which may be an editable install.
        self._first = os.getcwd() if self._app else _first_folder()
        sys.path.insert(0, self._first)
        self._folders = {each for each in sys.path if imports.kind_of(each) == imports.OWN}
        self._installed = {each: reads.listing(each) for each in set(sys.path) - self._folders}
        self._program = Program(self._app, self._settings)
        self._learner.sought |= self._program.sought
        self._entries = reads.entries(self._folders, self._learner.sought)

    def serve(self) -> None:
        _make_room(self._address[1:].partition("/")[0])
        self._do_opening()
        self._listener.settimeout(min(_TICK_SECONDS, self._idle))
        used_at = time.monotonic()
        while time.monotonic() - used_at < self._idle:
            self._look_around()
            try:
                connection, pid, message = self._accept()
            except OSError:
                continue
            match message:
                case "end":
                    break
                case "last use":
                    _reply(connection, used_at)
                case {"name": _}:
                    connection.close()
                    self._do_lazy(message)
                case _:
                    answer = self._judge(message, pid)
                    if answer == "stale":
                        break
                    if answer != "ready":
                        _reply(connection, answer)
                    elif os.fork() == 0:
                        return self._become_child(connection, pid)
                    else:
                        used_at = time.monotonic()
            connection.close()
        self._listener.close()  # Before the command hears of it, since it wants the address.
        os._exit(0)

    def _look_around(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        label = "-c" if sys.argv[0] == "-c" else os.path.basename(surroundings.program()[-1])
        presence = sys.modules["weighthost._rpc.presence"]
        presence.register(presence.Contact(None, label), "warm parent", background=False)
        if self._why:
            presence.report("warm", "imports", [presence.Unshared(self._why, 0, ())])

    def _accept(self) -> tuple[wire.Socket, int, Any]:
        connection = wire.Socket(fileno=self._listener._accept()[0])  # type: ignore[attr-defined]
        try:
            pid = wire.peer(connection)
            connection.settimeout(5)
            return connection, pid, wire.receive(connection)[0]
        except OSError:
            connection.close()
            raise

    def _judge(self, request: dict[str, Any], pid: int) -> str:
        try:
            if request["key"] != self._key or surroundings.of_process(pid) != self._surroundings:
                return "unfit"
        except OSError:
            return "unfit"
        if self._has_other_libraries() or self._is_edited():
            return "stale"
        if not self._has_imported or self._shadowed():
            return "never"
        differing = imports.differing(request["environ"], self._environ)
        return "unfit" if any(name in self._learner.variables for name in differing) else "ready"

    def _has_other_libraries(self) -> bool:
        return (
            any(reads.listing(folder) != was for folder, was in self._installed.items())
            or any(reads.stamp(path) != was for path, was in self._learner.stamps.items())
            or reads.entries(self._folders, self._learner.sought) != self._entries
        )

    def _is_edited(self) -> bool:
        """Only an edit that bears on the imports counts."""
        old = self._program
        if all(reads.stamp(path) == was for path, was in old.stamps.items()):
            return False
        importlib.invalidate_caches()
        new = self._program = Program(self._app, self._settings)
        if self._learner.output and new.steps != old.steps:
            return True  # A warning may name a line.
        texts = [[step.text for step in each.steps] for each in (old, new)]
        return texts[0] != texts[1] or new.later.keys() != old.later.keys()

    def _shadowed(self) -> bool:
        own = [each for each in reads.entries(self._folders, self._needed) if "." in each]
        if own:
            self._why = f"starts are cold: the program has its own {own[0]}"
        return bool(own)

    def _do_opening(self) -> None:
        used: set[str] = set()
        for step in self._program.steps:
            if step.variable:
                used.add(step.variable)
                exec(step.text, {"os": os})
            elif self._is_learning and not self._shadowed():
                # A child runs its opening with the variables that the last import has left.
                self._do(step, lambda _: used & self._learner.environ.keys(), is_lazy=False)

    def _do_lazy(self, report: dict[str, Any]) -> None:
        """Do an import that a program has done after its opening, if no program could tell."""
        name, later = report["name"], self._program.later
        if not self._is_learning or name in sys.modules:
            return
        # The program may want a module in some runs only, for what importing it does.
        is_lazy = not report["is_own"] and name.partition(".")[0] in sys.modules
        patched = report["patched before" if is_lazy else "patched"]
        if report["is_own"] and not self._why:
            self._why = f"each start imports {name}, which comes after {self._program.end}"
        if not (self._has_imported and (is_lazy or patched)):
            return
        if patched:
            self._stop(f"import {name}", f"{patched[0]} has been patched")
        elif "*" in later:
            self._stop(f"import {name}", f"{later['*']} may change modules or variables")
        else:
            changed = later.keys() | imports.differing(report["environ"], surroundings.digests())
            step = Step(f"import {name}")
            self._do(step, lambda read: {each for each in changed if each in read}, is_lazy=True)

    def _do(
        self, step: Step, clashes: Callable[[reads.Variables], set[str]], *, is_lazy: bool
    ) -> None:
        """Do an import. If that spoils this process, a copy from before takes over."""
        reader, writer = os.pipe()
        spare = os.fork()
        if spare == 0:
            os.close(writer)
            self._stop(step.text, os.fsdecode(os.read(reader, 500)) or "it did not come back")
            os.close(reader)
            return
        self._learner.spare = writer
        try:
            signal.alarm(_IMPORT_SECONDS)
            names = clashes(self._learner.learn(step, is_lazy=is_lazy))
            signal.alarm(0)
            if names:
                raise UnfitError(f"it uses {min(names)}, which the program uses as well")
        except BaseException as error:
            self._learner.give_up(str(error))
        os.kill(spare, signal.SIGKILL)
        os.waitpid(spare, 0)
        os.close(reader)
        os.close(writer)
        self._has_imported = True
        self._entries = reads.entries(self._folders, self._learner.sought)
        self._functions.note(self._functions.patched())
        gc.freeze()  # Or a child's first collection would copy every page.

    def _stop(self, statement: str, why: str) -> None:
        """Later imports may build on the one that cannot be done."""
        self._is_learning = False
        self._why = self._why or f"each start does `{statement}` and the later imports: {why}"

    def _become_child(self, connection: wire.Socket, command: int) -> None:
        self._listener.close()
        sys.path.remove(self._first)  # Python, or the server, puts it back.
        child.take_over(connection, command, self._environment_block, self._learner.copies)
        child.refresh(self._learner)
        child.replay(self._learner)
        if self._app:
            os.register_at_fork(after_in_child=self._refresh_worker)
        if self._is_learning:
            imports.Watch(self._address, self._functions).begin()

    def _refresh_worker(self) -> None:
        """A server's worker that loads the application itself would have had its own seeds."""
        if self._app not in sys.modules:
            child.refresh(self._learner)


def _reply(connection: wire.Socket, answer: object) -> None:
    with contextlib.suppress(OSError):
        wire.send(connection, answer)


def _make_room(prefix: str) -> None:
    """End the parents that have gone unused longest, if this one is too many."""
    sockets = os.fsdecode(surroundings.read("/proc/net/unix"))
    # The flag marks a listening socket.
    names = re.findall(rf" 00010000 .* @({prefix}/\S+)", sockets)
    if len(names) <= wire.MAX_PARENTS:
        return
    last_uses = {}
    for name in names:
        # A parent that is busy does not answer in time, and nor does this one.
        with contextlib.suppress(OSError), contextlib.closing(wire.connect(f"\0{name}", 0.2)) as to:
            wire.send(to, "last use")
            last_uses[name] = wire.receive(to)[0]
    for name in sorted(last_uses, key=last_uses.__getitem__)[: len(names) - wire.MAX_PARENTS]:
        with contextlib.suppress(OSError), contextlib.closing(wire.connect(f"\0{name}", 0.2)) as to:
            wire.send(to, "end")


def _first_folder() -> str:
    """What Python will put at the head of sys.path."""
    if sys.argv[0] in ("-c", "-m"):
        return os.getcwd()
    return os.path.dirname(os.path.realpath(sys.argv[0]))
