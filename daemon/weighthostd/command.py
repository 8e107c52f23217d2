"""The `weighthostd` command."""

import asyncio
import signal
import subprocess
import sys
from typing import Any

import click

from weighthost._protocol.names import CPU
from weighthost._version import __version__
from weighthost.errors import DeviceError, WeightHostError
from weighthostd.common import logs, open_files
from weighthostd.config import parse
from weighthostd.config.settings import Settings
from weighthostd.run import serve
from weighthostd.state.notify import Notifier


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--config", metavar="FILE", help="A TOML file, read again on SIGHUP. Flags override it."
)
@click.option(
    "--socket",
    metavar="PATH",
    help="Where to listen. Default: WEIGHTHOST_SOCKET, else in the user's runtime directory, "
    "else /run/weighthost/weighthost.sock.",
)
@click.option(
    "--state",
    metavar="FOLDER",
    help="Where published weights are kept across restarts and reboots. Default: STATE_DIRECTORY, "
    "else in ~/.local/state for a socket in /run, else beside the socket.",
)
@click.option(
    "--device",
    metavar="auto|cpu|cuda:N",
    help="Where a model goes if its load names no device. Default: auto, the first GPU if any.",
)
@click.option(
    "--budget",
    metavar="SIZE",
    help="The most to hold on each device, such as 20GiB or 80%. Idle models are parked to keep "
    "to it.",
)
@click.option(
    "--attach-group",
    multiple=True,
    metavar="GROUP",
    help="Let this group (a name or a number) attach and list models. May be repeated.",
)
@click.option(
    "--load-group",
    multiple=True,
    metavar="GROUP",
    help="Let this group load and unload models too. May be repeated.",
)
@click.option(
    "--linger",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="How long a model loaded by weighthost.load_package stays after its last client. "
    f"Default: {Settings.linger:g}.",
)
@click.option("--metrics", metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz there.")
@click.option("--log-format", type=click.Choice(["text", "json"]), help="Default: text.")
@click.option("--check", is_flag=True, help="Check the flags and the configuration, and exit.")
@click.version_option(__version__, prog_name="weighthostd")
def main(check: bool, **options: Any) -> None:
    """Hold one copy of each model's weights, for any number of processes to run on."""
    flags = parse.Flags(**options)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is something to read again.
    open_files.raise_limit()
    try:
        settings = _settings(flags)
        if check:
            for warning in settings.warnings:
                click.echo(f"warning: {warning}", err=True)
            click.echo(f"{parse.file_of(flags) or 'the configuration'} is sound")
            return
        logs.set_up(settings.log_format)
        asyncio.run(serve(settings, lambda: _settings(flags), Notifier()))
    except WeightHostError as error:
        raise click.ClickException(str(error)) from None


def _settings(flags: parse.Flags) -> Settings:
    settings = parse.read_settings(flags)
    if settings.device not in ("auto", CPU):
        # Asked of a subprocess, which keeps the driver out of the daemon.
        command = [sys.executable, "-P", "-m", "weighthostd.loader.placement", settings.device]
        probe = subprocess.run(command, capture_output=True, text=True, check=False)
        if probe.returncode:
            raise DeviceError(f"device: {probe.stderr.strip()}")
    return settings
