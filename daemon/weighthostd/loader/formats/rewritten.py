"""Bytes that are computed from a file's as they are read: another dtype, or other strides."""

import dataclasses
import functools
import threading
from dataclasses import dataclass
from typing import Any

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._protocol.names import FLOAT_DTYPES
from weighthost._segments.base import FILL_BYTES
from weighthost._segments.spans import Bytes, read
from weighthost.errors import MismatchError
from weighthostd.loader import dtypes
from weighthostd.loader.contents import Storage, View

# A tensor is rearranged whole, in the loader's own memory, which has to stay small.
MAX_REARRANGED_BYTES = 512 << 20

_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class _Converted:
    source: Bytes
    old: str
    new: str

    @property
    def size(self) -> int:
        return self.source.size // dtypes.width(self.old) * dtypes.width(self.new)

    def part(self, offset: int, size: int) -> "_Converted":
        old, new = dtypes.width(self.old), dtypes.width(self.new)
        return _Converted(
            self.source.part(offset // new * old, size // new * old), self.old, self.new
        )

    def read_into(self, buffer: memoryview) -> None:
        # In steps, since many threads each hold what they have read and not yet converted.
        for start in range(0, self.size, FILL_BYTES):
            piece = self.part(start, min(FILL_BYTES, self.size - start))
            count = piece.size // dtypes.width(self.new)
            target = torch.frombuffer(buffer[start:], dtype=getattr(torch, self.new), count=count)
            target.copy_(_tensor(piece.source, self.old)[:count])


def converted(view: View, dtype: str | None) -> View:
    """Views of one storage are still that afterwards."""
    if dtype in (None, view.dtype) or view.dtype not in FLOAT_DTYPES:
        return view
    assert dtype is not None
    storage = Storage(_Converted(view.storage.span, view.dtype, dtype), view.storage.on_host)
    return dataclasses.replace(view, storage=storage, dtype=dtype)


@dataclass(frozen=True)
class _Rearranged:
    view: View
    strides: tuple[int, ...]
    offset: int
    size: int

    def part(self, offset: int, size: int) -> Bytes:
        return dataclasses.replace(self, offset=self.offset + offset, size=size)

    def read_into(self, buffer: memoryview) -> None:
        with _one_at_a_time:
            whole = _rearrange(self.view, self.strides)
        target = torch.frombuffer(buffer, dtype=torch.uint8, count=self.size)
        target.copy_(whole[self.offset : self.offset + self.size])


def rearranged(view: View, strides: tuple[int, ...]) -> View:
    """The same values with these strides, at the start of a storage of their own."""
    size = dtypes.reach(view.dtype, view.shape, strides, 0)
    if max(size, view.storage.size) > MAX_REARRANGED_BYTES:
        raise MismatchError(
            f"{view.name} has the strides {list(view.strides)}, the package needs {list(strides)}, "
            f"and it is over the limit of {render.size(MAX_REARRANGED_BYTES)} for rearranging; "
            "save it with torch.save, which keeps strides"
        )
    storage = Storage(_Rearranged(view, strides, 0, size), view.storage.on_host)
    return dataclasses.replace(view, storage=storage, strides=strides, storage_offset=0)


@functools.lru_cache(maxsize=1)
def _rearrange(view: View, strides: tuple[int, ...]) -> Any:
    values = _tensor(view.storage.span, view.dtype)
    values = values.as_strided(view.shape, view.strides, view.storage_offset)
    whole = torch.zeros(dtypes.reach(view.dtype, view.shape, strides, 0), dtype=torch.uint8)
    whole.view(values.dtype).as_strided(view.shape, strides).copy_(values)
    return whole


def _tensor(source: Bytes, dtype: str) -> Any:
    count = source.size // dtypes.width(dtype)
    return torch.frombuffer(read(source), dtype=getattr(torch, dtype), count=count)
