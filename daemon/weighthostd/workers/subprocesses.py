"""The daemon's subprocesses, each reached over a channel of its own."""

import asyncio
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence

from weighthost._protocol.messages import Descriptors
from weighthost._transport.channel import batches
from weighthostd.common import job_channel
from weighthostd.core.jobs import Message


class Subprocess:
    """Runs a module with one end of a channel as its standard input."""

    def __init__(self, module: str, *arguments: str) -> None:
        ours, theirs = socket.socketpair()
        self.channel = job_channel.over(ours)
        with theirs:
            try:
                # -P keeps the working directory off the path; the new session keeps Ctrl-C ours.
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *arguments],
                    stdin=theirs.fileno(),
                    start_new_session=True,
                )
            except BaseException:
                ours.close()
                raise
        ours.setblocking(False)

    async def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """The file descriptors are sent before the first `await`."""
        for batch in batches(fds):
            self.channel.send(Descriptors(0), batch)
        frame = self.channel.frame(message)
        await asyncio.get_running_loop().sock_sendall(self.channel.socket, frame)

    async def stop(self) -> str:
        """Kill the process, wait until its memory is free, and say how it ended."""
        self.channel.close()
        self.process.kill()
        status = await asyncio.to_thread(self.process.wait)
        if status < 0:
            return signal.strsignal(-status) or "a signal"
        return f"exit status {status}"

    def dismiss(self) -> None:
        """Close the channel, and let the process exit by itself."""
        self.channel.close()
        threading.Thread(target=self.process.wait, daemon=True).start()
