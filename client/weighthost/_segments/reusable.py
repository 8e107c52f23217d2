"""The parts that the daemon lends to a process that makes a new version, or copies one."""

import contextlib
import os
from collections.abc import Iterable

from weighthost._common.closing import Closing
from weighthost._protocol.manifest import read_and_keep_manifest
from weighthost._protocol.messages import Lent
from weighthost._segments import kind_named
from weighthost._segments.base import Handle
from weighthost._segments.cuda import Gpu
from weighthost._segments.spans import Mapped


class ReusableParts(Closing):
    """Owns the parts' file descriptors, and maps each part on first use."""

    def __init__(self, lent: Lent, fds: Iterable[int], gpu: Gpu | None) -> None:
        self.lent, self.parts, self.configuration = lent, lent.parts, lent.configuration
        self.fds = dict(enumerate(fds))
        self.current = None if lent.current is None else read_and_keep_manifest(lent.current)
        self._gpu = gpu
        self._mapped: dict[int, Mapped] = {}

    def mapped(self, index: int) -> Mapped:
        if index not in self._mapped:
            part = self.parts[index]
            segments = self.current.segments if self.current else ()
            token = next((each.handle for each in segments if each.descriptor == index), b"")
            kind = kind_named(part.kind, self._gpu)
            with contextlib.ExitStack() as on_failure:
                on_failure.enter_context(kind)
                address = kind.map(Handle(part.size, self.fds[index], token))
                on_failure.pop_all()
            self._mapped[index] = Mapped(kind, address, part.size)
        return self._mapped[index]

    def keep_only(self, indices: Iterable[int]) -> tuple[bytes, ...]:
        """Close the other parts, so that the daemon can free them. Returns the kept parts' ids."""
        for index in self.fds.keys() - set(indices):
            if index in self._mapped:
                self._mapped.pop(index).kind.close()
            os.close(self.fds.pop(index))
        return tuple(self.parts[index].id for index in self.fds)

    def close(self) -> None:
        self.keep_only(())
