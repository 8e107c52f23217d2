"""What may leave a memory tier to make room, and in which order. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeGuard, TypeVar

from weighthostd.core.pool import Pool, PoolEntry
from weighthostd.core.replicas import Lease, Program, Replica, State

Holder = TypeVar("Holder", bound=Replica | Program)


def in_order(holders: Iterable[Holder]) -> list[Holder]:
    """The order in which replicas and programs give way: the least recently used first."""
    return sorted(holders, key=lambda each: each.last_used)


def is_idle(user: object) -> TypeGuard[Replica]:
    """Whether this user of a segment lets the segment be parked."""
    if not isinstance(user, Replica) or user.busy or user.pinned:
        return False
    slept_on = any(each.slept_on for each in user.shards)
    has_a_future = user.state in (State.CURRENT, State.STAGED) or slept_on
    return has_a_future and user.in_memory


def users_of(segments: Iterable[PoolEntry]) -> list[Replica]:
    return in_order({u for entry in segments for u in entry.users if isinstance(u, Replica)})


def size_of(segments: Iterable[PoolEntry]) -> int:
    return sum(entry.part.size for entry in segments)


def candidates(replicas: Iterable[Replica], pool: Pool, tier: str) -> list[list[PoolEntry]]:
    """The segments that only idle models use, by model, in order.

    A segment of several models goes with the last of them. A version's shards go together.
    """
    segments = dict.fromkeys(entry for r in replicas if is_idle(r) for entry in pool.of(r))
    groups: dict[Replica, list[PoolEntry]] = defaultdict(list)
    for entry in segments:
        if entry.tier == tier and all(map(is_idle, entry.users)):
            groups[users_of([entry])[-1].shards[0]].append(entry)
    return [groups[replica] for replica in in_order(groups)]


def leases_to_ask(replica: Replica) -> list[Lease]:
    """The clients whose sleep would leave the replica idle, or none if one of them will not."""
    if replica.pinned or any(each.awaited for each in replica.shards):
        return []
    leases = [lease for each in replica.shards for lease in each.leases]
    return leases if all(lease.may_sleep or lease.lets_go for lease in leases) else []


def sleep_candidates(
    replicas: Iterable[Replica], pool: Pool, tier: str, lacking: int, programs: Sequence[Program]
) -> list[Replica | Program]:
    """The programs, and the replicas whose clients, may be asked to sleep, in order.

    None if all are too little. A program that waits for room itself could not fall asleep.
    """
    waiting = {each.process for each in programs if each.waits_for}
    sizes: dict[Replica | Program, int] = {
        each: each.contexts.get(tier, 0) for each in programs if not each.waits_for
    }
    for replica in replicas:
        leases = leases_to_ask(replica)
        if leases and waiting.isdisjoint(lease.process for lease in leases):
            sizes[replica] = size_of(entry for entry in pool.of(replica) if entry.tier == tier)
    if sum(sizes.values()) < lacking:
        return []
    return in_order(each for each, size in sizes.items() if size)
