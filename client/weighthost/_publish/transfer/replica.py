"""Receiving one replica: keeping the parts that the daemon has, and filling the others."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._protocol.manifest import (
    HASH_BYTES,
    HASH_ENTRY,
    MANIFEST,
    Manifest,
    Part,
    Segment,
)
from weighthost._protocol.reports import ModelInfo
from weighthost._publish.channel import ClientChannel
from weighthost._publish.transfer import digests
from weighthost._publish.transfer.description import Chunk, ShardDescription, size_of
from weighthost._publish.transfer.outgoing import data_of
from weighthost._segments.base import GpuSegment, HostSegment, WritableSegment
from weighthost._segments.copier import Copier
from weighthost._segments.cuda import Gpu
from weighthost._segments.hashing import Hasher, combined
from weighthost._segments.huge_pages import HugeMemfd
from weighthost._segments.layout import Plan
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.reuse import MOST_ASKED
from weighthost._segments.spans import InMemory, Mapped
from weighthost._segments.staged import Lanes
from weighthost._segments.vmm import Vmm
from weighthost._segments.writer import ReplicaWriter, new_id
from weighthost._transport.channel import duplicate_all
from weighthost.errors import MismatchError

# Segments of constants all begin alike. This bounds what is read for one part.
_MOST_CANDIDATES = 4

# The kernel clears new pages more slowly than a network fills them, so threads work this far ahead.
_CHUNKS_AHEAD = 8


class IncomingReplica(Closing):
    """Parts are known by their index in the source's manifest, which the replica keeps."""

    def __init__(
        self,
        channel: ClientChannel,
        name: str,
        described: ShardDescription,
        chunks: Sequence[Sequence[Chunk]],
        gpu: Gpu | None,
    ) -> None:
        self._channel, self._described, self._chunks = channel, described, chunks
        self._source = described.manifest
        self._kept: dict[int, int] = {}
        self._new: dict[int, WritableSegment] = {}
        self._unallocated: collections.deque[tuple[HostSegment, Chunk]] = collections.deque()
        self._allocating: dict[Chunk, Future[None]] = {}
        self._arrived: dict[Chunk, Future[bytes]] = {}
        with contextlib.ExitStack() as owned:
            self._host = host = owned.enter_context(HugeMemfd())
            kind = owned.enter_context(Vmm(gpu)) if gpu else host
            writer = ReplicaWriter(channel, name, kind, host, described.shard)
            self._writer = owned.enter_context(writer)
            self._hasher = owned.enter_context(Hasher())
            lanes = owned.enter_context(Lanes())
            self._copier = owned.enter_context(Copier(lanes=lanes))
            self._parts = self._as_here(described.publication.parts)
            firsts = (part.samples[:HASH_BYTES] for part in self._parts[:MOST_ASKED])
            self._offered = writer.borrow(b"".join(firsts))
            self._candidates = self._find_candidates()
            self._owned = owned.pop_all()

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

    def _find_candidates(self) -> dict[int, dict[int, digests.Pending]]:
        """For each part: the offered parts that look like it, and their digests."""
        offered = self._offered
        alike: dict[object, dict[int, set[object]]] = collections.defaultdict(dict)
        for at, part in enumerate(offered.parts):
            alike[part.kind, part.size][at] = _marks(part, data_of(offered.fds[at]))
        found = {}
        for index, (part, chunks) in enumerate(zip(self._parts, self._chunks, strict=True)):
            wanted = _marks(part, (span for chunk in chunks for span in chunk.spans))
            likely = [at for at, marks in alike[part.kind, part.size].items() if wanted <= marks]
            if index in likely:  # It comes first, so that an equal version stays as it is.
                likely.remove(index)
                likely.insert(0, index)
            if likely:
                found[index] = {
                    at: digests.start_digest(self._hasher, offered, at, chunks)
                    for at in likely[:_MOST_CANDIDATES]
                }
        return found

    @property
    def may_have(self) -> list[int]:
        return list(self._candidates)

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
        for at in lacking:
            segment = self._new[at]
            if isinstance(segment, HostSegment):
                self._unallocated.extend((segment, chunk) for chunk in self._chunks[at])
        return list(lacking)

    def _memory(self, index: int) -> Mapped:
        """Where a new part is, until the replica is published."""
        new = self._new[index]
        assert new.address, "a part without chunks is not mapped"
        kind = self._writer.kind if isinstance(new, GpuSegment) else self._host
        return Mapped(kind, new.address, self._parts[index].size)

    def room_for(self, chunk: Chunk) -> Mapped:
        """The part, for a route that writes the chunks itself, in order, and calls `arrived`."""
        while self._unallocated and len(self._allocating) < _CHUNKS_AHEAD:
            segment, ahead = self._unallocated.popleft()
            self._allocating[ahead] = self._copier.pool.submit(
                segment.fill, ahead.offset, ahead.size, lambda pages: None
            )
        if allocation := self._allocating.pop(chunk, None):
            allocation.result()
        return self._memory(chunk.part)

    def arrived(self, chunk: Chunk) -> None:
        self._arrived[chunk] = digests.start_checksum(self._hasher, self._memory(chunk.part), chunk)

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
        return self._channel.hand_over(writer, request, publication)

    def published_parts(self) -> ReusableParts:
        writer = self._writer
        lent = messages.Lent(None, tuple(writer.parts))
        return ReusableParts(lent, duplicate_all(writer.fds), writer.kind.gpu)

    def close(self) -> None:
        self._owned.close()


def _marks(part: Part, extents: Iterable[tuple[int, int]]) -> set[object]:
    """What an equal part has too: the prefix hashes or, for a file, as many bytes of data."""
    if part.kind == "file":
        return {sum(end - start for start, end in extents)}
    return set(HASH_ENTRY.iter_unpack(part.samples))
