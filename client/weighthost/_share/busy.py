"""Marking a thread that is in the middle of sharing, so that our patches let its calls pass."""

import contextlib
import threading
from collections.abc import Iterator

from weighthost._weights.awake import stay_awake

_thread = threading.local()


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """In the block, this thread's loads and conversions are part of one that is being shared."""
    before, _thread.busy = is_busy(), True
    try:
        with stay_awake():
            yield
    finally:
        _thread.busy = before


def is_busy() -> bool:
    return getattr(_thread, "busy", False)
