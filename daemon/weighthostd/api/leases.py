"""Leases: giving them out, telling followers of new versions, and ending transient models."""

import asyncio
import dataclasses
import functools
import logging
import math
import time
from collections import Counter
from typing import Any

from weighthost._common import render
from weighthost._protocol import messages
from weighthost._protocol.manifest import PUBLICATION, Publication
from weighthost._protocol.reports import plausible
from weighthost.errors import LimitError, ModelNotFoundError
from weighthostd.api.session import Session
from weighthostd.core.replicas import Lease, Replica, State
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.lifecycle.recovery import Recovery
from weighthostd.lifecycle.unparking import unpark
from weighthostd.memory.builds import FIRST_CLIENT_SECONDS

log = logging.getLogger(__name__)


# Of what a client says about itself, for a line of `weightctl show`.
_MAX_REASON_LENGTH = 1000


def _describe(lease: Lease, **facts: Any) -> None:
    lease.client = dataclasses.replace(lease.client, **facts)


class Leases:
    def __init__(self, daemon: Daemon, recovery: Recovery) -> None:
        self._daemon, self._catalog, self._recovery = daemon, daemon.catalog, recovery
        self._by_session: dict[Session, list[Lease]] = {}
        self._by_user: Counter[int] = Counter()
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._newest: dict[str, int] = {}
        daemon.on_change.append(self._changed)

    async def attach(
        self, session: Session, request: messages.Attach, request_id: int
    ) -> messages.Attached:
        began = time.monotonic()
        self._check_limit(session)
        replica = self._catalog.find(
            request.name, request.version, request.gpu_uuid, request.shard, retired=request.retired
        )
        with self._daemon.in_use(replica):
            await unpark(self._daemon, replica)
            fds = [self._daemon.pool[id].fd for id in replica.part_ids]
            count = self._send(session, self._grant(session, replica, request), request_id, fds)
        self._daemon.metrics.attach_seconds.observe(time.monotonic() - began)
        loaded, parts = replica.loaded, (*replica.part_ids,)
        described = b""
        if request.describe:  # What another daemon needs beside the manifest, to host the replica.
            about = Publication(
                b"", loaded.parts, loaded.unshared, loaded.notes, loaded.private_bytes
            )
            described = PUBLICATION.pack(about)
        return messages.Attached(
            loaded.manifest, count, replica.id, parts, replica.version, described
        )

    async def resume(
        self, session: Session, request: messages.Resume, request_id: int, fds: list[int]
    ) -> messages.Resumed:
        trusts = functools.partial(self._daemon.settings.access.is_trusted_with, session.peer)
        try:
            replica = await self._recovery.resume(request, fds, trusts)
        except ModelNotFoundError:
            client = session.client(request.label)
            text = f"{client} runs version {request.version}, which this daemon does not hold"
            if request.version:
                log.warning("%s: %s", request.name, text)
            if request.follow:
                self._daemon.orphans[session] = request.name, text
            raise
        lease = self._grant(session, replica, request)
        return messages.Resumed(self._send(session, lease, request_id, []))

    def put_to_sleep(self, session: Session, request: messages.Sleep) -> None:
        name, version, shard = request.name, request.version, request.shard
        for lease in self._by_session.get(session, ()):
            replica = lease.replica
            if (replica.name, replica.version, replica.shard) == (name, version, shard):
                break
        else:
            replica = self._catalog.find(name, version, request.gpu_uuid, shard)
            lease = self._grant(session, replica, request)
        note = render.plain(request.note[:_MAX_REASON_LENGTH])
        _describe(lease, asleep=True, sleep_note=note or None)
        self._catalog.attach(lease)
        log.info("%s sleeps on %s", lease.client, replica)
        self._catalog.changed(name)

    def notice(self, session: Session, notice: messages.Notice) -> None:
        if isinstance(notice, messages.Woke) and 0 <= notice.seconds < math.inf:
            self._daemon.metrics.wake_seconds.observe(notice.seconds)
        for lease in self._by_session.get(session, ()):
            match notice:
                case messages.Behind(reason):
                    _describe(lease, behind=render.plain(reason[:_MAX_REASON_LENGTH]))
                case messages.Usage(shared_bytes, unshared):
                    shared_bytes = max(0, min(shared_bytes, lease.replica.loaded.bytes))
                    unshared = tuple(map(plausible, unshared))
                    _describe(lease, shared_bytes=shared_bytes, unshared=unshared)
                case messages.Woke(seconds) if 0 <= seconds < math.inf:
                    _describe(lease, wake_seconds=round(seconds, 6))
                case messages.Rests(asleep, lets_go, note) if lease in lease.replica.leases:
                    note = render.plain(note[:_MAX_REASON_LENGTH])
                    _describe(lease, asleep=asleep, sleep_note=note or None)
                    lease.lets_go = lets_go
                case messages.MaySleep():
                    lease.may_sleep = True
                    self._catalog.touch(lease.replica)

    def end(self, session: Session) -> bool:
        """Returns whether the session had a lease."""
        self._daemon.orphans.pop(session, None)
        leases = self._by_session.pop(session, ())
        for lease in leases:
            log.info("%s left %s", lease.client, lease.replica)
            self._by_user[session.peer.uid] -= 1
            if lease in lease.replica.sleepers:
                self._daemon.write_soon(lease.replica.name)
            else:
                lease.replica.used_at = time.time()
            self._catalog.release(lease)
            self._daemon.notify_change(lease.replica.name)
            self._expire_later(lease.replica.name, self._daemon.settings.linger)
            # A replica that the session handed back is idle now, and not only at the next poll.
            self._recovery.look([lease.replica])
            if lease.replica.is_build and not lease.replica.wanted:
                self._daemon.evictor.builds.trim(lease.replica.tier)
        return bool(leases)

    def apply_rights(self) -> None:
        """End the leases of users who have lost the right to them."""
        access = self._daemon.settings.access
        for session, leases in self._by_session.items():
            allowed = (access.may_attach(session.peer, lease.replica.name) for lease in leases)
            if not (access.may_connect(session.peer) and all(allowed)):
                log.warning("%s has lost the right to %s", session, leases[0].replica.name)
                session.hang_up()

    def _check_limit(self, session: Session) -> None:
        uid, most = session.peer.uid, self._daemon.settings.limits.leases_per_user
        if self._by_user[uid] >= most:
            raise LimitError(
                f"uid {uid} has {most} leases, which is the limit; close some models, or raise "
                "limits.leases_per_user in the daemon's configuration"
            )

    def _grant(
        self,
        session: Session,
        replica: Replica,
        request: messages.Attach | messages.Resume | messages.Sleep,
    ) -> Lease:
        self._check_limit(session)
        client = session.client(request.label, follow=request.follow)
        lease = Lease(replica, client, session.tell, session.process(request.process))
        self._by_session.setdefault(session, []).append(lease)
        self._by_user[session.peer.uid] += 1
        self._catalog.attach(lease)
        self._catalog.touch(replica)
        replica.used_at = time.time()
        after_the_reply = asyncio.get_running_loop().call_soon
        after_the_reply(log.info, "%s attached %s", lease.client, replica)
        return lease

    def _send(self, session: Session, lease: Lease, request_id: int, fds: list[int]) -> int:
        """Send the parts and the liveness lock. Returns the number of descriptors."""
        fds = fds + self._daemon.locks.for_client(lease.replica)
        session.send_fds(request_id, fds)
        self._tell_if_behind(lease)
        return len(fds)

    def _changed(self, name: str) -> None:
        self.expect_client(name)
        before = self._newest.pop(name, None)
        if ready := self._catalog.ready(name):
            self._newest[name] = ready[0].version
            if ready[0].version != before:
                for replica in self._catalog.of(name):
                    for lease in replica.leases:
                        self._tell_if_behind(lease)

    def _tell_if_behind(self, lease: Lease) -> None:
        newest = self._newest.get(lease.replica.name)
        if lease.client.behind:  # The reason was about another version.
            _describe(lease, behind=None)
        if lease.replica.state in (State.CURRENT, State.STAGED):
            lease.told = 0
        elif lease.client.follow and newest and newest != lease.told:
            lease.told = newest
            has_fallen_back = lease.replica.name in self._daemon.fell_back
            lease.tell(messages.Replaced(0 if has_fallen_back else newest))

    def expect_client(self, name: str) -> None:
        self._expire_later(name, max(self._daemon.settings.linger, FIRST_CLIENT_SECONDS))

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
