"""Where each storage goes: a version keeps its name's layout, and reuses equal bytes. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from weighthost._protocol.manifest import HASH_ENTRY, Manifest, Part, Tensor
from weighthost._protocol.record import record
from weighthost._segments.base import round_up

# Few enough segments to attach quickly, small enough to be the unit in which memory is freed.
SEGMENT_BYTES = 1 << 30

# What torch's CUDA allocator gives. Libraries choose kernels by a pointer's alignment.
ALIGNMENT = 512

# As many of the largest storages' prefix hashes as fit a request.
MOST_ASKED = 4096

# A reused segment stays in memory whole, so at least this share of it must be wanted.
_WORTHWHILE = 1 / 32

# Constant tensors often begin alike. This bounds the comparisons for one storage.
_MOST_TRIES = 8

# A gap of this size in a segment is only the rounding of a GPU's allocations.
_SLACK_BYTES = 2 << 20


class Placeable(Hashable, Protocol):
    @property
    def size(self) -> int: ...
    @property
    def on_host(self) -> bool: ...


S = TypeVar("S", bound=Placeable)

# Whether a storage's bytes are those at this offset in the offered part with this index.
Equal = Callable[[S, int, int], bool]


@record
class Item(Generic[S]):
    """A tensor that has no place yet."""

    name: str
    storage: S
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage_offset: int = 0


@dataclass
class Plan(Generic[S]):
    """One segment: its storages, by offset. `reused` is a part that already holds them."""

    on_host: bool
    size: int = 0
    storages: dict[S, int] = field(default_factory=dict)
    reused: int | None = None


def lay_out(storages: Iterable[S], segment_bytes: int = SEGMENT_BYTES) -> list[Plan[S]]:
    """Segments are cut between storages, so only one with a single storage is ever larger."""
    plans: list[Plan[S]] = []
    current: dict[bool, Plan[S]] = {}
    for storage in dict.fromkeys(storages):
        plan = current.get(storage.on_host)
        size = round_up(storage.size, ALIGNMENT)
        if plan is None or (plan.size and size and plan.size + size > segment_bytes):
            plan = current[storage.on_host] = Plan(storage.on_host)
            plans.append(plan)
        plan.storages[storage] = plan.size if size else 0
        plan.size += size
    return plans


def _places(plans: Iterable[Plan[S]]) -> dict[S, tuple[int, int]]:
    """Each storage's segment and offset."""
    return {
        storage: (index, offset)
        for index, plan in enumerate(plans)
        for storage, offset in plan.storages.items()
    }


def wanted(hashes: Mapping[S, bytes]) -> bytes:
    largest = sorted(hashes, key=lambda storage: -storage.size)[:MOST_ASKED]
    return b"".join(hashes[storage] for storage in largest)


def pack_hashes(plan: Plan[S], hashes: Mapping[S, bytes]) -> bytes:
    return b"".join(HASH_ENTRY.pack(hashes[s], at) for s, at in plan.storages.items() if s.size)


def in_order_of(current: Manifest | None, items: Sequence[Item[S]]) -> list[Item[S]]:
    """The current version's tensors first, so that a client's indices stay right."""
    order = {tensor.name: at for at, tensor in enumerate(current.tensors if current else ())}
    return sorted(items, key=lambda item: order.get(item.name, len(order)))


def arrange(
    items: Sequence[Item[S]],
    current: Manifest | None,
    offered: Sequence[Part],
    kind: str,
    hashes: Mapping[S, bytes],
    equal: Equal[S],
) -> tuple[list[Plan[S]], tuple[Tensor, ...]]:
    """The segments, some of them reused, and each item's entry in the manifest."""
    plans = _kept_layout(current, items) if current else []
    # Any client can write ipc segments. And a hash may cost a request to object storage.
    may_share = bool(offered) and kind != "ipc"
    if may_share:
        _reuse_whole(plans, offered, kind, hashes, equal)
    if _is_wasteful(plans):
        plans = []
    kept = current.tensors if current and plans else ()
    if may_share and not plans:
        plans = _reuse_tensors(offered, kind, hashes, equal)
    if len(kept) == len(items):
        return plans, kept
    placed = _places(plans)
    plans += lay_out(item.storage for item in items if item.storage not in placed)
    placed = _places(plans)
    sizes = {item.storage: tensor.nbytes for item, tensor in zip(items, kept, strict=False)}
    rest = (
        Tensor(
            item.name,
            *placed[item.storage],
            sizes.get(item.storage, item.storage.size),
            item.dtype,
            item.shape,
            item.strides,
            item.storage_offset,
        )
        for item in items[len(kept) :]
    )
    return plans, (*kept, *rest)


