"""Comparing two models, and all the objects that they keep, such as their layers' kernels."""

import enum
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS, PARAMETERS, SUBMODULES
from weighthost._eager.slots import Place
from weighthost._eager.tensors import is_record

# The attributes, keys and indices that lead from a model to a value.
Path = tuple[Any, ...]

# Stands for the value of an entry that one of the models lacks.
ABSENT = object()


class Difference(NamedTuple):
    path: Path
    ours: Any
    theirs: Any


def name_of(path: Path) -> str:
    return ".".join(str(key) for key in path if key not in (SUBMODULES, PARAMETERS, BUFFERS))


class Comparison:
    """Walks two models side by side, but not into the other's objects in `without`.

    `differences` has the values that are not alike, and all pairs of tensors. `paths` leads to each
    of our objects that has a counterpart, by its id.
    """

    def __init__(self, one: Any, other: Any, without: Iterable[object]) -> None:
        self.differences: list[Difference] = []
        self.paths: dict[int, Path] = {}
        pairs, left_out, seen = deque([Difference((), one, other)]), {*map(id, without)}, set()
        while pairs:
            path, ours, theirs = pair = pairs.popleft()
            ids = id(ours), id(theirs)
            if ours is theirs or is_meta(ours) or id(theirs) in left_out or ids in seen:
                continue
            left, right = _entries(ours), _entries(theirs)
            if left is not None and right is not None and _have_one_form(ours, theirs):
                seen.add(ids)
                self.paths.setdefault(id(ours), path)
                for key in left | right:
                    values = left.get(key, ABSENT), right.get(key, ABSENT)
                    pairs.append(Difference((*path, key), *values))
            elif isinstance(ours, torch.Tensor) or not are_alike(ours, theirs):
                self.differences.append(pair)


def is_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _entries(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value) if all(type(key) in (str, int) for key in value) else None
    return vars(value) if isinstance(value, torch.nn.Module) or is_record(value) else None


def _have_one_form(one: Any, other: Any) -> bool:
    is_sequence = isinstance(one, list | tuple)
    return type(one) is type(other) and not (is_sequence and len(one) != len(other))


def are_alike(one: Any, other: Any) -> bool:
    """Tensors and plain values go by their bits, functions by name, and all else by its class."""
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        forms = {(each.dtype, each.shape, each.device) for each in (one, other)}
        return len(forms) == 1 and bits(one).equal(bits(other))
    if not _have_one_form(one, other):
        return False
    if isinstance(one, list | tuple):
        return all(map(are_alike, one, other))
    if isinstance(one, int | float | str | set | enum.Enum | torch.dtype):
        return bool(one == other) or repr(one) == repr(other)  # NaN differs from itself.
    return getattr(one, "__qualname__", None) == getattr(other, "__qualname__", None)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8)


def _table(holder: Any) -> Any:
    return holder if isinstance(holder, dict | list) else vars(holder)


def get(holder: Any, path: Iterable[Any]) -> Any:
    for key in path:
        holder = _table(holder)[key]
    return holder


def put(root: Any, path: Path, value: Any) -> None:
    *above, key = path
    table = _table(get(root, above))
    if value is ABSENT:
        table.pop(key, None)
    elif above and above[-1] in (PARAMETERS, BUFFERS):
        Place("", above[-1], key).put(get(root, above[:-1]), value)
    else:
        table[key] = value
