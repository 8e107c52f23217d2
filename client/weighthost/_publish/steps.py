"""Filling segments one at a time, while the tensors give up their own memory.

After each segment its tensors look into that segment. So memory never holds the model twice, and
the tensors are whole at whatever point the publishing fails.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from weighthost._common import heap
from weighthost._common.torch import torch
from weighthost._publish.tensors import Storage, fill
from weighthost._segments.base import Handle
from weighthost._segments.cuda import Gpu
from weighthost._segments.layout import Plan
from weighthost._segments.memfd import Memfd
from weighthost._segments.vmm import Vmm
from weighthost._weights import release
from weighthost._weights.mapping import Anchor
from weighthost._weights.views import bytes_at

# How far freeing may lag. With the segment being filled, a GPU holds under 2 GiB beyond the model.
_MOST_UNFREED_BYTES = 768 << 20


def fill_in_steps(gpu: Gpu | None, plans: Sequence[Plan[Storage]]) -> Iterator[Handle]:
    if gpu is None:
        yield from (_step(None, plan) for plan in plans)
        return
    gpu.synchronize()  # Another stream may still be writing the tensors, or reading them.
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved(gpu.index) + _MOST_UNFREED_BYTES
    storages = [storage for plan in plans for storage in plan.storages if storage.size]
    done = 0
    try:
        for plan in plans:
            if torch.cuda.memory_reserved(gpu.index) > limit:
                # torch frees a block only whole, and a loader may have put the model in a single
                # block. The remaining tensors then go by way of the host.
                for storage in storages[done:]:
                    if storage.where >= 0:
                        storage.move_to(storage.contents().cpu().untyped_storage())
                torch.cuda.empty_cache()
            yield _step(gpu, plan)
            done += sum(1 for storage in plan.storages if storage.size)
            limit -= plan.size
    finally:
        for storage in storages[done:]:
            if storage.where < 0:
                storage.move_to(storage.contents().to(str(gpu)).untyped_storage())


def _step(gpu: Gpu | None, plan: Plan[Storage]) -> Handle:
    kind, anchor = Vmm(gpu) if gpu else Memfd(), Anchor()
    try:
        # A GPU refuses what it cannot give. The host would kill something instead.
        if not gpu:
            kind.check_room("a segment", plan.size)
        (writable,) = fill([plan], [kind.create(plan.size)])
        if gpu:
            torch.cuda.current_stream(gpu.index).synchronize()
        handle = writable.export()
    except BaseException:
        kind.close()
        raise
    release.when_unreachable(anchor, gpu, kind.close)
    address = writable.address or kind.map(handle)
    whole = bytes_at(address, handle.size, gpu, anchor).untyped_storage()
    for storage, offset in plan.storages.items():
        if storage.size:
            storage.move_to(whole[offset : offset + storage.size])
    heap.trim()
    return handle
