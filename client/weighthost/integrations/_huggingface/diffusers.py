"""diffusers: each model of a pipeline.

Relies on `ModelMixin._load_pretrained_model` being the step that puts the weights into a model. An
unsharded file is mapped before that step, but not read.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from weighthost._common.torch import torch
from weighthost.integrations._huggingface.settings import as_key
from weighthost.integrations._huggingface.steps import Keys, Perform, Step

_INCIDENTAL = (
    "cls",
    "model",
    "state_dict",
    "resolved_model_file",
    "pretrained_model_name_or_path",
    "loaded_keys",
    "device_map",
    "offload_folder",
    "disable_mmap",
)


def load(perform: Perform, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for the library's step, which hands it to `perform`."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    model = given["model"]

    def run(state: dict[str, torch.Tensor] | None = None, device_map: object = None) -> Any:
        if state is None:
            return original(**given)
        model._fix_state_dict_keys_on_load(state)
        hosted = {"state_dict": state, "loaded_keys": list(state), "device_map": device_map}
        return original(**given | hosted | {"assign_to_params_buffers": True})

    def settings() -> object:
        deciding = {key: value for key, value in given.items() if key not in _INCIDENTAL}
        return as_key(deciding | {"config": dict(model.config)}, "diffusers")

    step = Step(
        module=model,
        files=given["resolved_model_file"],
        settings=settings,
        device_map=given.get("device_map"),
        run=run,
        keys=lambda result: Keys([*result[1], *(each[0] for each in result[3])], result[2]),
        initialises=True,
        is_one_rank=given.get("tp_shard_specs") is not None,
    )
    return perform(step)