def _kept_layout(current: Manifest, items: Sequence[Item[S]]) -> list[Plan[S]]:
    """The current segments, if the first items can take its tensors' places. Otherwise none."""
    if len(items) < len(current.tensors):
        return []
    plans: list[Plan[S]] = [Plan(each.kind == "memfd", each.size) for each in current.segments]
    homes: dict[S, tuple[int, int]] = {}
    tenants: dict[tuple[int, int], S] = {}
    for item, tensor in zip(items, current.tensors, strict=False):
        storage, home = item.storage, (tensor.segment, tensor.offset)
        if (
            _form(item) != _form(tensor)
            or storage.size > tensor.nbytes
            or homes.setdefault(storage, home) != home
            or (storage.size and tenants.setdefault(home, storage) != storage)
            or (current.gpu_uuid and storage.on_host != plans[tensor.segment].on_host)
        ):
            return []
        plans[tensor.segment].storages[storage] = tensor.offset
    return plans


def _is_wasteful(plans: Sequence[Plan[S]]) -> bool:
    """Whether the gaps in new segments outweigh the tensors, as in a far larger model's layout."""
    total = sum(storage.size for plan in plans for storage in plan.storages)
    new = (plan for plan in plans if plan.reused is None)
    return sum(p.size - sum(each.size for each in p.storages) - _SLACK_BYTES for p in new) > total


def _form(tensor: Item[S] | Tensor) -> object:
    return tensor.name, tensor.dtype, tensor.shape, tensor.strides, tensor.storage_offset


def _reuse_whole(
    plans: Iterable[Plan[S]],
    offered: Sequence[Part],
    kind: str,
    hashes: Mapping[S, bytes],
    equal: Equal[S],
) -> None:
    unused = {
        index: set(HASH_ENTRY.iter_unpack(part.samples)) for index, part in enumerate(offered)
    }
    for plan in plans:
        needed = {storage: offset for storage, offset in plan.storages.items() if storage.size}
        for index, entries in unused.items():
            if (
                (offered[index].kind, offered[index].size)
                == ("memfd" if plan.on_host else kind, plan.size)
                and all((hashes[each], offset) in entries for each, offset in needed.items())
                and all(equal(each, index, offset) for each, offset in needed.items())
            ):
                plan.reused = index
                del unused[index]
                break


def _reuse_tensors(
    offered: Sequence[Part], kind: str, hashes: Mapping[S, bytes], equal: Equal[S]
) -> list[Plan[S]]:
    on_host = kind == "memfd"
    storages = [storage for storage in hashes if on_host or not storage.on_host]
    sizes = {hashes[storage]: storage.size for storage in storages}
    candidates: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
    for index, part in enumerate(offered):
        entries = HASH_ENTRY.iter_unpack(part.samples)
        likely = [(each, at) for each, at in entries if each in sizes and part.kind == kind]
        if sum(sizes[each] for each, _ in likely) >= _WORTHWHILE * part.size:
            for each, offset in likely:
                candidates[each].append((index, offset))

    plans: dict[int, Plan[S]] = {}
    found: Counter[int] = Counter()
    for storage in storages:
        homes = candidates.get(hashes[storage], [])
        for index, offset in homes[:_MOST_TRIES]:
            if offset + storage.size <= offered[index].size and equal(storage, index, offset):
                # Two tensors of a model in one place would be taken for tied ones.
                homes.remove((index, offset))
                plan = plans.setdefault(index, Plan(on_host, offered[index].size, reused=index))
                plan.storages[storage] = offset
                found[index] += storage.size
                break
    return [plan for index, plan in plans.items() if found[index] >= _WORTHWHILE * plan.size]
