"""Taking segments off a device and putting them back. The evictor chooses which, and when."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from weighthostd.core import eviction
from weighthostd.core.eviction import size_of, users_of
from weighthostd.core.jobs import Exchange
from weighthostd.core.pool import PARKED, PoolEntry
from weighthostd.core.replicas import Replica, Residency
from weighthostd.memory.budgets import Budgets
from weighthostd.memory.host_copies import HostCopies
from weighthostd.state.daemon_state import DaemonState
from weighthostd.state.sources import why_not_readable
from weighthostd.workers.digests import Digests
from weighthostd.workers.loader_pool import Run
from weighthostd.workers.mover import Mover

log = logging.getLogger(__name__)

Segments = Sequence[PoolEntry]


@dataclass
class Departures:
    """What one request sends away from `tier`. `returning` bytes leave host memory in exchange."""

    tier: str
    returning: int = 0
    # Segments whose copy has failed, and that can only be dropped now.
    failed: set[PoolEntry] = field(default_factory=set)
    chosen: dict[PoolEntry, None] = field(default_factory=dict)
    replicas: list[Replica] = field(default_factory=list)

    @property
    def to_copy(self) -> list[PoolEntry]:
        """A segment may have been unloaded or dropped since it was chosen."""
        return [entry for entry in self.chosen if entry.users and not entry.parked]


class Parker:
    def __init__(
        self, state: DaemonState, budgets: Budgets, mover: Mover, digests: Digests
    ) -> None:
        self._state, self._catalog, self._pool = state, state.catalog, state.pool
        self._budgets, self._mover, self._digests = budgets, mover, digests
        self.host_copies = HostCopies(state, budgets, mover)

    def can_go(self, segments: Segments, departures: Departures) -> bool:
        return self._can_park(segments, departures) or not self.why_not_dropped(segments)

    def why_not_dropped(self, segments: Segments) -> str | None:
        reasons = (why_not_readable(r, self._pool) for r in users_of(segments))
        return next(filter(None, reasons), None)

    def send_away(self, segments: Segments, departures: Departures) -> None:
        """For segments that can go. Those that have to be copied wait for `exchange`."""
        if not self._can_park(segments, departures):
            self._drop(segments)
            return
        while self._host_excess(segments, departures) and (spare := self._spare(segments)):
            self._drop(spare[0])
        # At once, so that from now on an attach waits its turn and no load reuses the segments.
        for replica in users_of(segments):
            replica.move_to(Residency.HOST)
            departures.replicas.append(replica)
        for entry in segments:
            if entry.users and not self.host_copies.park(entry):
                departures.chosen[entry] = None

    async def exchange(self, departures: Departures, replica: Replica | None) -> None:
        """Finish the departures, and meanwhile unpark `replica`, for which room is reserved."""
        try:
            self.host_copies.trim(size_of(departures.to_copy) - departures.returning)
            self.host_copies.yield_to(size_of(departures.to_copy))
            await self._settle()
            back = [entry for entry in self._pool.of(replica) if entry.parked]
            if departures.to_copy or back:
                await self._copy(departures.to_copy, back, replica)
        except BaseException:
            departures.failed.update(departures.to_copy)
            raise
        finally:
            self.end(departures)

    def end(self, departures: Departures) -> None:
        """Whatever has not been copied by now stays on its device."""
        self.host_copies.trim()
        self.update_residency(departures.replicas)
        if parked := [str(r) for r in departures.replicas if r.residency == Residency.HOST]:
            log.info("parked %s in host memory", ", ".join(dict.fromkeys(parked)))
        departures.chosen, departures.replicas = {}, []

    def update_residency(self, replicas: Sequence[Replica]) -> None:
        for replica in replicas:
            if replica.residency == Residency.HOST and not any(
                entry.parked for entry in self._pool.of(replica)
            ):
                replica.move_to(Residency.DEVICE)

    async def _settle(self) -> None:
        """Wait until the digest loaders and systemd have closed what the pool has freed."""
        await self._digests.settle()
        await self._state.notifier.barrier()

    async def _copy(self, out: Segments, back: Segments, replica: Replica | None) -> None:
        async def parked(index: int, fd: int) -> None:
            if out[index].users:
                self._state.move(out[index], os.dup(fd))
                await self._settle()
            else:
                self._mover.unpin(out[index].part.id)

        tier = [*out, *back][0].gpu_uuid
        assert tier is not None
        job = Exchange(
            replica.name if replica else ", ".join(r.name for r in users_of(out)),
            tier,
            tuple(dataclasses.replace(entry.part, samples=b"") for entry in out),
            tuple(dataclasses.replace(entry.part, samples=b"") for entry in back),
            room=size_of(back) - self._budgets.excess(tier, self._budgets.loader_bytes(tier)),
        )
        with Run(job, [entry.fd for entry in (*out, *back)], job.name) as run:
            await self._mover.exchange(run, parked)
            for entry, fd in zip(back, run.received, strict=True):
                if entry.users:
                    self.host_copies.unpark(entry, fd)
                else:
                    self._mover.unpin(entry.part.id)
        self.update_residency(users_of(back))
        if replica:
            replica.fill_seconds = run.seconds
            log.info("brought %s back in %.2f s", replica, replica.fill_seconds)
            self._catalog.changed(replica.name)

    def _host_excess(self, segments: Segments, departures: Departures) -> int:
        # The returning model's room counts as free, or two full budgets would trap it there.
        more = size_of(segments) + size_of(departures.to_copy) - departures.returning
        return self._budgets.excess(PARKED, more)

    def _can_park(self, segments: Segments, departures: Departures) -> bool:
        if any(e.part.kind != "vmm" or e.parked or e in departures.failed for e in segments):
            return False
        excess = self._host_excess(segments, departures)
        return not excess or excess <= sum(map(size_of, self._spare(segments)))

    def _spare(self, segments: Segments) -> list[list[PoolEntry]]:
        """The parked segments that may be dropped to make room for these, in that order.

        A sleeping client wakes fastest from host memory, so its model stays if there is a choice.
        """
        groups = eviction.candidates(self._catalog, self._pool, PARKED)
        groups = sorted((g for g in groups if not self.why_not_dropped(g)), key=_has_sleepers)
        if _has_sleepers(segments) or self.why_not_dropped(segments):
            return groups
        return [group for group in groups if not _has_sleepers(group)]

    def _drop(self, segments: Segments) -> None:
        for replica in users_of(segments):
            replica.move_to(Residency.DROPPED)
            log.info("parked %s, to be read again from %s", replica, replica.source.path)
            self._catalog.changed(replica.name)


def _has_sleepers(segments: Segments) -> bool:
    return any(replica.slept_on for replica in users_of(segments))
