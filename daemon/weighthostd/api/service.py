"""What each request does, and who may make it."""

import contextlib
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
from weighthostd.api.metrics import Metrics
from weighthostd.api.queries import Queries
from weighthostd.api.reporting import Reporting
from weighthostd.api.session import Session
from weighthostd.config.access import Access
from weighthostd.config.settings import LiveSettings
from weighthostd.core.catalog import Visible
from weighthostd.core.replicas import Replica
from weighthostd.lifecycle.assembly import Lifecycle
from weighthostd.lifecycle.publications import publication_of
from weighthostd.lifecycle.reservations import Reservation
from weighthostd.memory.sleepers import Sleepers
from weighthostd.state.sources import identify
from weighthostd.workers.loaders import Report

log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: LiveSettings, lifecycle: Lifecycle) -> None:
        self._settings, self._lifecycle, self._state = settings, lifecycle, lifecycle.state
        self._catalog, self._loads = lifecycle.state.catalog, lifecycle.loads
        self.metrics = Metrics()
        self._loads.on_loaded = self.metrics.load_seconds.observe
        self._leases = Leases(self._state, settings)
        self._reporting = Reporting(self._state, lifecycle.budgets, settings)
        self._sleepers = Sleepers(self._state, lifecycle.evictor)
        self.queries = Queries(lifecycle, self._reporting, self.metrics)
        self._reservations: dict[Session, Reservation] = {}

    @property
    def _access(self) -> Access:
        return self._settings.now.access

    def _visible(self, session: Session) -> Visible:
        return lambda name: self._access.may_attach(session.peer, name)

    async def handle(
        self, session: Session, request: messages.Request, report: Report
    ) -> messages.ReplyBody:
        body, visible = request.body, self._visible(session)
        match body:
            case messages.Load():
                async with session.fds_of(request.id, body.descriptors) as fds:
                    return await self._load(session, body, fds, report)
            case messages.Resume():
                async with session.fds_of(request.id, body.descriptors) as fds:
                    return await self._resume(session, body, request.id, fds)
            case messages.Publish():
                async with session.fds_of(request.id, body.descriptors) as fds:
                    return await self._publish(session, body, fds)
            case messages.Borrow():
                offered, fds = await (await self._begin_publish(session, body)).offer(body)
                session.send_fds(request.id, fds)
                return offered
            case messages.Reserve():
                await self._reservation_of(session, body.name).reserve(body)
                return messages.Reserved()
            case messages.Find():
                self._access.need_attach(session.peer, body.name)
                return await self.queries.find(body, visible, report)
            case messages.Attach():
                return await self._attach(session, body, request.id)
            case messages.Unload():
                return self._unload(session, body, visible)
            case messages.Rollback(name, version):
                self._access.need_load(session.peer, name, "rollback", name)
                replicas = await self._lifecycle.rollouts.roll_back(name, version, visible)
                return messages.Models(self._reporting.infos(replicas))
            case messages.Promote(name, version):
                self._access.need_load(session.peer, name, "promote", name)
                replicas = await self._lifecycle.rollouts.promote(name, version, visible)
                return messages.Models(self._reporting.infos(replicas))
            case messages.Park(name):
                self._access.need_load(session.peer, name, "park", name)
                park = functools.partial(self._lifecycle.evictor.park, name)
                if not (replicas := await self._lifecycle.contents.despite_touches(park)):
                    raise self._catalog.not_found(name, visible)
                return messages.Models(self._reporting.infos(replicas))
            case messages.Build(name, _, rank):
                self._access.need_attach(session.peer, name)
                may_build = functools.partial(self._need_publish, session, name)
                replicas = await self._lifecycle.builds.wait(name, rank, session, may_build)
                self._leases.expect_client(name)
                return messages.Models(self._reporting.infos(replicas, clients=False))
            case messages.Sleep():
                return self._sleep(session, body)
            case messages.MakeRoom():
                await self._sleepers.make_room(session, body)
                return messages.Reserved()
            case messages.Show(name):
                self._access.need_attach(session.peer, name)
                return await self.queries.show(body, visible)
            case messages.History(name):
                self._access.need_attach(session.peer, name)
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
        self._access.need_attach(session.peer, request.name)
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
        if request.naming == "transient":
            name = f"{request.name}-{source.identity[:6].hex()}"
            request = dataclasses.replace(request, name=name, pin=None)

        def check_may_start() -> None:
            devices = [f"--device={device}" for device in request.devices]
            self._access.need_load(session.peer, request.name, "load", source.path, *devices)

        # Finding a file that is hosted already takes no more right than attaching it does.
        if request.naming != "transient":
            check_may_start()
        replicas, changed = await self._loads.load(
            request, files, session.peer.user, check_may_start, report, visible
        )
        self._leases.expect_client(replicas[0].name)
        infos = await self.queries.arrival(replicas) if changed else self._reporting.infos(replicas)
        return messages.Loaded(infos, changed)

    def _need_publish(self, session: Session, name: str) -> None:
        self._access.need_load(session.peer, name, "load", "FILE", f"--name={name}")

    def _reservation_of(self, session: Session, name: str) -> Reservation:
        self._need_publish(session, name)
        if (reservation := self._reservations.get(session)) is None or reservation.name != name:
            raise ProtocolError("Borrow, Reserve and Publish come in that order, for one name")
        if len(session.requests) > 1:
            raise ProtocolError("a session that publishes makes one request at a time")
        return reservation

    def _end_reservation(self, session: Session) -> None:
        if reservation := self._reservations.pop(session, None):
            reservation.close()

    async def _begin_publish(self, session: Session, request: messages.Borrow) -> Reservation:
        self._need_publish(session, name := request.name)
        earlier = self._reservations.get(session)
        if not (earlier and earlier.name == name and earlier.finished):
            self._end_reservation(session)
            await self._lifecycle.publications.wait_for_load(name)
            self._end_reservation(session)
            self._reservations[session] = self._lifecycle.reserve(name, queued=False)
        self._lifecycle.publications.begin(self._reservations[session], request.shard)
        return self._reservations[session]

    async def _publish(
        self, session: Session, request: messages.Publish, fds: list[int]
    ) -> messages.Loaded | messages.Reserved:
        publications = self._lifecycle.publications
        reservation = self._reservation_of(session, request.name)
        with contextlib.ExitStack() as ending:
            ending.enter_context(self._reservations.pop(session))
            await publications.take(reservation, request, fds)
            if request.more:
                ending.pop_all()
                self._reservations[session] = reservation
                return messages.Reserved()
            publisher = session.client(request.label)
            replicas = await publications.commit(reservation, request, publisher, session.peer.user)
        return messages.Loaded(await self.queries.arrival(replicas), changed=True)

    async def _attach(
        self, session: Session, request: messages.Attach, request_id: int
    ) -> messages.Attached:
        began = time.monotonic()
        self._access.need_attach(session.peer, request.name)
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
        self._access.need_attach(session.peer, request.name)
        trusted = self._access.may_load(session.peer, request.name)
        try:
            replica = await self._lifecycle.recovery.resume(request, fds, trusted=trusted)
        except ModelNotFoundError:
            client = session.client(request.label)
            text = f"{client} runs version {request.version}, which this daemon does not hold"
            if request.version:
                log.warning("%s: %s", request.name, text)
            if request.follow:
                self._reporting.note_orphan(session, request.name, text)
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
        self._access.need_load(session.peer, name, "unload", name)
        if request.version is None:
            self._loads.need_idle(name)
        if not (replicas := self._catalog.listed(name)):
            raise self._catalog.not_found(name, visible)
        if request.version is not None:
            replicas = self._catalog.staged(name, request.version)
        infos = self._reporting.leaving(replicas)
        self._catalog.unload(name, force=request.force, version=request.version)
        if request.version is None and name in self._state.fell_back:
            del self._state.fell_back[name]
            self._state.write(name)
        log.info("uid %d unloaded %s", session.peer.uid, name)
        return messages.Models(infos)

    def end(self, session: Session) -> None:
        self._end_reservation(session)
        self._sleepers.end(session)
        self._reporting.forget_orphan(session)
        self._lifecycle.builds.end(session)
        replicas = self._leases.replicas_of(session)
        self._leases.end(session)
        # A replica that the session handed back is idle now, and not only at the next poll.
        self._lifecycle.recovery.look(replicas)
