"""A transformers program that knows nothing of weighthost, and the commands that start it."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from benchmarks.daemons import Daemon
from benchmarks.run import Run

STOCK, COLD, WARM = "Stock", "Under `weightctl run`", "Under `weightctl run --warm`"

# With `wait`, it stops after its imports. After its first token, each line of input makes a call.
_SOURCE = """
import json, os, sys, time
import torch
from transformers import AutoModelForCausalLM

def reply(*values):
    print(json.dumps(values), flush=True)
    return sys.stdin.readline()

folder, device, *wait = sys.argv[1:]
if wait:
    reply()
instants = [time.monotonic()]
model = AutoModelForCausalLM.from_pretrained(folder)
instants.append(time.monotonic())
model.to(device)
instants.append(time.monotonic())
ids = torch.arange(16, device=device)[None]
token = model.generate(ids, max_new_tokens=1, do_sample=False)[0, -1].item()
asked = reply(token, os.getpid(), [*instants, time.monotonic()])
while asked:
    began = time.monotonic()
    with torch.no_grad():
        token = model(ids).logits[0, -1].argmax().item()
    asked = reply(token, time.monotonic() - began)
"""

_EXIT_SECONDS = 20
_LOG_CHARACTERS = 3000


def commands(run: Run, daemon: Daemon) -> dict[str, list[str]]:
    (script := run.on_disk / "program.py").write_text(_SOURCE)
    stock = [sys.executable, str(script), str(run.llama.path.parent), run.device]
    weightctl = shutil.which("weightctl", path=Path(sys.executable).parent) or "weightctl"
    under_run = [weightctl, "run", "--strict", "--socket", daemon.socket]
    return {
        STOCK: stock,
        COLD: [*under_run, "--", *stock],
        WARM: [*under_run, "--warm", "--", *stock],
    }


class Program:
    def __init__(self, run: Run, command: Sequence[str]) -> None:
        # Where torch's folder has no bytecode, every start would compile it again.
        variables = {"PYTHONPYCACHEPREFIX": str(run.on_disk / "bytecode")} | os.environ
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        self._log = run.on_disk / "program.log"
        with self._log.open("a") as log:
            self.began = time.monotonic()
            self._process = subprocess.Popen(
                command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )

    def reply(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            log = self._log.read_text(errors="replace")[-_LOG_CHARACTERS:]
            raise RuntimeError(f"the program failed:\n{log}")
        return json.loads(line)

    def step(self) -> Any:
        assert self._process.stdin
        os.write(self._process.stdin.fileno(), b"\n")
        return self.reply()

    def dismiss(self) -> None:
        """Make it exit, without waiting."""
        assert self._process.stdin
        self._process.stdin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._process:
            self.dismiss()
            try:
                self._process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
