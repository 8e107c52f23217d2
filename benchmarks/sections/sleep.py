"""Sleeping, and the gate

A service attaches the Llama, and captures a CUDA graph that reads every weight. It is put to sleep
and then asked for an answer, with its model still on the device and with its model parked. A wait
is the asker's, over a pipe, and each answer is checked. The same service runs on the code of the
release `8d3d832`, with a daemon of its own, and the two take turns. A sleeper's memory is what the
GPU gets back when the sleeper exits. The alternative is a process that moves its own weights with
`.to("cpu")` and back. The CPU cannot park a sleeper's model, and has no alternative.

The gate's cost is measured on `x.add(1)` of 64 values, so that the launch is all of the time. Seven
stock processes take turns on one core with seven under `weightctl run --sleep-after`. A sample is
one process's quickest burst of 200 calls, since other work on the machine only ever adds time.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

import weighthost
from benchmarks import meters, programs, service, weights
from benchmarks.daemons import Daemon
from benchmarks.programs import STOCK, Program
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import held
from weighthost._gate import environment

PACKAGES = ()

OURS, RELEASE, MOVED = "weighthost", "The release", '`.to("cpu")` and back'
AWAKE, FALLING = "An answer while awake", "Falling asleep"
RESIDENT, PARKED = "An answer, model on the device", "An answer, model parked"
MEMORY = "Memory left on the GPU"
GATED, CALL = "Behind the gate", "Time per call"

_LAUNCHES = """
import os, sys, timeit, torch
x = torch.ones(64, device=sys.argv[1])
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
for _ in sys.stdin:
    print(min(timeit.repeat(lambda: x.add(1), number=200, repeat=20)) / 200, flush=True)
"""
# One process can be a few percent slower than its like throughout.
_PROCESSES = 7


def measure(run: Run, record: Record) -> None:
    if why := environment.why_no_gate():
        raise RuntimeError(why)
    record.notes["The Llama"] = str(run.weights)
    with run.worker() as worker:
        worker.call(weights.hold, run.weights, run.device)
        _, expected = worker.call(_move, run.device)
    with record.attempt("the services"):
        _services(run, record, expected)
    with record.attempt("the gate"):
        _launches(run, record)
    if run.device == "cuda":
        with record.attempt(MOVED):
            _alternative(run, record, expected)


class _Side:
    """One code's daemon with the Llama, and its service."""

    def __init__(
        self, run: Run, variables: Mapping[str, str], gate: bool, owned: contextlib.ExitStack
    ) -> None:
        self.daemon = owned.enter_context(Daemon(run.device, warm=True, variables=variables))
        self.daemon.weightctl("load", str(run.llama.path), "--name", service.MODEL)
        self.daemon.weightctl("history", service.MODEL)  # Waits for the digests.
        variables = {**self.daemon.variables, **(environment.variables() if gate else {})}
        command = [sys.executable, "-P", service.__file__]
        self.program = owned.enter_context(Program(run, command, variables))

    def ask(self, x: int, expected: int) -> float:
        self.daemon.await_idle()
        began = time.monotonic()
        if self.program.step(str(x)) != expected ^ x:
            raise AssertionError("the service gave a wrong answer")
        return time.monotonic() - began

    def sleep(self) -> float:
        began = time.monotonic()
        self.program.step("sleep")
        return time.monotonic() - began


def _services(run: Run, record: Record, expected: int) -> None:
    with contextlib.ExitStack() as owned:
        sides = {OURS: _Side(run, {}, True, owned)}
        with record.attempt(RELEASE):
            sides[RELEASE] = _Side(run, _release_variables(run.release), False, owned)
        for row, side in sides.items():
            with record.attempt(row):
                if (side.program.reply() == weighthost.__file__) != (row == OURS):
                    raise AssertionError("the service has imported the other side's code")
        for x in range(3 * run.sizes.repeats):
            for row, side in sides.items():
                if row in record.failures:
                    continue
                with record.attempt(row):
                    record.add(row, AWAKE, "s", [side.ask(x, expected)])
                    record.add(row, FALLING, "s", [side.sleep()])
                    record.add(row, RESIDENT, "s", [side.ask(x + 1, expected)])
                    if run.device == "cuda" and x < run.sizes.repeats:
                        side.sleep()
                        side.daemon.weightctl("park", service.MODEL)
                        record.add(row, PARKED, "s", [side.ask(x + 2, expected)])
        for row, side in sides.items():
            if run.device != "cuda" or row in record.failures:
                continue
            with record.attempt(row):
                side.sleep()
                if row == OURS:
                    _check_sleeps_whole(side.daemon)
                meters.settle(run.device)
                before = meters.gpu_bytes()
                side.program.close()
                meters.settle(run.device)
                record.add(row, MEMORY, "B", [max(0, before - meters.gpu_bytes())])


def _check_sleeps_whole(daemon: Daemon) -> None:
    """A context that stayed on the GPU would make every wake look quick."""
    for client in daemon.client.show(service.MODEL).clients:
        if client.sleep_note:
            raise AssertionError(f"the service does not sleep whole: {client.sleep_note}")


def _release_variables(tree: Path) -> dict[str, str]:
    if not (tree / "client/weighthost").is_dir():
        raise FileNotFoundError(f"{tree} has no release; run `python tests/support/releases.py`")
    path = [str(tree / "client"), str(tree / "daemon"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path))}


def _launches(run: Run, record: Record) -> None:
    with contextlib.ExitStack() as owned:
        daemon = owned.enter_context(Daemon(run.device))
        stock = [sys.executable, "-c", _LAUNCHES, run.device]
        gated = [*programs.under_run(daemon), "--sleep-after", "3600", "--", *stock]
        count = min(_PROCESSES, max(run.sizes.workers))
        rows = {
            owned.enter_context(Program(run, command)): row
            for row, command in [(STOCK, stock), (GATED, gated)] * count
        }
        for program in rows:
            owned.callback(program.dismiss)
            program.step()
        turns = [[program.step() for program in rows] for _ in range(3 * run.sizes.repeats)]
        for row, times in zip(rows.values(), zip(*turns, strict=True), strict=True):
            record.add(row, CALL, "s", [min(times)])


def _alternative(run: Run, record: Record, expected: int) -> None:
    meters.settle(run.device)
    before = meters.gpu_bytes()
    with run.worker() as worker:
        worker.call(weights.hold, run.weights, run.device)
        falling, _ = worker.call(_move, "cpu")
        left = meters.gpu_bytes() - before
        seconds, answer = worker.call(_move, "cuda")
    if answer != expected:
        raise AssertionError("the moved weights gave a wrong answer")
    record.add(MOVED, FALLING, "s", [falling])
    record.add(MOVED, PARKED, "s", [seconds])
    record.add(MOVED, MEMORY, "B", [left])


def _move(device: str) -> tuple[float, int]:
    """Seconds until the weights are on `device` and, on a GPU, have answered; and the answer."""
    began, tensors = time.monotonic(), held["tensors"]
    for name in tensors:
        tensors[name] = tensors[name].to(device)
    torch.cuda.empty_cache()
    moved = time.monotonic()
    answer = int(service.total(tensors))
    return (time.monotonic() if device == "cuda" else moved) - began, answer


def compare(record: Record) -> Iterator[Comparison]:
    for column in (RESIDENT, PARKED):
        ratio = record.ratio(OURS, RELEASE, column)
        yield Comparison(f"{column}, over the release's", ratio, at_most=1)
    ratio = record.ratio(GATED, STOCK, CALL)
    yield Comparison("Time per call behind the gate, over stock's", ratio, at_most=1.01)
