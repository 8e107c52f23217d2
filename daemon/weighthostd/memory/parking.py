"""Taking idle models off a device, and moving segments between a GPU and host memory.

The loader that moves them is not the one that reads files. So a load may wait for it, and a bad
file cannot cost it the host copies that it keeps pinned.
"""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Sequence

from weighthost._common import host_memory
from weighthost._protocol import messages
from weighthost.errors import WeightHostError
from weighthostd.core import eviction, jobs
from weighthostd.core.eviction import size_of, users_of
from weighthostd.core.pool import PARKED, PoolEntry
from weighthostd.core.replicas import Replica, Residency
from weighthostd.memory.budgets import Budgets
from weighthostd.memory.builds import BuildCache
from weighthostd.state.daemon_state import DaemonState
from weighthostd.state.sources import why_not_readable
from weighthostd.workers.digests import Digests
from weighthostd.workers.loaders import Answer, Loaders, Run
from weighthostd.workers.saving import Saver
from weighthostd.workers.subprocesses import Reply

log = logging.getLogger(__name__)

Segments = Sequence[PoolEntry]


class Mover:
    """An unparked segment keeps its host copy, so that parking it again copies nothing.

    Those copies take what parked models leave of `budget.parked`, and a restart forgets them.
    """

    def __init__(
        self, state: DaemonState, budgets: Budgets, loaders: Loaders, digests: Digests, saver: Saver
    ) -> None:
        self._state, self._budgets, self._loaders, self._digests = state, budgets, loaders, digests
        self._saver = saver
        self._copies: dict[PoolEntry, int] = {}
        # The parts whose host copies the daemon has closed, and the loader may still have mapped.
        self._closed: set[bytes] = set()
        self.unpinning: asyncio.Task[None] | None = None
        self._copying: asyncio.Task[None] | None = None
        state.on_free.append(self._freed)

    @property
    def kept_bytes(self) -> int:
        return size_of(self._copies)

    def has_copy(self, entry: PoolEntry) -> bool:
        return entry in self._copies

    def first_to_go(self, segments: Segments, tier: str, size: int) -> list[PoolEntry]:
        """Enough segments for `size` bytes and the loaders. Those with a host copy go for free."""
        size += self._loaders.expected_context_bytes(tier)
        chosen = []
        for entry in sorted(segments, key=lambda each: each not in self._copies):
            if size > 0:
                chosen.append(entry)
                size -= entry.part.size
        return chosen

    def park_at_once(self, entry: PoolEntry) -> None:
        """Park the segment if it has a host copy."""
        if entry in self._copies:
            self._state.move(entry, self._copies.pop(entry))

    def trim(self, more: int = 0) -> None:
        """Close host copies until `more` bytes fit into the budget for parked models."""
        self._close(self._budgets.excess(PARKED, self.kept_bytes + more))

    def yield_to(self, size: int) -> bool:
        """Close host copies until the host has `size` bytes free. Returns whether it closed any."""
        return bool(self._copies) and self._close(size - host_memory.available_bytes())

    async def settle(self) -> None:
        """Wait until the loaders and systemd have closed what the pool has freed."""
        if self._copying:
            await asyncio.wait([self._copying])
        await self._digests.settle()
        await self._saver.settle()
        await self._state.notifier.barrier()

    async def exchange(self, name: str, out: list[PoolEntry], back: list[PoolEntry]) -> float:
        """Park `out`, and meanwhile unpark `back`. Returns the seconds that the copying took."""

        async def on_parked(message: jobs.Message) -> Reply:
            assert isinstance(message, jobs.Parked)
            entry = out[message.index]
            if entry.users:
                self._state.move(entry, os.dup(*run.received))
                await self.settle()
            else:
                self._unpin(entry)
            return messages.Reserved(), []

        with self._prepare(name, out, back) as run:
            await self._do(run, on_parked)
            for entry, fd in zip(back, run.received, strict=True):
                if entry.users:
                    self._copies[entry] = os.dup(entry.fd)
                    self._state.move(entry, os.dup(fd))
                else:
                    self._unpin(entry)
        return run.seconds

    async def copy(self, entry: PoolEntry) -> None:
        """Give a segment a host copy, and leave it on its GPU. No exchange may be under way."""

        async def on_copied(message: jobs.Message) -> Reply:
            if entry.users:
                self._copies[entry] = os.dup(*run.received)
            else:
                self._unpin(entry)
            return messages.Reserved(), []

        with self._prepare("a host copy", [entry], []) as run:
            self._copying = asyncio.create_task(self._do(run, on_copied))
            try:
                await self._copying
            finally:
                self._copying = None

    def _prepare(self, name: str, out: Segments, back: Segments) -> Run:
        tier = [*out, *back][0].gpu_uuid
        assert tier is not None
        job = jobs.Exchange(
            name,
            tier,
            tuple(dataclasses.replace(entry.part, samples=b"") for entry in out),
            tuple(dataclasses.replace(entry.part, samples=b"") for entry in back),
            room=size_of(back) - self._budgets.excess(tier, self._loaders.context_bytes(tier)),
            in_turns=_has_sleepers(back),
        )
        return Run(job, [entry.fd for entry in (*out, *back)], name)

    async def _do(self, run: Run, answer: Answer) -> None:
        job, loaders = run.job, self._loaders
        assert isinstance(job, jobs.Exchange)
        async with loaders.turns[jobs.Exchange].take():
            await loaders.settle([jobs.Exchange])
            run.job = dataclasses.replace(job, unpin=self._take_closed())
            loaders.release(await loaders.do(run, answer))
            if not job.back:  # A client that gets its model back need not wait for a loader's exit.
                await loaders.settle([jobs.Exchange])

    def _close(self, size: int) -> bool:
        # The newest first, since the model that was used longest ago is the next to be parked.
        before = len(self._copies)
        while self._copies and size > 0:
            entry, fd = self._copies.popitem()
            os.close(fd)
            self._unpin(entry)
            size -= entry.part.size
        return len(self._copies) < before

    def _freed(self, entry: PoolEntry) -> None:
        if entry in self._copies:
            os.close(self._copies.pop(entry))
            self._unpin(entry)
        elif entry.parked and self._state.pool.get(entry.part.id) is None:
            self._unpin(entry)

    def _unpin(self, entry: PoolEntry) -> None:
        if self.has_loader():
            self._closed.add(entry.part.id)
            self.unpinning = self.unpinning or asyncio.create_task(self._tell_of_closed())

    def has_loader(self) -> bool:
        return any(loader.kind is jobs.Exchange for loader in self._loaders.live)

    def _take_closed(self) -> tuple[bytes, ...]:
        closed, self._closed = self._closed, set()
        return tuple(closed)

    async def _tell_of_closed(self) -> None:
        loaders = self._loaders
        async with loaders.turns[jobs.Exchange].take():
            try:
                while self._closed and self.has_loader():
                    job = jobs.Exchange("", None, unpin=self._take_closed())
                    loaders.release(await loaders.do(Run(job, [], "freed segments")))
                    await loaders.settle([jobs.Exchange])
            except WeightHostError as error:
                log.warning("%s", error)
            finally:
                # Whatever is left was pinned by a loader that has gone.
                self._closed.clear()
                self.unpinning = None


