"""Keeping to the budgets: making room, waiting for it, and saying why there is none."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from weighthost._common import render
from weighthost._protocol import messages
from weighthost._protocol.names import CPU
from weighthost.errors import ModelInUseError, OutOfMemoryError, UsageError, WeightHostError
from weighthostd.core import eviction
from weighthostd.core.catalog import clients_of
from weighthostd.core.eviction import size_of
from weighthostd.core.pool import PARKED, PoolEntry
from weighthostd.core.replicas import Lease, ProcessId, Program, Replica, Residency, State
from weighthostd.memory.ahead import next_to_copy
from weighthostd.memory.budgets import Budgets
from weighthostd.memory.builds import BuildCache
from weighthostd.memory.parking import Departures, Mover, update_residency
from weighthostd.state.daemon_state import OTHER_LOAD_SECONDS, DaemonState
from weighthostd.state.sources import why_not_readable
from weighthostd.workers.digests import Digests
from weighthostd.workers.loaders import Loaders
from weighthostd.workers.saving import Saver

log = logging.getLogger(__name__)


T = TypeVar("T")

# A call under way ends first, and then a client needs about a second to fall asleep.
_ASK_SECONDS = 10.0


class Evictor:
    def __init__(
        self, state: DaemonState, budgets: Budgets, loaders: Loaders, digests: Digests, saver: Saver
    ) -> None:
        self._state, self._catalog, self._pool = state, state.catalog, state.pool
        self._budgets, self._loaders, self._digests = budgets, loaders, digests
        self._saver = saver
        self.mover = Mover(state, budgets, loaders, digests, saver)
        self.builds = BuildCache(state, budgets)
        self._departures = functools.partial(
            Departures, state, budgets, loaders, self.mover, self.builds
        )
        # Segments move for one request at a time. Nobody waits for a client or a load in its turn.
        self._moving = asyncio.Lock()
        # By client: the room that is set aside for its CUDA context while it wakes.
        self._contexts: dict[object, messages.MakeRoom] = {}
        # By their supervisors' sessions.
        self.programs: dict[object, Program] = {}

    async def reserve(self, name: str, tier: str, size: int, free: int | None = None) -> None:
        """Add `size` to what is reserved there, after making room for it. The device has `free`."""
        if free is not None and size > free:
            self.builds.free(tier, size - free)
            if not self._saver.give_way(tier, name):
                await self._saver.await_room(tier)
            await self.mover.settle()
        # A trainer that is faster than the disk neither waits for it, nor has other models parked.
        if self._budgets.excess(tier, size) and self._saver.give_way(tier, name):
            await self.mover.settle()
        if tier == CPU and self.mover.yield_to(size) and self.mover.unpinning:
            await asyncio.wait([self.mover.unpinning])
        if size and self._state.settings.budgets.keys() != {PARKED}:
            await self._budgets.name_of(tier)
            await self._despite_touches(lambda: self._make_room(name, tier, size))
        self._budgets.reserved[tier] += size
        self._fit_loaders()

    async def clear_for_a_load(self, tier: str) -> None:
        """Have idle builds make way for a process that is about to load its own weights."""
        before = self._pool.usage[tier]
        self.builds.clear_for_a_load(tier)
        if self._pool.usage[tier] < before:
            await self.mover.settle()

    async def unpark(self, replica: Replica) -> None:
        """Bring a replica back from host memory. The caller keeps the replica busy."""
        await self._despite_touches(lambda: self._unpark(replica))

    async def park(self, name: str) -> list[Replica]:
        """Park a model on request. Segments that other models on the device use stay there."""
        for replica in self._catalog.ready(name):
            if (leases := eviction.leases_to_ask(replica)) and all(x.lets_go for x in leases):
                await self._ask_clients(replica)
        return await self._despite_touches(lambda: self._park(name))

    async def reserve_context(
        self, client: object, request: messages.MakeRoom, asker: ProcessId | None = None
    ) -> None:
        """Free enough of a GPU for a context or an allocation, until `end(client)`.

        The GPU's own size is the budget for this. `asker` is the waiting program's supervisor.
        """
        waiter = next((each for each in self.programs.values() if each.supervisor == asker), None)
        try:
            if waiter:
                waiter.waits_for = "room on the GPU"
            await self._reserve_context(client, request, waiter)
        finally:
            if waiter:
                waiter.waits_for = ""

    async def _reserve_context(
        self, client: object, request: messages.MakeRoom, waiter: Program | None
    ) -> None:
        tier, usage, loaders = request.gpu_uuid, self._pool.usage, self._loaders
        self._contexts[client] = request
        needed = sum(each.size for each in self._contexts.values() if each.gpu_uuid == tier)
        if needed <= request.free:
            return
        departures = self._departures(tier)
        at_first = usage[tier] + loaders.context_bytes(tier) + request.free - needed
        sizes = {each: each.contexts.get(tier, 0) for each in self.programs.values()}
        goal = departures.goal = at_first
        while departures.excess():
            async with self._turn():
                lacking = await departures.make_room()
            if lacking and not await self._free_more(tier, lacking, [*sizes], waiter):
                break
            goal = departures.goal = at_first + sum(n for each, n in sizes.items() if each.asleep)
        while usage[tier] + loaders.context_bytes(tier) > goal:
            if not loaders.dismiss_one(tier):
                self.end(client)
                raise OutOfMemoryError(
                    f"waking needs {render.size(needed - request.free)} more than is free on the "
                    "GPU, and no model or program can give that up; stop what else is using the GPU"
                )
            await loaders.settle()

    def end(self, client: object) -> None:
        self._contexts.pop(client, None)
        if program := self.programs.pop(client, None):
            program.asleep, program.contexts = True, {}
            self._state.notify_change()

    async def watch_loaders(self) -> None:
        """Only an idle loader says what its contexts take, which may pass a budget."""
        while True:
            await self._state.wait_for_change()
            self._fit_loaders()

    async def copy_ahead(self) -> None:
        """Make the host copies that the next switch needs, a segment at a time."""
        while True:
            await self._state.wait_for_change()
            while next_to_copy(self._state, self._budgets, self.mover):
                async with self._turn():
                    try:
                        if entry := next_to_copy(self._state, self._budgets, self.mover):
                            await self.mover.copy(entry)
                    except (WeightHostError, OSError) as error:
                        log.warning("cannot make a host copy: %s", error)
                        break

    async def _despite_touches(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try again after a lack of room, if an idle model's files have only been touched."""
        try:
            return await attempt()
        except OutOfMemoryError:
            idle = filter(eviction.is_idle, self._catalog)
            if not any([await self._digests.confirm(replica) for replica in idle]):
                raise
        return await attempt()

    async def _make_room(self, name: str, tier: str, size: int) -> None:
        self._check_fits_alone(name, tier, size)
        departures = self._departures(tier)
        departures.size = size
        while departures.excess() or departures.should_park_for_loaders():
            async with self._turn():
                lacking = await departures.make_room()
            if lacking:
                await self._wait_for_room(name, tier, size, lacking)

    async def _unpark(self, replica: Replica) -> None:
        departures = self._departures(replica.tier)
        while replica.residency == Residency.HOST:
            async with self._turn():
                size = size_of(entry for entry in self._pool.of(replica) if entry.parked)
                if not size:
                    update_residency(self._state, [replica])
                    return
                self._check_fits_alone(replica.name, replica.tier, size)
                departures.size = departures.returning = size
                lacking = await departures.make_room(replica)
            if lacking:
                await self._wait_for_room(replica.name, replica.tier, size, lacking)

    async def _park(self, name: str) -> list[Replica]:
        async with self._turn():
            replicas = self._catalog.ready(name)
            for replica in replicas:
                if replica.busy:
                    clients = clients_of(replica.shards)
                    raise ModelInUseError(f"{name} is in use by {clients}; stop them first")
                if replica.pinned:
                    raise UsageError(f"{name} is pinned; load it with --no-pin first")
                # What a split module has on the CPU is in host memory already.
                stays = replica.tier == CPU and any(r.tier != CPU for r in replica.shards)
                if replica.on_device and not stays:
                    await self._park_by_hand(replica)
            return replicas

    async def _park_by_hand(self, replica: Replica) -> None:
        def lets_go(user: object) -> bool:
            is_parked = eviction.is_idle(user) and user.residency == Residency.HOST
            return is_parked or user in replica.shards

        def own() -> list[PoolEntry]:
            there = (each for each in self._pool.of(replica) if each.tier == replica.tier)
            return [each for each in there if all(map(lets_go, each.users))]

        departures = self._departures(replica.tier)
        if not own():
            raise ModelInUseError(
                f"parking {replica.name} would free nothing: others use all it has"
            )
        while segments := own():
            if replica.busy or not departures.can_go(segments):
                if departures.failed:
                    why = "the copy to host memory failed (the daemon's log says why)"
                elif replica.tier == CPU:
                    why = "its weights are in host memory already"
                else:
                    why = "it is on ipc, or the host's budget for parked models has no room"
                raise OutOfMemoryError(
                    f"cannot park {replica.name}: {why}, and it cannot be read again: "
                    f"{departures.why_not_dropped(segments) or 'it is being attached'}"
                )
            departures.send_away(segments)
            await departures.exchange()
            if departures.failed.isdisjoint(segments):
                return

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._moving:
            yield
        self._fit_loaders()

    async def _wait_for_room(self, name: str, tier: str, size: int, lacking: int) -> None:
        """Return once another try may succeed, or raise."""
        arriving, before = self._budgets.arriving, self._budgets.arriving[tier]
        at_first = self._budgets.excess(tier, size)

        def has_changed() -> bool:
            excess = self._budgets.excess(tier, size)
            return arriving[tier] < before or excess < at_first

        if await self._free_more(tier, lacking) or has_changed():
            return
        # What a load has reserved can be parked once the load has ended.
        if before < lacking or not await self._state.until(has_changed, None, OTHER_LOAD_SECONDS):
            raise self._no_room(name, tier, size)

    def _fit_loaders(self) -> None:
        """Stop idle loaders for whose contexts a budget has no room."""
        if self._moving.locked():
            return
        for tier in list(self._budgets.totals):
            while self._budgets.excess(tier, self._loaders.context_bytes(tier)):
                if not self._loaders.dismiss_one(tier):
                    break

    async def _free_more(
        self,
        tier: str,
        lacking: int,
        programs: Sequence[Program] = (),
        waiter: Program | None = None,
    ) -> bool:
        """For when parking is not enough. Returns whether another try may succeed."""
        if await self._saver.await_room(tier):
            await self.mover.settle()
            return True
        for each in eviction.sleep_candidates(self._catalog, self._pool, tier, lacking, programs):
            if waiter:
                waiter.waits_for = f"room on the GPU, until {_sleeper(each, waiter)} sleeps"
            if isinstance(each, Replica):
                has_slept = await self._ask_clients(each)
            else:
                has_slept = await self._ask_program(each)
            if has_slept:
                return True
        return False

    async def _ask_program(self, program: Program) -> bool:
        log.info("asking %s to sleep", program.client)
        program.tell(messages.PleaseSleep())
        return await self._state.until(lambda: not program.contexts, None, _ASK_SECONDS)

    async def _ask_clients(self, replica: Replica) -> bool:
        # Its clients may have changed while others were being asked.
        if not (asked := eviction.leases_to_ask(replica)):
            return False
        log.info("asking the clients of %s to sleep", replica)
        for lease in asked:
            lease.tell(messages.PleaseSleep())
        return await self._state.until(functools.partial(_gone, asked), replica.name, _ASK_SECONDS)

    def _check_fits_alone(self, name: str, tier: str, size: int) -> None:
        """No parking, and no waiting, helps a model that is larger than the whole budget."""
        limit = self._budgets.limit(tier)
        if limit is not None and size > limit:
            raise OutOfMemoryError(
                f"{self._needs(name, tier, size)}, so it would not fit even alone; raise the "
                "budget, or load it on another device or with a smaller --dtype"
            )

    def _no_room(self, name: str, tier: str, size: int) -> OutOfMemoryError:
        """Whoever may attach `name` may come to read this, so it names only what they may see."""
        rule = self._state.settings.access.rule
        lines, counted = [], set[PoolEntry]()
        for replica in self._catalog:
            if not rule(name).audience <= rule(replica.name).audience:
                continue
            if there := [each for each in self._pool.of(replica) if each.tier == tier]:
                # Each segment counts once, so that the lines add up.
                own = render.size(size_of(each for each in there if each not in counted))
                if not counted.isdisjoint(there):
                    own += " beyond what it shares with those above"
                why = _why_it_stays(self._state, replica)
                lines.append(f"\n  {replica.name}@{replica.version}: {own}, {why}")
                counted.update(there)
        if others := self._pool.usage[tier] - size_of(counted):
            lines.append(
                f"\n  others, which `weightctl list` shows to their users: {render.size(others)}"
            )
        if reserved := self._budgets.reserved[tier]:
            lines.append(f"\n  loads under way: {render.size(reserved)}")
        return OutOfMemoryError(
            f"{self._needs(name, tier, size)}, and not enough can be parked; raise the budget, or "
            f"stop clients or unload models.{''.join(lines)}{_about_versions(self._state, name)}"
        )

    def _needs(self, name: str, tier: str, size: int) -> str:
        device, limit = self._budgets.names.get(tier, tier), self._budgets.limit(tier) or 0
        return f"{name} needs {render.size(size)} on {device}, whose budget is {render.size(limit)}"


