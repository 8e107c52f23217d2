"""What each request does, and who may make it."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Sequence

from weighthost._common import render
from weighthost._protocol import messages
from weighthost.errors import ModelNotFoundError, ProtocolError
from weighthostd.api.leases import MAX_REASON_LENGTH, Leases
from weighthostd.api.queries import Queries
from weighthostd.api.reporting import Reporting
from weighthostd.api.session import Session
from weighthostd.config.access import Access
from weighthostd.config.settings import LiveSettings
from weighthostd.core.catalog import Visible
from weighthostd.core.replicas import Replica
from weighthostd.lifecycle.assembly import Lifecycle
from weighthostd.lifecycle.published import publication_of
from weighthostd.state.sources import identify
from weighthostd.workers.loader_pool import Report

log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: LiveSettings, lifecycle: Lifecycle) -> None:
        self._settings, self._lifecycle, self._state = settings, lifecycle, lifecycle.state
        self._catalog, self._loads = lifecycle.state.catalog, lifecycle.loads
        self.metrics = lifecycle.metrics
        self._leases = Leases(self._state, settings)
        self._reporting = Reporting(self._state, lifecycle.budgets, settings)
        self.queries = Queries(lifecycle, self._reporting)

    @property
    def _access(self) -> Access:
        return self._settings.now.access

    def _visible(self, session: Session) -> Visible:
        return lambda name: self._access.may_attach(session.peer, name)

    async def handle(
        self, session: Session, request: messages.Request, report: Report
    ) -> messages.ReplyBody:
        if isinstance(request.body, messages.Load | messages.Resume | messages.Publish):
            async with session.fds_of(request.id, request.body.descriptors) as fds:
                return await self._answer(session, request, fds, report)
        return await self._answer(session, request, [], report)

    def _check_right(self, session: Session, body: messages.RequestBody) -> None:
        match body:
            case messages.List() | messages.Status() | messages.Metrics() | messages.MakeRoom():
                pass  # These name no model.
            case messages.Load():
                pass  # Its right depends on whether the source is hosted already.
            case messages.Rollback() | messages.Promote() | messages.Park() | messages.Unload():
                verb = type(body).__name__.lower()
                self._access.need_load(session.peer, body.name, verb, body.name)
            case messages.Borrow() | messages.Reserve() | messages.Publish():
                self._need_publish(session, body.name)
                if len(session.requests) > 1 and not isinstance(body, messages.Borrow):
                    raise ProtocolError("a session that publishes makes one request at a time")
            case _:
                self._access.need_attach(session.peer, body.name)

    async def _answer(
        self, session: Session, request: messages.Request, fds: list[int], report: Report
    ) -> messages.ReplyBody:
        body, visible, lifecycle = request.body, self._visible(session), self._lifecycle
        self._check_right(session, body)
        match body:
            case messages.Attach():
                return await self._attach(session, body, request.id)
            case messages.Resume():
                return await self._resume(session, body, request.id, fds)
            case messages.Load():
                return await self._load(session, body, fds, report)
            case messages.Borrow():
                offered, lent = await lifecycle.publications.borrow(session, body)
                session.send_fds(request.id, lent)
                return offered
            case messages.Reserve():
                await lifecycle.publications.reserve(session, body)
                return messages.Reserved()
            case messages.Publish():
                client, user = session.client(body.label), session.peer.user
                replicas = await lifecycle.publications.publish(session, body, fds, client, user)
                if body.more:
                    return messages.Reserved()
                return messages.Loaded(await self.queries.arrival(replicas), changed=True)
            case messages.Unload():
                return self._unload(session, body, visible)
            case messages.Rollback(name, version):
                replicas = await lifecycle.rollouts.roll_back(name, version, visible)
                return messages.Models(self._reporting.infos(replicas))
            case messages.Promote(name, version):
                replicas = await lifecycle.rollouts.promote(name, version, visible)
                return messages.Models(self._reporting.infos(replicas))
            case messages.Park(name):
                if replicas := await lifecycle.evictor.park(name):
                    return messages.Models(self._reporting.infos(replicas))
                raise self._catalog.not_found(name, visible)
            case messages.Build(name):
                may_build = functools.partial(self._need_publish, session, name)
                replicas = await lifecycle.builds.wait(body, session, may_build)
                self._leases.expect_client(name)
                return messages.Models(self._reporting.infos(replicas, clients=False))
            case messages.Sleep():
                return self._sleep(session, body)
            case messages.MakeRoom():
                await lifecycle.evictor.reserve_context(session, body)
                return messages.Reserved()
            case messages.Find():
                return await self.queries.find(body, visible, report)
            case messages.Show():
                return await self.queries.show(body, visible)
            case messages.History(name):
                return await self.queries.history(name, visible, wait=body.wait)
            case messages.List():
                return messages.Models(self.queries.models(visible))
            case messages.Status():
                return self.queries.status(visible)
            case messages.Metrics():
                return messages.Exposition(self.queries.exposition(visible))

    def notice(self, session: Session, notice: messages.Notice) -> None:
        if isinstance(notice, messages.Woke) and 0 <= notice.seconds < math.inf:
            self.metrics.wake_seconds.observe(notice.seconds)
        self._leases.notice(session, notice)

    def _sleep(self, session: Session, request: messages.Sleep) -> messages.Reserved:
        name, version, shard = wanted = request.name, request.version, request.shard
        held = self._leases.replicas_of(session)
        replica = next((r for r in held if (r.name, r.version, r.shard) == wanted), None)
        replica = replica or self._catalog.find(name, version, request.gpu_uuid, shard)
        client = session.client(request.label, follow=request.follow)
        note = render.plain(request.note[:MAX_REASON_LENGTH]) or None
        self._leases.put_to_sleep(session, replica, dataclasses.replace(client, sleep_note=note))
        return messages.Reserved()

    async def _load(
        self, session: Session, request: messages.Load, files: list[int], report: Report
    ) -> messages.Loaded:
        source, visible = identify(request, files), self._visible(session)
        if request.transient:
            name = f"{request.name}-{source.identity[:6].hex()}"
            request = dataclasses.replace(request, name=name, pin=None)

        def check_may_start() -> None:
            devices = [f"--device={device}" for device in request.devices]
            self._access.need_load(session.peer, request.name, "load", source.path, *devices)

        # Finding a file that is hosted already takes no more right than attaching it does.
        if not request.transient:
            check_may_start()
        replicas, changed = await self._loads.load(
            request, files, session.peer.user, check_may_start, report, visible
        )
        self._leases.expect_client(replicas[0].name)
        infos = await self.queries.arrival(replicas) if changed else self._reporting.infos(replicas)
        return messages.Loaded(infos, changed)

    def _need_publish(self, session: Session, name: str) -> None:
        self._access.need_load(session.peer, name, "load", "FILE", f"--name={name}")

    async def _attach(
        self, session: Session, request: messages.Attach, request_id: int
    ) -> messages.Attached:
        began = time.monotonic()
        if request.retired:
            self._need_publish(session, request.name)
        self._leases.check_limit(session)
        replica = self._catalog.find(
            request.name, request.version, request.gpu_uuid, request.shard, retired=request.retired
        )
        with self._state.in_use(replica):
            await self._lifecycle.unparker.unpark(replica)
            count = self._grant(session, replica, request, request_id, self._state.fds(replica))
        self.metrics.attach_seconds.observe(time.monotonic() - began)
        loaded, parts = replica.loaded, (*replica.part_ids,)
        described = publication_of(loaded) if request.describe else b""
        return messages.Attached(
            loaded.manifest, count, replica.id, parts, replica.version, described
        )

    async def _resume(
        self, session: Session, request: messages.Resume, request_id: int, fds: list[int]
    ) -> messages.Resumed:
        trusted = self._access.may_load(session.peer, request.name)
        try:
            replica = await self._lifecycle.recovery.resume(request, fds, trusted=trusted)
        except ModelNotFoundError:
            client = session.client(request.label)
            text = f"{client} runs version {request.version}, which this daemon does not hold"
            if request.version:
                log.warning("%s: %s", request.name, text)
            if request.follow:
                self._reporting.orphans[session] = request.name, text
            raise
        return messages.Resumed(self._grant(session, replica, request, request_id, []))

    def _grant(
        self,
        session: Session,
        replica: Replica,
        request: messages.Attach | messages.Resume,
        request_id: int,
        fds: Sequence[int],
    ) -> int:
        client = session.client(request.label, follow=request.follow)
        lease = self._leases.grant(session, replica, client)
        fds = [*fds, *self._state.locks.for_client(replica)]
        session.send_fds(request_id, fds)
        self._leases.tell_if_behind(lease)
        return len(fds)

    def _unload(
        self, session: Session, request: messages.Unload, visible: Visible
    ) -> messages.Models:
        name = request.name
        if request.version is None:
            self._loads.need_idle(name)
        replicas = self._catalog.need_listed(name, visible)
        if request.version is not None:
            replicas = self._catalog.staged(name, request.version)
        infos = self._reporting.leaving(replicas)
        what = name if request.version is None else replicas[0]
        self._catalog.unload(replicas, what, force=request.force)
        if request.version is None and name in self._state.fell_back:
            del self._state.fell_back[name]
            self._state.write(name)
        log.info("uid %d unloaded %s", session.peer.uid, name)
        return messages.Models(infos)

    def end(self, session: Session) -> None:
        self._lifecycle.publications.end(session)
        self._lifecycle.evictor.end(session)
        self._reporting.orphans.pop(session, None)
        self._lifecycle.builds.end(session)
        replicas = self._leases.replicas_of(session)
        self._leases.end(session)
        # A replica that the session handed back is idle now, and not only at the next poll.
        self._lifecycle.recovery.look(replicas)
