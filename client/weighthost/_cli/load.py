"""The verbs that read a source: `load` and `inspect`."""

import sys
from typing import Any

import click

from weighthost._cli import display
from weighthost._cli.options import json_option, print_json, socket, socket_option
from weighthost._protocol import messages
from weighthost._rpc.connection import Connection
from weighthost._source.request import load_request
from weighthost.errors import SourceError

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
    (print_json if as_json else display.inspection)(answer)
