"""`python -m benchmarks.report`: the docs' pages and plot, drawn from the results files."""

import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from benchmarks.results import DIRECTORY, Comparison, Figure, Record, Results, Unit
from benchmarks.sections import SECTIONS, Section, memory

_DOCS = Path(__file__).parent.parent / "docs"
_PLOT = "memory.svg"
_WHERE = {"cuda": "On a GPU", "cpu": "On the CPU"}
# Of a section with more targets than this, the page of targets has only those that are missed.
_OVERVIEW_ROWS = 4

_GENERATED = (
    "<!-- Drawn by `python -m benchmarks.report` from benchmarks/results/. Do not edit. -->"
)

# The summary's figures: a section, the label of one of its comparisons, and a label that needs no
# context.
_HEADLINES = (
    ("memory", "Each further worker", "Memory for each further worker"),
    (
        "memory",
        "Each further worker, with smaller contexts",
        "The same, with smaller CUDA contexts",
    ),
    (
        "memory",
        "Each further worker: times less than private",
        "A further worker: times less than with private weights",
    ),
    (
        "unchanged",
        "Times sooner that a further worker has its first token",
        "An unedited program's further worker: times sooner",
    ),
    ("start", "Times sooner, warm", "From `exec` to the first token, warm: times sooner"),
    ("attach", "Time to a runner", "Time to attach a package"),
    ("attach", "Times faster than the stock loader", "Attach: times faster than the stock loader"),
    ("answer", "Times faster than the stock loader", "A new process's first answer: times faster"),
    (
        "calls",
        "Reference model: time, over the stock loader's",
        "Time per call, over the stock loader's",
    ),
    ("load", "Rate, over the fastest rival's", "A load's rate, over the fastest rival's"),
    ("switch", "A switch: wait, over the ceiling's", "A switch of models, over a plain copy"),
    ("mps", "Processes under MPS: requests, over threads'", "Requests under MPS, over threads'"),
    ("sleep", "A sleeping service takes", "A sleeping service's memory"),
    ("swap", "A client's pause", "A client's pause for an update"),
    ("restart", "Stored descriptors: time to attach", "Time until a restarted daemon serves"),
    ("finetunes", "Memory, over the base's", "A base and ten fine-tunes: memory, over the base's"),
)

_METHOD = """\
## Running the benchmarks

```sh
python -m benchmarks                       # writes benchmarks/results/DEVICE.json
python -m benchmarks --only load,attach    # measures these sections again, and keeps the rest
python -m benchmarks.report                # draws these pages
```

Run the commands in a checkout that has the development dependencies and `fastsafetensors`. A GPU
run also needs `instanttensor`, and `libcudart.so` on the library path for `fastsafetensors`. A GPU
run is sized for an 80 GB card that nothing else uses, 128 GB of host memory and 40 GB in
`/dev/shm`. `--reference` and `--tiny` name packages that are compiled already, and `--quick` tries
the code at small sizes.

## The models

The reference model is Linear(16384, 16384), ReLU, Linear(16384, 12800) in fp32, compiled with
default settings and called with a batch of four. On the CPU each width is a quarter of that. The
tiny model has the widths 64, 128 and 32. The stock loader is `AOTIModelPackageLoader`, without the
seconds that `aoti_load_package` adds by importing the compiler.

## Reading the figures

A figure is the median of its samples, followed by their range and number. A figure without a range
is a single sample. Ratios are of medians, and the targets apply to a GPU.

The benchmark checks every timed result: each byte of a checkpoint, and a model's output against the
stock loader's, bit for bit where the same kernels run on as many threads. The benchmark waits for
the digest that follows each load before it times anything else. Loaders stay warm only in the
measurements of loading and switching, since their contexts would blur the figures for memory.

The GPU figures are from a virtual machine on a shared host. Figures that depend on the processor (a
load's rate, an attach, `publish`) differ by up to a factor of two between such hosts, and the
factor is not the same for each rival. `publish` costs the processor about as much on any GPU, so
its ratio to a copy is worse on a GPU with faster memory. Two pages may be from different hosts, but
both sides of a ratio are from the same host. A page names its hardware where that is not as below.
"""


