"""Two hashes of a part: its digest, and its checksum.

The digest says whether a daemon has the part already. Another user could profit from a collision
there, so it is cryptographic: BLAKE3, since SHA-256 can be slower than sending the part again. The
checksum says whether the part arrived whole from a source that is trusted anyway. Every byte that
travels goes through it twice, so it is the still faster XXH3, of 128 bits.
"""

import functools
import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import blake3
import xxhash

from weighthost._common.closing import Closing
from weighthost._protocol.manifest import Part
from weighthost._publish.transfer.description import Chunk
from weighthost._publish.transfer.memory import Memory
from weighthost._segments.base import SegmentKind
from weighthost._segments.cuda import Gpu
from weighthost._segments.vmm import Vmm

T = TypeVar("T")
# Waits for a hash that is being taken.
Pending = Callable[[], bytes]

# More threads only wait for memory, or for the bus.
_MOST_THREADS = 16

# A part never changes, so a process that sends version after version takes each digest once.
_MOST_REMEMBERED = 16384
_remembered: OrderedDict[bytes, bytes] = OrderedDict()
_lock = threading.Lock()


def _remember(key: bytes, digest: bytes) -> None:
    with _lock:
        _remembered[key] = digest
        _remembered.move_to_end(key)
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.popitem(last=False)


def _hash(new: Callable[[], Any], memory: Memory, chunk: Chunk, buffers: SegmentKind) -> bytes:
    state = new()
    for block in memory.blocks(chunk, buffers):
        state.update(block.cast("B"))
    return bytes(state.digest())


def of_part(chunks: Iterable[Future[bytes]]) -> bytes:
    return hashlib.sha256(b"".join(chunk.result() for chunk in chunks)).digest()


class Threads(Closing):
    """Work on mapped memory. Close this before the memory is unmapped."""

    def __init__(self) -> None:
        count = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        self._pool = ThreadPoolExecutor(count, "weighthost-transfer")
        # One set for each GPU. With a set for each part, pinned memory would grow with the model.
        self._buffers: dict[Gpu, SegmentKind] = {}

    def start(self, work: Callable[..., T], *arguments: object) -> Future[T]:
        return self._pool.submit(work, *arguments)

    def _start_hash(self, new: Callable[[], Any], memory: Memory, chunk: Chunk) -> Future[bytes]:
        gpu = memory.kind.gpu
        buffers = self._buffers.setdefault(gpu, Vmm(gpu)) if gpu else memory.kind
        return self.start(_hash, new, memory, chunk, buffers)

    def checksum(self, memory: Memory, chunk: Chunk) -> Future[bytes]:
        return self._start_hash(xxhash.xxh3_128, memory, chunk)

    def digest(self, part: Part, chunks: Sequence[Chunk], memory: Callable[[], Memory]) -> Pending:
        key = part.id + hashlib.sha256(repr([chunk.spans for chunk in chunks]).encode()).digest()
        known = _remembered.get(key)
        futures = [] if known else [self._start_hash(blake3.blake3, memory(), c) for c in chunks]

        def result() -> bytes:
            digest = known or of_part(futures)
            if part.kind != "ipc":  # Any client can write those.
                _remember(key, digest)
            return digest

        return result

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for buffers in self._buffers.values():
            buffers.close()


class Original:
    """A finished replica, which others copy. The caller owns `threads` and the memory."""

    def __init__(
        self,
        threads: Threads,
        parts: Sequence[Part],
        chunks: Sequence[Sequence[Chunk]],
        memory: Callable[[int], Memory],
    ) -> None:
        self._threads, self._parts, self.chunks = threads, parts, chunks
        # Mapped now, since several threads may read. A part without chunks may not be mappable.
        self.memory = {part: memory(part) for part, each in enumerate(chunks) if each}

    def digests(self, parts: Iterable[int]) -> dict[int, bytes]:
        pending = {
            part: self._threads.digest(
                self._parts[part],
                self.chunks[part],
                functools.partial(self.memory.__getitem__, part),
            )
            for part in parts
        }
        return {part: digest() for part, digest in pending.items()}

    def checksums(self, parts: Iterable[int]) -> Callable[[], dict[int, bytes]]:
        """Returns what waits for them, so that they can be taken while the bytes travel."""
        pending = {
            part: [self._threads.checksum(self.memory[part], each) for each in self.chunks[part]]
            for part in parts
        }
        return lambda: {part: of_part(chunks) for part, chunks in pending.items()}
