"""A tensor that was saved in chunks, read as one contiguous tensor, a piece at a time."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from weighthost._common.torch import torch
from weighthost._segments.spans import Bytes, read
from weighthostd.loader import dtypes
from weighthostd.loader.contents import Storage, View

Numbers = tuple[int, ...]


def assemble(name: str, shape: Numbers, chunks: Mapping[Numbers, View]) -> View | None:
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
    data = read(chunk.storage.span.part(first, dtypes.reach("uint8", part.shape, strides, 0)))
    part.copy_(torch.frombuffer(data, dtype=torch.uint8).as_strided(part.shape, strides))
