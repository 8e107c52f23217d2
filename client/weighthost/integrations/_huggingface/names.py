"""Finding the name under which a path or a hub repository is hosted, and checking its choices."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from weighthost._protocol import messages
from weighthost._rpc.admin import find
from weighthost._rpc.connection import Connection, Deadline
from weighthost._rpc.lease import Lease
from weighthost._share.options import Options
from weighthost._source.folders import WEIGHTS, is_standard, with_variant
from weighthost._source.hub import SCHEME
from weighthost._transport.address import StrPath
from weighthost.errors import ModelNotFoundError, UsageError


def hosted_from(connection: Connection, source: str, *, ever: bool = False) -> str | None:
    """The name whose current version came from `source` or, with `ever`, any of its versions."""
    models = connection.request(messages.List(), messages.Models).models
    usable = [each for each in models if each.state in ("ready", "parked", "loading")]
    lasting = [each for each in usable if not each.transient]
    # Another process may have asked for a variant, which is not what this one means.
    on_demand = [
        each
        for each in usable
        if all(name in WEIGHTS for name in map(os.path.basename, each.files) if is_standard(name))
    ]

    def candidates() -> Iterator[tuple[str, str]]:
        yield from ((each.name, each.source) for each in (lasting if ever else lasting + on_demand))
        if ever:
            for name in dict.fromkeys(each.name for each in lasting):
                history = connection.request(messages.History(name), messages.Versions)
                yield from ((name, version.source) for version in history.versions)

    return next((name for name, origin in candidates() if origin == source), None)


def to_follow(path: StrPath, options: Options, revision: str | None = None) -> str | None:
    """The name for a program's path or repository id. Without one, the person is told."""
    source = os.path.abspath(path) if os.path.exists(path) else f"{SCHEME}{path}"
    if source.startswith(SCHEME) and revision not in (None, "main"):
        source += f"@{revision}"
    with options.attempt(source, "is not followed"), Connection(options.socket) as connection:
        if name := hosted_from(connection, source, ever=True):
            return name
        raise ModelNotFoundError(f"it has no name to follow; first `weightctl load {source}`")
    return None


def check_choices(lease: Lease, options: dict[str, Any]) -> None:
    """Take out the options that the daemon has already honoured, and refuse those it has not."""
    name, variant, subfolder = (
        lease.model.name,
        options.pop("variant", None),
        options.get("subfolder"),
    )
    if subfolder and any(file.name.startswith(f"{subfolder}/") for file in lease.manifest.files):
        subfolder = None
    if not (variant or subfolder):
        return
    with Connection(lease.socket) as connection:
        hosted = find(connection, f"{name}@{lease.model.version}", Deadline())[0]
    if variant and {os.path.basename(each) for each in hosted.files}.isdisjoint(
        with_variant(variant)
    ):
        raise UsageError(f"{name} is not the variant {variant!r}; load that with --variant")
    if subfolder and not hosted.source.partition("@")[0].endswith(f"/{options.pop('subfolder')}"):
        raise UsageError(f"{name} has no subfolder {subfolder!r}; load that with --subfolder")
