"""Restarting the daemon

The daemon holds the Llama and is killed with SIGKILL. The time runs from the start of the next
daemon's process until a new client, which is already waiting, has its `state_dict`. In one case a
stand-in for systemd keeps the descriptors, and no other client is attached. In the other there is
no store, and a client hands the memory back. Memory is the GPU's beyond the clients' own, or on the
CPU the size of the segments that are held.
"""

import contextlib
import os
import runpy
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import clients, devices, meters, weights
from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import Worker

PACKAGES = ()

STORED, HANDED_BACK = "Stored descriptors", "A client hands them back"
TIME = "Until a new client has attached"
BEFORE, PEAK = "Memory before", "Peak meanwhile"

_STAND_IN = Path(__file__).parents[2] / "tests/support/manager.py"
_WAIT_SECONDS = 40


def measure(run: Run, record: Record) -> None:
    record.notes["The Llama"] = str(run.llama.contents)
    with record.attempt(STORED):
        manager = runpy.run_path(str(_STAND_IN))["Manager"](run.in_memory)
        with contextlib.closing(manager), Daemon(run.device, launch=manager.start) as daemon:
            _restarts(run, record, STORED, daemon, None)
    with record.attempt(HANDED_BACK), Daemon(run.device) as daemon, run.worker() as holder:
        _restarts(run, record, HANDED_BACK, daemon, holder)


def _restarts(run: Run, record: Record, row: str, daemon: Daemon, holder: Worker | None) -> None:
    file, device = run.llama, run.device
    with run.worker() as newcomer:
        workers = [newcomer, holder] if holder else [newcomer]

        def used() -> int:
            pids = [os.getpid(), daemon.process.pid, *(worker.pid for worker in workers)]
            return meters.device_bytes(device, pids)

        # Checking loads kernels, whose memory must not be taken for the model's.
        newcomer.call(weights.hold, file.contents, device)
        newcomer.call(weights.check_held, file.contents, device)
        newcomer.call(devices.release, device)
        meters.settle(device)
        idle = used()
        daemon.client.load(file.path, "weights")
        if holder:
            holder.call(clients.attach_tensors, daemon.socket, "weights")
        for _ in range(run.sizes.repeats):
            daemon.rest()
            meters.settle(device)
            with meters.sampling(device, used) as samples:
                daemon.process.kill()
                daemon.process.wait()
                attached = newcomer.start(_attach, daemon.socket)
                began = time.monotonic()
                daemon.start()
                seconds = attached() - began
            newcomer.call(weights.check_held, file.contents, device)
            newcomer.call(devices.release, device)
            record.add(row, TIME, "s", [seconds])
            record.add(row, BEFORE, "B", [samples[0] - idle])
            record.add(row, PEAK, "B", [max(samples) - idle])
    if holder:
        holder.call(weights.check_held, file.contents, device)


def _attach(socket: str) -> float:
    clients.attach_tensors(socket, "weights", _WAIT_SECONDS)
    return time.monotonic()


def compare(record: Record) -> Iterator[Comparison]:
    for row in record.rows(PEAK):
        ratio = max(record.figure(row, PEAK).samples) / record.median(row, BEFORE)
        yield Comparison(f"{row}: the highest peak, over the memory before", ratio)
