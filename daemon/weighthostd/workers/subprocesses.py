"""The daemon's subprocesses, each reached over a channel of its own, and the IPC holders."""

import asyncio
import logging
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence

from weighthost._protocol.messages import Descriptors
from weighthost._transport.channel import batches, close_all
from weighthost.errors import DeviceError
from weighthostd.common import job_channel
from weighthostd.common.async_io import receive
from weighthostd.core import jobs
from weighthostd.core.jobs import Message
from weighthostd.core.replicas import Replica
from weighthostd.state.daemon_state import DaemonState

log = logging.getLogger(__name__)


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


Reply = tuple[jobs.Message, list[int]]


class _Holder(Subprocess):
    def __init__(self, gpu_uuid: str) -> None:
        super().__init__("weighthostd.loader.holder", gpu_uuid)
        log.info("started the holder for %s, pid %d", gpu_uuid, self.process.pid)
        # The replies that it owes, in order.
        self.owed: list[asyncio.Future[Reply]] = []
        # The loads under way that have segments from it.
        self.loads: set[object] = set()


class IpcHolders:
    """One process per GPU, since ipc segments die with the process that made them."""

    def __init__(self, state: DaemonState) -> None:
        self._state = state
        self._holders: dict[str, tuple[_Holder, asyncio.Task[None]]] = {}
        self._spoiled: set[object] = set()
        state.on_change.append(lambda _: self._dismiss_idle())

    async def allocate(self, load: object, request: jobs.Allocate) -> Reply:
        """Ask the GPU's holder, which then stays at least until `end(load)`."""
        uuid = request.gpu_uuid
        if uuid not in self._holders:
            new = _Holder(uuid)
            task = asyncio.create_task(self._listen(uuid, new))
            task.add_done_callback(lambda _: new.dismiss())
            self._holders[uuid] = new, task
        holder, _ = self._holders[uuid]
        holder.loads.add(load)
        holder.channel.send(request)
        holder.owed.append(asyncio.Future())
        return await holder.owed[-1]

    def check(self, load: object) -> None:
        if load in self._spoiled:
            raise DeviceError("the ipc holder died during the load; load again")

    def end(self, load: object) -> None:
        self._spoiled.discard(load)
        for holder, _ in self._holders.values():
            holder.loads.discard(load)
        self._dismiss_idle()

    def close(self) -> None:
        for _, task in self._holders.values():
            task.cancel()
        self._holders.clear()

    async def _listen(self, gpu_uuid: str, holder: _Holder) -> None:
        try:
            while True:
                message, fds = await receive(holder.channel)
                reply = holder.owed.pop(0)
                if reply.cancelled():
                    close_all(fds)
                else:
                    reply.set_result((message, fds))
        except (EOFError, OSError):
            log.error("the holder for %s died", gpu_uuid)
        del self._holders[gpu_uuid]
        self._spoiled |= holder.loads
        for reply in holder.owed:
            if not reply.cancelled():
                reply.set_exception(DeviceError("the ipc holder ended; the log says why"))
        for replica in self._held_on(gpu_uuid):
            self._state.lose(replica, "the process that held its ipc segments died")

    def _held_on(self, gpu_uuid: str) -> list[Replica]:
        on_ipc = (r for r in self._state.catalog if r.loaded.handles == "ipc" and r.on_device)
        return [r for r in on_ipc if r.loaded.gpu_uuid == gpu_uuid]

    def _dismiss_idle(self) -> None:
        """A dismissed holder exits after its last segment is freed."""
        for uuid, (holder, task) in list(self._holders.items()):
            if not (holder.loads or self._held_on(uuid)):
                del self._holders[uuid]
                task.cancel()
