"""Running a job in a loader, and answering the loader's requests."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from weighthost._protocol import messages
from weighthost._transport.channel import close_all
from weighthostd.common.async_io import cancel_all
from weighthostd.config.settings import LiveSettings
from weighthostd.core import jobs
from weighthostd.state.daemon_state import DaemonState
from weighthostd.workers.ipc_holders import IpcHolders
from weighthostd.workers.loader_pool import LoaderPool, Report, Run
from weighthostd.workers.mover import Mover

T = TypeVar("T")

# A load that has waited so long gives its turn to the next load, and later starts again.
_STEP_ASIDE_SECONDS = 2.0


class Supplier(Protocol):
    """What a load borrows parts and room from, and hands its `finished` replicas to."""

    finished: list[jobs.LoadResult]

    async def offer(self, request: messages.Borrow) -> tuple[messages.Lent, list[int]]: ...
    async def reserve(self, request: messages.Reserve) -> None: ...
    def take(self, loaded: jobs.LoadResult, fds: Sequence[int]) -> None: ...


class _StepAside(Exception):
    """A load has to wait for `answer`, while other loads wait for its turn."""

    def __init__(self, answer: asyncio.Task[Any]) -> None:
        self.answer = answer


class Loaders:
    def __init__(self, state: DaemonState, settings: LiveSettings) -> None:
        def most() -> int:
            return settings.now.max_loads

        def idle_seconds() -> float:
            return settings.now.loader_idle_seconds

        self._holders = IpcHolders(state)
        self.went_idle = asyncio.Event()
        readers = LoaderPool(most, idle_seconds, self.went_idle)
        movers = LoaderPool(lambda: 1, idle_seconds, self.went_idle)
        # In the order in which they give up their contexts.
        self._warm = (readers, movers)
        # Every other type of job has loaders of its own, which do one job each.
        self._pools: dict[type, LoaderPool]
        self._pools = defaultdict(lambda: LoaderPool(most, lambda: 0, self.went_idle))
        self._pools[jobs.Job] = readers
        self.mover = Mover(movers)

    def context_bytes(self, tier: str) -> int:
        """What the warm loaders' CUDA contexts take of a GPU."""
        return sum(pool.context_bytes(tier) for pool in self._warm)

    def dismiss_one(self, tier: str) -> bool:
        """Stop an idle loader that has a context on this GPU. Returns whether there was one."""
        return any(pool.dismiss(tier) for pool in self._warm)

    async def settle(self) -> None:
        """Wait until the dismissed loaders' contexts are free."""
        for pool in self._warm:
            await pool.settle()

    async def digests(self, job: jobs.Work, fds: Sequence[int], what: str) -> tuple[bytes, ...]:
        async with self.run(job, fds, what) as run:
            return run.done.digests

    @contextlib.asynccontextmanager
    async def run(
        self,
        job: jobs.Work,
        fds: Sequence[int],
        what: str,
        supplier: Supplier | None = None,
        report: Report | None = None,
    ) -> AsyncIterator[Run]:
        """The block runs once the job is done. After it, no loader holds anything of the job.

        `fds` are duplicated before anything else can close them.
        """
        pool = self._pools[type(job)]
        # Reading a dropped model again holds up an attach, or another load.
        urgent = isinstance(job, jobs.Job) and not job.update

        async def patiently(request: Coroutine[Any, Any, T]) -> T:
            """A load that waits for room or for another load must not keep others from theirs."""
            task = asyncio.create_task(request)
            owned.push_async_callback(cancel_all, [task])
            while not (await asyncio.wait([task], timeout=_STEP_ASIDE_SECONDS))[0]:
                if supplier and supplier.finished:
                    await turn.aclose()  # It cannot start again: one device's replica is made.
                elif pool.turns.wanted:
                    raise _StepAside(task)
            return task.result()

        async def answer(message: jobs.Message) -> None:
            assert supplier is not None
            match message:
                case messages.Borrow():
                    await loader.send(*await patiently(supplier.offer(message)))
                case messages.Reserve():
                    await patiently(supplier.reserve(message))
                    await loader.send(messages.Reserved())
                case jobs.LoadResult():
                    supplier.take(message, run.received)
                case jobs.Allocate():
                    reply, segment = await self._holders.allocate(run, message)
                    try:
                        await loader.send(reply, segment)
                    finally:
                        close_all(segment)

        async with contextlib.AsyncExitStack() as owned:
            run = owned.enter_context(Run(job, fds, what, report))
            owned.callback(self._holders.end, run)
            turn = await owned.enter_async_context(contextlib.AsyncExitStack())
            while True:
                await turn.enter_async_context(pool.turns.take(urgent=urgent))
                loader = await pool.take(what)
                try:
                    await pool.run(loader, run, answer)
                    break
                except _StepAside as aside:
                    await turn.aclose()
                    await aside.answer
                    urgent = True  # Others may be waiting for the room that it has now.
            try:
                self._holders.check(run)
                yield run
            finally:
                if stopping := pool.release(loader):
                    await asyncio.shield(stopping)

    async def close(self) -> None:
        self._holders.close()
        self.mover.close()
        for pool in self._warm:
            await pool.close()
