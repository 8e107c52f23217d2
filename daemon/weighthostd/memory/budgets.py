"""How much may be held in each memory tier: a GPU by its UUID, "cpu", or "parked"."""

import asyncio
import subprocess
import sys
from collections import Counter

from weighthost._common import host_memory
from weighthost._protocol.names import CPU, check_device
from weighthostd.core.pool import PARKED
from weighthostd.core.replicas import State
from weighthostd.state.daemon_state import DaemonState


class Budgets:
    def __init__(self, state: DaemonState) -> None:
        self._state = state
        self.totals = dict.fromkeys((CPU, PARKED), host_memory.total_bytes())
        self.names = {CPU: CPU, PARKED: PARKED}
        # What loads and publishers are about to fill.
        self.reserved: Counter[str] = Counter()
        # What loads and publishers have reserved or filled, which can be parked once they end.
        self.arriving: Counter[str] = Counter()
        # While a stopping daemon reads a version that it would otherwise lose.
        self.are_lifted = False
        state.on_change.append(self._learn)

    def _learn(self, name: str) -> None:
        for loaded in (r.loaded for r in self._state.catalog.of(name, State.CURRENT, State.STAGED)):
            if loaded.gpu_uuid:
                self.totals.setdefault(loaded.gpu_uuid, loaded.device_bytes)
                self.names.setdefault(loaded.gpu_uuid, loaded.device)

    async def name_of(self, tier: str) -> str:
        """A GPU's name as the daemon numbers it, or its UUID if only clients see the GPU."""
        if tier not in self.names:
            command = [sys.executable, "-P", "-m", "weighthostd.loader.placement"]
            probe = await asyncio.create_subprocess_exec(
                *command, check_device(tier), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            self.names[tier] = (await probe.communicate())[0].decode().strip() or tier
        return self.names[tier]

    def limit(self, tier: str) -> int | None:
        budgets = self._state.settings.budgets
        keys = (tier, self.names.get(tier, tier), "default")
        size = next((budgets[key] for key in keys if key in budgets), None)
        return None if size is None or self.are_lifted else size.of(self.totals.get(tier, 0))

    def excess(self, tier: str, more: int) -> int:
        """By how much `more` bytes would pass the budget."""
        limit = self.limit(tier)
        if limit is None:
            return 0
        return max(0, self._state.pool.usage[tier] + self.reserved[tier] + more - limit)
