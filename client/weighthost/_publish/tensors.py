"""What `publish` is given, as storages and the tensors that look into them, and copying those."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from weighthost import _protocol
from weighthost._common import render
from weighthost._common.storages import exchange
from weighthost._common.torch import torch
from weighthost._eager.slots import extras_of, fully_sharded, slots_of
from weighthost._eager.tensors import has_own_memory, inner, is_distributed
from weighthost._protocol import updates
from weighthost._protocol.manifest import Manifest
from weighthost._protocol.messages import ConfigurationFile
from weighthost._protocol.names import bare_keys
from weighthost._segments import cuda, hashing, layout
from weighthost._segments.base import FILL_BYTES, GpuSegment, WritableSegment
from weighthost._segments.cuda import Gpu
from weighthost._segments.layout import Plan
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.spans import Mapped
from weighthost._weights.views import bytes_at
from weighthost.errors import UsageError

# Keeps each view of a storage as aligned as it was, when the storage's unused start is cut off.
_KEPT_ALIGNMENT = 16

# Comparing on a GPU takes as much memory again, so it goes in steps.
_COMPARED_BYTES = 64 << 20

Named = list[tuple[str, "torch.Tensor"]]


class Storage:
    """The part of one of torch's storages that the published tensors look into."""

    __slots__ = ("address", "memory", "on_host", "size", "start", "where")

    def __init__(self, tensor: torch.Tensor, start: int, end: int, on_host: bool) -> None:
        self.memory = tensor.untyped_storage()
        self.address = self.memory.data_ptr()
        self.where = tensor.get_device()  # -1 for the CPU
        self.start, self.size, self.on_host = start, end - start, on_host

    def widen(self, other: Storage) -> None:
        end = max(self.start + self.size, other.start + other.size)
        self.start = min(self.start, other.start)
        self.size = end - self.start

    def contents(self) -> torch.Tensor:
        empty = torch.empty(0, dtype=torch.uint8, device=self.memory.device)
        return empty.set_(self.memory, self.start, (self.size,), (1,))

    def equals(self, other: torch.Tensor) -> bool:
        """Whether these are the storage's bytes."""
        ours, theirs = self.contents().split(_COMPARED_BYTES), other.split(_COMPARED_BYTES)
        return self.size == len(other) and all(
            torch.equal(words(left).to(right.device), words(right))
            for left, right in zip(ours, theirs, strict=True)
        )

    def move_to(self, memory: torch.UntypedStorage) -> None:
        """Exchange a whole storage's memory for a copy. All its tensors follow."""
        exchange(self.memory, memory)
        self.address = self.memory.data_ptr()
        self.where = -1 if self.memory.device.type == "cpu" else self.memory.device.index


def words(data: torch.Tensor) -> torch.Tensor:
    """Bytes as wider integers, where their number allows, since torch reads those faster."""
    return data if len(data) % 8 or data.storage_offset() % 8 else data.view(torch.int64)


Item = layout.Item[Storage]


def fill(plans: Sequence[Plan[Storage]], empty: Iterable[WritableSegment]) -> list[WritableSegment]:
    """On a GPU the copies are only queued, and run while the next `empty` segment is made."""
    filled = []
    for plan, writable in zip(plans, empty, strict=True):
        if isinstance(writable, GpuSegment):
            _gather(writable.gpu, writable.address, plan.storages)
        else:
            for storage, offset in plan.storages.items():
                contents = storage.contents()
                for start in range(0, storage.size, FILL_BYTES):
                    part = contents[start : start + FILL_BYTES]
                    writable.fill(offset + start, len(part), functools.partial(_read, part))
        filled.append(writable)
    return filled


def _gather(gpu: Gpu, address: int, offsets: Mapping[Storage, int]) -> None:
    """Queue copies into GPU memory, on the current stream, and so after the weights' writers."""
    stream = torch.cuda.current_stream(gpu.index).cuda_stream
    with gpu.current():
        for storage, offset in offsets.items():
            if storage.size and storage.where == gpu.index:
                # A fifth of the time that slicing two tensors and copy_ take.
                source = storage.address + storage.start
                cuda.call("cuMemcpyDtoDAsync_v2", address + offset, source, storage.size, stream)
            elif storage.size:
                bytes_at(address + offset, storage.size, gpu, None).copy_(storage.contents())


