"""The types of the public functions' arguments. A name means the same in all of them."""

import numbers
import os
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any

from weighthost.errors import UsageError

_FLAG = (bool,), "True or False"
_INTEGER = (numbers.Integral,), "an integer"
_NUMBER = (numbers.Integral, NoneType), "an integer"
_TEXT = (str, NoneType), "a string"

_EXPECTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "address": _TEXT,
    "device_index": _INTEGER,
    "follow": _FLAG,
    "force": _FLAG,
    "keep_going": _FLAG,
    "key": _TEXT,
    "label": _TEXT,
    "model_name": _TEXT,
    "mps": _FLAG,
    "num_runners": _INTEGER,
    "pin": ((bool, NoneType), "True or False"),
    "progress": ((Callable, NoneType), "a function"),
    "rank": _NUMBER,
    "ready": _FLAG,
    "run_single_threaded": _FLAG,
    "socket": ((str, os.PathLike, NoneType), "a path"),
    "stage": _FLAG,
    "strict": _FLAG,
    "subfolder": _TEXT,
    "timeout": ((numbers.Real, NoneType), "a number of seconds"),
    "variant": _TEXT,
    "version": _NUMBER,
    "wait": _FLAG,
    "weights": ((str, os.PathLike, NoneType), "a path"),
    "world_size": _NUMBER,
}


def check(**arguments: object) -> None:
    for name, value in arguments.items():
        types, words = _EXPECTED[name]
        if not isinstance(value, types):
            raise UsageError(f"{name} must be {words}, not {type(value).__name__}")


def patterns(name: str, value: object) -> tuple[str, ...]:
    """One pattern may stand alone."""
    each = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if others := [pattern for pattern in each if not isinstance(pattern, str)]:
        raise UsageError(f"a pattern in {name} must be a string, not {type(others[0]).__name__}")
    return each
