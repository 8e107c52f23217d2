"""Bytes in a segment that this process has mapped."""

import mmap
from dataclasses import dataclass

from weighthost._segments.base import Handle, SegmentKind
from weighthost._segments.memfd import Memfd, libc


@dataclass(frozen=True)
class Mapped:
    kind: SegmentKind
    address: int
    size: int

    def part(self, offset: int, size: int) -> "Mapped":
        return Mapped(self.kind, self.address + offset, size)

    def read_into(self, buffer: memoryview) -> None:
        self.kind.read(self.address, buffer[: self.size])


def to_read_once(kind: Memfd, memfd: Handle) -> Mapped:
    """Quicker than `read`, where the pages have only been written so far.

    A first `read` moves each page to the kernel's active list, under a lock for which all threads
    wait. A mapping that is declared sequential leaves them where they are.
    """
    libc.madvise(address := kind.map(memfd), memfd.size, mmap.MADV_SEQUENTIAL)
    return Mapped(kind, address, memfd.size)
