"""Two hashes of a part: its digest, and its checksum.

The digest says whether a daemon has the part already. Another user could profit from a collision
there, so it is cryptographic: BLAKE3, since SHA-256 can be slower than sending the part again. The
checksum says whether the part arrived whole from a source that is trusted anyway. Every byte that
travels goes through it twice, so it is the still faster XXH3, of 128 bits.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

import blake3
import xxhash

from weighthost._publish.transfer.description import Chunk
from weighthost._segments.hashing import Hasher, combined
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.spans import Mapped, read

# Waits for a hash that is being taken.
Pending = Callable[[], bytes]

# A part never changes, so a process that sends version after version takes each digest once.
_MOST_REMEMBERED = 16384
_remembered: dict[bytes, bytes] = {}


def start_checksum(hasher: Hasher, memory: Mapped, chunk: Chunk) -> Future[bytes]:
    return hasher.start(xxhash.xxh3_128, chunk.spans_in(memory))


def start_digest(
    hasher: Hasher, held: ReusableParts, index: int, chunks: Sequence[Chunk]
) -> Pending:
    """The digest of these chunks of the held part with this index."""
    part = held.parts[index]
    key = part.id + hashlib.sha256(repr([chunk.spans for chunk in chunks]).encode()).digest()
    if known := _remembered.get(key):
        return lambda: known
    started = [hasher.start(blake3.blake3, each.spans_in(held.mapped(index))) for each in chunks]

    def result() -> bytes:
        digest = combined(started)
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        if part.kind != "ipc":  # Any client can write those.
            _remembered[key] = digest
        return digest

    return result


class Original:
    """A finished replica, which others copy. The caller owns `hasher` and `held`."""

    def __init__(
        self, hasher: Hasher, held: ReusableParts, chunks: Sequence[Sequence[Chunk]]
    ) -> None:
        self._hasher, self._held, self.chunks = hasher, held, chunks
        # Mapped now, since several threads may read. A part without chunks may not be mappable.
        self.memory = {part: held.mapped(part) for part, each in enumerate(chunks) if each}

    def read(self, chunk: Chunk) -> bytearray:
        return read(self.memory[chunk.part].part(chunk.offset, chunk.size))

    def digests(self, parts: Iterable[int]) -> dict[int, bytes]:
        pending = {
            part: start_digest(self._hasher, self._held, part, self.chunks[part]) for part in parts
        }
        return {part: digest() for part, digest in pending.items()}

    def checksums(self, parts: Iterable[int]) -> Callable[[], dict[int, bytes]]:
        """Returns what waits for them, so that they can be taken while the bytes travel."""
        pending = {
            part: [start_checksum(self._hasher, self.memory[part], c) for c in self.chunks[part]]
            for part in parts
        }
        return lambda: {part: combined(chunks) for part, chunks in pending.items()}