class Departures:
    """What one request sends away from `tier`, to make room for `size` bytes within the budget."""

    def __init__(
        self,
        state: DaemonState,
        budgets: Budgets,
        loaders: Loaders,
        mover: Mover,
        builds: BuildCache,
        tier: str,
    ) -> None:
        self._state, self._budgets, self._loaders, self._mover = state, budgets, loaders, mover
        self._builds, self._tier = builds, tier
        self.size = 0
        # So many bytes leave host memory in exchange.
        self.returning = 0
        # The most that the tier may hold, in place of the budget.
        self.goal: int | None = None
        # Segments whose copy has failed, and that can only be dropped now.
        self.failed: set[PoolEntry] = set()
        self._chosen: dict[PoolEntry, None] = {}
        self._replicas: dict[Replica, None] = {}

    def excess(self, more: int = 0) -> int:
        if self.goal is not None:  # No model is parked for a loader's context, but the loader goes.
            return max(0, self._state.pool.usage[self._tier] - self.goal)
        return self._budgets.excess(self._tier, self.size + more)

    def should_park_for_loaders(self) -> bool:
        """The warm loaders' contexts count against a budget, but no request fails for them."""
        wanted = self.excess(self._loaders.context_bytes(self._tier))
        return wanted > size_of(self._to_copy) and not self._lacking(wanted)

    async def make_room(self, replica: Replica | None = None) -> int:
        """Send idle models away, and unpark `replica`. If too few can go, return the lack.

        Of the last model, only as many segments go to host memory as the room needs.
        """
        while True:
            self._builds.give_way(self._tier, lambda: self.excess() > size_of(self._to_copy))
            if lacking := self._lacking(self.excess()):
                # Several models could each be parked, but host memory has no room for them all.
                self._end()
                return lacking
            if self.excess() <= size_of(self._to_copy) and not self.should_park_for_loaders():
                await self.exchange(replica)
                return 0
            group = next(self._groups())
            some = self._mover.first_to_go(
                group, self._tier, self.excess() - size_of(self._to_copy)
            )
            self.send_away(some if self._can_park(some) else group)

    def can_go(self, segments: Segments) -> bool:
        return self._can_park(segments) or not self.why_not_dropped(segments)

    def why_not_dropped(self, segments: Segments) -> str | None:
        reasons = (why_not_readable(r, self._state.pool) for r in users_of(segments))
        return next(filter(None, reasons), None)

    def send_away(self, segments: Segments) -> None:
        """For segments that can go. Those that have to be copied wait for `exchange`."""
        if not self._can_park(segments):
            self._drop(segments)
            return
        while self._host_excess(segments) and (spare := self._spare(segments)):
            self._drop(spare[0])
        # At once, so that from now on an attach waits its turn and no load reuses the segments.
        for replica in users_of(segments):
            replica.move_to(Residency.HOST)
            self._replicas[replica] = None
        for entry in segments:
            self._mover.park_at_once(entry)
            self._chosen[entry] = None

    async def exchange(self, replica: Replica | None = None) -> None:
        """Finish the departures, and meanwhile unpark `replica`.

        If a segment cannot be copied out, the next try drops it, or takes another.
        """
        failed, mover = len(self.failed), self._mover
        self._budgets.reserved[self._tier] += self.size
        try:
            mover.trim(size_of(self._to_copy) - self.returning)
            mover.yield_to(size_of(self._to_copy))
            await mover.settle()
            out, back = self._to_copy, [e for e in self._state.pool.of(replica) if e.parked]
            if replica and (out or back):
                replica.fill_seconds = await mover.exchange(replica.name, out, back)
                update_residency(self._state, users_of(back))
                log.info("brought %s back in %.2f s", replica, replica.fill_seconds)
                self._state.catalog.changed(replica.name)
            elif out:
                await mover.exchange(", ".join(r.name for r in users_of(out)), out, [])
        except WeightHostError as error:
            self.failed.update(self._to_copy)
            if replica and len(self.failed) == failed:
                raise
            log.warning("cannot park in host memory: %s", error)
        finally:
            self._end()
            self._budgets.reserved[self._tier] -= self.size

    @property
    def _to_copy(self) -> list[PoolEntry]:
        """A segment may have been unloaded or dropped since it was chosen."""
        return [entry for entry in self._chosen if entry.users and not entry.parked]

    def _groups(self) -> Iterator[list[PoolEntry]]:
        """What can leave, in the order in which it should."""
        for group in eviction.candidates(self._state.catalog, self._state.pool, self._tier):
            if (rest := [each for each in group if each not in self._chosen]) and self.can_go(rest):
                yield rest

    def _lacking(self, excess: int) -> int:
        """How much of the excess would be left if every idle model went."""
        excess -= size_of(self._to_copy)
        groups = self._groups()
        while excess > 0 and (group := next(groups, None)):
            excess -= size_of(group)
        return max(0, excess)

    def _end(self) -> None:
        """Whatever has not been copied by now stays on its device."""
        self._mover.trim()
        update_residency(self._state, self._replicas)
        if parked := [str(r) for r in self._replicas if r.residency == Residency.HOST]:
            log.info("parked %s in host memory", ", ".join(parked))
        self._chosen, self._replicas = {}, {}

    def _host_excess(self, segments: Segments) -> int:
        # The returning model's room counts as free, or two full budgets would trap it there.
        more = size_of(segments) + size_of(self._to_copy) - self.returning
        return self._budgets.excess(PARKED, more)

    def _can_park(self, segments: Segments) -> bool:
        if any(e.part.kind != "vmm" or e.parked or e in self.failed for e in segments):
            return False
        excess = self._host_excess(segments)
        return not excess or excess <= sum(map(size_of, self._spare(segments)))

    def _spare(self, segments: Segments) -> list[list[PoolEntry]]:
        """The parked segments that may be dropped to make room for these, in that order.

        A sleeping client wakes fastest from host memory, so its model stays if there is a choice.
        """
        groups = eviction.candidates(self._state.catalog, self._state.pool, PARKED)
        groups = sorted((g for g in groups if not self.why_not_dropped(g)), key=_has_sleepers)
        if _has_sleepers(segments) or self.why_not_dropped(segments):
            return groups
        return [group for group in groups if not _has_sleepers(group)]

    def _drop(self, segments: Segments) -> None:
        for replica in users_of(segments):
            log.info("parked %s, to be read again from %s", replica, replica.source.path)
            self._state.catalog.drop(replica)


def update_residency(state: DaemonState, replicas: Iterable[Replica]) -> None:
    for replica in replicas:
        if replica.residency == Residency.HOST and not any(
            e.parked for e in state.pool.of(replica)
        ):
            replica.move_to(Residency.DEVICE)


def _has_sleepers(segments: Segments) -> bool:
    return any(replica.slept_on for replica in users_of(segments))
