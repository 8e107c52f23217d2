"""Steps that a group's ranks take together, such as an update, and that fail on all or on none."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from weighthost import errors
from weighthost._common import render
from weighthost._common.read_write_lock import Entry
from weighthost._common.torch import torch
from weighthost._model.attached_model import AttachedModel
from weighthost._model.fetch import Fetch
from weighthost._protocol.messages import Failure
from weighthost._weights import awake

T = TypeVar("T")

# A rank's error, as its code and its text.
_Failed = tuple[str, str]


class Group:
    """Every method is a collective, and returns or raises alike on all ranks.

    `gather` takes this rank's value, and returns every rank's. `numbers` are what errors call the
    ranks, if not 0, 1 and so on.
    """

    def __init__(self, gather: Callable[[Any], list[Any]], numbers: Sequence[int] = ()) -> None:
        self.gather, self._numbers = gather, numbers

    @classmethod
    def of(cls, *axes: torch.distributed.ProcessGroup) -> Group:
        """The ranks of a process group, or of a grid whose first axis counts fastest.

        Values travel as pickles, so the ranks must trust each other.
        """

        def gather(value: Any) -> list[Any]:
            values = [value]
            for axis in (each for each in axes if each.size() > 1):
                rows: list[Any] = [None] * axis.size()
                # The backend's own thread could not write tensors that were made in inference mode.
                with torch.inference_mode(False):
                    torch.distributed.all_gather_object(rows, values, axis)
                values = [each for row in rows for each in row]
            return values

        return cls(gather)

    def each(self, step: Callable[[], T]) -> T:
        """Run `step`, and return this rank's result, which the other ranks do not get."""
        own: list[T] = []
        self.together(lambda: own.append(step()))
        return own.pop()

    def together(self, step: Callable[[], T], heading: str = "") -> list[T]:
        """Run `step`, and return every rank's result. `heading` begins an error's text."""
        result = failed = None
        cause: Exception | None = None
        try:
            result = step()
        except errors.WeightHostError as error:
            failed, cause = (error.code, str(error)), error
        except Exception as error:  # The other ranks would otherwise wait until they time out.
            failed, cause = (errors.WeightHostError.code, repr(error)), error
        try:
            results, failures = zip(*self.gather((result, failed)), strict=True)
            if any(failures):
                raise self._error(failures, heading) from cause
        finally:
            del cause  # Its traceback refers to this frame, and may keep a lease or a whole model.
        return list(results)

    def _error(self, failures: Sequence[_Failed | None], heading: str) -> errors.WeightHostError:
        """An error of the first failure's class. With a heading, it lists all the failures."""
        ranks: dict[_Failed, list[str]] = {}
        for number, failed in zip(self._numbers or range(len(failures)), failures, strict=True):
            if failed:
                ranks.setdefault(failed, []).append(f"rank {number}")
        code, text = first = next(iter(ranks))
        if heading:
            lines = [f"{render.some(who)}: {render.plain(why)}" for (_, why), who in ranks.items()]
            text = "\n  ".join([f"{heading}:", *lines])
        elif len(failures) > 1:
            text = f"on {ranks[first][0]} of the group: {text}"
        return Failure(code, text).error()


def refresh_all(group: Group, attached: AttachedModel, version: int | None, entry: Entry) -> bool:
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