def _scale(value: float, unit: Unit | None) -> tuple[float, str]:
    if unit == "s":
        return (1, " s") if value >= 1 else (1e-3, " ms") if value >= 1e-3 else (1e-6, " µs")
    return {"B": (2**20, " MiB"), "B/s": (1e9, " GB/s"), "1/s": (1, ""), None: (1, "")}[unit]


def _number(value: float, unit: Unit | None) -> str:
    return f"{round(value):,}" if abs(value) >= 99.95 or unit == "B" else f"{value:.3g}"


def _amount(value: float, unit: Unit | None) -> str:
    if math.isnan(value):
        return "not measured"
    divisor, name = _scale(value, unit)
    return _number(value / divisor, unit) + name


def _cell(figure: Figure) -> str:
    text, samples = _amount(figure.median, figure.unit), figure.samples
    if len(samples) == 1:
        return text
    divisor, _ = _scale(figure.median, figure.unit)
    least, most = (_number(pick(samples) / divisor, figure.unit) for pick in (min, max))
    return f"{text} ({least} to {most}, n={len(samples)})"


def _verdict(comparison: Comparison, device: str) -> tuple[str, str]:
    """The target, and how it went."""
    least, most = comparison.at_least, comparison.at_most
    bound = most if least is None else least
    if bound is None or device != "cuda":
        return "", ""
    target = f"at {'most' if least is None else 'least'} {_amount(bound, comparison.unit)}"
    if math.isnan(comparison.value):
        return target, "**unknown**"
    if comparison.met:
        return target, "met"
    return target, "within the spread" if comparison.within_spread else "**missed**"


def _comparisons(section: Section, record: Record, device: str) -> list[tuple[str, ...]]:
    return [
        (each.label, _amount(each.value, each.unit), *_verdict(each, device))
        for each in section.compare(record)
    ]


def summary(section: Section, record: Record, device: str) -> Iterator[str]:
    """Lines for the terminal."""
    for label, value, target, verdict in _comparisons(section, record, device):
        yield f"{label}: {value}" + (f" ({target}: {verdict.strip('*')})" if target else "")


