"""Which files make up a source, wherever it lies."""

import functools
import posixpath
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Literal

from weighthost._common import render
from weighthost._protocol import MAX_CONFIGURATION_BYTES
from weighthost._protocol.loading import CONFIGURATION
from weighthost._source import folders, small_files
from weighthost._source.files import Depth, Files
from weighthost.errors import SourceError, UsageError

# What the weights are to be: nothing but a package, a model of their own, or a package's weights.
Role = Literal["package", "model", "weights"]

_UNLISTED = "its folder cannot be listed, so only files with the usual names were looked for"


def _usual_depth(top: list[str]) -> int:
    """Subfolders matter for a library's small files, and to say which of them have weights."""
    if any(mark in top for mark in small_files.MARKS):
        return small_files.DEPTH
    return 0 if any(map(folders.is_weights, top)) else 1


class Folder:
    """`names` are all its files or, where it cannot be listed, those that were guessed."""

    def __init__(self, files: Files, path: str, depth: Depth = _usual_depth) -> None:
        self.path, self._files = path, files
        listed = files.listing(path, depth)
        self.is_listed, self.names = listed is not None, set(listed or ())
        self._guessed: set[str] = set()

    def guess(self, names: Iterable[str], subfolders: Iterable[str] = ("",)) -> None:
        if not self.is_listed:
            new = {posixpath.join(at, name) for name in names for at in subfolders} - self._guessed
            self._guessed |= new
            self.names.update(self._files.existing(self.path, sorted(new)))

    def text(self, name: str) -> bytes:
        """Of a configuration file. Empty if the folder lacks it."""
        if name not in self.names:
            return b""
        self._files.open(self.path, [name])
        return self._files.start_of(posixpath.join(self.path, name), MAX_CONFIGURATION_BYTES)


