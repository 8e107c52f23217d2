"""The GPU's guard against writes, on the CPU. A write that it misses is a segmentation fault."""

import contextlib
import ctypes
import mmap

from weighthost._common.patches import patch, replace
from weighthost._segments.memfd import Memfd, libc
from weighthost._weights import guard, writes


def is_on(tensor, view):
    """Whether the tensor has the shared bytes of a hosted view. Their addresses may differ."""
    ours, theirs = (writes.loan_of(each.untyped_storage()) for each in (tensor, view))
    return ours.place == theirs.place and not writes.is_written(tensor.untyped_storage())


def _protect(address, size):
    assert libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ) == 0


def _map(original, kind, handle):
    address = original(kind, handle)
    _protect(address, handle.size)
    return address


def _map_at(original, kind, address, handle):
    original(kind, address, handle)
    _protect(address, handle.size)


def turn_on():
    """Whatever this process maps from now on is read-only, and guarded. The result undoes that."""
    undo = contextlib.ExitStack()
    undo.push(replace(guard, "is_needed", lambda device: True))
    undo.push(patch(Memfd, "map", _map))
    undo.push(patch(Memfd, "map_at", _map_at))
    return undo
