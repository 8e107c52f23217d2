"""Under `--follow`, a program that names a hosted folder or repository gets the current version."""

from __future__ import annotations

import contextlib
import copy
import json
import os
from pathlib import Path
from typing import Any

from weighthost._common import render
from weighthost._common.patches import Adapter, Wrapper
from weighthost._common.torch import torch
from weighthost._common.torch_private import TORCH
from weighthost._eager.slots import Slot
from weighthost._eager.tensors import is_dense
from weighthost._model.attach import attach
from weighthost._model.attached_model import AttachedModel
from weighthost._model.model import attached_of
from weighthost._rpc.admin import Admin
from weighthost._rpc.lease import Lease
from weighthost._run import checkpoints, joining
from weighthost._run.latecomers import Refusal, Sources, name_of, name_to_follow, sources_at
from weighthost._share.options import Options
from weighthost._source import small_files
from weighthost._source.folders import PIPELINE_INDEX
from weighthost._source.hub import SCHEME
from weighthost.errors import MismatchError, WeightHostError
from weighthost.integrations._huggingface import belongings, hosted, pretrained
from weighthost.integrations._huggingface.steps import DIFFUSERS, TRANSFORMERS

_PATH = "pretrained_model_name_or_path"


def _from_pretrained(original: Wrapper, cls: type, /, *args: Any, **options: Any) -> Any:
    running = joining.following()
    path = args[0] if args else options.get(_PATH)
    if not (running and isinstance(path, str | os.PathLike)):
        return original(cls, *args, **options)

    def load(folder: str, **given: Any) -> Any:
        return original(cls, folder, *args[1:], **given)

    rest = {key: value for key, value in options.items() if key != _PATH}
    adapter = (options.get("adapter_kwargs") or {}).get("_adapter_model_path")
    built = _Call(cls, load, os.fspath(path), rest, running.options)()
    if adapter:  # An Auto class was given the adapter's folder, and has found its base.
        Refusal(sources_at(adapter), running.options, _model_in(built), checkpoints.ADAPTER_STAYS)
    return built


def _model_in(built: Any) -> Any:
    """With `output_loading_info`, the library returns a pair."""
    return built[0] if isinstance(built, tuple) else built


