"""The plot of memory against workers."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Record
from benchmarks.sections import memory

# Colours that readers with any kind of colour blindness can tell apart, and a marker for each.
_LINES = {
    "Private copies, AOTI": ("#d55e00", "s"),
    "The recipe, AOTI": ("#e69f00", "^"),
    "The recipe, eager": ("#999999", "v"),
    "weighthost, AOTI": ("#0072b2", "o"),
    f"weighthost, AOTI{memory.SMALLER}": ("#009e73", "D"),
}


def draw(record: Record, device: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for row, (colour, marker) in _LINES.items():
        if points := memory.curve(record, row):
            gibibytes = [size / 2**30 for size in points.values()]
            label = f"{row}: {gibibytes[-1]:.1f} GiB"
            axes.plot(list(points), gibibytes, color=colour, marker=marker, label=label)
            axes.set_xticks(list(points))
    hardware = record.machine.get("GPU", record.machine["Host"]).split(",")[0]
    axes.set_title(f"Workers on the reference model ({hardware})")
    axes.set_xlabel("Workers")
    axes.set_ylabel("GPU memory, GiB" if device == "cuda" else "Memory (PSS), GiB")
    axes.set_ylim(bottom=0)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "weighthost", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
