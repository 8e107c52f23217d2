"""Objects, read in ranges of one version each: in a bucket and, through `web`, on a web server."""

import abc
import contextlib
import copy
import dataclasses
import functools
import hashlib
import io
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple, Self

import obstore

from weighthost._common import render
from weighthost._protocol.loading import Origin
from weighthost._segments.spans import Span
from weighthost._source import address
from weighthost._source.choice import Choice
from weighthost._source.files import Depth, Files, failure
from weighthost._source.folders import DATA_SET_ENTRIES
from weighthost._source.storage import clients
from weighthost._source.storage.blocks import BlockDigests
from weighthost._source.storage.clients import REQUESTS_AT_ONCE
from weighthost._source.storage.failures import CHANGED, RefusedError, explained
from weighthost._source.streams import StreamServer
from weighthost.errors import SourceError, UsageError

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

# Small enough to stay in a core's cache on its way to the loader.
CHUNK_BYTES = 256 << 10

# The tags that object stores make of an object's content, or of each write to it. A gateway to a
# file system may give a constant instead, or make a tag of the size and the date.
_CONTENT_TAG = re.compile(r'"?(?!0{32})([0-9a-f]{32}(-\d+)?|0x[0-9A-F]{15,16})"?')

# obstore's threads start once, and a forked child would wait for them for ever.
_STARTED_IN = os.getpid()

_WITHOUT_TLS = "it came over http://, where others on the network can change it; prefer https://"
_HASHED = (
    "its server gives no strong ETag that is known to change with the content, so each load "
    "fetches it once more, to compare it"
)

# Takes a load's files from a place.
Choose = Callable[[Files], Choice]


class Object(NamedTuple):
    """One version of an object. Only a web server may give no `tag`, or a weak one."""

    size: int
    tag: str | None
    modified: datetime
    in_object_store: bool = True

    @classmethod
    def of(cls, meta: "ObjectMeta") -> "Object":
        return cls(meta["size"], meta["e_tag"], meta["last_modified"])

    @property
    def is_proof(self) -> bool:
        """Whether other content would have another tag."""
        is_of_content = self.in_object_store and _CONTENT_TAG.fullmatch(self.tag or "")
        return bool(is_of_content) or not self.size

    @property
    def has_strong_tag(self) -> bool:
        return bool(self.tag and not self.tag.startswith("W/"))

    @property
    def version(self) -> tuple[object, ...]:
        # Azure quotes a tag in a header, and not in a listing.
        tag = (self.tag or "").strip('"')
        return (self.size, tag) if self.has_strong_tag else (self.size, tag, str(self.modified))


class Answer(NamedTuple):
    """A range of an object. It `resumes` if `chunks` takes up a dropped connection by itself."""

    found: Object
    chunks: Iterable[bytes]
    resumes: bool


