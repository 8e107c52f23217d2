"""Finding every tensor on a storage, which has to succeed before the storage's memory may change.

torch counts a storage's tensors, and each tensor's holders. Where those counts cannot be explained,
something may have kept the raw address, or could write without the guard seeing it.
"""

from __future__ import annotations

import collections
import functools
import gc
from collections.abc import Iterable
from typing import Any

from weighthost._common import storages, torch_private
from weighthost._common.torch import torch
from weighthost._eager.tensors import has_own_memory
from weighthost._segments.pages import MappedFiles
from weighthost._weights import graphs, guard, writes

IN_A_GRAPH = "a CUDA graph that was captured earlier may read them"
BETWEEN_PROCESSES = "the program shares them with other processes, as by share_memory()"
FOREIGN = "their memory is pinned, or belongs to another library's array or buffer"
ESCAPED = "numpy, DLPack, compiled code or an autograd graph holds their address"


class Aliases:
    """The tensors on the storages of `known` tensors.

    The whole heap is searched only if a storage has further tensors, or a tensor further holders.
    """

    def __init__(self, known: Iterable[torch.Tensor]) -> None:
        self._on: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {}
        # By a tensor's id, how many views and TorchScript modules hold it.
        self._holders: collections.Counter[int] = collections.Counter()
        self._has_autograd_graph = False
        self._files = functools.cache(MappedFiles)
        with torch_private.no_torch_function():
            for tensor in known:
                self._on.setdefault(tensor.untyped_storage(), {})
                self._add(tensor)
            self._known = {key for tensors in self._on.values() for key in tensors}
            if not all(map(self._is_explained, self._on)):
                self._search()

    def _add(self, tensor: torch.Tensor) -> None:
        tensors = self._on.get(tensor.untyped_storage())
        if tensors is None or id(tensor) in tensors:
            return
        tensors[id(tensor)] = tensor
        if (base := torch_private.base_of(tensor)) is not None:
            self._holders[id(base)] += 1
            self._add(base)

    def _search(self) -> None:
        # `isinstance` would run the `__class__` of every proxy in the process.
        kinds: Any = torch.Tensor, torch.jit.ScriptModule
        found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        for each in found:
            if isinstance(each, torch.jit.ScriptModule):
                held = *torch_private.script_tensors(each), *script_constants(each)
                self._holders.update(map(id, held))
            elif has_own_memory(each) and torch_private.has_storage(each):
                base = torch_private.base_of(each)  # A view may refuse to say.
                self._has_autograd_graph |= not (each if base is None else base).is_leaf
                self._add(each)

    def _is_explained(self, storage: torch.UntypedStorage) -> bool:
        tensors = self._on[storage]
        unfound = torch_private.storage_users(storage) - len(tensors)
        for key, tensor in tensors.items():
            further = torch_private.tensor_holders(tensor) - self._holders[key]
            # An autograd graph holds such a tensor and views of it, and only reads them.
            if tensor.requires_grad and self._has_autograd_graph:
                unfound -= further
            elif further > 0:
                return False
        return unfound <= 0

    @functools.cached_property
    def _in_containers(self) -> set[int]:
        ours = set(map(id, self._on.values()))
        containers = [each for each in gc.get_objects() if issubclass(type(each), dict | list)]
        return set(map(id, gc.get_referents(*(c for c in containers if id(c) not in ours))))

    def obstacle(self, storage: torch.UntypedStorage) -> str | None:
        """Why the storage has to keep the memory that it has, if so."""
        if graphs.may_have_address(storage):
            return IN_A_GRAPH
        if storage.device.type == "cpu" and storage.is_shared() and not self._is_mapped(storage):
            return BETWEEN_PROCESSES
        if storages.is_foreign(storage) and not self._is_mapped(storage):
            return FOREIGN
        with torch_private.no_torch_function():
            if not self._is_explained(storage):
                return ESCAPED
        # `numpy()` fixes the storage's size, and makes a tensor that only the array holds.
        further = self._on[storage].keys() - self._known - self._holders.keys()
        if further and not storage.resizable() and not further <= self._in_containers:
            return ESCAPED
        return None

    def _is_mapped(self, storage: torch.UntypedStorage) -> bool:
        """Whether it lies in a checkpoint's file, or in a segment."""
        return self._files().hold(storage.data_ptr(), storage.nbytes())

    def has_further(self, storage: torch.UntypedStorage) -> bool:
        """Whether the storage has more than one tensor."""
        return len(self._on[storage]) > 1

    def guard(self, storage: torch.UntypedStorage) -> None:
        """Have the guard see the writes of all the storage's tensors, where it is needed."""
        if guard.is_needed(storage.device):
            for tensor in self._on[storage].values():
                guard.add_keys(tensor)

    def move(self, storage: torch.UntypedStorage, lent: torch.UntypedStorage) -> None:
        """Put the storage, with all its tensors, on the shared memory of `lent`."""
        self.guard(storage)
        writes.lend(storage, lent)


def script_constants(module: Any) -> list[torch.Tensor]:
    """The tensors in the code of a TorchScript module. Freezing puts all its weights there."""
    native = vars(module).get("_c")
    methods = map(native._get_method, native._method_names()) if native is not None else ()
    nodes = [node for each in methods for node in each.graph.findAllNodes("prim::Constant")]
    valued = [node for node in nodes if node.hasAttribute("value")]
    return [node.t("value") for node in valued if node.kindOf("value") == "t"]