class Choice:
    """Opens a source's files. `names` are the weights' paths in their folder, the main one first.

    `small_files` are the others' paths there. `path` is the file or folder that was meant. The
    files are a set unless they are one file that was asked for by name.
    """

    def __init__(
        self, files: Files, variant: str | None, subfolder: str | None, role: Role
    ) -> None:
        self._files, self.path = files, files.path
        self.names: list[str] = []
        self.notes: tuple[str, ...] = ()
        self._subfolders = [""]
        self.is_file = files.names_a_file()
        if not self.is_file:
            self.path = posixpath.join(self.path, *PurePosixPath(subfolder or "").parts)
        elif variant or subfolder:
            option = "--variant" if variant else "--subfolder"
            shown = render.plain(self.shown)
            raise UsageError(f"{option} chooses within a folder, and {shown} is none")
        elif self.path.endswith(folders.DISTRIBUTED_DATA):  # It stands for its checkpoint.
            self.is_file, self.path = False, posixpath.dirname(self.path)
        self._at = posixpath.dirname(self.path) if self.is_file else self.path
        if self.is_file:
            self._take_file(posixpath.basename(self.path))
        else:
            self._check_found(variant, subfolder)
            self._take_folder(variant)
        self.small_files = () if role == "package" else self._take_small_files(role)
        self.paths = [self.path_of(name) for name in self.names]
        self.small_paths = [self.path_of(name) for name in self.small_files]

    @property
    def shown(self) -> str:
        return self._files.shown(self.path)

    @functools.cached_property
    def _folder(self) -> Folder:
        """Not listed for a file that stands alone."""
        return Folder(self._files, self._at)

    def path_of(self, name: str) -> str:
        return posixpath.join(self._at, name)

    def _take_file(self, name: str) -> None:
        beside: set[str] = set()
        if folders.is_rank(name):
            self._folder.guess([name, folders.second_rank(name)])
            beside = self._folder.names
        folders.check_whole(self.shown, name, beside)
        self._take_with_parts(name)

    def _check_found(self, variant: str | None, subfolder: str | None) -> None:
        files, folder = self._files, self._folder
        folder.guess([*folders.with_variant(variant), *CONFIGURATION, folders.PIPELINE_INDEX])
        if folder.names:
            return
        if subfolder and (above := Folder(files, files.path, lambda top: 1).names):
            raise folders.no_such_subfolder(files.shown(files.path), subfolder, above)
        if error := files.why_empty(self.path):
            # A web server says the same of a folder as of a missing file.
            name = posixpath.basename(self.path)
            may_be_folder = not files.has_folders and not folders.is_weights(name)
            raise self._with_cause(error) if may_be_folder else error

    def _take_folder(self, variant: str | None) -> None:
        folder, shown = self._folder, self.shown
        is_pipeline = folders.is_pipeline(folder.names)
        text = folder.text(folders.PIPELINE_INDEX if is_pipeline else "config.json")
        components: tuple[str, ...] = ()
        try:
            if is_pipeline:
                main, named = folders.PIPELINE_INDEX, folders.named_components(shown, text)
                self._subfolders += named
                folder.guess([*folders.with_variant(variant), *folders.WEIGHTS], self._subfolders)
                components, self.notes = folders.components(shown, folder.names, named, variant)
            else:
                stated = folders.named_in(shown, text)
                main, self.notes = folders.choose(shown, folder.names, stated, variant)
        except SourceError as error:
            raise self._with_cause(error) from None
        self._take_with_parts(main)
        self._files.open(self._at, components)  # At once, since that may download them.
        for name in components:
            at = name.partition("/")[0]
            self._take([name, *(f"{at}/{each}" for each in self._shards(name))])

    def _with_cause(self, error: SourceError) -> SourceError:
        """In a folder that cannot be listed, weights may be there and not be found."""
        if self._folder.is_listed:
            return error
        return SourceError(
            f"{error}. A folder there cannot be listed, so only the usual names were looked for, "
            "and no distributed checkpoint; name the weights' file, or download the folder"
        )

    def _take_with_parts(self, main: str) -> None:
        self._take([main])
        if main == folders.DISTRIBUTED_INDEX:
            parts = folders.distributed_data(self.shown, self._folder.names)
        else:
            parts = self._shards(main)
        self.is_set = bool(parts) or not self.is_file
        if self.is_set:
            self._folder.guess(CONFIGURATION)
            self._take([*parts, *(name for name in CONFIGURATION if name in self._folder.names)])

    def _take(self, names: list[str]) -> None:
        self._files.open(self._at, names)
        self.names = list(dict.fromkeys(self.names + names))

    def _shards(self, name: str) -> list[str]:
        path = self.path_of(name)
        start_of = functools.partial(self._files.start_of, path)
        return folders.shards(start_of, self._files.shown(path))

    def _take_small_files(self, role: Role) -> tuple[str, ...]:
        """Open and return the small files that are not among `names`.

        A file with a name of its own stands alone, whatever lies beside it. Only for a package does
        it bring a config.json, which says how to make the tensors that the file lacks.
        """
        if not (self.is_set or folders.is_standard(self.names[0])):
            return self._configuration() if role == "weights" else ()
        folder = self._folder
        folder.guess(small_files.MARKS)
        is_guessed = not folder.is_listed and bool(small_files.choose(folder.names))
        if is_guessed:
            folder.guess(small_files.USUAL, self._subfolders)
        wanted = small_files.choose(folder.names)
        found, notes = small_files.within_limits(wanted, self._files.sizes(self._at, wanted))
        if is_guessed:
            notes.append(_UNLISTED)
        self._files.open(self._at, found)
        self.notes += tuple(notes)
        return tuple(name for name in found if name not in self.names)

    def _configuration(self) -> tuple[str, ...]:
        self._folder.guess(["config.json"])
        found = tuple(self._files.sizes(self._at, [*self._folder.names & {"config.json"}]))
        return found if found and folders.is_transformers(self._folder.text(*found)) else ()
