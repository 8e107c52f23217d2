"""What a run records, and the file that keeps it."""

import contextlib
import dataclasses
import json
import statistics
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

FORMAT = 2
DIRECTORY = Path(__file__).with_name("results")

Unit = Literal["s", "B", "B/s", "1/s"]


@dataclass(frozen=True)
class Figure:
    """One cell of a table. A row joins the first table that has its first column."""

    row: str
    column: str
    unit: Unit
    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Comparison:
    """A ratio of medians, and the target that it may have on a GPU."""

    label: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )


class NotMeasured(LookupError):
    pass


@dataclass
class Record:
    """One section's results. A file's sections may come from several runs."""

    commit: str
    machine: dict[str, str]
    seconds: float = 0
    figures: list[Figure] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Called after each attempt, so that a run that is killed keeps what it has measured.
        self.save: Callable[[], None] = lambda: None

    def add(self, row: str, column: str, unit: Unit, samples: Iterable[float]) -> None:
        """Add samples to a figure, which need not exist yet."""
        new = list(samples)
        try:
            self.figure(row, column).samples.extend(new)
        except NotMeasured:
            if new:
                self.figures.append(Figure(row, column, unit, new))

    def figure(self, row: str, column: str) -> Figure:
        for figure in self.figures:
            if (figure.row, figure.column) == (row, column):
                return figure
        raise NotMeasured(f"{row}: {column}")

    def median(self, row: str, column: str) -> float:
        """NaN if it was not measured, and so is whatever is computed from it."""
        try:
            return self.figure(row, column).median
        except NotMeasured:
            return float("nan")

    def ratio(self, row: str, other: str, column: str) -> float:
        return self.median(row, column) / (self.median(other, column) or float("nan"))

    def most(self, rows: Iterable[str], column: str) -> float:
        """The largest median among those of `rows` that were measured."""
        measured = set(rows).intersection(self.rows(column))
        return max((self.median(row, column) for row in measured), default=float("nan"))

    def rows(self, column: str) -> list[str]:
        return [figure.row for figure in self.figures if figure.column == column]

    @contextlib.contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        """Record an error in the block as the failure of `label`, and go on after it."""
        try:
            yield
        except Exception:
            self.fail(label)
        self.save()

    def fail(self, label: str) -> None:
        self.failures[label] = traceback.format_exc()
        print(f"  {label} failed:\n{self.failures[label]}", file=sys.stderr, flush=True)


@dataclass
class Results:
    device: str
    sections: dict[str, Record] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Results":
        stored = json.loads(path.read_text())
        if stored["format"] != FORMAT:
            raise ValueError(f"{path} has format {stored['format']}, not {FORMAT}; measure again")
        results = cls(stored["device"])
        for name, fields in stored["sections"].items():
            figures = [Figure(**each) for each in fields.pop("figures")]
            results.sections[name] = Record(**fields, figures=figures)
        return results

    def add(self, name: str, record: Record) -> None:
        """A section that measured nothing does not replace figures from before."""
        if record.figures or name not in self.sections:
            self.sections[name] = record

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        stored = {"format": FORMAT, **dataclasses.asdict(self)}
        partial.write_text(json.dumps(stored, indent=1) + "\n")
        partial.replace(path)
