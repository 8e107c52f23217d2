"""Exchanging the memory of torch's storages, so that every tensor on a storage follows.

Relies on how a StorageImpl begins: its address, a deleter and that deleter's context, its device,
and then its size. torch's own `_swap_data_ptr_` is missing from 2.11, and takes the allocator along
with the memory, after which `resize_` fails.
"""

from __future__ import annotations

import ctypes
import functools

from weighthost._common.torch import torch
from weighthost.errors import IncompatibleError

# What comes before those fields: the table of methods, and the counts of references.
_HEADER_BYTES = 16

# A storage's attribute: the address of the memory that it has been given here.
_GIVEN = "_weighthost_exchanged"


class _Memory(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_size_t),
        ("deleter", ctypes.c_size_t),
        ("context", ctypes.c_size_t),
        ("device", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
    )


@functools.cache
def _check_layout() -> None:
    probe = torch.UntypedStorage(123, device="cpu")
    found = _Memory.from_address(probe._cdata + _HEADER_BYTES)
    if (found.address, found.context, found.size) != (probe.data_ptr(), probe.data_ptr(), 123):
        raise IncompatibleError(
            f"the storages of torch {torch.__version__} are not laid out as weighthost expects; "
            "upgrade weighthost, or install a torch that `weightctl doctor` lists"
        )


def _memory_of(storage: torch.UntypedStorage) -> _Memory:
    _check_layout()
    storage.data_ptr()  # This ends torch's own lazy copy, which must not move to another storage.
    return _Memory.from_address(storage._cdata + _HEADER_BYTES)


def exchange(one: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Give each of two storages the other's memory, with its size and its device."""
    left, right = memoryview(_memory_of(one)).cast("B"), memoryview(_memory_of(other)).cast("B")
    # One statement, which no signal's handler can cut in two.
    left[:], right[:] = bytes(right), bytes(left)
    setattr(one, _GIVEN, one.data_ptr())


def resizable(borrowed: torch.UntypedStorage) -> torch.UntypedStorage:
    """Move memory that torch did not allocate into a storage that can grow, as a stock one can."""
    storage = torch.UntypedStorage(0, device=borrowed.device)
    exchange(storage, borrowed)
    return storage


def is_allocated(storage: torch.UntypedStorage) -> bool:
    """Whether its memory is a block from the device's own allocator."""
    memory = _memory_of(storage)
    return bool(memory.address == memory.context)


def is_foreign(storage: torch.UntypedStorage) -> bool:
    """Whether its memory is pinned, or another owner's, such as an array's or a mapped file's."""
    return not is_allocated(storage) and storage.data_ptr() != getattr(storage, _GIVEN, None)
