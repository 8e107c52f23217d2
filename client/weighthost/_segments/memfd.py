"""Host-memory segments: sealed memfds, which nobody can write or resize."""

import ctypes
import errno
import mmap
import os
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import Any

from weighthost._common import host_memory, linux
from weighthost._common.closing import Closing
from weighthost._segments import pages
from weighthost._segments.base import Handle, HostSegment, Read, SegmentKind, address_of, round_up

_MAP_FIXED = 0x10
_PROT_NONE = 0
_WRITABLE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_NORESERVE = 0x4000
_MADV_POPULATE_WRITE = 23  # Linux 5.14 and later
_MADV_COLLAPSE = 25  # Linux 6.1 and later

# The kernel allocates, pins and frees huge pages much sooner than small ones. Where they have
# another size, nothing here gets one, and the pages stay small.
HUGE_BYTES = 2 << 20

# Linux before 6.7 refuses MAP_SHARED on a sealed memfd. Unwritten pages are shared anyway, so the
# mapping is not charged to the commit limit.
_PRIVATE = mmap.MAP_PRIVATE | _MAP_NORESERVE

# Python's mmap cannot map at a given address.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
libc.munmap.argtypes = (c_void_p, c_size_t)
libc.madvise.argtypes = (c_void_p, c_size_t, c_int)
libc.sync_file_range.argtypes = (c_int, c_long, c_long, c_int)


def map_memory(at: int | None, size: int, protection: int, flags: int, fd: int) -> int:
    return linux.checked(libc.mmap(at, size, protection, flags, fd, 0))


class Memfd(SegmentKind):
    name = "memfd"
    gpu = None
    unit = mmap.PAGESIZE

    def free_bytes(self) -> int:
        return host_memory.available_bytes()

    def total_bytes(self) -> int:
        return host_memory.total_bytes()

    def create(self, size: int) -> HostSegment:
        size = self.rounded(size)
        return self._writable(new_memfd("weighthost-segment", size), size)

    def create_file(self, size: int) -> HostSegment:
        """A memfd of exactly `size` bytes that may hold code. What is not filled takes no room."""
        return self._writable(code_memfd(size), size)

    def sealed(self, data: bytes) -> Handle:
        fd = new_memfd("weighthost-file", len(data))
        self._owned.callback(os.close, fd)
        write_all(fd, memoryview(data), 0)
        return seal(fd, len(data))

    def _writable(self, fd: int, size: int) -> HostSegment:
        self._owned.callback(os.close, fd)

        def fill(offset: int, count: int, read: Read) -> None:
            buffer = memoryview(bytearray(count))
            read(buffer)
            write_all(fd, buffer, offset)

        return HostSegment(lambda: seal(fd, size), fill)

    def map(self, handle: Handle) -> int:
        """A page that this process writes becomes its own."""
        address = map_memory(None, handle.size, _WRITABLE, _PRIVATE, handle.fd)
        self._owned.callback(libc.munmap, address, handle.size)
        return address

    def unmap(self, address: int, size: int) -> None:
        map_memory(address, size, _PROT_NONE, _PRIVATE | _MAP_FIXED | mmap.MAP_ANONYMOUS, -1)

    def map_at(self, address: int, handle: Handle) -> None:
        map_memory(address, handle.size, _WRITABLE, _PRIVATE | _MAP_FIXED, handle.fd)

    def remap(self, address: int, old: Handle, new: Handle) -> None:
        self.map_at(address, new)

    def read(self, address: int, buffer: memoryview) -> None:
        ctypes.memmove(address_of(buffer), address, len(buffer))


class HugeMemfd(Memfd):
    """Threads fill a segment through a mapping, since writes to one memfd would take turns."""

    def create(self, size: int) -> HostSegment:
        size = self.rounded(size)
        return self._mapped(new_memfd("weighthost-segment", size), size, huge=True)

    def create_mapped_file(self, size: int) -> HostSegment:
        """As `create_file`, with an `address`. Its pages are small, so its holes stay holes."""
        if not size:
            return self.create_file(size)
        return self._mapped(code_memfd(size), size, huge=False)

    def _mapped(self, fd: int, size: int, *, huge: bool) -> HostSegment:
        self._owned.callback(os.close, fd)
        mapping = self._owned.enter_context(Mapping(fd, size, writable=True))

        def fill(offset: int, count: int, read: Read) -> None:
            if huge:
                mapping.allocate(offset, count)
            read(mapping.view[offset : offset + count])

        def export() -> Handle:
            mapping.close()
            return seal(fd, size)

        return HostSegment(export, fill, mapping.address)


class Mapping(Closing):
    """A shared mapping of a memfd, aligned as huge pages need."""

    def __init__(self, fd: int, size: int, *, writable: bool) -> None:
        anonymous = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self.size = size
        self._room = map_memory(None, size + HUGE_BYTES, _PROT_NONE, anonymous, -1)
        self.address = round_up(self._room, HUGE_BYTES)
        protection = _WRITABLE if writable else mmap.PROT_READ
        try:
            map_memory(self.address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, fd)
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


def new_memfd(name: str, size: int, flags: int = 0) -> int:
    fd = linux.memfd_create(name, flags)
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def code_memfd(size: int) -> int:
    try:
        return new_memfd("weighthost-runner", size, linux.MFD_EXEC)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EACCES):
            raise
        return new_memfd("weighthost-runner", size)


def write_all(fd: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(fd, data, offset)
        data, offset = data[count:], offset + count


def seal(fd: int, size: int) -> Handle:
    linux.add_last_seals(fd, linux.UNCHANGEABLE)
    return Handle(size, os.dup(fd))
