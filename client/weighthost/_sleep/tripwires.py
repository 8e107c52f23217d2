"""While the process sleeps, torch's usual ways onto and off a GPU wake it.

A program copies its inputs to the GPU before it calls its model, and that copy would wait for the
suspended context. `blocked.py` would notice, but later, and could not raise an error in the caller.
Nor can it help a call that keeps the GIL or takes no lock, or a graph that reads unmapped memory.
"""

import functools
from collections.abc import Callable
from typing import Any

_METHODS = ("to", "cpu", "copy_", "item", "tolist")
_FUNCTIONS = (
    *("tensor", "as_tensor", "asarray", "empty", "zeros", "ones", "full"),
    *("arange", "rand", "randn", "randint"),
)
_EVENT_METHODS = ("record", "wait", "query", "synchronize", "elapsed_time")

# Each owner and name, with what the owner itself had under that name, and what stands there now.
_installed: list[tuple[Any, str, Any, Any]] = []


def install(on_trip: Callable[[], None]) -> None:
    import torch

    def names_a_gpu(value: object) -> bool:
        if isinstance(value, torch.Tensor):
            return value.is_cuda
        return isinstance(value, str | torch.device) and str(value).startswith("cuda")

    def wrap(owner: Any, name: str, *, always: bool = False) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def tripwire(*args: Any, **kwargs: Any) -> Any:
            if _installed and (always or any(map(names_a_gpu, (*args, *kwargs.values())))):
                on_trip()
            return original(*args, **kwargs)

        _installed.append((owner, name, vars(owner).get(name), tripwire))
        setattr(owner, name, tripwire)

    for name in _METHODS:
        wrap(torch.Tensor, name)
    for name in _FUNCTIONS:
        wrap(torch, name)
    for owner, name in (
        *((torch.Tensor, "cuda"), (torch.Tensor, "pin_memory"), (torch.cuda.CUDAGraph, "replay")),
        *((torch.cuda, name) for name in ("synchronize", "_lazy_init", "manual_seed_all")),
        *((torch.cuda.Event, name) for name in _EVENT_METHODS),
        *((torch.cuda.Stream, name) for name in ("synchronize", "query")),
    ):
        wrap(owner, name, always=True)


def remove() -> None:
    while _installed:
        owner, name, own, tripwire = _installed.pop()
        if vars(owner).get(name) is not tripwire:
            continue  # A library has wrapped the tripwire, which passes calls through from now on.
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
