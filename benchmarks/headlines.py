"""The README's table: a few figures of the results, each beside its rival's."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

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
    # By name. Several rivals' figures are rates, and the table has the highest.
    rivals: Mapping[str, Cell]


_SWITCH = f"{switch.ONE}: {switch.LATER}"

HEADLINES = (
    Headline(
        "GPU memory for each further worker of an unedited program with a 14 GB Llama",
        "unchanged",
        (COLD, meters.FURTHER),
        {"stock PyTorch": (STOCK, meters.FURTHER)},
    ),
    Headline(
        "Time per call of that program",
        "unchanged",
        (COLD, unchanged.CALL),
        {"stock PyTorch": (STOCK, unchanged.CALL)},
    ),
    Headline(
        "A further worker with `--warm`, from `exec` to its first token",
        "start",
        (WARM, start.TOTAL),
        {"stock PyTorch": (STOCK, start.TOTAL)},
    ),
    Headline(
        "Getting a runner for a `.pt2` of 1,824 MiB",
        "attach",
        (OURS, attach.TIME),
        {"PyTorch's loader": (attach.STOCK, attach.TIME)},
    ),
    Headline(
        "Loading 14 GB",
        "load",
        (OURS, load.RATE),
        {each.name: (each.name, load.RATE) for each in (INSTANTTENSOR, FASTSAFETENSORS)},
    ),
    Headline(
        "Switching between two models of 14 GB",
        "switch",
        (_SWITCH, switch.WAIT),
        {"a plain copy": (_SWITCH, PLAIN)},
    ),
    Headline(
        "An answer from a sleeping service, whose 14 GB were parked",
        "sleep",
        (sleep.OURS, sleep.PARKED),
        {sleep.MOVED: (sleep.MOVED, sleep.PARKED)},
    ),
)


def measured(runs: Sequence[Results]) -> Iterator[tuple[str, Record, Figure, str, Figure]]:
    """Each headline's meaning, record, figure, rival and rival's figure.

    They come from the first of `runs` that has them.
    """
    for headline in HEADLINES:
        for results in runs:
            # The other headlines name sizes that only a GPU's run has.
            if results.device != "cuda" and headline.section != "start":
                continue
            with contextlib.suppress(LookupError):
                record = results.sections[headline.section]
                rivals = {name: record.figure(*cell) for name, cell in headline.rivals.items()}
                best = max(rivals.items(), key=lambda rival: rival[1].median)
                yield headline.meaning, record, record.figure(*headline.ours), *best
                break
