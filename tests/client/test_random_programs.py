"""Random programs give the same at each step under `run` as on stock PyTorch, and are shared.

`PROGRAMS=1000 SEED=0 pytest tests/client/test_random_programs.py --gpu -n 2` is a long run.
"""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from processes import Worker, together

COUNT, FIRST = int(os.environ.get("PROGRAMS", "3")), int(os.environ.get("SEED", "0"))
BATCHES = [range(at, min(at + 50, FIRST + COUNT)) for at in range(FIRST, FIRST + COUNT, 50)]

ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}

GUARD = "import guarded; guarded.turn_on()"
INSTALL = """
import math, weighthost
from weighthost._run import calls, look
look.FREE_WASTES = math.inf
weighthost.install(socket={socket!r})
let_time_pass = calls.mark_all_unseen
"""


@pytest.fixture(scope="module")
def parents():
    """One for each side, so that the two run at once."""
    with contextlib.ExitStack() as stack:
        sides = [Worker("/nonexistent", environment=ENVIRONMENT) for _ in range(2)]
        for side in sides:
            stack.callback(side.close)
        together(sides, "import programs, random_programs, torch._dynamo")
        yield sides


def start(parent, seeds, device, without, before):
    code = f"""{before}
import random_programs
[random_programs.steps(seed, {device!r}, let_time_pass, {without}) for seed in {seeds}]
"""
    parent.send(f"programs.forked({code!r})")


def numbers(answer):
    return torch.tensor(json.loads(answer.replace("nan", "NaN").replace("inf", "Infinity")))


@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: str(seeds.start))
def test_each_step_is_as_on_stock(parents, daemon, device, seeds):
    compare(parents, seeds, device, [], INSTALL.format(socket=daemon.socket))


@pytest.mark.slow
@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: str(seeds.start))
def test_each_step_is_as_on_stock_under_a_gpu_s_guard(parents, daemon, seeds):
    """numpy cannot reach a GPU's memory, so the guard need not see its writes."""
    compare(parents, seeds, "cpu", ["to_numpy"], GUARD + INSTALL.format(socket=daemon.socket))


def compare(parents, seeds, device, without, install):
    for parent, before in zip(parents, ("let_time_pass = lambda: None", install), strict=True):
        start(parent, seeds, device, without, before)
    with ThreadPoolExecutor() as pool:  # A failure must leave no answer unread.
        stock, shared = pool.map(Worker.result, parents)
    failures = []
    for seed, theirs, ours in zip(seeds, stock, shared, strict=True):
        try:
            check_program(seed, theirs, ours)
        except AssertionError as failure:  # A long run should name every seed that fails.
            failures.append(str(failure))
    assert not failures, "\n".join(failures)
    assert sum(step[4] is not None for ours in shared for step in ours) >= len(seeds) // 2


def check_program(seed, theirs, ours):
    story = f"SEED={seed}:"
    for (said, error, state, answer, _), step in zip(theirs, ours, strict=True):
        story += f"\n  {said}"
        assert step[0] == said, story
        assert (step[1] and step[1][0]) == (error and error[0]), f"{story}\n{step[1]}\n{error}"
        assert step[2] == state, story
        if answer != "None":
            assert numbers(step[3]).allclose(numbers(answer), 1e-4, 1e-5, True), story
        assert step[4] is None or step[4] < 0.1, story
