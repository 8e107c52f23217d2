"""Under `--follow`, a program that names a hosted folder or repository gets the current version."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from weighthost._common import render
from weighthost._model.attach import attach
from weighthost._rpc.lease import Lease
from weighthost._share import program
from weighthost._transport.address import StrPath
from weighthost.errors import MismatchError
from weighthost.integrations._huggingface import names as _names
from weighthost.integrations._huggingface.hosted import Loader
from weighthost.integrations._huggingface.reloading import (
    deciding_files,
    differing_settings,
    meaning,
)

_PATH = "pretrained_model_name_or_path"


def following(original: Callable[..., Any], cls: type, /, *args: Any, **options: Any) -> Any:
    """A wrapper for `from_pretrained`: under `--follow`, a hosted source loads from the daemon."""
    running = program.current()
    if running and running.options.follow and (args or _PATH in options):
        sharing, rest = running.options, {k: v for k, v in options.items() if k != _PATH}
        path = args[0] if args else options[_PATH]
        if isinstance(path, str | os.PathLike) and (
            name := _names.to_follow(path, sharing, options.get("revision"))
        ):
            with (
                sharing.attempt(name, "is not followed"),
                attach(name, follow=True, socket=sharing.socket, label=sharing.label) as model,
            ):

                def load(folder: str, **given: Any) -> Any:
                    return original(cls, folder, *args[1:], **given)

                _names.check_choices(lease := model._open().lease, rest)
                # sentence-transformers reads the other modules' files from the disk itself.
                if is_part := any(file.name == "modules.json" for file in lease.manifest.files):
                    _check_same_files(path, lease, rest)
                if hasattr(config := rest.get("config"), "get_config_dict"):
                    rest["config"] = _as_hosted(config, path, lease, rest)
                return Loader(cls, load, rest, sharing).bind(model, updates=True, is_part=is_part)
    return original(cls, *args, **options)


def _as_given(path: StrPath, name: str, options: Mapping[str, Any]) -> bytes | None:
    """A file of the folder or repository that the program names, if the program has read it."""
    from transformers.utils.hub import cached_file

    where = {key: options.get(key) for key in ("cache_dir", "revision")}
    try:
        found = cached_file(os.fspath(path), name, local_files_only=True, **where)
    except OSError:
        return None
    return Path(found).read_bytes() if found else None


def _check_same_files(path: StrPath, lease: Lease, options: Mapping[str, Any]) -> None:
    decides = deciding_files(is_composed=True, runs_code=False)
    if differing := [
        name
        for name, hosted in lease.files(lambda n: n != "config.json" and decides(n)).items()
        if (own := _as_given(path, name, options)) is not None
        if own != hosted and meaning(name, own) != meaning(name, hosted)
    ]:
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
    changed = differing_settings(_as_given(path, name, options) or files[name], files[name])
    if "model_type" in changed:
        raise MismatchError(
            f"its current version is another type of model than {path}; give the program that "
            "version's folder"
        )
    config, hosted = copy.deepcopy(config), type(config).from_dict(json.loads(files[name]))
    for setting in changed:
        setattr(config, setting, getattr(hosted, setting, None))
    return config
