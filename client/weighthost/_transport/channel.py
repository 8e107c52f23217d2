"""Length-prefixed messages, with descriptors, over a plain Unix stream socket."""

import array
import errno
import os
import socket
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from weighthost._common.closing import Closing
from weighthost._protocol import MAX_DESCRIPTORS_PER_FRAME
from weighthost._protocol.codec import Codec
from weighthost.errors import ProtocolError

T = TypeVar("T")

_PREFIX_BYTES = 4
_CHUNK_BYTES = 1 << 20
_CONTROL_BYTES = socket.CMSG_SPACE(MAX_DESCRIPTORS_PER_FRAME * array.array("i").itemsize)


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def duplicate_all(fds: Iterable[int]) -> list[int]:
    copies: list[int] = []
    try:
        for fd in fds:
            copies.append(os.dup(fd))
    except OSError:
        close_all(copies)
        raise
    return copies


def batches(fds: Sequence[int]) -> list[Sequence[int]]:
    """Split descriptors into as many as one message can carry."""
    step = MAX_DESCRIPTORS_PER_FRAME
    return [fds[start : start + step] for start in range(0, len(fds), step)]


class Channel(Closing, Generic[T]):
    """Owns the socket, which may be blocking or not."""

    def __init__(self, sock: socket.socket, codec: Codec[T], limit: int) -> None:
        self.socket = sock
        self._codec = codec
        self._limit = limit
        self._buffer = bytearray()
        self._fds: list[int] = []

    def frame(self, message: T) -> bytes:
        body = self._codec.pack(message)
        return len(body).to_bytes(_PREFIX_BYTES) + body

    def send(self, message: T, fds: Sequence[int] = ()) -> None:
        frame = self.frame(message)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))]
        sent = self.socket.sendmsg([frame], rights if fds else [], socket.MSG_NOSIGNAL)
        if sent < len(frame):
            self.socket.sendall(frame[sent:], socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[T, list[int]]:
        """The next message and its descriptors, which are then the caller's to close.

        Raises EOFError once the peer has gone. After BlockingIOError, call it again.
        """
        self._read_up_to(_PREFIX_BYTES)
        length = int.from_bytes(self._buffer[:_PREFIX_BYTES])
        if length > self._limit:
            raise ProtocolError(f"a frame of {length} bytes is over the limit of {self._limit}")
        self._read_up_to(_PREFIX_BYTES + length)
        message = self._codec.unpack(bytes(self._buffer[_PREFIX_BYTES:]))
        fds, self._fds = self._fds, []
        self._buffer.clear()
        return message, fds

    def peek(self) -> tuple[T, int]:
        """The next message and its frame's size, for `skip`. The peer must have sent it whole."""
        waiting = self.socket.recv(_PREFIX_BYTES + self._limit, socket.MSG_PEEK)
        if not waiting:
            raise EOFError
        size = _PREFIX_BYTES + int.from_bytes(waiting[:_PREFIX_BYTES])
        return self._codec.unpack(waiting[_PREFIX_BYTES:size]), size

    def skip(self, size: int) -> None:
        self.socket.recv(size)

    def _read_up_to(self, size: int) -> None:
        # Never reading past a frame's end is what ties descriptors to their own frame.
        while len(self._buffer) < size:
            wanted = min(size - len(self._buffer), _CHUNK_BYTES)
            try:
                data, control, flags, _ = self.socket.recvmsg(
                    wanted, _CONTROL_BYTES, socket.MSG_CMSG_CLOEXEC
                )
            except ConnectionResetError:
                raise EOFError from None
            for _, kind, payload in control:
                if kind == socket.SCM_RIGHTS:
                    self._fds += array.array("i", payload)
            if flags & socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            if len(self._fds) > MAX_DESCRIPTORS_PER_FRAME:
                raise ProtocolError(f"a frame has over {MAX_DESCRIPTORS_PER_FRAME} descriptors")
            if not data:
                raise EOFError
            self._buffer += data

    def close(self) -> None:
        fds, self._fds = self._fds, []
        close_all(fds)
        self.socket.close()
