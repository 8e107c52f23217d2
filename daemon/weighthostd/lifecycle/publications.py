"""Taking over the parts that a client has filled with `weighthost.publish`."""

import asyncio
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

from weighthost._common import render
from weighthost._protocol.messages import Borrow, Lent, Publish, Reserve
from weighthost._protocol.reports import ClientInfo
from weighthost._protocol.shards import Shard
from weighthost.errors import NameConflictError, ProtocolError, WaitTimeoutError
from weighthostd.core.gathering import Gathering
from weighthostd.core.history import Version
from weighthostd.core.jobs import LoadResult
from weighthostd.core.replicas import PUBLISHED_IDENTITY_BYTES, Replica, Source
from weighthostd.lifecycle.loads import Loads
from weighthostd.lifecycle.new_versions import BeginVersion, NewVersion
from weighthostd.lifecycle.published import describe
from weighthostd.memory.budgets import Budgets
from weighthostd.state.daemon_state import DaemonState

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Publisher:
    """One session's share of a version. If it ends early, the version fails for all its ranks."""

    new: NewVersion
    gathering: Gathering
    # What the session is filling now.
    shard: Shard


class Publications:
    def __init__(
        self, state: DaemonState, budgets: Budgets, loads: Loads, begin_version: BeginVersion
    ) -> None:
        self._state, self._budgets = state, budgets
        self._loads, self._begin_version = loads, begin_version
        self._by_session: dict[object, _Publisher] = {}
        # By name: the gathering that a further rank joins.
        self._open: dict[str, Gathering] = {}

    async def borrow(self, session: object, request: Borrow) -> tuple[Lent, list[int]]:
        """Begin a replica: the session's first, or a further one of the same version."""
        name, publisher = request.name, self._by_session.get(session)
        if not (publisher and publisher.new.name == name and publisher.new.finished):
            self.end(session)
            await self._wait_for_load(name)
            self.end(session)
            gathering = self._gathering(name, request.shard.world_size)
            publisher = _Publisher(self._begin_version(name, None), gathering, request.shard)
            self._by_session[session] = publisher
        publisher.shard = request.shard
        try:
            publisher.gathering.join(publisher, request.shard)
        finally:
            self._state.notify_change(name)
        return await publisher.new.offer(request)

    async def reserve(self, session: object, request: Reserve) -> None:
        await self._publisher(session, request.name).new.reserve(request)

    async def publish(
        self, session: object, request: Publish, fds: Sequence[int], client: ClientInfo, user: str
    ) -> list[Replica]:
        """Take over one replica. After the last, return the version's, this rank's first."""
        publisher = self._publisher(session, request.name)
        del self._by_session[session]  # No other request may end it meanwhile.
        try:
            publisher.gathering.check()
            if request.shard != publisher.shard:
                raise ProtocolError("Borrow and Publish name the same shard")
            loaded = await describe(request, fds, publisher.new, self._state.pool, self._budgets)
            publisher.new.take(loaded, fds[:-1])
            if request.more:
                self._by_session[session] = publisher
                return []
            await self._gather(publisher, request, user)
            gathering = publisher.gathering
            if not gathering.replicas:
                gathering.replicas = self._commit(publisher, request, client, user)
            return sorted(gathering.replicas, key=lambda r: r.shard.rank != request.shard.rank)
        finally:
            if self._by_session.get(session) is not publisher:
                self._close(publisher)

    def end(self, session: object) -> None:
        if publisher := self._by_session.pop(session, None):
            self._close(publisher)

    def _publisher(self, session: object, name: str) -> _Publisher:
        publisher = self._by_session.get(session)
        if publisher is None or publisher.new.name != name:
            raise ProtocolError("Borrow, Reserve and Publish come in that order, for one name")
        return publisher

    def _gathering(self, name: str, world_size: int) -> Gathering:
        if world_size == 1:
            return Gathering(name, world_size)
        if name not in self._open or self._open[name].has_ended:
            self._open[name] = Gathering(name, world_size)
        return self._open[name]

    def _close(self, publisher: _Publisher) -> None:
        gathering = publisher.gathering
        gathering.leave(publisher)
        if self._open.get(gathering.name) is gathering:
            del self._open[gathering.name]
            self._state.notify_change(gathering.name)
        publisher.new.close()

    async def _wait_for_load(self, name: str) -> None:
        """A load under way may bring a package, whose code the published weights must keep."""
        await self._state.until(lambda: name not in self._loads.running, name)

    async def _gather(self, publisher: _Publisher, request: Publish, user: str) -> None:
        """Wait for the other ranks. Raises if the version has failed."""
        gathering = publisher.gathering
        terms = {"user": user, "metadata": json.loads(request.metadata), "stage": request.stage}
        terms |= {"pin": request.pin, "transient": request.transient, "own_code": request.own_code}
        gathering.arrive(publisher.new.finished, terms)
        if not await self._state.until(
            lambda: gathering.has_ended or not gathering.missing, request.name, request.timeout
        ):
            late = render.some([*map(str, gathering.missing)])
            why = f"rank {late} did not publish within {request.timeout:g} s"
            gathering.fail(WaitTimeoutError, f"{why}; all ranks publish at once, to one daemon")
        if not gathering.has_ended:
            await self._wait_for_load(request.name)
        gathering.check()

    def _commit(
        self, publisher: _Publisher, request: Publish, client: ClientInfo, user: str
    ) -> list[Replica]:
        name, pool, results = request.name, self._state.pool, publisher.gathering.results
        current = self._state.catalog.ready(name)
        keeps = (_has_the_code_of(r.loaded, results[0]) for r in current)
        if current and not request.own_code and not any(keeps):
            raise NameConflictError(
                f"{name} got other code while these weights were being published; publish again"
            )
        source = Source.published_by(client, os.urandom(PUBLISHED_IDENTITY_BYTES))
        # Freeing the previous version takes longer than a copy, so it follows the reply.
        before = object()
        pool.hold(before, [id for each in current for id in each.part_ids])
        asyncio.get_running_loop().call_soon(pool.release, before)
        about = Version(source=source.path, user=user, metadata=request.metadata)
        replicas = publisher.new.commit(source, results, about, request)
        for each in replicas[0].shards:
            log.info("%s was %s: %s", each, source.path, render.size(each.loaded.bytes))
        return replicas


def _has_the_code_of(current: LoadResult, published: LoadResult) -> bool:
    if current.runners and published.runners:
        return published.shares_code_with(current)
    return not (current.runners or published.runners)
