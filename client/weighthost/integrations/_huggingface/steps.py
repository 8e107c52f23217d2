"""The step in which transformers or diffusers fills an empty module, and its patches.

Relies on `_load_pretrained_model` being the step of both libraries' `from_pretrained` that reads,
renames, converts and quantises the weights. diffusers maps an unsharded file before that step, but
does not read it. All the rest of `from_pretrained` runs in each process.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import importlib
import inspect
import json
import re
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from weighthost._common.patches import Adapter, Library, Wrapper
from weighthost._common.torch import torch
from weighthost._share import loads
from weighthost._share.options import is_busy
from weighthost.integrations._huggingface.own_code import OwnCode

TRANSFORMERS = Library("transformers", "4.57", "5.27")
DIFFUSERS = Library("diffusers", "0.35", "0.44")
TORCHAO = Library("torchao", "0.15", "0.18")

# Of the step's arguments, those that say where the files are or how to read them.
_INCIDENTAL = (
    "cls",
    "model",
    "state_dict",
    "checkpoint_files",
    "resolved_model_file",
    "pretrained_model_name_or_path",
    "download_kwargs",
    "device_map",
    "disk_offload_folder",
    "offload_folder",
    "disable_mmap",
)
# Settings that differ between processes that load the same. diffusers lists the last from a set.
_UNSTABLE = ("_name_or_path", "_commit_hash", "name_or_path", "_use_default_values")


class Keys(NamedTuple):
    """What a library reports of a load."""

    missing: Collection[str]
    unexpected: Collection[str]


@dataclasses.dataclass
class Step:
    """`run` does the step on its files, `run_from` on others, and `run_on` on tensors and a map.

    `options` are the step's arguments. With `initialises`, it also makes up the missing tensors.
    """

    library: str
    options: dict[str, Any]
    files: Sequence[str]
    run: Callable[[], Any]
    run_from: Callable[[list[str]], Any]
    run_on: Callable[[dict[str, torch.Tensor], object], Any]
    keys: Callable[[Any], Keys]
    initialises: bool = True

    def as_load(self, placement: loads.Placement | None, run: Callable[[], Any]) -> loads.Load:
        def initialised(result: Any) -> Collection[str]:
            return set(self.keys(result).missing) if self.initialises else ()

        model = self.options["model"]
        deciding = {key: value for key, value in self.options.items() if key not in _INCIDENTAL}
        own = OwnCode(model, deciding)
        if own.on_path is not None or may_be_collective():
            return loads.Load(model, None, None, run, initialised, own.has_run_in)
        deciding["loaded_keys"] = set(deciding.get("loaded_keys", ()))
        deciding["config"] = model.config
        if self.library == "transformers":
            deciding["config"] = json.loads(model.config.to_json_string(use_diff=False))
        used = [self.library]
        if deciding.get("hf_quantizer"):
            used += ["bitsandbytes", "torchao"]
        versions = [getattr(sys.modules.get(name), "__version__", "") for name in used]
        settings = _plain(deciding), versions, sorted(own.methods)
        return loads.Load(model, settings, placement, run, initialised, own.has_run_in)


def may_be_collective() -> bool:
    """Whether this process is a rank. Its step may need the other ranks to do theirs meanwhile."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


# Does a step in the library's place, and returns its result.
Perform = Callable[[Step], Any]


