"""Bytes in a segment that this process has mapped."""

import mmap

from weighthost._segments.base import Handle
from weighthost._segments.memfd import Memfd, libc
from weighthost._segments.spans import Mapped as Mapped


def to_read_once(kind: Memfd, memfd: Handle) -> Mapped:
    """Quicker than `read`, where the pages have only been written so far.

    A first `read` moves each page to the kernel's active list, under a lock for which all threads
    wait. A mapping that is declared sequential leaves them where they are.
    """
    libc.madvise(address := kind.map(memfd), memfd.size, mmap.MADV_SEQUENTIAL)
    return Mapped(kind, address, memfd.size)
