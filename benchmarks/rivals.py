"""The other ways to load a safetensors file, each with the fastest of four settings tried."""

import importlib
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import devices, workers
from benchmarks.weights import File

# When it began to read, and the tensors. What it closes afterwards is not timed.
Loaded = tuple[float, dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Rival:
    name: str
    module: str
    load: Callable[[Any, File, str], Loaded]
    devices: tuple[str, ...] = ("cuda", "cpu")

    def open(self, file: File, device: str) -> Loaded:
        library = importlib.import_module(self.module)
        with warnings.catch_warnings(action="ignore"):
            return self.load(library, file, "cuda:0" if device == "cuda" else device)

    def time(self, file: File, device: str) -> float:
        """Load the file, check it, and give the memory back. Returns the load's seconds."""
        try:
            began, tensors = self.open(file, device)
            seconds = devices.finish(device) - began
            file.contents.check(tensors, device)
            del tensors
        finally:
            devices.release(device)
        return seconds


def _fastsafetensors(library: Any, file: File, device: str) -> Loaded:
    loader = library.SafeTensorsFileLoader(None, device, nogds=True, bbuf_size_kb=65536)
    workers.owned.callback(loader.close)
    began = time.monotonic()
    loader.add_filenames({0: [str(file.path)]})
    buffer = loader.copy_files_to_device()
    workers.owned.callback(buffer.close)
    return began, {name: buffer.get_tensor(name) for name in loader.get_keys()}


def _instanttensor(library: Any, file: File, device: str) -> Loaded:
    # Keeps its pinned buffers, so that only its first load pays for them.
    os.environ["INSTANTTENSOR_CACHE_BUFFER"] = "1"
    began = time.monotonic()
    # Views of its ring buffer last only if that holds the whole file.
    opened = library.safe_open(
        str(file.path), framework="pt", device=device, copy=False, buffer_size=file.contents.size
    )
    return began, dict(workers.owned.enter_context(opened).tensors())


def _safetensors(library: Any, file: File, device: str) -> Loaded:
    began = time.monotonic()
    tensors = library.load_file(file.path, device)
    if device == "cpu":
        # So far it has only mapped the file.
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    return began, tensors


FASTSAFETENSORS = Rival("fastsafetensors", "fastsafetensors", _fastsafetensors)
INSTANTTENSOR = Rival("InstantTensor", "instanttensor", _instanttensor, devices=("cuda",))
SAFETENSORS = Rival("`safetensors.torch.load_file`", "safetensors.torch", _safetensors)
