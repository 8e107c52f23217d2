"""Having a library load a hosted version. Its own code renames, ties and converts the tensors."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from weighthost._common.patches import release_of
from weighthost._common.torch import torch
from weighthost._eager.slots import settle_wrappers, slots_of
from weighthost._model.model import Model, attached_of
from weighthost._protocol.names import FLOAT_DTYPES
from weighthost._share import loads
from weighthost._share.options import Options, busy
from weighthost._source.small_files import ADAPTER, ADAPTER_REMEDY
from weighthost._weights.views import Weights
from weighthost.errors import UsageError
from weighthost.integrations._huggingface import folder, placement
from weighthost.integrations._huggingface.reloading import Loaded, bind_loaded, deciding_files
from weighthost.integrations._huggingface.steps import Perform, Step, loading_adapters

# These choose among a source's files, and the daemon has chosen already.
_ABOUT_FILES = ("revision", "use_safetensors", "cache_dir", "force_download", "token")

_REFUSED = ("state_dict", "gguf_file", "tp_plan", "distributed_config", "device_mesh")

# By the path of a stand-in for a weights file: what does the step that would read it.
_stand_ins: dict[str, Perform] = {}


def _perform(step: Step) -> Any:
    if step.files and (on_hosted := _stand_ins.get(str(step.files[0]))):
        return on_hosted(step)
    return step.run()


# A `Loader` needs these.
ADAPTERS = loading_adapters(_perform)


def library_of(cls: type) -> str | None:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    known = "sentence_transformers", "diffusers", "transformers"
    return next((library for library in known if library in packages), None)


class Loader:
    """One call of a library's loader, which can be made on any version of a model."""

    def __init__(
        self, cls: type, load: Callable[..., Any], options: dict[str, Any], sharing: Options
    ) -> None:
        if refused := [option for option in _REFUSED if options.get(option) is not None]:
            raise UsageError(
                f"{refused[0]} cannot be used with a hosted model; load it as usual, and pass the "
                "result to weighthost.share"
            )
        self._library, self._load, self._sharing = library_of(cls), load, sharing
        self._options = {key: each for key, each in options.items() if key not in _ABOUT_FILES}
        # The device is None where the map names several.
        self._device: torch.device | None = None
        self._device_map: dict[str, Any] = {}

    def bind(self, model: Model, *, updates: bool, is_part: bool = False) -> Any:
        """What the library returns. Without `updates`, a version that is not used is let go.

        `is_part` says that the caller builds a larger model from the result and the small files.
        """
        attached = attached_of(model)
        with attached.weights_to_bind() as (weights, hosted):
            self._settle_options(weights, hosted)
            built, loaded = self._run(weights, hosted)
            decides = deciding_files(
                is_composed=is_part or built is not loaded[0].module,
                runs_code=bool(self._options.get("trust_remote_code")),
            )
            binding = bind_loaded(
                weights,
                loaded,
                lambda *version: self._run(*version)[1],
                decides if updates else lambda name: False,
            )
            if updates or binding.is_on_hosted:
                for each in loaded:
                    attached.add_module(each.module, binding)
        return built

    def _settle_options(self, weights: Weights, hosted: dict[str, int]) -> None:
        """Choose the device and the dtype, which then hold for every later version too."""
        options = for_model = self._options
        model_kwargs = options.pop("model_kwargs", None)
        is_sentence = self._library == "sentence_transformers"
        if is_sentence:
            for_model = options["model_kwargs"] = dict(model_kwargs or {})
        settings = folder.settings_in(weights.lease.files(), options.get("subfolder") or "")
        is_quantised = "quantization_config" in settings

        asked = for_model.pop("device_map", None)
        if is_sentence:
            asked = options.pop("device", None) or asked
        self._device_map = placement.device_map_for(asked, weights, hosted)
        self._device = placement.device_of(self._device_map)
        if is_sentence and self._device is not None:
            options["device"] = str(self._device)
        # Among several devices, the library moves the activations. A quantiser would choose itself.
        if self._device is None or is_quantised or for_model.get("quantization_config") is not None:
            for_model["device_map"] = dict(self._device_map)

        given = for_model.pop("dtype", None), for_model.pop("torch_dtype", None)
        dtype = next((each for each in given if each not in (None, "auto")), None)
        if dtype is None and not is_quantised:
            dtype = _main_dtype(weights, hosted)
        if dtype is not None:
            for_model[_dtype_option(self._library)] = dtype

    def _run(self, weights: Weights, hosted: dict[str, int]) -> tuple[Any, list[Loaded]]:
        name, files = weights.lease.model.name, weights.lease.files()
        components = folder.components(files, hosted)
        is_bare = not files.keys() & {"config.json", "model_index.json", "modules.json"}
        has_adapter = any(os.path.join(subfolder, ADAPTER) in files for subfolder in components)
        # PEFT saves every key under this prefix.
        if (is_bare or has_adapter) and all(key.startswith("base_model.") for key in hosted):
            raise UsageError(
                f"{name} is an adapter, not a whole model; get its base with from_pretrained, and "
                "give that and the adapter's folder to peft.PeftModel.from_pretrained"
            )
        if has_adapter:
            raise UsageError(
                f"the folder of {name} has a PEFT adapter, which is not hosted; {ADAPTER_REMEDY}"
            )
        if is_bare:
            if not hasattr(self._options.get("config"), "to_json_string"):
                raise UsageError(
                    f"{name} was loaded without a config.json; load its folder instead of its "
                    "file, or pass config="
                )
            files["config.json"] = self._options["config"].to_json_string().encode()
        if self._library == "sentence_transformers":
            folder.check_modules(files, name)
        stand_ins = {subfolder: folder.add_stand_in(files, subfolder) for subfolder in components}
        loaded: list[Loaded] = []

        def perform(subfolder: str, step: Step) -> Any:
            tensors = components[subfolder]
            result = self._step(step, weights, subfolder, tensors)
            keys = functools.partial(step.keys, result)
            loaded.append(Loaded(subfolder, step.options["model"], tensors, keys))
            return result

        def load(path: str) -> Any:
            # Under another default device, transformers would take that for a device map.
            with torch.device("cpu"), busy(), contextlib.ExitStack() as registered:
                for subfolder, file in stand_ins.items():
                    _stand_ins[f"{path}/{file}"] = functools.partial(perform, subfolder)
                    registered.callback(_stand_ins.pop, f"{path}/{file}")
                return self._load(path, **self._options)

        built = folder.load_from(files, name, load)
        if not loaded:
            raise UsageError(f"this class has loaded no weights of {name}; use a model's class")
        for each in loaded:
            _finish(each.module, self._device, name)
        return built, loaded

    def _step(self, step: Step, weights: Weights, subfolder: str, tensors: dict[str, int]) -> Any:
        # A published module brings the buffers that the model computes for itself.
        slots = slots_of(step.options["model"])
        computed = {place for slot in slots if not slot.persistent for place in slot.places}
        state = {key: weights.view(at) for key, at in tensors.items() if key not in computed}
        memory = {view.untyped_storage().data_ptr() for view in state.values()}
        lease = weights.lease
        source = hashlib.sha256(b"".join([lease.packed, *lease.parts])).hexdigest(), subfolder
        run = functools.partial(step.run_on, state, dict(self._device_map))
        return loads.SharedLoad(
            step.as_load(placement.placement_of(self._device_map), run),
            source,
            self._sharing,
            lambda tensor: tensor.untyped_storage().data_ptr() in memory,
        )()


def _main_dtype(weights: Weights, hosted: dict[str, int]) -> Any:
    """The floating-point type of most values. A library keeps a few tensors in a wider one."""
    counts: collections.Counter[str] = collections.Counter()
    for tensor in (weights.manifest.tensors[at] for at in hosted.values()):
        if tensor.dtype in FLOAT_DTYPES:
            counts[tensor.dtype] += math.prod(tensor.shape)
    return getattr(torch, max(counts, key=counts.__getitem__, default="float32"))


def _dtype_option(library: str | None) -> str:
    """diffusers has renamed the option, and warns of the old name."""
    if library == "diffusers" and release_of(sys.modules[library].__version__) < (0, 43):
        return "torch_dtype"
    return "dtype"


def _finish(module: Any, device: torch.device | None, name: str) -> None:
    """Move what the library made after its step, and forget the temporary folder."""
    slots = slots_of(module)
    for slot in slots:
        if device not in (None, slot.tensor.device) and not slot.tensor.is_meta:
            slot.put(slot.tensor.detach().to(device))
    settle_wrappers(slots)
    module.requires_grad_(False)
    if hasattr(module, "name_or_path"):
        module.name_or_path = module.config.name_or_path = name
