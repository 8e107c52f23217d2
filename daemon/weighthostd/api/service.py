"""What each request does, and who may make it."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import AsyncIterator

from weighthost._protocol import messages
from weighthost.errors import ProtocolError, UsageError
from weighthostd.api import queries
from weighthostd.api.leases import Leases
from weighthostd.api.processes import processes
from weighthostd.api.registrations import Registrations
from weighthostd.api.session import Session
from weighthostd.config.access import Access
from weighthostd.core.catalog import Visible
from weighthostd.lifecycle import versions
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.lifecycle.preloads import Preloads
from weighthostd.lifecycle.publications import Publications
from weighthostd.lifecycle.recovery import Recovery
from weighthostd.lifecycle.unparking import save_dropped
from weighthostd.state.sources import identify
from weighthostd.workers.loaders import Report

log = logging.getLogger(__name__)


class Service:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon, self._catalog = daemon, daemon.catalog
        self._publications = Publications(daemon)
        self._recovery = Recovery(daemon, daemon.digests)
        self._leases = Leases(daemon, self._recovery)
        self._registrations = Registrations(daemon)
        self.preloads = Preloads(daemon)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._recovery.restore()
        self.preloads.apply()
        try:
            yield
        finally:
            await self.preloads.close()
            await save_dropped(self._daemon)
            await self._daemon.close()

    async def work(self) -> None:
        """All that the daemon does unasked."""
        await asyncio.gather(
            self._recovery.await_clients(),
            self._recovery.await_sleepers(),
            self._daemon.digests.watch(),
            self._daemon.evictor.watch_loaders(),
            self._daemon.evictor.copy_ahead(),
            self._daemon.keep_directory(),
            self._daemon.saver.write_versions(),
            self._daemon.saver.write_records(),
        )

    @property
    def _access(self) -> Access:
        return self._daemon.settings.access

    def _visible(self, session: Session) -> Visible:
        return lambda name: self._access.may_attach(session.peer, name)

    def notice(self, session: Session, notice: messages.Notice) -> None:
        if isinstance(notice, messages.Present):
            self._registrations.note(session, notice)
        elif isinstance(notice, messages.Awaits):
            self._registrations.note_awaited(session, notice.sources)
        else:
            self._leases.notice(session, notice)

    async def handle(
        self, session: Session, request: messages.Request, report: Report
    ) -> messages.ReplyBody:
        body = request.body
        if isinstance(body, messages.Load | messages.Resume | messages.Publish):
            async with session.fds_of(request.id, body.descriptors) as fds:
                reply = await self._answer(session, request, fds, report)
        else:
            reply = await self._answer(session, request, [], report)
        if isinstance(
            body, messages.Load | messages.Publish | messages.Promote | messages.Rollback
        ):
            await self._recovery.await_followers(body.name)
        return reply

    def _check(self, session: Session, body: messages.RequestBody) -> None:
        match body:
            case messages.List() | messages.Ps() | messages.Status() | messages.Metrics():
                pass  # Their answers are filtered.
            case messages.MakeRoom() | messages.Lookup():
                pass  # These name no model.
            case messages.Load():
                pass  # Its right depends on whether the source is hosted already.
            case messages.Rollback() | messages.Promote() | messages.Park() | messages.Unload():
                verb = type(body).__name__.lower()
                self._access.need_load(session.peer, body.name, verb, body.name)
                if not self._catalog.listed(body.name):
                    self._daemon.need_idle(body.name)
                    raise self._catalog.not_found(body.name, self._visible(session))
            case messages.Borrow() | messages.Reserve() | messages.Publish():
                self._need_publish(session, body.name)
                if len(session.requests) > 1 and not isinstance(body, messages.Borrow):
                    raise ProtocolError("a session that publishes makes one request at a time")
            case _:
                self._access.need_attach(session.peer, body.name)

    async def _answer(
        self, session: Session, request: messages.Request, fds: list[int], report: Report
    ) -> messages.ReplyBody:
        body, daemon, visible = request.body, self._daemon, self._visible(session)
        self._check(session, body)
        match body:
            case messages.Attach():
                if body.retired:
                    self._need_publish(session, body.name)
                return await self._leases.attach(session, body, request.id)
            case messages.Resume():
                return await self._leases.resume(session, body, request.id, fds)
            case messages.Load():
                return await self._load(session, body, fds, report)
            case messages.Borrow():
                offered, lent = await self._publications.borrow(session, body, session.peer)
                session.send_fds(request.id, lent)
                return offered
            case messages.Reserve():
                await self._publications.reserve(session, body)
                return messages.Reserved()
            case messages.Publish():
                client, user = session.client(body.label), session.peer.user
                replicas = await self._publications.publish(session, body, fds, client, user)
                if body.more:
                    return messages.Reserved()
                return messages.Loaded(await queries.arrival(daemon, replicas), changed=True)
            case messages.Unload():
                return self._unload(session, body)
            case messages.Rollback(name, version):
                replicas = await versions.roll_back(daemon, name, version, session.peer.user)
                return messages.Models(queries.infos(daemon, replicas))
            case messages.Promote(name, version):
                replicas = await versions.promote(daemon, name, version, session.peer.user)
                return messages.Models(queries.infos(daemon, replicas))
            case messages.Park(name):
                if replicas := await daemon.evictor.park(name):
                    return messages.Models(queries.infos(daemon, replicas))
                raise self._catalog.not_found(name, visible)
            case messages.Build(name):
                may_build = functools.partial(self._need_publish, session, name)
                replicas = await self._publications.await_build(session, body, may_build)
                self._leases.expect_client(name)
                return messages.Models(queries.infos(daemon, replicas, clients=False))
            case messages.Sleep():
                self._leases.put_to_sleep(session, body)
                return messages.Reserved()
            case messages.MakeRoom():
                await daemon.evictor.reserve_context(session, body, session.process(body.process))
                return messages.Reserved()
            case messages.Find():
                return await queries.find(daemon, body, visible, report)
            case messages.Show():
                return await queries.show(daemon, body, visible)
            case messages.History():
                return await queries.history(daemon, body, visible)
            case messages.Lookup(sources):
                return queries.look_up(daemon, sources, visible)
            case messages.List():
                return messages.Models(queries.models(daemon, visible))
            case messages.Ps():
                return messages.Processes(processes(daemon, visible, session.peer))
            case messages.Status():
                return queries.status(daemon, visible, session.peer)
            case messages.Metrics():
                return messages.Exposition(queries.exposition(daemon, visible, session.peer))

    async def _load(
        self, session: Session, request: messages.Load, files: list[int], report: Report
    ) -> messages.Loaded:
        if (request.naming == "explicit" or request.stage) and not request.weights:
            request = self._with_kept_options(request)
        source, visible = identify(request, files, session.peer.user), self._visible(session)
        if request.transient:
            name = f"{request.name}-{source.identity[:6].hex()}"
            request = dataclasses.replace(request, name=name, pin=None)

        def check_may_start() -> None:
            if self._access.builder_of(request.name) is not None:
                raise UsageError(f"{request.name} is the name of a build; choose another --name")
            devices = [f"--device={device}" for device in request.devices]
            self._access.need_load(session.peer, request.name, "load", source.path, *devices)

        # Finding a file that is hosted already takes no more right than attaching it does.
        if not request.transient:
            check_may_start()
        replicas, changed = await versions.load(
            self._daemon, request, files, session.peer.user, check_may_start, report, visible
        )
        self._leases.expect_client(replicas[0].name)
        if changed:
            return messages.Loaded(await queries.arrival(self._daemon, replicas), changed)
        return messages.Loaded(queries.infos(self._daemon, replicas), changed)

    def _with_kept_options(self, request: messages.Load) -> messages.Load:
        """A name keeps its dtype and its key for the files that update it."""
        if request.dtype is None and (dtype := self._catalog.dtype_of(request.name)):
            request = dataclasses.replace(request, dtype=dtype, inherits_dtype=True)
        if request.key is None and (key := self._catalog.key_of(request.name)):
            request = dataclasses.replace(request, key=key, inherits_key=True)
        return request

    def _need_publish(self, session: Session, name: str) -> None:
        self._access.need_load(session.peer, name, "load", "FILE", f"--name={name}")

    def _unload(self, session: Session, request: messages.Unload) -> messages.Models:
        name, daemon = request.name, self._daemon
        if request.version is None:
            daemon.need_idle(name)
            replicas, what = self._catalog.listed(name), name
        else:
            replicas = self._catalog.staged(name, request.version)
            what = str(replicas[0])
        # Memory that only these replicas share counts as the last one's own.
        infos = tuple(queries.info(daemon, r, gone=replicas[:at]) for at, r in enumerate(replicas))
        version = self._catalog.version(replicas[0])
        self._catalog.unload(replicas, what, force=request.force)
        version.note("unloaded", time.time(), session.peer.user)
        daemon.write_soon(name)
        if request.version is None and name in daemon.fell_back:
            del daemon.fell_back[name]
            daemon.write(name)
        log.info("uid %d unloaded %s", session.peer.uid, name)
        return messages.Models(infos)

    def apply_rights(self) -> None:
        """Call this once the rights may have changed."""
        self._leases.apply_rights()
        self._registrations.apply_rights()

    def end(self, session: Session) -> None:
        self._publications.end(session)
        self._daemon.evictor.end(session)
        self._registrations.end(session)
        if self._leases.end(session):
            self._registrations.note_chance()
