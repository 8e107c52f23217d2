"""Receiving a version, replica after replica, until this node's daemon has staged it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._protocol.manifest import HASH_BYTES, HASH_ENTRY, MANIFEST, Manifest, Part, Segment
from weighthost._protocol.reports import DaemonStatus, ModelInfo
from weighthost._publish.replica import Publisher
from weighthost._publish.transfer import outgoing, placement
from weighthost._publish.transfer.description import Chunk, Description, ShardDescription, size_of
from weighthost._rpc.connection import Connection
from weighthost._rpc.current import current_replicas
from weighthost._segments.base import HostSegment, WritableSegment
from weighthost._segments.copier import Copier, Lanes
from weighthost._segments.cuda import Gpu
from weighthost._segments.hashing import Hasher, combined
from weighthost._segments.layout import MOST_ASKED, Plan
from weighthost._segments.memfd import HugeMemfd
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.spans import InMemory, Mapped
from weighthost._segments.writer import new_id
from weighthost._transport.address import StrPath
from weighthost._transport.channel import duplicate_all
from weighthost.errors import MismatchError

# Segments of constants all begin alike. This bounds what is read for one part.
_MOST_CANDIDATES = 4


class Incoming(Closing):
    """If this is closed before the last shard is finished, the daemon keeps nothing.

    After that, `version` is this daemon's number for the version. It is staged, unless the daemon's
    current version was the same already. `devices` and `like_source` go to `placement.choose`.
    """

    def __init__(
        self,
        socket: StrPath | None,
        description: Description,
        label: str,
        devices: Sequence[str] = (),
        *,
        like_source: bool = True,
        pin: bool | None = None,
    ) -> None:
        self.version = 0
        self.is_staged = False
        self._description, self._label = description, label
        self._pin = (description.pinned or None) if pin is None else pin
        self._unchanged = True
        with contextlib.ExitStack() as owned:
            self._connection = connection = owned.enter_context(Connection(socket))
            self._open = owned.enter_context(contextlib.ExitStack())
            default = connection.request(messages.Status(), DaemonStatus).device
            self._current = current = current_replicas(connection, description.name)
            self._gpus = [
                placement.choose(description, at, devices, current, default, like_source)
                for at in range(len(description.shards))
            ]
            self._owned = owned.pop_all()

    def begin(self, shard: int) -> list[int]:
        """The shard's parts that the daemon may have."""
        self._shard = shard
        self.chunks = self._description.shards[shard].chunks
        self.replica = self._open.enter_context(self._replica_on(self._gpus[shard][0]))
        return self.replica.may_have

    def reserve(self, theirs: Mapping[int, bytes]) -> list[int]:
        """The parts to be sent to `replica`, given the digests of those that `begin` named."""
        return self.replica.reserve(theirs)

    def finish(self, checksums: Mapping[int, bytes]) -> None:
        """Check the parts that were sent, and hand the shard to the daemon."""
        others = self._gpus[self._shard][1:]
        with self._open:
            self._hand_over(self.replica, checksums, last=not others)
            if others:
                self._copy(others)

    def _copy(self, gpus: Sequence[Gpu | None]) -> None:
        """Further devices get their replicas from the first, so the bytes travel once."""
        with self.replica.published_parts() as first, Hasher() as hasher:
            original = outgoing.Original(hasher, first, self.chunks)
            for gpu in gpus:
                with self._replica_on(gpu) as replica:
                    lacking = replica.reserve(original.digests(replica.may_have))
                    checksums = original.checksums(lacking)
                    for part in lacking:
                        for chunk in self.chunks[part]:
                            replica.write(chunk, original.read(chunk))
                    self._hand_over(replica, checksums(), last=gpu is gpus[-1])

    def _replica_on(self, gpu: Gpu | None) -> IncomingReplica:
        name, described = self._description.name, self._description.shards[self._shard]
        return IncomingReplica(self._connection, name, described, gpu)

    def _hand_over(
        self, replica: IncomingReplica, checksums: Mapping[int, bytes], *, last: bool
    ) -> None:
        replica.check(checksums)
        description = self._description
        more = not last or self._shard + 1 < len(description.shards)
        self._unchanged = self._unchanged and replica.is_current
        if self._unchanged and self._current and not more:
            self.version = self._current[0].version
            return
        request = messages.Publish(
            description.name,
            descriptors=0,
            label=self._label,
            pin=self._pin,
            stage=True,
            metadata=description.metadata,
            more=more,
            shard=description.shards[self._shard].shard,
            own_code=True,
        )
        if replicas := replica.publish(request):
            self.version, self.is_staged = replicas[0].version, True

    def close(self) -> None:
        self._owned.close()


