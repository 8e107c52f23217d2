"""Steps that the ranks of a process group take together, and that fail on all ranks or on none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._protocol.messages import Failure
from weighthost.errors import WeightHostError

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
        return cls(functools.partial(_gather_objects, axes))

    def together(self, step: Callable[[], T], heading: str = "") -> list[T]:
        """Run `step`, and return every rank's result. `heading` begins an error's text."""
        results: list[T] = self._agree(step, heading, share=True)[1]
        return results

    def each(self, step: Callable[[], T], heading: str = "") -> T:
        """Run `step`, and return this rank's result, which the other ranks do not get."""
        result: T = self._agree(step, heading, share=False)[0]
        return result

    def _agree(self, step: Callable[[], Any], heading: str, share: bool) -> tuple[Any, list[Any]]:
        result = failed = None
        cause: Exception | None = None
        try:
            result = step()
        except WeightHostError as error:
            failed, cause = (error.code, str(error)), error
        except Exception as error:  # The other ranks would otherwise wait until they time out.
            failed, cause = (WeightHostError.code, repr(error)), error
        try:
            results, failures = zip(*self.gather((result if share else None, failed)), strict=True)
            if any(failures):
                raise self._error(failures, heading) from cause
        finally:
            del cause  # Its traceback refers to this frame, and may keep a lease or a whole model.
        return result, list(results)

    def _error(self, failures: Sequence[_Failed | None], heading: str) -> WeightHostError:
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


def _gather_objects(axes: Sequence[torch.distributed.ProcessGroup], value: Any) -> list[Any]:
    values = [value]
    for axis in axes:
        if axis.size() > 1:
            rows: list[Any] = [None] * axis.size()
            # The backend's own thread could not write tensors that were made in inference mode.
            with torch.inference_mode(False):
                torch.distributed.all_gather_object(rows, values, axis)
            values = [each for row in rows for each in row]
    return values
