"""After a restart: taking the same memory over again, from systemd's store or from clients."""

import asyncio
import logging
import os
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from weighthost._protocol import messages
from weighthost.errors import AccessDeniedError, ModelNotFoundError, ProtocolError
from weighthostd.core import jobs
from weighthostd.core.pool import PoolEntry
from weighthostd.core.replicas import Replica, Residency, State
from weighthostd.state import sources
from weighthostd.state.daemon_state import DaemonState, stored_name
from weighthostd.state.records import Record, state_directory
from weighthostd.state.sources import sealed_size
from weighthostd.workers.digests import Digests

log = logging.getLogger(__name__)


# For clients that live but do not come: stopped ones, or those of a library that never does.
GRACE_SECONDS = 30.0
# Running clients find a new daemon well within this time.
_RETURN_SECONDS = 1.0
# Between two looks at up to 50 locks. More take longer, so many models do not keep the daemon busy.
_POLL_SECONDS = 0.05

# Beyond any real count, and far enough from the limit of a number on the wire.
_MOST_VERSIONS = 10**15


_NOBODY = "the daemon restarted, and no client handed it back"
_NO_FILES = "the daemon restarted, and cannot open its files again"
_IPC = "the daemon restarted, and ipc segments cannot be taken back"


class Recovery:
    def __init__(self, state: DaemonState, digests: Digests) -> None:
        self._state, self._digests = state, digests
        # The replicas whose clients have yet to come, and why each is lost if none brings it.
        self._awaited: dict[Replica, str] = {}
        # By part: the replicas that lack it, and may be whole once a client has handed it back.
        self._lacking: dict[bytes, weakref.WeakSet[Replica]] = defaultdict(weakref.WeakSet)
        self._checking = asyncio.Lock()
        self._began = 0.0

    def restore(self) -> None:
        state, stored = self._state, dict[str, int]()
        for name, fd in state.notifier.stored:
            if stored.setdefault(name, fd) != fd:
                os.close(fd)
        # After a reboot, only the records beside the saved weights may be left.
        if os.path.lexists(state.saved_records.directory):
            state_directory(str(state.saved_records.directory))
        saved = {record.name: record for record in state.saved_records.read()}
        found = [*saved.values(), *state.records.read()]
        found.sort(key=lambda record: (record.last_version, record.serial))
        records = {record.name: record for record in found}.values()
        state.serial = max((record.serial for record in found), default=0)
        state.catalog.last_version.update(state.ledger.numbers)
        for record in records:
            self._restore(record, stored)
        for name, fd in stored.items():
            state.notifier.remove(name)
            os.close(fd)

        replicas = list(state.catalog)
        for replica in replicas:
            self._reopen_files(replica)
            if self._is_whole(replica):
                log.info("took %s over from systemd's store", replica)
            else:
                for id in replica.part_ids:
                    self._lacking[id].add(replica)
            if replica.loaded.handles != "ipc" and state.locks.has_earlier_clients(replica):
                replica.awaited += 1
                self._awaited[replica] = _NOBODY
        for replica in replicas:
            if replica.residency == Residency.DROPPED and not replica.can_be_read:
                state.lose(replica, replica.reason or _NO_FILES)
            elif replica.recovering and not replica.awaited and replica in state.catalog:
                on_ipc = replica.loaded.handles == "ipc"
                self._give_up(replica, replica.reason or (_IPC if on_ipc else _NOBODY))
        for record in records:
            if record.copies or record.name in saved:
                state.catalog.changed(record.name)
        self._began = time.monotonic()

    def _restore(self, record: Record, stored: dict[str, int]) -> None:
        state, name = self._state, record.name
        replicas = [each.replica(name) for each in record.copies]
        last = state.catalog.last_version
        last[name] = max(record.last_version, last.get(name, 0))
        state.catalog.restore(name, record.history, replicas)
        if record.configured:
            state.configured[name] = record.configured
        if record.fell_back:
            state.fell_back[name] = record.fell_back
        for replica in replicas:
            version = state.catalog.version(replica)
            replica.for_disk = bool(replica.saved) or state.is_for_disk(replica, version)
            self._take_stored(replica, stored)

    def _take_stored(self, replica: Replica, stored: dict[str, int]) -> None:
        pool = self._state.pool
        parts = [part for part in replica.loaded.parts if replica.recovering or part.kind == "file"]
        for part in parts + [file.part for file in replica.source_files]:
            for parked in (False, True):
                name = stored_name(part.id, parked=parked)
                if pool.get(part.id) is None and name in stored:
                    pool.add(PoolEntry(part, replica.loaded.gpu_uuid, stored.pop(name), parked))
            pool.hold(replica, [part.id])

    def _reopen_files(self, replica: Replica) -> None:
        pool = self._state.pool
        for file in replica.source_files:
            if pool.get(file.id) is None and (fd := sources.reopen(file)) is not None:
                self._state.take(replica, [file.part], None, [fd])
                os.close(fd)
            pool.hold(replica, [file.id])
        if not all(pool.get(file.id) for file in replica.source_files):
            replica.reload = replica.package = None

    def _give_up(self, replica: Replica, reason: str) -> None:
        """The replica's memory has gone. Its files may still bring it back."""
        if not replica.can_be_read or (replica.transient and not replica.slept_on):
            if not (replica.source.published or replica.reason):
                reason += f", and cannot be sure that {replica.source.path} is the same file"
            self._state.lose(replica, reason)
            return
        log.info("%s is to be read again", replica)
        replica.move_to(Residency.DROPPED)
        replica.displaced = True
        self._state.catalog.changed(replica.name)

    def _is_whole(self, replica: Replica) -> bool:
        """Whether the replica was waiting for its parts and now has them. If so, it is back."""
        entries = [self._state.pool.get(id) for id in replica.part_ids]
        if replica.residency not in (Residency.RECOVERING, Residency.LOST) or not all(entries):
            return False
        parked = any(each and each.parked for each in entries)
        replica.move_to(Residency.HOST if parked else Residency.DEVICE)
        return True

    async def await_clients(self) -> None:
        end = time.monotonic() + GRACE_SECONDS
        while self._awaited:
            await asyncio.sleep(_POLL_SECONDS * max(1, len(self._awaited) / 50))
            late = time.monotonic() >= end and not self._checking.locked()
            self.look(list(self._awaited), give_up=late)

    async def await_followers(self, name: str) -> None:
        """An update is not over until its followers know, and some may still be reconnecting."""
        if (left := self._began + _RETURN_SECONDS - time.monotonic()) > 0:
            await self._state.until(lambda: all(r.name != name for r in self._awaited), name, left)

    async def await_sleepers(self) -> None:
        """A sleeper holds no liveness lock, so only time can tell that it will not come."""
        if replicas := [r for r in self._state.catalog if r.expects_sleepers]:
            await asyncio.sleep(GRACE_SECONDS)
            for replica in replicas:
                replica.expects_sleepers = False
                self._state.catalog.changed(replica.name)

    def look(self, replicas: Iterable[Replica], *, give_up: bool = False) -> None:
        """Stop waiting for those replicas whose earlier clients have all come or gone."""
        state = self._state
        for replica in filter(self._awaited.__contains__, replicas):
            if give_up or not state.locks.has_earlier_clients(replica):
                reason = self._awaited.pop(replica)
                replica.awaited -= 1
                if replica.recovering:
                    self._give_up(replica, reason)
                else:
                    state.catalog.changed(replica.name)

    async def resume(
        self, request: messages.Resume, fds: Sequence[int], trusts: Callable[[str], bool]
    ) -> Replica:
        """The replica that a client still holds, taken back from that client if need be."""
        catalog = self._state.catalog
        trusted = trusts(request.name) and catalog.builder_of(request.name) is None
        if trusted and catalog.last_version.get(request.name, 0) < request.version < _MOST_VERSIONS:
            catalog.last_version[request.name] = request.version  # Its record has been lost.
            catalog.changed(request.name)
        replica = self._replica_of(request)
        if replica.in_memory:
            return replica
        if replica.loaded.handles == "ipc":
            raise ModelNotFoundError(f"{replica} is lost: {replica.reason or _IPC}")
        if len(fds) != len(replica.loaded.parts):
            raise ProtocolError(f"{replica} has {len(replica.loaded.parts)} parts")
        for part, fd in zip(replica.loaded.parts, fds, strict=True):
            if part.kind != "vmm" and sealed_size(fd) != part.size:
                raise ProtocolError(f"what was handed back for {replica} has another size")
        # The parts would go to every replica that lacks them, and a build's may be another's too.
        lacking = (other for id in replica.part_ids for other in self._lacking.get(id, ()))
        if not all(trusts(each.name) for each in (replica, *lacking)):
            async with self._checking:
                if not self._replica_of(request).in_memory:
                    await self._check(replica, fds)
        if not self._replica_of(request).in_memory:
            self._take_back(replica, fds)
        return replica

    def _take_back(self, replica: Replica, fds: Sequence[int]) -> None:
        catalog = self._state.catalog
        self._state.take(replica, replica.loaded.parts, replica.loaded.gpu_uuid, fds)
        if replica.residency == Residency.DROPPED:
            replica.move_to(Residency.DEVICE)
        others = [other for id in replica.part_ids for other in self._lacking.get(id, ())]
        # Until its lease is granted, an old version would otherwise be let go again at once.
        replica.awaited += 1
        for each in dict.fromkeys([replica, *others]):
            if each in catalog and (self._is_whole(each) or each is replica):
                log.info("took %s back from a client", each)
                catalog.changed(each.name)
        replica.awaited -= 1

    def _replica_of(self, request: messages.Resume) -> Replica:
        for replica in self._state.catalog.of(request.name):
            if replica.id == request.copy and replica.state != State.RETIRED:
                return replica
        raise ModelNotFoundError(f"this daemon does not know that version of {request.name}")

    async def _check(self, replica: Replica, fds: Sequence[int]) -> None:
        why = "its digests had not been recorded"
        if replica.digests:
            job = jobs.Digest(replica.loaded.gpu_uuid, replica.loaded.parts)
            if (await self._digests.take(job, fds, replica.name)).digests == replica.digests:
                return
            why = "its bytes were not those recorded"
        why = f"a client without the right to load handed it back, and {why}"
        if replica in self._awaited:
            self._awaited[replica] = f"the daemon restarted; {why}"
        raise AccessDeniedError(f"{replica} is not taken back: {why}")
