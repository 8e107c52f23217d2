"""The benchmark's options, and running its sections one after another."""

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

_SECTION_SECONDS = {"cuda": 150, "cpu": 900}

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
@click.option("--quick", is_flag=True, help="Small sizes and single samples: a trial of the code.")
def main(
    names: list[str],
    device: str,
    reference: Path | None,
    tiny: Path | None,
    path: Path | None,
    quick: bool,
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
    command = f"python -m benchmarks --device {device}{' --quick' if quick else ''}"
    facts = machine.describe(device)

    # As an exception, so that the results are saved and the processes ended then too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with Run(device, QUICK if quick else FULL[device], reference, tiny) as run:
        for name in names:
            click.echo(f"{name}:")
            record = Record(command, facts)
            try:
                _measure(name, SECTIONS[name], run, record)
            finally:
                if record.figures or record.failures:
                    results.sections[name] = record
                    results.write(path)
            for line in report.summary(SECTIONS[name], record, device):
                click.echo(f"  {line}")
            click.echo(f"  {name} took {record.seconds:.1f} s")
    failed = [
        name for name in names if name in results.sections and results.sections[name].failures
    ]
    click.echo(
        f"Wrote {path}." + (f" There were failures in {', '.join(failed)}." if failed else "")
    )
    sys.exit(bool(failed))


def _measure(name: str, section: Section, run: Run, record: Record) -> None:
    def overdue(*_: object) -> None:
        raise _Overdue(f"{name} took over {_SECTION_SECONDS[run.device]} s")

    began = time.monotonic()
    signal.signal(signal.SIGALRM, overdue)
    try:
        # Compiling has a time limit of its own.
        for package in section.PACKAGES:
            getattr(run, package)
        signal.alarm(_SECTION_SECONDS[run.device])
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
