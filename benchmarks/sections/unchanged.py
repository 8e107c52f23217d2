"""A transformers program that is not edited

The program calls `AutoModelForCausalLM.from_pretrained(folder).to(device)` on a Llama with random
weights, of the large checkpoint's size, whose files are in memory. It runs as it is, and under
`weightctl run --strict`. Its workers start one after another. Each is timed from the end of its
imports to its first token, which includes starting CUDA. Memory is the whole device's by NVML, or
on the CPU the workers' PSS. A call is one forward pass over 16 tokens, and the two programs take
turns. On the CPU the stock program shares the file through the page cache already.

The floor is a worker that loads nothing: it builds the model, gives it memory that it does not
fill, and computes a token. That much belongs to CUDA, torch and transformers.
"""

import contextlib
import json
import select
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import meters
from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import Worker

PACKAGES = ()

STOCK, OURS = "As it is", "Under `weightctl run`"
FLOOR = "With nothing to load"
FIRST, FURTHER, CALL = "First worker's first token", "A further worker's", "Time per call"

# More stock workers than this do not fit on the GPU.
_STOCK_WORKERS, _OUR_WORKERS = 4, 8
_FLOOR_WORKERS = 2
_STEP_SECONDS = 180
_CALLS_PER_REPEAT = 20

_PROGRAM = """
import json, sys, time
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

def reply(*values):
    print(json.dumps(values), flush=True)
    return sys.stdin.readline()

folder, device, *empty = sys.argv[1:]
torch.set_grad_enabled(False)
reply()
began = time.monotonic()
if empty:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model.to_empty(device=device).eval()
else:
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)
ids = torch.arange(16, device=device)[None]
token = model.generate(ids, max_new_tokens=1, do_sample=False)[0, -1].item()
while reply(time.monotonic() - began, token):
    began = time.monotonic()
    token = model(ids).logits[0, -1].argmax().item()
"""


def save_llama(folder: Path, size: int, device: str) -> None:
    import transformers

    width = 4096 if size > 10**10 else 1024 if size > 10**9 else 256
    sizes = {"hidden_size": width, "intermediate_size": width * 43 // 16, "vocab_size": 8 * width}
    layer = 4 * width**2 + 3 * width * sizes["intermediate_size"]
    # Most processors multiply bfloat16 very slowly.
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    layers = round((size / dtype.itemsize - 16 * width**2) / layer)
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=layers, num_attention_heads=width // 128
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(folder, max_shard_size="5GB")


class _Program:
    def __init__(self, command: Sequence[object], log: Path) -> None:
        self._log = log
        with log.open("a") as errors:
            self.process = subprocess.Popen(
                [*map(str, command)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
            )

    def reply(self) -> Any:
        output = self.process.stdout
        assert output is not None
        if not select.select([output], [], [], _STEP_SECONDS)[0] or not (line := output.readline()):
            raise RuntimeError(f"the program does not answer:\n{self._log.read_text()[-3000:]}")
        return json.loads(line)

    def step(self) -> tuple[float, int]:
        """The seconds that the next step takes, and its token."""
        assert self.process.stdin is not None
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        seconds, token = self.reply()
        return seconds, token

    def end(self) -> None:
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def _workers(count: int) -> str:
    return f"Memory, {count} worker{'s' * (count > 1)}"


def _start(run: Run, record: Record, row: str, programs: Sequence[_Program]) -> set[int]:
    """Have each load the model in turn. Returns their first tokens."""

    def used() -> int:
        meters.settle(run.device)
        pids = [each.process.pid for each in programs]
        return meters.gpu_bytes() if run.device == "cuda" else meters.proportional_bytes(pids)

    before, tokens = used(), set()
    for count, program in enumerate(programs, 1):
        seconds, token = program.step()
        tokens.add(token)
        record.add(row, FIRST if count == 1 else FURTHER, "s", [seconds])
        if count in run.sizes.workers:
            record.add(row, _workers(count), "B", [used() - before])
    return tokens


def measure(run: Run, record: Record) -> None:
    folder, log = run.in_memory / "llama", run.on_disk / "unchanged.log"
    with contextlib.ExitStack() as owned:
        owned.callback(shutil.rmtree, folder, ignore_errors=True)
        daemon = owned.enter_context(Daemon(run.device))
        plain = [sys.executable, "-c", _PROGRAM, folder, run.device]
        under_run = [sys.executable, "-m", "weighthost._cli", "run", "--strict"]
        under_run += ["--socket", daemon.socket, "--"]

        def launch(command: Sequence[object], most: int) -> list[_Program]:
            return [
                owned.enter_context(contextlib.closing(_Program(command, log)))
                for _ in range(min(most, max(run.sizes.workers)))
            ]

        empty = launch([*plain, "empty"], _FLOOR_WORKERS)
        stock = launch(plain, _STOCK_WORKERS)
        ours = launch([*under_run, *plain], _OUR_WORKERS)
        with Worker(timeout=_STEP_SECONDS) as worker:
            worker.call(save_llama, folder, run.sizes.large, run.device)
        for program in (*empty, *stock, *ours):
            program.reply()
        for program in empty:
            meters.settle(run.device)
            record.add(FLOOR, FIRST if program is empty[0] else FURTHER, "s", [program.step()[0]])
            program.end()
        tokens = _start(run, record, STOCK, stock)
        for program in stock[2:]:
            program.end()
        if len(tokens | _start(run, record, OURS, ours)) != 1:
            raise AssertionError("the workers' first tokens differ")
        daemon.rest()
        # Two of each, since one process can be a few percent slower than its like throughout.
        for turn in range(2 + _CALLS_PER_REPEAT * run.sizes.repeats):
            steps = {STOCK: stock[turn % 2].step(), OURS: ours[-1 - turn % 2].step()}
            if len({token for _, token in steps.values()}) != 1:
                raise AssertionError("the two programs answer differently")
            for row, (seconds, _) in steps.items():
                record.add(row, CALL, "s", [seconds] * (turn >= 2))


def compare(record: Record) -> Iterator[Comparison]:
    sooner = record.ratio(STOCK, OURS, FURTHER)
    yield Comparison("Times sooner that a further worker has its first token", sooner, at_least=4)
    yield Comparison("The same, with nothing to load", record.ratio(STOCK, FLOOR, FURTHER))
    yield Comparison(
        "Time per call, over the stock program's",
        record.ratio(OURS, STOCK, CALL),
        at_most=1.02,
        within_spread=record.overlap(OURS, STOCK, CALL),
    )
