"""Giving a library a hosted model's small files, as a temporary folder."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._source.folders import is_inside
from weighthost.errors import ProtocolError, SourceError, UsageError, WeightHostError

_VOCABULARY = re.compile(r"tokenizer(?!_config)|vocab|spiece|sentencepiece|tekken|tiktoken")


def load_from(
    files: Mapping[str, bytes | memoryview], name: str, load: Callable[[str], Any]
) -> Any:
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
            why = render.one_line(str(error).replace(str(folder), name))[:600]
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
