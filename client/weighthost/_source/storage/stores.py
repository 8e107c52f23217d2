"""Objects, read in ranges of one version each: in a bucket and, through `web`, on a web server."""

import abc
import contextlib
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
from typing import TYPE_CHECKING, NamedTuple

import obstore

from weighthost._common import render
from weighthost._protocol.loading import Origin
from weighthost._segments.spans import Span
from weighthost._source import address
from weighthost._source.files import Depth, Files, failure
from weighthost._source.folders import DATA_SET_ENTRIES
from weighthost._source.storage import clients
from weighthost._source.storage.failures import CHANGED, RefusedError, explained
from weighthost._source.streams import StreamServer
from weighthost.errors import SourceError, UsageError

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta
    from obstore.store import ObjectStore

REQUESTS_AT_ONCE = 16

# Small enough to stay in a core's cache on its way to the loader.
CHUNK_BYTES = 256 << 10

# Large enough that a request's latency is lost in it, and small enough to keep several going.
_HASHED_BYTES = 32 << 20

# obstore's threads start once, and a forked child would wait for them for ever.
_STARTED_IN = os.getpid()

_WITHOUT_TLS = "it came over http://, where others on the network can change it; prefer https://"
_HASHED = (
    "its server gives no strong ETag that is known to change with the content, so each load "
    "fetches it once more, to compare it"
)


class Object(NamedTuple):
    """One version of an object. Only a web server may give no `tag`, or a weak one.

    Only `in_object_store` does other content always have another tag.
    """

    size: int
    tag: str | None
    modified: datetime
    in_object_store: bool = True

    @classmethod
    def of(cls, meta: "ObjectMeta") -> "Object":
        return cls(meta["size"], meta["e_tag"], meta["last_modified"])

    @property
    def is_proof(self) -> bool:
        return self.in_object_store and self.has_strong_tag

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


def ask(client: "ObjectStore", key: str, start: int, end: int, tag: str | None) -> Answer:
    options: GetOptions = {"range": (start, end)}
    if tag:
        options["if_match"] = tag
    result = obstore.get(client, key, options=options)
    found = Object.of(result.meta)
    return Answer(found, result.stream(CHUNK_BYTES), resumes=bool(found.tag))


class Store(Files):
    """A file's path is its object's key. Once offered, it answers the loader until it is closed."""

    def __init__(self, source: str) -> None:
        shown = address.shown(source)
        self._scheme, _, rest = shown.partition("://")
        self.root, _, path = rest.partition("/")
        self.path = path.strip("/")
        self._objects: dict[str, Object] = {}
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

        def digest(offset: int) -> bytes:
            hashed = hashlib.sha256()
            for chunk in self._read(key, offset, min(_HASHED_BYTES, file.size - offset)):
                hashed.update(chunk)
            return hashed.digest()

        if file.is_proof:
            return file.version
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return tuple(pool.map(digest, range(0, file.size, _HASHED_BYTES)))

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
        self._server = StreamServer(lambda index, *range: self._read(keys[index], *range))
        return origin, [self._server.fd] * len(files)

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

    def __init__(self, source: str) -> None:
        super().__init__(source)
        with explained(self.shown(self.path)):
            self._client = clients.for_bucket(self._scheme, self.root)

    def _get(self, key: str, start: int, end: int, tag: str | None = None) -> Answer:
        return ask(self._client, key, start, end, tag)

    def listing(self, folder: str, depth: Depth) -> list[str] | None:
        start = len(folder) + 1 if folder else 0
        try:
            with explained(self.shown(folder), refusals=True):
                top = obstore.list_with_delimiter(self._client, folder or None)
            levels = depth([each["path"][start:] for each in top["objects"]])
            subfolders = [each for each in top["common_prefixes"] if each[start:][:1] != "."]
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                inner = pool.map(self._below, subfolders[:DATA_SET_ENTRIES] if levels else ())
                metas = {each["path"]: each for each in itertools.chain(top["objects"], *inner)}
        except RefusedError as refusal:
            self._refusal = self._refusal or refusal.error
            return None
        # Consoles and file systems on buckets stand an empty object in for each folder.
        marks = {key.rpartition("/")[0] for key in metas} | {folder, *top["common_prefixes"]}
        found = {
            key: Object.of(meta)
            for key, meta in metas.items()
            if (meta["size"] or key not in marks) and key[start:].count("/") <= levels
        }
        self._objects = found | self._objects  # What has been read from stays at its version.
        return [key[start:] for key in found]

    def _below(self, subfolder: str) -> list["ObjectMeta"]:
        with explained(self.shown(subfolder), refusals=True):
            pages = obstore.list(self._client, subfolder)
            found = [*itertools.islice(itertools.chain.from_iterable(pages), DATA_SET_ENTRIES)]
        return found if len(found) < DATA_SET_ENTRIES else []
