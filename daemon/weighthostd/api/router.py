"""The daemon's end of its ZeroMQ ROUTER, which lives in a subprocess: `router_process`."""

import asyncio
import contextlib
import logging
import socket
import sys
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import msgpack

from weighthost._protocol import HEARTBEAT_SECONDS, MAX_REQUEST_BYTES, messages
from weighthost.errors import WeightHostError
from weighthostd.common.async_io import readable
from weighthostd.config.access import Peer

log = logging.getLogger(__name__)

_PROGRAM = "weighthostd.api.router_process"

# By then the library's clients have given up on their requests anyway.
_MOST_UNANSWERED_PINGS = 4


class Incoming(NamedTuple):
    """A request as it came. `packed` is None if it had too many frames."""

    uid: int
    way_back: object
    packed: bytes | None


class Router:
    """Serves the peers of `listener`. New ones wait in its backlog while there is no subprocess."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._unanswered_pings = 0

    async def __aenter__(self) -> "Router":
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._kill()
        await self.wait()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def start(self) -> None:
        """Start a subprocess, and return once it serves."""
        try:
            ours, theirs = socket.socketpair()
            with theirs, contextlib.ExitStack() as undo:
                self._link = undo.enter_context(ours)
                fds = self._listener.fileno(), theirs.fileno()
                arguments = [str(number) for number in (*fds, MAX_REQUEST_BYTES)]
                command = [sys.executable, "-P", "-m", _PROGRAM, *arguments]
                self._process = await asyncio.create_subprocess_exec(
                    *command, stdin=asyncio.subprocess.PIPE, pass_fds=fds, start_new_session=True
                )
                undo.pop_all()
        except OSError as error:
            raise WeightHostError(f"cannot start {_PROGRAM}: {error.strerror}") from None
        assert self._process.stdin is not None
        self._replies = self._process.stdin
        self._unanswered_pings = 0
        self._link.setblocking(False)
        if not await asyncio.get_running_loop().sock_recv(self._link, 1):
            status = await self.wait()
            raise WeightHostError(f"{_PROGRAM} ended with status {status}; its output says why")

    async def wait(self) -> int:
        """Let go of a subprocess that is ending, and return its exit status."""
        self._link.close()
        self._replies.close()
        with contextlib.suppress(ConnectionError):  # Or asyncio would log it as never retrieved.
            await asyncio.shield(self._replies.wait_closed())
        return await self._process.wait()

    async def watch(self) -> None:
        """Kill a subprocess that is stopped or stuck, so that it is replaced as if it had ended."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._unanswered_pings >= _MOST_UNANSWERED_PINGS:
                log.error("the ZeroMQ router does not answer")
                self._kill()
            self._unanswered_pings += 1
            self._send(None)

    async def requests(self, is_welcome: Callable[[Peer], bool]) -> AsyncIterator[Incoming]:
        """The peers' requests, until the subprocess ends. A peer who is not welcome is cut off."""
        unpacker = msgpack.Unpacker()
        with contextlib.suppress(ConnectionError):
            while True:
                await readable(self._link.fileno())
                data, peers, _, _ = socket.recv_fds(self._link, MAX_REQUEST_BYTES, 1)
                if not data:
                    return
                self._unanswered_pings = 0
                for fd in peers:
                    with contextlib.suppress(OSError), socket.socket(fileno=fd) as peer:
                        if not is_welcome(Peer.of(peer)):
                            peer.shutdown(socket.SHUT_RDWR)
                unpacker.feed(data)
                for request in filter(None, unpacker):
                    yield Incoming(*request)
                    # A flood must neither keep the loop from other work, nor pile replies up.
                    await asyncio.sleep(0)
                    await self._replies.drain()

    def reply(self, to: Incoming, request_id: int, body: messages.ReplyBody) -> None:
        packed = messages.REPLY.pack(messages.Reply(request_id, body))
        self._send((to.way_back, packed, not isinstance(body, messages.Progress)))

    def _send(self, message: object) -> None:
        if not self._replies.is_closing():
            self._replies.write(msgpack.packb(message))
