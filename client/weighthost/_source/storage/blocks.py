"""Knowing a remote file by its content, where its server's word proves nothing."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from blake3 import blake3

from weighthost._source.files import failure
from weighthost._source.storage.clients import REQUESTS_AT_ONCE
from weighthost._source.storage.failures import CHANGED

# A read fetches whole blocks. Their digests take 64 MiB for a file of 1 TiB.
_BLOCK_BYTES = 256 << 10
_DIGEST_BYTES = 16

# Large enough that a request's latency is lost in it, and small enough to keep several going.
_RANGE_BYTES = 128 * _BLOCK_BYTES


class BlockDigests:
    """Fetches a file once to hash it, and from then on passes on only the bytes that it hashed.

    So a file that is overwritten during either pass is an error, whatever its size, date and tag.
    `fetch` takes an offset and a size.
    """

    def __init__(self, fetch: Callable[[int, int], Iterator[bytes]], size: int, shown: str) -> None:
        self._fetch, self._size, self._shown = fetch, size, shown

        def hash_range(start: int) -> bytes:
            return b"".join(map(_digest, self._blocks(start, start + _RANGE_BYTES)))

        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            self._digests = b"".join(pool.map(hash_range, range(0, size, _RANGE_BYTES)))
        self.whole = _digest(self._digests)

    def read(self, offset: int, size: int) -> Iterator[bytes]:
        start, end = offset - offset % _BLOCK_BYTES, offset + size
        for block in self._blocks(start, end + -end % _BLOCK_BYTES):
            if not self._digests.startswith(_digest(block), start // _BLOCK_BYTES * _DIGEST_BYTES):
                raise failure(self._shown, CHANGED)
            yield block[max(offset - start, 0) : end - start]
            start += _BLOCK_BYTES

    def _blocks(self, start: int, end: int) -> Iterator[bytes]:
        rest = b""
        for chunk in self._fetch(start, min(end, self._size) - start):
            rest += chunk
            while len(rest) >= _BLOCK_BYTES:
                yield rest[:_BLOCK_BYTES]
                rest = rest[_BLOCK_BYTES:]
        if rest:
            yield rest


def _digest(data: bytes) -> bytes:
    return blake3(data).digest(_DIGEST_BYTES)
