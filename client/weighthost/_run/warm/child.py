"""Turning a fork of the parent into the process that the command would have been.

The parent forks a keeper, which forks the child and waits for it. So a program depends on its own
keeper alone, and the parent may end at any time.
"""

import _thread
import contextlib
import ctypes
import fcntl
import io
import os
import signal
import struct
import sys
import termios
import weakref
from typing import Any, NoReturn

from . import libraries, surroundings, wire
from .learning import Learner

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_MM, _PR_SET_MM_MAP = 1, 15, 35, 14
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# Looks at a child's change of state, and leaves it to be taken.
_ANY_NEWS = os.WEXITED | os.WSTOPPED | os.WCONTINUED | os.WNOWAIT

_libc = ctypes.CDLL(None)
_libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 4]
_libc.sbrk.restype = _libc.malloc.restype = ctypes.c_size_t


def take_over(connection: wire.Socket, command: int, block: range, copies: list[str]) -> None:
    """Returns in the child, with the command's arguments, environment and descriptors."""
    title = [
        surroundings.read(f"/proc/{command}/{name}") for name in ("comm", "cmdline", "environ")
    ]
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    connection.settimeout(None)
    wire.send(connection, "ready")
    part, fds = wire.receive(connection)
    group = os.getpgid(command) if os.getsid(command) == os.getsid(0) else None
    keeper, on_child = os.getpid(), signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = os.fork()
    if pid:
        for fd in fds:
            os.close(fd)
        Keeper(connection, command, pid, group).keep()
    connection.close()
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != keeper:
        os._exit(1)
    if group:
        os.setpgid(0, group)
    else:
        os.setsid()
    if len(fds) > len(part["fds"]):
        fcntl.ioctl(fds[-1], termios.TIOCSCTTY, 0)
        os.close(fds.pop())
    _place(dict(zip(part["fds"], fds, strict=True)))
    for stream in (sys.__stdin__, sys.__stdout__, sys.__stderr__):
        _reopen(stream)
    os.umask(part["umask"])
    _wipe_environment(block, copies, title[2].split(b"\0"))
    os.environ.update(part["environ"])
    sys.argv[1:], sys.orig_argv[:] = part["arguments"], part["orig_argv"]
    retitle(title[0].rstrip(b"\n"), *title[1:])
    signal.signal(signal.SIGCHLD, on_child)
    signal.pthread_sigmask(signal.SIG_SETMASK, part["blocked"])


def _wipe_environment(block: range, copies: list[str], staying: list[bytes]) -> None:
    """Overwrite the first command's variables, which are no business of this program.

    They are in the `block` that the kernel made, in os.environ, and in these `copies`. Native code
    may still point to the entries that it has read, which are among those `staying`.
    """
    values: list[bytes | str] = [*os.environb.values(), *copies]
    copies.clear()
    os.environ.clear()
    start = block.start
    while start < block.stop:
        size = _libc.strlen(ctypes.c_void_p(start))
        values.append(ctypes.string_at(start, size))
        if values[-1] not in staying:
            ctypes.memset(start, 0, size)
        start += size + 1
    while values:
        # Counted in the list: whether a variable counts depends on the release of Python.
        is_kept_by_a_library = sys.getrefcount(values[-1]) > 2
        value = values.pop()
        # The characters are the object's last part, before a zero.
        if not is_kept_by_a_library and (isinstance(value, bytes) or value.isascii()):
            ctypes.memset(id(value) + sys.getsizeof(value) - len(value) - 1, 0, len(value))


def _place(fds: dict[int, int]) -> None:
    """Move each descriptor to the number that is its key."""
    while fds:
        number, fd = fds.popitem()
        for other in [other for other in fds if fds[other] == number]:
            fds[other] = os.dup(number)
        if fd == number:
            os.set_inheritable(fd, True)
        else:
            os.dup2(fd, number)
            os.close(fd)


def _reopen(stream: Any) -> None:
    """Have a standard stream look at its new file. Libraries hold the object, so it must stay."""
    fd, buffer = stream.fileno(), stream.buffer
    raw: Any = io.FileIO(fd, buffer.mode, closefd=False)
    raw.name = stream.name
    if isinstance(buffer, io.FileIO):
        buffer = raw
    else:
        buffer.__init__(raw, raw._blksize)
    is_line_buffered = not stream.write_through and (fd == 2 or os.isatty(fd))
    settings = stream.encoding, stream.errors, "\n", is_line_buffered, stream.write_through
    stream.__init__(buffer, *settings)


