"""Starting the helper process, `driver.py`, and asking it."""

from __future__ import annotations

import os
import socket
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weighthost.errors import DeviceError

if TYPE_CHECKING:
    import subprocess

_TRIES = 5

# A context of tens of gigabytes moves in under a minute, so a helper this slow is stopped or stuck.
_ANSWER_SECONDS = 120.0


class RestoreError(DeviceError):
    """The driver has refused the restore itself, which cannot be tried again."""


class Helper:
    """The process starts on first use, starts again if it dies, and ends with this process."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._lock = threading.Lock()

    def ask(self, request: str, *arguments: object) -> Any:
        import json

        with self._lock:
            for _ in range(_TRIES):
                try:
                    sock = self._socket()
                    packet = json.dumps([request, os.getpid(), *arguments]).encode()
                    sock.send(packet, socket.MSG_NOSIGNAL)
                    if packet := sock.recv(4096):
                        break
                    why = "it ended"
                except OSError as error:
                    why = str(error)
                self.close()
            else:
                raise DeviceError(f"the helper process for sleeping gives no answer: {why}")
        reply = json.loads(packet)
        if "error" in reply:
            kind = RestoreError if reply["step"] == "Restore" else DeviceError
            raise kind(reply["error"])
        return reply["value"]

    def _socket(self) -> socket.socket:
        import subprocess

        if self._running is None:
            # Without `site`, no customisation of the program's runs in the helper.
            script = Path(__file__).with_name("driver.py")
            folders = [str(script.parents[2]), *map(str, sys.path)]
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs:
                try:
                    # In a session of its own, Ctrl-C and Ctrl-Z do not reach the helper.
                    process = subprocess.Popen(
                        [sys.executable, "-I", "-S", script, *folders],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        start_new_session=True,
                    )
                except OSError:
                    ours.close()
                    raise
            ours.settimeout(_ANSWER_SECONDS)
            self._running = process, ours
        return self._running[1]

    def close(self) -> None:
        if running := self._running:
            self._running = None
            running[1].close()
            running[0].kill()
            running[0].wait()

    def leave_to_parent(self) -> None:
        if self._running:
            self._running[1].close()
            self._running[0].returncode = 0  # This child cannot wait for the parent's helper.
        self._running, self._lock = None, threading.Lock()
