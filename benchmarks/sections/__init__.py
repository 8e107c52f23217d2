"""One module for each section of the page. Its docstring is that section's title and method."""

from collections.abc import Iterator
from typing import Protocol

from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.sections import (
    attach,
    calls,
    load,
    memory,
    restart,
    sleep,
    start,
    switch,
    throughput,
    unchanged,
    update,
)


class Section(Protocol):
    @property
    def PACKAGES(self) -> tuple[str, ...]:
        """The compiled models that it needs, as attributes of a Run."""

    def measure(self, run: Run, record: Record) -> None: ...

    def compare(self, record: Record) -> Iterator[Comparison]: ...


SECTIONS: dict[str, Section] = {
    "unchanged": unchanged,
    "start": start,
    "load": load,
    "switch": switch,
    "sleep": sleep,
    "update": update,
    "restart": restart,
    "memory": memory,
    "attach": attach,
    "calls": calls,
    "throughput": throughput,
}
