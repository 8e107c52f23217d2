"""Bytes that threads read in parts, to copy, compare or hash them: in a file, or mapped."""

import ctypes
import io
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Protocol

from weighthost._segments.base import SegmentKind, address_of
from weighthost.errors import SourceError

# One thread copies from the page cache at about a sixteenth of a GPU bus's rate. More threads only
# wait for memory, or for the bus.
THREADS = min(16, len(os.sched_getaffinity(0)))

# Small enough to stay in a core's cache, and to spread one tensor over many threads.
_COMPARED_BYTES = 1 << 20

# Unlike `==` on bytes, this lets other threads run meanwhile.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t

_thread = threading.local()


class Bytes(Protocol):
    """Bytes that can be read in parts, from several threads. Equal bytes are held once."""

    @property
    def size(self) -> int: ...
    def part(self, offset: int, size: int) -> "Bytes": ...
    def read_into(self, buffer: memoryview) -> None: ...


def pieces(source: Bytes, size: int) -> Iterator[tuple[int, Bytes]]:
    """The source cut into parts of at most `size` bytes, each with its offset."""
    for start in range(0, source.size, size):
        yield start, source.part(start, min(size, source.size - start))


def read(source: Bytes) -> bytearray:
    if data := bytearray(source.size):
        source.read_into(memoryview(data))
    return data


def equal(left: Bytes, right: Bytes, pool: Executor | None = None) -> bool:
    """Of the same size. No thread is still reading them when this returns."""
    differ = threading.Event()

    def compare(start: int) -> None:
        size = min(_COMPARED_BYTES, left.size - start)
        if not (differ.is_set() or _same(left.part(start, size), right.part(start, size))):
            differ.set()

    # Tensors that differ mostly do so at once.
    starts = range(0, left.size, _COMPARED_BYTES)
    if starts:
        compare(0)
    if not differ.is_set():
        list((pool.map if pool else map)(compare, starts[1:]))
    return not differ.is_set()


def _same(left: Bytes, right: Bytes) -> bool:
    # Kept, since new memory takes longer to fault in than to fill.
    if not hasattr(_thread, "buffers"):
        _thread.buffers = [memoryview(bytearray(_COMPARED_BYTES)) for _ in range(2)]
    for source, buffer in zip((left, right), _thread.buffers, strict=True):
        source.read_into(buffer[: source.size])
    return not _memcmp(*map(address_of, _thread.buffers), left.size)


@dataclass(frozen=True)
class InMemory:
    data: bytes | bytearray | memoryview

    @property
    def size(self) -> int:
        return len(self.data)

    def part(self, offset: int, size: int) -> "InMemory":
        return InMemory(memoryview(self.data)[offset : offset + size])

    def read_into(self, buffer: memoryview) -> None:
        buffer[: self.size] = self.data


@dataclass(frozen=True)
class Mapped:
    """Bytes in a segment that this process has mapped. `kind` owns the mapping."""

    kind: SegmentKind
    address: int
    size: int

    def part(self, offset: int, size: int) -> "Mapped":
        return Mapped(self.kind, self.address + offset, size)

    def read_into(self, buffer: memoryview) -> None:
        self.kind.read(self.address, buffer[: self.size])

    def view(self) -> memoryview:
        """The bytes in place, for a segment in host memory."""
        return memoryview((ctypes.c_char * self.size).from_address(self.address)).cast("B")


@dataclass(frozen=True)
class Span:
    """Bytes in an open file. Reads are positioned, since the descriptor is a client's too."""

    fd: int
    offset: int
    size: int

    def part(self, offset: int, size: int) -> "Span":
        if offset < 0 or size < 0 or offset + size > self.size:
            raise SourceError("it is cut off or damaged: it points outside itself; copy it again")
        return Span(self.fd, self.offset + offset, size)

    def read_into(self, buffer: memoryview) -> None:
        done = 0
        while done < self.size:
            count = os.preadv(self.fd, [buffer[done : self.size]], self.offset + done)
            if not count:
                raise SourceError("the file became shorter while it was being read; load it again")
            done += count

    def read(self) -> bytes:
        return bytes(read(self))

    def on_disk(self) -> "Span":
        """The same bytes in a file, for whoever maps them or reads them in many small steps."""
        return self

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self))


class _Reader(io.RawIOBase):
    def __init__(self, span: Span) -> None:
        self._span = span
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._span.size}
        position = bases[whence] + offset
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._span.size - self._position)
        if count <= 0:
            return 0
        self._span.part(self._position, count).read_into(memoryview(buffer))
        self._position += count
        return count
