"""The benchmark's options, and running its sections one after another."""

import dataclasses
import functools
import signal
import sys
import time
from pathlib import Path

import click
import torch

from benchmarks import machine, meters, report
from benchmarks.results import DIRECTORY, Record, Results
from benchmarks.run import FULL, QUICK, Run
from benchmarks.sections import SECTIONS, Section

# A section's time limit.
_SECONDS_PER_REPEAT = {"cuda": 50, "cpu": 200}

_package = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


class _Overdue(BaseException):
    """Not an Exception, so that it ends the section and not only the attempt that it falls in."""


def _names(context: click.Context, option: click.Parameter, value: str | None) -> list[str]:
    names = value.split(",") if value else list(SECTIONS)
    if unknown := [name for name in names if name not in SECTIONS]:
        raise click.BadParameter(f"there is no {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    return names


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--only", "names", metavar="SECTION,...", callback=_names, help=f"Of: {', '.join(SECTIONS)}."
)
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
@click.option("--reference", type=_package, help="The reference model, if it is compiled already.")
@click.option("--tiny", type=_package, help="The tiny model, if it is compiled already.")
@click.option(
    "--results",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to add to. Default: benchmarks/results/DEVICE.json, or with --quick, in build/.",
)
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default="/dev/shm",
    show_default=True,
    help="Where the Llamas' files go.",
)
@click.option(
    "--release",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=Path(__file__).parents[1] / ".cache/releases/8d3d832",
    help="The code that `sleep` is measured beside. Default: the last release, in .cache/.",
)
@click.option("--quick", is_flag=True, help="Small sizes and single samples: a trial of the code.")
@click.option("--repeats", type=click.IntRange(1), help="More take longer. Default: 3 on a GPU.")
@click.option(
    "--commit",
    envvar="BENCHMARK_COMMIT",
    show_envvar=True,
    help="The commit that the results record. Default: the checkout's, by git.",
)
def main(
    names: list[str],
    device: str,
    reference: Path | None,
    tiny: Path | None,
    path: Path | None,
    folder: Path,
    release: Path,
    quick: bool,
    repeats: int | None,
    commit: str | None,
) -> None:
    """Measure weighthost beside its rivals. Nothing else may use the GPU meanwhile.

    Exits with 1 if anything could not be measured, but not for a missed target.
    """
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device == "cuda" and not torch.cuda.is_available():
        raise click.ClickException("torch finds no GPU; run `weightctl doctor`")
    path = path or (Path("build/quick") if quick else DIRECTORY) / f"{device}.json"
    results = Results.read(path) if path.exists() else Results(device)
    if results.device != device:
        raise click.ClickException(f"{path} is for {results.device}; name another with --results")
    commit = commit or machine.commit()
    if not commit:
        raise click.ClickException("git does not know this code's commit; name it with --commit")
    facts = machine.describe(device)
    sizes = QUICK if quick else FULL[device]
    sizes = dataclasses.replace(sizes, repeats=repeats or sizes.repeats)
    packages = {package for name in names for package in SECTIONS[name].PACKAGES}
    failed = []

    def save(name: str, record: Record) -> None:
        results.add(name, record)
        results.write(path)

    # As an exception, so that the results are saved and the processes ended then too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with Run(device, sizes, folder, release, reference, tiny) as run:
        for name in names:
            click.echo(f"{name}:")
            record = Record(commit, facts)
            record.save = functools.partial(save, name, record)
            try:
                _measure(SECTIONS[name], run, record, packages)
            finally:
                record.save()
                for line in report.summary(SECTIONS[name], record, device):
                    click.echo(f"  {line}")
                click.echo(f"  {name} took {record.seconds:.1f} s")
            if record.failures:
                failed.append(name)
    click.echo(f"Wrote {path}.")
    if failed:
        raise click.ClickException(f"there were failures in {', '.join(failed)}")


def _measure(section: Section, run: Run, record: Record, packages: set[str]) -> None:
    """The first section that needs a package compiles all of the run's `packages`."""
    limit = _SECONDS_PER_REPEAT[run.device] * max(3, run.sizes.repeats)

    def overdue(*_: object) -> None:
        raise _Overdue(f"the section took over {limit} s")

    began = time.monotonic()
    signal.signal(signal.SIGALRM, overdue)
    try:
        if section.PACKAGES:
            run.compile(packages)  # With a time limit of its own.
        signal.alarm(limit)
        meters.settle(run.device)
        section.measure(run, record)
    except (Exception, _Overdue):
        record.fail("the section")
    except BaseException:
        record.fail("the run")
        raise
    finally:
        signal.alarm(0)
        record.seconds = round(time.monotonic() - began, 1)
