"""A checkpoint's open files, and a stamp that no other content of theirs can have."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence

import xxhash

from weighthost._common import linux
from weighthost._common.background import uninterrupted
from weighthost._common.closing import Closing
from weighthost._common.native import unpatched
from weighthost._segments import hashing
from weighthost._segments.copier import BUFFER_BYTES
from weighthost._segments.spans import Span, pieces
from weighthost.errors import SourceError

# Two writes within one tick of a file system's clock give the file the same times.
_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0

_SAMPLES, _SAMPLE_BYTES = 8, 512


class Checkpoint(Closing):
    """Holds the files open, so that neither a rename nor a new symlink changes what is read."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = [os.fspath(path) for path in paths]
        self.source = os.path.realpath(os.path.dirname(self.paths[0]))
        with contextlib.ExitStack() as owned:
            self.fds = [owned.enter_context(open(path, "rb")).fileno() for path in self.paths]
            self.stamp = [_stamp(fd) for fd in self.fds]
            # A library tells a file's format by its name, so it gets a link of that name.
            folder = owned.enter_context(tempfile.TemporaryDirectory(prefix="weighthost-"))
            self._links = []
            for path, fd in zip(self.paths, self.fds, strict=True):
                os.mkdir(f"{folder}/{fd}")
                self._links.append(f"{folder}/{fd}/{os.path.basename(path)}")
                os.symlink(f"/proc/self/fd/{fd}", self._links[-1])
            self._owned = owned.pop_all()

    @contextlib.contextmanager
    def reading(self) -> Iterator[list[str]]:
        """Gives paths that lead to the open files. From now on, any write changes the stamp."""
        for fd in self.fds:
            _settle(fd)
        try:
            yield self._links
        except Exception as error:
            for link, path in zip(self._links, self.paths, strict=True):
                error.args = tuple(
                    a.replace(link, path) if type(a) is str else a for a in error.args
                )
            raise

    def check(self) -> None:
        """Raises unless all that has been read is what the stamp stands for."""
        for path, fd, stamp in zip(self.paths, self.fds, self.stamp, strict=True):
            if _stamp(fd) != stamp:
                raise SourceError(f"{path} was written while it was being read")

    def close(self) -> None:
        self._owned.close()


def stamp_of(path: os.PathLike[str]) -> object:
    """For a reader that opens the file by itself, and then compares the stamp again."""
    with open(path, "rb") as file:
        stamp = _stamp(file.fileno())
        _settle(file.fileno())
    return stamp


def _stamp(fd: int) -> object:
    status = os.fstat(fd)
    size = status.st_size
    # The samples tell apart two images that have fixed times, and were mounted in turn.
    samples = b"".join(os.pread(fd, _SAMPLE_BYTES, size * at // _SAMPLES) for at in range(_SAMPLES))
    content = xxhash.xxh3_128_hexdigest(samples)
    if _is_in_memory(fd):
        content = uninterrupted(lambda: _digest(fd, size))  # No greenlet runs meanwhile.
    return status.st_dev, status.st_ino, size, status.st_mtime_ns, status.st_ctime_ns, content


def _is_in_memory(fd: int) -> bool:
    """On tmpfs and hugetlbfs, which alone have seals, a write through a map changes no time."""
    try:
        linux.seals_of(fd)
    except OSError:
        return False
    return True


def _digest(fd: int, size: int) -> str:
    with hashing.Hasher() as hasher:
        chunks = pieces(Span(fd, 0, size), 16 * BUFFER_BYTES)
        return hashing.combined([hasher.start(xxhash.xxh3_128, [each]) for _, each in chunks]).hex()


def _settle(fd: int) -> None:
    """Make sure that the next write gives the file new times."""
    changed = os.fstat(fd).st_ctime_ns
    tick = _TICK_SECONDS if changed % 10**9 else _COARSE_TICK_SECONDS
    unpatched(time, "sleep")(max(0, min(tick, changed / 1e9 + tick - time.time())))
    # A write through a map sets the times only if its page is clean, so clean all the pages.
    with contextlib.suppress(OSError):  # A file system that is read-only may not know the call.
        os.fdatasync(fd)
