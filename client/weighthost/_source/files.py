"""What it takes to load from one kind of place: a disk, the hub, a bucket or a web server."""

import abc
import io
from collections.abc import Callable, Sequence

from weighthost._common import render
from weighthost._common.closing import Closing
from weighthost._protocol.loading import Origin
from weighthost.errors import SourceError

# Says, from the names at a folder's top, how many subfolders deep to list it.
Depth = Callable[[list[str]], int]


class Files(Closing):
    """The files in one place, by their paths there. Owns whatever it opens.

    `path` is the file or folder that the source names, and `root` the name of the place itself.
    """

    path: str
    root = ""
    has_folders = True

    @abc.abstractmethod
    def shown(self, path: str) -> str:
        """The path as a user would write it, without any secret."""

    @abc.abstractmethod
    def names_a_file(self) -> bool:
        """Whether `path` is a file. Otherwise it is taken for a folder."""

    @abc.abstractmethod
    def listing(self, folder: str, depth: Depth) -> list[str] | None:
        """The paths of a folder's files, within it. None if it cannot be listed."""

    @abc.abstractmethod
    def existing(self, folder: str, names: Sequence[str]) -> list[str]:
        """Which of these files a folder has, where it cannot be listed."""

    @abc.abstractmethod
    def sizes(self, folder: str, names: Sequence[str]) -> dict[str, int]:
        """The sizes of those of the existing files that can be read."""

    @abc.abstractmethod
    def open(self, folder: str, names: Sequence[str]) -> None:
        """Fix the versions of these files, for the methods below. Raises if one is missing."""

    @abc.abstractmethod
    def start_of(self, path: str, size: int) -> bytes: ...

    @abc.abstractmethod
    def reader(self, path: str) -> io.BufferedReader: ...

    @abc.abstractmethod
    def offer(
        self, origin: Origin, paths: Sequence[str], small: Sequence[str]
    ) -> tuple[Origin, list[int]]:
        """`origin` with its fingerprint, and a file descriptor for each of `paths` and `small`."""

    def why_empty(self, folder: str) -> SourceError | None:
        """What is known of a folder in which nothing was found, apart from that."""
        return None


def failure(shown: str, why: str) -> SourceError:
    return SourceError(render.plain(f"cannot read {shown}: {why}"))
