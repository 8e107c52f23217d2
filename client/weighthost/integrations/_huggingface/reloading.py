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
from weighthost._eager.adopt import leaves_of
from weighthost._eager.binding import Binding
from weighthost._eager.renaming import Renamed
from weighthost._eager.slots import Slot, slots_of
from weighthost._eager.tensors import assign
from weighthost._protocol.loading import CONFIGURATION
from weighthost._rpc.lease import Lease
from weighthost._source.small_files import ADAPTER
from weighthost._weights.views import Weights
from weighthost.errors import MismatchError
from weighthost.integrations._huggingface.steps import Keys

# What a trainer or a saving changes in a configuration, with no bearing on the weights' meaning.
_INCIDENTAL = ("architectures", "dtype", "torch_dtype", "transformers_version", "use_cache")
# The same for the other files of settings. A tokenizer also saves the options of its last call.
_INCIDENTAL_ELSEWHERE = (
    *("is_local", "local_files_only", "name_or_path", "padding", "truncation", "max_length"),
    *("stride", "truncation_strategy", "pad_to_multiple_of", "pad_token_type_id"),
)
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
        slots = slots_of(self.module)
        for slot in slots:
            slot.places = dict(zip(self.named(slot.places), slot.places.values(), strict=True))
        return slots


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


class Reloading(Binding):
    """A version with the same names updates as for `bind`. For any other, the library loads again.

    So a trainer's names, fused experts and a tied head all mean what they do to the library.
    """

    def __init__(
        self,
        weights: Weights,
        loaded: Sequence[Loaded],
        reload: Reload,
        decides: Callable[[str], bool],
    ) -> None:
        slots = [slot for each in loaded for slot in each.slots()]
        super().__init__(weights, slots, strict=True)
        self.convert = functools.partial(_convert, reload)
        self._paths = {f"{each.subfolder}/config.json".lstrip("/") for each in loaded}
        self._configurations = weights.lease.files(self._paths.__contains__)
        self._decides = decides
        # By a file's name and hash: the hash of what it means. Parsing a tokenizer takes long.
        self._known: dict[tuple[str, bytes], bytes] = {}
        self._small_files = self._meanings(weights.lease)
        # bitsandbytes keeps scales in a parameter's attributes, where no update reaches.
        known = {id(slot.tensor) for slot in slots}
        self._out_of_reach = [
            name
            for each in loaded
            for name, leaf in leaves_of(each.module).items()
            if id(leaf.tensor) not in known
        ]
        missing, unexpected = _keys(loaded)
        self._harmless |= unexpected
        views = _views(weights, loaded)
        within = {view.untyped_storage().data_ptr(): at for at, view in views.items()}
        exact = {_form(view): at for at, view in views.items()}
        self.is_on_hosted = False
        for slot in slots:
            tensor = slot.tensor.detach()
            index = within.get(tensor.untyped_storage().data_ptr()) if tensor.numel() else None
            if index is not None:
                is_view = _form(tensor) not in exact
                index = exact.get(_form(tensor), index)
                if own := weights.is_private(index) or slot.may_be_written:
                    assign(slot.tensor, self.copies.like(index, tensor))
                self.link(slot, weights, index, own=own, is_view=is_view)
                self.is_on_hosted = True
            elif slot.persistent and tensor.numel():
                is_made_up = slot.name in missing or slot.name.endswith("num_batches_tracked")
                self.link(slot, weights, None, own=slot.may_be_written, is_initialised=is_made_up)

    def _faults(self, new: Lease) -> dict[str, list[str]]:
        later = new.files(self._paths.__contains__)
        return super()._faults(new) | {
            "an update cannot reach the quantisation state": self._out_of_reach,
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
            if key not in (*_INCIDENTAL, *_INCIDENTAL_ELSEWHERE) and (key, value) not in _DEFAULTS
            if key == "_class_name" or not key.startswith("_")
        }
    return json.dumps(stated, sort_keys=True).encode()


def _convert(reload: Reload, weights: Weights, hosted: Mapping[str, int]) -> Renamed:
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
    exact = {_form(view): at for at, view in _views(weights, loaded).items()}
    found = Renamed({}, {}, sorted(unexpected))
    for slot in (slot for each in loaded for slot in each.slots()):
        if slot.persistent and not missing.issuperset(slot.places):
            if (index := exact.get(_form(slot.tensor))) is not None:
                found.indices.update(dict.fromkeys(slot.places, index))
            else:
                found.converted.update(dict.fromkeys(slot.places, slot.tensor))
    return found


def _views(weights: Weights, loaded: Sequence[Loaded]) -> dict[int, torch.Tensor]:
    views = ((at, weights.view(at)) for each in loaded for at in each.tensors.values())
    return {at: view for at, view in views if view.numel()}


def _keys(loaded: Sequence[Loaded]) -> tuple[set[str], set[str]]:
    return (
        {name for each in loaded for name in each.named(each.keys().missing)},
        {name for each in loaded for name in each.named(each.keys().unexpected)},
    )


def _form(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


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
