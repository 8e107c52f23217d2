"""The host copies that unparked segments keep, so that parking them again copies nothing."""

import os

from weighthost._common import host_memory
from weighthostd.core.pool import PARKED, PoolEntry
from weighthostd.memory.budgets import Budgets
from weighthostd.state.daemon_state import DaemonState
from weighthostd.workers.mover import Mover


class HostCopies:
    """They take what parked models leave of `budget.parked`, and a restart forgets them."""

    def __init__(self, state: DaemonState, budgets: Budgets, mover: Mover) -> None:
        self._state, self._budgets, self._mover = state, budgets, mover
        self._fds: dict[PoolEntry, int] = {}
        state.on_free.append(self._freed)

    def unpark(self, entry: PoolEntry, fd: int) -> None:
        """Put the entry on its GPU as the segment `fd`, which stays the caller's."""
        self._fds[entry] = os.dup(entry.fd)
        self._budgets.kept_bytes += entry.part.size
        self._state.move(entry, os.dup(fd))

    def park(self, entry: PoolEntry) -> bool:
        """Whether the entry had a host copy, and so is parked now."""
        if entry not in self._fds:
            return False
        self._state.move(entry, self._take(entry))
        return True

    def trim(self, more: int = 0) -> None:
        """Close copies until `more` bytes fit into the budget for parked models."""
        self._close(self._budgets.excess(PARKED, self._budgets.kept_bytes + more))

    def yield_to(self, size: int) -> bool:
        """Close copies until the host has `size` bytes free. Returns whether any was closed."""
        return bool(self._fds) and self._close(size - host_memory.available_bytes())

    def _close(self, size: int) -> bool:
        # The newest first, since the model that was used longest ago is the next to be parked.
        before = self._budgets.kept_bytes
        while self._fds and before - self._budgets.kept_bytes < size:
            self._discard(next(reversed(self._fds)))
        return self._budgets.kept_bytes < before

    def _take(self, entry: PoolEntry) -> int:
        self._budgets.kept_bytes -= entry.part.size
        return self._fds.pop(entry)

    def _discard(self, entry: PoolEntry) -> None:
        os.close(self._take(entry))
        self._mover.unpin(entry.part.id)

    def _freed(self, entry: PoolEntry) -> None:
        if entry in self._fds:
            self._discard(entry)
        elif entry.parked and self._state.pool.get(entry.part.id) is None:
            self._mover.unpin(entry.part.id)
