"""The safetensors format: a length, a JSON header, and the tensors' bytes with no gaps.

Parsed here because the `safetensors` library does not tell where in the file a tensor lies.
"""

import dataclasses
import json
from typing import Any

from weighthost._common import render
from weighthost._protocol import MAX_HEADER_BYTES, MAX_TENSORS
from weighthost._segments.spans import Span
from weighthost._source.folders import ONE_RANK
from weighthost.errors import SourceError
from weighthostd.loader import dtypes
from weighthostd.loader.contents import Contents, Storage, View

_LENGTH_BYTES = 8
# Keys of the metadata whose values, "pt" and "1.0", only look like a tensor's name.
_STAMPS = ("format", "DCP_VERSION")

DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read(file: Span) -> Contents:
    views, offsets = read_chunks(file)
    if any(map(any, offsets.values())):
        raise SourceError(f"it {ONE_RANK}")
    return Contents("safetensors", tuple(views.values()))


def header_of(file: Span) -> Span:
    length = int.from_bytes(file.part(0, _LENGTH_BYTES).read(), "little")
    if length > MAX_HEADER_BYTES:
        limit = render.size(MAX_HEADER_BYTES)
        raise SourceError(f"its header of {render.size(length)} is over the limit of {limit}")
    return file.part(_LENGTH_BYTES, length)


def read_chunks(file: Span) -> tuple[dict[str, View], dict[str, tuple[int, ...]]]:
    """The tensors and, if torch.distributed.checkpoint wrote them, their offsets in the whole."""
    text = header_of(file).read()
    if (count := text.count(b'"data_offsets"')) > MAX_TENSORS:
        raise SourceError(f"it has {count} tensors, over the limit of {MAX_TENSORS}")
    try:
        header = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"its header is damaged ({error}); copy it again") from None
    metadata = header.pop("__metadata__", None)
    data = file.part(_LENGTH_BYTES + len(text), file.size - _LENGTH_BYTES - len(text))

    placed = sorted(
        (_view(name, entry, data) for name, entry in header.items()), key=lambda each: each[:2]
    )
    covered, last = 0, "the header"
    for start, end, view in placed:
        if start != covered:
            fault = "overlaps" if start < covered else "leaves a gap after"
            raise SourceError(f"it is damaged: {view.name} {fault} {last}; copy it again")
        covered, last = end, view.name
    if covered != data.size:
        raise SourceError(f"it is damaged: stray bytes follow {last}; copy it again")

    views = {view.name: view for _, _, view in placed}
    metadata = metadata if isinstance(metadata, dict) else {}
    # safetensors.torch.save_model drops one name of a tied pair, and records that here.
    for alias, kept in metadata.items():
        if isinstance(kept, str) and kept in header and alias not in views and alias not in _STAMPS:
            views[alias] = dataclasses.replace(views[kept], name=alias)
    try:
        chunks = json.loads(metadata.get("DCP_SHARDING_INFO", "{}"))
        return views, {name: tuple(chunk["saved_offsets"]) for name, chunk in chunks.items()}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise SourceError("its DCP_SHARDING_INFO is damaged; copy it again") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("it has a name twice")
    return found


def _view(name: str, entry: Any, data: Span) -> tuple[int, int, View]:
    try:
        shape, (start, end) = [*entry["shape"]], entry["data_offsets"]
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            raise SourceError(f"{name} has the dtype {entry['dtype']}, which torch lacks")
        if not all(type(number) is int for number in (*shape, start, end)):
            raise ValueError("a number is not an integer")
        if dtype == "float4_e2m1fn_x2":
            # The file counts values, and torch counts pairs of them.
            shape[-1], odd = divmod(shape[-1], 2)
            if odd:
                raise ValueError("its last dimension is odd")
        strides = dtypes.contiguous(shape)
        size = dtypes.reach(dtype, shape, strides, 0)
    except (LookupError, TypeError, ValueError) as error:
        raise SourceError(f"its entry for {name} is damaged ({error}); copy it again") from None
    if not 0 <= start <= end <= data.size:
        raise SourceError(
            f"it is cut off or damaged: {name} lies at {start} to {end}, outside its "
            f"{data.size} bytes of data; copy it again"
        )
    if end - start != size:
        raise SourceError(f"it is damaged: {name} has {end - start} bytes, but needs {size}")
    return start, end, View(name, Storage(data.part(start, size)), dtype, tuple(shape), strides)
