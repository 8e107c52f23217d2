"""Receiving one replica: keeping the parts that the daemon has, and filling the others."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._protocol.manifest import (
    HASH_BYTES,
    HASH_ENTRY,
    MANIFEST,
    PUBLICATION,
    Manifest,
    Part,
    Segment,
)
from weighthost._publish.transfer import digests
from weighthost._publish.transfer.description import Chunk, ShardDescription, size_of
from weighthost._publish.transfer.outgoing import data_of
from weighthost._rpc.connection import Connection
from weighthost._segments import huge_pages
from weighthost._segments.base import FILL_BYTES, SegmentKind, WritableSegment, writer
from weighthost._segments.cuda import Gpu
from weighthost._segments.hashing import Hasher, combined
from weighthost._segments.reusable import ReusableParts, new_id
from weighthost._segments.spans import Mapped
from weighthost._segments.vmm import Vmm
from weighthost.errors import MismatchError

# As many prefix hashes as fit a request.
_MOST_ASKED = 4096

# Segments of constants all begin alike. This bounds what is read for one part.
_MOST_CANDIDATES = 4

# The kernel clears new pages more slowly than a network fills them, so threads work this far ahead.
_CHUNKS_AHEAD = 8


class IncomingReplica(Closing):
    """Parts are known by their index in the source's manifest, which the replica keeps."""

    def __init__(
        self,
        connection: Connection,
        name: str,
        described: ShardDescription,
        manifest: Manifest,
        chunks: Sequence[Sequence[Chunk]],
        gpu: Gpu | None,
    ) -> None:
        self._connection, self._name, self._described = connection, name, described
        self._manifest, self._chunks, self.gpu = manifest, chunks, gpu
        self._uuid = gpu.uuid if gpu else None
        self._kept: dict[int, int] = {}
        self._new: dict[int, WritableSegment] = {}
        self._unallocated: collections.deque[Chunk] = collections.deque()
        self._allocating: dict[Chunk, Future[None]] = {}
        self._arrived: dict[Chunk, Future[bytes]] = {}
        with contextlib.ExitStack() as owned:
            self._host = owned.enter_context(huge_pages.HugeMemfd())
            self._kind: SegmentKind = owned.enter_context(Vmm(gpu)) if gpu else self._host
            self._parts = self._as_here(described.publication.parts)
            firsts = b"".join(part.samples[:HASH_BYTES] for part in self._parts[:_MOST_ASKED])
            borrow = messages.Borrow(
                name, self._uuid, self._kind.name, firsts, shard=described.shard
            )
            lent = connection.request(borrow, messages.Lent)
            fds = connection.take_fds(len(lent.parts))
            self._offered = owned.enter_context(ReusableParts(lent, fds, gpu))
            self._hasher = owned.enter_context(Hasher())
            self._threads = ThreadPoolExecutor(_CHUNKS_AHEAD, "weighthost-transfer")
            owned.callback(self._threads.shutdown, cancel_futures=True)
            self._candidates = self._find_candidates()
            self._owned = owned.pop_all()

    def _as_here(self, parts: Sequence[Part]) -> list[Part]:
        """The parts as they would be made on this device."""
        manifest, made = self._manifest, []
        starts = {(manifest.segments[t.segment].descriptor, t.offset) for t in manifest.tensors}
        for index, part in enumerate(parts):
            if part.kind == "file":
                made.append(Part(new_id(), "file", part.size))
                continue
            # A model on a GPU may keep some tensors in host memory.
            kind = self._host if manifest.gpu_uuid and part.kind == "memfd" else self._kind
            entries = HASH_ENTRY.iter_unpack(part.samples)
            samples = b"".join(HASH_ENTRY.pack(*e) for e in entries if (index, e[1]) in starts)
            made.append(Part(new_id(), kind.name, kind.rounded(part.size), samples))
        return made

    def _find_candidates(self) -> dict[int, dict[int, Callable[[], bytes]]]:
        """For each part: the offered parts that look like it, and their digests."""
        alike: dict[object, dict[int, set[object]]] = {}
        for at, offered in enumerate(self._offered.parts):
            marks = self._marks(offered, data_of(self._offered.fds[at]))
            alike.setdefault((offered.kind, offered.size), {})[at] = marks
        found = {}
        for index, part in enumerate(self._parts):
            extents = (span for chunk in self._chunks[index] for span in chunk.spans)
            wanted, others = self._marks(part, extents), alike.get((part.kind, part.size), {})
            # The part in the same place comes first, so that an equal version stays as it is.
            likely = [
                at
                for at in sorted(others, key=lambda at, index=index: at != index)  # type: ignore[misc]
                if wanted <= others[at]
            ]
            if likely:
                found[index] = {at: self._digest(index, at) for at in likely[:_MOST_CANDIDATES]}
        return found

    @staticmethod
    def _marks(part: Part, extents: Iterable[tuple[int, int]]) -> set[object]:
        """What an equal part has too: the prefix hashes or, for a file, as many bytes of data."""
        if part.kind == "file":
            return {sum(end - start for start, end in extents)}
        return set(HASH_ENTRY.iter_unpack(part.samples))

    def _digest(self, index: int, at: int) -> Callable[[], bytes]:
        return digests.start_digest(self._hasher, self._offered, at, self._chunks[index])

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
                self._parts[index] = self._offered.parts[unused[0]]
        lacking = {at: part for at, part in enumerate(self._parts) if at not in self._kept}
        kind, kept = self._kind, self._offered.keep_only(self._kept.values())
        needed = sum(part.size for part in lacking.values() if part.kind == kind.name)
        room = messages.Reserve(self._name, self._uuid, needed, kind.total_bytes(), kept)
        self._connection.request(room, messages.Reserved)
        # A GPU refuses what it cannot give. The host would kill something instead.
        on_host = sum(size_of(self._chunks[at]) for at, p in lacking.items() if p.kind != "vmm")
        if on_host > self._host.free_bytes():
            raise self._host.no_room(self._name, on_host)
        with kind.explaining_no_room(self._name, needed):
            for index, part in lacking.items():
                if part.kind == "file":
                    self._new[index] = self._host.create_mapped_file(part.size)
                else:
                    self._new[index] = self._kind_of(index).create(part.size)
        in_pages = (index for index, part in lacking.items() if part.kind != "vmm")
        self._unallocated.extend(chunk for index in in_pages for chunk in self._chunks[index])
        return list(lacking)

    def _kind_of(self, part: int) -> SegmentKind:
        return self._kind if self._parts[part].kind == "vmm" else self._host

    def memory(self, part: int) -> Mapped:
        """Where a part is, until the replica is published."""
        if part in self._kept:
            return self._offered.mapped(self._kept[part])
        new = self._new[part]
        address = new.address or new.host_address
        assert address, "a part without chunks is not mapped"
        return Mapped(self._kind_of(part), address, self._parts[part].size)

    def room_for(self, chunk: Chunk) -> Mapped:
        """The part, for a route that writes the chunks itself, in order, and calls `arrived`."""
        while self._unallocated and len(self._allocating) < _CHUNKS_AHEAD:
            ahead = self._unallocated.popleft()
            fill = self._new[ahead.part].fill, ahead.offset, ahead.size, lambda pages: None
            self._allocating[ahead] = self._threads.submit(*fill)
        if allocation := self._allocating.pop(chunk, None):
            allocation.result()
        return self.memory(chunk.part)

    def arrived(self, chunk: Chunk) -> None:
        self._arrived[chunk] = digests.start_checksum(self._hasher, self.memory(chunk.part), chunk)

    def write(self, chunk: Chunk, data: bytes | bytearray | memoryview) -> None:
        def copy(whole: memoryview) -> None:
            for start in range(0, chunk.size, FILL_BYTES):
                block = whole[start : start + FILL_BYTES]
                self._new[chunk.part].fill(chunk.offset + start, len(block), writer(block))

        if len(data) != chunk.size:
            raise self._damaged(chunk.part)
        # On a thread of its own, since a copy to a GPU sets the thread's context.
        self._threads.submit(copy, memoryview(data)).result()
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
            f"part {part} of {self._name} arrived with another checksum than the source's, so it "
            "was thrown away; try again, and if that recurs, check this node's network and memory"
        )

    @functools.cached_property
    def manifest(self) -> Manifest:
        segments = (
            Segment(part.kind, part.size, segment.descriptor)
            for segment in self._manifest.segments
            if (part := self._parts[segment.descriptor]).kind != "file"
        )
        return dataclasses.replace(self._manifest, gpu_uuid=self._uuid, segments=(*segments,))

    @property
    def is_current(self) -> bool:
        """Whether the daemon's current version has this very replica."""
        in_place = all(self._kept.get(index) == index for index in range(len(self._parts)))
        return in_place and self.manifest == self._offered.current

    def publish(self, request: messages.Publish) -> tuple[ReusableParts, int | None]:
        """Hand the replica over. Returns its parts, and with the last replica the version."""
        packed, parts = MANIFEST.pack(self.manifest), tuple(self._parts)
        publication = dataclasses.replace(self._described.publication, manifest=packed, parts=parts)
        with contextlib.ExitStack() as on_failure:
            held = on_failure.enter_context(ReusableParts(messages.Lent(None, parts), (), self.gpu))
            for index in range(len(parts)):
                if index in self._new:
                    held.fds[index] = self._new[index].export().fd
                else:
                    held.fds[index] = os.dup(self._offered.fds[self._kept[index]])
            self._owned.callback(
                os.close, last := self._host.sealed(PUBLICATION.pack(publication)).fd
            )
            fds = [*held.fds.values(), last]
            request = dataclasses.replace(
                request, descriptors=len(fds), shard=self._described.shard
            )
            version = None
            if request.more:
                self._connection.request(request, messages.Reserved, fds=fds)
            else:
                loaded = self._connection.request(request, messages.Loaded, fds=fds)
                version = loaded.models[0].version
            on_failure.pop_all()
        return held, version

    def close(self) -> None:
        self._owned.close()
