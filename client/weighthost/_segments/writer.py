"""Writing a replica: what a load, a publish and a copy from another node have in common."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._protocol.manifest import PART_ID_BYTES, File, Manifest, Part, Runner, Segment
from weighthost._protocol.shards import WHOLE, Shard
from weighthost._segments import layout
from weighthost._segments.base import Handle, SegmentKind, WritableSegment
from weighthost._segments.layout import Plan, S
from weighthost._segments.memfd import Memfd
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.spans import Mapped
from weighthost._transport.channel import close_all

# Sends the daemon a request. Returns an answer of the given type, and its file descriptors.
Ask = Callable[[messages.Borrow | messages.Reserve, type[Any]], tuple[Any, list[int]]]


def new_id() -> bytes:
    return os.urandom(PART_ID_BYTES)


class ReplicaWriter(Closing):
    """Collects a replica's `parts`, new or reused, and owns their descriptors, `fds`.

    First `borrow` what the daemon has. Then `write` the tensors or, where the layout is given,
    take the steps of `write` singly: `reserve`, `create`, and `keep` or `add` for each part.
    `kind` makes the device's segments, and `host` the other parts. The caller owns both.
    """

    def __init__(
        self, ask: Ask, name: str, kind: SegmentKind, host: Memfd, shard: Shard = WHOLE
    ) -> None:
        self.name, self.kind, self.host = name, kind, host
        self.gpu_uuid = kind.gpu.uuid if kind.gpu else None
        self.offered = ReusableParts(messages.Lent(None, ()), (), kind.gpu)
        self.parts: list[Part] = []
        self.fds: list[int] = []
        self._ask, self._shard = ask, shard
        # For each offered part that was kept, its index in `parts`.
        self._kept: dict[int, int] = {}
        # Full segments that are not in `parts` yet.
        self._filled: collections.deque[Handle] = collections.deque()

    def borrow(self, hashes: bytes, *, update: bool = False, proof: bytes = b"") -> ReusableParts:
        """Get the current version's parts, and other models' that have these prefix hashes."""
        self.offered.close()
        kind = self.kind
        request = messages.Borrow(
            self.name, self.gpu_uuid, kind.name, hashes, update, self._shard, proof
        )
        self.offered = ReusableParts(*self._ask(request, messages.Lent), kind.gpu)
        return self.offered

    def write(
        self,
        items: Sequence[layout.Item[S]],
        hashes: Mapping[S, bytes],
        equal: Callable[[S, Mapped], bool],
        fill: Callable[[Sequence[Plan[S]]], Iterable[Handle]],
        runners: Sequence[Runner] = (),
        files: Sequence[File] = (),
    ) -> Manifest:
        """Give each item a place, in an offered segment that has its bytes or in a new one.

        `equal` compares a storage with offered bytes, and `fill` makes a full segment for each
        plan. `runners` and `files` are those of the current version that the new one keeps.
        """
        offered = self.offered

        def is_at(storage: S, index: int, offset: int) -> bool:
            return equal(storage, offered.mapped(index).part(offset, storage.size))

        plans, tensors = layout.arrange(
            items, offered.current, offered.parts, self.kind.name, hashes, is_at
        )
        new = [plan for plan in plans if plan.reused is None]
        kept = {plan.reused for plan in plans if plan.reused is not None}
        kept |= {runner.descriptor for runner in runners}
        kept |= {file.descriptor for runner in runners for file in runner.files}
        kept |= {file.descriptor for file in files}
        self.reserve(new, kept)
        self._filled.extend(fill(new))
        segments = tuple(self._segment(plan, hashes) for plan in plans)
        runners = tuple(
            dataclasses.replace(r, descriptor=self.keep(r.descriptor), files=self._files(r.files))
            for r in runners
        )
        return Manifest(self.gpu_uuid, segments, tensors, runners, self._files(files))

    def _segment(self, plan: Plan[S], hashes: Mapping[S, bytes]) -> Segment:
        kind = self.kind_for(plan).name
        if plan.reused is not None:
            return Segment(kind, plan.size, self.keep(plan.reused))
        samples = layout.pack_hashes(plan, hashes)
        made = self._filled.popleft()
        index = self.add(Part(new_id(), kind, made.size, samples), made.fd)
        return Segment(kind, made.size, index, made.token)

    def _files(self, files: Sequence[File]) -> tuple[File, ...]:
        return tuple(dataclasses.replace(f, descriptor=self.keep(f.descriptor)) for f in files)

    def kind_for(self, plan: Plan[Any]) -> SegmentKind:
        """A model on a GPU may keep some tensors in host memory."""
        return self.host if plan.on_host else self.kind

    def device_bytes(self, plans: Sequence[Plan[Any]]) -> int:
        kind = self.kind
        return sum(kind.rounded(plan.size) for plan in plans if not (plan.on_host and kind.gpu))

    def reserve(self, plans: Sequence[Plan[Any]], kept: Iterable[int]) -> None:
        """Give back the offered parts but the `kept` ones, and have room made for new segments."""
        ids = self.offered.keep_only(kept)
        size, total = self.device_bytes(plans), self.kind.total_bytes()
        request = messages.Reserve(
            self.name, self.gpu_uuid, size, total, ids, self.kind.free_bytes()
        )
        self._ask(request, messages.Reserved)

    def create(self, plans: Sequence[Plan[Any]], file_bytes: int = 0) -> Iterator[WritableSegment]:
        """An empty segment for each plan. The caller's new files will take `file_bytes` besides."""
        on_host = sum(plan.size for plan in plans if not self.kind_for(plan).gpu)
        # A GPU refuses what it cannot give. The host would kill something instead.
        self.host.check_room(self.name, on_host + file_bytes)
        with self.kind.explaining_no_room(self.name, self.device_bytes(plans)):
            for plan in plans:
                yield self.kind_for(plan).create(plan.size)

    def keep(self, index: int) -> int:
        """Make an offered part one of the replica's. Returns its index in `parts`."""
        if index not in self._kept:
            self._kept[index] = self.add(self.offered.parts[index], os.dup(self.offered.fds[index]))
        return self._kept[index]

    def add(self, part: Part, fd: int) -> int:
        self.parts.append(part)
        self.fds.append(fd)
        return len(self.parts) - 1

    def add_file(self, made: Handle) -> int:
        return self.add(Part(new_id(), "file", made.size), made.fd)

    def add_configuration(self, files: Sequence[messages.ConfigurationFile]) -> tuple[File, ...]:
        return tuple(
            File(file.name, self.add_file(self.host.sealed(file.contents)), 0, len(file.contents))
            for file in files
        )

    def close(self) -> None:
        close_all(self.fds)
        while self._filled:
            os.close(self._filled.pop().fd)
        self.offered.close()
