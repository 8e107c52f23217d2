"""Whether two stretches of bytes are equal."""

import ctypes
import threading
from concurrent.futures import Executor

from weighthost._segments.base import address_of
from weighthost._segments.spans import Bytes

# Small enough to stay in a core's cache, and to spread one tensor over many threads.
_PIECE_BYTES = 1 << 20

# Unlike `==` on bytes, this lets other threads run meanwhile.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t

_thread = threading.local()


def equal(left: Bytes, right: Bytes, pool: Executor | None = None) -> bool:
    """Of the same size. No thread is still reading them when this returns."""
    differ = threading.Event()

    def compare(start: int) -> None:
        size = min(_PIECE_BYTES, left.size - start)
        if not (differ.is_set() or _same(left.part(start, size), right.part(start, size))):
            differ.set()

    # Tensors that differ mostly do so at once.
    starts = range(0, left.size, _PIECE_BYTES)
    if starts:
        compare(0)
    if not differ.is_set():
        list((pool.map if pool else map)(compare, starts[1:]))
    return not differ.is_set()


def _same(left: Bytes, right: Bytes) -> bool:
    # Kept, since new memory takes longer to fault in than to fill.
    if not hasattr(_thread, "buffers"):
        _thread.buffers = [memoryview(bytearray(_PIECE_BYTES)) for _ in range(2)]
    for source, buffer in zip((left, right), _thread.buffers, strict=True):
        source.read_into(buffer[: source.size])
    return not _memcmp(*map(address_of, _thread.buffers), left.size)
