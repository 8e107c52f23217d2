"""The process that the user started: it finds or makes a parent, and stands in for the child."""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`, at 3 ms.
import _thread
import fcntl
import os
import resource
import sys
import termios
import zlib

from . import imports, servers, surroundings, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# A new parent answers once it has done its imports, which the program needs as well.
_ANSWER_SECONDS = 60

_SIGNALS = _signal.valid_signals() - {_signal.SIGCHLD, _signal.SIGCONT}
_STOPPING = (_signal.SIGTSTP, _signal.SIGTTIN, _signal.SIGTTOU)
_SI_KERNEL = 0x80


def start() -> None:
    """Returns if the start is to be cold."""
    try:
        if _may_be_warm():
            _find_parent()
    except OSError:
        pass
    except KeyboardInterrupt:
        _die_of(_signal.SIGINT)


def _may_be_warm() -> bool:
    fds = surroundings.descriptors()
    return (
        (sys.argv[0] in ("-c", "-m") or os.path.isfile(sys.argv[0]))
        and not sys.flags.safe_path
        and len(ascii([sys.orig_argv, sys.argv, os.environ])) < wire.MAX_BYTES
        and {0, 1, 2} <= set(fds)
        and len(fds) < wire.MAX_DESCRIPTORS
        # Otherwise a .pth file has started something, which the child would lack.
        and all(map(os.get_inheritable, fds))
        and _thread._count() == 0
        # systemd would not take the child for the process that it has started.
        and not {"LISTEN_PID", "NOTIFY_SOCKET"} & set(os.environ)
    )


def _find_parent() -> None:
    key = "\n".join([*servers.application(), surroundings.of_command()])
    request = {"key": key, "environ": surroundings.digests()}
    daemon = zlib.crc32(os.environb.get(b"WEIGHTHOST_SOCKET", b""))
    program, vacant = zlib.crc32(key.encode()), []
    # These parents differ in what their imports have read, such as CUDA_VISIBLE_DEVICES.
    for number in range(wire.MAX_PARENTS + 1):
        address = f"\0weighthost-warm-{os.geteuid()}-{daemon:08x}/{program:08x}-{number}"
        answer = _ask(address, request)
        if answer == "never":
            return
        if answer != "unfit":
            vacant.append(address)
    if vacant:
        _make_parent(vacant[0], key)
        imports.Watch(vacant[0], imports.Functions()).begin()


def _ask(address: str, request: object) -> str:
    """Returns only if no child of that parent runs the program."""
    try:
        connection = wire.connect(address, _ANSWER_SECONDS)
    except ConnectionRefusedError:
        return "absent"
    except PermissionError:
        return "unfit"
    try:
        wire.send(connection, request)
        answer: str = wire.receive(connection)[0]
        if answer == "ready":
            _stand_in(connection)
        return answer
    except ConnectionError:
        return "absent"
    finally:
        connection.close()


def _make_parent(address: str, key: str) -> None:
    listener = wire.new_socket()
    try:
        # Of the commands that start together, one gets the address.
        listener.bind(address)
        listener.listen(4096)
        detach = os.setsid if surroundings.leads_session() else os.setpgrp
        between = os.fork()
        if between == 0:
            try:
                detach()
                if os.fork() == 0:  # Twice, since the program must not find it among its children.
                    _become_parent(listener.fileno(), f"parent {key}")
            finally:
                os._exit(0)
        if _signal.getsignal(_signal.SIGCHLD) != _signal.SIG_IGN:
            os.waitpid(between, 0)
    finally:
        listener.close()


def _become_parent(listener: int, role: str) -> None:
    os.dup2(listener, 0)
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    os.dup2(null, 2)
    os.closerange(3, max(surroundings.descriptors()) + 1)
    os.environ.pop("WEIGHTHOST_RUN", None)  # Sharing is installed in each child, not in the parent.
    os.execve(sys.executable, surroundings.program(), os.environ | {"WEIGHTHOST_WARM": role})


def _stand_in(connection: wire.Socket) -> "NoReturn":
    """Hand this process's part to the child, and then behave as the child does."""
    fds = [fd for fd in surroundings.descriptors() if fd != connection.fileno()]
    part = {
        "fds": list(fds),
        "umask": os.umask(0),
        "blocked": [*_signal.pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)],
        "arguments": sys.argv[1:],
        "orig_argv": sys.orig_argv,
        "environ": dict(os.environ),
    }
    try:
        if surroundings.leads_session() and surroundings.has_terminal():
            fds.append(_give_up_terminal())
        connection.settimeout(None)
        wire.send(connection, part, tuple(fds))
        for fd in fds:
            os.close(fd)  # Or a pipe that the program closes would stay open.
        _thread.start_new_thread(_pass_on_signals, (connection,))
        stops = 0
        while True:
            status, child = _next_status(connection)
            if not os.WIFSTOPPED(status):
                break
            stops += 1
            if _stop_with(child, os.WSTOPSIG(status)):
                _pass_on(connection, _signal.SIGCONT, stops)
        if os.WIFEXITED(status):
            os._exit(os.WEXITSTATUS(status))
        _die_of(os.WTERMSIG(status))
    finally:
        # The program may have begun, so it is too late for a cold start. It ends with this process.
        _die_of(_signal.SIGKILL)


def _next_status(connection: wire.Socket) -> list[int]:
    """The child's status, and its id."""
    try:
        return [*wire.receive(connection)[0]]
    except ConnectionResetError:
        # The keeper has left a signal unread. Linux says so before it gives the last message.
        return [*wire.receive(connection)[0]]


def _stop_with(child: int, number: int) -> bool:
    """Stop until this process is continued. False if the child has gone on since it stopped."""
    if number == _signal.SIGSTOP:  # It cannot be blocked.
        if is_stopped := _is_stopped(child):
            _signal.raise_signal(number)
        return is_stopped
    _make_pending(number)  # First: a SIGCONT that comes after the look then discards it.
    if is_stopped := _is_stopped(child):
        _let_through(number)
    else:
        _signal.sigtimedwait([number], 0)
    return is_stopped


def _is_stopped(pid: int) -> bool:
    return surroundings.stat_fields(pid).get(3) == b"T"


def _give_up_terminal() -> int:
    terminal = os.open("/dev/tty", os.O_RDWR)
    fcntl.ioctl(terminal, termios.TIOCNOTTY)
    for number in (_signal.SIGHUP, _signal.SIGCONT):  # That has sent these.
        _signal.sigtimedwait([number], 0)
    return terminal


def _pass_on_signals(connection: wire.Socket) -> None:
    while True:
        found = _signal.sigwaitinfo(_SIGNALS)
        # The terminal stops the whole job, and by now the shell may have continued it.
        if not (found.si_code == _SI_KERNEL and found.si_signo in _STOPPING):
            _pass_on(connection, found.si_signo, 0)


def _pass_on(connection: wire.Socket, number: int, stops: int) -> None:
    try:
        wire.send(connection, (number, stops))
    except OSError:
        return  # The program has ended, and its status is on the way.


def _make_pending(number: int) -> None:
    """Raise a blocked signal. Its default action follows when it is let through."""
    if number != _signal.SIGKILL:
        _signal.signal(number, _signal.SIG_DFL)
    _signal.raise_signal(number)


def _let_through(number: int) -> None:
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [number])
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [number])


def _die_of(number: int) -> "NoReturn":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The core dump is the program's.
    _make_pending(number)
    _let_through(number)
    os._exit(128 + number)  # A container's first process cannot kill itself.
