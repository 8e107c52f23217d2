"""Running a library's loading step in one process, and giving its result to the others."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weighthost._common.torch import torch
from weighthost._eager.description import Description, Rebuilder
from weighthost._eager.figures import Mark
from weighthost._eager.slots import ATTRIBUTES, Place, places_of, weights_of
from weighthost._protocol.messages import ConfigurationFile
from weighthost._segments.pages import MappedFiles
from weighthost._share import builds, content
from weighthost._share.attached_build import Build
from weighthost._share.checkpoint import Checkpoint
from weighthost._share.options import Options
from weighthost._weights.devices import gpu_named
from weighthost.errors import AccessDeniedError, IncompatibleError, SourceError, WaitTimeoutError

_DESCRIPTION = "weighthost-build.json"

# A loader's notes on a module, which have no bearing on its answers.
_INCIDENTAL = ("_weight_conversions", "extra_repr")

_NOT_RUN = object()

_NO_SHORT_CUT = AccessDeniedError, IncompatibleError, SourceError, WaitTimeoutError

# Below this share of a model, private tensors are not worth a build.
NOTABLE = 0.02

# Each submodule's device, by its name. With one device, the only name is empty.
Placement = Mapping[str, "torch.device"]

# By name, functions that a loading step may call to change the process's settings. A process that
# takes another's result calls the same ones.
_side_effects: dict[str, Callable[[], object]] = {}
_calls: Counter[str] = Counter()


def side_effect(name: str, function: Callable[[], object]) -> Callable[[], object]:
    """What to call in place of `function`."""
    _side_effects[name] = function

    def noted() -> object:
        _calls[name] += 1
        return function()

    return noted


@dataclass
class Load:
    """A library is about to fill `module`, which it has built empty.

    `run` does so, and `settings` are all that decides its result besides the module and the files.
    Without a `placement`, no key can stand for the result. Given that, `initialised` names the
    tensors that `run` made up, and that each process must make for itself. `runs_own_code` calls
    the function that it is given, and says whether code of the program's own ran meanwhile.
    """

    module: torch.nn.Module
    settings: object
    placement: Placement | None
    run: Callable[[], Any]
    initialised: Callable[[Any], Collection[str]]
    runs_own_code: Callable[[Callable[[], object]], bool]


def is_staging() -> bool:
    """Whether a model on the CPU is likely on its way to a GPU. Asking starts no CUDA."""
    return torch.cuda.device_count() > 0


@dataclass
class SharedLoad:
    """Performs a load, or takes its result from the process that has, and shares the weights.

    `source` identifies the weights that are read, such as a `checkpoint`'s stamp. A tensor that
    `is_shared` needs no build.
    """

    load: Load
    source: object
    options: Options
    is_shared: Callable[[torch.Tensor], bool] | None = None
    checkpoint: Checkpoint | None = None
    _result: Any = _NOT_RUN
    # What this process has hosted, if it is the builder.
    _made: builds.Made | None = None
    _needs_no_build: bool = False

    def __call__(self) -> Any:
        """The step's result, whether or not this process ran it."""
        load, options = self.load, self.options
        with options.attempt(load.module):
            if load.placement is not None and self._by_key(load.placement):
                return self._result
            slots = weights_of(load.module, load.initialised(self._run()), hidden=True)
            if self._is_worth_a_build([slot.tensor for slot in slots.values()]):
                content.share_slots(load.module, slots, options)
        return self._run()

    def _run(self) -> Any:
        if self._result is _NOT_RUN:
            self._result = self.load.run()
        return self._result

    def _is_worth_a_build(self, tensors: Collection[torch.Tensor]) -> bool:
        own = [each for each in tensors if not (self.is_shared and self.is_shared(each))]
        return size(own) > NOTABLE * size(tensors)

    def _by_key(self, placement: Placement) -> bool:
        """Take or make the build for these files and settings. False if there can be none."""
        module = self.load.module
        gpus = {prefix: gpu_named("the model", device) for prefix, device in placement.items()}
        gpu = min(filter(None, gpus.values()), key=lambda each: each.index, default=None)
        places = {prefix: each and each.uuid for prefix, each in gpus.items()}
        values = self.source, self.load.settings, skeleton(module), places
        key = builds.Key(builds.stem_of(module), gpu, values, size(module.parameters()))
        make = functools.partial(self._make, key, set(placement.values()))
        # None of these need keep the tensors from being shared by their content.
        with contextlib.suppress(*_NO_SHORT_CUT):
            build = builds.get_or_build(key, make, self.options)
            if build is None:
                return self._needs_no_build
            if self._made:
                build.take(self._made.tensors)
            elif not self._replay(build):
                return False
            build.finish(module)
            return True
        return False

    def _make(self, key: builds.Key, devices: set[torch.device]) -> builds.Made | None:
        """Run the step, and describe its result. None if no description can or need be hosted."""
        module = self.load.module
        before, registered = _state(module), _registered(module)
        earlier = _calls.copy()
        if self.load.runs_own_code(self._run):
            return None
        result = self._result
        description = Description(module)
        described = {"tensors": description.tensors(), "effects": list(_calls - earlier)}
        if self.load.initialised(result):
            return None
        is_staged = key.gpu is None and not self.is_shared and is_staging()
        if not self._is_worth_a_build(description.hosted.values()) or (
            is_staged and _mark_mapped(description.hosted, key.name())
        ):
            self._needs_no_build = True
            return None
        after = _state(module)
        changed = {
            place: value
            for place, value in after.items()
            if before.get(place, _NOT_RUN) is not value and place.attribute not in _INCIDENTAL
        }
        described["attributes"] = [
            [*place, description.value(place.name, value)] for place, value in changed.items()
        ]
        described["result"] = description.value("result", result)
        if (
            description.opaque
            or before.keys() - after.keys()
            or registered - _registered(module)
            or any(place.attribute == "" for place in changed)
            or {tensor.device for tensor in description.hosted.values()} != devices
            # A description does not say which GPU.
            or (description.names_a_gpu and sum(each.type == "cuda" for each in devices) > 1)
        ):
            return None
        file = ConfigurationFile(_DESCRIPTION, json.dumps(described).encode())
        self._made = builds.Made(description.hosted, [file], self.checkpoint)
        return self._made

    def _replay(self, build: Build) -> bool:
        """Fill the module as the builder's step did. Returns false if this process cannot."""
        module, weights = self.load.module, build.binding.weights
        rebuilder = Rebuilder(module, build.tensor, weights.device)
        text = weights.lease.files().get(_DESCRIPTION)
        if text is None:
            return False
        described = json.loads(text)
        if not _side_effects.keys() >= set(described["effects"]):
            return False
        rows = described["tensors"] + described["attributes"]
        try:
            with torch.inference_mode(False):
                values = [(Place(*place), rebuilder.value(node)) for *place, node in rows]
                self._result = rebuilder.value(described["result"])
        except IncompatibleError:
            return False
        for place, value in values:
            place.put(module, value)
        for name in described["effects"]:
            _side_effects[name]()
        return True


