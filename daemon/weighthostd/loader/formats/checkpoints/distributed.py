"""Folders from `torch.distributed.checkpoint`: an index, and each rank's chunks of each tensor.

Relies on the fields of that package's `Metadata`, and on what lies at a chunk's offset: a
`torch.save` file of that chunk, or a safetensors file of all the chunks that its data file has.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weighthost._common.torch import torch
from weighthost._segments import spans
from weighthost._segments.spans import Bytes, Span
from weighthost.errors import SourceError
from weighthostd.loader import dtypes
from weighthostd.loader.contents import Contents, Storage, View
from weighthostd.loader.formats.checkpoints import nests, safetensors
from weighthostd.loader.formats.checkpoints.nests import Leaf
from weighthostd.loader.formats.checkpoints.pickled import MAX_DEPTH, Pickle, first_pickle, unpickle
from weighthostd.loader.formats.zips import Archive

_CONVERT = "convert it with torch.distributed.checkpoint.format_utils.dcp_to_torch_save"

Numbers = tuple[int, ...]


def read(index: Span, files: Mapping[str, Span], key: str | None) -> Contents:
    try:
        leaves = list(_leaves(unpickle(first_pickle(index)).state, files))
        return nests.pick("torch.distributed.checkpoint", leaves, key)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise SourceError(f"its .metadata is not understood ({error!r:.200}); {_CONVERT}") from None


def _leaves(metadata: Any, files: Mapping[str, Span]) -> Iterator[Leaf]:
    places = defaultdict(list)
    for index, stored in metadata["storage_data"].items():
        places[index.state["fqn"]].append((index.state.get("offset"), stored.state))
    paths = metadata.get("planner_data") or {}
    parse = functools.cache(safetensors.read_chunks)
    for name, entry in metadata["state_dict_metadata"].items():
        path = tuple(paths.get(name, (name,)))
        if not (0 < len(path) <= MAX_DEPTH and all(isinstance(each, str | int) for each in path)):
            raise ValueError("a path is malformed")
        if entry.name.endswith("BytesStorageMetadata"):
            yield Leaf(path)
        else:
            shape = _numbers(entry.state["size"])
            view = functools.partial(_view, name, shape, places[name], files, parse)
            yield Leaf(path, math.prod(shape), view)


def _numbers(size: Any) -> tuple[int, ...]:
    """Those of a torch.Size."""
    numbers = tuple(size.arguments[0])
    dtypes.reach("uint8", numbers, numbers, 0)
    return numbers


def _view(
    saved_name: str,
    shape: Numbers,
    places: Sequence[tuple[Any, Any]],
    files: Mapping[str, Span],
    parse: Callable[[Span], tuple[dict[str, View], dict[str, Numbers]]],
    name: str,
) -> View:
    """`places` has each chunk's offsets in the tensor, and where the chunk is stored."""
    chunks = {}
    for offsets, stored in places:
        if (file := files.get(stored["relative_path"])) is None:
            raise SourceError(f"it lacks its file {stored['relative_path']!r:.200}; copy it again")
        if stored.get("transform_descriptors"):
            raise SourceError(f"{name} is compressed; {_CONVERT}")
        start, at = int(stored["offset"]), _numbers(offsets)
        rest = file.part(start, file.size - start)
        if (magic := rest.part(0, 9).read()).startswith(b"PK\x03\x04"):
            pickled = Pickle.in_archive(Archive(rest.part(0, int(stored["length"]))))
            chunks[at] = pickled.view(name, pickled.value)
            continue
        views, saved_at = parse(rest) if magic.endswith(b"{") else ({}, {})
        # Of a tensor's several chunks in one file, torch writes only the last.
        if saved_name not in views or saved_at.get(saved_name, at) != at:
            raise SourceError(f"a chunk of {name} is damaged or missing; copy or save it again")
        chunks[at] = dataclasses.replace(views[saved_name], name=name)
    whole = _assemble(name, shape, chunks)
    if whole is None:
        raise SourceError(f"the chunks of {name} do not form a grid that covers it; {_CONVERT}")
    return whole


