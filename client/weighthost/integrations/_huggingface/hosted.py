"""Having a library load a hosted version. Its own code renames, ties and converts the tensors.

The library gets a temporary folder of the small files, with a stand-in for each weights file. When
it comes to the step that would read a stand-in, we perform that step on the hosted tensors.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import hashlib
import json
import math
import os
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from weighthost._common import render
from weighthost._common.patches import Adapter, Wrapper, release_of
from weighthost._common.torch import torch
from weighthost._eager import outermost
from weighthost._eager.binding import check_faults
from weighthost._eager.link import take_values
from weighthost._eager.slots import Slot, settle_wrappers, slots_of
from weighthost._model.attached_model import AttachedModel
from weighthost._protocol.loading import HEADER
from weighthost._protocol.names import FLOAT_DTYPES
from weighthost._rpc.lease import Lease
from weighthost._share import loads
from weighthost._share.options import Options, busy
from weighthost._source.folders import PIPELINE_INDEX
from weighthost._source.small_files import ADAPTER, ADAPTER_REMEDY
from weighthost._weights.views import Weights
from weighthost.errors import MismatchError, SourceError, UsageError
from weighthost.integrations._huggingface import belongings, placement
from weighthost.integrations._huggingface.belongings import Belongings, Files, files_of
from weighthost.integrations._huggingface.folder import load_from
from weighthost.integrations._huggingface.reloading import Loaded, bind_loaded
from weighthost.integrations._huggingface.steps import TRANSFORMERS, Perform, Step, loading_adapters

# These choose among a source's files, and the daemon has chosen already.
_ABOUT_FILES = ("revision", "use_safetensors", "cache_dir", "force_download", "token")

_REFUSED = ("state_dict", "gguf_file", "tp_plan", "distributed_config", "device_mesh")

# By the path of a stand-in for a weights file: what does the step that would read it.
_stand_ins: dict[str, Perform] = {}


_missing = contextvars.ContextVar[set[str]]("weighthost.missing")


def _perform(step: Step) -> Any:
    on_hosted = _stand_ins.get(str(step.files[0])) if step.files else None
    result = on_hosted(step) if on_hosted else step.run()
    if (missing := _missing.get(None)) is not None:
        model = type(step.options["model"]).__name__
        missing.update(f"{model}.{key}" for key in step.keys(result).missing)
    return result


@contextlib.contextmanager
def noting_missing() -> Iterator[set[str]]:
    """Gives the tensors that the block's loads do not find, and that the library makes up."""
    missing: set[str] = set()
    outer = _missing.set(missing)
    try:
        yield missing
    finally:
        _missing.reset(outer)


def _make_pipeline(make: Wrapper, pipeline: Any, /, *args: Any, **kwargs: Any) -> None:
    make(pipeline, *args, **kwargs)
    belongings.pipelines.add(pipeline)


