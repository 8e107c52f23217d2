"""ZeroMQ DEALER sockets, on one context for the life of the process.

A request borrows a dealer. One is kept between requests, since connecting and closing would slow
every attach down. It holds nothing of the daemon's: leases belong to the plain socket.
"""

import collections
import contextlib
import os
from collections.abc import Iterator

import zmq

from weighthost._common import address_space
from weighthost._common.locks import reentrant_lock
from weighthost._transport.channel import close_all, duplicate_all

# The file descriptors that libzmq takes. Without them it aborts the process while a context starts,
# and a socket fails to connect in silence. So they are counted first.
_CONTEXT_FDS, _SOCKET_FDS = 6, 2

# As plain integers, since arithmetic on an enum is slow.
_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)

_context: zmq.Context[zmq.Socket[bytes]] | None = None
_context_pid = 0
# Reentrant, since a signal handler or a finalizer may talk to the daemon too.
_starting = reentrant_lock()
# A dealer that drops out of here is closed by its socket's finalizer.
_idle: collections.deque["Dealer"] = collections.deque(maxlen=1)


class _Socket(zmq.Socket[bytes]):
    def __del__(self) -> None:
        """Without pyzmq's warning: the idle socket is open at exit, and a parent's in a child."""
        self.close()


class Dealer:
    """Connects once, in the background, and never blocks. For one thread at a time."""

    def __init__(self, path: str, ends: object) -> None:
        self._ends = ends
        with _as_os_error():
            self._socket = _new_socket()
            self._socket.set(zmq.LINGER, 0)
            self._socket.set(zmq.MAXMSGSIZE, 1 << 30)  # Far more than the largest manifest.
            # Without reconnecting, a socket whose peer has gone can no longer be written to.
            self._socket.set(zmq.RECONNECT_IVL, -1)
            self._socket.connect(f"ipc://{path}")
            # Becomes readable when something may have happened since `receive` returned None.
            self.fd = self._socket.fileno()

    @classmethod
    def borrow(cls, path: str) -> "Dealer":
        """The idle dealer if it will do, or a new one. Give it back, or close it."""
        try:
            file = os.stat(path)
        except FileNotFoundError:
            raise EOFError from None
        # Another daemon may have taken the path, and even the inode. This process may have forked,
        # or changed its user.
        ends = file.st_dev, file.st_ino, file.st_ctime_ns, os.getpid(), os.geteuid()
        with contextlib.suppress(IndexError):
            idle = _idle.pop()
            if idle._ends == ends and idle._events() & _WRITABLE:
                return idle
            idle.close()
        return cls(path, ends)

    @classmethod
    def prepare(cls, path: str) -> None:
        """Begin to connect, unless a dealer is idle."""
        if not _idle:
            cls.borrow(path).give_back()

    def give_back(self) -> None:
        """Only once no further reply can come."""
        _idle.append(self)

    def send(self, message: bytes) -> None:
        with _as_os_error():
            self._socket.send(message, zmq.NOBLOCK)

    def receive(self) -> bytes | None:
        """A message, if one has come. Raises EOFError once the peer has gone."""
        with _as_os_error():
            events = self._events()
            if not events:
                raise EOFError
            return self._socket.recv(zmq.NOBLOCK) if events & _READABLE else None

    def _events(self) -> int:
        return int(self._socket.get(zmq.EVENTS))

    def close(self) -> None:
        self._socket.close()


def _new_socket() -> zmq.Socket[bytes]:
    global _context, _context_pid
    with _starting:
        if _context and _context_pid != os.getpid():  # A fork by native code runs no hooks.
            _context.term()
            _context = None
        _context_pid = os.getpid()
        _check_free(_SOCKET_FDS if _context else _CONTEXT_FDS + _SOCKET_FDS)
        if _context is None:  # libzmq also aborts if it cannot start its threads.
            address_space.check_room("ZeroMQ", 0, threads=2)
            _context = zmq.Context()
        return _context.socket(zmq.DEALER, _Socket)


def _check_free(count: int) -> None:
    """Raise OSError unless this process can open so many more file descriptors."""
    first = os.eventfd(0)
    try:
        close_all(duplicate_all([first] * (count - 1)))
    finally:
        os.close(first)


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except zmq.Again:
        raise EOFError from None  # A send finds no peer.
    except zmq.ZMQError as error:
        raise OSError(error.errno, error.strerror) from None


def _leave_to_parent() -> None:
    """A forked child has none of the context's threads, so it needs a context of its own."""
    global _context, _starting
    if _context:
        _context.term()  # In another process, pyzmq leaves libzmq alone, here and in `close`.
    _context, _starting = None, reentrant_lock()
    _idle.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
