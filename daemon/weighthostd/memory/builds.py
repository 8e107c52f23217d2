"""Builds without clients are a cache: they give way to whatever needs their room."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from weighthost._protocol.names import stem_of_build
from weighthostd.core import eviction
from weighthostd.core.replicas import Replica, State
from weighthostd.memory.budgets import Budgets
from weighthostd.state.daemon_state import DaemonState

log = logging.getLogger(__name__)

# A transient model's first client is on its way, however short the linger.
FIRST_CLIENT_SECONDS = 5.0

# Of one user's builds of one class. A sweep over checkpoints leaves no more than these behind.
MAX_IDLE_ALIKE = 4

# What idle builds may take of a device from a process that loads an amount which nobody knows.
_HARMLESS_SHARE = 0.1

Choice = Callable[[Replica], bool]


class BuildCache:
    def __init__(self, state: DaemonState, budgets: Budgets) -> None:
        self._catalog, self._pool, self._budgets = state.catalog, state.pool, budgets

    def give_way(
        self, tier: str, is_short: Callable[[], object], among: Choice = lambda build: True
    ) -> None:
        """Unload the tier's idle builds, the least recently used first, while room is short."""
        if is_short():
            for build in self._idle(tier):
                if among(build) and is_short():
                    self._unload(build)

    def free(self, tier: str, size: int) -> None:
        """Free so many of the tier's bytes, as far as idle builds have them."""
        goal = self._pool.usage[tier] - size
        self.give_way(tier, lambda: self._pool.usage[tier] > goal)

    def clear_for_a_load(self, tier: str, among: Choice = lambda build: True) -> None:
        """Leave nearly all the room that a process would find without weighthost."""
        size = sum(build.loaded.bytes for build in self._idle(tier) if among(build))
        excess = size - int(_HARMLESS_SHARE * self._budgets.totals.get(tier, 0))
        goal = self._pool.usage[tier] - excess
        self.give_way(tier, lambda: self._pool.usage[tier] > goal, among)

    def trim(self, tier: str) -> None:
        """Call this when a build has lost a client."""
        alike = Counter[object]()
        for build in reversed(self._idle(tier)):
            kind = build.source.publisher_uid, stem_of_build(build.name)
            alike[kind] += 1
            if alike[kind] > MAX_IDLE_ALIKE:
                self._unload(build)
        # The next process loads its own copy of such weights before it asks for anything.
        self.clear_for_a_load(tier, lambda build: self._catalog.version(build).by_content)

    def _idle(self, tier: str) -> list[Replica]:
        builds = (r for r in self._catalog if r.is_build and r.tier == tier and self._is_idle(r))
        return eviction.in_order({build.name: build for build in builds}.values())

    def _is_idle(self, build: Replica) -> bool:
        if build.state != State.CURRENT or build.wanted or not build.on_device:
            return False
        age = time.time() - (self._catalog.version(build).time or 0)
        return any(each.used_at for each in build.shards) or age > FIRST_CLIENT_SECONDS

    def _unload(self, build: Replica) -> None:
        log.info("unloading %s, a build without clients, to make room", build)
        self._catalog.withdraw(build.shards)
