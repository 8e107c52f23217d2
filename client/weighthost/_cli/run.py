"""`weightctl run`."""

import math
import os
import signal
import sys

import click

from weighthost._cli.options import socket
from weighthost._run import site


def _seconds(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise click.BadParameter("give a number of seconds above 0")
    return value


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--label", help="Name the service in ps, show and the metrics.")
@click.option("--follow", is_flag=True, help="Update to each new version of a hosted source.")
@click.option(
    "--sleep-after",
    type=float,
    callback=_seconds,
    metavar="SECONDS",
    help="Give up the GPU's memory after so long without a call.",
)
@click.option(
    "--mps", is_flag=True, help="Start or join NVIDIA's MPS, so that the workers' kernels overlap."
)
@click.option("--warm", is_flag=True, help="Start from a parent that has done the imports.")
@click.option("--strict", is_flag=True, help="Fail where weights cannot be shared.")
@click.option(
    "--private",
    multiple=True,
    metavar="PATTERN",
    help="Give each process its own copy of these tensors. May be repeated.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], mps: bool, warm: bool, **options: object) -> None:
    """Run COMMAND, whose Python processes then share the weights that they load."""
    site.pass_on(options, with_mps=mps)
    if warm:
        os.environ["WEIGHTHOST_WARM"] = "1"
    if named := socket():
        os.environ["WEIGHTHOST_SOCKET"] = os.path.abspath(named)
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # In place of this process, so that the command has its own signals, streams and status.
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        click.echo(f"Error: cannot run {command[0]!r}: {why}; check the command", err=True)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # As a shell does.
