"""Where the daemon's sockets are."""

import os

from weighthost._common import arguments
from weighthost._protocol.record import record
from weighthost.errors import UsageError

SYSTEM_SOCKET = "/run/weighthost/weighthost.sock"

StrPath = str | os.PathLike[str]


@record
class Address:
    """`path` is the ZeroMQ socket's file; the daemon's other files are named after it."""

    path: str

    def __post_init__(self) -> None:
        # sockaddr_un.sun_path holds 108 bytes, with the terminating zero.
        excess = len(os.fsencode(self.plain)) - 107
        if excess > 0:
            raise UsageError(
                f"the socket path {self.path} is {excess} bytes too long for a Unix socket; "
                "choose a shorter one with --socket or WEIGHTHOST_SOCKET"
            )
        if not self.path.isprintable():
            raise UsageError(f"the socket path {self.path!r} is not printable text; choose another")

    @property
    def plain(self) -> str:
        return f"{self.path}.fd"

    @property
    def lock(self) -> str:
        return f"{self.path}.lock"

    @property
    def state(self) -> str:
        return f"{self.path}.state"


def candidates(socket: StrPath | None) -> list[Address]:
    """The addresses to try, best first. A daemon listens on the first."""
    arguments.check(socket=socket)
    chosen = os.fsdecode(socket or os.environ.get("WEIGHTHOST_SOCKET", ""))
    if chosen:
        return [Address(os.path.abspath(chosen.removeprefix("ipc://")))]
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    own = [os.path.join(runtime, "weighthost/weighthost.sock")] if os.path.isdir(runtime) else []
    return [Address(path) for path in (*own, SYSTEM_SOCKET)]
