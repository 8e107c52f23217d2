"""A version that this process holds for others to read, and each part's digest and checksum.

The digest says whether a daemon has the part already. Another user could profit from a collision
there, so it is cryptographic: BLAKE3, since SHA-256 can be slower than sending the part again. The
checksum says whether the part arrived whole from a source that is trusted anyway. Every byte that
travels goes through it twice, so it is the still faster XXH3, of 128 bits.
"""

import contextlib
import dataclasses
import errno
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future

import blake3
import xxhash

from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._protocol.manifest import PUBLICATION, Manifest
from weighthost._protocol.names import split_version
from weighthost._protocol.reports import ModelInfo
from weighthost._protocol.shards import Shard
from weighthost._publish.transfer import placement
from weighthost._publish.transfer.description import Chunk, Description, ShardDescription, Span, cut
from weighthost._rpc.connection import Connection
from weighthost._rpc.current import use_current
from weighthost._segments.hashing import Hasher, combined
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.spans import Mapped, read
from weighthost._transport.address import StrPath
from weighthost._transport.channel import close_all

# Waits for a hash that is being taken.
Pending = Callable[[], bytes]

# A part never changes, so a process that sends version after version takes each digest once.
_MOST_REMEMBERED = 16384
_remembered: dict[bytes, bytes] = {}


def start_checksum(hasher: Hasher, memory: Mapped, chunk: Chunk) -> Future[bytes]:
    return hasher.start(xxhash.xxh3_128, chunk.spans_in(memory))


def start_digest(
    hasher: Hasher, held: ReusableParts, index: int, chunks: Sequence[Chunk]
) -> Pending:
    """The digest of these chunks of the held part with this index."""
    part = held.parts[index]
    key = part.id + hashlib.sha256(repr([chunk.spans for chunk in chunks]).encode()).digest()
    if known := _remembered.get(key):
        return lambda: known
    started = [hasher.start(blake3.blake3, each.spans_in(held.mapped(index))) for each in chunks]

    def result() -> bytes:
        digest = combined(started)
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        if part.kind != "ipc":  # Any client can write those.
            _remembered[key] = digest
        return digest

    return result


class Original:
    """A finished replica, which others copy. The caller owns `hasher` and `held`."""

    def __init__(
        self, hasher: Hasher, held: ReusableParts, chunks: Sequence[Sequence[Chunk]]
    ) -> None:
        self._hasher, self._held, self.chunks = hasher, held, chunks
        # Mapped now, since several threads may read. A part without chunks may not be mappable.
        self.memory = {part: held.mapped(part) for part, each in enumerate(chunks) if each}

    def read(self, chunk: Chunk) -> bytearray:
        return read(self.memory[chunk.part].part(chunk.offset, chunk.size))

    def digests(self, parts: Iterable[int]) -> dict[int, bytes]:
        pending = {
            part: start_digest(self._hasher, self._held, part, self.chunks[part]) for part in parts
        }
        return {part: digest() for part, digest in pending.items()}

    def checksums(self, parts: Iterable[int]) -> Callable[[], dict[int, bytes]]:
        """Returns what waits for them, so that they can be taken while the bytes travel."""
        pending = {
            part: [start_checksum(self._hasher, self.memory[part], c) for c in self.chunks[part]]
            for part in parts
        }
        return lambda: {part: combined(chunks) for part, chunks in pending.items()}


class Outgoing(Closing):
    """NAME's current version or NAME@N, with a lease on each shard.

    With `retired`, the version may be one that the daemon has to read again.
    """

    def __init__(
        self, socket: StrPath | None, name: str, label: str, *, retired: bool = False
    ) -> None:
        self._label, self._retired = label, retired
        bare, version = split_version(name)
        find = messages.Find(bare, version=version, shards=True, retired=retired)
        with Connection(socket) as connection:
            self.description = use_current(
                lambda: connection.request(find, messages.Models).models,
                lambda rows: self._hold(socket, rows),
            )

    def _hold(self, socket: StrPath | None, rows: Sequence[ModelInfo]) -> Description:
        first = rows[0]
        by_shard: dict[Shard, list[ModelInfo]] = {}
        for row in rows:
            by_shard.setdefault(row.shard, []).append(row)
        with contextlib.ExitStack() as owned:
            connection = owned.enter_context(Connection(socket))  # The leases end with it.
            shards = [self._attach(connection, each, owned) for each in by_shard.values()]
            history = connection.request(messages.History(first.name, False), messages.Versions)
            about = next(each for each in history.versions if each.version == first.version)
            hasher = owned.enter_context(Hasher())  # Last, so that it is closed first.
            self.shards = [Original(hasher, held, shard.chunks) for shard, held in shards]
            self._owned = owned.pop_all()
        described, metadata = tuple(shard for shard, _ in shards), json.dumps(about.metadata)
        return Description(
            first.name, first.version, first.source, metadata, first.pinned, described
        )

    def _attach(
        self, connection: Connection, replicas: Sequence[ModelInfo], owned: contextlib.ExitStack
    ) -> tuple[ShardDescription, ReusableParts]:
        row, gpu = placement.readable(replicas)
        request = messages.Attach(
            row.name,
            row.version,
            row.gpu_uuid,
            self._label,
            shard=row.shard,
            retired=self._retired,
            describe=True,
        )
        attached = connection.request(request, messages.Attached)
        fds = connection.take_fds(attached.descriptors)
        publication = PUBLICATION.unpack(attached.publication)
        publication = dataclasses.replace(publication, manifest=attached.manifest)
        parts = publication.parts
        close_all(fds[len(parts) :])  # The liveness lock: this lease is never resumed.
        lent = messages.Lent(attached.manifest, parts)
        held = owned.enter_context(ReusableParts(lent, fds[: len(parts)], gpu))
        devices = tuple(each.device for each in replicas)
        assert held.current
        return ShardDescription(row.shard, devices, publication, _chunks(held.current, held)), held

    def close(self) -> None:
        self._owned.close()


def _chunks(manifest: Manifest, held: ReusableParts) -> tuple[tuple[Chunk, ...], ...]:
    """A segment may also hold another model's tensors, and a library has a hole for its weights."""
    spans: list[set[Span]] = [set() for _ in held.parts]
    for tensor in manifest.tensors:
        part = manifest.segments[tensor.segment].descriptor
        spans[part].add((tensor.offset, tensor.offset + tensor.nbytes))
    for index, each in enumerate(held.parts):
        if each.kind == "file":
            spans[index].update(data_of(held.fds[index]))
    return tuple(cut(part, each) for part, each in enumerate(spans))


def data_of(fd: int) -> Iterator[Span]:
    """The stretches of a file that are no holes."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end
