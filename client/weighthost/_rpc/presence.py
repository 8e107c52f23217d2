"""This process's registration with the daemon, by which the operator sees it, sharing or not.

A registration is a session on the plain socket alone, which never blocks. So nothing here waits,
raises, or starts ZeroMQ's threads. The lease monitor listens, and keeps trying while the daemon is
away. A forked child keeps the reports, and is registered once it calls `register` or `report`.
"""

import _socket
import contextlib
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from weighthost._common.locks import reentrant_lock
from weighthost._protocol import MAX_REQUEST_BYTES, messages
from weighthost._protocol.reports import ModelUse, Unshared, within_limits
from weighthost._rpc import lease_monitor
from weighthost._rpc.contact import Contact
from weighthost._transport.address import candidates
from weighthost._transport.channel import Channel
from weighthost.errors import WeightHostError

_RETRY_SECONDS = 0.5
# A daemon that has refused this process will hardly change its mind soon.
_REFUSED_SECONDS = 10.0

_FAMILY = os.urandom(8)

# Grows whenever sharing may succeed where it failed: the daemon has come, or room may have.
# Read it before an attempt, and try again once it differs.
chances = 0

# When the daemon last asked for the room of the program that this process speaks for.
asked_to_sleep_at = -math.inf
_program: messages.Program | None = None

_listeners: list[Callable[[], None]] = []
_reports: dict[Hashable, ModelUse] = {}
_awaited: dict[Hashable, Sequence[str]] = {}
_registration: "_Registration | None" = None
_contact: Contact | None = None


def register(contact: Contact, role: str = "", *, background: bool = True) -> None:
    """Show this process in `weightctl ps`. A further call costs next to nothing.

    Without `background` no thread is started, as a parent that forks needs. Such a process is
    registered with a new daemon only when it calls this again.
    """
    global _contact, _registration
    _contact = contact
    terms = contact.socket, contact.label, role, background, os.geteuid()
    if _registration is None or _registration.terms != terms:
        if _registration:
            _registration.close()
        _registration = _Registration(contact, role, background, terms)
        _registration.refresh()
    elif not background:
        _registration.refresh()


def report(
    key: Hashable, name: str, unshared: Sequence[Unshared] = (), behind: str | None = None
) -> None:
    """Say what no lease says of a model: what stays private, and why it is not up to date.

    This replaces the last report with that `key`. With neither, it withdraws that report.
    `name` is the hosted name of a model that is `behind`, or else any name for people.
    """
    use = None
    if unshared or behind:
        use = ModelUse(name=name, unshared=tuple(unshared), behind=behind)
    if use == _reports.get(key) and _registration:
        return
    if use:
        _reports[key] = use
    else:
        _reports.pop(key, None)
    if _registration:
        _registration.refresh()
    elif _contact and use:
        register(_contact)


def await_name(key: Hashable, sources: Sequence[str] = ()) -> None:
    """Ask for a chance once one of these sources has a name. Without sources, withdraw that."""
    if sources:
        _awaited[key] = sources
    elif _awaited.pop(key, None) is None:
        return
    if _registration:
        _registration.refresh()


def _awaited_sources() -> tuple[str, ...]:
    """As many as fit a frame, the latest first."""
    sources = dict.fromkeys(itertools.chain(*reversed(_awaited.copy().values())))
    sizes = itertools.accumulate(len(each.encode()) + 3 for each in sources)
    most = MAX_REQUEST_BYTES - 100
    return tuple(each for each, size in zip(sources, sizes, strict=True) if size < most)


def speak_for(contact: Contact, program: messages.Program) -> None:
    """Register in the name of the program that this process supervises."""
    global _program
    if program != _program:
        _program = program
        register(contact)
        assert _registration is not None
        _registration.refresh()


def on_chance(listener: Callable[[], None]) -> None:
    """Call `listener` whenever `chances` has grown, on the lease monitor's thread."""
    _listeners.append(listener)


