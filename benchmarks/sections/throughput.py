"""Requests per second

Four workers serve one request after another: 0.1 ms of pure Python, a call of the reference model,
its output's copy to the host, and as much Python again. Processes on shared weights take turns with
four threads in one process, on the stock loader's runner. Without MPS, processes take turns on the
GPU. The benchmark starts MPS as `weightctl run --mps` does, in a pipe directory of its own.
"""

import contextlib
import itertools
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import weighthost
from benchmarks import devices, models
from benchmarks.daemons import Daemon
from benchmarks.models import Answer, Package
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import STEP_SECONDS, Group, each, held, sleep_until
from weighthost._run import mps
from weighthost._segments.mps import PIPE_DIRECTORY

PACKAGES = ("reference",)

INSIDE, OUTSIDE = "Processes under MPS", "Processes without MPS"
# The number of runners, each with a stream of its own.
THREADS = {"Threads, with one runner": 1, "Threads, with a runner each": 4}
RATE, P99 = "Requests per second", "p99"

_WORKERS, _WORK_SECONDS = 4, 0.0002
# Long enough for every worker to get its message and make a first call.
_LEAD_SECONDS = 0.03


@dataclass(frozen=True)
class _Served:
    began: float
    ended: float
    latencies: list[float]
    answer: Answer


def measure(run: Run, record: Record) -> None:
    with contextlib.ExitStack() as owned:
        daemon = owned.enter_context(Daemon(run.device))
        daemon.client.load(run.reference.path, "reference")
        groups = {}
        if run.device == "cuda":
            with record.attempt(INSIDE):
                groups[INSIDE] = owned.enter_context(_under_mps(run.reference, daemon.socket))
        groups[OUTSIDE] = owned.enter_context(Group(_WORKERS))
        each(groups[OUTSIDE], _attach, run.reference, daemon.socket)
        for row, runners in THREADS.items():
            groups[row] = owned.enter_context(Group(1))
            each(groups[row], _load_private, run.reference, run.library, runners)
        daemon.rest()
        steps = round(_WORK_SECONDS * groups[OUTSIDE][0].call(_calibrate))
        for index in range(2 * run.sizes.repeats):
            for row, group in groups.items():
                rate, p99 = _window(run, group, steps)
                if index:  # The first round warms up.
                    record.add(row, RATE, "1/s", [rate])
                    record.add(row, P99, "s", [p99])


def _window(run: Run, group: Group, steps: int) -> tuple[float, float]:
    """The requests per second, and their p99."""
    expected, threads = run.expected, _WORKERS // len(group)
    start = time.monotonic() + _LEAD_SECONDS
    replies = each(group, _serve, threads, steps, start, run.sizes.window_seconds)
    served = list(itertools.chain(*replies))
    for one in served:
        models.check(one.answer, expected, exact=False)
    latencies = [latency for one in served for latency in one.latencies]
    span = max(one.ended for one in served) - min(one.began for one in served)
    return len(latencies) / span, float(np.percentile(latencies, 99))


@contextlib.contextmanager
def _under_mps(package: Package, socket: str) -> Iterator[Group]:
    with tempfile.TemporaryDirectory(prefix="weighthost-bench-", dir="/tmp") as pipes:
        try:
            with Group(_WORKERS) as group:
                each(group, _join, pipes)
                each(group, _attach, package, socket)
                (server,) = _control(pipes, "get_server_list")
                joined = _control(pipes, f"get_client_list {server}")
                if any(str(worker.pid) not in joined for worker in group):
                    raise AssertionError("the workers are not clients of MPS")
                yield group
        finally:
            _control(pipes, "quit")


def _control(pipes: str, command: str) -> list[str]:
    variables = os.environ | {PIPE_DIRECTORY: pipes}
    done = subprocess.run(
        [mps.CONTROL],
        input=f"{command}\n",
        env=variables,
        text=True,
        capture_output=True,
        timeout=STEP_SECONDS,
    )
    return done.stdout.split()


def _join(pipes: str) -> None:
    os.environ[PIPE_DIRECTORY] = pipes
    os.environ.update(mps.environment())


def _attach(package: Package, socket: str) -> None:
    held["x"] = package.example()
    held["model"] = weighthost.attach("reference", socket=socket)
    devices.finish(package.device)


def _load_private(package: Package, library: Path, runners: int) -> None:
    held["x"] = package.example()
    held["model"] = models.Private(library, package.device, runners)
    if package.device == "cuda" and runners > 1:
        held["streams"] = [torch.cuda.Stream() for _ in range(runners)]
    devices.finish(package.device)


def _work(steps: int) -> None:
    total = 0
    for step in range(steps):
        total ^= step


def _calibrate() -> float:
    def rate(steps: int = 100_000) -> float:
        began = time.monotonic()
        _work(steps)
        return steps / (time.monotonic() - began)

    return max(rate() for _ in range(5))


def _serve(threads: int, steps: int, start: float, seconds: float) -> list[_Served]:
    model, x = held["model"], held["x"]
    warm = threading.Barrier(threads, timeout=10)

    def serve(index: int) -> _Served:
        torch.set_num_threads(1)
        with contextlib.ExitStack() as context:
            if x.is_cuda:
                # A new thread has no current context until it makes such a call.
                torch.cuda.synchronize()
                if "streams" in held:
                    context.enter_context(torch.cuda.stream(held["streams"][index]))
            first = model(x).cpu()
            warm.wait()
            sleep_until(start)
            instants = [time.monotonic()]
            while instants[-1] < instants[0] + seconds:
                _work(steps // 2)
                if not torch.equal(model(x).cpu(), first):
                    raise AssertionError("the answer changed")
                _work(steps // 2)
                instants.append(time.monotonic())
        return _Served(instants[0], instants[-1], np.diff(instants).tolist(), first.numpy())

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(serve, range(threads)))


def compare(record: Record) -> Iterator[Comparison]:
    threads = record.most(THREADS, RATE)
    for row in record.rows(RATE):
        if row not in THREADS:
            yield Comparison(f"{row}, over the better threads", record.median(row, RATE) / threads)
