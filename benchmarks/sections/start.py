"""A worker's start, from `exec` to the first token

The program is that of [the unedited transformers program](unchanged.md): it imports torch and
transformers, calls `from_pretrained(folder).to(device)`, and generates one token. Each sample is a
new command, timed from before its `exec` until it has printed the token. One worker under
`weightctl run` keeps the weights hosted, and one earlier start has made the warm parent. The three
commands take turns, and all have Python's bytecode cached. On the CPU the model is a small one.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.sections.unchanged import save_llama
from benchmarks.workers import Worker

PACKAGES = ()

STOCK, COLD, WARM = "As it is", "Under `weightctl run`", "Under `weightctl run --warm`"
TOTAL, MEMORY = "To the first token", "Own host memory"
_STEPS = ("Python and imports", "`from_pretrained`", "`to`", "`generate`")

_SAVE_SECONDS = 180

_PROGRAM = """
import os, sys, time
import torch
from transformers import AutoModelForCausalLM

folder, device = sys.argv[1:]
instants = [time.monotonic()]
model = AutoModelForCausalLM.from_pretrained(folder)
instants.append(time.monotonic())
model.to(device)
instants.append(time.monotonic())
ids = torch.arange(16, device=device)[None]
token = model.generate(ids, max_new_tokens=1, do_sample=False)[0, -1].item()
print(os.getpid(), token, *instants, time.monotonic(), flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def _started(command: list[str], folder: Path) -> Iterator[tuple[int, int, list[float]]]:
    """The program's pid and token, and the instants from before its `exec` to that token."""
    variables = os.environ | {"PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    with (folder / "log").open("w") as log:
        began = time.monotonic()
        with subprocess.Popen(
            command,
            cwd=folder,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as process:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"the program failed:\n{(folder / 'log').read_text()[-3000:]}")
            pid, token, *instants = line.split()
            yield int(pid), int(token), [began, *map(float, instants)]


def _end_parents(daemon: Daemon) -> None:
    for process in daemon.client.ps():
        if process.pid and process.role == "warm parent":
            os.kill(process.pid, signal.SIGTERM)


def measure(run: Run, record: Record) -> None:
    model, folder = run.in_memory / "start", run.on_disk / "start"
    folder.mkdir()
    (folder / "program.py").write_text(_PROGRAM)
    with contextlib.ExitStack() as owned:
        owned.callback(shutil.rmtree, model, ignore_errors=True)
        daemon = owned.enter_context(Daemon(run.device))
        owned.callback(_end_parents, daemon)
        size = run.sizes.large if run.device == "cuda" else run.sizes.small
        with Worker(timeout=_SAVE_SECONDS) as worker:
            worker.call(save_llama, model, size, run.device)
        plain = [sys.executable, "program.py", str(model), run.device]
        weightctl = str(Path(sys.executable).with_name("weightctl"))
        under_run = [weightctl, "run", "--strict", "--socket", daemon.socket]
        commands = {
            STOCK: plain,
            COLD: [*under_run, "--", *plain],
            WARM: [*under_run, "--warm", "--", *plain],
        }
        _, expected, _ = owned.enter_context(_started(commands[COLD], folder))
        # The first makes the parent, and the second waits until that has done its imports.
        for _ in range(2):
            with _started(commands[WARM], folder):
                daemon.rest()
        for _ in range(run.sizes.repeats):
            for row, command in commands.items():
                with _started(command, folder) as (pid, token, instants):
                    if token != expected:
                        raise AssertionError("the workers' first tokens differ")
                    record.add(row, TOTAL, "s", [instants[-1] - instants[0]])
                    for step, began, ended in zip(_STEPS, instants, instants[1:], strict=False):
                        record.add(row, step, "s", [ended - began])
                    record.add(row, MEMORY, "B", [psutil.Process(pid).memory_full_info().uss])


def compare(record: Record) -> Iterator[Comparison]:
    yield Comparison("Times sooner, warm", record.ratio(STOCK, WARM, TOTAL), at_least=8)
    yield Comparison("Times sooner, not warm", record.ratio(STOCK, COLD, TOTAL))
