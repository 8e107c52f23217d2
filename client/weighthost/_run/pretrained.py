"""The Hugging Face libraries' loaders, and what PEFT and torchao then do to the weights."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from weighthost._common import host_memory
from weighthost._common.patches import Adapter
from weighthost._common.torch import torch
from weighthost._rpc.admin import Admin
from weighthost._run import program
from weighthost._segments import cuda
from weighthost._share import loads
from weighthost._share.builds import stem_of
from weighthost._share.options import Options, busy
from weighthost.errors import WeightHostError
from weighthost.integrations._huggingface import libraries
from weighthost.integrations._huggingface.placement import placement_of
from weighthost.integrations._huggingface.steps import Step


def _share(step: Step) -> Any:
    """One process reads the files, and the others take its result."""
    if (running := program.current()) is None:
        return step.run()
    with busy():
        # Tensors that the program passed in have no files to name them, only their content.
        has_files = bool(step.files) and all(map(os.path.isfile, step.files))
        source = [loads.identity(file) for file in step.files] if has_files else None
        # A rank's load may be a collective, which no rank can leave to another process.
        has_key = has_files and not step.is_one_rank
        load = step.as_load(placement_of(step.device_map) if has_key else None)
        return loads.SharedLoad(load, source, running.options)()


def _device_map(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With "auto", the memory that holds this model's shared weights counts as free."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    running = program.current()
    if running and isinstance(given["device_map"], str) and not given["max_memory"]:
        given["max_memory"] = _memory_for(given["model"], running.options)
    return original(**given)


def _memory_for(model: torch.nn.Module, options: Options) -> dict[int | str, int] | None:
    """What each device has free, counting the builds of this class. None if there are none."""
    with contextlib.suppress(WeightHostError):
        stem = f"{stem_of(model)}-"
        builds = [
            each
            for each in Admin(options.socket).list()
            if each.transient and each.gpu_uuid and each.name.startswith(stem)
        ]
        if builds and torch.cuda.is_available():
            memory: dict[int | str, int] = {"cpu": host_memory.available_bytes()}
            for gpu in cuda.gpus():
                held = max((b.bytes for b in builds if b.gpu_uuid == gpu.uuid), default=0)
                memory[gpu.index] = torch.cuda.mem_get_info(gpu.index)[0] + held
            return memory
    return None


def _rewrite(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Processes that merge the same adapter, or quantise the same weights, share the result."""
    stock = functools.partial(original, *args, **kwargs)
    if (running := program.current()) is None:
        return stock()
    return running.rewrite(args[0] if args else kwargs["model"], stock)


ADAPTERS = (
    *libraries.loading_adapters(_share),
    Adapter(
        libraries.TRANSFORMERS, "transformers.modeling_utils", {"_get_device_map": _device_map}
    ),
    Adapter(
        libraries.PEFT,
        "peft.tuners.tuners_utils",
        {"BaseTuner.merge_adapter": _rewrite, "BaseTuner._unload_and_optionally_merge": _rewrite},
    ),
    Adapter(libraries.TORCHAO, "torchao.quantization", {"quantize_": _rewrite}),
    Adapter(libraries.TORCHAO, "torchao", {"quantize_": _rewrite}),
)
