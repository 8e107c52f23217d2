"""Getting a replica onto its device, from wherever its bytes are."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Sequence

from weighthost._protocol.messages import LINEAGE_BYTES
from weighthost._protocol.names import CPU
from weighthost._transport.channel import close_all, duplicate_all
from weighthost.errors import MismatchError, ModelNotFoundError, SourceError
from weighthostd.common.async_io import cancel_all
from weighthostd.core import jobs
from weighthostd.core.replicas import ReloadSpec, Replica, Residency
from weighthostd.lifecycle.contents import Contents
from weighthostd.lifecycle.reservations import NewReservation, Reservation
from weighthostd.memory.evictor import Evictor
from weighthostd.state.daemon_state import DaemonState
from weighthostd.state.sources import why_not_readable
from weighthostd.workers.loaders import Loaders

log = logging.getLogger(__name__)


class Unparker:
    def __init__(
        self,
        state: DaemonState,
        evictor: Evictor,
        loaders: Loaders,
        contents: Contents,
        reserve: NewReservation,
    ) -> None:
        self._contents = contents
        self._state, self._evictor, self._loaders, self._reserve = state, evictor, loaders, reserve
        self._tasks: dict[Replica, asyncio.Task[None]] = {}

    async def unpark(self, replica: Replica) -> None:
        """The caller keeps the replica busy. All who wait for one replica share one attempt.

        A version's shards come back together, so that two groups cannot each get half their room.
        """
        for each in replica.shards:
            await self._unpark(each)

    async def _unpark(self, replica: Replica) -> None:
        while not replica.on_device:
            if replica.lost:
                what = f"{replica.name}@{replica.version}"
                raise ModelNotFoundError(f"{what} is lost: {replica.why_lost}; {replica.remedy}")
            if replica.recovering:
                await self._state.wait_for_change()
                continue
            if replica not in self._tasks:
                self._tasks[replica] = asyncio.create_task(self._attempt(replica))
                self._tasks[replica].add_done_callback(
                    lambda task: task.cancelled() or task.exception()
                )
            # A client need not wait for the loader to exit.
            attempt = self._tasks[replica]
            change = asyncio.create_task(self._state.wait_for_change())
            try:
                await asyncio.wait([attempt, change], return_when=asyncio.FIRST_COMPLETED)
            finally:
                change.cancel()
            if attempt.done():
                attempt.result()

    async def check_sources(self, replicas: Sequence[Replica]) -> None:
        """Give up the replicas that are dropped, and could not be read again."""

        def is_dropped(replica: Replica) -> bool:
            idle = replica not in self._tasks and replica in self._state.catalog
            return idle and replica.residency == Residency.DROPPED

        for replica in filter(is_dropped, replicas):
            if self._contents.can_compare(replica):
                await self._contents.confirm(replica)
                why = is_dropped(replica) and why_not_readable(replica, self._state.pool)
            else:
                why = self._why_not_readable(replica)
            if why:
                self._state.lose(replica, why)

    def _why_not_readable(self, replica: Replica) -> str | None:
        can_compare = self._state.catalog.version(replica).digest or self._contents.is_due(replica)
        return why_not_readable(replica, self._state.pool, by_times=not can_compare)

    async def _attempt(self, replica: Replica) -> None:
        try:
            # The replica is busy until it has arrived, which is before its loader has finished.
            with contextlib.ExitStack() as busy:
                busy.enter_context(self._state.in_use(replica))
                if replica.residency == Residency.HOST:
                    unpark = functools.partial(self._evictor.unpark, replica, busy.close)
                    await self._contents.despite_touches(unpark)
                elif replica.residency == Residency.DROPPED:
                    await self._read_again(replica, busy.close)
        finally:
            del self._tasks[replica]

    async def _read_again(self, replica: Replica, on_arrival: Callable[[], None]) -> None:
        state = self._state
        await self._contents.finish(replica.name)
        with self._reserve(replica.name, queued=True, again=replica) as reserved:
            try:
                if why := self._why_not_readable(replica):
                    raise SourceError(why)
                loaded, seconds = await self._read_and_check(replica, reserved)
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
                self._contents.begin(replica)
        on_arrival()

    async def _read_and_check(
        self, replica: Replica, reserved: Reservation
    ) -> tuple[jobs.LoadResult, float]:
        """A file's times may hide a write, so the content decides."""
        if package := replica.package:
            with self._reserve(replica.name, queued=True, again=replica) as first:
                reserved.build_on((await self._read(replica, package, first))[0], package)
        loaded, seconds = await self._read(replica, replica.reload, reserved)
        if (version := self._state.catalog.version(replica)).digest:
            fds = duplicate_all(self._state.pool[part.id].fd for part in loaded.parts)
            try:
                digests = await self._contents.measure(replica.name, loaded, fds)
            finally:
                close_all(fds)
            alone = bool(replica.reload and replica.reload.brings_no_files)
            same = version.matches(digests, inherits_files=alone)
        else:
            starts_alike = replica.loaded.starts in (b"", loaded.starts)
            same = starts_alike and not self._why_not_readable(replica)
        if not same:
            raise SourceError(f"{replica.source.path} has changed since it was read")
        return loaded, seconds

    async def _read(
        self, replica: Replica, spec: ReloadSpec | None, reserved: Reservation
    ) -> tuple[jobs.LoadResult, float]:
        if spec is None or replica.lost:
            raise SourceError(replica.reason or replica.why_no_reload)
        request = dataclasses.replace(
            spec.request,
            name=replica.name,
            devices=(replica.loaded.gpu_uuid or CPU,),
            handles="ipc" if replica.loaded.handles == "ipc" else None,
        )
        job = jobs.Job(request, "auto", update=bool(reserved.packages))
        files = duplicate_all(self._state.pool[file.id].fd for file in spec.files)
        try:
            async with self._loaders.run(job, files, spec.request.source.path, reserved) as outcome:
                return outcome.loaded[0], outcome.seconds
        finally:
            close_all(files)

    async def close(self) -> None:
        await cancel_all(self._tasks.values())
