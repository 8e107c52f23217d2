"""Showing the daemon that this process holds a build's bytes, to reuse another user's segments."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Collection

from weighthost._protocol.messages import Hello
from weighthost._protocol.names import builder_in
from weighthost._publish.tensors import Storage
from weighthost._segments import hashing
from weighthost._segments.spans import InMemory


def proof_of(storages: Collection[Storage], name: str, hello: Hello) -> bytes:
    """A hash of every byte, or nothing where no other user could gain from it.

    Only builds on the CPU cross users, since a GPU's segment can be mapped writable.
    """
    on_cpu = all(storage.where < 0 for storage in storages)
    if not (on_cpu and hello.has_other_users and builder_in(name) is not None):
        return b""
    digests = hashing.digests(_bytes_of(storage) for storage in storages if storage.size)
    return hashlib.sha256(b"".join([b"proof", *sorted(digests)])).digest()


def _bytes_of(storage: Storage) -> InMemory:
    array = (ctypes.c_char * storage.size).from_address(storage.address + storage.start)
    return InMemory(memoryview(array).cast("B"))
