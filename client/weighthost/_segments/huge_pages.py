"""Memfds in huge pages, which the kernel allocates, pins and frees much sooner than small ones."""

import ctypes
import mmap
import os
from typing import Any

from weighthost._common.closing import Closing
from weighthost._segments import memfd, pages
from weighthost._segments.base import Handle, HostSegment, Read, address_of, round_up
from weighthost._segments.memfd import Memfd, libc, map_memory

# Where huge pages have another size, nothing here gets one, and the pages stay small.
HUGE_BYTES = 2 << 20

_MADV_POPULATE_WRITE = 23  # Linux 5.14 and later
_MADV_COLLAPSE = 25  # Linux 6.1 and later


class Mapping(Closing):
    """A shared mapping of a memfd, aligned as huge pages need."""

    def __init__(self, fd: int, size: int, *, writable: bool) -> None:
        anonymous = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self.size = size
        self._room = map_memory(None, size + HUGE_BYTES, memfd.PROT_NONE, anonymous, -1)
        self.address = round_up(self._room, HUGE_BYTES)
        protection = mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ
        try:
            map_memory(self.address, size, protection, mmap.MAP_SHARED | memfd.MAP_FIXED, fd)
        except OSError:
            libc.munmap(self._room, size + HUGE_BYTES)
            raise
        whole = (ctypes.c_char * size).from_address(self.address)
        vars(whole)["memfd"] = fd
        self.view = memoryview(whole).cast("B")
        self._allocated = bytearray(round_up(size, HUGE_BYTES) // HUGE_BYTES)

    def allocate(self, offset: int, size: int) -> None:
        """Give this range huge pages, as far as the kernel has them. Its bytes stay as they are.

        This needs no `shmem_enabled`.
        """
        last = round_up(offset + size, HUGE_BYTES) // HUGE_BYTES
        first = self._allocated.find(0, offset // HUGE_BYTES, last)
        if first < 0:
            return
        self._allocated[first:last] = b"\1" * (last - first)
        start, end = first * HUGE_BYTES, min(last * HUGE_BYTES, self.size)
        # Reading allocates a small page. The kernel makes no huge page of a wholly empty range.
        bytes(self.view[start:end:HUGE_BYTES])
        if libc.madvise(self.address + start, end - start, _MADV_COLLAPSE):
            libc.madvise(self.address + start, end - start, _MADV_POPULATE_WRITE)

    def ends_in_a_huge_page(self) -> bool:
        """For a new mapping. Pages are allocated in order, so the last speaks for the others."""
        if self.size % HUGE_BYTES:
            return False
        # Reading a huge page's first byte maps its last one too.
        ctypes.string_at(self.address + self.size - HUGE_BYTES, 1)
        return pages.is_present(self.address + self.size - 1)

    def close(self) -> None:
        if self._room:
            libc.munmap(self._room, self.size + HUGE_BYTES)
            self._room = 0


def memfd_of(buffer: memoryview) -> tuple[int, int] | None:
    """The memfd and the offset in it, if the buffer is part of a `Mapping.view`."""
    whole: Any = buffer.obj
    if (fd := getattr(whole, "memfd", None)) is None:
        return None
    return fd, address_of(buffer) - ctypes.addressof(whole)


class HugeMemfd(Memfd):
    """Threads fill a segment through a mapping, since writes to one memfd would take turns."""

    def create(self, size: int) -> HostSegment:
        size = self.rounded(size)
        return self._mapped(memfd.new_memfd("weighthost-segment", size), size, huge=True)

    def create_mapped_file(self, size: int) -> HostSegment:
        """As `create_file`, with an `address`. Its pages are small, so its holes stay holes."""
        if not size:
            return self.create_file(size)
        return self._mapped(memfd.code_memfd(size), size, huge=False)

    def _mapped(self, fd: int, size: int, *, huge: bool) -> HostSegment:
        self._owned.callback(os.close, fd)
        mapping = self._owned.enter_context(Mapping(fd, size, writable=True))

        def fill(offset: int, count: int, read: Read) -> None:
            if huge:
                mapping.allocate(offset, count)
            read(mapping.view[offset : offset + count])

        def export() -> Handle:
            mapping.close()
            return memfd.seal(fd, size)

        return HostSegment(export, fill, mapping.address)
