"""Attaching a checkpoint

From nothing to a usable `state_dict` of the large checkpoint, connecting included. torch's IPC is
timed only while it rebuilds the tensors from a message that has already arrived. One process
attaches and lets go several times each way, so the longest sample is usually its first.
"""

from collections.abc import Iterator

from benchmarks import checkpoints, clients, devices
from benchmarks.contest import OURS
from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import profiled

PACKAGES = ()

TORCH = "torch's tensor-by-tensor IPC"
TIME = "Time to a state_dict"


def measure(run: Run, record: Record) -> None:
    file, device, repeats = run.large, run.device, 2 * run.sizes.repeats + 1
    record.notes["Checkpoint"] = str(file.contents)
    with record.attempt(OURS), Daemon(device) as daemon, run.worker() as worker:
        daemon.client.load(file.path, "weights")
        daemon.rest()
        for _ in range(repeats):
            seconds = worker.call(clients.visit, daemon.socket, "weights", file.contents, device)
            record.add(OURS, TIME, "s", [seconds])
        record.profiles["An attach and its state_dict"] = worker.call(
            profiled, clients.attach_tensors, daemon.socket, "weights"
        )
    with record.attempt(TORCH), run.worker() as owner, run.worker() as worker:
        for _ in range(repeats):
            # New tensors each time: torch keeps an event for each sending until they are freed.
            owner.call(checkpoints.hold, file.contents, device)
            seconds = worker.call(clients.receive, owner.call(clients.share))
            worker.call(checkpoints.check_held, file.contents, device)
            worker.call(devices.release, device)
            record.add(TORCH, TIME, "s", [seconds])


def compare(record: Record) -> Iterator[Comparison]:
    yield Comparison("Times faster than torch's IPC", record.ratio(TORCH, OURS, TIME), at_least=7)
