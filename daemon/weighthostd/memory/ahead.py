"""Which segments get a host copy before they are parked, so that a switch need not wait for it."""

from weighthost._common import host_memory
from weighthostd.core.eviction import in_order, size_of
from weighthostd.core.pool import PARKED, PoolEntry
from weighthostd.core.replicas import Residency, State
from weighthostd.memory.budgets import Budgets
from weighthostd.memory.parking import Mover
from weighthostd.state.daemon_state import DaemonState

# A smaller segment is parked in about a millisecond.
_LEAST_BYTES = 64 << 20


def next_to_copy(state: DaemonState, budgets: Budgets, mover: Mover) -> PoolEntry | None:
    """One that would have to go if a parked model came back.

    Only while a loader is warm from parking, and no load needs the bus or the host's memory.
    """
    if not mover.has_loader() or any(budgets.reserved.values()):
        return None
    replicas = in_order(each for each in state.catalog if each.state == State.CURRENT)
    lacking: dict[str, int] = {}
    for each in replicas:
        if each.residency == Residency.HOST:
            parked = size_of(entry for entry in state.pool.of(each) if entry.parked)
            lacking[each.tier] = max(lacking.get(each.tier, 0), budgets.excess(each.tier, parked))
    for each in replicas:
        if lacking.get(each.tier, 0) > 0 and each.on_device and not each.pinned:
            segments = [entry for entry in state.pool.of(each) if entry.part.kind == "vmm"]
            leaving = mover.first_to_go(segments, each.tier, lacking[each.tier])
            lacking[each.tier] -= size_of(leaving)
            for entry in leaving:
                if entry.part.size >= _LEAST_BYTES and not mover.has_copy(entry):
                    return entry if _has_room(budgets, mover, entry.part.size) else None
    return None


def _has_room(budgets: Budgets, mover: Mover, size: int) -> bool:
    """Within the budget for parked models, and with a quarter of the host's memory to spare."""
    if budgets.excess(PARKED, mover.kept_bytes + size):
        return False
    return host_memory.available_bytes() - size > budgets.totals[PARKED] // 4
