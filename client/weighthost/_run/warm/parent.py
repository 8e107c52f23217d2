"""The process that has done a program's imports, and forks a child for each start that fits."""

import contextlib
import gc
import os
import re
import signal
import sys
import time
import traceback
from typing import Any

from . import child, hidden, imports, libraries, reads, surroundings, wire
from .learning import Learner, UnfitError, set_environment
from .own_code import OwnCode

# Without a start for so long, a parent ends. WEIGHTHOST_WARM_IDLE gives another time.
IDLE_SECONDS = 900.0

_IMPORT_SECONDS = 300
_TICK_SECONDS = 1.0


def serve(role: str, at_start: set[str]) -> None:
    """Returns in each child. `at_start` are the modules that Python has in any program."""
    try:
        Parent(role, at_start).serve()
    except BaseException:
        traceback.print_exc()  # Which is seen only if a child has the command's streams by now.
        os._exit(1)  # This process must never go on to run the program.


class Parent:
    def __init__(self, role: str, at_start: set[str]) -> None:
        self._token, _, self._key = role.partition(" ")
        self._listener = wire.Socket(fileno=os.dup(0))
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)
        os.close(null)
        self._address = self._listener.getsockname().decode()
        self._surroundings = surroundings.of_process(os.getpid())
        self._idle = float(os.environ.get("WEIGHTHOST_WARM_IDLE", IDLE_SECONDS))
        self._used_at = time.monotonic()
        self._socket = os.environ.get("WEIGHTHOST_SOCKET")
        self._runtime = os.environ.get("XDG_RUNTIME_DIR")
        self._learner, self._is_learning = Learner(), True
        self._why = ""  # The program has to do some imports itself.
        self._learner.terminals = [each == "1" for each in self._key[-3:]]
        self._functions = imports.Functions()
        self._functions.note_new()
        # What a start must match.
        self._variables = reads.Variables()
        self._variables.native = reads.native_names(reads.mapped_files())
        self._values = {k: v for k, v in os.environ.items() if k in self._variables}
        self._own_code = OwnCode(sys.orig_argv[-1] if sys.argv[0] == "-c" else "")
        self._pinned: dict[str, Any] | None = None
        self._needed = {name.partition(".")[0] for name in sys.modules.keys() - at_start}
        self._sought: set[str] = set()
        self._path, self._entries = list(sys.path), set[str]()
        self._folders = set(hidden.own_folders([_first_folder(), *sys.path], self._path))
        self._installed = {each: reads.listing(each) for each in set(sys.path) - self._folders}
        set_environment({})
        child.retitle(b"weighthost-warm", b"weighthost: a warm parent\0", b"")

    def serve(self) -> None:
        _make_room(self._address[1:].partition("/")[0])
        self._listener.settimeout(min(_TICK_SECONDS, self._idle))
        while time.monotonic() - self._used_at < self._idle:
            self._look_around()
            try:
                connection, pid, message = self._accept()
            except OSError:
                continue
            match message:
                case "end":
                    break
                case "last use":
                    _reply(connection, self._used_at)
                case {"token": token}:
                    connection.close()
                    if token == self._token:
                        self._learn(message)
                case _:
                    answer = self._judge(message, pid)
                    if answer == "stale":
                        break
                    if answer != "ready":
                        _reply(connection, answer)
                    elif os.fork() == 0:
                        return self._become_child(connection, pid, message)
                    else:
                        self._used_at = time.monotonic()
            connection.close()
        self._listener.close()  # Before the command hears of it, since it wants the address.
        os._exit(0)

    def _look_around(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if self._why and not self._learner.groups:
            # No child will find these imports, which otherwise come with the first library.
            self._is_learning = False
            libraries.prepare()
        presence = sys.modules.get("weighthost._rpc.presence")
        if presence:
            set_environment({"XDG_RUNTIME_DIR": self._runtime or ""})
            label = "-c" if sys.argv[0] == "-c" else os.path.basename(surroundings.program()[-1])
            presence.register(
                presence.Contact(self._socket, label), "warm parent", background=False
            )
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
        own = [each for each in reads.entries(self._folders, self._needed) if "." in each]
        if own:
            self._why = f"the program has its own {own[0]}, and a parent needs Python's"
        if own or not (self._is_learning or self._learner.groups):
            return "never"
        has_same_entries = reads.entries(self._folders, self._sought) == self._entries
        return "ready" if has_same_entries and self._has_same_inputs(request) else "unfit"

    def _has_other_libraries(self) -> bool:
        if any(reads.listing(folder) != was for folder, was in self._installed.items()):
            return True
        return any(reads.stamp(path) != was for path, was in self._learner.stamps.items())

    def _is_edited(self) -> bool:
        return self._own_code.has_changed(at_all=self._pinned is not None)

    def _has_same_inputs(self, start: dict[str, Any]) -> bool:
        environ, pinned = start["environ"], self._pinned
        if any(name in self._variables for name in imports.differing(environ, self._values)):
            return False
        if pinned is None:
            return True
        mentioned = filter(self._own_code.mentions, imports.differing(environ, pinned["environ"]))
        return start["arguments"] == pinned["arguments"] and not any(mentioned)

    def _learn(self, step: dict[str, Any]) -> None:
        """Do an import. If that spoils this process, a copy from before takes over."""
        if not self._is_learning or step["name"] in sys.modules:
            return
        if not self._has_same_inputs(step) or self._is_edited():
            return
        stamps = map(reads.stamp, step["own_files"])
        if any(stamp and stamp[-1] > step["began"] for stamp in stamps):
            return  # The file no longer says what the program has done.
        self._own_code.add(step["own_files"])
        # A library's command, such as gunicorn, may patch or set anything that its arguments say.
        main = step["main"] or "-c"
        if imports.kind_of(main) != imports.OWN or os.path.dirname(main).endswith("/bin"):
            self._pin(step)
        self._used_at = time.monotonic()
        if step["patched"]:
            self._stop_learning(step, f"the program has patched {step['patched'][0]} before")
            return
        reader, writer = os.pipe()
        spare = os.fork()
        if spare == 0:
            os.close(writer)
            self._stop_learning(step, os.fsdecode(os.read(reader, 500)) or "it did not come back")
            os.close(reader)
            return
        self._learner.spare = writer
        try:
            signal.alarm(_IMPORT_SECONDS)
            self._note(step, self._learner.learn(step))
            signal.alarm(0)
        except Exception as error:
            self._learner.give_up(str(error))
        os.kill(spare, signal.SIGKILL)
        os.waitpid(spare, 0)
        os.close(reader)
        os.close(writer)
        self._functions.note(self._functions.patched())
        self._functions.note_new()
        gc.freeze()  # Or a child's first collection would copy every page.
        self._used_at = time.monotonic()

    def _stop_learning(self, step: dict[str, Any], why: str) -> None:
        """Later imports may build on the one that cannot be done."""
        self._is_learning = False
        self._why = f"starts are cold from the import of {step['name']} on: {why}"

    def _pin(self, step: dict[str, Any]) -> None:
        """From now on, take only the starts that have this one's inputs."""
        mentioned = {k: v for k, v in step["environ"].items() if self._own_code.mentions(k)}
        self._pinned = {"arguments": step["arguments"], "environ": mentioned}

    def _note(self, step: dict[str, Any], read: reads.Variables) -> None:
        for name in step["changed"]:
            if name in read and not self._own_code.sets_constant(name):
                raise UnfitError(f"it reads {name}, which the program may set otherwise next time")
        if self._learner.has_drawn and self._own_code.seeds():
            raise UnfitError("it draws from `random`, which the program may have seeded")
        self._variables.update(read)
        self._values = {k: v for k, v in step["environ"].items() if k in self._variables}
        group = self._learner.groups[-1]
        self._sought |= group.sought
        self._folders.update(hidden.own_folders(step["path"], self._path))
        self._entries = reads.entries(self._folders, self._sought)
        if self._learner.arguments.is_read or self._own_code.may_vary(self._variables):
            self._pin(step)

    def _become_child(self, connection: wire.Socket, command: int, request: dict[str, Any]) -> None:
        self._listener.close()
        child.take_over(connection, command, request)
        child.refresh(self._learner)
        unseen = hidden.Hidden(self._learner.groups, self._functions)
        token = self._token if self._is_learning else None
        imports.Watch(self._address, token, self._functions, unseen).begin()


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
