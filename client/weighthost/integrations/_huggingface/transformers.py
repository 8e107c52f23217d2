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
from weighthost.integrations._huggingface.settings import as_key
from weighthost.integrations._huggingface.steps import Keys, Perform, Step

# Of the step's arguments, those that say where the files are or how to read them.
_INCIDENTAL = (
    "cls",
    "model",
    "state_dict",
    "checkpoint_files",
    "pretrained_model_name_or_path",
    "download_kwargs",
    "sharded_metadata",
    "device_map",
    "disk_offload_folder",
    "disable_mmap",
)


def load(perform: Perform, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for the library's step, which hands it to `perform`."""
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

    def settings() -> object:
        deciding = {key: value for key, value in options.items() if key not in _INCIDENTAL}
        deciding["config"] = json.loads(model.config.to_json_string(use_diff=False))
        return as_key(deciding, "transformers")

    files = given.get("checkpoint_files") if given.get("state_dict") is None else None
    step = Step(
        module=model,
        files=files or (),
        settings=settings,
        device_map=options.get("device_map"),
        run=run,
        keys=keys,
        initialises=not config,
        is_one_rank=options.get("device_mesh") is not None,
    )
    # An adapter's weights come by this step too, into a model that is already loaded.
    return run() if given.get("expected_keys") is not None else perform(step)
