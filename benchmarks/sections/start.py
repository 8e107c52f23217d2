"""A worker's start, from `exec` to the first token

An unedited program imports torch and transformers, calls `from_pretrained(folder).to(device)` on
the Llama, and generates one token. Each sample is a new command, timed from before its `exec` until
it has the token. One worker under `weightctl run` keeps the weights hosted, and an earlier start
has made the warm parent. The three commands take turns, all with Python's bytecode cached.
"""

import contextlib
import itertools
from collections.abc import Iterator

import psutil

from benchmarks import programs
from benchmarks.daemons import Daemon, await_idle
from benchmarks.programs import COLD, STOCK, WARM, Program
from benchmarks.results import Comparison, Record
from benchmarks.run import Run

PACKAGES = ()

TOTAL, MEMORY = "To the first token", "Own host memory"
_STEPS = ("Python and imports", "`from_pretrained`", "`to`", "`generate`")


def measure(run: Run, record: Record) -> None:
    record.notes["The Llama"] = str(run.weights)
    with contextlib.ExitStack() as owned:
        daemon = owned.enter_context(Daemon(run.device))
        owned.callback(_end_parents, daemon)
        commands = programs.commands(run, daemon)
        # This start is cold. It hosts the weights, and makes the parent.
        expected, _, _ = owned.enter_context(Program(run, commands[WARM])).reply()
        # This one waits until the parent has done its imports.
        with Program(run, commands[WARM]) as program:
            program.reply()
        daemon.rest()
        if not _parents(daemon):
            raise AssertionError("`weightctl run --warm` has left no parent")
        # The slow starts take most of the time, and vary the least.
        for row in [WARM, STOCK, WARM, COLD, WARM] * max(1, run.sizes.repeats // 2):
            await_idle(lambda: _parents(daemon))
            with record.attempt(row), Program(run, commands[row]) as program:
                token, pid, instants = program.reply()
                if token != expected:
                    raise AssertionError("the workers' first tokens differ")
                record.add(row, TOTAL, "s", [instants[-1] - program.began])
                spans = itertools.pairwise([program.began, *instants])
                for step, (began, ended) in zip(_STEPS, spans, strict=True):
                    record.add(row, step, "s", [ended - began])
                record.add(row, MEMORY, "B", [psutil.Process(pid).memory_full_info().uss])


def _parents(daemon: Daemon) -> list[psutil.Process]:
    """Only the parents that this run has made know this daemon's socket."""
    listed = [each for each in daemon.client.ps() if each.pid and each.role == "warm parent"]
    return [psutil.Process(each.pid) for each in listed]


def _end_parents(daemon: Daemon) -> None:
    for parent in _parents(daemon):
        parent.terminate()


def compare(record: Record) -> Iterator[Comparison]:
    yield Comparison("Times sooner than stock, warm", record.ratio(STOCK, WARM, TOTAL), at_least=8)
    yield Comparison("Times sooner than stock, cold", record.ratio(STOCK, COLD, TOTAL))
