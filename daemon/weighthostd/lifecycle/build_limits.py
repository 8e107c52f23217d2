"""What a build may be, and how much a user without the right to load may hold in builds."""

from collections.abc import Sequence

from weighthost._common import render
from weighthost._protocol.messages import Publish
from weighthost._protocol.names import CPU
from weighthost.errors import LimitError, OutOfMemoryError, ProtocolError
from weighthostd.core.jobs import LoadResult
from weighthostd.core.pool import PoolEntry
from weighthostd.core.replicas import Replica
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.lifecycle.reservations import Reservation

# Of one user's builds and their parts together. Each costs the daemon a file descriptor.
MAX_PARTS_PER_USER = 1024


def check_form(daemon: Daemon, request: Publish, loaded: LoadResult) -> None:
    """Anybody may make a build, so it brings no code, and cannot pass for another model's part."""
    if not request.transient or request.pin or request.stage or loaded.runners:
        raise ProtocolError("a build is transient, is neither pinned nor staged, and has no code")
    new = {part.id for part in loaded.parts if part.id not in daemon.pool}
    if any(not new.isdisjoint(replica.part_ids) for replica in daemon.catalog):
        raise ProtocolError("a new part has the id of another model's")


def check_share(
    daemon: Daemon, uid: int, tier: str, more: int, under_way: Sequence[Reservation]
) -> None:
    """Raise unless the user's builds leave room for `more` bytes, once the idle ones have gone."""
    budgets, cache = daemon.budgets, daemon.evictor.builds
    whole = budgets.limit(tier)
    share = daemon.settings.build_share.of(budgets.totals.get(tier, 0) if whole is None else whole)

    def is_theirs(user: object) -> bool:
        if isinstance(user, Replica):
            return user.is_build and user.source.publisher_uid == uid
        return user in under_way

    def parts() -> list[PoolEntry]:
        # A part that another's model has too costs nothing more.
        return [entry for entry in daemon.pool.values() if all(map(is_theirs, entry.users))]

    def held() -> int:
        filled = sum(entry.part.size for entry in parts() if (entry.home or CPU) == tier)
        if tier == CPU:
            filled += sum(len(build.loaded.manifest) for build in filter(is_theirs, daemon.catalog))
        return filled + sum(each.reserved[tier] for each in under_way)

    def has_too_many() -> bool:
        return len(parts()) + sum(map(is_theirs, daemon.catalog)) > MAX_PARTS_PER_USER

    if more <= share:
        cache.give_way(tier, lambda: held() + more > share or has_too_many(), is_theirs)
    if has_too_many():
        raise LimitError(
            f"the builds of uid {uid} have over {MAX_PARTS_PER_USER} segments and files, which is "
            "the limit; stop some of their clients, or ask for the right to load"
        )
    if held() + more > share:
        raise OutOfMemoryError(
            f"the builds of uid {uid} would take {render.size(held() + more)} on "
            f"{budgets.names.get(tier, tier)}, and a user without the right to load may have "
            f"{render.size(share)}; raise build_share in the daemon's configuration, or ask for "
            "that right"
        )
