"""Small tensors that Inductor writes into the code, where no checkpoint can replace them."""

import enum
import math
import re
import struct
from collections.abc import Iterable

from weighthost._segments.spans import read
from weighthostd.loader import dtypes
from weighthostd.loader.contents import View

# A scalar, or a vector of up to this many elements.
_MOST_INLINED = 8
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")
_PACKED = {"bfloat16": "f", "float16": "e", "float32": "f", "float64": "d", "bool": "?"} | {
    f"{sign}int{bits}": code.upper() if sign else code
    for sign in ("", "u")
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}


class Verdict(enum.Enum):
    SAME = enum.auto()
    OTHER = enum.auto()
    UNKNOWN = enum.auto()


def may_be_inlined(view: View) -> bool:
    # Only training reads a batch norm's count.
    counter = view.name.rpartition(".")[2] == "num_batches_tracked"
    small = len(view.shape) <= 1 and 0 < math.prod(view.shape) <= _MOST_INLINED
    return small and view.dtype in _PACKED and not counter


class Literals:
    """The numbers in a package's sources. A kernel spells a tensor's values once each, in order."""

    def __init__(self, sources: Iterable[str]) -> None:
        numbers = [float(each) for text in sources for each in _NUMBER.findall(text)]
        self._all = set(numbers)
        self._telling = _spelt(filter(_is_telling, numbers))

    def compare(self, view: View) -> Verdict:
        values = _values(view)
        telling = dict.fromkeys(filter(_is_telling, values))
        absent = any(math.isfinite(value) and value not in self._all for value in values)
        if absent or (telling and _spelt(telling) not in self._telling):
            return Verdict.OTHER
        return Verdict.SAME if all(map(_is_telling, values)) else Verdict.UNKNOWN


def _is_telling(value: float) -> bool:
    """Numbers like 0, 64 and 0.5 stand in any code, so finding them says nothing."""
    return math.isfinite(value) and not (16 * value).is_integer()


def _spelt(values: Iterable[float]) -> str:
    return f" {' '.join(map(repr, values))} "


def _values(view: View) -> list[float]:
    width, values = dtypes.width(view.dtype), []
    for index in range(math.prod(view.shape)):
        at = view.storage_offset + index * sum(view.strides)
        data = read(view.storage.span.part(at * width, width))
        if view.dtype == "bfloat16":  # It is the upper half of a float32.
            data[:0] = bytes(2)
        values.append(float(*struct.unpack(f"<{_PACKED[view.dtype]}", data)))
    return values
