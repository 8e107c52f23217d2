"""Bytes in a segment that this process has mapped."""

from dataclasses import dataclass

from weighthost._segments.base import SegmentKind


@dataclass(frozen=True)
class Mapped:
    kind: SegmentKind
    address: int
    size: int

    def part(self, offset: int, size: int) -> "Mapped":
        return Mapped(self.kind, self.address + offset, size)

    def read_into(self, buffer: memoryview) -> None:
        self.kind.read(self.address, buffer[: self.size])
