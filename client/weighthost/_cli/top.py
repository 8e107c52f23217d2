"""`weightctl top`."""

import contextlib
import sys
import time

import click

from weighthost._cli import display
from weighthost._client import Client
from weighthost._common import render
from weighthost._protocol.reports import ClientInfo, ModelInfo
from weighthost.errors import DaemonUnavailableError


def watch(client: Client, interval: float) -> None:
    first = _screen(client)
    if not sys.stdout.isatty():
        click.echo(first)
        return
    from rich.live import Live
    from rich.text import Text

    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(Text(first, no_wrap=True), screen=True, auto_refresh=False) as live,
    ):
        while True:
            live.refresh()
            time.sleep(interval)
            try:
                text = _screen(client)
            except DaemonUnavailableError as error:
                text = str(error)
            live.update(Text(text, no_wrap=True))


def _screen(client: Client) -> str:
    status, models = client.status(), client.list()
    summary = (
        f"weighthostd {status.version}, pid {status.pid}: {status.models} model(s), "
        f"{status.clients} client(s); {render.size(status.saved_bytes)} saved against private "
        f"copies, and {render.size(status.deduplicated_bytes)} by holding equal tensors once"
    )
    parts = ["\n".join([summary, *map(display.usage, status.devices)]), display.listing(models)]
    if rows := [_row(model, each) for model in models for each in model.clients]:
        parts.append(display.tabulate_columns(rows))
    return "\n\n".join(parts)


def _row(model: ModelInfo, client: ClientInfo) -> dict[str, str]:
    return {
        "MODEL": f"{model.name}@{model.version}",
        "DEVICE": model.device,
        "PID": str(client.pid or "-"),
        "UID": str(client.uid),
        "ASLEEP": display.yes_or_no(client.asleep),
        "WOKE IN": "-" if client.wake_seconds is None else f"{client.wake_seconds:.2f} s",
        "PRIVATE": render.size(sum(part.bytes for part in client.unshared)),
        "FOLLOWS": "behind" if client.behind else display.yes_or_no(client.follow),
        "CLIENT": client.label,
    }
