"""Where a build's weights come from: the engine's checkpoint, or a version that it follows."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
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

# vLLM reads the first of these that a folder has, unless the model names others.
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt")

# These choose among the files, or are a sentence-transformers model's further layers.
_BESIDE = ("*.index.json", "[0-9]*_*/*.safetensors", "[0-9]*_*/*.bin")

# Where vLLM reads: a folder or a hub model, its revision, a subfolder, and the files' patterns.
_Location = tuple[str, str | None, str | None, Sequence[str] | None]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    """The engine's MODEL. `stamp` changes whenever a file does, and is None if there are none.

    A hub model needs no files for that: its commit stands for its content.
    """

    path: str
    stamp: str | None
    files: tuple[Path, ...]
    commits: tuple[str, ...]
    locations: tuple[_Location, ...] = field(compare=False)

    def __str__(self) -> str:
        return self.path

    @classmethod
    def of(cls, model_config: Any, model: Any = None) -> Checkpoint:
        """The `model` may know of further weights."""
        patterns = getattr(model, "allow_patterns_overrides", None)
        further = (
            (each.model_or_path, each.revision, each.subfolder, each.allow_patterns_overrides)
            for each in getattr(model, "secondary_weights", ())
        )
        return cls._at((model_config.model, model_config.revision, None, patterns), *further)

    @classmethod
    def _at(cls, *locations: _Location) -> Checkpoint:
        commits = tuple(_commit(*each[:2]) for each in locations if not os.path.isdir(each[0]))
        found = [_files(*each) for each in locations]
        files, path = tuple(file for each in found for file in each), locations[0][0]
        if os.path.isdir(path):
            path = os.path.realpath(path)
            if not found[0]:
                return cls(path, None, (), (), locations)
        return cls(path, _digest([commits, *map(stamp_of, files)]), files, commits, locations)

    def check_unchanged(self) -> None:
        if self._at(*self.locations) != self:
            raise SourceError(f"{self} has changed since the engine began; restart the engine")

    def content(self) -> str:
        """Reads the files."""
        names = [os.path.relpath(file, self.path) for file in self.files]
        return _digest([self.commits, names, [each.hex() for each in digests_of_files(self.files)]])


def _files(
    path: str, _: object, subfolder: str | None, patterns: Sequence[str] | None
) -> list[Path]:
    folder = Path(path, subfolder or "").resolve()
    files = next(filter(None, ({*folder.glob(each)} for each in patterns or _WEIGHTS)), set())
    for index in folder.glob("*.index.json"):
        shards = json.loads(index.read_bytes()).get("weight_map", {})
        files.update(folder / name for name in shards.values())
    weights = sorted(file for file in files if file.exists())
    return weights and weights + [file for each in _BESIDE for file in sorted(folder.glob(each))]


def _commit(model: str, revision: str | None) -> str:
    from huggingface_hub import try_to_load_from_cache

    # vLLM has just fetched the configuration, into a folder that is named for the commit.
    for name in ("config.json", "params.json"):
        if isinstance(path := try_to_load_from_cache(model, name, revision=revision), str):
            return Path(path).parent.name
    raise SourceError(
        f"{model} is neither a folder nor a model of the Hugging Face hub; download it, and give "
        "vLLM the folder"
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
