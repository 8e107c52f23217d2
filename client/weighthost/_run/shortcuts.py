"""The short cut through `from_pretrained`: one process reads the files, and the others attach."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
import weakref
from typing import Any

from weighthost._common import host_memory
from weighthost._common.patches import Adapter, Wrapper
from weighthost._common.torch import torch
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc.admin import Admin
from weighthost._run import program
from weighthost._segments import cuda
from weighthost._share import builds, loads
from weighthost._share.checkpoint import Checkpoint
from weighthost._share.options import Options, busy
from weighthost.errors import WeightHostError
from weighthost.integrations._huggingface import steps
from weighthost.integrations._huggingface.own_code import OwnCode
from weighthost.integrations._huggingface.placement import placement_of

# By a model that has its device map and is yet to be loaded: what ends this process's turn.
_turns: weakref.WeakKeyDictionary[Any, contextlib.ExitStack] = weakref.WeakKeyDictionary()


def _perform(step: steps.Step) -> Any:
    running = program.current()
    if running is None:
        return step.run()
    with busy(), _turns.pop(step.options["model"], contextlib.ExitStack()) as owned:
        load = step.as_load(placement_of(step.options.get("device_map")), step.run)
        checkpoint = None
        # Tensors that the program passed in have no files to name them, only their content.
        if load.placement is not None and step.files and all(map(os.path.isfile, step.files)):
            with contextlib.suppress(OSError):  # The library has its own words for that.
                checkpoint = owned.enter_context(Checkpoint(step.files))
        if checkpoint is None:
            load = dataclasses.replace(load, placement=None)
            return loads.SharedLoad(load, None, running.options)()

        def run() -> Any:
            with checkpoint.reading() as files:
                return step.run_from(files)

        load = dataclasses.replace(load, run=run)
        return loads.SharedLoad(load, checkpoint.stamp, running.options, checkpoint=checkpoint)()


def _device_map(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """A map such as "auto" follows from the free memory, which another builder is about to take.

    So the processes that load one model take turns, from here to the end of the step.
    """
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    running, model = program.current(), given["model"]
    is_automatic = isinstance(given["device_map"], str) and not given["max_memory"]
    if not (running and is_automatic) or steps.may_be_collective():
        return original(**given)
    name = builds.name_for(f"{builds.stem_of(model)}-map", None, loads.skeleton(model))
    patience = builds.patience(loads.size(model.parameters()))
    with contextlib.ExitStack() as turn:
        with contextlib.suppress(WeightHostError):  # The step reports what keeps it from sharing.
            turn.enter_context(builds.turn(name, running.options, again=True, seconds=patience))
            given["max_memory"] = _memory_for(model, running.options)
        device_map = original(**given)
        _turns[model] = turn.pop_all()
        weakref.finalize(model, _turns[model].close).atexit = False  # The step may never come.
    return device_map


def _memory_for(model: Any, options: Options) -> dict[int | str, int] | None:
    """Each device's free memory, with what builds hold that this load may count on. None if none.

    It will attach to its own build, and an idle one makes way.
    """
    hosted = [each for each in Admin(options.socket).list() if each.transient and each.gpu_uuid]
    own = [each for each in hosted if _is_build_of(model, each)]
    idle = [each for each in hosted if each.state == "ready" and not each.clients]
    if not ((own or idle) and torch.cuda.is_available()):
        return None
    memory: dict[int | str, int] = {"cpu": host_memory.available_bytes()}
    for gpu in cuda.gpus():
        # Builds may have tensors in common, so only the largest is sure to count.
        held = max((each.bytes for each in own + idle if each.gpu_uuid == gpu.uuid), default=0)
        memory[gpu.index] = torch.cuda.mem_get_info(gpu.index)[0] + held
    return memory


def _is_build_of(model: Any, hosted: ModelInfo) -> bool:
    """Whether this user's short cut for the model's folder or repository has made the build."""
    named = getattr(model.config, "name_or_path", "")
    if not (named and hosted.name.startswith(f"{builds.stem_of(model)}-")):
        return False
    place = f"/models--{named.replace('/', '--')}"
    if os.path.isdir(named):
        place = os.path.realpath(named)
    return (
        f"{place}/" in f"{hosted.checkpoint}/"
        and hosted.publisher_uid == os.geteuid()
        and OwnCode(model, None).on_path is None
    )


ADAPTERS = (
    *steps.loading_adapters(_perform),
    Adapter(steps.TRANSFORMERS, "transformers.modeling_utils", {"_get_device_map": _device_map}),
    Adapter(
        steps.DIFFUSERS, "diffusers.models.modeling_utils", {"_determine_device_map": _device_map}
    ),
)
