"""Running a library's loading step in one process, and giving its result to the others."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from weighthost._common.torch import torch
from weighthost._eager.adopt import Description, Leaf, Rebuilder, all_leaves_of
from weighthost._eager.figures import Mark
from weighthost._protocol.messages import ConfigurationFile
from weighthost._segments.cuda import Gpu
from weighthost._segments.pages import MappedFiles
from weighthost._share import builds, content
from weighthost._share.options import Options
from weighthost._weights.devices import gpu_named
from weighthost.errors import AccessDeniedError, IncompatibleError, ModelNotFoundError

_DESCRIPTION = "weighthost-build.json"

# A loader's notes on a module, which have no bearing on its answers.
_INCIDENTAL = ("_weight_conversions", "extra_repr")

_NOT_RUN = object()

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
    tensors that `run` made up, and that each process must make for itself.
    """

    module: torch.nn.Module
    settings: object
    placement: Placement | None
    run: Callable[[], Any]
    initialised: Callable[[Any], Collection[str]]


def identity(path: str | os.PathLike[str]) -> object:
    """What changes whenever the file does, found without reading it."""
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_staging() -> bool:
    """Whether a model on the CPU is likely on its way to a GPU. Asking starts no CUDA."""
    return torch.cuda.device_count() > 0


class SharedLoad:
    """`source` stands for the weights that are read. `is_shared` says if a leaf needs no build."""

    def __init__(
        self,
        load: Load,
        source: object,
        options: Options,
        is_shared: Callable[[torch.Tensor], bool] | None = None,
    ) -> None:
        self._load, self._source, self._options, self._is_shared = load, source, options, is_shared
        self._result: Any = _NOT_RUN

    def __call__(self) -> Any:
        """The step's result, whether or not this process ran it."""
        load, options = self._load, self._options
        with options.attempt(type(load.module).__name__):
            if load.placement is not None and self._by_key(load.placement):
                return self._result
            leaves = all_leaves_of(load.module, without=load.initialised(self._run()))
            if self._is_worth_a_build(leaves):
                content.share_leaves(load.module, leaves, options)
        return self._run()

    def _run(self) -> Any:
        if self._result is _NOT_RUN:
            self._result = self._load.run()
        return self._result

    def _is_worth_a_build(self, leaves: Mapping[str, Leaf]) -> bool:
        shared = self._is_shared or (lambda _: False)
        sizes = [(leaf.tensor.nbytes, shared(leaf.tensor)) for leaf in leaves.values()]
        own = sum(size for size, is_shared in sizes if not is_shared)
        return own > NOTABLE * sum(size for size, _ in sizes)

    def _by_key(self, placement: Placement) -> bool:
        """Whether that settled it. Otherwise only the tensors' content can be shared."""
        module = self._load.module
        gpus = {prefix: gpu_named("the model", device) for prefix, device in placement.items()}
        gpu = min(filter(None, gpus.values()), key=lambda each: each.index, default=None)
        places = {prefix: each and each.uuid for prefix, each in gpus.items()}
        key = self._source, self._load.settings, _skeleton(module), places
        name = builds.name_for(builds.stem_of(module), gpu, *key)
        # What was hosted may go before the attach. A refusal matters only if a build is needed.
        passing = ModelNotFoundError, AccessDeniedError, IncompatibleError
        with contextlib.suppress(*passing), builds.build(name, gpu, self._options) as build:
            if build.hosted is None:
                return self._build(build, gpu, set(placement.values()))
            return build.is_trusted and self._replay(build.attach())
        return False

    def _build(self, build: builds.Build, gpu: Gpu | None, devices: set[torch.device]) -> bool:
        module = self._load.module
        before, registered = _state(module), _registered(module)
        earlier, result = _calls.copy(), self._run()
        description = Description(module)
        described = {"tensors": description.tensors(), "effects": [*(_calls - earlier)]}
        leaves = dict(description.leaves)
        if self._load.initialised(result):
            return False
        if not self._is_worth_a_build(leaves):
            return True
        if (
            gpu is None
            and not self._is_shared
            and is_staging()
            and _mark_mapped(leaves, build.name)
        ):
            return True
        after = _state(module)
        changed = {
            key: value
            for key, value in after.items()
            if before.get(key, _NOT_RUN) is not value and key[1] not in _INCIDENTAL
        }
        described["attributes"] = [
            [*key, description.value(".".join(key), value)] for key, value in changed.items()
        ]
        described["result"] = description.value("result", result)
        leaves = description.leaves
        if (
            description.opaque
            or before.keys() - after.keys()
            or registered - _registered(module)
            or any(attribute == "" for _, attribute in changed)
            or {leaf.tensor.device for leaf in leaves.values()} != devices
            # A description does not say which GPU.
            or (description.names_a_gpu and sum(each.type == "cuda" for each in devices) > 1)
        ):
            return False
        build.publish(leaves, [ConfigurationFile(_DESCRIPTION, json.dumps(described).encode())])
        (adoption := build.attach()).take(leaves)
        adoption.finish(module)
        return True

    def _replay(self, adoption: builds.Adoption) -> bool:
        module, weights = self._load.module, adoption.weights
        rebuilder = Rebuilder(module, adoption.tensor, weights.device)
        if (text := weights.lease.files().get(_DESCRIPTION)) is None:
            return False
        described = json.loads(text)
        if not _side_effects.keys() >= {*described["effects"]}:
            return False
        try:
            with torch.inference_mode(False):
                tensors = [(*place, rebuilder.value(node)) for *place, node in described["tensors"]]
                others = [(*at, rebuilder.value(node)) for *at, node in described["attributes"]]
                self._result = rebuilder.value(described["result"])
        except IncompatibleError:
            return False
        for prefix, registry, attribute, tensor in tensors:
            owner = module.get_submodule(prefix)
            if attribute in getattr(owner, registry):
                setattr(owner, attribute, tensor)  # A recurrent layer takes note of it there.
            else:
                getattr(owner, registry)[attribute] = tensor
        for prefix, attribute, value in others:
            vars(module.get_submodule(prefix))[attribute] = value
        for name in described["effects"]:
            _side_effects[name]()
        adoption.finish(module)
        return True


