"""diffusers: each model of a pipeline.

Relies on `ModelMixin._load_pretrained_model` being the step that puts the weights into a model. An
unsharded file is mapped before that step, but not read.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from weighthost._common.torch import torch
from weighthost.integrations._adapters import unless_sharing, wrap
from weighthost.integrations._huggingface import following as _following
from weighthost.integrations._huggingface import settings as _settings
from weighthost.integrations._huggingface.steps import Keys, Step, perform

_INCIDENTAL = (
    *("cls", "model", "state_dict", "resolved_model_file", "pretrained_model_name_or_path"),
    *("loaded_keys", "device_map", "offload_folder", "disable_mmap"),
)


def _load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    model = given["model"]

    def run(state: dict[str, torch.Tensor] | None = None, device_map: object = None) -> Any:
        if state is None:
            return original(**given)
        model._fix_state_dict_keys_on_load(state)
        hosted = {"state_dict": state, "loaded_keys": list(state), "device_map": device_map}
        return original(**given | hosted | {"assign_to_params_buffers": True})

    settings = {key: value for key, value in given.items() if key not in _INCIDENTAL}
    settings["config"] = dict(model.config)
    step = Step(
        module=model,
        files=given["resolved_model_file"],
        settings=_settings.as_key(settings, "diffusers"),
        device_map=given.get("device_map"),
        run=run,
        keys=lambda result: Keys([*result[1], *(each[0] for each in result[3])], result[2]),
        initialises=True,
        is_one_rank=given.get("tp_shard_specs") is not None,
    )
    return perform(step)


def _adapt_models(module: Any) -> None:
    wrap(module.ModelMixin, "_load_pretrained_model", _load)
    wrap(module, "_caching_allocator_warmup", unless_sharing)
    wrap(module.ModelMixin, "from_pretrained", _following.following)


def _adapt_pipelines(module: Any) -> None:
    wrap(module.DiffusionPipeline, "from_pretrained", _following.following)


ADAPTERS = (
    ("diffusers.models.modeling_utils", _adapt_models),
    ("diffusers.pipelines.pipeline_utils", _adapt_pipelines),
)
