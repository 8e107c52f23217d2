"""Host-memory segments: sealed memfds, which nobody can write or resize."""

import ctypes
import errno
import fcntl
import mmap
import os
from typing import Self

from weighthost._common import host_memory
from weighthost._segments import base
from weighthost._segments.base import Handle, Read, SegmentKind, WritableSegment
from weighthost._segments.cuda import Gpu
from weighthost._segments.spans import InMemory

_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MFD_EXEC = 0x10  # Linux 6.3 and later

# Python's mmap does not tell the address of a read-only mapping.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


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

    def create(self, size: int) -> WritableSegment:
        return self._writable(_memfd("weighthost-segment"), self.rounded(size))

    def create_file(self, size: int) -> WritableSegment:
        """A memfd of exactly `size` bytes that may hold code. What is not filled takes no room."""
        return self._writable(code_memfd(), size)

    def sealed(self, data: bytes) -> Handle:
        writable = self._writable(_memfd("weighthost-file"), len(data))
        writable.fill(0, len(data), InMemory(data).read_into)
        return writable.export()

    def _writable(self, fd: int, size: int) -> WritableSegment:
        self._owned.callback(os.close, fd)
        os.ftruncate(fd, size)

        def fill(offset: int, count: int, read: Read) -> None:
            with self.staging(count) as rest:
                read(rest)
                while rest:
                    rest = rest[os.pwrite(fd, rest, offset + count - len(rest)) :]

        def export() -> Handle:
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
            return Handle(size, os.dup(fd))

        return WritableSegment(fill, export)

    def map(self, handle: Handle) -> int:
        return self._map(handle, mmap.PROT_READ, None)

    def remap(self, address: int, old: Handle, new: Handle) -> None:
        self._map(new, mmap.PROT_READ, address)

    def unmap(self, address: int, size: int) -> None:
        self._map(Handle(size, -1), 0, address)

    def map_at(self, address: int, handle: Handle) -> None:
        self._map(handle, mmap.PROT_READ, address)

    def copy_on_write(self, handle: Handle, address: int | None = None) -> int:
        """Map a segment so that written pages become this process's own, anew at `address`."""
        return self._map(handle, mmap.PROT_READ | mmap.PROT_WRITE, address)

    def _map(self, handle: Handle, protection: int, at: int | None) -> int:
        # Linux before 6.7 refuses MAP_SHARED on a sealed memfd. Unwritten pages are shared anyway.
        flags = mmap.MAP_PRIVATE | (MAP_FIXED if at else 0)
        if handle.fd < 0:
            flags |= mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        address = map_memory(at, handle.size, protection, flags, handle.fd)
        if at is None:
            self._owned.callback(libc.munmap, address, handle.size)
        return address

    def read(self, address: int, buffer: memoryview) -> None:
        ctypes.memmove(base.address_of(buffer), address, len(buffer))


def code_memfd() -> int:
    try:
        return _memfd("weighthost-runner", _MFD_EXEC)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EACCES):
            raise
        return _memfd("weighthost-runner")


def _memfd(name: str, flags: int = 0) -> int:
    return os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING | flags)
