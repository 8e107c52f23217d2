"""When a job may run: a bounded number at a time, and ever more rarely while it fails."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

_LONGEST_PAUSE_SECONDS = 300.0


def pauses() -> Iterator[float]:
    """The seconds between the attempts at a job that nobody is waiting for."""
    pause = 1.0
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


class Turns:
    """A semaphore whose limit may change, and whose queue an urgent job may jump."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        self._running = 0
        self._queue: collections.deque[asyncio.Future[None]] = collections.deque()

    @property
    def wanted(self) -> bool:
        """Whether a job is waiting for its turn."""
        return any(not each.done() for each in self._queue)

    @contextlib.asynccontextmanager
    async def take(self, *, urgent: bool = False) -> AsyncIterator[None]:
        granted: asyncio.Future[None] = asyncio.Future()
        if urgent:
            self._queue.appendleft(granted)
        else:
            self._queue.append(granted)
        self._grant()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._running -= 1
            self._grant()

    def _grant(self) -> None:
        while self._queue and self._running < self._limit():
            granted = self._queue.popleft()
            if not granted.cancelled():
                self._running += 1
                granted.set_result(None)