class _Call:
    """The program's call of `from_pretrained`, for the folder or repository at `path`."""

    def __init__(
        self, cls: type, load: Wrapper, path: str, options: dict[str, Any], sharing: Options
    ) -> None:
        self._cls, self._load, self._path = cls, load, path
        self._options, self._sharing = options, sharing
        self._sources = sources_at(path)
        if not os.path.exists(path):
            revision = options.get("revision") or "main"
            self._sources = pretrained.spellings_of(f"{SCHEME}{path}@{revision}")[::-1]
        # What the program's own files lack, once they have been loaded.
        self._own_missing: set[str] | None = None

    def __call__(self) -> Any:
        """The current version or, failing that, the program's own files until a version fits."""
        sharing, name = self._sharing, None
        with sharing.attempt(self._sources[0], "is not followed"):
            name = name_to_follow(self._sources, sharing)
            with attach(name, follow=True, socket=sharing.socket, label=sharing.label) as model:
                return self._on_hosted(attached_of(model))
        parts = () if name else self._sources_of_components()
        if parts and _is_hosted(parts, sharing):
            built = self._load(self._path, **self._options)
            Refusal(self._sources, sharing, built, "its components follow names of their own")
            return built
        built = self._on_own_files()
        if parts:
            Refusal(parts, sharing, built, "it has loaded the whole pipeline; restart the process")
        self._join_later(_model_in(built))
        return built

    def _sources_of_components(self) -> Sources:
        """A pipeline that has no name may have components that are hosted."""
        if issubclass(self._cls, torch.nn.Module):
            return ()
        configurations = sorted(Path(self._path).glob("*/config.json"))
        return tuple(source for each in configurations for source in sources_at(each.parent))

    def _on_own_files(self) -> Any:
        with joining.one_load(), hosted.noting_missing() as missing:
            built = self._load(self._path, **self._options)
        self._own_missing = missing
        return built

    def _check_missing(self, lease: Lease, missing: set[str]) -> None:
        """A version may lack only what the program's own files lack too, such as a new head."""
        version = f"{lease.model.name}@{lease.model.version}"
        if self._own_missing is None:
            if Admin(lease.socket).show(version).source in self._sources:
                return
            with torch.random.fork_rng(devices=[]):
                self._on_own_files()
        if lacks := sorted(missing.difference(self._own_missing or ())):
            why = f"{version} lacks {render.some(lacks, 3)}, which {self._path} has"
            raise MismatchError(render.plain(why))

    def _on_hosted(self, attached: AttachedModel) -> Any:
        own, lease = _files_at(self._path, self._options), attached.lease
        current = belongings.files_of(lease)
        # A pipeline gets all its files from the daemon. Any other program reads them at the path.
        if PIPELINE_INDEX not in current:
            both = {name: current[name] for name in own.keys() & current.keys()}
            own_too = {name: own[name] for name in both}
            is_part = "modules.json" in current
            changed = belongings.changed_files(own_too, both, is_composed=is_part, runs_code=False)
            if differing := [name for name in changed if name != self._configuration]:
                raise MismatchError(
                    f"its current version has another {render.some(differing, 4)} than "
                    f"{self._path}; give the program that version's folder"
                )
        try:
            return self._loader(lease, own).bind(attached, updates=True)
        except WeightHostError:
            raise
        except Exception as error:  # If the program is at fault, its own files fail likewise.
            why = render.one_line(str(error))[:300]
            raise MismatchError(
                render.plain(f"the library cannot load its current version: {why}")
            ) from error

    def _join_later(self, built: Any) -> None:
        own = _files_at(self._path, self._options)
        parts = getattr(built, "components", None) or {self._options.get("subfolder") or "": built}
        modules = {at: each for at, each in parts.items() if isinstance(each, torch.nn.Module)}
        for given in self._options.keys() & modules.keys():  # The program's own components.
            del modules[given]
        for module in modules.values():
            belongings.watch_settings(module)

        def origin_of(slot: Slot) -> joining.Origin:
            is_plain = is_dense(slot.tensor)
            return joining.Origin(slot.name, joining.checksums(slot.tensor) if is_plain else ())

        def bind(attached: AttachedModel, modules: Any, slots: Any) -> None:
            self._loader(attached.lease, own).join(attached, modules, slots, own)

        joining.Joiner(self._sources, self._sharing, modules, origin_of, bind)

    @property
    def _configuration(self) -> str:
        return os.path.join(self._options.get("subfolder") or "", "config.json")

    def _loader(self, lease: Lease, own: dict[str, bytes]) -> hosted.Loader:
        options = dict(self._options)
        pretrained.check_choices(lease, options)
        if hasattr(options.get("config"), "get_config_dict"):
            options["config"] = self._as_hosted(options["config"], lease, own)
        # sentence-transformers reads the other modules' files from the disk itself.
        is_part = any(file.name == "modules.json" for file in lease.manifest.files)
        return hosted.Loader(
            self._cls,
            self._load,
            options,
            self._sharing,
            self._path,
            is_part=is_part,
            check_missing=self._check_missing,
        )

    def _as_hosted(self, config: Any, lease: Lease, own: dict[str, bytes]) -> Any:
        """An Auto class or a pipeline has read `config` at the path. The program's options stay."""
        name = self._configuration
        text = lease.files(lambda each: each == name).get(name)
        if config.name_or_path != self._path or text is None:
            return config
        changed = belongings.differing_settings(own.get(name, text), text)
        if "model_type" in changed:
            raise MismatchError(
                f"its current version is another type of model than {self._path}; give the "
                "program that version's folder"
            )
        config, current = copy.deepcopy(config), type(config).from_dict(json.loads(text))
        for setting in changed:
            setattr(config, setting, getattr(current, setting, None))
        return config


def _is_hosted(sources: Sources, sharing: Options) -> bool:
    """False too if the daemon cannot say."""
    with contextlib.suppress(WeightHostError):
        return name_of(sources, sharing) is not None
    return False


def _files_at(path: str, options: dict[str, Any]) -> dict[str, bytes]:
    """The small files of the program's folder, or those of its repository that it has fetched."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(path)
    if not folder.is_dir():
        where = {key: options.get(key) for key in ("cache_dir", "revision")}
        cached = (try_to_load_from_cache(path, name, **where) for name in small_files.MARKS)
        found = next((each for each in cached if isinstance(each, str)), None)
        if found is None:
            return {}
        folder = Path(found).parent
    levels = ("*/" * depth + "*" for depth in range(small_files.DEPTH + 1))
    files = (file for level in levels for file in folder.glob(level) if file.is_file())
    sizes = {str(f.relative_to(folder)): f.stat().st_size for f in files if os.access(f, os.R_OK)}
    chosen = small_files.choose(sizes)
    names, _ = small_files.within_limits(chosen, {name: sizes[name] for name in chosen})
    return {name: (folder / name).read_bytes() for name in names}


ADAPTERS = (
    *hosted.ADAPTERS,
    Adapter(
        TORCH,
        "torch",
        {"load": checkpoints.load_file, "nn.Module.load_state_dict": checkpoints.load_state_dict},
    ),
    Adapter(
        TORCH,
        "torch.export",
        {"export": joining.export, "ExportedProgram.module": joining.module_of_export},
    ),
    Adapter(
        TRANSFORMERS,
        "transformers.modeling_utils",
        {"PreTrainedModel.from_pretrained": _from_pretrained},
    ),
    Adapter(
        DIFFUSERS,
        "diffusers.models.modeling_utils",
        {"ModelMixin.from_pretrained": _from_pretrained},
    ),
    Adapter(
        DIFFUSERS,
        "diffusers.pipelines.pipeline_utils",
        {"DiffusionPipeline.from_pretrained": _from_pretrained},
    ),
)