def size(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _state(root: torch.nn.Module) -> dict[Place, object]:
    """Each submodule's attributes, and under the empty name the submodule itself."""
    state: dict[Place, object] = {
        Place(prefix, ATTRIBUTES, ""): module for prefix, module in root.named_modules()
    }
    return state | {place: value for place, _, value in places_of(root, [ATTRIBUTES], object)}


def _registered(root: torch.nn.Module) -> set[str]:
    return {place.name for place, _, _ in places_of(root, repeat=True)}


def skeleton(root: torch.nn.Module) -> object:
    """The empty module's classes and tensors, and the files that hold the code of those classes."""
    kinds = [(prefix, type(module)) for prefix, module in root.named_modules()]
    files = {getattr(sys.modules.get(kind.__module__), "__file__", None) for _, kind in kinds}
    code = [file for file in files if file and os.path.isfile(file)]
    return (
        [(prefix, kind.__qualname__) for prefix, kind in kinds],
        [(at.name, str(each.dtype), each.shape) for at, _, each in places_of(root, repeat=True)],
        sorted(hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in code),
    )


def _mark_mapped(tensors: Mapping[str, torch.Tensor], origin: str) -> bool:
    """If the tensors lie in mapped files, which the page cache shares, only note their origin."""
    files = MappedFiles()
    storages = {name: tensor.untyped_storage() for name, tensor in tensors.items()}
    mapped = [name for name, each in storages.items() if files.hold(each.data_ptr(), each.nbytes())]
    if size(tensors[name] for name in mapped) < (1 - NOTABLE) * size(tensors.values()):
        return False
    for name in mapped:
        storage = storages[name]
        Mark(name, storage.data_ptr(), None, origin=f"{origin}/{name}").put_on(storage)
    return True
