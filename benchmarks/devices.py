"""Steps in a worker that differ between a GPU and the CPU."""

import os
import time

import torch

from benchmarks import workers

PLAIN = "A plain copy"

# Larger than any cache. Pinning a whole model's bytes would take far longer than the copies.
_BLOCK_BYTES = 1 << 29


def start(device: str) -> None:
    """Open the CUDA context, and launch no kernel."""
    torch.ones(1).to(device)
    finish(device)


def finish(device: str) -> float:
    """Wait for the work that is queued, and return the time."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()


def release(device: str) -> None:
    """Give back everything that the worker holds."""
    finish(device)
    workers.let_go()
    if device == "cuda":
        torch.cuda.empty_cache()


def plain_copy(device: str, size: int) -> float:
    """Seconds that `size` bytes take from pinned memory to the GPU, or by memcpy on all cores."""
    first = "source" not in workers.held
    if first:
        if device == "cpu":
            torch.set_num_threads(len(os.sched_getaffinity(0)))
        block = min(size, _BLOCK_BYTES)
        workers.held["source"] = torch.ones(block, dtype=torch.uint8, pin_memory=device == "cuda")
    source = workers.held["source"]
    target = torch.zeros(size, dtype=torch.uint8, device=device)
    if first:
        target[: len(source)].copy_(source).zero_()
    began = finish(device)
    for part in target.split(len(source)):
        part.copy_(source[: len(part)], non_blocking=True)
    seconds = finish(device) - began
    if int(target.min()) != 1:
        raise AssertionError("the copy is incomplete")
    return seconds