class IncomingReplica(Closing):
    """Parts are known by their index in the source's manifest, which the replica keeps."""

    def __init__(
        self, connection: Connection, name: str, described: ShardDescription, gpu: Gpu | None
    ) -> None:
        self._described, self._chunks = described, described.chunks
        self._source = described.manifest
        self._kept: dict[int, int] = {}
        self._new: dict[int, WritableSegment] = {}
        self._arrived: dict[Chunk, Future[bytes]] = {}
        with contextlib.ExitStack() as owned:
            self._host = HugeMemfd()
            writer = Publisher(connection, name, described.shard, gpu, self._host)
            self._writer = owned.enter_context(writer)
            self._hasher = owned.enter_context(Hasher())
            lanes = owned.enter_context(Lanes())
            self._copier = owned.enter_context(Copier(lanes=lanes))
            self._parts = self._as_here(described.publication.parts)
            firsts = (part.samples[:HASH_BYTES] for part in self._parts[:MOST_ASKED])
            self._offered = writer.borrow(b"".join(firsts))
            self._candidates = self._find_candidates()
            self._owned = owned.pop_all()
        self.may_have = list(self._candidates)

    def _as_here(self, parts: Sequence[Part]) -> list[Part]:
        """The parts as they would be made on this device."""
        source, writer, made = self._source, self._writer, []
        starts = {(source.segments[t.segment].descriptor, t.offset) for t in source.tensors}
        for index, part in enumerate(parts):
            if part.kind == "file":
                made.append(Part(new_id(), "file", part.size))
                continue
            # A model on a GPU may keep some tensors in host memory.
            kind = writer.host if source.gpu_uuid and part.kind == "memfd" else writer.kind
            entries = HASH_ENTRY.iter_unpack(part.samples)
            samples = b"".join(HASH_ENTRY.pack(*e) for e in entries if (index, e[1]) in starts)
            made.append(Part(new_id(), kind.name, kind.rounded(part.size), samples))
        return made

    def _find_candidates(self) -> dict[int, dict[int, outgoing.Pending]]:
        """For each part: the offered parts that look like it, and their digests."""
        offered = self._offered
        alike: dict[object, dict[int, set[object]]] = collections.defaultdict(dict)
        for at, part in enumerate(offered.parts):
            alike[part.kind, part.size][at] = _marks(part, outgoing.data_of(offered.fds[at]))
        found = {}
        for index, (part, chunks) in enumerate(zip(self._parts, self._chunks, strict=True)):
            wanted = _marks(part, (span for chunk in chunks for span in chunk.spans))
            likely = [at for at, marks in alike[part.kind, part.size].items() if wanted <= marks]
            # The part in the same place comes first, so that an equal version stays as it is.
            likely.sort(key=lambda at: at != index)
            if likely:
                found[index] = {
                    at: outgoing.start_digest(self._hasher, offered, at, chunks)
                    for at in likely[:_MOST_CANDIDATES]
                }
        return found

    def reserve(self, theirs: Mapping[int, bytes]) -> list[int]:
        """Given the digests of `may_have`, make room for the other parts, and return those."""
        for index, candidates in self._candidates.items():
            # All are waited for, since the parts that are not kept are about to be unmapped.
            equal = [at for at, digest in candidates.items() if digest() == theirs[index]]
            if unused := [at for at in equal if at not in self._kept.values()]:
                self._kept[index] = unused[0]
        lacking = {at: part for at, part in enumerate(self._parts) if at not in self._kept}
        segments = {at: part for at, part in lacking.items() if part.kind != "file"}
        files = [at for at in lacking if at not in segments]
        plans = [Plan[Any](part.kind == "memfd", part.size) for part in segments.values()]
        self._writer.reserve(plans, self._kept.values())
        made = self._writer.create(plans, sum(size_of(self._chunks[at]) for at in files))
        self._new.update(zip(segments, made, strict=True))
        for at in files:
            self._new[at] = self._host.create_mapped_file(lacking[at].size)
        return list(lacking)

    def _memory(self, index: int) -> Mapped:
        """Where a new part is, until the replica is published."""
        new = self._new[index]
        assert new.address, "a part without chunks is not mapped"
        kind = self._host if isinstance(new, HostSegment) else self._writer.kind
        return Mapped(kind, new.address, self._parts[index].size)

    @functools.cached_property
    def _allocations(self) -> dict[Chunk, Future[None]]:
        """The kernel clears new pages more slowly than a network fills them, so threads lead."""
        return {
            chunk: self._copier.pool.submit(new.fill, chunk.offset, chunk.size, lambda pages: None)
            for index, new in self._new.items()
            if isinstance(new, HostSegment)
            for chunk in self._chunks[index]
        }

    def room_for(self, chunk: Chunk) -> Mapped:
        """The part, for a route that writes the chunks itself, in order, and calls `arrived`."""
        if chunk in self._allocations:
            self._allocations[chunk].result()
        return self._memory(chunk.part)

    def arrived(self, chunk: Chunk) -> None:
        memory = self._memory(chunk.part)
        self._arrived[chunk] = outgoing.start_checksum(self._hasher, memory, chunk)

    def write(self, chunk: Chunk, data: bytes | bytearray | memoryview) -> None:
        if len(data) != chunk.size:
            raise self._damaged(chunk.part)
        self._copier.copy([(self._new[chunk.part], chunk.offset, InMemory(data))])
        self.arrived(chunk)

    def check(self, theirs: Mapping[int, bytes]) -> None:
        """Raise unless what lies in each new part has the source's checksum."""
        for index in self._new:
            chunks = self._chunks[index]
            whole = all(chunk in self._arrived for chunk in chunks)
            if not whole or combined(self._arrived[c] for c in chunks) != theirs[index]:
                raise self._damaged(index)

    def _damaged(self, part: int) -> MismatchError:
        return MismatchError(
            f"part {part} of {self._writer.name} arrived with another checksum than the source's, "
            "so it was thrown away; try again, and if that recurs, check this node's network and "
            "memory"
        )

    @functools.cached_property
    def _manifest(self) -> Manifest:
        segments = []
        for segment in self._source.segments:
            part = self._parts[segment.descriptor]
            if part.kind != "file":
                segments.append(Segment(part.kind, part.size, segment.descriptor))
        uuid = self._writer.gpu_uuid
        return dataclasses.replace(self._source, gpu_uuid=uuid, segments=tuple(segments))

    @property
    def is_current(self) -> bool:
        """Whether the daemon's current version has this very replica."""
        in_place = all(self._kept.get(index) == index for index in range(len(self._parts)))
        return in_place and self._manifest == self._offered.current

    def publish(self, request: messages.Publish) -> tuple[ModelInfo, ...]:
        """Hand the replica over. With the last replica, this returns the version's."""
        writer = self._writer
        for index, part in enumerate(self._parts):
            if index in self._kept:
                writer.keep(self._kept[index])
            else:
                writer.add(part, self._new[index].export().fd)
        packed, parts = MANIFEST.pack(self._manifest), tuple(writer.parts)
        publication = dataclasses.replace(self._described.publication, manifest=packed, parts=parts)
        return writer.hand_over(request, publication)

    def published_parts(self) -> ReusableParts:
        lent = messages.Lent(None, tuple(self._writer.parts))
        return ReusableParts(lent, duplicate_all(self._writer.fds), self._writer.kind.gpu)

    def close(self) -> None:
        self._owned.close()


def _marks(part: Part, extents: Iterable[tuple[int, int]]) -> set[object]:
    """What an equal part has too: the prefix hashes or, for a file, as many bytes of data."""
    if part.kind == "file":
        return {sum(end - start for start, end in extents)}
    return set(HASH_ENTRY.iter_unpack(part.samples))
