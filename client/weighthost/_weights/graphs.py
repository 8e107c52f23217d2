"""This process's CUDA graphs, which keep the addresses of the tensors that they read."""

from __future__ import annotations

import functools
import gc
import time
import weakref
from collections.abc import Callable
from typing import Any

from weighthost._common.patches import patch
from weighthost._common.torch import torch


@functools.cache
def _captured() -> weakref.WeakKeyDictionary[object, float]:
    """When each graph's capture began. The graphs from before the first call are searched for."""
    kind = torch.cuda.CUDAGraph
    captured = weakref.WeakKeyDictionary[object, float]()
    captured.update(
        (each, time.monotonic()) for each in gc.get_referrers(kind) if type(each) is kind
    )

    def begin(method: Callable[..., None], graph: object, /, *args: Any, **kwargs: Any) -> None:
        captured[graph] = time.monotonic()
        method(graph, *args, **kwargs)

    patch(kind, "capture_begin", begin)
    return captured


def watch(device: torch.device) -> None:
    """From now on, know when each graph is captured."""
    if device.type == "cuda":
        _captured()


def may_read(device: torch.device, since: float = 0.0) -> bool:
    """Whether a graph lives that may read memory which a tensor has had from that time on."""
    return device.type == "cuda" and any(at >= since for at in _captured().copy().values())
