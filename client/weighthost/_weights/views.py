"""Tensors that look into mapped segments, and keep them mapped."""

from __future__ import annotations

import ctypes
import fnmatch
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

from weighthost._common import render, storages
from weighthost._common.torch import torch
from weighthost._protocol.manifest import Manifest, Tensor
from weighthost._rpc.lease import Lease
from weighthost._segments.cuda import Gpu
from weighthost._weights import guard, writes
from weighthost._weights.mapping import Anchor, Mapping
from weighthost.errors import IncompatibleError, UsageError, WeightHostError


def bytes_at(address: int, size: int, gpu: Gpu | None, anchor: object) -> torch.Tensor:
    """Memory that torch did not allocate, as a tensor whose storage keeps `anchor` alive."""
    memory: Any
    if gpu is None:
        memory = (ctypes.c_ubyte * size).from_address(address)
        whole = torch.frombuffer(memory, dtype=torch.uint8)
    else:
        # torch refuses this interface's read-only flag; the mapping enforces it instead.
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        memory = types.SimpleNamespace(__cuda_array_interface__=interface)
        whole = torch.as_tensor(memory, device=torch.device("cuda", gpu.index))
    memory.anchor = anchor
    return whole


# A storage's segment, offset and size. Tensors with the same are views of one storage.
StorageKey = tuple[int, int, int]


class Weights:
    """A manifest's segments, mapped. Closes `lease` once the last view has gone."""

    def __init__(self, lease: Lease, gpu: Gpu | None, private: Iterable[str]) -> None:
        self.device = torch.device(str(gpu or "cpu"))
        self.gpu = gpu
        self._anchor = Anchor()
        self.mapping = Mapping(lease, gpu, self._anchor)
        self.gpus = self.mapping.gpus
        self._mapped: list[torch.UntypedStorage] = []
        # By dtype and segment. `new_empty` is quicker than naming a dtype and device again.
        self._empties: dict[tuple[str, int], torch.Tensor] = {}
        self._private = self.matching(private, "private")
        self._wrap_rest()

    @property
    def lease(self) -> Lease:
        return self.mapping.lease

    @property
    def manifest(self) -> Manifest:
        return self.mapping.lease.manifest

    def _wrap_rest(self) -> None:
        del self._mapped[len(self.mapping.regions) :]
        self._empties.clear()
        for region in self.mapping.regions[len(self._mapped) :]:
            segment = self.manifest.segments[region.segment]
            gpu = self.mapping.kind(segment).gpu
            whole = bytes_at(region.address, segment.size, gpu, self._anchor)
            self._mapped.append(whole.untyped_storage())

    def swap(
        self, new: Lease, together: Callable[[Callable[[], None]], object] = operator.call
    ) -> None:
        """Move to a version that fits the mapping, at the same addresses, and close the old lease.

        Private copies get the new values too. No other thread may use the weights meanwhile.
        `together` runs a step on all ranks, and raises if it has failed on any. After a failure
        the old version is there, and `new` is still the caller's to close.
        """
        old = self.lease
        try:
            together(lambda: self._show(new))
        except WeightHostError:
            if self.lease is new:
                self._show(old)
            raise
        new.inherit_notices(old)
        old.close()

    def _show(self, new: Lease) -> None:
        """Swap, and leave the old lease open. After a failure, nothing has changed."""
        self.synchronize()
        self.mapping.show(new)
        self._wrap_rest()
        has_copied = False
        for storage in self.mapping.borrowers.copy():
            loan = writes.loan_of(storage)
            if loan and loan.mapping is self.mapping and loan.address != storage.data_ptr():
                storage.copy_(self.storage(loan.index))
                has_copied = True
        if has_copied:
            self.synchronize()  # The next call may come on another stream.

    def synchronize(self) -> None:
        for gpu in self.gpus:
            gpu.synchronize()

    @property
    def is_split(self) -> bool:
        """Whether these are the pieces of a module that lies on several devices."""
        return len(self.lease.pieces) > 1

    def device_of(self, index: int) -> torch.device:
        return self._mapped[self.manifest.tensors[index].segment].device

    def device_for(self, name: str) -> torch.device:
        """Where a module's tensor belongs that is not hosted: beside the nearest one that is."""
        if not self.is_split:
            return self.device
        while "." in name:
            name = name.rpartition(".")[0]
            for index, tensor in enumerate(self.manifest.tensors):
                if tensor.name.startswith(f"{name}."):
                    return self.device_of(index)
        return self.device

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.manifest.segments)

    def storage_key(self, index: int) -> StorageKey:
        entry = self.manifest.tensors[index]
        return entry.segment, entry.offset, entry.nbytes

    def matching(self, patterns: Iterable[str], option: str) -> set[StorageKey]:
        keys: set[StorageKey] = set()
        for pattern in patterns:
            names = [tensor.name for tensor in self.manifest.tensors]
            found = [at for at, name in enumerate(names) if fnmatch.fnmatchcase(name, pattern)]
            if not found:
                raise UsageError(
                    f"{option}={pattern!r} matches no tensor of {self.lease.model.name}, which "
                    f"has {render.plain(render.some(names, 4))}"
                )
            keys.update(map(self.storage_key, found))
        return keys

    def is_private(self, index: int) -> bool:
        """Whether the program asked for a private copy of the tensor."""
        return bool(self._private) and self.storage_key(index) in self._private

    def is_like(self, index: int, tensor: torch.Tensor) -> bool:
        """Whether the tensor lies in its storage as hosted tensor `index` does, on that device."""
        entry = self.manifest.tensors[index]
        hosted = entry.nbytes, entry.storage_offset, entry.shape, entry.strides, _dtype(entry)
        form = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        is_there = tensor.device == self.device_of(index)
        return is_there and (tensor.untyped_storage().nbytes(), *form) == hosted

    def storage(self, index: int) -> torch.UntypedStorage:
        """A tensor's bytes, for code that is known not to write them."""
        # A storage of its own keeps torch.save and deepcopy from taking the whole segment.
        segment, offset, size = self.storage_key(index)
        return self._mapped[segment][offset : offset + size]  # type: ignore[no-any-return]

    def lend(self, index: int, memory: torch.UntypedStorage | None = None) -> torch.UntypedStorage:
        """A tensor's storage, which becomes the process's own when it is written.

        It lies in the first mapping, or in `memory`, a further mapping of the same bytes.
        """
        self.mapping.open_to_peers()
        storage = storages.resizable(self.storage(index) if memory is None else memory)
        writes.Loan(self.mapping, index, storage.data_ptr()).put_on(storage)
        return storage

    def clone(self, index: int) -> torch.UntypedStorage:
        """A copy of a tensor's storage, which has no guard, and which any kernel may write."""
        hosted = self.storage(index)
        clone: torch.UntypedStorage = hosted.clone()
        loan = writes.Loan(self.mapping, index, hosted.data_ptr(), copied_to=clone.data_ptr())
        loan.put_on(clone)
        return clone

    def view(self, index: int, storage: torch.UntypedStorage | None = None) -> torch.Tensor:
        """The manifest's tensor `index`, in the shared memory or in a copy of its storage."""
        entry = self.manifest.tensors[index]
        if storage is None:
            storage = self.lend(index)
        form = entry.storage_offset, entry.shape, entry.strides
        if guard.is_watched(storage):
            return guard.tensor_on(storage, _dtype(entry), *form)
        key = entry.dtype, entry.segment
        if (empty := self._empties.get(key)) is None:
            empty = self._empties[key] = torch.empty(0, dtype=_dtype(entry), device=storage.device)
        return empty.new_empty(0).set_(storage, *form)

    def map_again(self, segment: int) -> torch.UntypedStorage:
        """A host segment at further addresses, where a write reaches no other view."""
        region, size = self.mapping.map_again(segment), self.manifest.segments[segment].size
        return bytes_at(region.address, size, None, (region, self._anchor)).untyped_storage()

    def copies(self) -> PrivateTensors:
        return PrivateTensors(self)


