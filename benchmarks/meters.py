"""Memory, measured from outside the processes that use it."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from benchmarks.workers import Worker
from weighthost._segments import cuda
from weighthost.demo.memory import gpu_bytes, proportional_bytes, sampling

__all__ = ["context_bytes", "device_bytes", "gpu_bytes", "proportional_bytes", "sampling", "settle"]

_SETTLED_SECONDS = 0.1
_SETTLE_ROUNDS = 50


def settle(device: str) -> None:
    """The driver frees the memory of a process that has gone a little later."""
    if device == "cuda":
        for _ in range(_SETTLE_ROUNDS):
            before = gpu_bytes()
            time.sleep(_SETTLED_SECONDS)
            if gpu_bytes() == before:
                return
        raise RuntimeError("the GPU's memory keeps changing; is something else using it?")


def context_bytes(device: str) -> int:
    """What a CUDA context takes before anything has used it."""
    if device != "cuda":
        return 0
    with Worker() as worker:
        settle(device)
        before = gpu_bytes()
        worker.call(_start_context)
        return gpu_bytes() - before


def _start_context() -> None:
    cuda.gpus()[0].make_current()


def device_bytes(device: str, pids: Iterable[int]) -> int:
    """All that is in use on the GPU or, on the CPU, the segments that these processes hold."""
    if device == "cuda":
        return gpu_bytes()
    sizes = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for link in list(Path(f"/proc/{pid}/fd").iterdir()):
                with contextlib.suppress(OSError):
                    if os.readlink(link).startswith("/memfd:weighthost-segment"):
                        status = link.stat()
                        sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())
