"""Copying storages into new segments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from weighthost._common.torch import torch
from weighthost._publish import tensors
from weighthost._publish.tensors import Storage
from weighthost._segments.base import FILL_BYTES, GpuSegment, HostSegment, WritableSegment
from weighthost._segments.layout import Plan


def fill(
    plans: Sequence[Plan[Storage]], writables: Iterable[WritableSegment]
) -> list[WritableSegment]:
    """On a GPU the copies are only queued, and run while the next of `writables` is made."""
    filled = []
    for plan, writable in zip(plans, writables, strict=True):
        if isinstance(writable, GpuSegment):
            pieces = ((offset, each, each.size) for each, offset in plan.storages.items())
            tensors.gather(writable.gpu, writable.address, plan.size, pieces)
        else:
            for storage, offset in plan.storages.items():
                _stage(writable, offset, storage.contents())
        filled.append(writable)
    return filled


def _stage(writable: HostSegment, offset: int, contents: torch.Tensor) -> None:
    for start in range(0, len(contents), FILL_BYTES):
        part = contents[start : start + FILL_BYTES]

        def read(buffer: memoryview, part: torch.Tensor = part) -> None:
            torch.frombuffer(buffer, dtype=torch.uint8).copy_(part)

        writable.fill(offset + start, len(part), read)
