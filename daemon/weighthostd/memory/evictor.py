"""Keeping to the budgets: choosing idle models to park, and waiting for room."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

from weighthost._common import render
from weighthost._protocol.messages import MakeRoom
from weighthost._protocol.names import CPU
from weighthost.errors import ModelInUseError, OutOfMemoryError, UsageError, WeightHostError
from weighthostd.core import eviction
from weighthostd.core.catalog import clients_of
from weighthostd.core.eviction import size_of
from weighthostd.core.pool import PoolEntry
from weighthostd.core.replicas import Replica, Residency
from weighthostd.memory import refusals
from weighthostd.memory.budgets import Budgets
from weighthostd.memory.parker import Departures, Parker
from weighthostd.memory.sleepers import ask_to_sleep
from weighthostd.memory.source_checks import SourceChecks
from weighthostd.state.daemon_state import OTHER_LOAD_SECONDS, DaemonState
from weighthostd.workers.loaders import Loaders

log = logging.getLogger(__name__)

T = TypeVar("T")

# By how many bytes a request would pass its limit, with so many more besides.
Excess = Callable[[int], int]


class Evictor:
    def __init__(
        self,
        state: DaemonState,
        budgets: Budgets,
        loaders: Loaders,
        parker: Parker,
        checks: SourceChecks,
    ) -> None:
        self._state, self._catalog, self._pool = state, state.catalog, state.pool
        self.budgets, self._loaders, self._parker, self._checks = budgets, loaders, parker, checks
        # Segments move for one request at a time. Nobody waits for a client or a load in its turn.
        self._moving = asyncio.Lock()
        # By client: the room that is set aside for its CUDA context while it wakes.
        self._contexts: dict[object, MakeRoom] = {}

    async def reserve(self, name: str, tier: str, size: int) -> None:
        """Add `size` to what is reserved there, after making room for it."""
        if tier == CPU and self._parker.host_copies.yield_to(size):
            await self._loaders.mover.settle()
        if self.budgets.any_for_devices and size:
            await self.budgets.name_of(tier)
            await self._despite_touches(lambda: self._make_room(name, tier, size))
        self.budgets.reserved[tier] += size
        self._fit_loaders()

    async def unpark(self, replica: Replica) -> None:
        """Bring a replica back from host memory. The caller keeps the replica busy."""
        await self._despite_touches(lambda: self._unpark(replica))

    async def park(self, name: str) -> list[Replica]:
        """Park a model on request. Segments that other models on the device use stay there."""
        return await self._despite_touches(lambda: self._park(name))

    async def reserve_context(self, client: object, request: MakeRoom) -> None:
        """Free enough of a GPU for a waking client, whatever the budget, until `end(client)`."""
        self.end(client)
        others = (each for each in self._contexts.values() if each.gpu_uuid == request.gpu_uuid)
        lacking = request.size + sum(each.size for each in others) - request.free
        self._contexts[client] = request
        if lacking > 0 and not await self._free_up(request.gpu_uuid, lacking):
            self.end(client)
            raise OutOfMemoryError(
                f"waking needs {render.size(lacking)} more than is free on the GPU, and no idle "
                "model can be parked for that; stop what else is using the GPU"
            )

    def end(self, client: object) -> None:
        self._contexts.pop(client, None)

    async def watch_loaders(self) -> None:
        """Only an idle loader says what its contexts take, which may pass a budget."""
        while await self._loaders.went_idle.wait():
            self._loaders.went_idle.clear()
            self._fit_loaders()

    async def _despite_touches(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try again after a lack of room, if an idle model's files have only been touched."""
        try:
            return await attempt()
        except OutOfMemoryError:
            idle = filter(eviction.is_idle, self._catalog)
            if not any([await self._checks.confirm(replica) for replica in idle]):
                raise
        return await attempt()

    async def _make_room(self, name: str, tier: str, size: int) -> None:
        refusals.check_fits_alone(self.budgets, name, tier, size)
        departures, excess = Departures(tier), self._excess(tier, size)
        while excess(0) or self._should_park_for_loaders(excess, departures):
            async with self._turn():
                lacking = self._choose(excess, departures)
                if not lacking:
                    await self._try_exchange(departures, size)
            if lacking:
                await self._wait_for_room(name, tier, size, lacking)

    async def _unpark(self, replica: Replica) -> None:
        tier, departures = replica.tier, Departures(replica.tier)
        while True:
            async with self._turn():
                size = size_of(entry for entry in self._pool.of(replica) if entry.parked)
                if not size:
                    self._parker.update_residency([replica])
                    return
                refusals.check_fits_alone(self.budgets, replica.name, tier, size)
                departures.returning = size
                lacking = self._choose(self._excess(tier, size), departures)
                if not lacking and await self._try_exchange(departures, size, replica):
                    return
            if lacking:
                await self._wait_for_room(replica.name, tier, size, lacking)

    async def _free_up(self, tier: str, size: int) -> bool:
        """Whether `size` more bytes of the device are free now."""
        usage, contexts = self._pool.usage, self.budgets.loader_bytes
        goal, departures = usage[tier] + contexts(tier) - size, Departures(tier)

        def excess(more: int) -> int:
            # No model is parked for a loader's context. The loader goes instead.
            return max(0, usage[tier] - goal)

        while excess(0):
            async with self._turn():
                lacking = self._choose(excess, departures)
                if not lacking:
                    await self._try_exchange(departures)
            if lacking and not await ask_to_sleep(self._state, tier, lacking):
                break
        while usage[tier] + contexts(tier) > goal and self._loaders.dismiss_one(tier):
            await self._loaders.settle()
        return usage[tier] + contexts(tier) <= goal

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
            return user in replica.shards or (
                isinstance(user, Replica)
                and eviction.is_idle(user)
                and user.residency == Residency.HOST
            )

        def own() -> list[PoolEntry]:
            there = (each for each in self._pool.of(replica) if each.tier == replica.tier)
            return [each for each in there if all(map(lets_go, each.users))]

        departures = Departures(replica.tier)
        if not own():
            raise ModelInUseError(
                f"parking {replica.name} would free nothing: others use all it has"
            )
        while segments := own():
            if replica.busy or not self._parker.can_go(segments, departures):
                why = "its weights are in host memory already"
                if replica.loaded.gpu_uuid:
                    why = "it is on ipc, or the host's budget for parked models has no room"
                if departures.failed:
                    why = "the copy to host memory failed (the daemon's log says why)"
                raise OutOfMemoryError(
                    f"cannot park {replica.name}: {why}, and it cannot be read again: "
                    f"{self._parker.why_not_dropped(segments) or 'it is being attached'}"
                )
            self._parker.send_away(segments, departures)
            if await self._try_exchange(departures):
                return

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._moving:
            yield
        self._fit_loaders()

    def _excess(self, tier: str, size: int) -> Excess:
        return lambda more: self.budgets.excess(tier, size + more)

    def _groups(self, departures: Departures) -> Iterator[list[PoolEntry]]:
        """What can leave, in the order in which it should."""
        for group in eviction.candidates(self._catalog, self._pool, departures.tier):
            if group[0] not in departures.chosen and self._parker.can_go(group, departures):
                yield group

    def _lacking(self, excess: int, departures: Departures) -> int:
        """How much of the excess would be left if every idle model went."""
        excess -= size_of(departures.to_copy)
        groups = self._groups(departures)
        while excess > 0 and (group := next(groups, None)):
            excess -= size_of(group)
        return max(0, excess)

    def _should_park_for_loaders(self, excess: Excess, departures: Departures) -> bool:
        """The warm loaders' contexts count against a budget, but no request fails for them."""
        wanted = excess(self.budgets.loader_bytes(departures.tier))
        return wanted > size_of(departures.to_copy) and not self._lacking(wanted, departures)

    def _choose(self, excess: Excess, departures: Departures) -> int:
        """Send idle models away until the rest fits. If it cannot, return how much is lacking."""
        while True:
            if lacking := self._lacking(excess(0), departures):
                # Several models could each be parked, but host memory has no room for them all.
                self._parker.end(departures)
                return lacking
            fits = excess(0) <= size_of(departures.to_copy)
            if fits and not self._should_park_for_loaders(excess, departures):
                return 0
            self._parker.send_away(next(self._groups(departures)), departures)

    async def _try_exchange(
        self, departures: Departures, size: int = 0, replica: Replica | None = None
    ) -> bool:
        """Finish the departures and unpark `replica`, while `size` bytes are reserved.

        False if a segment could not be copied out. The next try drops it, or takes another.
        """
        failed = len(departures.failed)
        self.budgets.reserved[departures.tier] += size
        try:
            await self._parker.exchange(departures, replica)
        except WeightHostError as error:
            if replica and len(departures.failed) == failed:
                raise
            log.warning("cannot park in host memory: %s", error)
            return False
        finally:
            self.budgets.reserved[departures.tier] -= size
        return True

    async def _wait_for_room(self, name: str, tier: str, size: int, lacking: int) -> None:
        """Return once another try may succeed, or raise."""
        arriving, before = self.budgets.arriving, self.budgets.arriving[tier]
        at_first = self.budgets.excess(tier, size)

        def has_changed() -> bool:
            excess = self.budgets.excess(tier, size)
            return arriving[tier] < before or excess < at_first

        if await ask_to_sleep(self._state, tier, lacking) or has_changed():
            return
        # What a load has reserved can be parked once the load has ended.
        if before < lacking or not await self._state.until(has_changed, None, OTHER_LOAD_SECONDS):
            raise refusals.no_room(self._state, self.budgets, name, tier, size)

    def _fit_loaders(self) -> None:
        """Stop idle loaders for whose contexts a budget has no room."""
        if self._moving.locked():
            return
        for tier in list(self.budgets.totals):
            while self.budgets.excess(tier, self.budgets.loader_bytes(tier)):
                if not self._loaders.dismiss_one(tier):
                    break
