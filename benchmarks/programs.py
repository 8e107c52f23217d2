"""Programs that are started by a command, and an unedited transformers program among them."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.daemons import Daemon
from benchmarks.run import Run
from weighthost._common.closing import Closing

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


def under_run(daemon: Daemon) -> list[str]:
    weightctl = shutil.which("weightctl", path=Path(sys.executable).parent) or "weightctl"
    return [weightctl, "run", "--strict", "--socket", daemon.socket]


def commands(run: Run, daemon: Daemon) -> dict[str, list[str]]:
    (script := run.on_disk / "program.py").write_text(_SOURCE)
    stock = [sys.executable, str(script), str(run.stored_llama.path.parent), run.device]
    return {
        STOCK: stock,
        COLD: [*under_run(daemon), "--", *stock],
        WARM: [*under_run(daemon), "--warm", "--", *stock],
    }


class Program(Closing):
    """A process that prints a line of JSON for each line that it reads."""

    def __init__(
        self, run: Run, command: Sequence[str], more: Mapping[str, str] | None = None
    ) -> None:
        variables = {**os.environ, **(more or {})}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        # Where torch's folder has no bytecode, every start would compile it again.
        if not os.path.exists(importlib.util.cache_from_source(torch.__file__)):
            variables.setdefault("PYTHONPYCACHEPREFIX", str(run.on_disk / "bytecode"))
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

    def step(self, line: str = "") -> Any:
        assert self._process.stdin
        os.write(self._process.stdin.fileno(), f"{line}\n".encode())
        return self.reply()

    def dismiss(self) -> None:
        """Make it exit, without waiting."""
        assert self._process.stdin
        self._process.stdin.close()

    def close(self) -> None:
        with self._process:
            self.dismiss()
            try:
                self._process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
