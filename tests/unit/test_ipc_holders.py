"""When the daemon keeps an IPC holder, and what the holder's death costs. No GPU takes part.

As a program, this stands in for a holder: it answers each request with its pid.
"""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest

from weighthost import DeviceError
from weighthostd.common import job_channel
from weighthostd.config.parse import Flags, read_settings
from weighthostd.core import jobs
from weighthostd.core.history import Version
from weighthostd.core.replicas import Replica, Source
from weighthostd.state.daemon_state import DaemonState
from weighthostd.state.notify import Notifier
from weighthostd.workers.subprocesses import IpcHolders, Subprocess


async def use_holders(state):
    holders = IpcHolders(state)

    async def pid_for(load):
        reply, _ = await holders.allocate(load, jobs.Allocate("gpu", 1))
        return int(reply.token)

    sizes = dict.fromkeys(["bytes", "shared_bytes", "device_bytes", "tensors", "segments"], 1)
    loaded = jobs.LoadResult(
        device="cuda:0", gpu_uuid="gpu", handles="ipc", manifest=b"", parts=(), used=(), **sizes
    )
    first = await pid_for("finished")
    replica = Replica(b"id", "net", 1, Source(b"", "net"), loaded)
    state.catalog.add([replica], Version(source="net"))
    holders.end("finished")
    assert await pid_for("under way") == first, "a replica keeps its holder"

    os.kill(first, signal.SIGKILL)
    await state.until(lambda: replica.lost)
    with pytest.raises(DeviceError, match="died during the load"):
        holders.check("under way")
    holders.end("under way")

    second = psutil.Process(await pid_for("failed"))
    holders.check("failed")
    holders.end("failed")
    await asyncio.to_thread(second.wait, 30)


def test_a_holder_stays_while_it_is_needed_and_takes_its_replicas_with_it(tmp_path, monkeypatch):
    start = Subprocess.__init__
    monkeypatch.setattr(Subprocess, "__init__", lambda self, *_: start(self, Path(__file__).stem))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    (directory := tmp_path / "s.state").mkdir()
    state = DaemonState(directory, Notifier(), read_settings(Flags()))
    asyncio.run(asyncio.wait_for(use_holders(state), 60))


if __name__ == "__main__":
    with contextlib.suppress(EOFError), job_channel.to_daemon() as daemon:
        while daemon.receive():
            daemon.send(jobs.Allocated(b"%d" % os.getpid()))
