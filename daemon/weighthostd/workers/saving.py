"""Writing behind what has no other copy, so that it outlasts the daemon and the machine.

The folder has a file for each part, named by the part's id, so versions share what is unchanged.
A version counts as saved once its files are synced, and its record has their digests. The folder
also has a synced copy of each such name's record. No request waits for any of this.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from weighthost._common import render
from weighthost.errors import LimitError, WeightHostError
from weighthostd.core import jobs
from weighthostd.core.pool import PoolEntry
from weighthostd.core.replicas import Replica, Residency, State
from weighthostd.state.daemon_state import OTHER_LOAD_SECONDS, DaemonState
from weighthostd.state.records import state_directory
from weighthostd.state.sources import has_left_its_source
from weighthostd.workers.loaders import Loaders

log = logging.getLogger(__name__)

# A new version's first clients get the machine to themselves for so long.
_PAUSE_SECONDS = 1.0
# A failed write is tried so often at once, and again after each pause for `_PATIENCE_SECONDS`.
# Then a replaced version is given up, and any other is tried after each `_RETRY_SECONDS`.
_ATTEMPTS, _PATIENCE_SECONDS, _RETRY_SECONDS = 3, 10.0, 30.0
# Small staged versions share a loader and a record, up to so many bytes and parts.
_BATCH_BYTES, _BATCH_PARTS = 256 << 20, 256
# For records and partly filled blocks. Old files must not go for a version that then does not fit.
_SPARE_BYTES = 1 << 20


class Saver:
    def __init__(self, state: DaemonState, loaders: Loaders) -> None:
        self._state, self._catalog, self._loaders = state, state.catalog, loaders
        self._folder = state.saved_records.directory
        # The versions that are being written, by their replicas, and the task that writes them.
        self._replicas: Sequence[Replica] = ()
        self._writing: asyncio.Task[None] | None = None
        self._patience = _PATIENCE_SECONDS
        # The names whose records in the folder may be out of date.
        self._outdated: set[str] = set()
        self._syncing, self._has_changed = asyncio.Lock(), asyncio.Event()
        state.on_record.append(self._outdated.add)
        state.on_change.append(self._changed)
        state.on_free.append(self._freed)

    async def write_versions(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_changed.wait(), _RETRY_SECONDS)
            await asyncio.sleep(_PAUSE_SECONDS)
            self._has_changed.clear()
            await self._write_due()

    async def write_records(self) -> None:
        """Apart from the weights, so that a rollback or an unload does not wait for those."""
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            with contextlib.suppress(OSError):  # A version's own write says what is wrong.
                await self._sync()

    async def finish(self) -> None:
        """For an orderly stop. Whatever has failed before gets another try."""
        self._patience = 0
        if self._writing:
            await asyncio.wait([self._writing])
        with contextlib.suppress(OSError):
            await self._sync()  # To notice files that were removed.
        for replica in self._catalog:
            replica.save_failed_at = 0
            if replica.in_memory and self.is_last_copy(replica):
                replica.for_disk = True
        await self._write_due()
        self._state.flush()
        try:
            await self._sync()
        except OSError as error:
            log.error("cannot write the records in %s: %s", self._folder, error.strerror)

    def is_last_copy(self, replica: Replica) -> bool:
        """As once a trainer has pruned its checkpoint. A configured model is loaded anew."""
        state = self._state
        if replica.name in state.settings.preloads or not state.can_save(replica):
            return False
        return has_left_its_source(replica, state.pool)

    def give_way(self, tier: str, name: str) -> bool:
        """Give up the name's versions that are in memory only to be written. False if none are."""
        versions = {r.version for r in self._spare(tier) if r.name == name}
        for replica in self._catalog.of(name, State.RETIRED):
            if replica.version in versions:
                replica.not_saved = "the next version needed its memory before it was written"
        if versions:
            self._catalog.changed(name)
        return bool(versions)

    async def await_room(self, tier: str) -> bool:
        """Wait until the versions that are in memory only to be written have gone, if any are."""
        spare = set(self._spare(tier))
        return bool(spare) and await self._state.until(
            lambda: spare.isdisjoint(self._spare(tier)), None, OTHER_LOAD_SECONDS
        )

    def _spare(self, tier: str) -> list[Replica]:
        retired = (r for r in self._catalog if r.state == State.RETIRED and r.tier == tier)
        return [r for r in retired if r.awaits_disk and not r.busy]

    async def settle(self) -> None:
        """Wait until no loader keeps alive what the pool has freed."""
        if self._writing and self._writing.cancelling():
            await asyncio.wait([self._writing])

    def _changed(self, name: str) -> None:
        self._has_changed.set()
        if any(r.state == State.UNLOADED or not r.in_memory for r in self._replicas):
            self._cancel()

    def _freed(self, entry: PoolEntry) -> None:
        if any(entry.part.id in replica.part_ids for replica in self._replicas):
            self._cancel()  # A parked version starts again, from host memory.

    def _cancel(self) -> None:
        if self._writing and not self._writing.cancelling():
            self._writing.cancel()

    async def _write_due(self) -> None:
        """As many versions as are due now, though newer ones take their turns. Names alternate."""
        due = {(r.name, r.version) for r in self._catalog if _is_due(r)}
        turns = Counter(name for name, _ in due)
        while turns:
            for name in turns:
                self._writing = asyncio.create_task(self._save_next(name))
                await asyncio.wait([self._writing])
            still_due = {r.name for r in self._catalog if _is_due(r)}
            turns = Counter({name: turns[name] - 1 for name in still_due if turns[name] > 1})

    async def _save_next(self, name: str) -> None:
        due = sorted(filter(_is_due, self._catalog.of(name)), key=_rank)
        if not due:
            return
        replicas = self._replicas = _batch(due)
        first = [r for r in replicas if r.version == due[0].version]
        for replica in replicas:
            replica.is_being_saved = True
        try:
            for _ in range(_ATTEMPTS - 1):
                with contextlib.suppress(WeightHostError, OSError):
                    return await self._write(replicas)
            for replica in replicas:
                replica.saved = ()
            await self._write(first)  # It may fit alone.
        except (WeightHostError, OSError) as error:
            self._note_failure(first, error)
        finally:
            for replica in replicas:
                replica.is_being_saved = False
            self._replicas = ()
            self._catalog.changed(name)

    def _note_failure(self, replicas: Sequence[Replica], error: Exception) -> None:
        """A cause that passes, such as a lack of file descriptors, must not cost the only copy."""
        first, now = replicas[0], time.time()
        if not first.save_failed_at:
            log.error("%s is not on disk, so a restart may lose it: %s", first, error)
        since = first.save_failed_at or now
        lasts = first.not_saved or isinstance(error, LimitError) or now - since >= self._patience
        for replica in replicas:
            replica.saved, replica.save_failed_at = (), now if lasts else since
            if lasts:
                replica.not_saved = render.plain(str(error))

    async def _write(self, replicas: Sequence[Replica]) -> None:
        await asyncio.to_thread(state_directory, str(self._folder))
        with contextlib.suppress(OSError):  # `_make_room` says more of a full disk.
            await self._sync()
        self._make_room(replicas)
        await self._sync()
        saved = (r for r in self._catalog if r.saved)
        digests = {id: d for r in saved for id, d in zip(r.part_ids, r.saved, strict=True)}
        for gpu_uuid in {r.loaded.gpu_uuid for r in replicas}:
            ids = {id for r in replicas if r.loaded.gpu_uuid == gpu_uuid for id in r.part_ids}
            if new := [self._state.pool[id] for id in ids if id not in digests]:
                parts = (
                    dataclasses.replace(e.part, kind="memfd" if e.parked else e.part.kind)
                    for e in new
                )
                job = jobs.Save(str(self._folder), gpu_uuid, tuple(parts))
                async with self._loaders.run(job, [e.fd for e in new], replicas[0].name) as run:
                    digests.update(zip((e.part.id for e in new), run.done.digests, strict=True))
        for replica in replicas:
            replica.saved, replica.not_saved = tuple(digests[id] for id in replica.part_ids), ""
        self._state.write(replicas[0].name)
        await self._sync()
        for replica in replicas:
            replica.save_failed_at = 0
        for version in sorted({r.version for r in replicas}):
            log.info("wrote %s@%d to %s", replicas[0].name, version, self._folder)

    def _make_room(self, replicas: Sequence[Replica]) -> None:
        """Fit the disk and `state_limit`, if need be by giving up the name's old versions."""
        disk, saved = shutil.disk_usage(self._folder), [r for r in self._catalog if r.saved]
        room = max(0, _size(saved) + disk.free - _SPARE_BYTES)
        limit = min(room, self._state.settings.state_limit.of(disk.total))
        rank = max(_rank(replicas[0]), _OLD)
        old = [r for r in saved if r.name == replicas[0].name and _rank(r) > rank]
        needed = _size([*replicas, *(r for r in saved if r not in old)])
        if needed > limit:
            why, remedy = "state_limit allows", "raise that"
            if limit == room:
                why, remedy = "its disk is full at", "make room there"
            raise LimitError(
                f"{self._folder} would hold {render.size(needed)}, and {why} "
                f"{render.size(limit)}; {remedy}, or unload other models"
            )
        for version in sorted({r.version for r in old}):
            if _size([*replicas, *(r for r in saved if r.saved)]) > limit:
                for replica in old:
                    if replica.version == version:
                        self.forget(replica, "a later version needed the room on disk")

    def forget(self, replica: Replica, why: str) -> None:
        """Give up the replica's files. It is written again if it is in memory, and not replaced."""
        log.warning("%s is no longer on disk: %s", replica, why)
        replica.saved, replica.not_saved = (), why
        if replica.residency == Residency.DROPPED and not replica.reload:
            self._state.lose(replica, why)
        else:
            self._catalog.changed(replica.name)

    async def _sync(self) -> None:
        """Bring the folder's records up to date, and then remove the files that none needs."""
        # Shielded, since a thread cannot be cancelled, and the next must not overtake it.
        task = asyncio.create_task(self._sync_in_turn())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        await asyncio.shield(task)

    async def _sync_in_turn(self) -> None:
        async with self._syncing:
            kept = [r for r in self._catalog if r.for_disk and r.state != State.UNLOADED]
            saved, names = [r for r in kept if r.saved], {r.name for r in kept}
            records = {name: self._state.record_of(name) for name in self._outdated & names}
            removed = self._outdated - names
            if not (records or removed or saved):
                return
            self._outdated.clear()
            needed = {id.hex() for r in (*saved, *self._replicas) for id in r.part_ids}
            try:
                found = await asyncio.to_thread(self._update_folder, records, removed, needed)
            except OSError:
                self._outdated.update(removed, records)
                raise
            for replica in saved:
                if replica in self._catalog and any(i.hex() not in found for i in replica.part_ids):
                    self.forget(replica, f"its files in {self._folder} were removed")

    def _update_folder(
        self, records: Mapping[str, bytes], removed: Iterable[str], needed: set[str]
    ) -> set[str]:
        """Runs on a thread, since the disk may be busy. Returns the names of the files."""
        for name in removed:
            self._state.saved_records.remove(name)
        try:
            for name, record in records.items():
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                self._state.saved_records.write(name, record)
        finally:  # A full disk has room for the records only afterwards.
            found: set[str] = set()
            with contextlib.suppress(FileNotFoundError):
                found.update(name for name in os.listdir(self._folder) if "." not in name)
            for name in found - needed:
                (self._folder / name).unlink(missing_ok=True)
        return found


