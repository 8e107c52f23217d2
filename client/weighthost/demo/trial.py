"""The measurement: workers on the reference model, with shared weights or the stock loader."""

import contextlib
import shlex
import signal
import statistics
import sys
from typing import NamedTuple

import click

from weighthost._cli.display import table
from weighthost._client import Client
from weighthost.demo import memory
from weighthost.demo.bench import Bench
from weighthost.errors import WeightHostError

WORKERS = 4

_STEP = ("python", "-m", "weighthost.demo")


class Worker(NamedTuple):
    """`added_bytes` and `peak_bytes` are beyond what it took to import torch and start CUDA."""

    seconds: float
    added_bytes: int
    peak_bytes: int
    output: str


class Trial(NamedTuple):
    """`host_bytes` is what was in use, before any worker, beyond the weights themselves."""

    workers: list[Worker]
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


def show_demo(device: str) -> None:
    # As an exception, so that the processes and files are cleaned up then too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with Bench(click.echo) as bench:
        click.echo("Compiling the reference model. This takes a minute or a few.")
        device = bench.run(*_STEP, "compile", "model.pt2", "--device", device).split()[-1]
        click.echo(f"\n{WORKERS} workers with PyTorch's own loader:")
        stock = stock_trial(bench, "model.pt2", device, WORKERS)
        click.echo(f"\n{WORKERS} workers with weighthost:")
        click.echo(f"$ export WEIGHTHOST_SOCKET={bench.socket}")
        shared = shared_trial(bench, "model.pt2", device, WORKERS)

    if len(shared.outputs | stock.outputs) != 1:
        raise WeightHostError(
            "the workers' outputs differ from the stock loader's; please report this, with what "
            "`weightctl doctor` prints"
        )

    def mebibytes(label: str, ours: int, theirs: int) -> tuple[str, str, str]:
        return label, f"{round(ours / 2**20):,} MiB", f"{round(theirs / 2**20):,} MiB"

    memory = "GPU memory" if device == "cuda" else "memory (PSS)"
    click.echo()
    table(
        [
            ("", "weighthost", "stock loader"),
            mebibytes(f"{memory} in all", shared.total_bytes, stock.total_bytes),
            mebibytes("  a further worker's model", shared.further_bytes, stock.further_bytes),
            mebibytes("  at its peak", shared.further_peak_bytes, stock.further_peak_bytes),
            ("time to a runner", *(f"{each.seconds * 1000:,.1f} ms" for each in (shared, stock))),
        ]
    )
    click.echo(
        f"\nAll {2 * WORKERS} outputs are bit-identical. The demo's files have been removed."
    )


def stock_trial(bench: Bench, path: str, device: str, count: int) -> Trial:
    return _run_workers(bench, _Meter(device), count, path, "--stock")


def shared_trial(
    bench: Bench, path: str, device: str, count: int, handles: str | None = None
) -> Trial:
    meter = _Meter(device)
    bench.show("$ weighthostd &")
    # A loader that stayed warm would count as the daemon's memory.
    (bench.directory / "weighthost.toml").write_text("loader_idle = 0")
    with bench.start("weighthostd", "--config", "weighthost.toml") as daemon:
        meter.pids.append(daemon.pid)
        bench.run("weightctl", "wait")
        bench.run("weightctl", "load", path, *(("--handles", handles) if handles else ()))
        client = Client(bench.socket)
        client.history(client.list()[0].name)  # So would the loader that takes the digest.
        (model,), weights = client.list(), client.status().resident_bytes
        # On the CPU, pages that no process has mapped are in nobody's PSS.
        host = meter() - (weights if device == "cuda" else 0)
        measured = _run_workers(bench, meter, count, model.name)
        bench.run("weightctl", "unload", model.name)
    return measured._replace(weight_bytes=weights, host_bytes=host)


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


def _run_workers(bench: Bench, meter: _Meter, count: int, *arguments: str) -> Trial:
    command = (*_STEP, "worker", *arguments, "--device", meter.device)
    bench.show(f"$ {shlex.join(command)}    # {count} of these, each started on its own")
    with contextlib.ExitStack() as running:
        processes = [running.enter_context(bench.start(*command)) for _ in range(count)]
        for process in processes:
            bench.step(process)
            meter.pids.append(process.pid)
        workers = []
        # One at a time, so that each change in memory has one cause.
        for process in processes:
            with memory.sampling(meter.device, meter) as samples:
                facts = bench.step(process)
            added, peak = samples[-1] - samples[0], max(samples) - samples[0]
            workers.append(Worker(added_bytes=added, peak_bytes=peak, **facts))
        measured = Trial(workers, meter())
        if "--stock" not in arguments:
            bench.run("weightctl", "list")
        for process in processes:
            process.communicate()
    return measured
