"""How a parked segment lies in its memfd: packed without loss, where that saves a quarter.

Trained bfloat16 numbers that lie together have similar exponents. So each 16-bit value keeps its
low byte, and its high byte becomes four bits: the sign, and the distance from a base that 128
values share. Nothing here knows of dtypes. A chunk of bytes that do not fit this stays plain.

A packed row stands for 32 KiB, which are 4,096 words of four values:

    at 0      the low bytes
    at 16384  the codes, two to a byte, the earlier value's in the low bits
    at 24576  the bases
    at 24704  the number of patches, in 4 bytes of 8
    at 24712  up to 47 patches, for words with a value below the base: the word's number in 4 bytes,
              and its four high bytes

A memfd as large as its segment is plain. A smaller one ends in a byte for each chunk, which is 1
if the chunk is packed, and then `_MARK`. systemd keeps these memfds, so this format is stored.
"""

import itertools
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from weighthost._segments.base import round_up
from weighthost._segments.memfd import HUGE_BYTES
from weighthost._segments.spans import Span
from weighthost.errors import WeightHostError

ROW_BYTES, PACKED_ROW_BYTES = 32768, 25088
CHUNK_BYTES, PACKED_CHUNK_BYTES = 64 * ROW_BYTES, 64 * PACKED_ROW_BYTES

# One piece is pinned while the one before is on the bus. Much larger or smaller ones are slower.
# The driver takes no copy that spans two, so no chunk does.
PIECE_BYTES = 64 << 20

_CODES, _BASES, _COUNT, _PATCHES = 16384, 24576, 24704, 24712
_MARK = b"packed 1"

# From a byte of codes to each of its two high bytes, less the base.
_EARLIER, _LATER = (
    bytes((byte >> shift & 8) << 4 | byte >> shift & 7 for byte in range(256)) for shift in (0, 4)
)
_FOR_EACH_CODE_BYTE = [bytes([base]) * 64 for base in range(256)]


@dataclass
class Run:
    """Chunks in a row: `size` bytes at `offset` in the segment, which are `at` in the memfd."""

    offset: int
    size: int
    at: int
    is_packed: bool

    @property
    def stored_bytes(self) -> int:
        return self.size // ROW_BYTES * PACKED_ROW_BYTES if self.is_packed else self.size


class Layout:
    """Of a segment of `size` bytes. `packed` has a byte for each chunk, or none if all is plain."""

    def __init__(self, size: int, packed: bytes = b"") -> None:
        self.size, self.packed = size, packed
        self.chunks: list[Run] = []
        end = 0
        for number, offset in enumerate(range(0, size, CHUNK_BYTES)):
            chunk = Run(
                offset, min(CHUNK_BYTES, size - offset), end, bool(packed and packed[number])
            )
            if end % PIECE_BYTES + chunk.stored_bytes > PIECE_BYTES:
                chunk.at = round_up(end, PIECE_BYTES)
            self.chunks.append(chunk)
            end = chunk.at + chunk.stored_bytes
        self.table = packed and packed + _MARK
        self.stored_bytes = round_up(end + len(self.table), HUGE_BYTES) if packed else size

    @classmethod
    def best(cls, size: int, packed: bytes) -> "Layout":
        layout = cls(size, packed)
        return layout if layout.stored_bytes < size else cls(size)

    @classmethod
    def of(cls, memfd: int, size: int) -> "Layout":
        stored = os.fstat(memfd).st_size
        if stored >= size:
            return cls(size)
        length = size // CHUNK_BYTES + len(_MARK)
        table = os.pread(memfd, length, max(0, stored - length))
        if not table.endswith(_MARK):
            raise WeightHostError("a later release has parked these weights; load them again")
        return cls(size, table.removesuffix(_MARK))

    def pieces(self, most: int = PIECE_BYTES) -> Iterator[tuple[int, list[Run]]]:
        """Where each piece begins, and its runs, which take `most` bytes of the memfd at most."""
        for piece, chunks in itertools.groupby(self.chunks, lambda each: each.at // PIECE_BYTES):
            runs: list[Run] = []
            for chunk in chunks:
                is_alike = runs and runs[-1].is_packed == chunk.is_packed
                if is_alike and runs[-1].stored_bytes + chunk.stored_bytes <= most:
                    runs[-1].size += chunk.size
                else:
                    runs.append(Run(chunk.offset, chunk.size, chunk.at, chunk.is_packed))
            yield piece * PIECE_BYTES, runs


@dataclass(frozen=True)
class Unpacked:
    """Bytes of a parked segment, for a reader that has no GPU."""

    memfd: int
    layout: Layout
    offset: int
    size: int

    def part(self, offset: int, size: int) -> "Unpacked":
        return Unpacked(self.memfd, self.layout, self.offset + offset, size)

    def read_into(self, buffer: memoryview) -> None:
        done = 0
        while done < self.size:
            number, within = divmod(self.offset + done, CHUNK_BYTES)
            chunk = self.layout.chunks[number]
            if chunk.is_packed:
                row, skipped = divmod(within, ROW_BYTES)
                packed = Span(self.memfd, chunk.at + row * PACKED_ROW_BYTES, PACKED_ROW_BYTES)
                count = min(ROW_BYTES - skipped, self.size - done)
                buffer[done : done + count] = _unpack_row(packed.read())[skipped : skipped + count]
            else:
                count = min(chunk.size - within, self.size - done)
                Span(self.memfd, chunk.at + within, count).read_into(buffer[done:])
            done += count


def _unpack_row(packed: bytes) -> bytearray:
    row = bytearray(ROW_BYTES)
    row[::2], codes = packed[:_CODES], packed[_CODES:_BASES]
    # No sum passes a byte, so one addition of long integers makes them all.
    bases = int.from_bytes(b"".join(_FOR_EACH_CODE_BYTE[each] for each in packed[_BASES:_COUNT]))
    for first, table in ((1, _EARLIER), (3, _LATER)):
        row[first::4] = (int.from_bytes(codes.translate(table)) + bases).to_bytes(len(codes))
    (count,) = struct.unpack_from("<I", packed, _COUNT)
    for word, highs in struct.iter_unpack("<I4s", packed[_PATCHES : _PATCHES + 8 * count]):
        row[8 * word + 1 : 8 * word + 8 : 2] = highs
    return row
