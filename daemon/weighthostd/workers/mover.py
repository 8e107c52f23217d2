"""The loader that parks and unparks segments.

It is not the loader that reads files, so a load may wait for it, and a bad file cannot cost it the
host copies that it keeps pinned.
"""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable

from weighthost._protocol import messages
from weighthost.errors import WeightHostError
from weighthostd.core import jobs
from weighthostd.workers.loader_pool import Loader, LoaderPool, Run

log = logging.getLogger(__name__)

# Takes the memfd of the outgoing segment with this index, and returns once the segment is freed.
OnParked = Callable[[int, int], Awaitable[None]]


class Mover:
    def __init__(self, pool: LoaderPool) -> None:
        self._pool = pool
        self._freed: set[bytes] = set()
        self._unpinning: asyncio.Task[None] | None = None

    async def exchange(self, run: Run, on_parked: OnParked) -> None:
        """Run an Exchange. Afterwards, `run` has received the unparked segments."""
        async with self._pool.turns.take():
            await self._pool.settle()
            await self._run(await self._pool.take(run.what), run, on_parked)
            # A client that gets its model back need not wait for a loader's exit.
            if not run.received:
                await self._pool.settle()

    def unpin(self, id: bytes) -> None:
        """The daemon has closed this part's host copy, which the loader may still have mapped."""
        if self._pool:
            self._freed.add(id)
            self._unpinning = self._unpinning or asyncio.create_task(self._unpin())

    async def settle(self) -> None:
        """Wait until the loader has let go of the closed host copies."""
        if self._unpinning:
            await asyncio.wait([self._unpinning])

    def close(self) -> None:
        if self._unpinning:
            self._unpinning.cancel()

    async def _unpin(self) -> None:
        async with self._pool.turns.take():
            try:
                while self._freed and (loader := await self._pool.take_warm()):
                    await self._run(loader, Run(jobs.Exchange("", None), [], "freed segments"))
                    await self._pool.settle()
            except WeightHostError as error:
                log.warning("%s", error)
            finally:
                # Whatever is left was pinned by a loader that has gone.
                self._freed.clear()
                self._unpinning = None

    async def _run(self, loader: Loader, run: Run, on_parked: OnParked | None = None) -> None:
        async def answer(message: jobs.Message) -> None:
            assert on_parked and isinstance(message, jobs.Parked)
            await on_parked(message.index, *run.received)
            await loader.send(messages.Reserved())

        assert isinstance(run.job, jobs.Exchange)
        run.job = dataclasses.replace(run.job, unpin=tuple(self._freed))
        self._freed.clear()
        await self._pool.run(loader, run, answer)
        self._pool.release(loader)
