"""Sharing tensors that a process already has, with the processes that have equal ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TypeVar

from weighthost._common import arguments
from weighthost._common.torch import torch
from weighthost._eager.adopt import Leaf, all_leaves_of
from weighthost._eager.figures import Mark, mark_of
from weighthost._eager.slots import fully_sharded
from weighthost._publish import tensors
from weighthost._publish.tensors import Item
from weighthost._segments.cuda import Gpu
from weighthost._segments.pages import MappedFiles
from weighthost._share import builds
from weighthost._share.options import Options
from weighthost._transport.address import StrPath
from weighthost._weights.awake import stay_awake
from weighthost._weights.devices import gpu_named
from weighthost.errors import ModelNotFoundError, NameConflictError, UsageError

T = TypeVar("T")

# Names to try for one checksum. A further one is needed when other weights have that checksum.
_ATTEMPTS = 4

# Of lists, dicts and objects within a pipeline.
_DEPTH = 2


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
    arguments.check(timeout=timeout, socket=socket, label=label)
    options = Options(socket, label, timeout, arguments.patterns("private", private))
    modules = list({id(each): each for each in modules_in(model)}.values())
    if not modules:
        raise UsageError(
            f"share takes a torch.nn.Module, or a pipeline that has one, not {type(model).__name__}"
        )
    found = [all_leaves_of(module) for module in modules]
    if any(map(fully_sharded, modules)):
        raise UsageError(f"this {type(model).__name__} is under FSDP; publish its shards instead")
    if not any(found):
        raise UsageError(
            f"this {type(model).__name__} has no dense tensors with values; load its weights first"
        )
    for module, leaves in zip(modules, found, strict=True):
        share_leaves(module, not_shared(leaves), options)
    return model


def modules_in(value: object, depth: int = _DEPTH) -> Iterator[torch.nn.Module]:
    if isinstance(value, torch.nn.Module):
        yield value
    elif depth and not isinstance(value, type):
        within = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for each in value if isinstance(value, list | tuple) else within.values():
            yield from modules_in(each, depth - 1)


def intact_marks(leaves: Mapping[str, Leaf]) -> dict[str, Mark]:
    """The marks of the leaves that still have the bytes which they were shared with."""
    marks = {name: mark_of(leaf.tensor) for name, leaf in leaves.items()}
    found = {name: mark for name, mark in marks.items() if mark and not mark.written}
    writable = [name for name, mark in found.items() if not mark.read_only]
    pages = MappedFiles() if writable else None
    for name in writable:
        storage = leaves[name].tensor.untyped_storage()
        if pages and not pages.hold_unwritten(storage.data_ptr(), storage.nbytes()):
            del found[name]
    return found


def not_shared(leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """The leaves that are this process's own, and need not be."""
    marks = intact_marks(leaves)
    return {
        name: leaf
        for name, leaf in leaves.items()
        if name not in marks and not (leaf.may_be_written and leaf.tensor.is_cuda)
    }


def by_device(leaves: Mapping[str, Leaf]) -> dict[torch.device, dict[str, Leaf]]:
    groups: dict[torch.device, dict[str, Leaf]] = {}
    for name, leaf in leaves.items():
        if leaf.tensor.numel():
            groups.setdefault(leaf.tensor.device, {})[name] = leaf
    return groups


def share_leaves(module: torch.nn.Module, leaves: Mapping[str, Leaf], options: Options) -> None:
    wanted = {name: leaf for name, leaf in leaves.items() if not options.is_private(name)}
    adoptions = [
        _adopt_equal(builds.stem_of(module), group, gpu_named("the model", device), options)
        for device, group in by_device(wanted).items()
    ]
    for adoption in adoptions:
        adoption.finish(module)


def _adopt_equal(
    stem: str, leaves: Mapping[str, Leaf], gpu: Gpu | None, options: Options
) -> builds.Adoption:
    if gpu:
        gpu.synchronize()  # Another stream may still be writing the tensors.
    key = _checksums(_items(leaves), gpu)
    for attempt in range(_ATTEMPTS):
        name = builds.name_for(stem, gpu, key, attempt)
        # What was hosted may go between the answer and the attach.
        with contextlib.suppress(ModelNotFoundError), builds.build(name, gpu, options) as build:
            if is_builder := build.hosted is None:
                build.publish(leaves)
            adoption = build.attach()
            if is_builder or _are_equal(_items(leaves), adoption):
                adoption.take(leaves)
                return adoption
    raise NameConflictError(
        f"other weights are hosted under each of {_ATTEMPTS} names for this {stem}, such as "
        f"{name}; unload those"
    )


def _items(leaves: Mapping[str, Leaf]) -> list[Item]:
    with torch._C.DisableTorchFunction():
        return tensors.items_of([(name, leaf.tensor) for name, leaf in leaves.items()])


def _form(item: Item) -> object:
    return item.name, item.dtype, item.shape, item.strides, item.storage_offset, item.storage.size


def _checksums(items: list[Item], gpu: Gpu | None) -> object:
    """Quick rather than strong: it only picks a name, and the bytes are then compared."""
    hashes = tensors.prefix_hashes(items, gpu)
    contents = (storage.contents() for storage in hashes)
    sums = torch.stack([tensors.words(each[: len(each) // 8 * 8]).sum() for each in contents])
    return [*map(_form, items)], [each.hex() for each in hashes.values()], sums.tolist()


def _are_equal(items: list[Item], adoption: builds.Adoption) -> bool:
    if adoption.indices.keys() != {item.name for item in items}:
        return False
    weights = adoption.weights
    hosted = tensors.items_of(
        [(each.name, weights.view(adoption.indices[each.name])) for each in items]
    )
    pairs = {(ours.storage, theirs.storage) for ours, theirs in zip(items, hosted, strict=True)}
    return [*map(_form, items)] == [*map(_form, hosted)] and all(
        ours.equals(theirs.contents()) for ours, theirs in pairs
    )