def _assemble(name: str, shape: Numbers, chunks: Mapping[Numbers, View]) -> View | None:
    """`chunks` are by their offsets. None unless they cover the tensor exactly, in a grid."""
    kinds = {chunk.dtype for chunk in chunks.values()}
    ranks = {len(numbers) for at, chunk in chunks.items() for numbers in (at, chunk.shape)}
    if len(kinds) != 1 or ranks != {len(shape)}:
        return None
    filled = {at: chunk for at, chunk in chunks.items() if chunk.size}
    cells = 1
    for axis, length in enumerate(shape):
        stretches = sorted({(at[axis], at[axis] + each.shape[axis]) for at, each in filled.items()})
        starts, ends = [start for start, _ in stretches], [end for _, end in stretches]
        if [*starts, length] != [0, *ends] and 0 not in shape:
            return None
        cells *= len(stretches)
    if cells != len(filled) or (filled and 0 in shape):
        return None
    if len(filled) == 1:
        return next(iter(filled.values()))
    dtype = kinds.pop()
    whole = _Chunked(shape, tuple(filled.items()), dtype, 0, math.prod(shape) * dtypes.width(dtype))
    return View(name, Storage(whole), dtype, shape, dtypes.contiguous(shape))


@dataclass(frozen=True, eq=False)
class _Chunked:
    """A tensor's chunks, read as one contiguous tensor, a piece at a time."""

    shape: Numbers
    chunks: tuple[tuple[Numbers, View], ...]
    dtype: str
    offset: int
    size: int

    def part(self, offset: int, size: int) -> Bytes:
        return dataclasses.replace(self, offset=self.offset + offset, size=size)

    def read_into(self, buffer: memoryview) -> None:
        if not self.size:
            return
        # The bytes of an element are one more dimension, so any dtype and any offset will do.
        width = dtypes.width(self.dtype)
        target, done = torch.frombuffer(buffer, dtype=torch.uint8, count=self.size), 0
        for box in _boxes((*self.shape, width), self.offset, self.offset + self.size):
            lengths = [len(each) for each in box]
            part = target[done : done + math.prod(lengths)].view(lengths)
            done += part.numel()
            for at, chunk in self.chunks:
                _copy(chunk, (*at, 0), box, part)


def _boxes(shape: Numbers, start: int, end: int) -> Iterator[tuple[range, ...]]:
    """The few boxes that make up this stretch of a contiguous tensor, in order."""
    strides = dtypes.contiguous(shape)
    while start < end:
        axis = next(a for a, step in enumerate(strides) if not start % step and start + step <= end)
        at = [start // step % length for step, length in zip(strides, shape, strict=True)]
        count = min(shape[axis] - at[axis], (end - start) // strides[axis])
        lengths = (*[1] * axis, count, *shape[axis + 1 :])
        yield tuple(range(first, first + n) for first, n in zip(at, lengths, strict=True))
        start += count * strides[axis]


def _copy(chunk: View, at: Numbers, box: tuple[range, ...], target: "torch.Tensor") -> None:
    """Copy what `chunk`, which lies `at` these offsets, has of `box`."""
    width = dtypes.width(chunk.dtype)
    strides, first = (*(step * width for step in chunk.strides), 1), chunk.storage_offset * width
    place = []
    for wanted, start, length, step in zip(box, at, (*chunk.shape, width), strides, strict=True):
        low, high = max(wanted.start, start), min(wanted.stop, start + length)
        if low >= high:
            return
        place.append(slice(low - wanted.start, high - wanted.start))
        first += (low - start) * step
    part = target[tuple(place)]
    size = dtypes.reach("uint8", part.shape, strides, 0)
    data = spans.read(chunk.storage.span.part(first, size))
    part.copy_(torch.frombuffer(data, dtype=torch.uint8).as_strided(part.shape, strides))
