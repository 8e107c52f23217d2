"""`python -m benchmarks.report`: docs/benchmarks.md and the README's figures, from the results."""

import inspect
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from benchmarks import headlines
from benchmarks.results import DIRECTORY, Comparison, Figure, Record, Results, Unit
from benchmarks.sections import SECTIONS, Section

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
README = Path(__file__).parents[1] / "README.md"

# The README's table is what follows this line, up to the next empty one.
_MARK = "<!-- Drawn by `python -m benchmarks.report`. Do not edit. -->\n\n"

_OPENING = """\
# Benchmarks

<!-- Drawn by `python -m benchmarks.report` from benchmarks/results/. Do not edit. -->

Each table names the commit and the hardware that it was measured on, and says nothing of later
code. A figure is the median of its samples, followed by their range and number. A figure without a
range is a single sample. Ratios are of medians from one run. [Method](#method) describes the
models; where a table was measured on other weights, its first line says so.\
"""

_METHOD = """\
## Method

**The Llama** has the shapes of Llama 2 7B and one more layer: 14 GB of bfloat16, in one safetensors
file in `/dev/shm`. Its weights are made up, with a trained model's spread of exponents. Each row is
a random stretch of a pool of normal values, times 0.02 and two log-normal factors: one for the
tensor (sigma 0.2), and one for the row (sigma 0.3). A tensor's 7 commonest exponents then cover
96.9% of its values, and 15 cover 99.97%. In the trained SmolLM2-135M they cover 96.8% and
99.97%.

**The reference model** is Linear(16384, 16384), ReLU, Linear(16384, 12800) in fp32, which is 1,824
MiB. It is compiled with default settings, and called with a batch of four. The tiny model has the
widths 64, 128 and 32. On the CPU the reference model has a quarter of each width, and the Llama a
tenth of the bytes.

**The stock loader** is PyTorch's `AOTIModelPackageLoader`, without the seconds that
`aoti_load_package` adds by importing the compiler. **A plain copy** moves a model's number of bytes
from pinned host memory to the GPU, on one stream.

The benchmark checks what it times: every bit of the weights, or a model's answer. It waits for the
digest that follows a load before it times anything else. The GPUs were in virtual machines on
shared hosts. Times that depend on the processor or the bus differ by up to a factor of two between
such hosts, so compare only within a table.

```sh
python -m benchmarks                       # writes benchmarks/results/DEVICE.json
python -m benchmarks --only load,switch    # measures these sections again, and keeps the rest
python -m benchmarks.report                # draws this page, and the README's table
python -m benchmarks.report FILE           # first takes in results from another machine
```

Run these in a checkout, after `pip install -e '.[bench]'`. fastsafetensors needs `libcudart.so` on
the library path. A GPU run needs an 80 GB card that nothing else uses, 128 GB of host memory, and
42 GB in `/dev/shm` or in the `--folder` that you name. Results are stored as they come, and one
section's failure does not stop the next. `--quick` tries the code at tiny sizes, and `--commit`
names the commit where there is no git history.\
"""


def _scale(value: float, unit: Unit | None) -> tuple[float, str]:
    if unit == "s":
        return (1, " s") if value >= 1 else (1e-3, " ms") if value >= 1e-3 else (1e-6, " µs")
    return {"B": (2**20, " MiB"), "B/s": (1e9, " GB/s"), "1/s": (1, ""), None: (1, "")}[unit]


def _number(value: float, unit: Unit | None) -> str:
    return f"{round(value):,}" if abs(value) >= 99.95 or unit == "B" else f"{value:.3g}"


def _amount(value: float, unit: Unit | None) -> str:
    divisor, name = _scale(value, unit)
    return _number(value / divisor, unit) + name


def _cell(figure: Figure) -> str:
    text, samples = _amount(figure.median, figure.unit), figure.samples
    if len(samples) == 1:
        return text
    divisor, _ = _scale(figure.median, figure.unit)
    least, most = (_number(pick(samples) / divisor, figure.unit) for pick in (min, max))
    return f"{text} ({least} to {most}, n={len(samples)})"


def _verdict(comparison: Comparison, device: str) -> str:
    least, most = comparison.at_least, comparison.at_most
    if device != "cuda" or (least is None and most is None):
        return ""
    target = f"at most {most:g}" if least is None else f"at least {least:g}"
    return f" (the target, {target}, is {'met' if comparison.met else 'missed'})"


