"""What imports have read: variables, files, and names on the path. A start must find them equal."""

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from . import surroundings

Stamp = tuple[int, int, int] | None

# In /proc/self/maps: a readable mapping of a file.
_MAPPING = re.compile(rb"^(\w+)-(\w+) r-(.)\S \S+ \S+ \d+ +(/.*)$", re.MULTILINE)
# In the top bytes of pagemap's entries: pages that are present.
_PRESENT = re.compile(rb"[\x80-\xff]+")
# Backwards, since the terminating zero is the quickest part to search for.
_NAME = re.compile(rb"\0[A-Z0-9_]{3,80}")


class Variables:
    """The names of the environment variables that some code may have read."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.prefixes: tuple[str, ...] = ()
        self.native = ""

    def __contains__(self, name: str) -> bool:
        # A linker keeps only the longer of two strings that end alike.
        is_native = (f"{name}\0" if "_" in name[1:] else f"\0{name}\0") in self.native
        return is_native or name in self.names or name.startswith(self.prefixes)

    def update(self, other: "Variables") -> None:
        self.names |= other.names
        self.prefixes += other.prefixes
        self.native += other.native


class Listed(str):
    """A name from a walk through os.environ, which libraries take to find those with a prefix."""

    prefixes: tuple[str, ...] = ()

    def startswith(self, prefix: str | tuple[str, ...], *span: Any) -> bool:
        self.prefixes += prefix if isinstance(prefix, tuple) else (prefix,)
        return super().startswith(prefix, *span)


def mapped_files() -> set[bytes]:
    return {found[4] for found in _MAPPING.finditer(surroundings.read("/proc/self/maps"))}


def native_names(files: set[bytes]) -> str:
    """All that these libraries can have given to getenv, which Python cannot watch.

    Those are the names in capitals, in the pages that this process has touched.
    """
    mappings = _MAPPING.findall(surroundings.read("/proc/self/maps"))
    # Older linkers put a library's constants in with its code.
    first = {file: executable for _, _, executable, file in reversed(mappings)}
    names = set()
    for start, end, executable, file in mappings:
        if file in files and (executable == b"-" or first[file] == b"x"):
            for pages in _touched(int(start, 16), int(end, 16)):
                names.update(_NAME.findall(pages[::-1]))
    return "\0" + b"".join(names)[::-1].decode()


def _touched(start: int, end: int) -> Iterator[bytes]:
    size = mmap.PAGESIZE
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        entries = os.pread(pagemap.fileno(), (end - start) // size * 8, start // size * 8)
    for run in _PRESENT.finditer(entries[7::8]):
        yield ctypes.string_at(start + run.start() * size, len(run[0]) * size)


def stamp(path: str) -> Stamp:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


def listing(folder: str) -> set[str] | Stamp:
    """Changes when a package is installed in the folder, or removed from it."""
    return set(os.listdir(folder)) - {"__pycache__"} if os.path.isdir(folder) else stamp(folder)


def entries(folders: Iterable[str], packages: set[str]) -> set[str]:
    """What these folders hold that an import of one of the packages could find."""
    found = set()
    for folder in folders:
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder or "."):
                name, _, ending = entry.partition(".")
                is_code = ending.endswith(("py", "pyc", "so", "-info")) or not ending
                if is_code and name.partition("-")[0] in packages:
                    is_package = os.path.exists(os.path.join(folder, entry, "__init__.py"))
                    found.add(f"{entry}/__init__.py" if is_package else entry)
    return found
