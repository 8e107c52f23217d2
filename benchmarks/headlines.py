"""The README's table: a few figures of the results, each beside its rival's."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from benchmarks import meters
from benchmarks.clients import OURS
from benchmarks.devices import PLAIN
from benchmarks.programs import COLD, STOCK, WARM
from benchmarks.results import Figure, Record, Results
from benchmarks.rivals import FASTSAFETENSORS, INSTANTTENSOR
from benchmarks.sections import attach, load, sleep, start, switch, unchanged

# A row and a column.
Cell = tuple[str, str]


@dataclass(frozen=True)
class Headline:
    meaning: str
    section: str
    ours: Cell
    rival: Cell
    rival_name: str
    # Further rows of the rival's column. The one with the highest figure takes its place.
    other_rivals: tuple[str, ...] = ()

    def against_best(self, record: Record) -> Self:
        row, column = self.rival
        best = max((row, *self.other_rivals), key=lambda each: record.median(each, column))
        return self if best == row else replace(self, rival=(best, column), rival_name=best)


_SWITCH = f"{switch.ONE}: {switch.LATER}"

HEADLINES = (
    Headline(
        "GPU memory for each further worker of an unedited program with a 14 GB Llama",
        "unchanged",
        (COLD, meters.FURTHER),
        (STOCK, meters.FURTHER),
        "stock PyTorch",
    ),
    Headline(
        "Time per call of that program",
        "unchanged",
        (COLD, unchanged.CALL),
        (STOCK, unchanged.CALL),
        "stock PyTorch",
    ),
    Headline(
        "A further worker with `--warm`, from `exec` to its first token",
        "start",
        (WARM, start.TOTAL),
        (STOCK, start.TOTAL),
        "stock PyTorch",
    ),
    Headline(
        "Getting a runner for a `.pt2` of 1,824 MiB",
        "attach",
        (OURS, attach.TIME),
        (attach.STOCK, attach.TIME),
        "PyTorch's loader",
    ),
    Headline(
        "Loading 14 GB",
        "load",
        (OURS, load.RATE),
        (INSTANTTENSOR.name, load.RATE),
        INSTANTTENSOR.name,
        (FASTSAFETENSORS.name,),
    ),
    Headline(
        "Switching between two models of 14 GB",
        "switch",
        (_SWITCH, switch.WAIT),
        (_SWITCH, PLAIN),
        "a plain copy",
    ),
    Headline(
        "An answer from a sleeping service, whose 14 GB were parked",
        "sleep",
        (sleep.OURS, sleep.PARKED),
        (sleep.MOVED, sleep.PARKED),
        sleep.MOVED,
    ),
)


def measured(runs: Sequence[Results]) -> Iterator[tuple[Headline, Record, Figure, Figure]]:
    """Each headline that has figures, from the first of `runs` that has them."""
    for headline in HEADLINES:
        for results in runs:
            # The other headlines name sizes that only a GPU's run has.
            if results.device != "cuda" and headline.section != "start":
                continue
            with contextlib.suppress(LookupError):
                record = results.sections[headline.section]
                best = headline.against_best(record)
                yield best, record, record.figure(*best.ours), record.figure(*best.rival)
                break
