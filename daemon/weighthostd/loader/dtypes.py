"""How many bytes a strided tensor takes, without torch."""

import math
import re
from collections.abc import Sequence

_BITS = re.compile(r"(?:u?int|b?float|complex)(8|16|32|64|128)(?:_\w+)?")

# torch keeps sizes and strides in signed 64 bits.
_LIMIT = 1 << 63
_MOST_DIMENSIONS = 64


def width(dtype: str) -> int:
    """Raises ValueError for a dtype that is not known."""
    if dtype in ("bool", "float4_e2m1fn_x2"):
        return 1
    if match := _BITS.fullmatch(dtype):
        return int(match[1]) // 8
    raise ValueError(f"the dtype {dtype} is not supported")


def reach(dtype: str, shape: Sequence[int], strides: Sequence[int], storage_offset: int) -> int:
    """How much of its storage a tensor needs. Raises ValueError for one that cannot exist."""
    numbers = (*shape, *strides, storage_offset)
    if (
        not len(shape) == len(strides) <= _MOST_DIMENSIONS
        or not all(type(number) is int and 0 <= number < _LIMIT for number in numbers)
        or math.prod(filter(None, shape)) >= _LIMIT
    ):
        raise ValueError("its shape or its strides are impossible")
    size = width(dtype)
    if 0 in shape:
        return 0
    last = sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    return (storage_offset + last + 1) * size


def contiguous(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for length in reversed(shape[1:_MOST_DIMENSIONS]):
        strides.append(strides[-1] * max(length, 1))
    return tuple(reversed(strides)) if shape else ()
