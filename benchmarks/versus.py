"""This checkout beside another: `python -m benchmarks.versus TREE PACKAGE`.

TREE holds the other's `client/` and `daemon/`, and PACKAGE is the reference model, from
`python -m weighthost.demo compile`. Each side has its own daemons, and the two take turns. Each
sample is a new process that has imported torch and weighthost, and started CUDA.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.checkpoints import Checkpoint

ROOT = Path(__file__).parents[1]
# Room for the loaders' contexts, and for the rounding of segments.
_SPARE_SHARE = 0.25

Samples = dict[str, list[float]]


class Side:
    """One checkout's daemon, and the process that takes its samples."""

    def __init__(self, tree: Path, device: str, budget: int, owned: contextlib.ExitStack) -> None:
        folder = owned.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        path = [tree / "client", tree / "daemon", ROOT, os.environ.get("PYTHONPATH", ROOT)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "WEIGHTHOST_SOCKET": f"{folder}/socket",
        }
        options = ["--device", "cuda:0" if device == "cuda" else device, "--budget", str(budget)]
        daemon = subprocess.Popen(
            [sys.executable, "-m", "weighthostd", *options],
            env=environment,
            stderr=subprocess.DEVNULL,
        )
        owned.enter_context(daemon)
        owned.callback(daemon.terminate)
        self._sampler = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.versus_steps", device],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        owned.enter_context(self._sampler)
        self.samples: Samples = {}

    def step(self, *step: object) -> dict[str, float]:
        assert self._sampler.stdin and self._sampler.stdout
        print(json.dumps(step), file=self._sampler.stdin, flush=True)
        seconds: dict[str, float] = json.loads(self._sampler.stdout.readline())
        return seconds

    def sample(self, *step: object) -> None:
        for figure, seconds in self.step(*step).items():
            self.samples.setdefault(figure, []).append(seconds)


def _turns(sides: list[Side], rounds: int) -> Iterator[Side]:
    """Neither side always goes first."""
    for number in range(rounds):
        yield from reversed(sides) if number % 2 else sides


def _measure(sides: list[Side], package: Path, files: dict[str, Path], rounds: int) -> None:
    for side in sides:
        side.step("host", str(package), "reference")
    for side in _turns(sides, 2 * rounds):
        side.sample("attach_and_call", "reference")
    for side in sides:
        side.step("unload", "reference")
    for side in _turns(sides, rounds):
        side.sample("load", str(files["a"]))
    for side in sides:
        for name, file in files.items():
            side.step("host", str(file), name)
        side.step("switch", "a", "b")  # These copy each model out for the first time.
    for side in _turns(sides, rounds):
        side.sample("switch", "a", "b")


@click.command(help=__doc__)
@click.argument("tree", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("package", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cuda", show_default=True)
@click.option("--gigabytes", default=14.0, show_default=True, help="Of each large checkpoint.")
@click.option("--rounds", default=7, show_default=True)
def main(tree: Path, package: Path, device: str, gigabytes: float, rounds: int) -> None:
    contents = Checkpoint.of(int(gigabytes * 1e9))
    budget = int(contents.size * (1 + _SPARE_SHARE))
    with contextlib.ExitStack() as owned:
        folder = Path(owned.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        sides = [Side(each, device, budget, owned) for each in (ROOT, tree)]
        files = {
            name: contents.reseeded(seed).write(folder / f"{name}.safetensors").path
            for seed, name in enumerate("ab")
        }
        _measure(sides, package, files, rounds)
    click.echo("Medians in ms, with their ranges: this checkout, the other, and their ratio")
    for figure in sides[0].samples:
        both = [[1000 * seconds for seconds in side.samples[figure]] for side in sides]
        ours, theirs = map(statistics.median, both)
        cells = [f"{statistics.median(e):8.3f} ({min(e):.3f} to {max(e):.3f})" for e in both]
        click.echo(f"{figure:14} {cells[0]:34} {cells[1]:34} {ours / theirs:.3f}")


if __name__ == "__main__":
    main()
