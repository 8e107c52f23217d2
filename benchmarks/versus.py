"""This checkout beside another: `python -m benchmarks.versus TREE PACKAGE`.

TREE holds the other's `client/` and `daemon/`, and PACKAGE is the reference model, from
`python -m weighthost.demo compile`. Each side has its own daemons, and the two take turns. Each
turn is a new process that has imported torch and weighthost, and started CUDA. If a step fails,
the others still run.
"""

import collections
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from benchmarks.checkpoints import Checkpoint

ROOT = Path(__file__).parents[1]
# Room for the loaders' contexts, and for the rounding of segments.
_SPARE_SHARE = 0.25

Samples = dict[str, list[float]]


class Side:
    """One checkout's daemon, and the process that takes its samples."""

    def __init__(self, tree: Path, device: str, flags: list[str], owned: ExitStack) -> None:
        folder = owned.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        path = [tree / "client", tree / "daemon", ROOT, os.environ.get("PYTHONPATH", ROOT)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "WEIGHTHOST_SOCKET": f"{folder}/socket",
        }
        flags = ["--device", "cuda:0" if device == "cuda" else device, *flags]
        _start(owned, ["weighthostd", *flags], env=environment, stderr=subprocess.DEVNULL)
        self._tree = tree
        self._sampler = _start(
            owned,
            ["benchmarks.versus_steps", device],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def begin(self, *step: object) -> None:
        assert self._sampler.stdin
        print(json.dumps(step), file=self._sampler.stdin, flush=True)

    def result(self) -> Samples:
        assert self._sampler.stdout
        samples: Samples | None = json.loads(self._sampler.stdout.readline())
        if samples is None:
            click.echo(f"A step has failed in {self._tree}", err=True)
        return samples or {}


def _start(owned: ExitStack, arguments: list[str], **options: Any) -> subprocess.Popen[str]:
    process = subprocess.Popen([sys.executable, "-m", *arguments], text=True, **options)
    owned.enter_context(process)
    owned.callback(process.kill)  # A daemon's orderly stop would first write weights to disk.
    return process


def _prepare(sides: list[Side], *step: object) -> None:
    """Nothing is timed, so both sides work at once."""
    for side in sides:
        side.begin(*step)
    for side in sides:
        side.result()


def _compare(sides: list[Side], seconds: float, *step: object) -> None:
    """Take turns for about `seconds`. Neither side always goes first."""
    samples = {side: collections.defaultdict[str, list[float]](list) for side in sides}
    deadline = time.monotonic() + seconds
    for number in itertools.count():
        began = time.monotonic()
        for side in reversed(sides) if number % 2 else sides:
            side.begin(*step)
            for figure, times in side.result().items():
                samples[side][figure] += [1000 * each for each in times]
        if 2 * time.monotonic() - began > deadline or not any(samples.values()):
            break
    for figure in samples[sides[0]] | samples[sides[1]]:
        ours, theirs = (samples[side][figure] for side in sides)
        ratio = (
            f"{statistics.median(ours) / statistics.median(theirs):.3f}" if ours and theirs else ""
        )
        click.echo(f"{figure:14} {_cell(ours):40} {_cell(theirs):40} {ratio}")


def _cell(times: list[float]) -> str:
    if not times:
        return "failed"
    return f"{statistics.median(times):8.3f} ({min(times):.3f} to {max(times):.3f}, n={len(times)})"


def _loads_and_switches(sides: list[Side], seconds: float, contents: Checkpoint) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        files = {
            name: str(contents.reseeded(seed).write(Path(folder, f"{name}.safetensors")).path)
            for seed, name in enumerate("ab")
        }
        _compare(sides, seconds, "load", files["a"])
        for name, file in files.items():
            _prepare(sides, "host", file, name)
        _prepare(sides, "switch", *files)  # These copy each model out for the first time.
        _compare(sides, seconds, "switch", *files)


@click.command(help=__doc__)
@click.argument("tree", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("package", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cuda", show_default=True)
@click.option("--gigabytes", default=14.0, show_default=True, help="Of each large checkpoint.")
@click.option(
    "--seconds", default=10.0, show_default=True, help="For each step; twice for updates."
)
def main(tree: Path, package: Path, device: str, gigabytes: float, seconds: float) -> None:
    contents = Checkpoint.of(int(gigabytes * 1e9))
    click.echo("Medians in ms, with their ranges: this checkout, the other, and their ratio")
    with ExitStack() as owned:
        # A switch needs a daemon with room for one model only.
        budget = ["--budget", str(int((1 + _SPARE_SHARE) * contents.size))]
        roomy, tight = (
            [Side(each, device, flags, owned) for each in (ROOT, tree)] for flags in ([], budget)
        )
        _prepare(roomy + tight, "wait")
        _compare(roomy, 2 * seconds, "update", contents.size)
        _prepare(roomy, "host", str(package), "reference")
        _compare(roomy, seconds, "attach_and_call", "reference")
        _prepare(roomy, "unload", "reference")
        _loads_and_switches(tight, seconds, contents)


if __name__ == "__main__":
    main()