def _batch(due: Sequence[Replica]) -> list[Replica]:
    """The replicas of the first version and, if that is staged, of further staged ones."""
    batch: list[Replica] = []
    size = parts = 0
    for _, group in itertools.groupby(due, lambda replica: replica.version):
        replicas = list(group)
        size, parts = size + _size(replicas), parts + sum(len(r.part_ids) for r in replicas)
        is_small = size <= _BATCH_BYTES and parts <= _BATCH_PARTS
        if batch and not (is_small and batch[0].state == replicas[0].state == State.STAGED):
            break
        batch += replicas
    return batch


def _is_due(replica: Replica) -> bool:
    if not replica.for_disk or replica.saved or replica.state == State.UNLOADED:
        return False
    if replica.not_saved and (_rank(replica) > _OLD or _has_just_failed(replica)):
        return False
    return all(each.in_memory for each in replica.shards)


def _has_just_failed(replica: Replica) -> bool:
    return time.time() - replica.save_failed_at < _RETRY_SECONDS


# The ranks of replaced versions are above this one.
_OLD = 1, 0


def _rank(replica: Replica) -> tuple[int, int]:
    """The current version is written first, then the staged ones, and the newest of each."""
    return {State.CURRENT: 0, State.STAGED: 1}.get(replica.state, 2), -replica.version


def _size(replicas: Iterable[Replica]) -> int:
    return sum({part.id: part.size for r in replicas for part in r.loaded.parts}.values())
