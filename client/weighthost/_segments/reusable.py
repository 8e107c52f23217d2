"""The parts that the daemon offers for reuse to the process that makes a new version."""

import contextlib
import os
from collections.abc import Iterable, Sequence

from weighthost._common.closing import Closing
from weighthost._protocol.manifest import PART_ID_BYTES, Kind, Part, read_manifest
from weighthost._protocol.messages import Lent
from weighthost._segments import KINDS
from weighthost._segments.base import Handle, SegmentKind
from weighthost._segments.cuda import Gpu
from weighthost._segments.spans import Mapped
from weighthost._transport.channel import close_all


def new_id() -> bytes:
    return os.urandom(PART_ID_BYTES)


class ReusableParts(Closing):
    """Owns the parts' file descriptors, and maps each part on first use."""

    def __init__(self, offered: Lent, fds: Sequence[int], gpu: Gpu | None) -> None:
        self.parts, self.configuration = offered.parts, offered.configuration
        self.fds = dict(enumerate(fds))
        self.current = None if offered.current is None else read_manifest(offered.current)
        self._gpu = gpu
        self._mapped: dict[int, tuple[SegmentKind, int]] = {}
        self._mappings: dict[int, contextlib.ExitStack] = {}

    def map(self, index: int) -> tuple[SegmentKind, int]:
        if index not in self._mapped:
            part: Part = self.parts[index]
            name: Kind = "memfd" if part.kind == "file" else part.kind
            segments = self.current.segments if self.current else ()
            token = next((each.handle for each in segments if each.descriptor == index), b"")
            owned = self._mappings[index] = contextlib.ExitStack()
            kind = owned.enter_context(KINDS[name].on(self._gpu))
            self._mapped[index] = kind, kind.map(Handle(part.size, self.fds[index], token))
        return self._mapped[index]

    def mapped(self, index: int) -> Mapped:
        return Mapped(*self.map(index), self.parts[index].size)

    def keep_only(self, indices: Iterable[int]) -> tuple[bytes, ...]:
        """Close the other parts, so that the daemon can free them. Returns the kept parts' ids."""
        for index in self.fds.keys() - set(indices):
            self._mapped.pop(index, None)
            self._mappings.pop(index, contextlib.ExitStack()).close()
            close_all([self.fds.pop(index)])
        return tuple(self.parts[index].id for index in self.fds)

    def close(self) -> None:
        self.keep_only(())
