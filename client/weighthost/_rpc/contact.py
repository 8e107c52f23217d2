"""The three arguments with which every entry point of the library reaches the daemon."""

from dataclasses import dataclass

from weighthost._common import arguments
from weighthost._rpc.connection import Connection
from weighthost._rpc.deadline import Deadline
from weighthost._transport.address import StrPath


@dataclass(frozen=True)
class Contact:
    """Which daemon to talk to, under which label, and how long to wait. Checked when made."""

    socket: StrPath | None = None
    label: str | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        arguments.check(socket=self.socket, label=self.label)
        self.deadline()

    def deadline(self) -> Deadline:
        """The timeout, counted from now."""
        return Deadline(self.timeout)

    def connect(self, deadline: Deadline | None = None) -> Connection:
        """Wait for the daemon, until the timeout or a `deadline` that is already running."""
        limit = deadline or self.deadline()
        return limit.retry(lambda: Connection(self.socket, limit))
