"""Leases: giving them out, telling followers of new versions, and ending transient models."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
from collections import Counter
from typing import Any

from weighthost._common import render
from weighthost._protocol import messages
from weighthost._protocol.reports import ClientInfo
from weighthost.errors import LimitError
from weighthostd.api.session import Session
from weighthostd.core.replicas import Lease, Replica, State
from weighthostd.state.daemon_state import DaemonState

log = logging.getLogger(__name__)


# A transient model's first client is on its way, however short the linger.
_FIRST_CLIENT_SECONDS = 5.0

# Of what a client says about itself, for a line of `weightctl show`.
MAX_REASON_LENGTH = 1000


def _describe(lease: Lease, **facts: Any) -> None:
    lease.client = dataclasses.replace(lease.client, **facts)


class Leases:
    def __init__(self, state: DaemonState) -> None:
        self._state, self._catalog = state, state.catalog
        self._by_session: dict[Session, list[Lease]] = {}
        self._by_user: Counter[int] = Counter()
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._newest: dict[str, int] = {}
        state.on_change.append(self._changed)

    def check_limit(self, session: Session) -> None:
        uid, most = session.peer.uid, self._state.settings.limits.leases_per_user
        if self._by_user[uid] >= most:
            raise LimitError(
                f"uid {uid} has {most} leases, which is the limit; close some models, or raise "
                "limits.leases_per_user in the daemon's configuration"
            )

    def grant(self, session: Session, replica: Replica, client: ClientInfo) -> Lease:
        self.check_limit(session)

        def tell(frame: messages.Frame) -> None:
            # A client whose socket is full has many such frames still to read.
            with contextlib.suppress(OSError):
                session.channel.send(frame)

        lease = Lease(replica, client, tell)
        self._by_session.setdefault(session, []).append(lease)
        self._by_user[session.peer.uid] += 1
        self._catalog.attach(lease)
        self._catalog.touch(replica)
        replica.used_at = time.time()
        after_the_reply = asyncio.get_running_loop().call_soon
        after_the_reply(log.info, "%s attached %s", client, replica)
        return lease

    def put_to_sleep(self, session: Session, replica: Replica, client: ClientInfo) -> None:
        held = (each for each in self._by_session.get(session, ()) if each.replica is replica)
        lease = next(held, None) or self.grant(session, replica, client)
        _describe(lease, asleep=True, sleep_note=client.sleep_note)
        self._catalog.attach(lease)
        log.info("%s sleeps on %s", client, replica)
        self._catalog.changed(replica.name)

    def replicas_of(self, session: Session) -> list[Replica]:
        return [lease.replica for lease in self._by_session.get(session, ())]

    def notice(self, session: Session, notice: messages.Notice) -> None:
        for lease in self._by_session.get(session, ()):
            match notice:
                case messages.Behind(reason):
                    _describe(lease, behind=render.plain(reason[:MAX_REASON_LENGTH]))
                case messages.Usage(shared_bytes, unshared):
                    shared_bytes = max(0, min(shared_bytes, lease.replica.loaded.bytes))
                    _describe(lease, shared_bytes=shared_bytes, unshared=unshared)
                case messages.Woke(seconds) if 0 <= seconds < math.inf:
                    _describe(lease, wake_seconds=round(seconds, 6))
                case messages.MaySleep():
                    lease.may_sleep = True
                    self._catalog.touch(lease.replica)

    def end(self, session: Session) -> None:
        for lease in self._by_session.pop(session, ()):
            log.info("%s left %s", lease.client, lease.replica)
            self._by_user[session.peer.uid] -= 1
            if lease.client.asleep:
                self._state.write_soon(lease.replica.name)
            else:
                lease.replica.used_at = time.time()
            self._catalog.release(lease)
            self._state.notify_change(lease.replica.name)
            self._expire_later(lease.replica.name, self._state.settings.linger)

    def _changed(self, name: str) -> None:
        self.expect_client(name)
        before = self._newest.pop(name, None)
        if ready := self._catalog.ready(name):
            self._newest[name] = ready[0].version
            if ready[0].version != before:
                for replica in self._catalog.of(name):
                    for lease in replica.leases:
                        self.tell_if_behind(lease)

    def tell_if_behind(self, lease: Lease) -> None:
        newest = self._newest.get(lease.replica.name)
        if lease.client.behind:  # The reason was about another version.
            _describe(lease, behind=None)
        if lease.replica.state in (State.CURRENT, State.STAGED):
            lease.told = 0
        elif lease.client.follow and newest and newest != lease.told:
            lease.told = newest
            lease.tell(messages.Replaced())

    def expect_client(self, name: str) -> None:
        self._expire_later(name, max(self._state.settings.linger, _FIRST_CLIENT_SECONDS))

    def _expire_later(self, name: str, seconds: float) -> None:
        def idle() -> list[Replica]:
            replicas = self._catalog.of(name, State.CURRENT)
            return [r for r in replicas if r.transient and not r.wanted]

        def expire() -> None:
            del self._expiries[name]
            if replicas := idle():
                self._catalog.withdraw(replicas)

        if name in self._expiries:
            self._expiries.pop(name).cancel()
        if idle():
            self._expiries[name] = asyncio.get_running_loop().call_later(seconds, expire)