def retitle(name: bytes, command_line: bytes, environment: bytes) -> None:
    """Set what /proc, and so `ps`, shows of this process. Some kernels refuse all but the name."""
    _libc.prctl(_PR_SET_NAME, name, 0, 0, 0)
    text = command_line + environment
    start = _libc.malloc(len(text) + 1)
    ctypes.memmove(start, text, len(text))
    middle, stat = start + len(command_line), surroundings.stat_fields(os.getpid())
    # struct prctl_mm_map: the code, the data, the heap and the stack stay where they are.
    staying = [*(int(stat[field]) for field in (26, 27, 45, 46, 47)), _libc.sbrk(0), int(stat[28])]
    layout = struct.pack("12QIi", *staying, start, middle, middle, start + len(text), 0, 0, -1)
    _libc.prctl(_PR_SET_MM, _PR_SET_MM_MAP, layout, len(layout), 0)


def refresh(learner: Learner) -> None:
    """Renew what the imports have made for one process alone. `random` sees to itself."""
    learner.arguments[:] = sys.argv
    for values, name in learner.pids:
        values[name] = os.getpid()
    for generator in learner.generators:
        generator.seed()
    libraries.reseed()
    # Such as the removal of a temporary folder, which the other children still need.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def replay(learner: Learner) -> None:
    """Repeat what the imports have done to the environment and the streams."""
    for name, value in learner.environ.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    for stream, text in learner.output:
        getattr(sys, stream).write(text)


class Keeper:
    """Passes the command's signals to the child, and the child's fate to the command."""

    def __init__(self, connection: wire.Socket, command: int, pid: int, group: int | None) -> None:
        """`group` is the command's process group, if the child can join that."""
        self._connection, self._command, self._pid, self._group = connection, command, pid, group
        self._ending: int | None = None
        self._stops, self._is_stopped = 0, False
        # Held from taking a status until it is counted.
        self._counting = _thread.allocate_lock()

    def keep(self) -> NoReturn:
        if self._group:
            with contextlib.suppress(OSError):  # The child may have come first, and gone on.
                os.setpgid(self._pid, self._group)
            os.setpgid(0, self._group)
        _thread.start_new_thread(self._pass_on_signals, ())
        while True:
            os.waitid(os.P_PID, self._pid, _ANY_NEWS)
            with self._counting:
                found, status = os.waitpid(self._pid, os.WUNTRACED | os.WCONTINUED | os.WNOHANG)
                if not found:
                    continue
                if self._is_stopped:
                    os.kill(self._command, signal.SIGCONT)
                self._is_stopped = os.WIFSTOPPED(status)
                self._stops += self._is_stopped
            if self._is_stopped:
                wire.send(self._connection, (status, self._pid))
            elif not os.WIFCONTINUED(status):
                break
        if self._ending:
            self._signal_own_group(self._ending)
        wire.send(self._connection, (status, self._pid))
        os._exit(0)

    def _pass_on_signals(self) -> None:
        try:
            while True:
                number, stops = wire.receive(self._connection)[0]
                if number == signal.SIGCONT:
                    self._end_stop(stops)
                    continue
                # A signal to the whole group, as from the terminal, has reached both already.
                is_for_all = signal.sigtimedwait([number], 0)
                if number in _ENDING:
                    self._ending = number
                if not (is_for_all and os.getpgid(self._pid) == self._group):
                    os.kill(self._pid, number)
        except ProcessLookupError:
            pass
        except OSError:  # The command has been killed.
            self._signal_own_group(signal.SIGKILL)
            os._exit(0)  # Which kills the child.

    def _end_stop(self, number: int) -> None:
        """Unless the child has gone on since that stop. A late SIGCONT would undo the next one."""
        with self._counting:
            is_that_stop = self._is_stopped and number == self._stops
            if is_that_stop and not os.waitid(os.P_PID, self._pid, _ANY_NEWS | os.WNOHANG):
                os.kill(self._pid, signal.SIGCONT)

    def _signal_own_group(self, number: int) -> None:
        """Outside the command's group, the program's children miss what is sent to that group."""
        if not self._group:
            with contextlib.suppress(OSError):
                os.killpg(self._pid, number)