def _state(root: torch.nn.Module) -> dict[tuple[str, str], object]:
    """Each submodule, under the empty name, and its attributes."""
    state: dict[tuple[str, str], object] = {}
    for prefix, module in root.named_modules():
        state[prefix, ""] = module
        state |= {(prefix, key): value for key, value in vars(module).items()}
    return state


def _registered(root: torch.nn.Module) -> set[str]:
    tensors = (
        root.named_parameters(remove_duplicate=False),
        root.named_buffers(remove_duplicate=False),
    )
    return {name for listing in tensors for name, _ in listing}


def _skeleton(root: torch.nn.Module) -> object:
    """The empty module's classes and tensors, and the files that hold the code of those classes."""
    kinds = [(prefix, type(module)) for prefix, module in root.named_modules()]
    tensors = (*root.named_parameters(remove_duplicate=False), *root.named_buffers())
    files = {getattr(sys.modules.get(kind.__module__), "__file__", None) for _, kind in kinds}
    return (
        [(prefix, kind.__qualname__) for prefix, kind in kinds],
        [(name, str(tensor.dtype), tensor.shape) for name, tensor in tensors],
        sorted(_digest(file) for file in files if file and os.path.isfile(file)),
    )


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _mark_mapped(leaves: Mapping[str, Leaf], origin: str) -> bool:
    """If the leaves lie in mapped files, which the page cache shares, only note their origin."""
    pages = MappedFiles()
    storages = {name: leaf.tensor.untyped_storage() for name, leaf in leaves.items()}
    mapped = [name for name, each in storages.items() if pages.hold(each.data_ptr(), each.nbytes())]
    sizes = {name: leaf.tensor.nbytes for name, leaf in leaves.items()}
    if sum(map(sizes.__getitem__, mapped)) < (1 - NOTABLE) * sum(sizes.values()):
        return False
    for name in mapped:
        Mark(name, storages[name].data_ptr(), None, origin=f"{origin}/{name}").put_on(
            storages[name]
        )
    return True