def _state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    for each in fully_sharded(module):
        each.reshard()  # As `state_dict` does. A forward pass leaves some parameters whole.
    state = {name: slot.tensor for slot in slots_of(module) for name in slot.places}
    further = [each for each in extras_of(module) if each.value is not None]
    if others := [each.name for each in further if not each.can_be_hosted]:
        raise UsageError(
            "only parameters, buffers and extra state that is a tensor can be published, and the "
            f"module also has {render.some(others, 4)}; publish a dict without those"
        )
    return state | {each.name: each.value for each in further}


def tensors_of(source: object) -> Named:
    if isinstance(source, torch.nn.Module):
        source = _state_of(source)
    if not isinstance(source, Mapping):
        raise UsageError(f"expected a module or a state_dict, got {type(source).__name__}")
    if not 0 < len(source) <= _protocol.MAX_TENSORS:
        raise UsageError(f"{len(source)} tensors: publish from 1 to {_protocol.MAX_TENSORS}")
    source = {name: each for key, value in source.items() for name, each in inner(key, value)}
    strided = torch.strided
    for key, value in source.items():
        if not (isinstance(key, str) and has_own_memory(value)):
            raise UsageError(f"{key!r} is of type {type(value).__name__}; publish plain tensors")
        if value.is_meta or value.is_quantized or value.is_nested or value.layout != strided:
            raise UsageError(f"{key} is sparse, quantised or on the meta device; leave it out")
    named = ((name, source[key]) for key, name in bare_keys(source).items())
    return [
        (name, each.resolve_conj().resolve_neg() if each.is_conj() or each.is_neg() else each)
        for name, each in named
    ]


def has_local_parts(source: Any) -> bool:
    """Whether any of a module's or a dict's tensors is a DTensor."""
    if "torch.distributed.tensor" not in sys.modules:
        return False
    if isinstance(source, torch.nn.Module):
        return any(map(is_distributed, (*source.parameters(), *source.buffers())))
    return any(map(is_distributed, source.values()))


def weights_of(source: object, named: Named) -> Named:
    """The tensors that say where a model lies. A counter on the CPU does not make it split."""
    if not isinstance(source, torch.nn.Module):
        # In a dict, nothing tells a weight on the CPU from a buffer or a random state.
        return [(name, tensor) for name, tensor in named if not tensor.is_cpu]
    is_mixed = len({tensor.get_device() for _, tensor in named}) > 1
    buffers = set(map(id, source.buffers())) if is_mixed else ()
    return [
        (name, tensor)
        for name, tensor in named
        if tensor.dim() and id(tensor) not in buffers and not name.endswith("_extra_state")
    ]


def without_spares(tensors: Named, source: object, package: Manifest) -> Named:
    """Leave out a module's non-persistent buffers that the package lacks, but has a copy of.

    transformers keeps such a copy of its rotary table, which a call never reads.
    """
    if not isinstance(source, torch.nn.Module):
        return tensors
    listed = set(bare_keys(tensor.name for tensor in package.tensors).values())
    ids = {id(slot.tensor) for slot in slots_of(source) if not slot.persistent}
    buffers = {name: tensor for name, tensor in tensors if id(tensor) in ids}
    spare = {
        name
        for name in buffers.keys() - listed
        if any(_are_equal(buffers[name], buffers[used]) for used in buffers.keys() & listed)
    }
    return [(name, tensor) for name, tensor in tensors if name not in spare]


def _are_equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    return (left.dtype, left.device) == (right.dtype, right.device) and left.equal(right)


