"""One session with the daemon: its plain socket, and its requests over ZeroMQ."""

import _socket
import contextlib
import errno
import math
import os
import resource
import select
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from weighthost import _protocol, errors
from weighthost._common.closing import Closing
from weighthost._common.native import unpatched
from weighthost._protocol import messages
from weighthost._rpc import waiting
from weighthost._rpc.deadline import Deadline
from weighthost._rpc.waiting import Notice
from weighthost._transport.address import Address, StrPath, candidates
from weighthost._transport.channel import Channel, batches, close_all
from weighthost._version import __version__

if TYPE_CHECKING:
    from weighthost._transport.dealer import Dealer

R = TypeVar("R")
OnProgress = Callable[[int, int], None]
OnFrame = Callable[[messages.Frame], None]

# Five missed heartbeats: the daemon is stopped or stuck, not merely busy.
SILENCE_SECONDS = 5 * _protocol.HEARTBEAT_SECONDS
# Even with a timeout of 0, a running daemon gets this long to greet, and to answer a request.
_GRACE_SECONDS = 1.0
# Silence is counted in steps, so that the time for which this process is suspended counts as one.
_STEP_SECONDS = 0.25

_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection(Closing):
    """The daemon holds this connection's leases until it is closed."""

    def __init__(self, socket_path: StrPath | None, deadline: Deadline | None = None) -> None:
        self.address, sock = _connect(candidates(socket_path))
        self._channel = Channel(sock, messages.FRAME, _protocol.MAX_REQUEST_BYTES)
        self._last_id = 0
        # Under gevent: whether other greenlets run during a wait.
        self._yields = False
        self._fds: list[int] = []
        _open.add(self)
        try:
            left = deadline.left() if deadline else math.inf
            self._greet(min(SILENCE_SECONDS, max(left, _GRACE_SECONDS)))
        except BaseException:
            self.close()
            raise

    def _greet(self, seconds: float) -> None:
        with self._explained():
            _dealers().prepare(self.address.path)  # Its handshake goes on during the greeting.
            hello = self._await({self.fileno()}, self._next_frame, Deadline(), seconds)
        if not isinstance(hello, messages.Hello):
            raise errors.ProtocolError(f"{self.address.path} does not speak weighthost's protocol")
        if hello.version in _protocol.OUTDATED_DAEMONS:
            raise errors.IncompatibleError(
                f"the daemon at {self.address.path} is still weighthostd {hello.version}, and this "
                f"client is {__version__}; upgrade the daemon, and restart it"
            )
        common = set(hello.protocols) & set(_protocol.VERSIONS)
        if not common:
            raise errors.ProtocolError(
                f"weighthostd {hello.version} speaks protocol {hello.protocols} and this client "
                f"speaks {_protocol.VERSIONS}; upgrade the older of the two"
            )
        self.hello = hello
        self._session, self._version = hello.session, max(common)

    def notify(self, notice: messages.Notice) -> None:
        """Tell the daemon something that needs no answer. A stopped one is not told."""
        if self._is_ready(select.POLLOUT):
            with contextlib.suppress(OSError):
                self._channel.send(notice)

    def request(
        self,
        body: messages.RequestBody,
        expected: type[R],
        *,
        fds: Sequence[int] = (),
        deadline: Deadline | None = None,
        on_progress: OnProgress | None = None,
        meanwhile: Callable[[], object] | None = None,
        on_frame: OnFrame | None = None,
        waits_for: str | None = None,
    ) -> R:
        """Send a request and wait for its answer. A Failure is raised as its error.

        With `on_frame`, the answer may come by the plain socket, whose other frames go there.
        `waits_for` is what to tell the person if the daemon makes the request wait.
        """
        self._last_id += 1
        request = messages.Request(self._version, self._session, self._last_id, body)
        packed = messages.REQUEST.pack(request)
        if len(packed) > _protocol.MAX_REQUEST_BYTES:
            raise errors.UsageError(
                f"a request of {len(packed)} bytes is over the limit of "
                f"{_protocol.MAX_REQUEST_BYTES}; use shorter names, labels or paths"
            )
        # The deadline itself counts only once the daemon has said that the request has to wait.
        deadline = deadline or Deadline()
        may_stall, done = deadline.seconds is None and waiting.is_unasked.get(), 0
        if may_stall:
            deadline = Deadline(waiting.STALL_SECONDS)
            subject = f"{type(body).__name__.lower()} {getattr(body, 'name', '')}".strip()
            waits_for = waits_for or f"the daemon to answer '{subject}'"
        limit = deadline.at_least(_GRACE_SECONDS)
        notice = Notice(waits_for, None if may_stall else deadline.seconds) if waits_for else None
        with self._explained():
            dealer = _dealers().borrow(self.address.path)
        try:
            with self._explained():
                for batch in batches(fds):
                    self._channel.send(messages.Descriptors(request.id), batch)
                dealer.send(packed)
            if meanwhile:
                meanwhile()
            while isinstance(
                reply := self._await_reply(dealer, limit, on_frame, notice), messages.Progress
            ):
                if may_stall and reply.done > done:
                    deadline, done = Deadline(waiting.STALL_SECONDS), reply.done
                limit = deadline
                # The program itself has asked for a long wait, unless it has to be told of it.
                self._yields = not waits_for
                if on_progress and reply.total:
                    on_progress(reply.done, reply.total)
        except BaseException as error:
            dealer.close()  # The answer may yet come, and no other request must get it.
            if may_stall and isinstance(error, errors.WaitTimeoutError):
                why = f"{error} without progress, waiting for {waits_for}; see the daemon's log"
                raise errors.WaitTimeoutError(why) from None
            raise
        finally:
            self._yields = False
        dealer.give_back()
        if isinstance(reply, messages.Failure):
            raise reply.error()
        if not isinstance(reply, expected):
            raise errors.ProtocolError(f"the daemon sent an unexpected {type(reply).__name__}")
        return reply

    def take_fds(self, count: int) -> list[int]:
        """The file descriptors that came with the last reply."""
        with self._explained():
            while len(self._fds) < count:
                self._receive_frame()
        fds, self._fds = self._fds, []
        return fds

    def _await_reply(
        self, dealer: "Dealer", limit: Deadline, on_frame: OnFrame | None, notice: Notice | None
    ) -> messages.ReplyBody:
        def take() -> messages.ReplyBody | None:
            if notice:
                notice()
            while on_frame and (frame := self._next_frame()):
                if isinstance(frame, messages.Attached):
                    return frame
                on_frame(frame)
            packed = dealer.receive()
            return messages.REPLY.unpack(packed).body if packed else None

        with self._explained():
            return self._await({dealer.fd, self.fileno()} if on_frame else {dealer.fd}, take, limit)

    def _await(
        self,
        fds: set[int],
        take: Callable[[], R | None],
        limit: Deadline,
        silence: float = SILENCE_SECONDS,
    ) -> R:
        """Call `take` whenever one of `fds` is readable, until it has something."""
        poller = select.poll() if self._yields else unpatched(select, "poll")()
        poller.register(self.fileno(), select.POLLRDHUP)
        for fd in fds:
            poller.register(fd, select.POLLIN)
        while not (taken := take()):
            if silence <= 0:
                raise TimeoutError
            step = min(_STEP_SECONDS, silence, limit.left())
            if ready := dict(poller.poll(math.ceil(1000 * step))):
                if fds.isdisjoint(ready):
                    raise EOFError
            elif step:
                silence -= step
            else:
                raise errors.WaitTimeoutError(f"gave up after {limit.seconds:g} s")
        return taken

    def _next_frame(self) -> messages.Frame | None:
        return self._receive_frame() if self._is_ready(select.POLLIN) else None

    def _receive_frame(self) -> messages.Frame:
        frame, fds = self._channel.receive()
        self._fds += fds
        if isinstance(frame, messages.Failure):
            raise frame.error()
        return frame

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        daemon = f"the daemon at {self.address.path}"
        try:
            yield
        except errors.WeightHostError:
            raise
        except TimeoutError:
            raise errors.DaemonUnavailableError(
                f"{daemon} does not answer; see whether its process is stopped or stuck"
            ) from None
        except (EOFError, ConnectionError):
            raise errors.DaemonUnavailableError(
                f"{daemon} went away before it had answered; its log says why"
            ) from None
        except OSError as error:
            raise errors.WeightHostError(f"cannot talk to {daemon}: {explain(error)}") from None

    def poll(self, handle: OnFrame) -> None:
        """Handle the frames that have come, without waiting. Raises once the daemon has gone.

        A frame is consumed after `handle` has returned, so an interrupt cannot lose one.
        """
        while self._is_ready(select.POLLIN):
            with self._explained():
                frame, size = self._channel.peek()
            handle(frame)
            with self._explained():
                self._channel.skip(size)

    def _is_ready(self, event: int) -> bool:
        # A follower asks before every call, so this is kept cheap.
        fd = self.fileno()
        if fd < 0:
            return False
        poller = unpatched(select, "poll")()
        poller.register(fd, event)
        return bool(poller.poll(0))

    def abort(self) -> None:
        """From any thread: end the session now, and fail the request that is under way."""
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    def fileno(self) -> int:
        return self._channel.socket.fileno()

    def close(self) -> None:
        fds, self._fds = self._fds, []
        close_all(fds)
        self._channel.close()


