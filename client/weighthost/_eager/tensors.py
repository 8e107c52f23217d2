"""What a tensor is made of, whatever its class."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._common.torch_private import LOCAL_TENSOR

# How deep to look into a tensor's attributes. The limit also ends a cycle.
DEPTH = 8


def has_own_memory(value: object) -> bool:
    """Whether it is a tensor whose storage holds its values, unlike a wrapper around others."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def is_dense(value: Any) -> bool:
    """Whether it is a tensor that a shape, strides and a storage describe in full."""
    return (
        has_own_memory(value)
        and value.layout == torch.strided
        and (value.is_cpu or value.is_cuda)
        and not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg())
    )


def is_distributed(value: object) -> bool:
    """Whether it is a DTensor, of which this rank has a part."""
    return hasattr(value, "device_mesh") and hasattr(value, LOCAL_TENSOR)


def is_wrapper(value: object) -> bool:
    """Whether it wraps other tensors, as torchao's do. A DTensor is only one rank's part."""
    return hasattr(value, "__tensor_flatten__") and not hasattr(value, "device_mesh")


def is_record(value: object) -> bool:
    """Whether its attributes are all there is to it."""
    kind: Any = type(value)
    return (
        hasattr(value, "__dict__")
        and not callable(value)
        and kind.__new__ is object.__new__
        and not hasattr(kind, "__del__")
    )


def parts(name: str, value: Any, holder: Any = None) -> Iterator[tuple[str, Any, Any]]:
    """A wrapper's tensors, each as NAME.ATTRIBUTE, with the object and attribute that hold it.

    A DTensor's local part keeps its name. Any other value is its own only part, held by `holder`.
    """
    if is_distributed(value):
        yield from parts(name, getattr(value, LOCAL_TENSOR), (value, LOCAL_TENSOR))
    elif is_wrapper(value):
        for attribute in value.__tensor_flatten__()[0]:
            yield from parts(f"{name}.{attribute}", getattr(value, attribute), (value, attribute))
    else:
        yield name, value, holder


def inner(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The `parts`, without their holders."""
    return (part[:2] for part in parts(name, value))


def attached_to(
    name: str, value: Any, seen: set[int], depth: int = DEPTH
) -> Iterator[tuple[str, torch.Tensor]]:
    """The dense tensors in the attributes of a tensor, and in the collections and records there.

    Leaves out the tensors whose ids are in `seen`, and adds the others' ids.
    """
    children: Iterable[tuple[object, Any]] = ()
    if isinstance(value, torch.Tensor) or is_record(value):
        children = vars(value).items()
    elif type(value) in (list, tuple, set, frozenset, dict):
        children = enumerate(value.values() if type(value) is dict else value)
    for key, child in children:
        if isinstance(child, torch.Tensor):
            if id(child) in seen:
                continue
            seen.add(id(child))
            if is_dense(child):
                yield f"{name}.{key}", child
        if depth > 1:
            yield from attached_to(f"{name}.{key}", child, seen, depth - 1)


def dressed_as(old: torch.Tensor, data: torch.Tensor, *, requires_grad: bool) -> torch.Tensor:
    """`data`, with the class and the attributes of `old`."""
    if torch.nn.parameter.is_lazy(old):
        is_parameter = isinstance(old, torch.nn.Parameter)
        return torch.nn.Parameter(data, requires_grad) if is_parameter else data
    new = torch_private.as_class(type(old), data.detach(), requires_grad)
    vars(new).update(vars(old))
    return new


def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Give the tensor the value's storage and form. It keeps its identity, class and attributes."""
    with torch.inference_mode(tensor.is_inference()):
        empty = torch.empty(0, dtype=value.dtype, device=value.device)
        form = value.storage_offset(), value.shape, value.stride()
        tensor.data = empty.set_(value.untyped_storage(), *form)
