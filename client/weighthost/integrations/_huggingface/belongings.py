"""What belongs with a model's weights: its configuration, its tokenizer, its generation settings.

An update brings new generation settings to the model. It cannot reach the rest, so a version that
changes any of that is refused.
"""

from __future__ import annotations

import functools
import json
import mmap
import operator
import os
import re
import weakref
from collections.abc import Mapping
from typing import Any

from weighthost._common import render
from weighthost._common.living import Living
from weighthost._common.patches import Wrapper
from weighthost._common.torch import torch
from weighthost._eager.binding import Faults
from weighthost._protocol.loading import CONFIGURATION, HEADER
from weighthost._rpc.lease import Lease
from weighthost._source.small_files import ADAPTER
from weighthost.errors import MismatchError
from weighthost.integrations._huggingface.folder import load_from

# What a trainer or a saving changes in a configuration, with no bearing on the weights' meaning.
_INCIDENTAL = ("architectures", "dtype", "torch_dtype", "transformers_version", "use_cache")
_SETTINGS = re.compile(r"(.*config.*|model_index)\.json")
# Small files that decide no answer: the defaults for generating, and a trainer's own.
_IDLE = re.compile(r"generation_config\.json|(train|ds_|deepspeed).*")
# The files of a sentence transformer's other modules, which its body has no use for.
_OTHER_MODULES = re.compile(r"modules\.json|\d+_\w+/.*|(config_)?sentence_.*")
_TOKENIZER = re.compile(r"(.*/)?[^/]*(token|vocab|merges|piece|bpe|tekken|\.jinja)[^/]*")
_SAMPLE = "Hello, WORLD!  It's 2,048.5 naïve cafés:\n\t你好 🙂"
_TOKENIZER_SETTINGS = operator.attrgetter(
    "chat_template", "special_tokens_map", "model_max_length", "padding_side", "truncation_side"
)

# A model's small files, by their paths in its folder.
Files = Mapping[str, bytes | memoryview]

# transformers' pipelines. In some releases, each has a copy of its model's generation settings.
pipelines: weakref.WeakSet[Any] = weakref.WeakSet()

# By the id of a model's generation settings: those to which the program has assigned a value.
_assigned: dict[int, set[str]] = {}


def watch_settings(module: torch.nn.Module) -> None:
    """From now on, a generation setting that gets a value is the program's own."""
    config = getattr(module, "generation_config", None)
    if config is not None:
        _assigned[id(config)] = set()
        weakref.finalize(config, _assigned.pop, id(config), None).atexit = False


def assign_setting(assign: Wrapper, config: object, name: str, value: object) -> None:
    assign(config, name, value)
    _assigned.get(id(config), set()).add(name)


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
    `follows` is the daemon's socket and the name that the modules follow, if any.
    """

    def __init__(
        self,
        first: Files,
        modules: Mapping[str, torch.nn.Module],
        options: Mapping[str, Any],
        *,
        is_composed: bool,
        follows: tuple[object, str] | None,
    ) -> None:
        self._first, self._is_composed, self.follows = first, is_composed, follows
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
        _all.add(self)

    def changed_in(self, new: Lease) -> list[str]:
        """The files that mean something else in the new version, besides the configurations."""
        key = [(file, new.parts[file.descriptor]) for file in new.manifest.files]
        if key != self._compared[0]:
            changed = changed_files(
                self._first, files_of(new), is_composed=self._is_composed, runs_code=self._runs_code
            )
            self._compared = key, [name for name in changed if name not in self._configurations]
        return self._compared[1]

    def faults(self, new: Lease) -> Faults:
        first, later = self._first, files_of(new)
        return {
            "its configuration has another": [
                setting
                for path in self._configurations
                if path in first and path in later
                for setting in differing_settings(bytes(first[path]), bytes(later[path]))
            ],
            "an update cannot reach what has changed in": self.changed_in(new),
            "the library cannot read its": [
                "generation settings" for each in self._generation if not each.prepare(later)
            ],
        }

    def follow(self, new: Lease) -> None:
        """The modules have moved to a version in which `faults` has found none."""
        for each in self._generation:
            each.follow(files_of(new))


_all = Living[Belongings]()


def check_fits_followers(current: Lease) -> None:
    """Refuse to hand out a tokenizer that would not fit this process's model of that name."""
    name, version, _ = current.model
    changes = [each.changed_in(current) for each in _all if each.follows == (current.socket, name)]
    if changes and all(changes):
        raise MismatchError(
            render.plain(
                f"this process's {name} stays on an earlier version, since {name}@{version} has "
                f"another {render.some(changes[0], 4)}; name the version that you mean, as in "
                f"{name}@{version}"
            )
        )


def changed_files(first: Files, later: Files, *, is_composed: bool, runs_code: bool) -> list[str]:
    """The small files that decide answers, and mean something else in the later version."""

    def decides(path: str) -> bool:
        if _IDLE.fullmatch(os.path.basename(path)) or path.endswith(HEADER):
            return False
        if path.endswith(".py"):
            return runs_code
        return is_composed or not _OTHER_MODULES.fullmatch(path)

    def differs(path: str) -> bool:
        if path in first and path in later:
            ours, theirs = bytes(first[path]), bytes(later[path])
            return ours != theirs and _meaning(path, ours) != _meaning(path, theirs)
        if is_composed or path.endswith(".py") or path == ADAPTER:
            return True
        # A model by itself may have been saved without the tokenizer that goes with it.
        return bool(_TOKENIZER.fullmatch(path)) and _has_tokenizer(first) and _has_tokenizer(later)

    if later.keys() <= set(CONFIGURATION):
        return []  # Weights alone say nothing of the small files.
    changed = [path for path in sorted({*first, *later}) if decides(path) and differs(path)]
    # Releases of the library save one tokenizer in different ways, and in different files.
    tokenizers = [path for path in changed if _TOKENIZER.fullmatch(path) and path[-3:] != ".py"]
    folders = set(map(os.path.dirname, tokenizers))
    if all(_tokenize_alike(first, later, folder) for folder in folders):
        return [path for path in changed if path not in tokenizers]
    return changed


def _has_tokenizer(files: Files) -> bool:
    return any(_TOKENIZER.fullmatch(path) and "config" not in path for path in files)


def _tokenize_alike(first: Files, later: Files, subfolder: str) -> bool:
    import transformers

    def behaviour(folder: str) -> object:
        path = os.path.join(folder, subfolder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        return tokenizer.get_vocab(), tokenizer.encode(_SAMPLE), _TOKENIZER_SETTINGS(tokenizer)

    try:
        return bool(load_from(first, "it", behaviour) == load_from(later, "it", behaviour))
    except Exception:
        return False


class _Generation:
    """Keeps a model's generation settings those of its version, unless the program set them."""

    def __init__(
        self, module: Any, subfolder: str, first: Files, options: Mapping[str, Any]
    ) -> None:
        self._module, self._subfolder = weakref.ref(module), subfolder
        self._kind = type(module.generation_config)
        self._given = set(options)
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
        if id(config) not in _assigned:  # The program has given it settings of its own.
            return
        copies = [vars(each).get("generation_config") for each in pipelines if each.model is module]
        for key in {*old, *new} - self._given - _assigned[id(config)]:
            for each in (config, *copies):
                if each is not None and getattr(each, key, None) == old.get(key):
                    vars(each)[key] = new.get(key)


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
            if key == "_class_name" or not (key.startswith("_") or key in _INCIDENTAL)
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
