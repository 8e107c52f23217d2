"""Made-up weights that are quick to write, and of which any process can check every byte."""

import dataclasses
import itertools
import json
import mmap
import os
import shutil
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

_COLUMNS = 256
_ROW_BYTES = 2 * _COLUMNS
_BATCH_BYTES = 16 << 20
_READ_BYTES = 1 << 20

# Word i of a tensor is its key plus i steps. Neither part is large enough for the sum to overflow.
_STEP = 2_654_435_761
_KEY_STEP = 0x9E3779B97F4A7C15
_KEY_LIMIT = 1 << 61


@dataclass(frozen=True)
class Checkpoint:
    """`count` bfloat16 matrices of one size. No two are equal, within one seed or across seeds.

    The tensors in `changed` are those of `changed_seed`.
    """

    count: int
    rows: int
    seed: int = 0
    changed: range = range(0)
    changed_seed: int = 0

    @classmethod
    def of(cls, size: int, count: int = 288, seed: int = 0) -> "Checkpoint":
        return cls(count, max(1, size // count // _ROW_BYTES), seed)

    def reseeded(self, seed: int) -> "Checkpoint":
        return dataclasses.replace(self, seed=seed)

    @property
    def tensor_bytes(self) -> int:
        return self.rows * _ROW_BYTES

    @property
    def size(self) -> int:
        return self.count * self.tensor_bytes

    @property
    def names(self) -> list[str]:
        return [f"layers.{index:06}.weight" for index in range(self.count)]

    def __str__(self) -> str:
        return f"{self.size / 1e9:.3g} GB in {self.count:,} tensors"

    def _keys(self, indices: range) -> list[int]:
        seeds = (self.changed_seed if each in self.changed else self.seed for each in indices)
        return [
            ((seed << 20) + index + 1) * _KEY_STEP % _KEY_LIMIT
            for seed, index in zip(seeds, indices, strict=True)
        ]

    def _batches(self) -> list[range]:
        step = max(1, _BATCH_BYTES // self.tensor_bytes)
        return [range(self.count)[at : at + step] for at in range(0, self.count, step)]

    def _steps(self, device: str) -> torch.Tensor:
        return torch.arange(self.tensor_bytes // 8, device=device) * _STEP

    def tensors(self, device: str) -> dict[str, torch.Tensor]:
        steps = self._steps(device)
        return {
            name: (steps + key).view(torch.bfloat16).view(self.rows, _COLUMNS)
            for name, key in zip(self.names, self._keys(range(self.count)), strict=True)
        }

    def check(self, tensors: Mapping[str, torch.Tensor], device: str) -> None:
        names, steps = self.names, self._steps(device)
        forms = {(each.dtype, tuple(each.shape), each.device.type) for each in tensors.values()}
        if tensors.keys() != set(names) or forms != {
            (torch.bfloat16, (self.rows, _COLUMNS), device)
        }:
            raise AssertionError(f"expected {self} on {device}, got {len(tensors)} of {forms}")
        for batch in self._batches():
            found = torch.stack([tensors[names[index]] for index in batch])
            wanted = steps + torch.tensor(self._keys(batch), device=device)[:, None]
            if not torch.equal(found.view(len(batch), -1).view(torch.int64), wanted):
                raise AssertionError(f"wrong bytes in or soon after {names[batch[0]]}")

    def write(self, path: Path) -> "File":
        """As safetensors. Threads fill a mapping, since writes to one file would take turns."""
        if shutil.disk_usage(path.parent).free < self.size:
            raise OSError(f"{path.parent} has no room for {self}")
        spans = itertools.pairwise(range(0, self.size + 1, self.tensor_bytes))
        entries = {
            name: {"dtype": "BF16", "shape": (self.rows, _COLUMNS), "data_offsets": span}
            for name, span in zip(self.names, spans, strict=True)
        }
        text = json.dumps(entries).encode()
        text += b" " * (-len(text) % 8)
        header = struct.pack("<Q", len(text)) + text
        steps = np.arange(self.tensor_bytes // 8, dtype=np.int64) * _STEP

        def fill(batch: range) -> None:
            start = len(header) + batch.start * self.tensor_bytes
            skipped = start % mmap.ALLOCATIONGRANULARITY
            length = skipped + len(batch) * self.tensor_bytes
            with mmap.mmap(file.fileno(), length, offset=start - skipped) as mapping:
                words = np.frombuffer(mapping, np.int64, offset=skipped).reshape(len(batch), -1)
                np.add(steps, np.array(self._keys(batch))[:, None], out=words)
                del words
            # A page's first read costs the kernel extra, which no contender should pay.
            buffer = bytearray(_READ_BYTES)
            for offset in range(start, start + length, _READ_BYTES):
                os.preadv(file.fileno(), [buffer], offset)

        with path.open("w+b", buffering=0) as file:
            file.write(header)
            file.truncate(len(header) + self.size)
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                list(pool.map(fill, self._batches()))
        return File(path, self)


@dataclass(frozen=True)
class File:
    path: Path
    contents: Checkpoint
