"""What the kernel knows of this process's pages: which are a file's, and which it has written.

A write to a private mapping of a file or a memfd gives the process a page of its own.
"""

import bisect
import ctypes
import functools
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

_ENTRY_BYTES = 8

# In the top byte of a pagemap entry: present (bit 63), swapped (62), and the file's page (61).
_PRESENT = 0x80
_WRITTEN = re.compile(rb"[\x40-\x5f\x80-\x9f\xc0-\xdf]+")

# In maps and smaps: a mapping's start, end, rights and inode. In smaps, its counters follow.
_MAPPING = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) (\S+) \S+ \S+ (\d+)[^\n]*\n((?:[A-Z][^\n]*\n)*)", re.MULTILINE
)
_OWN_PAGES = re.compile(rb"^(?:Anonymous|Swap): +[1-9]", re.MULTILINE)

# Runs of pages, each as its address and its contents.
Pages = list[tuple[int, bytes]]


def _flags(address: int, size: int) -> bytes:
    """The top byte of each of a range's pagemap entries."""
    first, end = address // mmap.PAGESIZE, -(-(address + size) // mmap.PAGESIZE)
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        entries = os.pread(pagemap.fileno(), (end - first) * _ENTRY_BYTES, first * _ENTRY_BYTES)
    return entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]


def is_present(address: int) -> bool:
    return bool(_flags(address, 1)[0] & _PRESENT)


def written(address: int, size: int) -> Iterator[tuple[int, int]]:
    """The runs of written pages in a private mapping, each as its address and its size."""
    start = address - address % mmap.PAGESIZE
    for run in _WRITTEN.finditer(_flags(address, size)):
        yield start + run.start() * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE


def save(address: int, size: int) -> Pages:
    """Copies of the written pages, for `restore` once the range has been mapped anew."""
    return [(at, ctypes.string_at(at, count)) for at, count in written(address, size)]


def restore(pages: Pages) -> None:
    for address, contents in pages:
        ctypes.memmove(address, contents, len(contents))


class MappedFiles:
    """The mapped files and segments, as of now, but not those that other processes may write."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end, rights, inode, _ in _MAPPING.findall(Path("/proc/self/maps").read_bytes()):
            if int(inode) and rights != b"rw-s":
                self._starts.append(int(start, 16))
                self._ends.append(int(end, 16))

    def hold(self, address: int, size: int) -> bool:
        """Whether the range lies in one of the mappings."""
        at = bisect.bisect_right(self._starts, address) - 1
        return at >= 0 and address + size <= self._ends[at]

    def hold_unwritten(self, address: int, size: int) -> bool:
        """Whether the range lies in one of the mappings, and surely has the file's bytes still."""
        if not self.hold(address, size):
            return False
        try:
            return not any(written(address, size))
        except (FileNotFoundError, PermissionError):
            # gVisor has no pagemap, and a process that has changed its user may not open its own.
            start = self._starts[bisect.bisect_right(self._starts, address) - 1]
            return start in self._wholly_unwritten

    @functools.cached_property
    def _wholly_unwritten(self) -> set[int]:
        return {
            int(start, 16)
            for start, *_, counters in _MAPPING.findall(Path("/proc/self/smaps").read_bytes())
            if b"Anonymous:" in counters and not _OWN_PAGES.search(counters)
        }