class Store(Files):
    """A file's path is its object's key. Once offered, it answers the loader until it is closed."""

    def __init__(self, source: str, choose: Choose) -> None:
        self._choose = choose
        shown = address.shown(source)
        self._scheme, _, rest = shown.partition("://")
        self.root, _, path = rest.partition("/")
        self.path = path.strip("/")
        self._objects: dict[str, Object] = {}
        # Of the objects whose tags prove nothing.
        self._digests: dict[str, BlockDigests] = {}
        # The first answer that something is not to be had.
        self._refusal: SourceError | None = None
        self._server: StreamServer | None = None
        if not re.fullmatch(r"[\w.:\[\]-]+", self.root):
            example = "bucket/key" if self.has_folders else "host/path"
            raise failure(shown, f"it is no address; write {self._scheme}://{example}")
        if os.getpid() != _STARTED_IN:
            raise UsageError(
                f"cannot read {shown} in a process that was forked after its parent used object "
                "storage; load it in the parent and attach by name, or start workers with spawn"
            )

    @abc.abstractmethod
    def _get(self, key: str, start: int, end: int, tag: str | None = None) -> Answer:
        """Ask for a range, if possible of the version that has `tag`."""

    def shown(self, path: str) -> str:
        return f"{self._scheme}://{self.root}" + (f"/{path}" if path else "")

    def names_a_file(self) -> bool:
        if not self.path:
            return False
        try:
            self._objects[self.path] = found = self._find(self.path)
        except RefusedError as refusal:
            self._refusal = refusal.error
            return False
        if not found.size:  # That may stand in for a folder.
            self._refusal = failure(self.shown(self.path), "it is empty; upload it again")
        return found.size > 0

    def _list(self, folder: str, *, deep: bool) -> Iterator[tuple[str, Object | None]]:
        """A folder's objects by key, and its subfolders with None. If `deep`, all objects below."""
        raise NotImplementedError

    def listing(self, folder: str, depth: Depth) -> list[str] | None:
        if not self.has_folders:
            return None
        start = len(folder) + 1 if folder else 0
        try:
            with explained(self.shown(folder), refusals=True):
                top = list(self._list(folder, deep=False))
            levels = depth([key[start:] for key, found in top if found])
            folders = [key for key, found in top if not found]
            subfolders = [each for each in folders if each[start:][:1] != "."]
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                inner = pool.map(self._below, subfolders[:DATA_SET_ENTRIES] if levels else ())
                objects = {key: found for key, found in itertools.chain(top, *inner) if found}
        except RefusedError as refusal:
            self._refusal = self._refusal or refusal.error
            return None
        # Consoles and file systems on buckets stand an empty object in for each folder.
        marks = {key.rpartition("/")[0] for key in objects} | {folder, *folders}
        files = {
            key: found
            for key, found in objects.items()
            if (found.size or key not in marks) and key[start:].count("/") <= levels
        }
        self._objects = files | self._objects  # What has been read from stays at its version.
        return [key[start:] for key in files]

    def _below(self, subfolder: str) -> list[tuple[str, Object | None]]:
        with explained(self.shown(subfolder), refusals=True):
            found = [*itertools.islice(self._list(subfolder, deep=True), DATA_SET_ENTRIES)]
        return found if len(found) < DATA_SET_ENTRIES else []

    def why_empty(self, folder: str) -> SourceError:
        why = "there are no weights there; check the address"
        return self._refusal or failure(self.shown(folder), why)

    def _find(self, key: str) -> Object:
        """Not with HEAD, which a presigned URL does not allow, and whose errors give no cause."""
        try:
            with explained(self.shown(key), refusals=True):
                found, chunks, _ = self._get(key, 0, 1)
                list(chunks)  # So that the connection can be used again.
        except RefusedError as refusal:
            if refusal.status != 416:
                raise
            return Object(0, '"empty"', datetime.min)
        if not (found.tag or found.modified.timestamp()):
            why = "its server gives no ETag or date, so a change half way would go unnoticed"
            raise failure(self.shown(key), f"{why}; download it, and load the file")
        return found

    def existing(self, folder: str, names: Sequence[str]) -> list[str]:
        """Those that can be read. To whoever may not list, S3 calls a missing object forbidden."""

        def find(key: str) -> None:
            with contextlib.suppress(RefusedError):
                self._objects[key] = self._find(key)

        keys = {name: posixpath.join(folder, name) for name in names}
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            list(pool.map(find, {*keys.values()} - self._objects.keys()))
        return [name for name, key in keys.items() if key in self._objects]

    def sizes(self, folder: str, names: Sequence[str]) -> dict[str, int]:
        return {name: self._objects[posixpath.join(folder, name)].size for name in names}

    def open(self, folder: str, names: Sequence[str]) -> None:
        if missing := sorted({*names} - {*self.existing(folder, names)}):
            why = f"its part {render.some(missing, 4)} is missing, or not yours to read"
            raise failure(self.shown(folder), f"{why}; let the upload finish, or upload it again")

    def _read(self, key: str, offset: int, size: int) -> Iterator[bytes]:
        if key in self._digests:
            return self._digests[key].read(offset, size)
        return self._fetch(key, offset, size)

    def _fetch(self, key: str, offset: int, size: int) -> Iterator[bytes]:
        end = offset + size
        for is_last in clients.attempts():
            if offset == end:
                return
            answer = self._request(key, offset, end)
            try:
                with explained(self.shown(key)):
                    for chunk in answer.chunks:
                        offset += len(chunk)
                        yield chunk
                return
            except SourceError:
                if answer.resumes or is_last:
                    raise

    def _request(self, key: str, start: int, end: int) -> Answer:
        file, changed = self._objects[key], failure(self.shown(key), CHANGED)
        try:
            with explained(self.shown(key), refusals=True):
                answer = self._get(key, start, end, file.tag if file.has_strong_tag else None)
        except RefusedError as refusal:
            raise (changed if refusal.status in (404, 416) else refusal.error) from None
        if answer.found.version != file.version:  # A server may ignore the condition.
            raise changed
        return answer

    def start_of(self, path: str, size: int) -> bytes:
        return b"".join(self._read(path, 0, min(size, self._objects[path].size)))

    def reader(self, path: str) -> io.BufferedReader:
        read = functools.partial(self._read, path)
        return _Fetched(-1, 0, self._objects[path].size, read).open()

    def _identity(self, key: str) -> tuple[object, ...]:
        """Differs if the content does. Where the tag need not, the content is hashed."""
        file = self._objects[key]
        if file.is_proof:
            return file.version
        fetch = functools.partial(self._fetch, key)
        self._digests[key] = BlockDigests(fetch, file.size, self.shown(key))
        return (self._digests[key].whole,)

    def offer(
        self, origin: Origin, paths: Sequence[str], small: Sequence[str]
    ) -> tuple[Origin, list[int]]:
        keys, notes = [*paths, *small], origin.notes
        files = [self._objects[key] for key in keys]
        if self._scheme == "http":
            notes += (_WITHOUT_TLS,)
        if not all(file.is_proof for file in files):
            notes += (_HASHED,)
        facts = [origin.path, *((key, self._identity(key)) for key in keys)]
        origin = dataclasses.replace(
            origin,
            fingerprint=hashlib.blake2b(repr(facts).encode(), digest_size=16).digest(),
            notes=notes,
            sizes=tuple(file.size for file in files),
        )
        self._server = StreamServer(
            lambda index, *range: self._read(keys[index], *range),
            confirm=lambda: self._confirm(origin.path, keys),
        )
        return origin, [self._server.fd] * len(files)

    def _confirm(self, shown: str, keys: Sequence[str]) -> None:
        """Raise unless a load that began now would take the same files."""
        if len(keys) == 1:
            return  # It has been read at one version.
        remedy = "let its upload finish, and load it again"
        # First, so that an upload which ends meanwhile shows in the second look.
        if unfinished := self._unfinished(keys):
            why = f"a newer {render.some(unfinished, 4)} is only partly uploaded"
            raise failure(shown, f"{why}; {remedy}, or abort that multipart upload")
        fresh = self._afresh()
        choice = self._choose(fresh)
        before = {(key, self._objects[key].version) for key in keys}
        now = {(key, fresh._objects[key].version) for key in choice.paths + choice.small_paths}
        if changed := sorted({posixpath.basename(key) for key, _ in before ^ now}):
            why = f"its {render.some(changed, 4)} changed while it was being read"
            raise failure(shown, f"{why}; {remedy}")

    def _afresh(self) -> Self:
        """The same place, with nothing known of its objects."""
        fresh = copy.copy(self)
        fresh._objects, fresh._digests, fresh._refusal = {}, {}, None
        return fresh

    def _unfinished(self, keys: Sequence[str]) -> list[str]:
        """The names of those objects whose next version is known to be on its way."""
        return []

    def close(self) -> None:
        if self._server:
            self._server.close()


