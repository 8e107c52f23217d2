"""Managing the daemon's catalog: what `weightctl` does."""

import builtins
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from weighthost._common import arguments
from weighthost._protocol import messages
from weighthost._protocol.names import split_version
from weighthost._protocol.reports import (
    DaemonStatus,
    ModelDetails,
    ModelInfo,
    ProcessInfo,
    VersionInfo,
)
from weighthost._rpc.connection import Connection, OnProgress
from weighthost._rpc.deadline import Deadline
from weighthost._source.request import load_request
from weighthost._transport.address import StrPath
from weighthost.errors import UsageError, WaitTimeoutError

R = TypeVar("R")


class Admin:
    """The verbs of `Client` that talk to one daemon. Each call makes its own connection."""

    def __init__(self, socket: StrPath | None = None) -> None:
        arguments.check(socket=socket)
        self._socket = socket

    def load(
        self,
        source: StrPath,
        name: str | None = None,
        *,
        device: str | Iterable[str] = (),
        handles: Literal["vmm", "ipc"] | None = None,
        weights: StrPath | None = None,
        dtype: object = None,
        pin: bool | None = None,
        progress: OnProgress | None = None,
        key: str | None = None,
        variant: str | None = None,
        subfolder: str | None = None,
        stage: bool = False,
        metadata: Mapping[str, Any] | None = None,
    ) -> ModelDetails:
        """Load a file, a folder, `hf://org/name` or `s3://bucket/key`, and return once it is ready.

        With `name`, another source under a name in use becomes its next version. `device` may
        list several, for a replica on each. `weights` are for a package that has none, and `dtype`
        converts a checkpoint. With `pin` it is never parked to make room. `progress` is called
        with bytes done and in all. `key`, `variant` and `subfolder` pick a part of the source. With
        `stage`, the version can be attached as NAME@N, and is not current until `promote`.
        """
        arguments.check(progress=progress)
        asked = load_request(
            source,
            name,
            device,
            handles,
            weights,
            dtype,
            pin,
            key=key,
            variant=variant,
            subfolder=subfolder,
            stage=stage,
            metadata=metadata,
        )
        with asked as (request, fds), Connection(self._socket) as connection:
            loaded = connection.request(request, messages.Loaded, fds=fds, on_progress=progress)
        return ModelDetails.of(loaded.models)

    def list(self) -> builtins.list[ModelInfo]:
        """Every version on every device, by name and newest first."""
        return list(self._ask(messages.List(), messages.Models).models)

    def ps(self) -> builtins.list[ProcessInfo]:
        """Every process that uses weighthost, sharing or not, as far as this user may see it."""
        return list(self._ask(messages.Ps(), messages.Processes).processes)

    def show(self, name: str) -> ModelDetails:
        """The current version, with the name's others. With `name@3`, that version alone."""
        return self._ask(messages.Show(*split_version(name)), ModelDetails)

    def history(self, name: str) -> builtins.list[VersionInfo]:
        """What each version of `name` was, the oldest first. Waits for digests being taken."""
        return list(self._ask(messages.History(name), messages.Versions).versions)

    def promote(self, name: str, *, wait: bool = False, timeout: float = 60) -> ModelDetails:
        """Make the newest staged version, or `name@3`, the current one.

        With `wait`, return once every follower has updated. After `timeout` seconds the error names
        those that have not, and why. The version stays promoted then.
        """
        return self._make_current(messages.Promote(*split_version(name)), wait, timeout)

    def _make_current(
        self, request: messages.Promote | messages.Rollback, wait: bool, timeout: float
    ) -> ModelDetails:
        arguments.check(wait=wait)
        deadline = Deadline(math.inf if timeout is None else timeout)
        model = ModelDetails.of(self._ask(request, messages.Models).models)
        if wait:
            deadline.retry(lambda: self._await_followers(model, deadline))
        return model

    def _await_followers(self, current: ModelDetails, deadline: Deadline) -> None:
        def check() -> None:
            shown = self.show(current.name)
            behind = [
                f"{client} is on version {model.version}: {client.behind}"
                for model in (shown, *shown.others)
                for client in model.clients
                if client.behind
            ]
            behind += shown.cut_off
            if behind:
                raise WaitTimeoutError("\n  ".join(["these followers have not updated:", *behind]))

        gave_up = f"{current.name}@{current.version} is current; waited {deadline.seconds:g} s"
        deadline.retry(check, on=WaitTimeoutError, pause=0.1, gave_up=gave_up)

    def status(self) -> DaemonStatus:
        return self._ask(messages.Status(), DaemonStatus)

    def unload(self, name: str, *, force: bool = False) -> builtins.list[ModelInfo]:
        """Take `name` out of the catalog, and return what was taken out.

        A model in use needs `force`. Its clients then go on, and its memory goes with the last.
        `name@3` discards that staged version alone.
        """
        arguments.check(force=force)
        bare, version = split_version(name)
        request = messages.Unload(bare, force, version)
        return list(self._ask(request, messages.Models).models)

    def rollback(self, name: str, *, wait: bool = False, timeout: float = 60) -> ModelDetails:
        """Give new clients and followers the version before the current one again.

        With `name@3` they get that version, if it is still there. `wait` and `timeout` are as for
        `promote`.
        """
        return self._make_current(messages.Rollback(*split_version(name)), wait, timeout)

    def park(self, name: str) -> ModelDetails:
        """Free an idle model's memory on its device. The next attach brings it back."""
        return ModelDetails.of(self._ask(messages.Park(name), messages.Models).models)

    def metrics(self) -> str:
        """The daemon's metrics, in Prometheus's text format."""
        return self._ask(messages.Metrics(), messages.Exposition).text

    def wait(self, name: str | None = None, *, timeout: float = 60, ready: bool = False) -> None:
        """Return once the daemon answers and the model `name`, if given, can be attached.

        With `ready`, also wait for every model of the daemon's configuration.
        """
        arguments.check(ready=ready)
        if timeout is None:
            raise UsageError("wait needs a timeout; to wait without end, pass math.inf")
        if name is not None:
            split_version(name)  # A wrong name is told at once, with or without a daemon.
        deadline = Deadline(timeout)

        def check_ready(connection: Connection) -> None:
            status = connection.request(messages.Status(), DaemonStatus)
            if not status.ready:
                reasons = status.unready or ["a model that you may not see is not ready"]
                raise WaitTimeoutError("; ".join(reasons))

        def attempt() -> None:
            with Connection(self._socket, deadline) as connection:
                if name is not None:
                    find(connection, name, deadline)
                if ready:
                    deadline.retry(lambda: check_ready(connection), on=WaitTimeoutError)

        deadline.retry(attempt)

    def _ask(self, body: messages.RequestBody, expected: type[R]) -> R:
        with Connection(self._socket) as connection:
            return connection.request(body, expected)


def name_of(connection: Connection, sources: tuple[str, ...]) -> str | None:
    """The name that has had a version from one of these sources, even if it is lost for now."""
    found = connection.request(messages.Lookup(sources), messages.Models).models
    return found[0].name if found else None


def find(connection: Connection, name: str, deadline: Deadline) -> tuple[ModelInfo, ...]:
    """The replicas or shards of NAME or NAME@VERSION. With a timeout, wait for a load."""
    bare, version = split_version(name)
    request = messages.Find(bare, deadline.seconds is not None, version, shards=True)
    try:
        return connection.request(request, messages.Models, deadline=deadline).models
    except WaitTimeoutError as error:
        raise WaitTimeoutError(
            f"{error}: {name} is not ready; `weightctl list` shows whether it is loading, staged "
            "or lost"
        ) from None
