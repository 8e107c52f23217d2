"""The measurement: workers on the reference model, with shared weights or the stock loader."""

import contextlib
import json
import shlex
import statistics
from dataclasses import dataclass

from weighthost._client import Client
from weighthost.demo import memory
from weighthost.demo.bench import Bench, Process

_STEP = ("python", "-m", "weighthost.demo")


@dataclass(frozen=True)
class Worker:
    """`added_bytes` and `peak_bytes` are beyond what it took to import torch and start CUDA."""

    seconds: float
    added_bytes: int
    peak_bytes: int
    output: str


@dataclass(frozen=True)
class Trial:
    """`host_bytes` is what was in use, before any worker, beyond the weights themselves."""

    workers: tuple[Worker, ...]
    total_bytes: int
    weight_bytes: int = 0
    host_bytes: int = 0

    @property
    def seconds(self) -> float:
        return statistics.median(worker.seconds for worker in self.workers)

    @property
    def further_bytes(self) -> int:
        return max(worker.added_bytes for worker in self.workers[1:])

    @property
    def further_peak_bytes(self) -> int:
        return max(worker.peak_bytes for worker in self.workers[1:])

    @property
    def outputs(self) -> set[str]:
        return {worker.output for worker in self.workers}


def compile_reference(bench: Bench, path: str, device: str) -> str:
    """Returns the device that it was compiled for."""
    chosen = () if device == "auto" else ("--device", device)
    output = bench.run(*_STEP, "compile", path, *chosen, quiet=True)
    return str(json.loads(output.splitlines()[-1])["device"])


def stock_trial(bench: Bench, path: str, device: str, count: int) -> Trial:
    meter = _Meter(device)
    return Trial(*_run_workers(bench, meter, count, path, "--stock"))


def shared_trial(
    bench: Bench, path: str, device: str, count: int, handles: str | None = None
) -> Trial:
    meter = _Meter(device)
    bench.show("$ weighthostd &")
    # A loader that stayed warm would count as the daemon's memory.
    (bench.directory / "weighthost.toml").write_text("loader_idle = 0")
    with bench.start("weighthostd", hidden=("--config", "weighthost.toml")) as daemon:
        meter.pids.append(daemon.pid)
        bench.run("weightctl", "wait")
        bench.run("weightctl", "load", path, *(("--handles", handles) if handles else ()))
        client = Client(bench.socket)
        client.history(client.list()[0].name)  # So would the loader that takes the digest.
        (model,), weights = client.list(), client.status().resident_bytes
        # On the CPU, pages that no process has mapped are in nobody's PSS.
        host = meter() - (weights if device == "cuda" else 0)
        workers, total = _run_workers(bench, meter, count, model.name, lists=True)
        bench.run("weightctl", "unload", model.name)
    return Trial(workers, total, weights, host)


class _Meter:
    """Memory in use since it was made: the whole GPU's, or the PSS of `pids`."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.pids: list[int] = []
        self._idle = memory.gpu_bytes() if device == "cuda" else 0

    def __call__(self) -> int:
        if self.device == "cuda":
            return memory.gpu_bytes() - self._idle
        return memory.proportional_bytes(self.pids)


def _run_workers(
    bench: Bench, meter: _Meter, count: int, *arguments: str, lists: bool = False
) -> tuple[tuple[Worker, ...], int]:
    command = (*_STEP, "worker", *arguments, "--device", meter.device)
    bench.show(f"$ {shlex.join(command)}    # {count} of these, each started on its own")
    with contextlib.ExitStack() as running:
        processes = [
            running.enter_context(bench.start(*command, hidden=("--paced",))) for _ in range(count)
        ]
        for process in processes:
            process.facts()
            meter.pids.append(process.pid)
        # One at a time, so that each change in memory has one cause.
        workers = tuple(_measure(process, meter) for process in processes)
        total = meter()
        if lists:
            bench.run("weightctl", "list")
        for process in processes:
            process.step()
        for process in processes:
            process.finish()
    return workers, total


def _measure(process: Process, meter: _Meter) -> Worker:
    with memory.sampling(meter.device, meter) as samples:
        process.step()
        facts = process.facts()
    before = samples[0]
    return Worker(facts["seconds"], samples[-1] - before, max(samples) - before, facts["output"])
