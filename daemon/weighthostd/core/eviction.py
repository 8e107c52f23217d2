"""Which segments may leave a memory tier to make room, and in which order. No I/O."""

from collections import defaultdict
from collections.abc import Iterable
from typing import cast

from weighthostd.core.pool import Pool, PoolEntry
from weighthostd.core.replicas import Replica, Residency, State


def is_idle(user: object) -> bool:
    if not isinstance(user, Replica) or user.busy or user.pinned:
        return False
    slept_on = any(each.slept_on for each in user.shards)
    has_a_future = user.state in (State.CURRENT, State.STAGED) or slept_on
    return has_a_future and user.residency in (Residency.DEVICE, Residency.HOST)


def users_of(segments: Iterable[PoolEntry]) -> list[Replica]:
    users = {user for entry in segments for user in entry.users if isinstance(user, Replica)}
    return sorted(users, key=lambda replica: replica.last_used)


def candidates(replicas: Iterable[Replica], pool: Pool, tier: str) -> list[list[PoolEntry]]:
    """The segments that only idle models use, by model, the least recently used first.

    A segment of several models goes with the last of them. A version's shards go together.
    """
    segments = dict.fromkeys(entry for r in replicas if is_idle(r) for entry in pool.of(r))
    groups: dict[Replica, list[PoolEntry]] = defaultdict(list)
    for entry in segments:
        if entry.tier == tier and all(map(is_idle, entry.users)):
            last = max(cast("set[Replica]", entry.users), key=lambda c: c.last_used)
            groups[last.shards[0]].append(entry)
    return [groups[r] for r in sorted(groups, key=lambda r: r.last_used)]


def size_of(segments: Iterable[PoolEntry]) -> int:
    return sum(entry.part.size for entry in segments)
