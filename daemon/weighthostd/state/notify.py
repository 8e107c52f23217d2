"""systemd's notify protocol and descriptor store. Outside systemd, all this does nothing."""

import array
import asyncio
import logging
import os
import socket
from collections.abc import Sequence

from weighthostd.common.async_io import readable

log = logging.getLogger(__name__)

_VARIABLES = "NOTIFY_SOCKET WATCHDOG_USEC WATCHDOG_PID LISTEN_PID LISTEN_FDS LISTEN_FDNAMES"
_FIRST_DESCRIPTOR = 3
_BUSY_SECONDS = 5.0

# systemd passes all names in LISTEN_FDNAMES. Linux starts no program with a variable over 128 KiB.
MAX_NAMES_BYTES = (128 << 10) - 64


class Notifier:
    """Takes its variables out of the environment, so that no subprocess inherits them."""

    def __init__(self) -> None:
        given = {name: os.environ.pop(name, "") for name in _VARIABLES.split()}
        path = given["NOTIFY_SOCKET"]
        self._path = "\0" + path[1:] if path.startswith("@") else path
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) if path else None
        ours = given["WATCHDOG_PID"] in ("", str(os.getpid()))
        self._watchdog_seconds = int(given["WATCHDOG_USEC"] or 0) / 1e6 if ours else 0
        self.stored: list[tuple[str, int]] = []
        if given["LISTEN_PID"] == str(os.getpid()):
            names = given["LISTEN_FDNAMES"].split(":")[: int(given["LISTEN_FDS"] or 0)]
            self.stored = [(name, at) for at, name in enumerate(names, _FIRST_DESCRIPTOR)]
        for _, fd in self.stored:
            os.set_inheritable(fd, False)
        self._names = {name for name, _ in self.stored}
        self._names_bytes = sum(len(name) + 1 for name, _ in self.stored)
        self._warned = False

    def say(self, *lines: str, fds: Sequence[int] = ()) -> None:
        if self._socket is None:
            return
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))]
        try:
            # Connected, a send can wait for room in the manager's short queue.
            self._socket.settimeout(_BUSY_SECONDS)
            self._socket.connect(self._path)
            self._socket.sendmsg(["\n".join(lines).encode()], rights if fds else [])
        except OSError as error:
            log.warning("cannot tell systemd %s: %s", lines[0], error)

    def store(self, name: str, fd: int) -> None:
        if self._socket is None:
            return
        if self._names_bytes + len(name) + 1 > MAX_NAMES_BYTES:
            if not self._warned:
                log.warning("systemd's store is full; a restart reads further models again")
            self._warned = True
            return
        self._names.add(name)
        self._names_bytes += len(name) + 1
        # Polling would make systemd throw out a GPU's descriptor that reports an error.
        self.say("FDSTORE=1", f"FDNAME={name}", "FDPOLL=0", fds=[fd])

    def remove(self, name: str) -> None:
        if name in self._names:
            self._names.remove(name)
            self._names_bytes -= len(name) + 1
            self.say("FDSTOREREMOVE=1", f"FDNAME={name}")

    async def barrier(self) -> None:
        """Return once systemd has done all that it was told, and so closed what was removed."""
        if self._socket is None:
            return
        ours, theirs = os.pipe()
        try:
            self.say("BARRIER=1", fds=[theirs])
            os.close(theirs)
            await asyncio.wait_for(readable(ours), _BUSY_SECONDS)
        except TimeoutError:
            log.warning("systemd is slow to close descriptors")
        finally:
            os.close(ours)

    async def feed_watchdog(self) -> None:
        while self._watchdog_seconds:
            self.say("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_seconds / 3)
