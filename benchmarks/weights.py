"""Made-up weights with a Llama's shapes, of which any process can check every bit.

How well weights pack depends on the spread of their exponents, so that is a trained model's.
"""

import dataclasses
import functools
import json
import math
import mmap
import os
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import devices, workers

_SCALE = 0.02
# The standard deviations of the logarithms of the tensors' scales, and of their rows'.
_TENSOR_SPREAD, _ROW_SPREAD = 0.2, 0.3
_POOL_VALUES = 1 << 22
_HEAD_WIDTH = 128
_USUAL_LAYERS = 33
_CHUNK_BYTES = 16 << 20
_READ_BYTES = 1 << 20
_SAFETENSORS_TYPES = {torch.bfloat16: "BF16", torch.float16: "F16"}


@functools.cache
def _pool(dtype: torch.dtype, device: str) -> torch.Tensor:
    """Normal values. Each device's own generator would give other ones."""
    values = np.random.default_rng(0).standard_normal(_POOL_VALUES, np.float32)
    return torch.from_numpy(values).to(dtype).to(device)


@dataclass(frozen=True)
class Weights:
    """The same bits on every device. No two tensors are equal, within one seed or across seeds."""

    width: int
    layers: int
    dtype: torch.dtype = torch.bfloat16
    seed: int = 0

    @classmethod
    def of(cls, size: int, dtype: torch.dtype = torch.bfloat16, seed: int = 0) -> "Weights":
        """Of about `size` bytes. 14 GB have the widths of Llama 2 7B."""
        growth = math.sqrt(size / cls(_HEAD_WIDTH, _USUAL_LAYERS).size)
        width = _HEAD_WIDTH * max(1, round(growth))
        ends = cls(width, 0).size
        layers = round((size - ends) / (cls(width, 1).size - ends))
        return cls(width, max(1, layers), dtype, seed)

    def reseeded(self, seed: int) -> "Weights":
        return dataclasses.replace(self, seed=seed)

    @property
    def config(self) -> dict[str, Any]:
        """For transformers."""
        return {
            "model_type": "llama",
            "hidden_size": self.width,
            "intermediate_size": self.width * 43 // 16,
            "vocab_size": self.width * 125 // 16,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.width // _HEAD_WIDTH,
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, inner, words = (
            self.width,
            self.config["intermediate_size"],
            self.config["vocab_size"],
        )
        layer: dict[str, tuple[int, ...]] = {
            **{f"self_attn.{each}_proj": (width, width) for each in "qkvo"},
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
        }
        return {
            "model.embed_tokens.weight": (words, width),
            **{
                f"model.layers.{index}.{name}.weight": shape
                for index in range(self.layers)
                for name, shape in layer.items()
            },
            "model.norm.weight": (width,),
            "lm_head.weight": (words, width),
        }

    @property
    def size(self) -> int:
        return self.dtype.itemsize * sum(map(math.prod, self.shapes.values()))

    def __str__(self) -> str:
        return f"{self.size / 1e9:.3g} GB in {len(self.shapes)} tensors"

    def _tensor(self, index: int, shape: tuple[int, ...], device: str) -> torch.Tensor:
        """Each row is a random stretch of the pool, times a scale of its own."""
        random = np.random.default_rng([self.seed, index])
        rows, columns = math.prod(shape[:-1]), shape[-1]
        # With small norms, a model's answer would hardly depend on its layers.
        scale = (_SCALE if len(shape) > 1 else 1) * random.lognormal(0, _TENSOR_SPREAD)
        scales = torch.from_numpy(scale * random.lognormal(0, _ROW_SPREAD, (rows, 1)))
        starts = torch.from_numpy(random.integers(_POOL_VALUES - columns, size=rows))
        values = _pool(self.dtype, device).unfold(0, columns, 1)[starts.to(device)]
        return values.mul_(scales.to(self.dtype).to(device)).view(shape)

    def tensors(self, device: str) -> dict[str, torch.Tensor]:
        return {
            name: self._tensor(index, shape, device)
            for index, (name, shape) in enumerate(self.shapes.items())
        }

    def check(self, tensors: Mapping[str, torch.Tensor], device: str) -> None:
        shapes = self.shapes
        forms = {name: (each.shape, each.dtype, each.device.type) for name, each in tensors.items()}
        if forms != {name: (shape, self.dtype, device) for name, shape in shapes.items()}:
            raise AssertionError(f"these are not the tensors of {self!r} on {device}")
        # Read at the end, so that a GPU need not be waited for after each tensor.
        differing = [
            (
                tensors[name].view(torch.int16)
                != self._tensor(index, shape, device).view(torch.int16)
            ).any()
            for index, (name, shape) in enumerate(shapes.items())
        ]
        for name, differs in zip(shapes, torch.stack(differing).tolist(), strict=True):
            if differs:
                raise AssertionError(f"wrong bits in {name}")

    def write(self, path: Path, device: str = "cpu") -> "File":
        """As safetensors, made on `device`."""
        shapes, entries, end = list(self.shapes.items()), {}, 0
        spans = []
        for name, shape in shapes:
            start, end = end, end + self.dtype.itemsize * math.prod(shape)
            spans.append((start, end))
            dtype = _SAFETENSORS_TYPES[self.dtype]
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
        text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
        text += b" " * (-len(text) % 8)
        header = struct.pack("<Q", len(text)) + text

        def fill(index: int) -> None:
            data = self._tensor(index, shapes[index][1], device).view(-1).view(torch.uint8)
            for number, chunk in enumerate(data.split(_CHUNK_BYTES)):
                _put(file.fileno(), len(header) + spans[index][0] + number * _CHUNK_BYTES, chunk)

        with path.open("w+b", buffering=0) as file:
            file.write(header)
            file.truncate(len(header) + end)
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
                list(threads.map(fill, range(len(shapes))))
        return File(path, self)


def _put(descriptor: int, start: int, data: torch.Tensor) -> None:
    """Through a mapping, since writes to one file would take turns."""
    on_host = data.to("cpu", non_blocking=True)  # Into pinned memory, which torch reuses.
    devices.finish(data.device.type)
    skipped = start % mmap.ALLOCATIONGRANULARITY
    with mmap.mmap(descriptor, skipped + len(data), offset=start - skipped) as mapping:
        np.copyto(np.frombuffer(mapping, np.uint8, offset=skipped), on_host.numpy())
    # A page's first read costs the kernel extra, which no contestant should pay.
    buffer = bytearray(_READ_BYTES)
    for offset in range(start, start + len(data), _READ_BYTES):
        os.preadv(descriptor, [buffer], offset)


@dataclass(frozen=True)
class File:
    path: Path
    contents: Weights


def hold(contents: Weights, device: str) -> None:
    workers.held.pop("tensors", None)
    workers.held["tensors"] = contents.tensors(device)
    devices.finish(device)


def check_held(contents: Weights, device: str) -> None:
    contents.check(workers.held["tensors"], device)
