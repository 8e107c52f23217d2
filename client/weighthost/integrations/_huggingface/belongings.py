"""What belongs with a model's weights: its configuration, its tokenizer, its generation settings.

An update brings new generation settings to the model. It cannot reach the rest, so a version that
changes any of that is refused.
"""

from __future__ import annotations

import functools
import json
import mmap
import os
import re
import weakref
from collections.abc import Mapping
from typing import Any

from weighthost._common.torch import torch
from weighthost._eager.binding import Faults
from weighthost._protocol.loading import CONFIGURATION, HEADER
from weighthost._rpc.lease import Lease
from weighthost._source.small_files import ADAPTER
from weighthost.integrations._huggingface.folder import load_from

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
# The files of a sentence transformer's other modules, which its body has no use for.
_OTHER_MODULES = re.compile(r"modules\.json|\d+_\w+/.*|(config_)?sentence_.*")
_TOKENIZER = re.compile(r"[^/]*(token|vocab|merges|piece|bpe|tekken|chat_template)[^/]*")
_SAMPLE = "Hello, WORLD!  It's 2,048.5 naïve cafés:\n\t你好 🙂"

# A model's small files, by their paths in its folder.
Files = Mapping[str, bytes | memoryview]

# transformers' pipelines. In some releases, each has a copy of its model's generation settings.
pipelines: weakref.WeakSet[Any] = weakref.WeakSet()


def files_of(lease: Lease) -> Files:
    """The version's small files. They outlast the lease, and take no memory of this process's."""

    @functools.cache
    def mapped(descriptor: int) -> memoryview:
        return memoryview(mmap.mmap(lease.fds[descriptor], 0, mmap.MAP_PRIVATE, mmap.PROT_READ))

    return {
        file.name: mapped(file.descriptor)[file.offset :][: file.size] if file.size else b""
        for file in lease.manifest.files
    }


class Belongings:
    """Those of `modules`, by subfolder, which a library has loaded with `options` from `first`.

    A pipeline or a sentence transformer `is_composed`: it holds a tokenizer and other modules.
    """

    def __init__(
        self,
        first: Files,
        modules: Mapping[str, torch.nn.Module],
        options: Mapping[str, Any],
        *,
        is_composed: bool,
    ) -> None:
        self._first, self._is_composed = first, is_composed
        self._runs_code = bool(options.get("trust_remote_code"))
        self._configurations = [os.path.join(subfolder, "config.json") for subfolder in modules]
        self._generation = [
            _Generation(module, subfolder, first, options)
            for subfolder, module in modules.items()
            if getattr(module, "generation_config", None) is not None
            if options.get("generation_config") is None
        ]
        # The last files that were compared, and the result. Reading a tokenizer takes long.
        self._compared: tuple[object, list[str]] = None, []

    def faults(self, new: Lease) -> Faults:
        first, later = self._first, files_of(new)
        key = [(file, new.parts[file.descriptor]) for file in new.manifest.files]
        if key != self._compared[0]:
            changed = changed_files(
                first, later, is_composed=self._is_composed, runs_code=self._runs_code
            )
            self._compared = key, [name for name in changed if name not in self._configurations]
        return {
            "its configuration has another": [
                setting
                for path in self._configurations
                if path in first and path in later
                for setting in differing_settings(bytes(first[path]), bytes(later[path]))
            ],
            "an update cannot reach what has changed in": self._compared[1],
            "the library cannot read its": [
                "generation settings" for each in self._generation if not each.prepare(later)
            ],
        }

    def follow(self, new: Lease) -> None:
        """The modules have moved to a version in which `faults` has found none."""
        for each in self._generation:
            each.follow(files_of(new))


def changed_files(first: Files, later: Files, *, is_composed: bool, runs_code: bool) -> list[str]:
    """The small files that decide answers, and mean something else in the later version."""
    if later.keys() <= set(CONFIGURATION):
        return []  # Weights alone say nothing of the small files.
    changed = []
    for path in sorted({*first, *later}):
        is_code = path.endswith(".py")
        if _IDLE.fullmatch(os.path.basename(path)) or path.endswith(HEADER):
            continue
        if is_code and not runs_code:
            continue
        if not is_composed and _OTHER_MODULES.fullmatch(path):
            continue
        if path in first and path in later:
            ours, theirs = bytes(first[path]), bytes(later[path])
            if ours != theirs and _meaning(path, ours) != _meaning(path, theirs):
                changed.append(path)
        # A model by itself may have been saved without the tokenizer that goes with it.
        elif is_composed or is_code or path == ADAPTER:
            changed.append(path)
    tokenizers = [path for path in changed if _TOKENIZER.fullmatch(path)]
    if not is_composed and _has_tokenizer(first) and _has_tokenizer(later):
        # Releases of the library save one tokenizer in different ways, and in different files.
        named = sorted(path for path in {*first} ^ {*later} if _TOKENIZER.fullmatch(path))
        if tokenizers or named:
            changed = [path for path in changed if path not in tokenizers]
            if not _tokenize_alike(first, later):
                changed += tokenizers or named
    return changed


def _has_tokenizer(files: Files) -> bool:
    return any(_TOKENIZER.fullmatch(path) and "config" not in path for path in files)


def _tokenize_alike(first: Files, later: Files) -> bool:
    import transformers

    def behaviour(folder: str) -> object:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.encode(_SAMPLE)

    try:
        ours, theirs = (
            load_from({path: bytes(data) for path, data in files.items()}, "it", behaviour)
            for files in (first, later)
        )
    except Exception:
        return False
    return bool(ours == theirs)


class _Generation:
    """Keeps a model's generation settings those of its version, unless the program set them."""

    def __init__(
        self, module: Any, subfolder: str, first: Files, options: Mapping[str, Any]
    ) -> None:
        self._module, self._subfolder = weakref.ref(module), subfolder
        self._kind = type(module.generation_config)
        self._original = weakref.ref(module.generation_config)
        self._set_by_program = set(options)
        self._text = self._text_in(first)

    def _text_in(self, files: Files) -> tuple[bool, bytes]:
        """Whether the settings have a file of their own, and the file that has them."""
        own, general = (os.path.join(self._subfolder, name) for name in reversed(CONFIGURATION))
        return own in files, bytes(files.get(own) or files.get(general) or b"{}")

    def _settings(self, has_own_file: bool, text: bytes) -> dict[str, Any]:
        stated = json.loads(text)
        if not has_own_file:
            stated = {key: stated[key] for key in stated.keys() & vars(self._kind()).keys()}
        settings = vars(self._kind.from_dict(stated)).items()
        return {k: v for k, v in settings if not k.startswith("_") and k != "transformers_version"}

    def prepare(self, later: Files) -> bool:
        """Whether `follow` will be able to read these files."""
        text = self._text_in(later)
        try:
            if text != self._text:
                self._settings(*text)
        except Exception:
            return False
        return True

    def follow(self, later: Files) -> None:
        text, module = self._text_in(later), self._module()
        if text == self._text or module is None:
            return
        old, new = self._settings(*self._text), self._settings(*text)
        self._text = text
        config = module.generation_config
        if config is not self._original():  # The program has given it settings of its own.
            return
        self._set_by_program |= {key for key in old if getattr(config, key, None) != old[key]}
        copies = [vars(each).get("generation_config") for each in pipelines if each.model is module]
        for key in {*old, *new} - self._set_by_program:
            for each in (config, *copies):
                if each is not None and getattr(each, key, None) == old.get(key):
                    setattr(each, key, new.get(key))


def _meaning(path: str, data: bytes) -> bytes:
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
