"""Fetching `hf://org/name[/path][@revision]` into the Hugging Face cache of the caller."""

import contextlib
import dataclasses
import importlib.util
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from weighthost._common import render
from weighthost._protocol.loading import CONFIGURATION, MAX_SMALL_BYTES, MAX_SMALL_FILES, Origin
from weighthost._source import disk, folders, small_files
from weighthost._source.address import without_secrets
from weighthost._source.files import Depth
from weighthost.errors import WeightHostError

SCHEME = "hf://"

_UNLISTED = "the hub did not list its files, so the small files are the cached ones"

# The hub's own spelling has the path after the revision. Any other slash is a part of a branch.
_REVISION_AND_PATH = re.compile(r"(main|[0-9a-f]{40}|refs/(?:pr|convert)/\w+)/(.+)")


class Hub(disk.Disk):
    """A repository's files. Each is downloaded when it is opened, and then lies on the disk.

    The first download fixes the commit, which keeps the files together if the branch moves.
    """

    def __init__(self, address: str, variant: str | None, subfolder: str | None) -> None:
        super().__init__(address)
        if not importlib.util.find_spec("huggingface_hub"):
            raise folders.refusal(
                f"loading {address} needs huggingface_hub; install weighthost's `hub` extra"
            )
        place, _, revision = address.removeprefix(SCHEME).partition("@")
        if match := _REVISION_AND_PATH.fullmatch(revision):
            place, revision = f"{place}/{match[2]}", match[1]
        parts = place.strip("/").split("/")
        self.root, self.path = "/".join(parts[:2]), "/".join(parts[2:])
        if not folders.is_inside(self.path):
            raise folders.refusal(f"{address} points outside its repository; check the path")
        self._revision, self._suffix = revision or None, f"@{revision}" if revision else ""
        self._sizes: dict[str, int] = {}
        self._fetched: dict[str, Path] = {}
        self._snapshot: Path | None = None
        self._is_listed = self._cached_only = False
        folder = posixpath.join(self.path, *PurePosixPath(subfolder or "").parts)
        with self._explained():
            self._list(folder, variant)
            if self.names_a_file():
                folder = posixpath.dirname(self.path)
            names = self.listing(folder)
            if folder and not names:
                raise folders.no_such_subfolder(f"{SCHEME}{self.root}", folder, self._sizes)
            self._learn_of(posixpath.join(folder, "config.json"))
        # Before the weights, so that a cache with the weights has all the rest too.
        small = (posixpath.join(folder, name) for name in small_files.choose(names))
        self._fetch_all([p for p in small if self._sizes[p] <= MAX_SMALL_BYTES][:MAX_SMALL_FILES])

    def shown(self, path: str) -> str:
        if path == self.path:
            return self._source
        return f"{SCHEME}{PurePosixPath(self.root, path)}{self._suffix}"

    def names_a_file(self) -> bool:
        return self.path in self._sizes

    def listing(self, folder: str, depth: Depth | None = None) -> list[str]:
        prefix = posixpath.join(folder, "")
        return [path.removeprefix(prefix) for path in self._sizes if path.startswith(prefix)]

    def sizes(self, folder: str, names: Sequence[str]) -> dict[str, int]:
        paths = {name: posixpath.join(folder, name) for name in names}
        return {
            name: self._sizes[path] or os.path.getsize(self._on_disk(path))
            for name, path in paths.items()
        }

    def open(self, folder: str, names: Sequence[str]) -> None:
        self._fetch_all([posixpath.join(folder, name) for name in names])
        super().open(folder, names)

    def offer(
        self, origin: Origin, paths: Sequence[str], small: Sequence[str]
    ) -> tuple[Origin, list[int]]:
        notes = origin.notes if self._is_listed else (_UNLISTED, *origin.notes)
        origin = dataclasses.replace(origin, commit=self._revision, notes=notes)
        return super().offer(origin, paths, small)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except WeightHostError:
            raise
        except Exception as error:
            cause = render.one_line(without_secrets(str(error)))[:400].rstrip(".")
            remedy = "check the network and the cache's disk, or try later"
            if _is_refusal(error) or isinstance(error, ValueError):
                remedy = "check the name, and that HF_TOKEN gives access to it"
            raise folders.refusal(f"cannot download {self._source}: {cause}; {remedy}") from None

    def _list(self, folder: str, variant: str | None) -> None:
        from huggingface_hub import model_info

        try:
            found = model_info(self.root, revision=self._revision, files_metadata=True, timeout=10)
        except Exception as error:
            # A mirror may serve files and no lists. After any other error, only the cache is left.
            self._cached_only = not _is_refusal(error)
            self._fetch_usual_names(folder, variant)
            if self._snapshot:
                depth = small_files.DEPTH + len(PurePosixPath(folder).parts)
                self._sizes = dict.fromkeys(disk.listing(self._snapshot, depth), 0)
            if not any(folders.is_weights(posixpath.basename(path)) for path in self._sizes):
                raise
        else:
            self._sizes = {each.rfilename: each.size or 0 for each in found.siblings or ()}
            self._is_listed = True

    def _fetch_usual_names(self, folder: str, variant: str | None) -> None:
        from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

        def fetch(*path: str) -> Path | None:
            with contextlib.suppress(absent):
                return self._fetch(posixpath.join(*path))
            return None

        absent = LocalEntryNotFoundError if self._cached_only else RemoteEntryNotFoundError
        if self.path and fetch(self.path):
            return
        found = {name: fetch(folder, name) for name in (*CONFIGURATION, folders.PIPELINE_INDEX)}
        config = found["config.json"]
        stated = config and folders.named_in(self.shown(folder), config.read_bytes())
        for name in [stated] if stated else folders.with_variant(variant):
            if fetch(folder, name):
                return

    def _learn_of(self, path: str) -> None:
        """Fetch the file, unless the hub has said, now or earlier, that there is none."""
        from huggingface_hub import try_to_load_from_cache
        from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

        if self._is_listed and path not in self._sizes:
            with contextlib.suppress(Exception):
                self._fetch(path)  # So that the cache knows of the absence when it is offline.
            return
        try:
            self._fetch(path)
            self._sizes.setdefault(path, 0)
        except RemoteEntryNotFoundError:
            pass
        except LocalEntryNotFoundError:
            if try_to_load_from_cache(self.root, path, revision=self._revision) is None:
                raise

    def _fetch(self, path: str) -> Path:
        from huggingface_hub import hf_hub_download

        if path not in self._fetched:
            file = hf_hub_download(
                self.root, path, revision=self._revision, local_files_only=self._cached_only
            )
            self._fetched[path] = Path(file)
            self._snapshot = Path(file).parents[path.count("/")]
            self._revision = self._snapshot.name
        return self._fetched[path]

    def _on_disk(self, path: str) -> Path:
        with self._explained():
            return self._fetch(path)

    def _fetch_all(self, paths: Sequence[str]) -> None:
        from concurrent.futures import ThreadPoolExecutor

        if paths and self._snapshot is None:
            self._on_disk(paths[0])
        with ThreadPoolExecutor(max_workers=8) as pool:
            list(pool.map(self._on_disk, paths))


def _is_refusal(error: Exception) -> bool:
    return getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404)
