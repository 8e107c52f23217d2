"""Saying why a budget has no room, and what to do about it."""

from weighthost._common import render
from weighthost.errors import OutOfMemoryError
from weighthostd.core.eviction import size_of
from weighthostd.core.pool import PoolEntry
from weighthostd.core.replicas import Replica, State
from weighthostd.memory.budgets import Budgets
from weighthostd.state.daemon_state import DaemonState
from weighthostd.state.sources import why_not_readable


def check_fits_alone(budgets: Budgets, name: str, tier: str, size: int) -> None:
    """No parking, and no waiting, helps a model that is larger than the whole budget."""
    limit = budgets.limit(tier)
    if limit is not None and size > limit:
        raise OutOfMemoryError(
            f"{_needs(budgets, name, tier, size)}, so it would not fit even alone; raise the "
            "budget, or load it on another device or with a smaller --dtype"
        )


def no_room(
    state: DaemonState, budgets: Budgets, name: str, tier: str, size: int
) -> OutOfMemoryError:
    lines, counted = [], set[PoolEntry]()
    for replica in state.catalog:
        if there := [each for each in state.pool.of(replica) if each.tier == tier]:
            # Each segment counts once, so that the lines add up.
            own = render.size(size_of(each for each in there if each not in counted))
            if not counted.isdisjoint(there):
                own += " beyond what it shares with those above"
            why = _why_it_stays(state, replica)
            lines.append(f"\n  {replica.name}@{replica.version}: {own}, {why}")
            counted.update(there)
    if reserved := budgets.reserved[tier]:
        lines.append(f"\n  loads under way: {render.size(reserved)}")
    return OutOfMemoryError(
        f"{_needs(budgets, name, tier, size)}, and not enough can be parked; raise the budget, or "
        f"stop clients or unload models.{''.join(lines)}{_about_versions(state, name)}"
    )


def _needs(budgets: Budgets, name: str, tier: str, size: int) -> str:
    return (
        f"{name} needs {render.size(size)} on {budgets.names.get(tier, tier)}, whose budget is "
        f"{render.size(budgets.limit(tier) or 0)}"
    )


def _about_versions(state: DaemonState, name: str) -> str:
    current = next((r for r in state.catalog.ready(name) if r.on_device), None)
    if current is None:
        return ""
    others = (r for r in state.catalog.of(name) if r.state != State.CURRENT)
    if returning := next((r for r in others if r.awaited and not r.on_device), None):
        return (
            f"\nVersion {returning.version} has to come back while version {current.version} is "
            f"still there, so both need room. With no clients and no pin, {name}@{current.version} "
            "can be parked."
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
