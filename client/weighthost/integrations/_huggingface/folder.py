"""A hosted model as a folder that its library can load, with stand-ins for the weights files."""

from __future__ import annotations

import collections
import json
import os
import re
import struct
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._source.folders import PIPELINE_INDEX, is_inside
from weighthost.errors import ProtocolError, SourceError, UsageError, WeightHostError

_HEADER = b'{"__metadata__":{"format":"pt"}}'

_VOCABULARY = re.compile(r"tokenizer(?!_config)|vocab|spiece|sentencepiece|tekken|tiktoken")


def load_from(files: Mapping[str, bytes], name: str, load: Callable[[str], Any]) -> Any:
    """What a library's `load` makes of a temporary folder with the files of the model `name`."""
    with tempfile.TemporaryDirectory(prefix="weighthost-") as temporary:
        # transformers names a repository's own code after its folder.
        folder = Path(temporary, "hosted")
        folder.mkdir()
        for file, data in files.items():
            if not is_inside(file):
                raise ProtocolError(f"the hosted model has a file outside its folder: {file!r:.80}")
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(data)
        try:
            built = load(str(folder))
        except (OSError, ValueError) as error:
            if isinstance(error, WeightHostError) or str(folder) not in str(error):
                raise
            # The library speaks of the temporary folder, which means nothing to the caller.
            why = " ".join(str(error).replace(str(folder), name).split())[:600]
            raise SourceError(render.plain(f"the library cannot load {name}: {why}")) from None
        _check_tokenizers(built, folder, name)
    return built


def check_tokenizer_files(files: Iterable[str], name: str) -> None:
    """Some tokenizers would fail obscurely without any of their files."""
    if not any("tokenizer" in file or _VOCABULARY.search(file) for file in files):
        raise _no_tokenizer(name)


def _no_tokenizer(name: str) -> UsageError:
    return UsageError(f"{name} was hosted without a tokenizer; load a folder that has one")


def _check_tokenizers(built: object, folder: Path, name: str) -> None:
    """Without its files, transformers 5 makes a tokenizer that knows no words."""
    holders = built.modules() if isinstance(built, torch.nn.Module) else [built]
    parts = [built, *(each for at in holders for each in getattr(at, "__dict__", {}).values())]
    for each in (*parts, *(getattr(part, "__dict__", {}).get("tokenizer") for part in parts)):
        # A tokenizer of bytes has no files, and one that the caller gave is from elsewhere.
        own = getattr(type(each), "vocab_files_names", None)
        if own and (place := Path(getattr(each, "name_or_path", ""))).is_relative_to(folder):
            names = (file.name for file in place.rglob("*") if file.is_file())
            if not any(n in own.values() or _VOCABULARY.search(n) for n in names):
                raise _no_tokenizer(name)


def check_modules(files: Mapping[str, bytes], name: str) -> None:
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


def settings_in(files: Mapping[str, bytes], subfolder: str = "") -> dict[str, Any]:
    """A config.json's settings. The library reports one that is damaged."""
    try:
        stated = json.loads(files[str(PurePosixPath(subfolder, "config.json"))])
    except (KeyError, ValueError):
        return {}
    return stated if isinstance(stated, dict) else {}


def components(files: Mapping[str, bytes], hosted: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """By subfolder, or "" for the folder itself: its tensors, under the names in its own file."""
    has_parts = PIPELINE_INDEX in files
    subfolders = {name.partition("/")[0] for name in files if "/" in name} if has_parts else set()
    found: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for name, index in hosted.items():
        first, _, rest = name.partition(".")
        if first in subfolders:
            found[first][rest] = index
        else:
            found[""][name] = index
    return found


def add_stand_in(files: dict[str, bytes], subfolder: str) -> str:
    """Add a weights file without tensors, and return its name."""
    settings = settings_in(files, subfolder)
    stem = "diffusion_pytorch_model" if "_class_name" in settings else "model"
    file = os.path.join(subfolder, f"{stem}.safetensors")
    files[file] = struct.pack("<Q", len(_HEADER)) + _HEADER
    if settings.pop("transformers_weights", None):
        files[os.path.join(subfolder, "config.json")] = json.dumps(settings).encode()
    return file
