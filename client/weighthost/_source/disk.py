"""A source's files on a disk."""

import dataclasses
import hashlib
import io
import itertools
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from weighthost._common import render
from weighthost._protocol.loading import CONFIGURATION, Origin
from weighthost._source import folders
from weighthost._source.files import Depth, Files, failure
from weighthost._transport.channel import close_all

# A zip ends in its directory, with every member's checksum. Those bytes tell two writes
# apart on a file system whose timestamps are too coarse to.
_FINGERPRINT_BYTES = 64 * 1024

_PERMISSIONS = "check its permissions"


class Disk(Files):
    def __init__(self, source: str) -> None:
        self.path, self._source = str(_absolute(source)), source
        self._fds: dict[str, int] = {}

    def shown(self, path: str) -> str:
        return path

    def names_a_file(self) -> bool:
        if not os.path.isdir(self.path):
            source, remedy = self._source, "check the path and its permissions"
            if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not Path(source).parent.exists():
                remedy = f"check the path or, for a model on the hub, write hf://{source}"
            self._open(self.path, remedy)
            return True
        if not os.access(self.path, os.X_OK):
            raise folders.refusal(f"cannot open {self.path}: Permission denied; {_PERMISSIONS}")
        return False

    def listing(self, folder: str, depth: Depth) -> list[str] | None:
        try:
            top = listing(Path(folder))
            levels = depth(top)
            return listing(Path(folder), levels) if levels else top
        except PermissionError:  # A folder may let others open its files, and not list them.
            return None
        except OSError:
            return []

    def existing(self, folder: str, names: Sequence[str]) -> list[str]:
        return [name for name in names if os.path.lexists(Path(folder, name))]

    def sizes(self, folder: str, names: Sequence[str]) -> dict[str, int]:
        paths = {name: Path(folder, name) for name in names}
        return {
            name: os.path.getsize(path)
            for name, path in paths.items()
            if os.path.isfile(path) and os.access(path, os.R_OK)
        }

    def open(self, folder: str, names: Sequence[str]) -> None:
        for name in names:
            remedy = f"it is a part of {self.shown(self.path)}; copy that again"
            self._open(os.path.join(folder, name), remedy)

    def _on_disk(self, path: str) -> Path:
        return Path(path)

    def _open(self, path: str, remedy: str) -> None:
        if path in self._fds:
            return
        file = self._on_disk(path)
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            self._fds[path] = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            remedy = _PERMISSIONS if isinstance(error, PermissionError) else remedy
            raise folders.refusal(f"cannot open {file}: {error.strerror}; {remedy}") from None
        if not stat.S_ISREG(os.fstat(self._fds[path]).st_mode):
            raise folders.refusal(f"{file} is not a regular file; give a model's file or folder")

    def _read(self, path: str, size: int, offset: int) -> bytes:
        try:
            return os.pread(self._fds[path], size, offset)
        except OSError as error:
            raise failure(self.shown(path), f"{error.strerror}; check its disk") from None

    def start_of(self, path: str, size: int) -> bytes:
        return self._read(path, size, 0)

    def reader(self, path: str) -> io.BufferedReader:
        return open(self._fds[path], "rb", closefd=False)

    def offer(
        self, origin: Origin, paths: Sequence[str], small: Sequence[str]
    ) -> tuple[Origin, list[int]]:
        digest = hashlib.blake2b(digest_size=16)
        for path in paths:
            start = max(0, os.fstat(self._fds[path]).st_size - _FINGERPRINT_BYTES)
            digest.update(self._read(path, _FINGERPRINT_BYTES, start))
        fds = [self._fds[path] for path in (*paths, *small)]
        target = render.plain(os.path.realpath(origin.path))
        if origin.path.startswith("/") and target != origin.path:
            origin = dataclasses.replace(origin, target=target)
        return dataclasses.replace(origin, fingerprint=digest.digest()), fds

    def close(self) -> None:
        fds, self._fds = self._fds, {}
        close_all(fds.values())


def listing(folder: Path, depth: int = 0, most: int | None = None) -> list[str]:
    """The paths of the files, down to `depth` subfolders. With `most` entries or more, none."""
    with os.scandir(folder) as found:
        entries = list(itertools.islice(found, most))
    if len(entries) == most:
        return []
    names = []
    for entry in entries:
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
            names.append(entry.name)
        elif depth and not entry.name.startswith("."):
            try:
                inner = listing(folder / entry.name, depth - 1, folders.DATA_SET_ENTRIES)
            except OSError:
                usual = (*folders.WEIGHTS, *CONFIGURATION)
                inner = [name for name in usual if os.path.lexists(folder / entry.name / name)]
            names += (f"{entry.name}/{each}" for each in inner)
    return sorted(names)


def _absolute(source: str) -> Path:
    """As the kernel resolves it: `link/..` is the parent of the link's target."""
    path = Path(source).absolute()
    if ".." not in path.parts:
        return path
    rest = path.parts[::-1].index("..")
    above = Path(*path.parts[: len(path.parts) - rest])
    if not os.path.isdir(above):
        return path
    return Path(os.path.realpath(above), *path.parts[len(path.parts) - rest :])
