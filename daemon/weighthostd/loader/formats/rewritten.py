"""Tensors in another dtype, as for `--dtype`, or with other strides, than their file has.

Their bytes are computed from the file's as they are read.
"""

import dataclasses
import functools
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._protocol.names import FLOAT_DTYPES
from weighthost._segments.base import FILL_BYTES
from weighthost._segments.spans import Bytes, read
from weighthost.errors import MismatchError, SourceError
from weighthostd.loader import dtypes
from weighthostd.loader.contents import Contents, Storage, View
from weighthostd.loader.formats import libraries
from weighthostd.loader.formats.checkpoints.shards import parse_json

_SCALE = re.compile(r"scale|absmax|quant_map|zero|SCB")

# A tensor is rearranged whole, in the loader's own memory, which has to stay small.
MAX_REARRANGED_BYTES = 512 << 20

_one_at_a_time = threading.Lock()


def convert(contents: Contents, dtype: str | None) -> Contents:
    """The model's library decides, if a config.json names one. Quantisation scales always stay."""
    if dtype is None:
        return contents
    scales, notes = _scales(contents.views), []
    floats = [v for v in contents.views if v.dtype in FLOAT_DTYPES and v.name not in scales]
    targets = {view.name: dtype for view in floats}
    file = dict(contents.files).get("config.json")
    config = parse_json(file) if file else None
    # No library keeps a tensor wider than float32, and asking takes seconds.
    if dtype != "float32" and (library := libraries.owner(config)):
        try:
            targets |= libraries.dtypes_for(config or {}, floats, dtype)
        except libraries.NoAnswerError as error:
            if any(view.dtype != dtype for view in floats):
                why = f"{library} could not say which tensors this model keeps in float32 ({error})"
                raise SourceError(
                    f"cannot convert it to {dtype}: {render.plain(why)}; install that library "
                    "beside the daemon, or leave --dtype out and pass `dtype=` to from_pretrained"
                ) from None
    views = tuple(converted(view, targets.get(view.name)) for view in contents.views)
    if kept := [v.name for v in views if v.dtype in FLOAT_DTYPES and v.dtype != dtype]:
        notes.append(f"not made {dtype}, since the model needs them wider: {render.some(kept, 4)}")
    notes = [*contents.notes, *map(render.plain, notes)]
    return dataclasses.replace(contents, views=views, notes=tuple(notes))


def _scales(views: Sequence[View]) -> set[str]:
    """The tensors that are named like a scale, in a layer that has a quantised weight."""
    quantised = {
        view.name.rpartition(".")[0]
        for view in views
        if len(view.shape) > 1 and re.match(r"u?int(8|16|32)|float[48]", view.dtype)
    }

    def is_scale(name: str) -> bool:
        layer, _, last = name.rpartition(".")
        # bitsandbytes keeps them one level down, as in `weight.absmax`.
        return bool(_SCALE.search(last) and quantised & {layer, layer.removesuffix(".weight")})

    return {view.name for view in views if is_scale(view.name)} if quantised else set()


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
        source = self.source.part(offset // new * old, size // new * old)
        return _Converted(source, self.old, self.new)

    def read_into(self, buffer: memoryview) -> None:
        # In steps, since many threads each hold what they have read and not yet converted.
        for start in range(0, self.size, FILL_BYTES):
            piece = self.part(start, min(FILL_BYTES, self.size - start))
            count = piece.size // dtypes.width(self.new)
            target = torch.frombuffer(buffer[start:], dtype=getattr(torch, self.new), count=count)
            target.copy_(_tensor(piece.source, self.old)[:count])


def converted(view: View, dtype: str | None) -> View:
    """Views of one storage are still that afterwards."""
    if dtype is None or dtype == view.dtype or view.dtype not in FLOAT_DTYPES:
        return view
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
    values = tensor_of(view)
    whole = torch.zeros(dtypes.reach(view.dtype, view.shape, strides, 0), dtype=torch.uint8)
    whole.view(values.dtype).as_strided(view.shape, strides).copy_(values)
    return whole


def tensor_of(view: View) -> Any:
    """A copy in this process's memory."""
    start = view.storage_offset * dtypes.width(view.dtype)
    part = view.storage.span.part(start, dtypes.reach(view.dtype, view.shape, view.strides, 0))
    return _tensor(part, view.dtype).as_strided(view.shape, view.strides)


def _tensor(source: Bytes, dtype: str) -> Any:
    count = source.size // dtypes.width(dtype)
    return torch.frombuffer(read(source), dtype=getattr(torch, dtype), count=count)
