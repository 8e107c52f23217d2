"""Moving segments between a GPU and host memory.

The loader that does so is not the one that reads files. So a load may wait for it, and a bad file
cannot cost it the host copies that it keeps pinned.
"""

import asyncio
import dataclasses
import logging
import os

from weighthost._common import host_memory
from weighthost._protocol import messages
from weighthost.errors import WeightHostError
from weighthostd.core import jobs
from weighthostd.core.eviction import size_of
from weighthostd.core.pool import PARKED, PoolEntry
from weighthostd.memory.budgets import Budgets
from weighthostd.state.daemon_state import DaemonState
from weighthostd.workers.digests import Digests
from weighthostd.workers.ipc_holders import Reply
from weighthostd.workers.loaders import Loaders, Run

log = logging.getLogger(__name__)


class Mover:
    """An unparked segment keeps its host copy, so that parking it again copies nothing.

    Those copies take what parked models leave of `budget.parked`, and a restart forgets them.
    """

    def __init__(
        self, state: DaemonState, budgets: Budgets, loaders: Loaders, digests: Digests
    ) -> None:
        self._state, self._budgets, self._loaders, self._digests = state, budgets, loaders, digests
        self._copies: dict[PoolEntry, int] = {}
        # The parts whose host copies the daemon has closed, and the loader may still have mapped.
        self._closed: set[bytes] = set()
        self.unpinning: asyncio.Task[None] | None = None
        state.on_free.append(self._freed)

    @property
    def kept_bytes(self) -> int:
        return size_of(self._copies)

    def park_at_once(self, entry: PoolEntry) -> None:
        """Park the segment if it has a host copy."""
        if entry in self._copies:
            self._state.move(entry, self._copies.pop(entry))

    def trim(self, more: int = 0) -> None:
        """Close host copies until `more` bytes fit into the budget for parked models."""
        self._close(self._budgets.excess(PARKED, self.kept_bytes + more))

    def yield_to(self, size: int) -> bool:
        """Close host copies until the host has `size` bytes free. Returns whether it closed any."""
        return bool(self._copies) and self._close(size - host_memory.available_bytes())

    async def settle(self) -> None:
        """Wait until the digest loaders and systemd have closed what the pool has freed."""
        await self._digests.settle()
        await self._state.notifier.barrier()

    async def exchange(self, name: str, out: list[PoolEntry], back: list[PoolEntry]) -> float:
        """Park `out`, and meanwhile unpark `back`. Returns the seconds that the copying took."""

        async def on_parked(message: jobs.Message) -> Reply:
            assert isinstance(message, jobs.Parked)
            entry = out[message.index]
            if entry.users:
                self._state.move(entry, os.dup(*run.received))
                await self.settle()
            else:
                self._unpin(entry)
            return messages.Reserved(), []

        tier, movers = [*out, *back][0].gpu_uuid, self._loaders.movers
        assert tier is not None
        job = jobs.Exchange(
            name,
            tier,
            tuple(dataclasses.replace(entry.part, samples=b"") for entry in out),
            tuple(dataclasses.replace(entry.part, samples=b"") for entry in back),
            room=size_of(back) - self._budgets.excess(tier, self._loaders.context_bytes(tier)),
        )
        with Run(job, [entry.fd for entry in (*out, *back)], name) as run:
            async with movers.turns.take():
                await movers.settle()
                run.job = dataclasses.replace(job, unpin=self._take_closed())
                movers.release(await movers.run(run, on_parked))
                if not back:  # A client that gets its model back need not wait for a loader's exit.
                    await movers.settle()
            for entry, fd in zip(back, run.received, strict=True):
                if entry.users:
                    self._copies[entry] = os.dup(entry.fd)
                    self._state.move(entry, os.dup(fd))
                else:
                    self._unpin(entry)
        return run.seconds

    def _close(self, size: int) -> bool:
        # The newest first, since the model that was used longest ago is the next to be parked.
        before = len(self._copies)
        while self._copies and size > 0:
            entry, fd = self._copies.popitem()
            os.close(fd)
            self._unpin(entry)
            size -= entry.part.size
        return len(self._copies) < before

    def _freed(self, entry: PoolEntry) -> None:
        if entry in self._copies:
            os.close(self._copies.pop(entry))
            self._unpin(entry)
        elif entry.parked and self._state.pool.get(entry.part.id) is None:
            self._unpin(entry)

    def _unpin(self, entry: PoolEntry) -> None:
        if self._loaders.movers:
            self._closed.add(entry.part.id)
            self.unpinning = self.unpinning or asyncio.create_task(self._tell_of_closed())

    def _take_closed(self) -> tuple[bytes, ...]:
        closed, self._closed = self._closed, set()
        return tuple(closed)

    async def _tell_of_closed(self) -> None:
        movers = self._loaders.movers
        async with movers.turns.take():
            try:
                while self._closed and movers:
                    job = jobs.Exchange("", None, unpin=self._take_closed())
                    movers.release(await movers.run(Run(job, [], "freed segments")))
                    await movers.settle()
            except WeightHostError as error:
                log.warning("%s", error)
            finally:
                # Whatever is left was pinned by a loader that has gone.
                self._closed.clear()
                self.unpinning = None