def _dtype(entry: Tensor) -> torch.dtype:
    dtype = getattr(torch, entry.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise IncompatibleError(
            f"{render.plain(entry.name)} is {entry.dtype}, which torch {torch.__version__} "
            "lacks; upgrade torch"
        )
    return dtype


class PrivateTensors:
    """One user's hosted tensors, whose writes reach no other user's. Views share one storage."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._segments: dict[int, Any] = {}
        self._storages: dict[StorageKey, torch.UntypedStorage] = {}

    def view(self, index: int, *, unguarded: bool = False) -> torch.Tensor:
        """With `unguarded`, even a raw pointer may write the tensor."""
        return self._weights.view(index, self.storage(index, unguarded=unguarded))

    def adopt(
        self, index: int, storage: torch.UntypedStorage, *, keeps_writes: bool = True
    ) -> None:
        """Make an existing storage, with all its tensors, this user's storage of tensor `index`.

        With `keeps_writes`, a storage that has been written stays as it is.
        """
        key = self._weights.storage_key(index)
        if self._storages.get(key) is storage or (keeps_writes and writes.is_written(storage)):
            return
        self._storages.pop(key, None)
        writes.lend(storage, self.storage(index))
        self._storages[key] = storage

    def storage(self, index: int, *, unguarded: bool = False) -> torch.UntypedStorage:
        weights = self._weights
        segment, offset, size = key = weights.storage_key(index)
        if key in self._storages and not writes.has_left(self._storages[key]):
            return self._storages[key]
        if not guard.is_needed(weights.device_of(index)):
            if segment not in self._segments:
                self._segments[segment] = weights.map_again(segment)
            storage = weights.lend(index, self._segments[segment][offset : offset + size])
        elif unguarded or weights.is_private(index):
            storage = weights.clone(index)
        else:
            storage = weights.lend(index)
        self._storages[key] = storage
        return storage
