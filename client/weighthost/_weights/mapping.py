"""A version's segments at their addresses, which stay reserved while the process sleeps."""

from __future__ import annotations

import errno
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from weighthost._common.locks import reentrant_lock
from weighthost._protocol.manifest import Kind, Manifest, Segment
from weighthost._rpc.lease import Lease
from weighthost._rpc.pieces import gpu_uuid_of
from weighthost._segments import cuda, kind_named, pages
from weighthost._segments.base import Handle, SegmentKind
from weighthost._segments.cuda import Gpu
from weighthost._segments.memfd import Memfd
from weighthost._weights import release

# Held while a mapping falls asleep, so that another thread can read pages without waking anything.
lock = reentrant_lock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

# The kinds of segment that a sleeping process unmaps. Nothing can notice a read of host memory.
LEAVING_KINDS = {"vmm"}


class Anchor:
    """Every view refers to an anchor, by way of its storage. The mapping goes with the anchor."""


@dataclass(eq=False)
class Region:
    """The addresses at which the manifest's segment number `segment` is mapped."""

    segment: int
    address: int
    # While the mapping sleeps: the version that is mapped here all the same, or else 0.
    shows: int = 0
    # While the mapping sleeps: the pages of a host segment that it had written.
    written: pages.Pages = field(default_factory=list)
    # Once a copy of a GPU's segment lies here: the addresses of the storages that were written.
    own: set[int] = field(default_factory=set)


class Mapping:
    """Owns the lease and the mapped segments, until nothing refers to `anchor`.

    `gpu` is that of the lease's first piece. `gpus` are those of all its pieces.
    """

    def __init__(self, lease: Lease, gpu: Gpu | None, anchor: Anchor) -> None:
        self.lease, self.gpu = lease, gpu
        self.gpus = [gpu] if gpu else []
        if further := {piece.gpu_uuid for piece in lease.pieces} - {None, gpu and gpu.uuid}:
            self.gpus += [each for each in cuda.gpus() if each.uuid in further]
        self.regions: list[Region] = []
        self.asleep = False
        # The storages that get a copy when they are written.
        self.borrowers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.before_sleep: Callable[[Mapping], None] = lambda mapping: None
        self._further: weakref.WeakSet[Region] = weakref.WeakSet()
        self.is_open_to_peers = False
        self._pid = os.getpid()
        self._kinds: dict[tuple[Kind, str | None], SegmentKind] = {}
        self._owned = ExitStack()
        self._owned.callback(lambda: self.lease.close())
        release.when_unreachable(anchor, gpu, self._close)
        weakref.finalize(anchor, self._close_if_asleep).atexit = False
        self._map_rest(lease)
        _all[anchor] = self

    def _close(self) -> None:
        for gpu in self.gpus[1:]:  # The first has finished its work by now.
            gpu.release("cuCtxSynchronize")
        self._owned.close()

    def _close_if_asleep(self) -> None:
        if self.asleep:  # The addresses can be freed only once the context is back.
            self.lease.close()

    def kind(self, segment: Segment) -> SegmentKind:
        _, uuid = key = segment.kind, gpu_uuid_of(self.lease.manifest, segment)
        if key not in self._kinds:
            gpu = next((each for each in self.gpus if each.uuid == uuid), self.gpu)
            self._kinds[key] = self._owned.enter_context(kind_named(segment.kind, gpu))
        return self._kinds[key]

    def _map_rest(self, lease: Lease) -> None:
        """Map the segments that have no region yet."""
        self.regions += [
            Region(index, _map(self.kind(segment), _handle(lease, segment)))
            for index, segment in enumerate(lease.manifest.segments)
            if index >= len(self.regions)
        ]

    def map_again(self, index: int) -> Region:
        """A further region of a host segment, for writes that the other views must not see.

        It sleeps and wakes with the rest, and is unmapped once nothing refers to the result.
        """
        kind, segment = Memfd(), self.lease.manifest.segments[index]
        region = Region(index, _map(kind, _handle(self.lease, segment)))
        release.when_unreachable(region, None, kind.close)
        self._further.add(region)
        return region

    def open_to_peers(self) -> None:
        """For tensors that the program may copy to another GPU. A package's attach skips this."""
        if not self.is_open_to_peers:
            self.is_open_to_peers = True
            for region, segment in zip(self.regions, self.lease.manifest.segments, strict=False):
                self.kind(segment).open_to_peers(region.address, segment.size)

    def check(self) -> None:
        for kind in self._kinds.values():
            kind.check()

    @property
    def keeps_addresses(self) -> bool:
        return all(name != "ipc" for name, _ in self._kinds)

    def fits(self, new: Manifest) -> bool:
        """Whether every tensor has the same place in `new`, and the segments can be swapped."""
        old = self.lease.manifest
        return (
            self.keeps_addresses
            and len(new.segments) >= len(old.segments)
            and all(
                (ours.kind, ours.size) == (theirs.kind, theirs.size)
                and gpu_uuid_of(old, ours) == gpu_uuid_of(new, theirs)
                for ours, theirs in zip(old.segments, new.segments, strict=False)
            )
            and (new is old or new.tensors[: len(old.tensors)] == old.tensors)
        )

    def show(self, new: Lease) -> None:
        """Map a version that `fits` at the same addresses. After a failure, nothing has changed.

        The old lease stays open. Another version undoes this process's writes to host segments.
        """
        old = self.lease
        count = len(new.manifest.segments)  # Fewer than before, if a swap is being taken back.
        regions = [*self.regions[:count], *self._further]
        is_same_version = new.model.version == old.model.version
        files = functools.cache(pages.MappedFiles)

        def must_undo_writes(region: Region, segment: Segment) -> bool:
            if is_same_version or segment.kind != "memfd":
                return False
            # Asking is far quicker than faulting an untouched segment's pages in again.
            return not files().hold_unwritten(region.address, segment.size)

        with ExitStack() as undo:
            for region in regions:
                before = old.manifest.segments[region.segment]
                after = new.manifest.segments[region.segment]
                kind, theirs = self.kind(before), _handle(new, after)
                is_other = old.parts[before.descriptor] != new.parts[after.descriptor]
                if region.own:
                    if not is_same_version:  # It stays a copy, since a graph may write it.
                        if not old.asleep:
                            undo.callback(_show_copy, kind, region.address, _handle(old, before))
                        _show_copy(kind, region.address, theirs)
                elif self.asleep and region.shows:
                    if region.shows != new.model.version:
                        kind.remap(region.address, theirs, theirs)
                        region.shows = new.model.version
                elif self.asleep:
                    kind.map_at(region.address, theirs)
                    undo.callback(kind.unmap, region.address, after.size)
                    if is_same_version:
                        pages.restore(region.written)
                elif is_other or must_undo_writes(region, before):
                    kind.remap(region.address, _handle(old, before), theirs)
                    undo.callback(kind.remap, region.address, theirs, _handle(old, before))
            self._map_rest(new)
            undo.pop_all()
        for region in self.regions[count:]:
            surplus = old.manifest.segments[region.segment]
            self.kind(surplus).unmap(region.address, surplus.size)
        del self.regions[count:]
        self.lease, self.asleep = new, False
        for region in regions:
            region.written = []

    def leaving(self) -> list[Region]:
        """The regions that a sleeping process unmaps. Its own copies go with its context."""
        segments = self.lease.manifest.segments
        regions = (each for each in (*self.regions, *self._further) if not each.own)
        return [each for each in regions if segments[each.segment].kind in LEAVING_KINDS]

    def unmap(self, regions: list[Region]) -> None:
        """Keep these regions' addresses, and the lease. Nothing may be using the weights."""
        with lock, ExitStack() as undo:
            self.before_sleep(self)
            for region in regions:
                segment = self.lease.manifest.segments[region.segment]
                kind = self.kind(segment)
                if segment.kind == "memfd":
                    region.written = pages.save(region.address, segment.size)
                kind.unmap(region.address, segment.size)
                undo.callback(pages.restore, region.written)
                undo.callback(kind.map_at, region.address, _handle(self.lease, segment))
            undo.pop_all()
            self.note_unmapped(regions)

    def note_unmapped(self, regions: list[Region]) -> None:
        for region in (*self.regions, *self._further):
            region.shows = 0 if region in regions else self.lease.model.version
        self.asleep = True

    def sleep(self) -> None:
        """Give all the memory back, on any device, for an owner that sees every use itself."""
        if not self.asleep:
            self.unmap([each for each in (*self.regions, *self._further) if not each.own])
            self.lease.sleep()

    def wake(self, new: Lease) -> None:
        """Map the weights again, from a new lease on them, which takes the old one's place."""
        old = self.lease
        self.show(new)
        new.inherit_notices(old)
        old.close()