def _call_pipeline(call: Wrapper, pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pipeline reads the generation settings before it calls its model."""
    outermost.begin_method(pipeline, sys._getframe())
    return call(pipeline, *args, **kwargs)


_PIPELINE = {"Pipeline.__init__": _make_pipeline, "Pipeline.__call__": _call_pipeline}

# A `Loader` needs these.
ADAPTERS = (
    *loading_adapters(_perform),
    Adapter(TRANSFORMERS, "transformers.pipelines.base", _PIPELINE),
    Adapter(
        TRANSFORMERS,
        "transformers.generation.configuration_utils",
        {"GenerationConfig.__setattr__": belongings.assign_setting},
    ),
)


def library_of(cls: type) -> str | None:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    known = "sentence_transformers", "diffusers", "transformers"
    return next((library for library in known if library in packages), None)


class Loader:
    """One call of a library's loader, which can be made on any version of a model.

    `path` is what the program gave in place of a name, which the model then reports as its own.
    `is_part` says that the caller builds a larger model from the result and the small files.
    `check_missing` may refuse the first version for the tensors that it lacks.
    """

    def __init__(
        self,
        cls: type,
        load: Callable[..., Any],
        options: dict[str, Any],
        sharing: Options,
        path: str | None = None,
        *,
        is_part: bool = False,
        check_missing: Callable[[Lease, set[str]], None] = lambda lease, missing: None,
    ) -> None:
        if refused := [option for option in _REFUSED if options.get(option) is not None]:
            raise UsageError(
                f"{refused[0]} cannot be used with a hosted model; load it as usual, and pass the "
                "result to weighthost.share"
            )
        self._library, self._load, self._sharing = library_of(cls), load, sharing
        self._options = {key: each for key, each in options.items() if key not in _ABOUT_FILES}
        self._path, self._is_part, self._check_missing = path, is_part, check_missing
        self._device_map: dict[str, Any] = {}

    def bind(self, attached: AttachedModel, *, updates: bool) -> Any:
        """What the library returns. Without `updates`, a version that is not used is let go."""
        with attached.weights_to_bind() as (weights, hosted):
            built, loaded = self._run_first(weights, hosted)
            own = self._belongings(attached, files_of(weights.lease), built, loaded)
            binding = bind_loaded(weights, loaded, self._reload, own if updates else None)
            if updates or binding.is_on_hosted:
                for each in loaded:
                    belongings.watch_settings(each.module)
                    attached.add_module(each.module, binding)
        return built

    def join(
        self,
        attached: AttachedModel,
        modules: Mapping[str, torch.nn.Module],
        slots: Mapping[str, Slot],
        files: Files,
    ) -> None:
        """Move modules that this call has loaded as usual, from these small files, to a version.

        `modules` are by subfolder, and their `slots` by the names that they were loaded with.
        """
        with attached.weights_to_bind() as (weights, hosted):
            built, fresh = self._run_first(weights, hosted)
            if modules.keys() != {each.subfolder for each in fresh}:
                raise MismatchError("the current version has other components")
            loaded = [each._replace(module=modules[each.subfolder]) for each in fresh]
            own = self._belongings(attached, files, built, loaded)
            check_faults(weights.lease, own.faults(weights.lease))
            values = {slot.name: slot.tensor for each in fresh for slot in each.slots()}
            made_up = {name for each in fresh for name in each.named(each.keys().missing)}
            take_values({name: slots[name] for name in slots.keys() - made_up}, values)
            own.follow(weights.lease)
            known = {id(slot.tensor) for slot in slots.values()}

            def was_loaded(slot: Slot) -> bool:
                """The program may have added weights since, such as an adapter's."""
                return id(slot.tensor) in known or not slot.persistent

            binding = bind_loaded(weights, loaded, self._reload, own, was_loaded)
            for each in loaded:
                attached.add_module(each.module, binding)

    def _run_first(self, weights: Weights, hosted: dict[str, int]) -> tuple[Any, list[Loaded]]:
        self._settle_options(weights, hosted)
        with noting_missing() as missing:
            built, loaded = self._run(weights, hosted)
        if all(each.is_made_up() for each in loaded):
            name, version, _ = weights.lease.model
            raise MismatchError(
                render.plain(
                    f"{name}@{version} has none of the weights of {type(built).__name__}; its "
                    f"tensors are {render.some(sorted(hosted), 3)}"
                )
            )
        if missing:
            self._check_missing(weights.lease, missing)
        return built, loaded

    def _reload(self, weights: Weights, hosted: dict[str, int]) -> list[Loaded]:
        return self._run(weights, hosted)[1]

    def _belongings(
        self, attached: AttachedModel, files: Files, built: object, loaded: list[Loaded]
    ) -> Belongings:
        is_model, lease = type(built) is type(loaded[0].module), attached.lease
        return Belongings(
            files,
            {each.subfolder: each.module for each in loaded},
            self._options,
            is_composed=self._is_part or not is_model,
            follows=(lease.socket, lease.model.name) if attached.follows else None,
        )

    def _settle_options(self, weights: Weights, hosted: dict[str, int]) -> None:
        """Choose the device and the dtype, which then hold for every later version too."""
        options = for_model = self._options
        model_kwargs = options.pop("model_kwargs", None)
        is_sentence = self._library == "sentence_transformers"
        if is_sentence:
            for_model = options["model_kwargs"] = dict(model_kwargs or {})
        settings = _settings_in(weights.lease.files(), options.get("subfolder") or "")
        is_quantised = "quantization_config" in settings

        asked = for_model.pop("device_map", None)
        if is_sentence:
            asked = options.pop("device", None) or asked
        self._device_map = placement.device_map_for(asked, weights, hosted)
        device = placement.device_of(self._device_map)
        if is_sentence and device is not None:
            options["device"] = str(device)
        # Among several devices, the library moves the activations. A quantiser would choose itself.
        if device is None or is_quantised or for_model.get("quantization_config") is not None:
            for_model["device_map"] = dict(self._device_map)

        given = for_model.pop("dtype", None), for_model.pop("torch_dtype", None)
        dtype = next((each for each in given if each not in (None, "auto")), None)
        if dtype is None and not is_quantised:
            dtype = _main_dtype(weights, hosted)
        if dtype is not None:
            for_model[_dtype_option(self._library)] = dtype

    def _run(self, weights: Weights, hosted: dict[str, int]) -> tuple[Any, list[Loaded]]:
        name, files = weights.lease.model.name, weights.lease.files()
        components = _components(files, hosted)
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
            _check_modules(files, name)
        stand_ins = {subfolder: _add_stand_in(files, subfolder) for subfolder in components}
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

        built = load_from(files, name, load)
        if not loaded:
            raise UsageError(f"this class has loaded no weights of {name}; use a model's class")
        for each in loaded:
            known_as = name
            if self._path:
                is_component = built is not each.module
                known_as = os.path.join(self._path, each.subfolder) if is_component else self._path
            _finish(each.module, placement.device_of(self._device_map), known_as)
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


def _check_modules(files: Mapping[str, bytes], name: str) -> None:
    """Refuse a sentence-transformers model that lacks the files of one of its modules."""
    try:
        listed = json.loads(files["modules.json"])
        kinds = {PurePosixPath(each["path"]): each["type"].rpartition(".")[2] for each in listed}
    except (LookupError, ValueError, TypeError, AttributeError):
        return  # The library reports a list that is damaged.
    missing = []
    for path, kind in kinds.items():
        hosted = [file for file in files if PurePosixPath(file).is_relative_to(path)]
        if kind == "Dense":
            hosted = [file for file in hosted if file.endswith((".safetensors", ".bin"))]
        if not hosted and kind != "Normalize":  # That module needs no files.
            missing.append(str(path))
    if missing:
        raise SourceError(
            render.plain(
                f"{name} was hosted without the files of {render.some(missing, 4)}, which its "
                f"modules.json names. `weightctl show {name}` says what was left out. If the "
                "folder could not be listed, as on a web server, download it and load the copy; "
                "if the files are too large, load the model as usual under `weightctl run`"
            )
        )


def _settings_in(files: Mapping[str, bytes], subfolder: str = "") -> dict[str, Any]:
    """A config.json's settings. The library reports one that is damaged."""
    try:
        stated = json.loads(files[str(PurePosixPath(subfolder, "config.json"))])
    except (KeyError, ValueError):
        return {}
    return stated if isinstance(stated, dict) else {}


def _components(files: Mapping[str, bytes], hosted: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """By subfolder, or "" for the folder itself: its tensors, under the names in its own file."""
    subfolders = {name.partition("/")[0] for name in files if "/" in name}
    found: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for name, index in hosted.items():
        first, _, rest = name.partition(".")
        if PIPELINE_INDEX in files and first in subfolders:
            found[first][rest] = index
        else:
            found[""][name] = index
    return found


def _add_stand_in(files: dict[str, bytes], subfolder: str) -> str:
    """Add a weights file without tensors, and return its name."""
    settings = _settings_in(files, subfolder)
    stem = "diffusion_pytorch_model" if "_class_name" in settings else "model"
    file = os.path.join(subfolder, f"{stem}.safetensors")
    metadata = {"format": "pt"}
    for name, kept in files.items():
        if name.endswith(HEADER) and os.path.dirname(name) == subfolder:
            metadata |= json.loads(kept).get("__metadata__") or {}
    header = json.dumps({"__metadata__": metadata}).encode()
    files[file] = struct.pack("<Q", len(header)) + header
    if settings.pop("transformers_weights", None):
        files[os.path.join(subfolder, "config.json")] = json.dumps(settings).encode()
    return file
