"""`weightctl inspect`. The parsers are the daemon's, so they run as a subprocess."""

import subprocess
import sys
from typing import Any

import click

from weighthost._cli import display
from weighthost._common import render
from weighthost._protocol import messages
from weighthost._protocol.inspection import INSPECTION, Inspection
from weighthost._source.request import load_request
from weighthost.errors import SourceError

_LISTED_TENSORS = 40


def inspect_source(source: str, **options: Any) -> Inspection:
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
    return answer


def print_inspection(found: Inspection) -> None:
    display.fields(
        {
            "source": [found.source],
            "files": [render.some(found.files)] * bool(found.files),
            "format": [found.format],
            "target": [found.target],
            "weights": [f"{render.size(found.bytes)} in {len(found.tensors)} tensor(s)"],
            "runner": display.runners(found.runners),
            "shared": [render.size(found.shared_bytes)],
            "not shared": display.unshared(found.unshared) or ["nothing"],
            "note": [*found.notes],
            "runs here": ["yes" if found.obstacle is None else f"no: {found.obstacle}"],
        }
    )
    rows = [
        (
            render.plain(tensor.name),
            tensor.dtype,
            str(list(tensor.shape)),
            render.size(tensor.bytes),
            "yes" if tensor.shared else "no",
        )
        for tensor in found.tensors[:_LISTED_TENSORS]
    ]
    if rows:
        click.echo()
        display.table([("TENSOR", "DTYPE", "SHAPE", "SIZE", "SHARED"), *rows])
    if rest := len(found.tensors) - len(rows):
        click.echo(f"and {rest} more, which --json lists")