def _table(head: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["---:"] * (len(head) - labels)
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
        table[0].extend([column for column in cells if column not in table[0]])
        table[1].append(row)
    for columns, names in tables:
        body = ([row, *(rows[row].get(column, "") for column in columns)] for row in names)
        yield _table(["", *columns], body)


def _setting(record: Record) -> str:
    facts = {"Command": f"`{record.command}`", **record.machine}
    return "\n".join(f"- {name}: {fact}" for name, fact in facts.items())


def _usual_setting(results: Results) -> str:
    settings = [_setting(record) for record in results.sections.values()]
    return max(settings, key=settings.count)


def _measured(name: str, results: Results) -> Iterator[str]:
    record, device = results.sections[name], results.device
    yield f"## {_WHERE[device]}"
    if _setting(record) != _usual_setting(results):
        yield _setting(record)
    yield from _tables(record)
    if comparisons := _comparisons(SECTIONS[name], record, device):
        head = ("", "Result", "Target", "")[: 4 if any(row[2] for row in comparisons) else 2]
        yield _table(head, (row[: len(head)] for row in comparisons))
    notes = [f"- {label}: {note}" for label, note in record.notes.items()]
    notes += [f"- Failed: {label}. The results file has the error." for label in record.failures]
    if notes:
        yield "\n".join(notes)
    for label, profile in record.profiles.items() if device == "cuda" else ():
        title = f"Profile, with cProfile's overhead: {label.replace('`', '')}"
        yield f"<details><summary>{title}</summary>\n\n```\n{profile}\n```\n\n</details>"


def _title(section: Section) -> tuple[str, str]:
    title, _, method = (inspect.getdoc(section) or "").partition("\n\n")
    return title, method


def _targets(results: Results) -> Iterator[Sequence[str]]:
    for name, section in SECTIONS.items():
        if record := results.sections.get(name):
            rows = [row for row in _comparisons(section, record, results.device) if row[2]]
            met = sum(row[3] == "met" for row in rows)
            if len(rows) > _OVERVIEW_ROWS:
                missed = [row for row in rows if row[3].startswith("**")]
                rows = [("Comparisons that meet their target", f"{met} of {len(rows)}", "", "")]
                rows += missed
            for index, row in enumerate(rows):
                yield "" if index else f"[{_title(section)[0]}]({name}.md)", *row


def _page(title: str, *parts: str) -> str:
    return "\n\n".join([f"# {title}", _GENERATED, *parts]) + "\n"


def _headlines(runs: Sequence[Results]) -> Iterator[Sequence[str]]:
    for name, label, meaning in _HEADLINES:
        cells = []
        for results in runs:
            record = results.sections.get(name)
            rows = _comparisons(SECTIONS[name], record, results.device) if record else []
            cells.append(next((row[1] for row in rows if row[0] == label), ""))
        if any(cells):
            yield f"[{meaning}](benchmarks/{name}.md)", *cells


def _summary_page(runs: Sequence[Results]) -> str:
    links = (f"[{_title(each)[0]}](benchmarks/{name}.md)" for name, each in SECTIONS.items())
    return _page(
        "Benchmarks",
        "The main figures, as medians. The stock loader is PyTorch's own. Models are smaller on\n"
        "the CPU, so compare within a column. [Method and hardware](benchmarks/method.md) says\n"
        "how to measure again, and [Targets](benchmarks/targets.md) lists what is met and missed.",
        _table(["", *(_WHERE[results.device] for results in runs)], _headlines(runs)),
        f"Every measurement has a page: {' · '.join(links)}",
    )


def _method_page(runs: Sequence[Results]) -> str:
    parts = [_METHOD.rstrip()]
    for results in runs:
        parts += [f"## Hardware: {_WHERE[results.device].removeprefix('On ')}"]
        parts += [_usual_setting(results)]
    return _page("Method and hardware", *parts)


def _targets_page(runs: Sequence[Results]) -> str:
    rows = [row for results in runs for row in _targets(results)]
    return _page(
        "Targets",
        "The targets apply to a GPU. For a measurement with many targets, this table counts those\n"
        "that are met and lists those that are missed.",
        _table(("Measurement", "", "Result", "Target", ""), rows, 2),
    )


def _section_page(name: str, runs: Sequence[Results], plotted: Results | None) -> str:
    title, method = _title(SECTIONS[name])
    parts = [
        method,
        f"To measure again, run `python -m benchmarks --only {name}`. See also\n"
        "[the method and hardware](method.md), and [the summary](../benchmarks.md).",
    ]
    if SECTIONS[name] is memory and plotted:
        parts.append(f"![Memory against the number of workers](../{_PLOT})")
    for results in runs:
        if name in results.sections:
            parts += _measured(name, results)
    return _page(title, *parts)


def pages(runs: Sequence[Results], plotted: Results | None) -> dict[str, str]:
    """Each page's text, by its path in the docs."""
    return {
        "benchmarks.md": _summary_page(runs),
        "benchmarks/method.md": _method_page(runs),
        "benchmarks/targets.md": _targets_page(runs),
        **{f"benchmarks/{name}.md": _section_page(name, runs, plotted) for name in SECTIONS},
    }


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--docs", type=click.Path(exists=True, file_okay=False, path_type=Path), default=_DOCS
)
def main(files: tuple[Path, ...], docs: Path) -> None:
    """Draw benchmarks.md, benchmarks/ and memory.svg from FILES, or benchmarks/results/*.json."""
    runs = [Results.read(path) for path in files or sorted(DIRECTORY.glob("*.json"))]
    runs.sort(key=lambda results: results.device != "cuda")
    with_memory = (each for each in runs if "memory" in each.sections)
    plotted = next((each for each in with_memory if each.sections["memory"].figures), None)
    if plotted:
        # Here, so that measuring needs no matplotlib.
        from benchmarks import plot

        plot.draw(plotted.sections["memory"], plotted.device, docs / _PLOT)
    (docs / "benchmarks").mkdir(exist_ok=True)
    for path, text in pages(runs, plotted).items():
        (docs / path).write_text(text)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.report")
