"""`weightctl`'s commands and options."""

import atexit
import contextlib
import gc
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import click

from weighthost._cli import display, fleet, run
from weighthost._cli.options import json_option, print_json, socket, socket_option, source_options
from weighthost._client import Client
from weighthost._protocol import messages
from weighthost._rpc.connection import Connection
from weighthost._source.request import load_request
from weighthost._version import __version__
from weighthost.errors import DaemonUnavailableError, SourceError, WeightHostError

T = TypeVar("T")

timeout_option = click.option(
    "--timeout", type=click.FloatRange(min=0), default=60.0, show_default=True, metavar="SECONDS"
)

wait_option = click.option("--wait", is_flag=True, help="Return once every follower has updated.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except WeightHostError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@socket_option
@click.version_option(__version__, prog_name="weightctl")
def main() -> None:
    """Manage the models that weighthostd holds."""
    atexit.register(gc.freeze)  # Or the interpreter scans all that was imported, once more.


def _report(value: T, as_text: Callable[[T], str], as_json: bool) -> None:
    if as_json:
        print_json(value)
    else:
        click.echo(as_text(value))


@main.command()
@click.argument("source")
@click.option(
    "--name",
    help="Default: the file's stem, or the folder's name. Given with a name in use, this loads "
    "its next version.",
)
@click.option(
    "--device",
    multiple=True,
    metavar="D",
    help="cpu, or cuda:N as the daemon counts, or a GPU's UUID. Repeat it for a copy on each.",
)
@click.option(
    "--handles",
    type=click.Choice(["vmm", "ipc"]),
    help="How GPU memory is shared. Default: vmm, where the driver has it.",
)
@source_options
@click.option(
    "--pin/--no-pin", default=None, help="Never park it to make room. Later versions inherit this."
)
@click.option(
    "--stage", is_flag=True, help="Make a version to try as NAME@N, and to promote later."
)
def load(source: str, **options: Any) -> None:
    """Load a model, and return when it is ready.

    SOURCE is a .pt2, a checkpoint, a folder, hf://org/name[/path][@revision], or an address that
    begins with s3://, gs://, az:// or https://.
    """
    Connection(socket()).close()  # Without a daemon, say so before a download.
    with (
        load_request(source, **options) as (request, files),
        Connection(socket()) as connection,
        display.progress_bar(request.source.path) as progress,
    ):
        loaded = connection.request(request, messages.Loaded, fds=files, on_progress=progress)
    display.loaded(loaded.models, changed=loaded.changed)


@main.command()
@click.argument("source")
@source_options
@json_option
def inspect(source: str, as_json: bool, **options: Any) -> None:
    """Show what is in SOURCE, what would be shared, and whether it can run here.

    Needs no daemon, and runs none of the model's code.
    """
    import subprocess

    from weighthost._protocol.inspection import INSPECTION

    # The parsers are the daemon's, which the client does not import.
    with load_request(source, **options) as (request, fds):
        done = subprocess.run(
            [sys.executable, "-P", "-m", "weighthostd.loader.inspection", *map(str, fds)],
            input=messages.REQUEST.pack(messages.Request(0, b"", 0, request)),
            stdout=subprocess.PIPE,
            pass_fds=fds,
            check=False,
        )
    if done.returncode:
        raise SourceError(f"reading {request.source.path} ended with status {done.returncode}")
    answer = INSPECTION.unpack(done.stdout)
    if isinstance(answer, messages.Failure):
        raise answer.error()
    _report(answer, display.inspection, as_json)


@main.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the models, their clients, and what is saved against private copies."""
    _report(Client(socket()).list(), display.listing, as_json)


@main.command()
@json_option
def ps(as_json: bool) -> None:
    """List every process that uses weighthost: what it shares, what it does not, and why."""
    _report(Client(socket()).ps(), display.processes, as_json)


@main.command()
@click.argument("name")
@json_option
def show(name: str, as_json: bool) -> None:
    """Show one model, or with NAME@N one version: its clients, and what is not shared."""
    _report(Client(socket()).show(name), display.details, as_json)


@main.command()
@json_option
def status(as_json: bool) -> None:
    """Show the daemon's state."""
    _report(Client(socket()).status(), display.status, as_json)


@main.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Even if it is in use. Its clients go on running.")
def unload(name: str, force: bool) -> None:
    """Take a model out of the catalog, or with NAME@N a staged version, and free its memory."""
    display.unloaded(Client(socket()).unload(name, force=force))


@main.command()
@click.argument("name", required=False)
@timeout_option
@click.option("--ready", is_flag=True, help="Also wait for every configured model.")
def wait(name: str | None, timeout: float, ready: bool) -> None:
    """Exit with 0 once the daemon answers, or NAME is ready."""
    Client(socket()).wait(name, timeout=timeout, ready=ready)


@main.command()
@click.argument("name")
@wait_option
@timeout_option
def promote(name: str, wait: bool, timeout: float) -> None:
    """Make the newest staged version, or NAME@N, the current one."""
    client = Client(socket())
    model = client.promote(name)
    # Before the wait, which may be interrupted.
    click.echo(f"{model.name} is at version {model.version}")
    if wait:
        _await_followers(client, f"{model.name}@{model.version}", timeout)


def _await_followers(client: Client, current: str, timeout: float) -> None:
    client.promote(current, wait=True, timeout=timeout)  # It is current, so this only waits.
    shown = client.show(current)
    count = sum(each.follow for replica in (shown, *shown.others) for each in replica.clients)
    click.echo(f"so are its {count} follower(s)")


@main.command()
@click.argument("name")
@json_option
def history(name: str, as_json: bool) -> None:
    """List a model's versions: where each came from, when, and its digest."""
    _report(Client(socket()).history(name), display.history, as_json)


@main.command()
@click.argument("name")
@wait_option
@timeout_option
def rollback(name: str, wait: bool, timeout: float) -> None:
    """Go back to the version before the current one or, with NAME@N, to that one."""
    client = Client(socket())
    model = client.rollback(name)
    click.echo(f"{model.name} is back at version {model.version}")
    if wait:
        _await_followers(client, f"{model.name}@{model.version}", timeout)


@main.command()
@click.argument("name")
def park(name: str) -> None:
    """Free an idle model's memory on its device. The next attach brings it back."""
    model = Client(socket()).park(name)
    click.echo(f"{model.name}@{model.version} is parked: {model.reason}")


@main.command()
def metrics() -> None:
    """Print the metrics, in Prometheus's text format."""
    click.echo(Client(socket()).metrics(), nl=False)


@main.command()
@click.option(
    "--interval", type=click.FloatRange(min=0.1), default=1.0, show_default=True, metavar="SECONDS"
)
def top(interval: float) -> None:
    """Watch memory, models and clients, until Ctrl-C. Into a pipe, print them once."""
    client = Client(socket())
    text = display.top(client.status(), client.list())
    if not sys.stdout.isatty():
        click.echo(text)
        return
    from rich.live import Live
    from rich.text import Text

    with contextlib.suppress(KeyboardInterrupt), Live(screen=True, auto_refresh=False) as live:
        while True:
            live.update(Text(text, no_wrap=True), refresh=True)
            time.sleep(interval)
            try:
                text = display.top(client.status(), client.list())
            except DaemonUnavailableError as error:
                text = str(error)


@main.command()
def doctor() -> None:
    """Check the socket, permissions, driver, handle kinds and torch, and list the patches."""
    from weighthost._cli.doctor import examine

    if not examine(socket()):
        sys.exit(1)


@main.command()
@click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True
)
def demo(device: str) -> None:
    """Measure four workers on shared weights beside four stock ones. Needs no set-up."""
    from weighthost.demo.trial import show_demo

    show_demo(device)


main.add_command(run.run)
for verb in main.commands.values():
    socket_option(verb)
main.add_command(fleet.fleet)