def _map(kind: SegmentKind, handle: Handle) -> int:
    try:
        return kind.map(handle)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise OSError(
            errno.ENOMEM,
            "the kernel refuses to map the weights: although they are shared, each process's "
            "mapping counts in full toward `ulimit -d`, `ulimit -v` and, if vm.overcommit_memory "
            "is 2, the commit limit; raise that limit",
        ) from None


def _show_copy(kind: SegmentKind, address: int, handle: Handle) -> None:
    kind.remap(address, handle, handle)
    kind.make_own(address, handle.size)


def _handle(lease: Lease, segment: Segment) -> Handle:
    return Handle(segment.size, lease.fds[segment.descriptor], segment.handle)


_all: weakref.WeakKeyDictionary[Anchor, Mapping] = weakref.WeakKeyDictionary()


@contextmanager
def held() -> Iterator[list[Mapping]]:
    """The mappings that this process can still read, none of which is closed during the block."""
    # Unlike the dictionary's own iterators, `keyrefs` allows another thread to attach meanwhile.
    anchors = list(filter(None, (reference() for reference in _all.keyrefs())))
    mappings = (_all[anchor] for anchor in anchors)
    # A forked child cannot read a GPU's.
    yield [each for each in mappings if each.gpu is None or each._pid == os.getpid()]


def in_use() -> list[Mapping]:
    """As `held`, for a caller that does not mind if one of them is closed meanwhile."""
    with held() as mappings:
        return mappings
