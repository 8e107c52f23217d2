"""The client's end of a streamed source: it answers the loader's requests for ranges.

So the credentials stay in the client, and no process holds more than the ranges in transit.
"""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from weighthost._common.closing import Closing
from weighthost._transport.channel import close_all
from weighthost.errors import WeightHostError

# A file's index, an offset and a size, and an offset in a memfd. A socket for the bytes comes with
# it. If the memfd comes too, the bytes go there, and the socket only tells how far they are.
REQUEST = struct.Struct(">QQQQ")
WORKING, WRITTEN = b"\0", b"\1"
MAX_REASON_BYTES = 4096

# A load's last request, for one byte: it is answered only if the source is still what it was.
CONFIRM = 0, 0, 1, 2**64 - 1

# So that a chunk is sent without waiting for the loader.
_BUFFER_BYTES = 512 << 10

_HEARTBEAT_SECONDS = 10.0

Read = Callable[[int, int, int], Iterable[bytes]]


class StreamServer(Closing):
    """`fd` is for the loader. `confirm` raises if the source has changed."""

    def __init__(self, read: Read, confirm: Callable[[], None]) -> None:
        self._read, self._confirm = read, confirm
        self._ours, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        for end in (self._ours, self._theirs):
            end.setblocking(True)  # Whatever the program's default timeout is.
        self.fd = self._theirs.fileno()
        self._listener = threading.Thread(target=self._listen, name="weighthost", daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        while True:
            request, fds, flags, _ = socket.recv_fds(self._ours, REQUEST.size, 2)
            if not request:
                return
            if flags & socket.MSG_CTRUNC:
                self._fail("the process that fetches the source has run out of file descriptors")
                close_all(fds)
                continue
            # Daemon threads, so that Ctrl-C does not wait for a slow server.
            arguments = socket.socket(fileno=fds[0]), fds[1:], *REQUEST.unpack(request)
            threading.Thread(target=self._answer, args=arguments, daemon=True).start()

    def _answer(
        self, to: socket.socket, memfds: list[int], index: int, offset: int, size: int, at: int
    ) -> None:
        with to, contextlib.suppress(OSError):  # The loader may have stopped.
            to.setblocking(True)
            to.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            try:
                if (index, offset, size, at) == CONFIRM:
                    self._confirm()
                chunks = self._read(index, offset, size)
                for chunk in _write(chunks, memfds[0], at, size) if memfds else chunks:
                    to.sendall(chunk, socket.MSG_NOSIGNAL)
            except WeightHostError as error:
                self._fail(str(error))
            finally:
                close_all(memfds)
                to.shutdown(socket.SHUT_RDWR)  # A forked child may have the socket too.

    def _fail(self, reason: str) -> None:
        with contextlib.suppress(OSError):
            flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
            self._ours.send(reason.encode()[:MAX_REASON_BYTES], flags)

    def close(self) -> None:
        if self._ours.fileno() >= 0:
            self._ours.shutdown(socket.SHUT_RDWR)
            self._listener.join()
        self._ours.close()
        self._theirs.close()


def _write(chunks: Iterable[bytes], memfd: int, at: int, size: int) -> Iterator[bytes]:
    """Spares the copy through the socket. Yields what to tell the loader."""
    end, told = at + size, time.monotonic()
    for chunk in chunks:
        rest = memoryview(chunk)[: end - at]
        while rest:
            count = os.pwrite(memfd, rest, at)
            at, rest = at + count, rest[count:]
        if time.monotonic() - told > _HEARTBEAT_SECONDS:
            told = time.monotonic()
            yield WORKING
    if at == end:
        yield WRITTEN
