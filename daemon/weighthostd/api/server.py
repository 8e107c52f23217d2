"""The event loop: sessions from the plain socket, requests from ZeroMQ, and their replies."""

import asyncio
import contextlib
import errno
import functools
import logging
import socket

from weighthost import _protocol, errors
from weighthost._protocol import messages
from weighthostd.api.router import Incoming, Router
from weighthostd.api.service import Service
from weighthostd.api.session import Session
from weighthostd.common import async_io, open_files
from weighthostd.common.logs import Refusals
from weighthostd.config.access import Peer
from weighthostd.lifecycle.daemon import Daemon

log = logging.getLogger(__name__)

# Each pending request is a task and a heartbeat; the library never has more than one.
MAX_PENDING_REQUESTS = 64

# Beyond the limit of clients, so that the daemon's own user can still see to a full daemon.
SPARE_SESSIONS = 8

# Before another try at what failed for want of file descriptors or memory.
_RETRY_SECONDS = 0.5


class Server:
    def __init__(self, daemon: Daemon, service: Service, router: Router) -> None:
        # While the daemon is stopping, ending a session does not end its leases: the clients go on.
        self.stopping = False
        self._daemon = daemon
        self._service = service
        self._router = router
        self._sessions: dict[bytes, Session] = {}
        self._refusals = Refusals()
        self._tasks = asyncio.TaskGroup()

    async def run(self, plain: socket.socket) -> None:
        def is_welcome(peer: Peer) -> bool:
            return self._daemon.settings.access.may_connect(peer)

        async with self._tasks:
            self._tasks.create_task(self._accept(plain))
            self._tasks.create_task(self._router.watch())
            while True:
                async for incoming in self._router.requests(is_welcome):
                    self._dispatch(incoming)
                await self._restart_router()

    async def _accept(self, plain: socket.socket) -> None:
        while True:
            try:
                sock = await async_io.accept(plain)
                self._tasks.create_task(self._converse(Session(sock)))
                await asyncio.sleep(0)  # So that a refused peer's file descriptor is free again.
            except OSError as error:
                log.error("cannot accept a client: %s", error.strerror)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _restart_router(self) -> None:
        status = await self._router.wait()
        log.error("the ZeroMQ router ended with status %d; starting another", status)
        for session in self._sessions.values():
            if session.requests:  # Their answers would find no way back.
                session.hang_up()
        while True:
            try:
                return await self._router.start()
            except errors.WeightHostError as error:
                log.error("%s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _converse(self, session: Session) -> None:
        self._sessions[session.token] = session
        try:
            self._check_rights(session)
            self._check_room(session)
            on_notice = functools.partial(self._service.notice, session)
            await session.run(on_notice, self._daemon.settings.access.has_other_users)
        except errors.WeightHostError as error:
            self._note(str(session), error, refusal=True)
            with contextlib.suppress(OSError):
                session.channel.send(messages.Failure.of(error))
        except OSError as error:
            level = logging.ERROR if error.errno == errno.EMFILE else logging.DEBUG
            log.log(level, "lost %s: %s", session, error)
        finally:
            del self._sessions[session.token]
            session.close()
            if not self.stopping:
                self._service.end(session)

    def _check_rights(self, session: Session) -> None:
        access = self._daemon.settings.access
        if session.peer.is_unknown and access.has_other_users:
            raise errors.AccessDeniedError(
                "this kernel does not tell the daemon who its clients are, as older releases of "
                "gVisor do not; upgrade it, or give no rights to other users"
            )
        if not access.may_connect(session.peer):
            raise errors.AccessDeniedError(
                f"uid {session.peer.uid} may not use this daemon; ask for the right to attach (its "
                "--attach-group, or [access] in its configuration)" + session.peer.caveat
            )

    def _check_room(self, session: Session) -> None:
        most, spare_fds = self._daemon.settings.limits.clients, open_files.spare()
        spare_sessions = 0
        if self._daemon.settings.access.is_owner(session.peer):
            spare_sessions, spare_fds = SPARE_SESSIONS, spare_fds // 2
        if len(self._sessions) > most + spare_sessions:
            raise errors.LimitError(
                f"the daemon has {most} clients, which is the limit; stop some, or raise "
                "limits.clients in its configuration"
            )
        # A new file descriptor is the lowest that is free, so its number tells how many are.
        if session.channel.socket.fileno() >= open_files.limit() - spare_fds:
            raise errors.LimitError(
                f"the daemon is near its limit of {open_files.limit()} open files; stop some "
                "clients, or raise that limit (LimitNOFILE= in its unit, or `ulimit -Hn`)"
            )

    def _note(self, who: str, error: errors.WeightHostError, *, refusal: bool = False) -> None:
        self._daemon.metrics.errors.labels(error.code).inc()
        if refusal or isinstance(error, errors.AccessDeniedError | errors.LimitError):
            self._refusals.log(who, error)

    def _dispatch(self, incoming: Incoming) -> None:
        request_id = 0
        try:
            if incoming.packed is None:
                raise errors.ProtocolError("a request is one frame; use a DEALER or a REQ")
            header = messages.HEADER.unpack(incoming.packed)
            request_id = header.id
            session = self._session_of(header, incoming.uid)
            request = messages.REQUEST.unpack(incoming.packed)
        except errors.WeightHostError as error:
            self._note(f"uid {incoming.uid}", error, refusal=True)
            self._router.reply(incoming, request_id, messages.Failure.of(error))
        else:
            task = self._tasks.create_task(self._answer(incoming, session, request))
            session.requests.add(task)
            task.add_done_callback(session.requests.discard)

    def _session_of(self, header: messages.Header, uid: int) -> Session:
        if header.protocol not in _protocol.VERSIONS:
            raise errors.ProtocolError(
                f"this daemon speaks protocol {_protocol.VERSIONS}, not {header.protocol}"
            )
        session = self._sessions.get(header.session)
        if session is None:
            raise errors.ProtocolError("unknown session; get one by connecting to the plain socket")
        if uid != session.peer.uid:
            raise errors.AccessDeniedError("that session is another user's; open your own")
        self._check_rights(session)
        if len(session.requests) >= MAX_PENDING_REQUESTS:
            raise errors.ProtocolError(
                f"a session may have {MAX_PENDING_REQUESTS} requests pending"
            )
        return session

    async def _answer(
        self, incoming: Incoming, session: Session, request: messages.Request
    ) -> None:
        reply = functools.partial(self._router.reply, incoming, request.id)
        heartbeat: asyncio.TimerHandle
        direct = isinstance(request.body, messages.Attach) and request.body.direct

        def beat() -> None:
            nonlocal heartbeat, direct
            direct = False  # The answer must not overtake a Progress.
            reply(messages.Progress())
            heartbeat = loop.call_later(_protocol.HEARTBEAT_SECONDS, beat)

        loop = asyncio.get_running_loop()
        heartbeat = loop.call_later(_protocol.HEARTBEAT_SECONDS, beat)
        try:
            body = await self._service.handle(session, request, reply)
        except errors.WeightHostError as error:
            # A client that guessed the device and was wrong goes on to ask properly.
            guess = isinstance(request.body, messages.Attach) and request.body.version is None
            if not (guess and isinstance(error, errors.ModelNotFoundError)):
                self._note(str(session), error)
            body = messages.Failure.of(error)
        except Exception as error:
            bug = not isinstance(error, OSError)
            log.error("%s failed: %s", type(request.body).__name__, error, exc_info=bug)
            failure = errors.WeightHostError(f"the daemon failed: {error}")
            self._note(str(session), failure)
            body = messages.Failure.of(failure)
        finally:
            heartbeat.cancel()
            session.requests.discard(asyncio.current_task())
        if not (direct and isinstance(body, messages.Attached) and session.send_if_small(body)):
            reply(body)
