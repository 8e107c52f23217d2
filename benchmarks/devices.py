"""Steps in a worker that differ between a GPU and the CPU."""

import os
import time

import torch

from benchmarks import workers


def ready() -> None:
    """Returns once the worker has imported torch."""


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


def copy_rates(device: str, size: int, repeats: int) -> list[float]:
    """Bytes per second from pinned host memory to the GPU, or of memcpy on all cores."""
    # Larger than any cache. Pinning all of `size` would take far longer than the copies.
    block = min(size, 1 << 29)
    if device == "cpu":
        torch.set_num_threads(len(os.sched_getaffinity(0)))
    source = torch.empty(block, dtype=torch.uint8, pin_memory=device == "cuda").fill_(1)
    rates = []
    for _ in range(1 + repeats):
        target = torch.zeros(size // block, block, dtype=torch.uint8, device=device)
        began = finish(device)
        for part in target:
            part.copy_(source, non_blocking=True)
        rates.append(target.numel() / (finish(device) - began))
        if int(target.min()) != 1:
            raise AssertionError("the copy is incomplete")
        del target, part
    return rates[1:]
