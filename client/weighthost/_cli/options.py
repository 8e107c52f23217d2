"""Options that several of `weightctl`'s verbs have."""

import dataclasses
import json
from collections.abc import Callable

import click


def _remember_socket(context: click.Context, _: click.Parameter, path: str | None) -> None:
    if path is not None:
        context.meta["socket"] = path


def socket() -> str | None:
    return click.get_current_context().meta.get("socket")


# On the group and on each command, so that it may stand before or after the command's name.
socket_option = click.option(
    "--socket",
    metavar="PATH",
    expose_value=False,
    callback=_remember_socket,
    help="The daemon's socket. Default: WEIGHTHOST_SOCKET, else the user's, else the system's.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def source_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options that choose what is taken from a source."""
    for flag, metavar, text in (
        ("--subfolder", "DIR", "Which subfolder to take, such as unet."),
        ("--variant", "V", "Which of a folder's variants to take, such as fp16."),
        ("--key", "A.B", "Which part of a trainer's checkpoint to take, such as ema."),
        ("--dtype", "T", "Convert a checkpoint to bfloat16, float16, float32 or float64."),
        ("--weights", "SOURCE", "A checkpoint, for a .pt2 that holds no weights."),
    ):
        command = click.option(flag, metavar=metavar, help=text)(command)
    return command


def print_json(value: object) -> None:
    click.echo(json.dumps(value, default=dataclasses.asdict, indent=2))