@dataclasses.dataclass(frozen=True)
class _Fetched(Span):
    fetch: Callable[[int, int], Iterator[bytes]]

    def part(self, offset: int, size: int) -> Span:
        return dataclasses.replace(self, offset=self.offset + offset, size=size)

    def read_into(self, buffer: memoryview) -> None:
        buffer[: self.size] = b"".join(self.fetch(self.offset, self.size))


class Bucket(Store):
    """In S3, Google Cloud Storage or Azure."""

    def __init__(self, source: str, choose: Choose) -> None:
        super().__init__(source, choose)
        with explained(self.shown(self.path)):
            self._s3 = clients.S3(self.root) if self._scheme == "s3" else None
            self._client = self._s3.store if self._s3 else clients.bucket(self._scheme, self.root)

    def _unfinished(self, keys: Sequence[str]) -> list[str]:
        """Only S3 shows uploads. One that is older than its object was given up, and done again."""
        if self._s3 is None:
            return []
        with explained(self.shown(self.path)), ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            begun = dict(zip(keys, pool.map(self._s3.uploads_begun, keys), strict=True))
        return [
            posixpath.basename(key)
            for key, times in begun.items()
            if any(time > self._objects[key].modified for time in times)
        ]

    def _get(self, key: str, start: int, end: int, tag: str | None = None) -> Answer:
        options: GetOptions = {"range": (start, end)}
        if tag:
            options["if_match"] = tag
        result = obstore.get(self._client, key, options=options)
        found = Object.of(result.meta)
        return Answer(found, result.stream(CHUNK_BYTES), resumes=bool(found.tag))

    def _list(self, folder: str, *, deep: bool) -> Iterator[tuple[str, Object | None]]:
        if deep:
            metas = itertools.chain.from_iterable(obstore.list(self._client, folder))
            return ((meta["path"], Object.of(meta)) for meta in metas)
        top = obstore.list_with_delimiter(self._client, folder or None)
        objects = ((meta["path"], Object.of(meta)) for meta in top["objects"])
        return itertools.chain(objects, dict.fromkeys(top["common_prefixes"]).items())
