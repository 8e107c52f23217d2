"""Hashing many bytes: threads hash a source's chunks, and SHA-256 combines the chunks' hashes."""

import contextlib
import hashlib
import mmap
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from weighthost._common.closing import Closing
from weighthost._protocol.manifest import HASH_BYTES
from weighthost._segments.copier import BUFFER_BYTES, Lanes
from weighthost._segments.spans import THREADS, Bytes, Mapped, Span, pieces

# How much of a storage's start goes into its prefix hash, which is part of the wire protocol.
PREFIX_BYTES = 256

# The chunk of `digests`. Stored digests depend on it.
_DIGEST_CHUNK_BYTES = 4 << 20

# Makes a hash object that has `update` and `digest`, as `hashlib.sha256` does.
Algorithm = Callable[[], Any]


def prefix_hash(size: int, start: bytes | bytearray) -> bytes:
    """Picks the storages that are worth comparing. It does not show that two are equal."""
    return hashlib.blake2b(size.to_bytes(8) + start, digest_size=HASH_BYTES).digest()


class Hasher(Closing):
    """Threads that hash chunks. Close this before the chunks' memory is unmapped."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(THREADS, "weighthost-hash", self._make_buffer)
        self._thread = threading.local()
        self._lanes = Lanes()

    def _make_buffer(self) -> None:
        # Mapped, so that it goes with its thread. The allocator would keep one for each.
        self._thread.buffer = memoryview(mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE))

    def start(self, algorithm: Algorithm, chunk: Sequence[Bytes]) -> Future[bytes]:
        """Hash these bytes, one after the other, as one chunk."""
        return self._pool.submit(self._hash, algorithm, chunk)

    def _hash(self, algorithm: Algorithm, chunk: Sequence[Bytes]) -> bytes:
        state = algorithm()
        for source in chunk:
            if not isinstance(source, Mapped):
                _feed(state, source, self._thread.buffer)
            elif source.kind.gpu is None:
                state.update(source.view())
            else:
                with self._lanes.take(source.kind.gpu, 1) as (lane,):
                    _feed(state, source, lane.buffer)
        return bytes(state.digest())

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._lanes.close()


def _feed(state: Any, source: Bytes, buffer: memoryview) -> None:
    for _, piece in pieces(source, len(buffer)):
        piece.read_into(buffer[: piece.size])
        state.update(buffer[: piece.size])


def combined(chunks: Iterable[Future[bytes]]) -> bytes:
    """Wait for the hashes of a source's chunks, and return the hash of the whole."""
    return hashlib.sha256(b"".join(chunk.result() for chunk in chunks)).digest()


def digests(sources: Iterable[Bytes]) -> list[bytes]:
    """Each source's digest, as the daemon stores it."""
    with Hasher() as hasher:
        started = [
            [hasher.start(hashlib.sha256, [chunk]) for _, chunk in pieces(s, _DIGEST_CHUNK_BYTES)]
            for s in sources
        ]
        return [combined(chunks) for chunks in started]


def digests_of_files(paths: Iterable[str | os.PathLike[str]]) -> list[bytes]:
    with contextlib.ExitStack() as owned:
        fds = [owned.enter_context(open(path, "rb")).fileno() for path in paths]
        return digests(Span(fd, 0, os.fstat(fd).st_size) for fd in fds)
