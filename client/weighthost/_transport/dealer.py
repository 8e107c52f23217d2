"""ZeroMQ DEALER sockets, on one context for the life of the process.

A request borrows a dealer. One is kept between requests, since connecting and closing would slow
every attach down. It holds nothing of the daemon's: leases belong to the plain socket.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Iterator

import zmq

from weighthost._common.closing import Closing
from weighthost._transport.address import Address
from weighthost._transport.channel import close_all, duplicate_all
from weighthost.errors import ProtocolError

# Far more than the manifest of a model with the most tensors that a loader accepts.
_MAX_REPLY_BYTES = 1 << 30

# The file descriptors that libzmq takes. Without them it aborts the process while a context starts,
# and a socket fails to connect in silence. So they are counted first.
_CONTEXT_FDS, _SOCKET_FDS = 6, 2

# As plain integers, since arithmetic on an enum is slow.
_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)

_context: zmq.Context[zmq.Socket[bytes]] | None = None
# Reentrant, since a signal handler or a finalizer may talk to the daemon too.
_starting = threading.RLock()
_idle: collections.deque["Dealer"] = collections.deque()


class _Socket(zmq.Socket[bytes]):
    def __del__(self) -> None:
        """Without pyzmq's warning: the idle socket is open at exit, and a parent's in a child."""
        self.close()


class Dealer(Closing):
    """Connects once, in the background, and never blocks. For one thread at a time."""

    def __init__(self, address: Address, ends: object) -> None:
        self._ends = ends
        with _as_os_error():
            self._socket = _new_socket()
            self._socket.set(zmq.LINGER, 0)
            self._socket.set(zmq.MAXMSGSIZE, _MAX_REPLY_BYTES)
            # Without reconnecting, a socket whose peer has gone can no longer be written to.
            self._socket.set(zmq.RECONNECT_IVL, -1)
            self._socket.connect(address.endpoint)
            # Becomes readable when something may have happened since `receive` returned None.
            self.fd = self._socket.fileno()

    @classmethod
    def borrow(cls, address: Address) -> "Dealer":
        """The idle dealer if it will do, or a new one. Give it back, or close it."""
        try:
            file = os.stat(address.path)
        except FileNotFoundError:
            raise EOFError from None
        # Another daemon may have taken the path. This process may have forked, or changed its user.
        ends = file.st_dev, file.st_ino, os.getpid(), os.geteuid()
        with contextlib.suppress(IndexError):
            idle = _idle.pop()
            if idle._ends == ends and idle._events() & _WRITABLE:
                return idle
            idle.close()
        return cls(address, ends)

    def give_back(self) -> None:
        """Only once no further reply can come."""
        _idle.append(self)
        with contextlib.suppress(IndexError):  # Another thread has borrowed it meanwhile.
            if len(_idle) > 1:
                _idle.popleft().close()

    def send(self, message: bytes) -> None:
        with _as_os_error():
            self._socket.send(message, zmq.NOBLOCK)

    def receive(self) -> bytes | None:
        """A message, if one has come. Raises EOFError once the peer has gone."""
        with _as_os_error():
            events = self._events()
            if not events:
                raise EOFError
            if not events & _READABLE:
                return None
            message = self._socket.recv(zmq.NOBLOCK)
            if self._socket.get(zmq.RCVMORE):
                raise ProtocolError("the daemon sent a reply of several frames")
            return message

    def _events(self) -> int:
        return int(self._socket.get(zmq.EVENTS))

    def close(self) -> None:
        self._socket.close()


def _new_socket() -> zmq.Socket[bytes]:
    global _context
    with _starting:
        _check_free(_SOCKET_FDS if _context else _CONTEXT_FDS + _SOCKET_FDS)
        _context = _context or zmq.Context()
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
    _context, _starting = None, threading.RLock()


os.register_at_fork(after_in_child=_leave_to_parent)
