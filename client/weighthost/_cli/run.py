"""`weightctl run`: start a program that is not edited, on shared weights."""

import math
import os
import sys

import click

from weighthost._cli.options import socket, socket_option
from weighthost._run import launch

# What a shell exits with.
_NOT_FOUND, _NOT_RUNNABLE = 127, 126


def _seconds(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise click.BadParameter("give a number of seconds above 0")
    return value


@click.command(context_settings={"allow_interspersed_args": False})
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
@click.option("--strict", is_flag=True, help="Fail where weights cannot be shared.")
@click.option(
    "--private",
    multiple=True,
    metavar="PATTERN",
    help="Give each process its own copy of these tensors. May be repeated.",
)
@socket_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], mps: bool, **options: object) -> None:
    """Run COMMAND, whose Python processes then share the weights that they load."""
    launch.pass_on(options, with_mps=mps)
    if named := socket():
        os.environ["WEIGHTHOST_SOCKET"] = os.path.abspath(named)
    try:
        launch.become(command)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        click.echo(f"Error: cannot run {command[0]!r}: {why}; check the command", err=True)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE)
