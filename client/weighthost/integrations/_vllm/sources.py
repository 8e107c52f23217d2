"""Where a build's weights come from: the engine's checkpoint, or a version that it follows."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weighthost._protocol import messages
from weighthost._protocol.reports import ModelDetails, ModelInfo
from weighthost._rpc.connection import Connection
from weighthost._rpc.deadline import Deadline
from weighthost._rpc.lease import Lease
from weighthost._segments.hashing import digests_of_files
from weighthost._share.checkpoint import stamp_of
from weighthost.errors import ModelNotFoundError, SourceError

# vLLM reads the first of these that a folder has.
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt")

# These choose among the files, or are a sentence-transformers model's further layers.
_BESIDE = ("*.index.json", "[0-9]*_*/*.safetensors", "[0-9]*_*/*.bin")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    """The engine's MODEL. `stamp` changes whenever a file does, and is None if there are none.

    A hub model needs no files for that: its commit stands for its content.
    """

    path: str
    stamp: str | None
    files: tuple[Path, ...] = ()

    def __str__(self) -> str:
        return self.path

    @classmethod
    def of(cls, model_config: Any) -> Checkpoint:
        if not os.path.isdir(model_config.model):
            return cls(model_config.model, _commit(model_config))
        folder = Path(model_config.model).resolve()
        files = next(filter(None, (sorted(folder.glob(each)) for each in _WEIGHTS)), [])
        if not (files := [file for file in files if file.exists()]):
            return cls(str(folder), None)
        files += [file for pattern in _BESIDE for file in sorted(folder.glob(pattern))]
        return cls(str(folder), _digest([*map(stamp_of, files)]), tuple(files))

    def check_unchanged(self, model_config: Any) -> None:
        if Checkpoint.of(model_config) != self:
            raise SourceError(f"{self} has changed since the engine began; restart the engine")

    def content(self) -> str:
        """Reads the files."""
        if not self.files:
            return _digest(self.stamp)
        names = [str(file.relative_to(self.path)) for file in self.files]
        return _digest([names, [each.hex() for each in digests_of_files(self.files)]])


def _commit(model_config: Any) -> str:
    from huggingface_hub import try_to_load_from_cache

    # vLLM has just fetched the configuration, into a folder that is named for the commit.
    for name in ("config.json", "params.json"):
        path = try_to_load_from_cache(model_config.model, name, revision=model_config.revision)
        if isinstance(path, str):
            return Path(path).parent.name
    raise SourceError(
        f"{model_config.model} is neither a folder nor a model of the Hugging Face hub; download "
        "it, and give vLLM the folder"
    )


@dataclass(frozen=True)
class Version:
    """A hosted checkpoint. `key` stands for its bytes, which a part's id does for the part."""

    name: str
    number: int
    key: str

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"

    @classmethod
    def of(cls, lease: Lease) -> Version:
        key = hashlib.sha256(b"".join((lease.packed, *lease.parts))).hexdigest()
        return cls(lease.model.name, lease.model.version, key)


Source = Checkpoint | Version


def current(connection: Connection, name: str, deadline: Deadline) -> list[ModelInfo]:
    """One replica of the name's current version, or none if the name has had no version yet."""
    try:
        replicas = connection.request(messages.Find(name), messages.Models, deadline=deadline)
    except ModelNotFoundError as error:
        try:
            shown = connection.request(messages.Show(name), ModelDetails, deadline=deadline)
        except ModelNotFoundError:
            return []
        if all(each.state == "staged" for each in (shown, *shown.others)):
            return []
        raise SourceError(str(error)) from None
    return [min(replicas.models, key=lambda replica: replica.gpu_uuid or "")]
