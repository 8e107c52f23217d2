"""What a checkpoint holds beside a module's weights, such as classes, or a second set of weights.

An update brings only the hosted weights. So a module refuses a version that has been taken from
another set than its own, or whose file differs in anything else that the program may have used.
That is any entry of the dicts that lead to the weights, but for the training's progress. Other sets
of tensors change with each version, so they count only if the program names them or loads them.
"""

from __future__ import annotations

import importlib
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from weighthost._common.torch import torch
from weighthost._eager.binding import Faults
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc.admin import Admin
from weighthost._rpc.lease import Lease
from weighthost._run import joining
from weighthost._run.fingerprints import Fingerprint, fingerprint, is_progress, mentions_progress
from weighthost._run.joining import Checksum, Origin
from weighthost._run.words import words_of_program

# The keys that lead to a value.
Place = tuple[str, ...]

_METADATA = "__metadata__"

# By each safetensors file whose metadata the program has asked for: that, as an entry.
_metadata: dict[Path, dict[Place, Fingerprint]] = {}


def note_metadata(path: Path, metadata: Mapping[str, str] | None) -> None:
    _metadata[path] = {(key,): fingerprint(each) for key, each in _as_entry(metadata).items()}


def _as_entry(metadata: Mapping[str, str] | None) -> dict[str, object]:
    """Nothing, unless it has more than the format and the training's progress."""
    kept = sorted(e for e in (metadata or {}).items() if e[0] != "format" and not is_progress(e[0]))
    return {_METADATA: kept} if kept else {}


class Rest:
    """For a file that the program has just read, with these `options` of `torch.load`.

    `sums` are the checksums of the file's `origins`, by the ids of their tensors.
    """

    def __init__(
        self,
        path: Path,
        loaded: object,
        options: Mapping[str, Any],
        origins: Sequence[Origin],
        sums: Mapping[int, Checksum],
    ) -> None:
        self._path, self._origins, self._words = path, origins, words_of_program()
        self._options = options
        values = dict(_entries(loaded, _dicts_around(origins)))
        self._places, self._tensors = set(values), _places_of(origins)
        self._entries = {
            at: fingerprint(each, sums) for at, each in values.items() if not is_progress(at[-1])
        }
        # What modules have taken: the tensors, and the dicts around those.
        self._taken: set[Place] = set()

    def note_taken(self, taken: Sequence[Origin]) -> Callable[[Lease], Faults]:
        """A module has these of the file's tensors. The result says why it refuses a version."""
        own, names, nests = _dicts_around(taken), {e.name for e in taken}, {e.nest for e in taken}
        self._taken |= own | _places_of(taken)
        # As with a model and its moving average.
        alike = [each for each in self._origins if each.name in names]
        is_ambiguous, alternatives = len(alike) > len(names), _dicts_around(alike)

        def is_used(at: Place) -> bool:
            if at in own or at[:-1] not in own:
                return False
            is_hosted = at in self._tensors and at[:-1] in nests
            if at in self._taken:
                return not is_hosted
            if at[-1] in self._words:
                return at not in alternatives
            is_a_set = self._entries[at].has_tensors and at not in self._tensors
            return not (is_hosted or is_a_set or mentions_progress(at[-1]))

        def faults(new: Lease) -> Faults:
            used = {at: each for at, each in self._entries.items() if is_used(at)}
            used |= _metadata.get(self._path, {})
            is_flat = nests == {()}
            if is_flat and not (used or is_ambiguous):
                return {}
            version = Admin(new.socket).show(f"{new.model.name}@{new.model.version}")
            is_bare = not (version.key or is_flat or version.source == str(self._path))
            if is_bare or version.publisher_uid is not None:
                return {}  # Weights alone say nothing of the rest.
            keys = _dotted(nests)
            if is_ambiguous and not all(_is_within(key, version.key) for key in keys):
                return {"it was loaded without the module's --key, which is": keys}
            return self._differences(version, used, own)

        return faults

    def _differences(
        self, version: ModelInfo, used: Mapping[Place, Fingerprint], own: set[Place]
    ) -> Faults:
        source, keys = version.source, _dotted(used)
        if version.source_changed:
            return {f"{source} has changed since, so nothing says what it had as": keys}
        try:
            with joining.one_load():
                theirs = dict(_entries(self._read(Path(source), used), own))
            changed = [at for at in used if at in theirs and fingerprint(theirs[at]) != used[at]]
        except Exception:
            return {f"this process cannot read {source}, in order to compare its": keys}
        new = theirs.keys() - self._places if version.key else ()
        named = _dotted(at for at in new if at[-1] in self._words and not is_progress(at[-1]))
        hosted = str(version.key)
        further = [key for key in named if not (_is_within(hosted, key) or _is_within(key, hosted))]
        return {
            "an update brings only the weights, and its checkpoint has another": _dotted(changed),
            "an update brings only the weights, and its checkpoint also has": further,
        }

    def _read(self, source: Path, used: Mapping[Place, Fingerprint]) -> object:
        source = source / self._path.name if source.is_dir() else source
        with source.open("rb") as file:
            is_safetensors = file.read(9).endswith(b"{")
        if is_safetensors:
            with importlib.import_module("safetensors").safe_open(source, "pt") as file:
                names = [name for name in file.keys() if (name,) in used]  # noqa: SIM118
                return {name: file.get_tensor(name) for name in names} | _as_entry(file.metadata())
        # Reading a mapped tensor would end the process if a trainer were writing the file.
        mmap = zipfile.is_zipfile(source) and not any(each.has_tensors for each in used.values())
        return torch.load(source, map_location="cpu", mmap=mmap, **self._options)


def _entries(value: object, dicts: set[Place], at: Place = ()) -> Iterator[tuple[Place, object]]:
    """What those of the `dicts` hold that the value has."""
    if at in dicts and isinstance(value, Mapping):
        for key, each in value.items():
            yield (*at, str(key)), each
            yield from _entries(each, dicts, (*at, str(key)))


def _dicts_around(origins: Iterable[Origin]) -> set[Place]:
    return {each.nest[:depth] for each in origins for depth in range(len(each.nest) + 1)}


def _places_of(origins: Iterable[Origin]) -> set[Place]:
    return {(*each.nest, each.name) for each in origins}


def _dotted(places: Iterable[Place]) -> list[str]:
    return sorted(map(".".join, places))


def _is_within(key: str, outer: str | None) -> bool:
    return f"{key}.".startswith(f"{outer or ''}.")
