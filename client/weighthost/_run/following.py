"""Under `--follow`, a program that names a hosted folder or repository gets the current version."""

from __future__ import annotations

import copy
import json
import os
from pathlib import Path
from typing import Any

from weighthost._common import render
from weighthost._common.patches import Adapter, Wrapper
from weighthost._model.attach import attach
from weighthost._model.model import attached_of
from weighthost._rpc.lease import Lease
from weighthost._run import program
from weighthost._share.options import Options
from weighthost._source.hub import SCHEME
from weighthost._transport.address import StrPath
from weighthost.errors import MismatchError, ModelNotFoundError
from weighthost.integrations._huggingface import hosted, pretrained, reloading
from weighthost.integrations._huggingface.steps import DIFFUSERS, TRANSFORMERS

_PATH = "pretrained_model_name_or_path"


def name_to_follow(path: StrPath, sharing: Options, revision: str | None = None) -> str | None:
    """The name for a program's path or repository id. Without one, the person is told."""
    source: StrPath = f"{SCHEME}{path}@{revision}" if revision else f"{SCHEME}{path}"
    if os.path.exists(path):
        source = Path(os.path.abspath(path))
    with sharing.attempt(str(source), "is not followed"):
        if name := pretrained.resolve(source, sharing, to_follow=True):
            return name
        raise ModelNotFoundError(f"it has no name to follow; first `weightctl load {source}`")
    return None


def _from_pretrained(original: Wrapper, cls: type, /, *args: Any, **options: Any) -> Any:
    running = program.current()
    path = args[0] if args else options.get(_PATH)
    if not (running and running.options.follow and isinstance(path, str | os.PathLike)):
        return original(cls, *args, **options)

    def load(folder: str, **given: Any) -> Any:
        return original(cls, folder, *args[1:], **given)

    sharing = running.options
    if name := name_to_follow(path, sharing, options.get("revision")):
        with (
            sharing.attempt(name, "is not followed"),
            attach(name, follow=True, socket=sharing.socket, label=sharing.label) as model,
        ):
            lease = attached_of(model).lease
            rest = {key: value for key, value in options.items() if key != _PATH}
            pretrained.check_choices(lease, rest)
            # sentence-transformers reads the other modules' files from the disk itself.
            is_part = any(file.name == "modules.json" for file in lease.manifest.files)
            if is_part:
                _check_same_files(path, lease, rest)
            if hasattr(rest.get("config"), "get_config_dict"):
                rest["config"] = _as_hosted(rest["config"], path, lease, rest)
            loader = hosted.Loader(cls, load, rest, sharing)
            return loader.bind(model, updates=True, is_part=is_part)
    return original(cls, *args, **options)


def _as_given(path: StrPath, name: str, options: dict[str, Any]) -> bytes | None:
    """A file of the folder or repository that the program names, if the program has read it."""
    from transformers.utils.hub import cached_file

    where = {key: options.get(key) for key in ("cache_dir", "revision")}
    try:
        found = cached_file(os.fspath(path), name, local_files_only=True, **where)
    except OSError:
        return None
    return Path(found).read_bytes() if found else None


def _check_same_files(path: StrPath, lease: Lease, options: dict[str, Any]) -> None:
    decides = reloading.deciding_files(is_composed=True, runs_code=False)
    differing = []
    for name, current in lease.files(lambda n: n != "config.json" and decides(n)).items():
        own = _as_given(path, name, options)
        if own is None or own == current:
            continue
        if reloading.meaning(name, own) != reloading.meaning(name, current):
            differing.append(name)
    if differing:
        raise MismatchError(
            f"its current version has another {render.some(differing, 4)} than {path}; give the "
            "program that version's folder"
        )


def _as_hosted(config: Any, path: StrPath, lease: Lease, options: dict[str, Any]) -> Any:
    """An Auto class or a pipeline has read `config` at the path. The program's options stay."""
    name = os.path.join(options.get("subfolder") or "", "config.json")
    files = lease.files(lambda each: each == name)
    if config.name_or_path != os.fspath(path) or name not in files:
        return config
    own = _as_given(path, name, options) or files[name]
    changed = reloading.differing_settings(own, files[name])
    if "model_type" in changed:
        raise MismatchError(
            f"its current version is another type of model than {path}; give the program that "
            "version's folder"
        )
    config, current = copy.deepcopy(config), type(config).from_dict(json.loads(files[name]))
    for setting in changed:
        setattr(config, setting, getattr(current, setting, None))
    return config


ADAPTERS = (
    *hosted.ADAPTERS,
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
