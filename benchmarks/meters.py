"""Memory, measured from outside the processes that use it."""

import contextlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.results import Record
from weighthost.demo.memory import gpu_bytes, proportional_bytes, sampling

__all__ = ["add_curve", "device_bytes", "gpu_bytes", "sampling", "settle", "used_bytes"]

FURTHER = "Each further worker"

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


def add_curve(record: Record, row: str, used: Mapping[int, int]) -> None:
    """Record the memory at each number of workers, and its slope."""
    fewest, most = min(used), max(used)
    record.add(row, FURTHER, "B", [(used[most] - used[fewest]) / (most - fewest)])
    for count, size in used.items():
        record.add(row, "1 worker" if count == 1 else f"{count} workers", "B", [size])


def used_bytes(device: str, pids: Sequence[int]) -> int:
    """All that is in use on the GPU or, on the CPU, these processes' PSS."""
    return gpu_bytes() if device == "cuda" else proportional_bytes(pids)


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
