"""Getting a replica onto its device, from wherever its bytes are."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Sequence

from weighthost._protocol.messages import LINEAGE_BYTES, Borrow
from weighthost.errors import MismatchError, ModelNotFoundError, SourceError
from weighthostd.common.async_io import cancel_all
from weighthostd.core import jobs, manifests
from weighthostd.core.replicas import ReloadSpec, Replica, Residency
from weighthostd.lifecycle import small_files
from weighthostd.lifecycle.reservations import Layout, Reservation
from weighthostd.lifecycle.sharing import Sharing
from weighthostd.memory.evictor import Evictor
from weighthostd.memory.source_checks import SourceChecks, can_compare
from weighthostd.state.daemon_state import DaemonState
from weighthostd.state.sources import why_not_readable
from weighthostd.workers.digests import Digests
from weighthostd.workers.loaders import Loaders

log = logging.getLogger(__name__)


class _Rereading(Reservation):
    """For a dropped replica. It keeps its layout, so that sleepers keep their addresses."""

    def __init__(self, state: DaemonState, evictor: Evictor, sharing: Sharing, of: Replica) -> None:
        super().__init__(state, evictor, sharing, of.name)
        self._replica = of

    def _predecessor(self) -> Replica:
        return self._replica

    async def _layout(self, request: Borrow) -> Layout:
        replica, pool = self._replica, self._state.pool
        if package := self.packages.get(request.gpu_uuid):
            return package.manifest, [part.id for part in package.parts]
        self._owes_small_files = replica.inherits_files and small_files.are_in(replica.loaded)
        if self._owes_small_files:
            await small_files.hold(self._state, self, replica)
        kept = [id for id in replica.loaded.file_ids if pool.get(id)]
        pool.hold(self, kept)
        places = [replica.part_ids.index(id) for id in kept]
        return await asyncio.to_thread(manifests.layout, replica.loaded.manifest, places), kept


class Unparker:
    def __init__(
        self,
        state: DaemonState,
        evictor: Evictor,
        sharing: Sharing,
        loaders: Loaders,
        digests: Digests,
        checks: SourceChecks,
    ) -> None:
        self._state, self._evictor, self._sharing = state, evictor, sharing
        self._loaders, self._digests, self._checks = loaders, digests, checks
        self._attempts: dict[Replica, asyncio.Task[None]] = {}

    async def unpark(self, *replicas: Replica) -> None:
        """The caller keeps the replicas busy. All who wait for one replica share one attempt.

        A version's shards come back together, so that two groups cannot each get half their room.
        """
        for replica in replicas:
            for shard in replica.shards:
                while not shard.on_device:
                    await self._await_attempt(shard)

    async def check_sources(self, replicas: Sequence[Replica]) -> None:
        """Give up the replicas that are dropped, and could not be read again."""

        def is_dropped(replica: Replica) -> bool:
            idle = replica not in self._attempts and replica in self._state.catalog
            return idle and replica.residency == Residency.DROPPED

        for replica in filter(is_dropped, replicas):
            if can_compare(replica):
                await self._checks.confirm(replica)
                why = is_dropped(replica) and why_not_readable(replica, self._state.pool)
            else:
                why = self._why_not_readable(replica)
            if why:
                self._state.lose(replica, why)

    async def close(self) -> None:
        await cancel_all(self._attempts.values())

    def _why_not_readable(self, replica: Replica) -> str | None:
        """New times are no reason where a digest can check what is read."""
        by_times = not self._digests.has_or_expects(replica)
        return why_not_readable(replica, self._state.pool, by_times=by_times)

    async def _await_attempt(self, replica: Replica) -> None:
        if replica.lost:
            what = f"{replica.name}@{replica.version}"
            raise ModelNotFoundError(f"{what} is lost: {replica.why_lost}; {replica.remedy}")
        if replica.recovering:
            await self._state.wait_for_change(replica.name)
            return
        if replica not in self._attempts:
            self._attempts[replica] = asyncio.create_task(self._attempt(replica))
            # If all who wait have gone, asyncio would log its error as unseen.
            self._attempts[replica].add_done_callback(lambda t: t.cancelled() or t.exception())
        attempt = self._attempts[replica]
        await asyncio.wait([attempt])
        if not replica.on_device:  # A late client may have handed it back.
            attempt.result()

    async def _attempt(self, replica: Replica) -> None:
        try:
            with self._state.in_use(replica):
                if replica.residency == Residency.HOST:
                    await self._evictor.unpark(replica)
                elif replica.residency == Residency.DROPPED:
                    await self._read_again(replica)
        finally:
            del self._attempts[replica]

    async def _read_again(self, replica: Replica) -> None:
        state = self._state
        await self._digests.finish(replica.name)
        with _Rereading(state, self._evictor, self._sharing, replica) as reserved:
            try:
                if why := self._why_not_readable(replica):
                    raise SourceError(why)
                if package := replica.package:
                    with _Rereading(state, self._evictor, self._sharing, replica) as first:
                        await self._read(replica, package, first)
                        reserved.build_on(first.finished[0], package)
                seconds = await self._read(replica, replica.reload, reserved)
                loaded = reserved.finished[0]
                if not await self._is_the_same(replica, loaded):
                    raise SourceError(f"{replica.source.path} has changed since it was read")
            except (SourceError, MismatchError) as error:
                if replica.residency == Residency.DROPPED:
                    state.lose(replica, str(error))
                return
            if replica.residency == Residency.DROPPED:  # A late client may have handed it back.
                state.locks.remove(replica)
                # A new id, so that nobody hands the old memory back. A sleeper knows its start.
                replica.id = replica.id[:LINEAGE_BYTES] + os.urandom(16 - LINEAGE_BYTES)
                replica.digests = ()
                replica.loaded, replica.fill_seconds = loaded, seconds
                replica.move_to(Residency.DEVICE)
                log.info("read %s again in %.2f s", replica, seconds)
                state.catalog.changed(replica.name)
                self._digests.begin(replica)

    async def _read(self, replica: Replica, spec: ReloadSpec | None, into: Reservation) -> float:
        """Returns the seconds that the filling took."""
        if spec is None or replica.lost:
            raise SourceError(replica.reason or replica.why_no_reload)
        request = dataclasses.replace(
            spec.request,
            name=replica.name,
            devices=(replica.tier,),
            handles="ipc" if replica.loaded.handles == "ipc" else None,
        )
        job = jobs.Job(request, "auto", update=bool(into.packages))
        files = [self._state.pool[file.id].fd for file in spec.files]
        async with self._loaders.run(job, files, spec.request.source.path, into) as run:
            return run.seconds

    async def _is_the_same(self, replica: Replica, loaded: jobs.LoadResult) -> bool:
        """A file's times may hide a write, so the content decides where its digest is known."""
        version = self._state.catalog.version(replica)
        if not version.digest:
            starts_alike = replica.loaded.starts in (b"", loaded.starts)
            return starts_alike and not self._why_not_readable(replica)
        job = jobs.DigestContent(loaded.manifest, loaded.parts, background=False)
        fds = [self._state.pool[part.id].fd for part in loaded.parts]
        digests = await self._loaders.digests(job, fds, replica.name)
        return version.matches(digests, inherits_files=replica.inherits_files)
