"""One module for each part of the report. Its docstring is that part's title and method."""

from collections.abc import Iterator
from typing import Protocol

from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.sections import (
    answer,
    attach,
    budget,
    calls,
    cluster,
    disk,
    finetunes,
    further,
    growth,
    host,
    load,
    memory,
    mps,
    package,
    restart,
    sleep,
    start,
    storage,
    swap,
    switch,
    tensors,
    throughput,
    trace,
    unchanged,
)


class Section(Protocol):
    @property
    def PACKAGES(self) -> tuple[str, ...]:
        """The compiled models that it needs, as attributes of a Run."""

    def measure(self, run: Run, record: Record) -> None: ...

    def compare(self, record: Record) -> Iterator[Comparison]: ...


SECTIONS: dict[str, Section] = {
    "load": load,
    "package": package,
    "attach": attach,
    "tensors": tensors,
    "answer": answer,
    "calls": calls,
    "further": further,
    "memory": memory,
    "throughput": throughput,
    "mps": mps,
    "unchanged": unchanged,
    "start": start,
    "restart": restart,
    "swap": swap,
    "cluster": cluster,
    "finetunes": finetunes,
    "switch": switch,
    "trace": trace,
    "sleep": sleep,
    "budget": budget,
    "growth": growth,
    "disk": disk,
    "storage": storage,
    "host": host,
}
