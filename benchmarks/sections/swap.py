"""Updating a running client

A publisher holds the large checkpoint on the device and publishes it again and again, with every
byte changed. The copy beside it goes tensor by tensor into memory that is already allocated, and
the clone allocates too. After each update an idle client calls `refresh()`, and the views that it
took at the start must show the new version. Its other choice would be a private copy, loaded
from the page cache: in the usual way, or by the fastest rival in a process that has done it before.
"""

import resource
import time
from collections.abc import Iterator

import torch

import weighthost
from benchmarks import checkpoints, clients, contest, devices, rivals
from benchmarks.checkpoints import Checkpoint
from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import held, profiled

PACKAGES = ()

PAUSE, PRIVATE = "A client's pause in `refresh()`", "A private copy, by the fastest rival"
USUAL = "A private copy, by `safetensors.torch.load_file`"
PUBLISH, COPY, CLONE = "`publish`", "A copy on the device", "A clone on the device"
TIME, HOST = "Time", "Rise of the publisher's host memory"


def measure(run: Run, record: Record) -> None:
    contents, device = Checkpoint.of(run.sizes.large), run.device
    record.notes["Checkpoint"] = str(contents)
    with record.attempt("weighthost"), Daemon(device) as daemon, run.worker() as publisher:
        publisher.call(checkpoints.hold, contents, device)
        with record.attempt(COPY):
            for row, times in publisher.call(_copy, contents, device, run.sizes.repeats).items():
                record.add(row, TIME, "s", times)
        _, first_rise = publisher.call(_publish, daemon.socket, device)
        with run.worker() as client:
            client.call(clients.attach_tensors, daemon.socket, "weights")
            for index in range(2 * run.sizes.repeats + 1):
                contents = contents.reseeded(index + 1)
                publisher.call(checkpoints.hold, contents, device)
                daemon.rest()
                seconds, _ = publisher.call(_publish, daemon.socket, device)
                pause = client.call(_refresh, device)
                client.call(checkpoints.check_held, contents, device)
                record.add(PAUSE, TIME, "s", [pause])
                record.add(PUBLISH, TIME, "s", [seconds])
            record.add(PUBLISH, HOST, "B", [first_rise])
            publisher.call(checkpoints.hold, contents.reseeded(contents.seed + 1), device)
            daemon.rest()
            record.profiles[PUBLISH] = publisher.call(profiled, _publish, daemon.socket, device)
            record.profiles["`refresh()`"] = client.call(profiled, _refresh, device)
    with record.attempt(USUAL), run.worker() as worker:
        timing = worker.call(rivals.load, rivals.RIVALS[-1], {}, run.large, device)
        record.add(USUAL, TIME, "s", [timing.ready - timing.first_byte])
    with record.attempt(PRIVATE):
        untold = Record(record.command, record.machine)
        fastest = run.fastest or contest.load_rivals(run, untold, run.large, device)
        assert fastest, "no rival can load the file"
        record.notes["The fastest rival"] = fastest[0].name
        with run.worker() as worker:
            for _ in run.rounds():
                timing = worker.call(rivals.load, *fastest, run.large, device)
                record.add(PRIVATE, TIME, "s", [timing.ready - timing.first_byte])


def _copy(contents: Checkpoint, device: str, repeats: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {COPY: [], CLONE: []}
    for _ in range(repeats):
        began = devices.finish(device)
        copies = {name: tensor.clone() for name, tensor in held["tensors"].items()}
        times[CLONE].append(devices.finish(device) - began)
        for name in copies:
            copies[name].zero_()
        began = devices.finish(device)
        for name, tensor in held["tensors"].items():
            copies[name].copy_(tensor)
        times[COPY].append(devices.finish(device) - began)
        contents.check(copies, device)
        del copies
        if device == "cuda":
            torch.cuda.empty_cache()
    return times


def _publish(socket: str, device: str) -> tuple[float, int]:
    """Seconds, and how far the most that this process has had of host memory rose."""
    before = _most_resident_bytes()
    began = devices.finish(device)
    weighthost.publish("weights", held["tensors"], socket=socket)
    return time.monotonic() - began, _most_resident_bytes() - before


def _most_resident_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _refresh(device: str) -> float:
    began = devices.finish(device)
    if not held["model"].refresh():
        raise AssertionError("there was no new version")
    return time.monotonic() - began


def compare(record: Record) -> Iterator[Comparison]:
    yield Comparison("A client's pause", record.median(PAUSE, TIME), "s", at_most=0.01)
    for row, way in ((USUAL, "`load_file`"), (PRIVATE, "the fastest rival")):
        ratio = record.ratio(row, PAUSE, TIME)
        yield Comparison(f"The pause: times shorter than a copy by {way}", ratio, at_least=100)
    yield Comparison("`publish`, over a copy", record.ratio(PUBLISH, COPY, TIME), at_most=3)
    yield Comparison("`publish`, over a clone", record.ratio(PUBLISH, CLONE, TIME))