def _sleeper(asked: Replica | Program, waiter: Program) -> str:
    """Whom a program waits for, as far as its user may know."""
    clients = asked.clients if isinstance(asked, Replica) else [asked.client]
    own = [str(each) for each in clients if each.uid == waiter.process.uid]
    return render.some(own, 3) or "another user's process"


def _gone(leases: Iterable[Lease]) -> bool:
    return not any(lease in lease.replica.leases for lease in leases)


def _about_versions(state: DaemonState, name: str) -> str:
    current = next((r for r in state.catalog.ready(name) if r.on_device), None)
    if current is None:
        return ""
    others = (r for r in state.catalog.of(name) if r.state != State.CURRENT)
    if returning := next((r for r in others if r.awaited and not r.on_device), None):
        return (
            f"\nVersion {returning.version} has to come back while version {current.version} is "
            "still there, so both need room."
        )
    return (
        "\nA new version keeps its name's layout, and shares only whole segments. Under "
        "another name it shares each tensor that is held already."
    )


def _why_it_stays(state: DaemonState, replica: Replica) -> str:
    if replica.busy:
        clients = [str(lease.client) for each in replica.shards for lease in each.leases]
        return f"in use by {render.some(clients, 4) or 'a request'}"
    if replica.pinned:
        return "pinned"
    why = why_not_readable(replica, state.pool)
    return f"idle, but {why}" if why else "idle"
