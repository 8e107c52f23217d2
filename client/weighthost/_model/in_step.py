"""Moving a model on all ranks of a group from version to version. Each function is a collective."""

import contextlib

from weighthost import errors
from weighthost._common.read_write_lock import Entry
from weighthost._model.attached_model import AttachedModel
from weighthost._model.fetch import Fetch
from weighthost._model.group import Group
from weighthost._weights import awake


def align(group: Group, attached: AttachedModel) -> None:
    """Agree on a version after each rank has attached, perhaps on either side of an update."""
    versions = group.gather(attached.lease.model.version)
    if len(set(versions)) > 1:
        with Entry() as entry:
            refresh(group, attached, max(versions), entry)


def refresh(group: Group, attached: AttachedModel, version: int | None, entry: Entry) -> bool:
    """Move all ranks to `version`, or to the current one. The process is awake during `entry`."""
    follower = attached.follower

    def ask() -> tuple[int | None, bool]:
        awake.enter(entry)
        attached.check_may_refresh()
        return version, follower.is_behind

    versions, behind = zip(*group.together(ask), strict=True)
    if len(set(versions)) > 1:
        raise errors.UsageError("the group's ranks ask refresh() for different versions")
    if version is None and not any(behind):
        return False
    before, news = attached.lease, attached.lease.replaced
    with contextlib.ExitStack() as fetches:
        try:
            fetch, is_current = _fetch(group, attached, version, fetches)
            group.each(lambda: attached.prepare(fetch))
        except (errors.DaemonUnavailableError, errors.ModelNotFoundError):
            if version is None:
                return False  # There is no version to be behind.
            raise
        except (errors.MismatchError, errors.IncompatibleError) as error:
            if version is None:
                follower.settle(news, refusal=str(error))
            raise
        moved = _move(group, attached, fetch)
    if is_current and attached.lease is before:
        follower.settle(news)
    return moved


def _fetch(
    group: Group, attached: AttachedModel, version: int | None, fetches: contextlib.ExitStack
) -> tuple[Fetch, bool]:
    """Leases on one version for all ranks, and whether all found that to be the current one."""
    made: list[Fetch] = []

    def fetch() -> tuple[int, bool]:
        made.append(fetches.enter_context(attached.fetch(version)))
        lease = made[-1].result() or attached.lease
        return lease.model.version, attached.lease.orphaned

    found = group.together(fetch)
    if len({number for number, _ in found}) > 1:
        # A version appeared meanwhile. One rank's lease keeps all its shards for the others.
        version, _ = max(found)
        found = group.together(fetch)
    if len(set(found)) > 1:
        raise errors.DaemonUnavailableError("a rank has not reconnected to the daemon yet")
    return made[-1], version is None


def _move(group: Group, attached: AttachedModel, fetch: Fetch) -> bool:
    before = attached.lease

    def go_back() -> None:
        if attached.lease is not before:  # The rank that failed still holds that version.
            attached.refresh(before.model.version)

    try:
        return any(group.together(lambda: attached.update(fetch)))
    except errors.WeightHostError:
        attached.refusal = (
            f"the ranks of {before.model.name} may be on different versions, since an update "
            "failed and could not be undone; attach it again on all ranks"
        )
        group.each(go_back)
        attached.refusal = None
        raise
