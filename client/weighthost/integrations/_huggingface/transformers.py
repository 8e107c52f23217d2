"""transformers 4.57 and 5, and so sentence-transformers and the text encoders of diffusers.

Relies on `PreTrainedModel._load_pretrained_model` being the step of `from_pretrained` that reads,
renames, converts and quantises the weights. All the rest of `from_pretrained` runs in each process.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Callable
from typing import Any

from weighthost._common.torch import torch
from weighthost._share import program
from weighthost.integrations._adapters import unless_sharing, wrap
from weighthost.integrations._huggingface import following as _following
from weighthost.integrations._huggingface import settings as _settings
from weighthost.integrations._huggingface.steps import Keys, Step, perform

# Of the step's arguments, those that say where the files are or how to read them.
_INCIDENTAL = (
    *("cls", "model", "state_dict", "checkpoint_files", "pretrained_model_name_or_path"),
    *("download_kwargs", "sharded_metadata", "device_map", "disk_offload_folder", "disable_mmap"),
)


def _load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    # transformers 5 keeps the options in one object.
    config = given.get("load_config")
    options = {key: value for key, value in given.items() if key != "load_config"}
    options |= vars(config) if config else {}
    model = given["model"]

    def run(state: dict[str, torch.Tensor] | None = None, device_map: object = None) -> Any:
        if state is None:
            return original(**given)
        placed = {"device_map": device_map}
        changed = {"load_config": dataclasses.replace(config, **placed)} if config else placed
        return original(**given | changed | {"state_dict": state, "checkpoint_files": None})

    def keys(result: Any) -> Keys:
        if not config:
            return Keys([*result[1], *result[3]], result[2])
        mismatched = (name for name, *_ in result[0].mismatched_keys)
        return Keys([*result[0].missing_keys, *mismatched], result[0].unexpected_keys)

    settings = {key: value for key, value in options.items() if key not in _INCIDENTAL}
    settings["config"] = json.loads(model.config.to_json_string(use_diff=False))
    step = Step(
        module=model,
        files=given.get("checkpoint_files") or () if given.get("state_dict") is None else (),
        settings=_settings.as_key(settings, "transformers"),
        device_map=options.get("device_map"),
        run=run,
        keys=keys,
        initialises=not config,
        is_one_rank=options.get("device_mesh") is not None,
    )
    # An adapter's weights come by this step too, into a model that is already loaded.
    return run() if given.get("expected_keys") is not None else perform(step)


def _device_map(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With "auto", the memory that holds this model's shared weights counts as free."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    running = program.current()
    if running and isinstance(given["device_map"], str) and not given["max_memory"]:
        given["max_memory"] = _settings.memory_for(given["model"], running.options)
    return original(**given)


def _adapt(module: Any) -> None:
    wrap(module.PreTrainedModel, "_load_pretrained_model", _load)
    wrap(module, "caching_allocator_warmup", unless_sharing)
    wrap(module, "_get_device_map", _device_map)
    wrap(module.PreTrainedModel, "from_pretrained", _following.following)


ADAPTERS = (("transformers.modeling_utils", _adapt),)
