"""Updating the modules that a library has loaded, to a version whose tensors it must interpret."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._common.transformers import form_of
from weighthost._eager.binding import Binding, Faults
from weighthost._eager.link import Offer
from weighthost._eager.slots import Slot, slots_of, weights_of
from weighthost._protocol.loading import CONFIGURATION
from weighthost._rpc.lease import Lease
from weighthost._source.small_files import ADAPTER
from weighthost._weights.views import Weights
from weighthost.errors import MismatchError
from weighthost.integrations._huggingface.steps import Keys

# What a trainer or a saving changes in a configuration, with no bearing on the weights' meaning.
_INCIDENTAL = ("architectures", "dtype", "torch_dtype", "transformers_version", "use_cache")
# The same for the other files of settings.
_ABOUT_LOADING = ("is_local", "local_files_only", "name_or_path")
# A tokenizer also saves the options of its last call.
_ABOUT_PADDING = ("padding", "pad_to_multiple_of", "pad_token_type_id")
_ABOUT_TRUNCATION = ("truncation", "truncation_strategy", "max_length", "stride")
_INCIDENTAL_ELSEWHERE = _INCIDENTAL + _ABOUT_LOADING + _ABOUT_PADDING + _ABOUT_TRUNCATION
_DEFAULTS = ("padding_side", "right"), ("truncation_side", "right")
_SETTINGS = re.compile(r"(.*config.*|model_index|tokenizer)\.json")
# Small files that decide no answer: the defaults for generating, and a trainer's own.
_IDLE = re.compile(r"generation_config\.json|(train|ds_|deepspeed).*")


class Loaded(NamedTuple):
    """A module that a library filled from `tensors`, the hosted ones of one subfolder."""

    subfolder: str
    module: torch.nn.Module
    tensors: Mapping[str, int]
    keys: Callable[[], Keys]

    def named(self, keys: Iterable[str]) -> list[str]:
        return [f"{self.subfolder}.{key}".lstrip(".") for key in keys]

    def slots(self) -> list[Slot]:
        return slots_of(self.module, self.subfolder)


Reload = Callable[[Weights, dict[str, int]], list[Loaded]]


def deciding_files(*, is_composed: bool, runs_code: bool) -> Callable[[str], bool]:
    """Tells whether a small file decides an object's answers. No update reaches such a file.

    A pipeline or a sentence transformer `is_composed`: it holds a tokenizer and other modules.
    """

    def decides(path: str) -> bool:
        name = os.path.basename(path)
        if _IDLE.fullmatch(name):
            return False
        return runs_code if name.endswith(".py") else is_composed or path == ADAPTER

    return decides


def bind_loaded(
    weights: Weights, loaded: Sequence[Loaded], reload: Reload, decides: Callable[[str], bool]
) -> Binding:
    """A version with the same names updates as for `bind`. For any other, the library loads again.

    So a trainer's names, fused experts and a tied head all mean what they do to the library.
    """
    slots = [slot for each in loaded for slot in each.slots()]
    missing, unexpected = _keys(loaded)
    binding = Binding(
        weights,
        slots,
        harmless=unexpected,
        convert=functools.partial(_convert, reload),
        faults=_OutOfReach(weights.lease, loaded, decides).faults,
    )
    binding.link_loaded(slots, _views(weights, loaded), missing)
    return binding


class _OutOfReach:
    """What the library made of the first version, and no update can change."""

    def __init__(
        self, first: Lease, loaded: Sequence[Loaded], decides: Callable[[str], bool]
    ) -> None:
        self._paths = {f"{each.subfolder}/config.json".lstrip("/") for each in loaded}
        self._configurations = first.files(self._paths.__contains__)
        self._decides = decides
        # By a file's name and hash: the hash of what it means. Parsing a tokenizer takes long.
        self._known: dict[tuple[str, bytes], bytes] = {}
        self._small_files = self._meanings(first)
        # bitsandbytes keeps scales in a parameter's attributes, which have no place to link.
        self._scales = [
            name
            for each in loaded
            for name, slot in weights_of(each.module).items()
            if not slot.places
        ]

    def faults(self, new: Lease) -> Faults:
        later = new.files(self._paths.__contains__)
        return {
            "an update cannot reach the quantisation state": self._scales,
            "its configuration has another": [
                setting
                for path, first in self._configurations.items()
                for setting in differing_settings(first, later.get(path, first))
            ],
            "an update cannot reach what has changed in": self._changed_files(new),
        }

    def _changed_files(self, new: Lease) -> list[str]:
        if all(file.name in CONFIGURATION for file in new.manifest.files):
            return []  # Weights alone say nothing of the small files.
        first, later = self._small_files, self._meanings(new)
        return sorted({name for name, _ in first.items() ^ later.items()})

    def _meanings(self, lease: Lease) -> dict[str, bytes]:
        found = {}
        for name, data in lease.files(lambda n: n not in self._paths and self._decides(n)).items():
            if (key := (name, hashlib.sha256(data).digest())) not in self._known:
                self._known[key] = hashlib.sha256(meaning(name, data)).digest()
            found[name] = self._known[key]
        return found


def meaning(path: str, data: bytes) -> bytes:
    """A file of settings, without what saving the same model again may change."""
    if not path.endswith(".json"):
        return data
    try:
        stated = json.loads(data)
    except (ValueError, RecursionError):
        return data
    if isinstance(stated, dict) and _SETTINGS.fullmatch(os.path.basename(path)):
        stated = {
            key: value
            for key, value in stated.items()
            if key not in _INCIDENTAL_ELSEWHERE and (key, value) not in _DEFAULTS
            if key == "_class_name" or not key.startswith("_")
        }
    return json.dumps(stated, sort_keys=True).encode()


def _convert(reload: Reload, weights: Weights, hosted: Mapping[str, int]) -> Offer:
    try:
        with torch.random.fork_rng(devices=[]):
            loaded = reload(weights, dict(hosted))
    except Exception as error:
        name, version, _ = weights.lease.model
        why = " ".join(str(error).split())[:300]
        raise MismatchError(
            render.plain(f"the library cannot load {name}@{version} as it did the first: {why}")
        ) from None
    missing, unexpected = _keys(loaded)
    exact = {form_of(view): at for at, view in _views(weights, loaded).items()}
    indices: dict[str, int] = {}
    converted: dict[str, torch.Tensor] = {}
    for slot in (slot for each in loaded for slot in each.slots()):
        if slot.persistent and not missing.issuperset(slot.places):
            if (index := exact.get(form_of(slot.tensor))) is not None:
                indices.update(dict.fromkeys(slot.places, index))
            else:
                converted.update(dict.fromkeys(slot.places, slot.tensor))
    return Offer(indices, converted, sorted(unexpected))


def _views(weights: Weights, loaded: Sequence[Loaded]) -> dict[int, torch.Tensor]:
    views = ((at, weights.view(at)) for each in loaded for at in each.tensors.values())
    return {at: view for at, view in views if view.numel()}


def _keys(loaded: Sequence[Loaded]) -> tuple[set[str], set[str]]:
    return (
        {name for each in loaded for name in each.named(each.keys().missing)},
        {name for each in loaded for name in each.named(each.keys().unexpected)},
    )


def differing_settings(first: bytes, later: bytes) -> list[str]:
    """The settings in which a later config.json differs, once the library has read both."""

    def settings(text: bytes) -> dict[str, Any]:
        stated = json.loads(text, object_hook=_special_float)
        if kind := stated.get("model_type"):
            import transformers

            if kind in transformers.CONFIG_MAPPING:
                stated = transformers.CONFIG_MAPPING[kind].from_dict(stated).to_dict()
        return _without_incidentals(stated)

    if later == first:
        return []
    try:
        old, new = settings(first), settings(later)
    except Exception:
        return ["form, which the library cannot read"]
    return sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))


def _special_float(stated: dict[str, Any]) -> Any:
    """transformers saves infinity as an object, and reads that back only from a file."""
    return float(stated["__float__"]) if stated.keys() == {"__float__"} else stated


def _without_incidentals(settings: dict[Any, Any]) -> dict[str, Any]:
    return {
        str(key): _without_incidentals(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _INCIDENTAL and not str(key).startswith("_")
    }
