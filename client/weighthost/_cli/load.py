"""The verbs that read a source: `load` and `inspect`."""

from typing import Any, Literal

import click

from weighthost._cli import display
from weighthost._cli.options import json_option, print_json, socket, socket_option
from weighthost._protocol.messages import Loaded
from weighthost._rpc.connection import Connection
from weighthost._source.request import load_request

weights_option = click.option(
    "--weights", metavar="SOURCE", help="A checkpoint, for a .pt2 that holds no weights."
)
dtype_option = click.option(
    "--dtype", metavar="T", help="Convert a checkpoint to bfloat16, float16, float32 or float64."
)
key_option = click.option(
    "--key", metavar="A.B", help="Which part of a trainer's checkpoint to take, such as ema."
)
variant_option = click.option(
    "--variant", metavar="V", help="Which of a folder's variants to take, such as fp16."
)
subfolder_option = click.option(
    "--subfolder", metavar="DIR", help="Which subfolder to take, such as unet."
)


@click.command()
@click.argument("source")
@click.option(
    "--name",
    help="Default: the file's stem, or the folder's name. Given with a name in use, this loads "
    "its next version.",
)
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="D",
    help="cpu, or cuda:N as the daemon counts, or a GPU's UUID. Repeat it for a copy on each.",
)
@click.option(
    "--handles",
    type=click.Choice(["vmm", "ipc"]),
    help="How GPU memory is shared. Default: vmm, where the driver has it.",
)
@weights_option
@dtype_option
@key_option
@variant_option
@subfolder_option
@click.option(
    "--pin/--no-pin", default=None, help="Never park it to make room. Later versions inherit this."
)
@click.option(
    "--stage", is_flag=True, help="Make a version to try as NAME@N, and to promote later."
)
@socket_option
def load(
    source: str,
    name: str | None,
    devices: tuple[str, ...],
    handles: Literal["vmm", "ipc"] | None,
    weights: str | None,
    dtype: str | None,
    pin: bool | None,
    stage: bool,
    **choices: Any,
) -> None:
    """Load a model, and return when it is ready.

    SOURCE is a .pt2, a checkpoint, a folder, hf://org/name[/path][@revision], or an address that
    begins with s3://, gs://, az:// or https://.
    """
    Connection(socket()).close()  # Without a daemon, say so before a download.
    asked = load_request(
        source, name, devices, handles, weights, dtype, pin, stage=stage, **choices
    )
    with (
        asked as (request, files),
        Connection(socket()) as connection,
        display.progress_bar(request.source.path) as progress,
    ):
        loaded = connection.request(request, Loaded, fds=files, on_progress=progress)
    display.loaded(loaded.models, changed=loaded.changed)


@click.command()
@click.argument("source")
@weights_option
@dtype_option
@key_option
@variant_option
@subfolder_option
@json_option
def inspect(source: str, as_json: bool, **options: Any) -> None:
    """Show what is in SOURCE, what would be shared, and whether it can run here.

    Needs no daemon, and runs none of the model's code.
    """
    from weighthost._cli.inspect import inspect_source, print_inspection

    (print_json if as_json else print_inspection)(inspect_source(source, **options))