def identity() -> messages.Process:
    return messages.Process(_FAMILY, os.getpid())


def default_label() -> str:
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    if program == "__main__.py":
        program = os.path.basename(os.path.dirname(sys.argv[0]))
    if program in ("", "-", "-c"):
        program = os.path.basename(sys.executable)
    return f"{_socket.gethostname()}:{program}"


class _Registration:
    def __init__(self, contact: Contact, role: str, background: bool, terms: object) -> None:
        self.terms = terms
        self._contact, self._role, self._background = contact, role, background
        self._channel: Channel[messages.Frame] | None = None
        self._sent: messages.Present | None = None
        self._sent_sources: tuple[str, ...] = ()
        self._closed = self._planned = False
        self._turn = reentrant_lock()  # A finalizer may report at any point.

    def refresh(self) -> None:
        """Bring the daemon up to date, on the monitor's thread if there is to be one."""
        if not self._background:
            self._step()
        elif not self._planned:
            self._planned = True
            try:
                lease_monitor.call_later(0, self._planned_step)
            except (RuntimeError, OSError):  # No thread or file descriptor is to spare.
                self._planned = False

    def _planned_step(self) -> None:
        self._planned = False
        self._step()

    def _step(self) -> None:
        global chances
        with self._turn:
            if self._closed:
                return
            before, pause = chances, 0.0
            try:
                chances += self._read()
                self._write()
            except WeightHostError:
                pause = _REFUSED_SECONDS
            except (OSError, EOFError):
                pause = _RETRY_SECONDS
            if pause:
                self.hang_up()
                if self._background:
                    self._planned = True
                    lease_monitor.call_later(pause, self._planned_step)
        if chances != before:
            for listener in _listeners.copy():
                listener()

    def _read(self) -> bool:
        """Whether a frame has brought a chance."""
        global asked_to_sleep_at
        has_chance = False
        with contextlib.suppress(BlockingIOError):
            while self._channel:
                frame, _ = self._channel.receive()
                if isinstance(frame, messages.Failure):
                    raise frame.error()
                if isinstance(frame, messages.PleaseSleep):
                    asked_to_sleep_at = time.monotonic()
                else:
                    has_chance = True
        return has_chance

    def _write(self) -> None:
        channel = self._channel or self._connect()
        label = self._contact.label or default_label()
        # In this order, since a process reports that it is behind before it stops awaiting.
        sources = _awaited_sources()
        models = within_limits(list(_reports.copy().values()))
        present = messages.Present(identity(), label[:200], self._role, models, _program)
        if present != self._sent:
            channel.send(present)
            self._sent = present
        if sources != self._sent_sources:
            channel.send(messages.Awaits(sources))
            self._sent_sources = sources

    def _connect(self) -> Channel[messages.Frame]:
        for address in candidates(self._contact.socket):
            # This class and this flag keep gevent and a default timeout from changing the socket.
            sock: Any = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
            if sock.connect_ex(address.plain) == 0:
                self._channel = Channel(sock, messages.FRAME, MAX_REQUEST_BYTES)
                if self._background:
                    lease_monitor.listen(sock.fileno(), self._step)
                return self._channel
            sock.close()
        raise ConnectionError

    def hang_up(self) -> None:
        channel, self._channel = self._channel, None
        self._sent, self._sent_sources = None, ()
        if channel:
            lease_monitor.forget(channel.socket.fileno())
            with contextlib.suppress(OSError):  # The program may have closed all its descriptors.
                channel.close()

    def close(self) -> None:
        with self._turn:
            self._closed = True
            self.hang_up()


def _leave_to_parent() -> None:
    """This runs after the monitor's hook, so the parent's monitor is left alone."""
    global _registration
    if _registration:
        _registration.hang_up()
    _registration = None


os.register_at_fork(after_in_child=_leave_to_parent)
