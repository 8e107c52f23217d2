"""Reading the chunks of a mapped part, in host memory or on a GPU."""

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

from weighthost._publish.transfer.description import Chunk
from weighthost._segments.base import FILL_BYTES, SegmentKind


class Memory(NamedTuple):
    """A mapped part. `kind` owns the mapping."""

    kind: SegmentKind
    address: int

    def blocks(self, chunk: Chunk, buffers: SegmentKind) -> Iterator[memoryview]:
        """The chunk's spans in order. A block is valid until the next is taken.

        A GPU's are copied to the pinned memory of `buffers`. That sets the thread's context, so
        this is not for a thread that torch uses.
        """
        for start, end in chunk.spans:
            if self.kind.gpu is None:
                yield memoryview((ctypes.c_char * (end - start)).from_address(self.address + start))
                continue
            for offset in range(start, end, FILL_BYTES):
                with buffers.staging(min(FILL_BYTES, end - offset)) as buffer:
                    self.kind.read(self.address + offset, buffer)
                    yield buffer

    def copy(self, chunk: Chunk) -> bytearray:
        data = bytearray(chunk.size)
        self.kind.read(self.address + chunk.offset, memoryview(data))
        return data
