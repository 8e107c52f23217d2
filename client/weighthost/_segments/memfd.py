"""Host-memory segments: sealed memfds, which nobody can write or resize."""

import ctypes
import errno
import fcntl
import mmap
import os
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import Self

from weighthost._common import host_memory
from weighthost._segments import base
from weighthost._segments.base import Handle, HostSegment, Read, SegmentKind
from weighthost._segments.cuda import Gpu
from weighthost._segments.spans import InMemory

FIXED_SIZE = fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
MAP_FIXED = 0x10
PROT_NONE = 0
_WRITABLE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_NORESERVE = 0x4000
_MFD_EXEC = 0x10  # Linux 6.3 and later

# Linux before 6.7 refuses MAP_SHARED on a sealed memfd. Unwritten pages are shared anyway, so the
# mapping is not charged to the commit limit.
_PRIVATE = mmap.MAP_PRIVATE | _MAP_NORESERVE

# Python's mmap does not tell the address of a read-only mapping.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
libc.munmap.argtypes = (c_void_p, c_size_t)
libc.madvise.argtypes = (c_void_p, c_size_t, c_int)


def map_memory(at: int | None, size: int, protection: int, flags: int, fd: int) -> int:
    address: int = libc.mmap(at, size, protection, flags, fd, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


class Memfd(SegmentKind):
    name = "memfd"
    gpu = None

    @classmethod
    def on(cls, gpu: Gpu | None) -> Self:
        return cls()

    def free_bytes(self) -> int:
        return host_memory.available_bytes()

    def total_bytes(self) -> int:
        return host_memory.total_bytes()

    def rounded(self, size: int) -> int:
        return base.round_up(max(size, 1), mmap.PAGESIZE)

    def create(self, size: int) -> HostSegment:
        size = self.rounded(size)
        return self._writable(new_memfd("weighthost-segment", size), size)

    def create_file(self, size: int) -> HostSegment:
        """A memfd of exactly `size` bytes that may hold code. What is not filled takes no room."""
        return self._writable(code_memfd(size), size)

    def sealed(self, data: bytes) -> Handle:
        writable = self._writable(new_memfd("weighthost-file", len(data)), len(data))
        writable.fill(0, len(data), InMemory(data).read_into)
        return writable.export()

    def _writable(self, fd: int, size: int) -> HostSegment:
        self._owned.callback(os.close, fd)

        def fill(offset: int, count: int, read: Read) -> None:
            buffer = memoryview(bytearray(count))
            read(buffer)
            write_all(fd, buffer, offset)

        return HostSegment(lambda: seal(fd, size), fill)

    def map(self, handle: Handle) -> int:
        return self._map(handle, mmap.PROT_READ)

    def _map(self, handle: Handle, protection: int, at: int | None = None) -> int:
        if at is not None:
            return map_memory(at, handle.size, protection, _PRIVATE | MAP_FIXED, handle.fd)
        address = map_memory(None, handle.size, protection, _PRIVATE, handle.fd)
        self._owned.callback(libc.munmap, address, handle.size)
        return address

    def read(self, address: int, buffer: memoryview) -> None:
        ctypes.memmove(base.address_of(buffer), address, len(buffer))


class CopyOnWrite(Memfd):
    """Maps segments for tensors: a page that this process writes becomes its own."""

    def map(self, handle: Handle) -> int:
        return self._map(handle, _WRITABLE)

    def unmap(self, address: int, size: int) -> None:
        map_memory(address, size, PROT_NONE, _PRIVATE | MAP_FIXED | mmap.MAP_ANONYMOUS, -1)

    def map_at(self, address: int, handle: Handle) -> None:
        self._map(handle, _WRITABLE, address)

    def remap(self, address: int, old: Handle, new: Handle) -> None:
        self.map_at(address, new)


def new_memfd(name: str, size: int, flags: int = 0) -> int:
    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING | flags)
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def code_memfd(size: int) -> int:
    try:
        return new_memfd("weighthost-runner", size, _MFD_EXEC)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EACCES):
            raise
        return new_memfd("weighthost-runner", size)


def write_all(fd: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(fd, data, offset)
        data, offset = data[count:], offset + count


def seal(fd: int, size: int) -> Handle:
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, FIXED_SIZE | fcntl.F_SEAL_WRITE)
    return Handle(size, os.dup(fd))
