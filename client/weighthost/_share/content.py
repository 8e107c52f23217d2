"""Sharing tensors that a process already has, with the processes that have equal ones."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import TypeVar

from weighthost._common import arguments, render, torch_private
from weighthost._common.torch import torch
from weighthost._eager.aliases import Aliases
from weighthost._eager.binding import Binding
from weighthost._eager.figures import Mark, mark_of
from weighthost._eager.slots import Slot, dense_slots, fully_sharded, weights_of
from weighthost._publish import tensors
from weighthost._publish.tensors import Item
from weighthost._rpc import presence
from weighthost._segments.cuda import Gpu
from weighthost._segments.pages import MappedFiles
from weighthost._share import builds
from weighthost._share.attached_build import Build
from weighthost._share.options import Options
from weighthost._share.private import Reasons, report, warn
from weighthost._transport.address import StrPath
from weighthost._weights import writes
from weighthost._weights.awake import stay_awake
from weighthost._weights.devices import gpu_named
from weighthost.errors import NameConflictError, UsageError

T = TypeVar("T")


@stay_awake()
def share(
    model: T,
    *,
    private: str | list[str] | tuple[str, ...] = (),
    timeout: float | None = None,
    socket: StrPath | None = None,
    label: str | None = None,
) -> T:
    """Put a module's or a pipeline's weights into shared memory, and return the same object.

    >>> model = weighthost.share(load_my_model().cuda())

    Processes whose weights are equal end on one copy. The tensors keep their identity, class and
    device. The copy goes a while after its last client. Tensors whose names match a shell pattern
    in `private` stay this process's own. `timeout` is how long to wait for the daemon to appear.
    """
    options = Options(socket, label, timeout, arguments.patterns("private", private))
    modules = list({id(each): each for each in modules_in(model)}.values())
    if not modules:
        raise UsageError(
            f"share takes a torch.nn.Module, or a pipeline that has one, not {type(model).__name__}"
        )
    found = [weights_of(module, hidden=True) for module in modules]
    if any(map(fully_sharded, modules)):
        raise UsageError(f"this {type(model).__name__} is under FSDP; publish its shards instead")
    if not any(found):
        raise UsageError(
            f"this {type(model).__name__} has no dense tensors with values; load its weights first"
        )
    for module, slots in zip(modules, found, strict=True):
        left = share_slots(module, not_shared(slots), options)
        for reason, sizes in left.items():
            warn(f"{render.some([*sizes], 3)} stay private: {reason}")
    return model


def modules_in(value: object, depth: int = 2) -> Iterator[torch.nn.Module]:
    """The module itself, or those in a pipeline's lists, dicts and objects."""
    if isinstance(value, torch.nn.Module):
        yield value
    elif depth and not isinstance(value, type):
        within = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for each in value if isinstance(value, list | tuple) else within.values():
            yield from modules_in(each, depth - 1)


def intact_marks(slots: Mapping[str, Slot]) -> dict[str, Mark]:
    """The marks of the slots that still have the bytes which they were shared with."""
    files = functools.cache(MappedFiles)
    intact = {}
    for name, slot in slots.items():
        mark = mark_of(slot.tensor)
        if mark is None:
            continue
        storage = slot.tensor.untyped_storage()
        if writes.loan_of(storage):
            is_intact = not writes.is_written(storage)
        else:
            is_intact = files().hold_unwritten(mark.address, storage.nbytes())
        if is_intact:
            intact[name] = mark
    return intact


def not_shared(slots: Mapping[str, Slot]) -> dict[str, Slot]:
    """The slots that are this process's own, and need not be."""
    marks = intact_marks(slots)
    return {n: slot for n, slot in slots.items() if n not in marks and not slot.is_small_gpu_buffer}


def share_slots(module: torch.nn.Module, slots: Mapping[str, Slot], options: Options) -> Reasons:
    """Put these of the module's slots, and their aliases, on one build for each device.

    Reports and returns the slots that have to stay private.
    """
    wanted = {
        n: s.tensor for n, s in slots.items() if s.tensor.numel() and not options.is_private(n)
    }
    if not wanted:
        return {}
    aliases = Aliases([*wanted.values(), *(slot.tensor for slot in dense_slots(module).values())])
    left: Reasons = {}
    by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
    for name, tensor in wanted.items():
        if reason := aliases.obstacle(tensor.untyped_storage()):
            left.setdefault(reason, {})[name] = tensor.nbytes
        else:
            by_device.setdefault(tensor.device, {})[name] = tensor
    taken = [
        _take_equal(builds.stem_of(module), own, gpu_named("the model", device), options)
        for device, own in by_device.items()
    ]
    for build in taken:
        build.finish(module, reported={name for sizes in left.values() for name in sizes})
    if left:
        presence.register(options)
        report(module, left)
    return left


def _take_equal(
    stem: str, own: Mapping[str, torch.Tensor], gpu: Gpu | None, options: Options
) -> Build:
    if gpu:
        gpu.synchronize()  # Another stream may still be writing the tensors.
    build = builds.get_or_build(
        builds.Key(stem, gpu, _checksums(_items(own), gpu), sum(t.nbytes for t in own.values())),
        lambda: builds.Made(own),
        options,
        is_equal=lambda hosted: _are_equal(_items(own), hosted.binding),
    )
    if build is None:
        raise NameConflictError(
            f"other weights are hosted under each of the names for this {stem}, which begin with "
            f"{stem}-; unload those"
        )
    build.take(own)
    return build


def _items(named: Mapping[str, torch.Tensor]) -> list[Item]:
    with torch_private.no_torch_function():
        return tensors.items_of(list(named.items()), whole=True)


def _form(item: Item) -> object:
    return item.name, item.dtype, item.shape, item.strides, item.storage_offset, item.storage.size


def _checksums(items: list[Item], gpu: Gpu | None) -> object:
    """A quick, weak summary of the tensors. It only picks a name: the bytes are then compared."""
    hashes = tensors.prefix_hashes(items, gpu)
    contents = (storage.contents() for storage in hashes)
    sums = torch.stack([tensors.words(each[: len(each) // 8 * 8]).sum() for each in contents])
    return [*map(_form, items)], [each.hex() for each in hashes.values()], sums.tolist()


def _are_equal(items: list[Item], binding: Binding) -> bool:
    if binding.indices.keys() != {item.name for item in items}:
        return False
    hosted = _items({each.name: binding.weights.view(binding.indices[each.name]) for each in items})
    pairs = {(ours.storage, theirs.storage) for ours, theirs in zip(items, hosted, strict=True)}
    return [*map(_form, items)] == [*map(_form, hosted)] and all(
        ours.equals(theirs.contents()) for ours, theirs in pairs
    )
