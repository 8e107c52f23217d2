"""A name's current version, which another may replace at any moment."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from weighthost._protocol import messages
from weighthost._protocol.reports import ModelDetails, ModelInfo
from weighthost._rpc.connection import Connection
from weighthost.errors import AccessDeniedError, ModelNotFoundError

R = TypeVar("R")


def use_current(
    find: Callable[[], Sequence[ModelInfo]], use: Callable[[Sequence[ModelInfo]], R]
) -> R:
    """Pass the replicas that `find` returns to `use`, and start over if they went in between.

    `use` says so with a ModelNotFoundError. That is raised once the same version has failed twice.
    """
    missed = None
    while True:
        replicas = find()
        try:
            return use(replicas)
        except ModelNotFoundError:
            if replicas[0].version == missed:
                raise
            missed = replicas[0].version


def current_replicas(
    connection: Connection, name: str, meanwhile: Callable[[], object] | None = None
) -> list[ModelInfo]:
    """Where the current version lies, so that the next one can go to the same devices.

    A lost replica counts too, since it still says where its followers are.
    """
    try:
        request = messages.Show(name, current=True)
        shown = connection.request(request, ModelDetails, meanwhile=meanwhile)
    except (ModelNotFoundError, AccessDeniedError):
        return []
    return [shown, *shown.others]
