"""What a library's loader has put into a module, as plain tensors and a description in JSON.

Another process gives the description and the hosted tensors to a module that has loaded nothing,
and gets the same result. The hosted tensors decide shapes and dtypes, each parameter gets its class
and attributes, and a subclass is rebuilt around its inner tensors. A description names classes
only of packages that the reader has imported, and no constructor runs.
"""

from __future__ import annotations

import enum
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._eager.slots import places_of
from weighthost._eager.tensors import DEPTH, is_dense, is_record, is_wrapper
from weighthost.errors import IncompatibleError

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class Description:
    """Describes values of one module. `hosted` gathers the dense tensors among them, by name.

    `opaque` names the values that JSON cannot say.
    """

    def __init__(self, root: torch.nn.Module) -> None:
        self.hosted: dict[str, torch.Tensor] = {}
        self.opaque: list[str] = []
        self.names_a_gpu = False
        self._root = root
        self._prefixes = {id(module): prefix for prefix, module in root.named_modules()}
        self._seen: dict[int, tuple[str, object]] = {}

    def tensors(self) -> list[Any]:
        """The parameters and persistent buffers that have values: each one's place, then itself."""
        return [
            [*place, self.value(place.name, tensor)]
            for place, owner, tensor in places_of(self._root)
            if place.is_persistent(owner)
            if not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))
        ]

    def value(self, name: str, value: Any, depth: int = DEPTH) -> Any:
        kind = type(value)

        def each(items: Any) -> list[Any]:
            return [self.value(f"{name}.{at}", item, depth - 1) for at, item in enumerate(items)]

        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, torch.dtype | torch.layout):
            return ["torch", str(value).removeprefix("torch.")]
        if kind is torch.device:
            # Processes number their GPUs differently.
            self.names_a_gpu |= value.type == "cuda"
            return ["device", value.type]
        if kind is torch.Size:
            return ["size", list(value)]
        if isinstance(value, enum.Enum):
            return ["enum", self._class(name, kind), value.name]
        if isinstance(value, type):
            return ["class", self._class(name, value)]
        if id(value) in self._prefixes:
            return ["module", self._prefixes[id(value)]]
        if id(value) in self._seen:
            return ["same", self._seen[id(value)][0]]
        if depth and isinstance(value, torch.Tensor):
            self._seen[id(value)] = name, value
            return self._tensor(name, value, depth)
        if depth and kind in _COLLECTIONS.values():
            is_set = isinstance(value, set | frozenset)  # Its order differs among processes.
            return [kind.__name__, each(sorted(value, key=repr) if is_set else value)]
        if depth and kind is dict:
            return ["dict", each(value), each(value.values())]
        if depth and is_record(value):
            return ["object", self._class(name, kind), self._attributes(name, vars(value), depth)]
        self.opaque.append(name)
        return None

    def _class(self, name: str, kind: type) -> list[str]:
        if "<locals>" in kind.__qualname__:
            self.opaque.append(name)
        return [kind.__module__, kind.__qualname__]

    def _attributes(self, name: str, values: dict[str, Any], depth: int) -> dict[str, Any]:
        return {key: self.value(f"{name}.{key}", each, depth - 1) for key, each in values.items()}

    def _tensor(self, name: str, tensor: Any, depth: int) -> Any:
        head = [name, self._class(name, type(tensor)), tensor.requires_grad]
        if is_wrapper(tensor):
            names, context = tensor.__tensor_flatten__()
            parts = self._attributes(name, {key: getattr(tensor, key) for key in names}, depth)
            form = [self.value(name, context, depth - 1), list(tensor.shape), tensor.stride()]
            return ["wrapper", *head, self._attributes(name, vars(tensor), depth), parts, *form]
        if not is_dense(tensor):
            self.opaque.append(name)
            return None
        self.hosted[name] = tensor
        return ["tensor", *head, self._attributes(name, vars(tensor), depth)]


@dataclass
class Rebuilder:
    """Makes described values. `tensor_named` gives a hosted tensor by its name."""

    root: torch.nn.Module
    tensor_named: Callable[[str], torch.Tensor]
    device: torch.device
    _made: dict[str, Any] = field(default_factory=dict)

    def value(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        match node:
            case ["torch", name]:
                return getattr(torch, name)
            case ["device", kind]:
                return self.device if kind == self.device.type else torch.device(kind)
            case ["size", sizes]:
                return torch.Size(sizes)
            case ["enum", path, name]:
                return _class_at(path, enum.Enum)[name]
            case ["class", path]:
                return _class_at(path, object)
            case ["module", prefix]:
                return self.root.get_submodule(prefix)
            case ["same", name]:
                return self._made[name]
            case ["dict", keys, values]:
                return dict(zip(map(self.value, keys), map(self.value, values), strict=True))
            case ["object", path, attributes]:
                made = object.__new__(_class_at(path, object))
                vars(made).update(self._attributes(attributes))
                return made
            case ["tensor", name, path, requires_grad, attributes]:
                kind, hosted = _class_at(path, torch.Tensor), self.tensor_named(name)
                made = self._made[name] = torch_private.as_class(kind, hosted, requires_grad)
                vars(made).update(self._attributes(attributes))
                return made
            case ["wrapper", name, path, requires_grad, attributes, parts, context, shape, strides]:
                made = self._made[name] = _class_at(path, torch.Tensor).__tensor_unflatten__(
                    self._attributes(parts), self.value(context), torch.Size(shape), tuple(strides)
                )
                vars(made).update(self._attributes(attributes))
                return made.requires_grad_() if requires_grad else made
            case [kind, items]:
                return _COLLECTIONS[kind](map(self.value, items))
        raise IncompatibleError(f"a module's description has an unknown part, {node[0]!r:.40}")

    def _attributes(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {key: self.value(node) for key, node in nodes.items()}


def _class_at(path: list[str], base: type) -> Any:
    module, name = path
    found: Any = None
    if module.partition(".")[0] in sys.modules:
        found = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise IncompatibleError(f"this process has not imported the class {module}.{name}")
    return found