def _transformers(perform: Perform, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    run = functools.partial(original, **given)
    # An adapter's weights come by this step too, into a model that is already loaded.
    if given.get("expected_keys") is not None:
        return run()
    # transformers 5 keeps the options in one object.
    if config := given.pop("load_config", None):
        given |= vars(config)

    def run_from(files: list[str]) -> Any:
        return run(checkpoint_files=files)

    def run_on(state: dict[str, torch.Tensor], device_map: object) -> Any:
        placed = {"device_map": device_map}
        if config:
            placed = {"load_config": dataclasses.replace(config, **placed)}
        return run(state_dict=state, checkpoint_files=None, **placed)

    def keys(result: Any) -> Keys:
        if not config:
            return Keys([*result[1], *result[3]], result[2])
        mismatched = (name for name, *_ in result[0].mismatched_keys)
        return Keys([*result[0].missing_keys, *mismatched], result[0].unexpected_keys)

    files = given.get("checkpoint_files") if given.get("state_dict") is None else None
    return perform(
        Step("transformers", given, files or (), run, run_from, run_on, keys, not config)
    )


def _diffusers(perform: Perform, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    run = functools.partial(original, **given)

    def run_from(files: list[str]) -> Any:
        if (state := given["state_dict"]) is not None:
            state.clear()  # It is of whichever file had the name a while ago.
            read = sys.modules["diffusers.models.modeling_utils"].load_state_dict
            state = read(files[0], disable_mmap=given.get("disable_mmap", False))
            given["model"]._fix_state_dict_keys_on_load(state)
        return run(state_dict=state, resolved_model_file=files)

    def run_on(state: dict[str, torch.Tensor], device_map: object) -> Any:
        given["model"]._fix_state_dict_keys_on_load(state)
        hosted = {"state_dict": state, "loaded_keys": list(state), "device_map": device_map}
        return run(assign_to_params_buffers=True, **hosted)

    def keys(result: Any) -> Keys:
        return Keys([*result[1], *(each[0] for each in result[3])], result[2])

    files = given["resolved_model_file"]
    return perform(Step("diffusers", given, files, run, run_from, run_on, keys))


def loading_adapters(perform: Perform) -> tuple[Adapter, ...]:
    """The adapters with which each library's loading step goes to `perform`."""
    of_transformers: dict[str, Wrapper] = {
        "PreTrainedModel._load_pretrained_model": functools.partial(_transformers, perform),
        "caching_allocator_warmup": _unless_sharing,
    }
    of_diffusers: dict[str, Wrapper] = {
        "ModelMixin._load_pretrained_model": functools.partial(_diffusers, perform),
        "_caching_allocator_warmup": _unless_sharing,
    }
    return (
        Adapter(TRANSFORMERS, "transformers.modeling_utils", of_transformers),
        Adapter(DIFFUSERS, "diffusers.models.modeling_utils", of_diffusers),
        _TUNING,
    )


def _unless_sharing(warm_up: Wrapper, /, *args: Any, **kwargs: Any) -> None:
    """A loader's warm-up reserves a whole model's memory in one block."""
    if not is_busy():
        warm_up(*args, **kwargs)


def _tune() -> None:
    """Quantising tunes Inductor and, before torchao 0.18, turns TF32 on for the whole process."""
    inspect.unwrap(importlib.import_module(_TUNING.module).recommended_inductor_config_setter)()


_tune_noted = loads.side_effect("torchao's settings", _tune)
_TUNING = Adapter(
    TORCHAO,
    "torchao.quantization.utils",
    {"recommended_inductor_config_setter": lambda original: _tune_noted()},
)


def _plain(value: Any, depth: int = 12) -> object:
    """JSON's values. What is unknown keeps its `repr`, which at worst makes equal keys differ.

    The depth ends a cycle. No library nests its options so deep.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if not depth or isinstance(value, enum.Enum | torch.Tensor):
        return repr(value)
    if isinstance(value, dict):
        return {str(k): _plain(each, depth - 1) for k, each in value.items() if k not in _UNSTABLE}
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(each, depth - 1)) for each in value)
    if isinstance(value, list | tuple):
        return [_plain(each, depth - 1) for each in value]
    if isinstance(value, type | torch.nn.Module):
        return getattr(value, "__qualname__", type(value).__qualname__)
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    state = getattr(value, "__dict__", {}) | {name: getattr(value, name, None) for name in slots}
    if callable(value) or not (state or hasattr(value, "__dict__")):
        return repr(value)
    if "modules_to_not_convert" in state:  # transformers makes this list from a set.
        state["modules_to_not_convert"] = set(state["modules_to_not_convert"] or ())
    return type(value).__qualname__, _plain(state, depth - 1)
