"""A session: one client's connection to the plain socket, and all that ends with it."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Sequence

from weighthost import _protocol
from weighthost._common import render
from weighthost._protocol import messages
from weighthost._protocol.reports import ClientInfo
from weighthost._transport.channel import Channel, batches, close_all
from weighthost._version import __version__
from weighthost.errors import ProtocolError
from weighthostd.common.async_io import receive
from weighthostd.config.access import Peer
from weighthostd.core.replicas import ProcessId

# What a client may have sent ahead of its requests, and so make the daemon keep open.
MAX_UNCLAIMED_DESCRIPTORS = 1024


class Session:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.token = secrets.token_bytes(16)
        self.channel = Channel(sock, messages.FRAME, _protocol.MAX_REQUEST_BYTES)
        self.peer = Peer.of(sock)
        self.requests: set[asyncio.Task[None]] = set()
        self._unclaimed: dict[int, list[int]] = {}
        self._arrival = asyncio.Event()

    def __str__(self) -> str:
        return f"uid {self.peer.uid}, pid {self.peer.pid}"

    def client(self, label: str, *, follow: bool = False) -> ClientInfo:
        shown = render.plain(label[:200])  # It is for a table's cell.
        return ClientInfo(self.peer.uid, self.peer.pid, shown, follow)

    def process(self, claimed: messages.Process | None) -> ProcessId:
        """Which process this is: by the kernel's word, or else by its own, among its user's."""
        uid, pid = self.peer.uid, self.peer.pid
        if pid:
            return ProcessId(uid, pid)
        if claimed:
            return ProcessId(uid, None, claimed.family[:16], claimed.pid)
        return ProcessId(uid, None, self.token)

    def tell(self, frame: messages.Frame) -> None:
        # A client whose socket is full has many such frames still to read.
        with contextlib.suppress(OSError):
            self.channel.send(frame)

    async def run(
        self, on_notice: Callable[[messages.Notice], None], has_other_users: bool
    ) -> None:
        """Greet the client, and return when it has gone."""
        release = _protocol.VERSIONS, __version__, _protocol.FEATURES
        self.channel.send(messages.Hello(self.token, *release, self.peer.uid, has_other_users))
        loop = asyncio.get_running_loop()
        # A child forked by native code keeps the socket open after its parent's death.
        if (process := self.peer.watch()) is not None:
            loop.add_reader(process, self.hang_up)
        try:
            while True:
                frame, fds = await receive(self.channel)
                if isinstance(frame, messages.Notice) and not fds:
                    on_notice(frame)
                else:
                    self._keep(frame, fds)
                await asyncio.sleep(0)  # A flood must not keep the loop from the others.
        except EOFError:
            pass
        finally:
            if process is not None:
                loop.remove_reader(process)
                os.close(process)

    def _keep(self, frame: messages.Frame, fds: list[int]) -> None:
        if not isinstance(frame, messages.Descriptors) or not fds:
            close_all(fds)
            raise ProtocolError("a client may send only notices, and Descriptors with descriptors")
        self._unclaimed.setdefault(frame.id, []).extend(fds)
        if sum(map(len, self._unclaimed.values())) > MAX_UNCLAIMED_DESCRIPTORS:
            raise ProtocolError(f"over {MAX_UNCLAIMED_DESCRIPTORS} descriptors await a request")
        self._arrival.set()

    @contextlib.asynccontextmanager
    async def fds_of(self, request_id: int, count: int) -> AsyncIterator[list[int]]:
        """The two sockets race, so a request may get here before its descriptors."""
        try:
            # They are sent first, so a wait this long means that there are none.
            async with asyncio.timeout(2):
                while len(self._unclaimed.get(request_id, ())) < max(count, 1):
                    self._arrival.clear()
                    await self._arrival.wait()
        except TimeoutError:
            raise ProtocolError("the request came without its descriptors") from None
        fds = self._unclaimed.pop(request_id)
        try:
            if len(fds) != count:
                raise ProtocolError(f"{len(fds)} descriptors came, instead of {count}")
            yield fds
        finally:
            close_all(fds)

    def send_fds(self, request_id: int, fds: Sequence[int]) -> None:
        try:
            for batch in batches(fds):
                self.channel.send(messages.Descriptors(request_id), batch)
        except OSError:
            self.hang_up()
            raise

    def send_if_small(self, answer: messages.Attached) -> bool:
        """Whether the answer fits a frame, and so needs no way through ZeroMQ and the router."""
        frame = self.channel.frame(answer)
        if len(frame) > _protocol.MAX_REQUEST_BYTES:
            return False
        try:
            self.channel.socket.sendall(frame)
        except OSError:
            self.hang_up()
        return True

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for request in self.requests:
            request.cancel()
        while self._unclaimed:
            close_all(self._unclaimed.popitem()[1])
        self.channel.close()
