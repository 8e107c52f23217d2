"""Getting a replica onto its device, from wherever its bytes are."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Sequence

from weighthost._common import render
from weighthost._protocol.manifest import MANIFEST
from weighthost._protocol.messages import LINEAGE_BYTES, Borrow, Reserve
from weighthost.errors import (
    MismatchError,
    ModelNotFoundError,
    OutOfMemoryError,
    SourceError,
    WeightHostError,
)
from weighthostd.core import jobs
from weighthostd.core.replicas import ReloadSpec, Replica, Residency, State
from weighthostd.lifecycle import small_files
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.lifecycle.reservations import Layout, Reservation
from weighthostd.state.daemon_state import OTHER_LOAD_SECONDS
from weighthostd.state.sources import why_not_readable
from weighthostd.workers.digests import can_compare

log = logging.getLogger(__name__)


class _Rereading(Reservation):
    """For a dropped replica. It keeps its layout, so that sleepers keep their addresses."""

    def __init__(self, daemon: Daemon, replica: Replica) -> None:
        super().__init__(daemon, replica.name)
        self._replica = replica

    def _predecessor(self) -> Replica:
        return self._replica

    async def _layout(self, request: Borrow) -> Layout:
        replica, pool = self._replica, self._daemon.pool
        if package := self.packages.get(request.gpu_uuid):
            return package.manifest, [part.id for part in package.parts]
        self._owes_small_files = replica.inherits_files and small_files.are_in(replica.loaded)
        if self._owes_small_files:
            await small_files.hold(self._daemon, self, replica)
        kept = [id for id in replica.loaded.file_ids if pool.get(id)]
        pool.hold(self, kept)
        places = [replica.part_ids.index(id) for id in kept]
        return await asyncio.to_thread(_layout, replica.loaded.manifest, places), kept


async def unpark(daemon: Daemon, *replicas: Replica) -> None:
    """The caller keeps the replicas busy. All who wait for one replica share one attempt.

    A version's shards come back together, so that two groups cannot each get half their room.
    """
    for replica in replicas:
        for shard in replica.shards:
            while not shard.on_device:
                await _await_attempt(daemon, shard)


async def save_dropped(daemon: Daemon) -> None:
    """For an orderly stop: write the dropped versions whose files last only while they are open."""
    for replica in daemon.catalog:
        if replica.state not in (State.CURRENT, State.STAGED) or replica.saved:
            continue
        if replica.residency == Residency.DROPPED and daemon.saver.is_last_copy(replica):
            await daemon.saver.finish()  # First what is in memory, which may have to make room.
            try:
                async with asyncio.timeout(OTHER_LOAD_SECONDS):
                    with daemon.in_use(replica):
                        await _unpark_at_any_cost(daemon, replica)
            except (WeightHostError, TimeoutError) as error:
                why = render.one_line(str(error)) or "reading them took too long"
                log.error("%s cannot be written to disk, and its files have gone: %s", replica, why)
            if daemon.budgets.excess(replica.tier, 0) and replica.on_device:
                await daemon.saver.finish()
                daemon.catalog.drop(replica)
                await daemon.evictor.mover.settle()


async def _unpark_at_any_cost(daemon: Daemon, replica: Replica) -> None:
    """Past the budget, if nothing can make room."""
    try:
        await unpark(daemon, replica)
    except OutOfMemoryError:
        daemon.budgets.are_lifted = True
        try:
            await unpark(daemon, replica)
        finally:
            daemon.budgets.are_lifted = False
        excess = render.size(daemon.budgets.excess(replica.tier, 0))
        log.warning("passing the budget by %s, until %s is written to disk", excess, replica)


async def check_sources(daemon: Daemon, replicas: Sequence[Replica]) -> None:
    """Give up the replicas that are dropped, and could not be read again."""

    def is_dropped(replica: Replica) -> bool:
        idle = replica not in daemon.unparkings and replica in daemon.catalog
        return idle and replica.residency == Residency.DROPPED and not replica.saved

    for replica in filter(is_dropped, replicas):
        if can_compare(replica):
            await daemon.digests.confirm(replica)
            why = is_dropped(replica) and why_not_readable(replica, daemon.pool)
        else:
            why = _why_not_readable(daemon, replica)
        if why:
            daemon.lose(replica, why)


def _why_not_readable(daemon: Daemon, replica: Replica) -> str | None:
    """New times are no reason where a digest can check what is read."""
    by_times = not daemon.digests.has_or_expects(replica)
    return why_not_readable(replica, daemon.pool, by_times=by_times)


async def _await_attempt(daemon: Daemon, replica: Replica) -> None:
    if replica.lost:
        what = f"{replica.name}@{replica.version}"
        raise ModelNotFoundError(f"{what} is lost: {replica.why_lost}; {replica.remedy}")
    if replica.recovering:
        await daemon.wait_for_change(replica.name)
        return
    if replica not in daemon.unparkings:
        daemon.unparkings[replica] = asyncio.create_task(_attempt(daemon, replica))
        # If all who wait have gone, asyncio would log its error as unseen.
        daemon.unparkings[replica].add_done_callback(lambda t: t.cancelled() or t.exception())
    attempt = daemon.unparkings[replica]
    await asyncio.wait([attempt])
    if not replica.on_device:  # A late client may have handed it back.
        attempt.result()


async def _attempt(daemon: Daemon, replica: Replica) -> None:
    try:
        with daemon.in_use(replica):
            if replica.residency == Residency.HOST:
                await daemon.evictor.unpark(replica)
            elif replica.residency == Residency.DROPPED and replica.saved:
                await _restore(daemon, replica)
            elif replica.residency == Residency.DROPPED:
                await _read_again(daemon, replica)
    finally:
        del daemon.unparkings[replica]


async def _restore(daemon: Daemon, replica: Replica) -> None:
    """From the state folder. The parts keep their ids, and those that are in the pool serve."""
    pool, loaded, folder = daemon.pool, replica.loaded, str(daemon.saved_records.directory)
    digests = dict(zip(replica.part_ids, replica.saved, strict=True))
    parts = tuple(part for part in loaded.parts if part.id not in pool)
    size = sum(part.size for part in parts if part.kind == loaded.handles)
    with _Rereading(daemon, replica) as reserved:
        pool.hold(reserved, replica.part_ids)
        room = Reserve(replica.name, loaded.gpu_uuid, size, loaded.device_bytes, (*digests,))
        await reserved.reserve(room)
        wanted = tuple(digests[part.id] for part in parts)
        job = jobs.Restore(replica.name, folder, loaded.gpu_uuid, parts, wanted)
        try:
            async with daemon.loaders.run(job, [], replica.name) as run:
                daemon.take(reserved, parts, loaded.gpu_uuid, run.received)
                reserved.take(loaded, [pool[id].fd for id in replica.part_ids])
        except SourceError as error:
            daemon.saver.forget(replica, str(error))
            return
        if replica.residency == Residency.DROPPED:  # A late client may have handed it back.
            is_parked = any(pool[id].parked for id in replica.part_ids)
            replica.move_to(Residency.HOST if is_parked else Residency.DEVICE)
            log.info("read %s again from %s", replica, folder)
            daemon.catalog.changed(replica.name)
            daemon.digests.begin(replica)


async def _read_again(daemon: Daemon, replica: Replica) -> None:
    await daemon.digests.finish(replica.name)
    with _Rereading(daemon, replica) as reserved:
        try:
            if why := _why_not_readable(daemon, replica):
                raise SourceError(why)
            if package := replica.package:
                with _Rereading(daemon, replica) as first:
                    await _read(daemon, replica, package, first)
                    reserved.build_on(first.finished[0], package)
            seconds = await _read(daemon, replica, replica.reload, reserved)
            loaded = reserved.finished[0]
            if not await _is_the_same(daemon, replica, loaded):
                raise SourceError(f"{replica.source.path} has changed since it was read")
        except (SourceError, MismatchError) as error:
            if replica.residency == Residency.DROPPED:
                daemon.lose(replica, str(error))
            return
        if replica.residency == Residency.DROPPED:  # A late client may have handed it back.
            daemon.locks.remove(replica)
            # A new id, so that nobody hands the old memory back. A sleeper knows its start.
            replica.id = replica.id[:LINEAGE_BYTES] + os.urandom(16 - LINEAGE_BYTES)
            replica.digests = replica.saved = ()
            replica.loaded, replica.fill_seconds = loaded, seconds
            replica.move_to(Residency.DEVICE)
            log.info("read %s again in %.2f s", replica, seconds)
            daemon.catalog.changed(replica.name)
            daemon.digests.begin(replica)


async def _read(
    daemon: Daemon, replica: Replica, spec: ReloadSpec | None, into: Reservation
) -> float:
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
    files = [daemon.pool[file.id].fd for file in spec.files]
    async with daemon.loaders.run(job, files, spec.request.source.path, into) as run:
        return run.seconds


async def _is_the_same(daemon: Daemon, replica: Replica, loaded: jobs.LoadResult) -> bool:
    """A file's times may hide a write, so the content decides where its digest is known."""
    version = daemon.catalog.version(replica)
    if not version.digest:
        starts_alike = replica.loaded.starts in (b"", loaded.starts)
        return starts_alike and not _why_not_readable(daemon, replica)
    job = jobs.DigestContent(loaded.manifest, loaded.parts, background=False)
    fds = [daemon.pool[part.id].fd for part in loaded.parts]
    done = await daemon.digests.take(job, fds, replica.name)
    return version.matches(done.digests, inherits_files=replica.inherits_files)


def _layout(packed: bytes, kept: Sequence[int]) -> bytes:
    """The tensors' places, and the files whose parts are `kept`, numbered in that order."""
    manifest, numbers = MANIFEST.unpack(packed), {old: new for new, old in enumerate(kept)}
    files = tuple(
        dataclasses.replace(file, descriptor=numbers[file.descriptor])
        for file in manifest.files
        if file.descriptor in numbers
    )
    return MANIFEST.pack(dataclasses.replace(manifest, runners=(), files=files))
