"""Updating a running client

A publisher holds the Llama on the device and publishes it again and again, with every tensor
changed. After each update an idle client calls `refresh()`, and the views that it took at the start
must show the new version. Meanwhile the daemon writes earlier versions to disk, as it does by
default. The copy beside them goes tensor by tensor into memory that is allocated already.
"""

import time
from collections.abc import Iterator

import torch

import weighthost
from benchmarks import clients, devices, weights
from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.weights import Weights
from benchmarks.workers import held

PACKAGES = ()

PAUSE, PUBLISH, COPY = "A client's pause in `refresh()`", "`publish`", "A copy on the device"
TIME = "Time"


def measure(run: Run, record: Record) -> None:
    contents, device = run.weights, run.device
    record.notes["The Llama"] = str(contents)
    with Daemon(device) as daemon, run.worker() as publisher, run.worker() as client:
        publisher.call(weights.hold, contents, device)
        publisher.call(_publish, daemon.socket, device)
        client.call(clients.attach_tensors, daemon.socket, "weights")
        for index in range(2 * run.sizes.repeats - 1):
            contents = contents.reseeded(index + 1)
            publisher.call(weights.hold, contents, device)
            daemon.client.history("weights")  # Waits for the digest.
            seconds = publisher.call(_publish, daemon.socket, device)
            pause = client.call(_refresh, device)
            client.call(weights.check_held, contents, device)
            record.add(PAUSE, TIME, "s", [pause])
            record.add(PUBLISH, TIME, "s", [seconds])
        daemon.client.unload("weights", force=True)  # Or the writing would go on.
        daemon.rest()
        record.add(COPY, TIME, "s", publisher.call(_copy, contents, device, run.sizes.repeats))


def _copy(contents: Weights, device: str, repeats: int) -> list[float]:
    copies = {name: torch.zeros_like(tensor) for name, tensor in held["tensors"].items()}
    times = []
    for _ in range(repeats):
        began = devices.finish(device)
        for name, tensor in held["tensors"].items():
            copies[name].copy_(tensor)
        times.append(devices.finish(device) - began)
    contents.check(copies, device)
    return times


def _publish(socket: str, device: str) -> float:
    began = devices.finish(device)
    weighthost.publish("weights", held["tensors"], socket=socket)
    return time.monotonic() - began


def _refresh(device: str) -> float:
    began = devices.finish(device)
    if not held["model"].refresh():
        raise AssertionError("there was no new version")
    return time.monotonic() - began


def compare(record: Record) -> Iterator[Comparison]:
    yield Comparison("`publish`, over a copy", record.ratio(PUBLISH, COPY, TIME))