def _dealers() -> "type[Dealer]":
    # Imported here, since the daemon and some of weightctl's verbs never need pyzmq.
    from weighthost._transport.dealer import Dealer

    return Dealer


def explain(error: OSError) -> str:
    """The error's text, with advice if this process has run out of file descriptors."""
    if error.errno != errno.EMFILE:
        return str(error)
    return (
        f"this process has used up its {resource.getrlimit(resource.RLIMIT_NOFILE)[0]} file "
        "descriptors; close some files, or raise the limit with `ulimit -n`"
    )


def _connect(addresses: list[Address]) -> tuple[Address, socket.socket]:
    for address in addresses:
        try:
            sock = unpatched(socket, "socket")(socket.AF_UNIX, socket.SOCK_STREAM)
        except OSError as error:
            raise errors.WeightHostError(f"cannot reach the daemon: {explain(error)}") from None
        try:
            sock.settimeout(SILENCE_SECONDS)
            sock.connect(address.plain)
            return address, sock
        except OSError as error:
            sock.close()
            if isinstance(error, PermissionError):
                raise errors.AccessDeniedError(
                    f"uid {os.getuid()} may not open the daemon's socket {address.path}; run as "
                    "the daemon's user, or ask for the right to attach (its --attach-group)"
                ) from None
            if not isinstance(error, FileNotFoundError | ConnectionError | NotADirectoryError):
                raise errors.DaemonUnavailableError(
                    f"cannot connect to {address.path}: {error.strerror or error}"
                ) from None
    raise errors.DaemonUnavailableError(
        f"no daemon is listening at {' or '.join(address.path for address in addresses)}; "
        "start `weighthostd`, or name its socket with --socket or WEIGHTHOST_SOCKET"
    )


def _leave_to_parent() -> None:
    """In a forked child: an inherited socket would keep the parent's leases after its death."""
    routers: set[object] = set()
    for connection in list(_open):
        name = _peer_name(connection.fileno()) if connection.fileno() >= 0 else None
        if isinstance(name, str) and name.endswith(".fd"):
            routers.add(name.removesuffix(".fd"))
        connection.close()
    # ZeroMQ's connections carry the parent's uid, and its sessions' tokens are in this memory.
    # With both, a child that gives up its user would keep that user's rights.
    if routers:
        with contextlib.suppress(OSError):
            fds = map(int, os.listdir("/proc/self/fd"))
            close_all(fd for fd in fds if _peer_name(fd) in routers)


def _peer_name(fd: int) -> object:
    try:
        # This class and this flag keep gevent and a default timeout from changing the socket.
        sock = _socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, fd)
        try:
            return sock.getpeername()
        finally:
            sock.detach()
    except OSError:
        return None


os.register_at_fork(after_in_child=_leave_to_parent)