def items_of(
    tensors: Named, on_host: frozenset[int] = frozenset(), *, whole: bool = False
) -> list[Item]:
    """Views of one storage get one Storage. `on_host` indexes the tensors that stay on the CPU.

    With `whole`, a Storage also has the bytes into which none of these tensors looks.
    """
    known: dict[object, Storage] = {}
    found = []
    for index, (name, tensor) in enumerate(tensors):
        shape, strides, width = tuple(tensor.shape), tensor.stride(), tensor.itemsize
        first = int(tensor.storage_offset()) * width
        if 0 in shape:
            storage, first = Storage(tensor, 0, 0, index in on_host), 0
        else:
            reach = (sum(map(operator.mul, shape, strides)) - sum(strides) + 1) * width
            own = Storage(tensor, first - first % _KEPT_ALIGNMENT, first + reach, index in on_host)
            key: object = own.address, own.memory.nbytes(), own.on_host
            if whole:
                key, own.start, own.size = own.memory, 0, own.memory.nbytes()
            storage = known.setdefault(key, own)
            if storage is not own:
                storage.widen(own)
        found.append((name, storage, _name_of(tensor.dtype), shape, strides, first, width))
    # Only now is each storage's start known, since a later view may have widened it.
    return [
        layout.Item(name, storage, dtype, shape, strides, (first - storage.start) // width)
        for name, storage, dtype, shape, strides, first, width in found
    ]


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def for_package(
    name: str, tensors: Named, package: Manifest, reusable: ReusableParts
) -> list[Item]:
    """An item for each of the package's tensors, laid out as its code reads them."""
    given = dict(tensors)
    offered = {
        key: updates.Offered(_name_of(t.dtype), tuple(t.shape), (t.data_ptr(), t.shape, t.stride()))
        for key, t in given.items()
    }
    fitted = []
    for entry, key in zip(package.tensors, updates.match(name, package, offered), strict=True):
        if key is None:
            whole = as_tensor(reusable.mapped(package.segments[entry.segment].descriptor))
            own = whole[entry.offset : entry.offset + entry.nbytes].clone()
            if own.is_cuda:
                torch.cuda.current_stream(own.device).synchronize()  # Before it is unmapped.
            tensor = own.new_empty(0, dtype=getattr(torch, entry.dtype))
            tensor.set_(own.untyped_storage(), entry.storage_offset, entry.shape, entry.strides)
        else:
            tensor = given[key].detach()
            misaligned = int(tensor.storage_offset()) * tensor.itemsize % _KEPT_ALIGNMENT
            if tensor.stride() != entry.strides or misaligned:
                tensor = tensor.new_empty_strided(entry.shape, entry.strides).copy_(tensor)
        fitted.append((entry.name, tensor))
    kinds = [package.segments[entry.segment].kind for entry in package.tensors]
    return items_of(fitted, frozenset(at for at, kind in enumerate(kinds) if kind == "memfd"))


def as_tensor(mapped: Mapped) -> torch.Tensor:
    return bytes_at(mapped.address, mapped.size, mapped.kind.gpu, None)


def prefix_hashes(items: list[Item], gpu: Gpu | None) -> dict[Storage, bytes]:
    storages = [each for each in dict.fromkeys(item.storage for item in items) if each.size]
    there = [each for each in storages if gpu and each.where == gpu.index]
    starts = _starts_on(gpu, there) if gpu and there else {}
    for each in storages:
        if each not in starts:
            starts[each] = bytearray(min(each.size, hashing.PREFIX_BYTES))
            _read(each.contents()[: hashing.PREFIX_BYTES], starts[each])
    return {each: hashing.prefix_hash(each.size, starts[each]) for each in storages}


def _starts_on(gpu: Gpu, storages: list[Storage]) -> dict[Storage, bytearray]:
    """Gathered on the GPU and read in one piece, since each read has to wait for it."""
    step = hashing.PREFIX_BYTES
    long = [each for each in storages if each.size >= step]
    short = [each for each in storages if each.size < step]
    rows = torch.empty((len(storages), step), dtype=torch.uint8, device=str(gpu))
    if long:
        # One kernel in place of a copy each: of all that lies between them, it reads their starts.
        addresses = [each.address + each.start for each in long]
        lowest = min(addresses)
        between = bytes_at(lowest, max(addresses) + step - lowest, gpu, None)
        offsets = torch.tensor([each - lowest for each in addresses], device=rows.device)
        rows[: len(long)] = between.unfold(0, step, 1)[offsets]
    _gather(gpu, rows.data_ptr(), {each: at * step for at, each in enumerate(short, len(long))})
    data = bytearray(rows.nbytes)
    _read(rows.flatten(), data)
    return {
        each: data[at * step : at * step + min(each.size, step)]
        for at, each in enumerate(long + short)
    }


def _read(source: torch.Tensor, target: bytearray | memoryview) -> None:
    torch.frombuffer(target, dtype=torch.uint8).copy_(source)


def configuration_of(source: Any) -> list[ConfigurationFile]:
    parts = {
        f"{part}.json": getattr(source, part, None) for part in ("config", "generation_config")
    }
    return [
        ConfigurationFile(file, part.to_json_string().encode())
        for file, part in parts.items()
        if part is not None and hasattr(part, "to_json_string")
    ]