def _comparisons(section: Section, record: Record, device: str) -> Iterator[str]:
    for each in section.compare(record):
        if not math.isnan(each.value):
            yield f"- {each.label}: **{_number(each.value, None)}**{_verdict(each, device)}"


def summary(section: Section, record: Record, device: str) -> Iterator[str]:
    """Lines for the terminal."""
    for table in _tables(record):
        yield from table.splitlines()
    yield from _comparisons(section, record, device)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(head) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))


def _tables(record: Record) -> Iterator[str]:
    rows: dict[str, dict[str, str]] = {}
    for figure in record.figures:
        rows.setdefault(figure.row, {})[figure.column] = _cell(figure)
    tables: list[tuple[list[str], list[str]]] = []
    for row, cells in rows.items():
        table = next((each for each in tables if next(iter(cells)) in each[0]), None)
        if table is None:
            tables.append(table := ([], []))
        if set(table[0]) < set(cells):
            table[0].clear()  # This row has all the columns, and so their order.
        table[0].extend([column for column in cells if column not in table[0]])
        table[1].append(row)
    for columns, names in tables:
        body = ([row, *(rows[row].get(column, "") for column in columns)] for row in names)
        yield _table(["", *columns], body)


def _measured(section: Section, record: Record, device: str) -> Iterator[str]:
    hardware = record.machine.get("GPU", "the CPU")
    yield f"**Commit `{record.commit}`, on {hardware}.** " + " ".join(
        f"{name}: {fact}." for name, fact in record.notes.items()
    )
    yield from _tables(record)
    failures = [f"- Failed: {label}. The results file has the error." for label in record.failures]
    yield "\n".join([*_comparisons(section, record, device), *failures])
    yield f"<sub>{record.machine['Host']}. {record.machine['Versions']}.</sub>"


def _title_and_method(section: Section) -> tuple[str, str]:
    title, _, method = (inspect.getdoc(section) or "").partition("\n\n")
    return title, method


def _place(record: Record) -> str:
    return f"`{record.commit}`, {record.machine.get('GPU', 'CPU').split(',')[0]}"


def _contents(runs: Sequence[Results]) -> str:
    lines = ["| Section | `--only` | Measured at |", "| --- | --- | --- |"]
    for name, section in SECTIONS.items():
        title, _ = _title_and_method(section)
        anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        places = [_place(each.sections[name]) for each in runs if name in each.sections]
        lines.append(f"| [{title}](#{anchor}) | `{name}` | {'; '.join(places) or 'Not yet'} |")
    return "\n".join(lines)


def _runs(directory: Path) -> list[Results]:
    """The GPU's first."""
    runs = [Results.read(path) for path in directory.glob("*.json")]
    return sorted(runs, key=lambda results: results.device != "cuda")


def readme(directory: Path) -> str:
    """The README, with its table drawn again."""
    lines = ["| | weighthost | Beside | Measured at |", "|---|---:|---|---|"]
    for meaning, record, ours, rival, theirs in headlines.measured(_runs(directory)):
        first, second = (_amount(each.median, each.unit) for each in (ours, theirs))
        beside = f"{second} for {rival}"
        place = _place(record) + ("" if "GPU" in record.machine else ", a smaller model")
        lines.append(f"| {meaning} | {first} | {beside} | {place} |")
    before, _, rest = README.read_text().partition(_MARK)
    return before + _MARK + "\n".join(lines) + rest[rest.index("\n\n") :]


def page(directory: Path) -> str:
    runs = _runs(directory)
    parts = [_OPENING, _contents(runs)]
    for name, section in SECTIONS.items():
        title, method = _title_and_method(section)
        parts += [f"## {title}", method]
        if not any(name in results.sections for results in runs if results.device == "cuda"):
            parts.append("This has not yet been measured on a GPU.")
        for results in runs:
            if name in results.sections:
                parts += _measured(section, results.sections[name], results.device)
    return "\n\n".join(part.strip() for part in [*parts, _METHOD] if part) + "\n"


def take_in(file: Path, directory: Path) -> None:
    new = Results.read(file)
    path = directory / f"{new.device}.json"
    stored = Results.read(path) if path.exists() else Results(new.device)
    for name, record in new.sections.items():
        stored.add(name, record)
    stored.write(path)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(files: tuple[Path, ...]) -> None:
    """Add the sections in FILES to benchmarks/results/, and draw the docs' figures from that."""
    for file in files:
        take_in(file, DIRECTORY)
    PAGE.write_text(page(DIRECTORY))
    README.write_text(readme(DIRECTORY))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.report")
