"""`weightctl`'s commands and options."""

import atexit
import gc
import sys
from typing import Any

import click

from weighthost._cli import display, fleet, load, run
from weighthost._cli.options import json_option, print_json, socket, socket_option, timeout_option
from weighthost._client import Client
from weighthost._version import __version__
from weighthost.errors import WeightHostError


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


main.add_command(fleet.fleet)
main.add_command(load.load)
main.add_command(load.inspect)
main.add_command(run.run)


@main.command("list")
@json_option
@socket_option
def list_(as_json: bool) -> None:
    """List the models, their clients, and what is saved against private copies."""
    (print_json if as_json else display.models)(Client(socket()).list())


@main.command()
@click.argument("name")
@json_option
@socket_option
def show(name: str, as_json: bool) -> None:
    """Show one model, or with NAME@N one version: its clients, and what is not shared."""
    (print_json if as_json else display.details)(Client(socket()).show(name))


@main.command()
@json_option
@socket_option
def status(as_json: bool) -> None:
    """Show the daemon's state."""
    (print_json if as_json else display.status)(Client(socket()).status())


@main.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Even if it is in use. Its clients go on running.")
@socket_option
def unload(name: str, force: bool) -> None:
    """Take a model out of the catalog, or with NAME@N a staged version, and free its memory."""
    display.unloaded(Client(socket()).unload(name, force=force))


@main.command()
@click.argument("name", required=False)
@timeout_option
@click.option("--ready", is_flag=True, help="Also wait for every configured model.")
@socket_option
def wait(name: str | None, timeout: float, ready: bool) -> None:
    """Exit with 0 once the daemon answers, or NAME is ready."""
    Client(socket()).wait(name, timeout=timeout, ready=ready)


@main.command()
@click.argument("name")
@click.option("--wait", is_flag=True, help="Return once every follower has updated.")
@timeout_option
@socket_option
def promote(name: str, wait: bool, timeout: float) -> None:
    """Make the newest staged version, or NAME@N, the current one."""
    client = Client(socket())
    model = client.promote(name)
    # Before the wait, which may be interrupted.
    click.echo(f"{model.name} is at version {model.version}")
    if wait:
        current = f"{model.name}@{model.version}"
        client.promote(current, wait=True, timeout=timeout)
        shown = client.show(current)
        count = sum(each.follow for replica in (shown, *shown.others) for each in replica.clients)
        click.echo(f"so are its {count} follower(s)")


@main.command()
@click.argument("name")
@json_option
@socket_option
def history(name: str, as_json: bool) -> None:
    """List a model's versions: where each came from, when, and its digest."""
    (print_json if as_json else display.history)(Client(socket()).history(name))


@main.command()
@click.argument("name")
@socket_option
def rollback(name: str) -> None:
    """Go back to the version before the current one or, with NAME@N, to that one."""
    model = Client(socket()).rollback(name)
    click.echo(f"{model.name} is back at version {model.version}")


@main.command()
@click.argument("name")
@socket_option
def park(name: str) -> None:
    """Free an idle model's memory on its device. The next attach brings it back."""
    model = Client(socket()).park(name)
    click.echo(f"{model.name}@{model.version} is parked: {model.reason}")


@main.command()
@socket_option
def metrics() -> None:
    """Print the metrics, in Prometheus's text format."""
    click.echo(Client(socket()).metrics(), nl=False)


@main.command()
@click.option(
    "--interval", type=click.FloatRange(min=0.1), default=1.0, show_default=True, metavar="SECONDS"
)
@socket_option
def top(interval: float) -> None:
    """Watch memory, models and clients, until Ctrl-C. Into a pipe, print them once."""
    from weighthost._cli.top import watch

    watch(Client(socket()), interval)


@main.command()
@socket_option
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
    from weighthost.demo.show import show_demo

    show_demo(device)
