"""Requests per second under MPS

Four workers serve the reference model as in [requests per second](throughput.md), with 0.2 ms of
Python in each request. Processes under MPS take turns with processes outside it, and with four
threads in one process outside it. The benchmark starts MPS as `weightctl run --mps` does, in a pipe
directory of its own. The CPU has no such measurement.
"""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator

from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.sections.throughput import ONE_RUNNER, OURS, P99, RATE, RUNNER_EACH, Servers
from benchmarks.workers import STEP_SECONDS, Group, each
from weighthost._run import mps
from weighthost._segments.mps import PIPE_DIRECTORY

PACKAGES = ("reference",)

INSIDE, OUTSIDE = "Processes under MPS", "Processes without MPS"
THREADS = {f"Threads, with {way}": way for way in (ONE_RUNNER, RUNNER_EACH)}

_WORKERS, _WORK_SECONDS = 4, 0.0002


def measure(run: Run, record: Record) -> None:
    if run.device != "cuda":
        return
    with (
        Daemon(run.device) as daemon,
        _pipe_directory() as pipes,
        Group(_WORKERS) as inside,
        Group(_WORKERS) as outside,
    ):
        daemon.client.load(run.reference.path, "reference")
        each(inside, _join, pipes)
        joined, plain = (Servers(run, group, daemon.socket) for group in (inside, outside))
        (server,) = _control(pipes, "get_server_list")
        if not {str(worker.pid) for worker in inside} <= {
            *_control(pipes, f"get_client_list {server}")
        }:
            raise AssertionError("the workers are not clients of MPS")
        daemon.rest()
        plain.add_threads(_WORKERS)
        joined.steps_per_second = plain.steps_per_second
        turns = {INSIDE: (joined, OURS), OUTSIDE: (plain, OURS)}
        turns |= {row: (plain, way) for row, way in THREADS.items()}
        for index in range(2 * run.sizes.repeats):
            for row, (servers, way) in turns.items():
                rate, p99 = servers.window(way, _WORKERS, _WORK_SECONDS, run.sizes.window_seconds)
                if index:  # The first round warms up.
                    record.add(row, RATE, "1/s", [rate])
                    record.add(row, P99, "s", [p99])


@contextlib.contextmanager
def _pipe_directory() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="weighthost-bench-", dir="/tmp") as pipes:
        try:
            yield pipes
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


def compare(record: Record) -> Iterator[Comparison]:
    threads = record.most(THREADS, RATE)
    for row, least in ((INSIDE, 0.95), (OUTSIDE, None)):
        ratio = record.median(row, RATE) / threads
        yield Comparison(f"{row}: requests, over threads'", ratio, at_least=least)
