"""Running jobs in loaders, a bounded number at a time, and answering the loaders' requests."""

import asyncio
import collections
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._transport.channel import duplicate_all
from weighthost._version import __version__
from weighthost.errors import ProtocolError, WeightHostError
from weighthostd.common.async_io import cancel_all, receive
from weighthostd.core import jobs
from weighthostd.state.daemon_state import DaemonState
from weighthostd.workers.subprocesses import IpcHolders, Reply, Subprocess

T = TypeVar("T")

# An idle loader that takes longer to answer has been stopped, and is replaced.
_PING_SECONDS = 5.0

# A load that has waited so long gives its turn to the next load, and later starts again.
_STEP_ASIDE_SECONDS = 2.0

# In the order in which their loaders give up their contexts.
_WARM = jobs.Job, jobs.Exchange

Report = Callable[[messages.Progress], None]
# Deals with a loader's request, and returns any reply.
Answer = Callable[[jobs.Message], Awaitable[Reply | None]]


def pauses() -> Iterator[float]:
    """The seconds between the attempts at a job that nobody is waiting for."""
    pause = 1.0
    while True:
        yield pause
        pause = min(2 * pause, 300.0)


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


class Loader(Subprocess):
    def __init__(self, kind: type) -> None:
        super().__init__("weighthostd.loader", __version__)
        # The type of its jobs.
        self.kind = kind
        # The size of its CUDA contexts, by GPU.
        self.contexts: dict[str, int] = {}

    def note(self, idle: jobs.Idle) -> None:
        self.contexts = dict(zip(idle.gpu_uuids, idle.context_bytes, strict=True))


class Run(Closing):
    """One job, and what its loader has sent back. `what` names the job in an error."""

    def __init__(
        self, job: jobs.Work, fds: Sequence[int], what: str, report: Report | None = None
    ) -> None:
        self.job, self.what, self.report = job, what, report
        # Duplicates, since the caller's may be closed before the job has its turn.
        self.given = duplicate_all(fds)
        # What came ahead of the loader's latest message.
        self.received: list[int] = []
        self.done = jobs.Done()
        self.first_byte: float | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.first_byte if self.first_byte else 0

    def close(self) -> None:
        _close_and_clear(self.given)
        _close_and_clear(self.received)


def _close_and_clear(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


class Supplier(Protocol):
    """What a load borrows parts and room from, and hands its `finished` replicas to."""

    finished: list[jobs.LoadResult]

    async def offer(self, request: messages.Borrow) -> tuple[messages.Lent, list[int]]: ...
    async def reserve(self, request: messages.Reserve) -> None: ...
    def take(self, loaded: jobs.LoadResult, fds: Sequence[int]) -> None: ...


class _StepAside(Exception):
    """A load has to wait for the task that is the argument, while others wait for its turn."""


class Loaders:
    """Each type of job has loaders of its own. For loads and exchanges, one of them stays warm."""

    def __init__(self, state: DaemonState) -> None:
        self._state, self._holders = state, IpcHolders(state)
        self.turns: dict[type, Turns] = defaultdict(
            lambda: Turns(lambda: state.settings.limits.loads)
        )
        self.turns[jobs.Exchange] = Turns(lambda: 1)
        self.live: set[Loader] = set()
        self._idle: dict[Loader, asyncio.TimerHandle] = {}
        self._stopping: dict[asyncio.Task[str], Loader] = {}

    def context_bytes(self, gpu_uuid: str) -> int:
        return sum(each.contexts.get(gpu_uuid, 0) for each in self.live)

    def expected_context_bytes(self, gpu_uuid: str) -> int:
        """Once a loader of each kind is warm."""
        known = {each.kind for each in self.live if gpu_uuid in each.contexts}
        return self.context_bytes(gpu_uuid) + len({*_WARM} - known) * jobs.ASSUMED_CONTEXT_BYTES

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
        turns = self.turns[type(job)]
        # Reading a dropped model again holds up an attach, or another load.
        urgent = isinstance(job, jobs.Job) and not job.update

        async def patiently(request: Coroutine[Any, Any, T]) -> T:
            """A load that waits for room or for another load must not keep others from theirs."""
            task = asyncio.create_task(request)
            owned.push_async_callback(cancel_all, [task])
            while not (await asyncio.wait([task], timeout=_STEP_ASIDE_SECONDS))[0]:
                if supplier and supplier.finished:
                    await turn.aclose()  # It cannot start again: one device's replica is made.
                elif turns.wanted:
                    raise _StepAside(task)
            return task.result()

        async def answer(message: jobs.Message) -> Reply | None:
            assert supplier is not None
            match message:
                case messages.Borrow():
                    return await patiently(supplier.offer(message))
                case messages.Reserve():
                    await patiently(supplier.reserve(message))
                    return messages.Reserved(), []
                case jobs.Allocate():
                    reply, segment = await self._holders.allocate(run, message)
                    run.received += segment  # So that it is closed once it has been passed on.
                    return reply, segment
                case jobs.LoadResult():
                    supplier.take(message, run.received)
            return None

        async with contextlib.AsyncExitStack() as owned:
            run = owned.enter_context(Run(job, fds, what, report))
            owned.callback(self._holders.end, run)
            turn = await owned.enter_async_context(contextlib.AsyncExitStack())
            while True:
                await turn.enter_async_context(turns.take(urgent=urgent))
                try:
                    loader = await self.do(run, answer)
                    break
                except _StepAside as aside:
                    await turn.aclose()
                    await aside.args[0]
                    urgent = True  # Others may be waiting for the room that it has now.
            try:
                self._holders.check(run)
                yield run
            finally:
                if stopping := self.release(loader):
                    await asyncio.shield(stopping)

    async def do(self, run: Run, answer: Answer | None = None) -> Loader:
        """Do a job that has its turn. `release` its loader, which after an error is gone."""
        try:
            loader = await self._take_warm(type(run.job)) or Loader(type(run.job))
        except OSError as error:
            raise WeightHostError(f"cannot start a loader for {run.what}: {error}") from None
        self.live.add(loader)
        try:
            await loader.send(run.job, run.given)
            # A segment that is being parked must be freed at once. A load may have to start again.
            if not isinstance(run.job, jobs.Job):
                _close_and_clear(run.given)
            while True:
                message, fds = await receive(loader.channel)
                run.received += fds
                match message:
                    case messages.Descriptors():
                        pass
                    case messages.Progress():
                        run.first_byte = run.first_byte or time.monotonic()
                        if run.report:
                            run.report(message)
                    case messages.Failure():
                        raise message.error()
                    case jobs.Done():
                        run.done = message
                        return loader
                    case _:
                        assert answer is not None
                        if reply := await answer(message):
                            await loader.send(*reply)
                        _close_and_clear(run.received)
        except (EOFError, ConnectionError):
            how = await asyncio.shield(self._stop(loader))
            raise WeightHostError(
                f"the loader of {run.what} ended early ({how}); the daemon's log may say why, and "
                "a kill often means that host memory ran out"
            ) from None
        except BaseException:
            await asyncio.shield(self._stop(loader))
            raise

    def release(self, loader: Loader) -> asyncio.Task[str] | None:
        """Keep the loader warm or, if it is not needed, return the task that stops it."""
        seconds = self._state.settings.loader_idle if loader.kind in _WARM else 0
        if not seconds or (self._idle_for(loader.kind) and not self.turns[loader.kind].wanted):
            return self._stop(loader)
        loop = asyncio.get_running_loop()
        self._idle[loader] = loop.call_later(seconds, self._stop, loader)
        loop.add_reader(loader.channel.socket, self._hear, loader)
        return None

    def dismiss_one(self, gpu_uuid: str) -> bool:
        """Stop an idle loader that has a context on this GPU. Returns whether there was one."""
        found = [each for each in self._idle if gpu_uuid in each.contexts]
        if found:
            self._stop(min(found, key=lambda each: _WARM.index(each.kind)))
        return bool(found)

    async def settle(self, kinds: Sequence[type] = _WARM) -> None:
        """Wait until the loaders that were stopped have freed their memory."""
        tasks = [task for task, loader in self._stopping.items() if loader.kind in kinds]
        if tasks:
            await asyncio.wait(tasks)

    async def close(self) -> None:
        self._holders.close()
        for loader in list(self._idle):
            self._stop(loader)
        await self.settle()

    def _idle_for(self, kind: type) -> list[Loader]:
        return [each for each in self._idle if each.kind is kind]

    async def _take_warm(self, kind: type) -> Loader | None:
        while self._idle_for(kind):
            loader = self._idle_for(kind)[0]
            self._wake(loader)
            try:
                async with asyncio.timeout(_PING_SECONDS):
                    await loader.send(jobs.Ping())
                    while True:
                        message, _ = await receive(loader.channel)
                        if not isinstance(message, jobs.Idle):
                            return loader
                        loader.note(message)
            except (EOFError, OSError, ProtocolError):
                await asyncio.shield(self._stop(loader))
            except BaseException:
                self._stop(loader)
                raise
        return None

    def _hear(self, loader: Loader) -> None:
        try:
            message, _ = loader.channel.receive()
        except BlockingIOError:
            return
        except (EOFError, ConnectionError, ProtocolError):
            message = None
        if isinstance(message, jobs.Idle):
            loader.note(message)
            self._state.notify_change()
        else:
            self._stop(loader)

    def _wake(self, loader: Loader) -> None:
        if expiry := self._idle.pop(loader, None):
            expiry.cancel()
            asyncio.get_running_loop().remove_reader(loader.channel.socket)

    def _stop(self, loader: Loader) -> asyncio.Task[str]:
        """The task ends once the loader's memory is free, and says how the loader ended."""
        self._wake(loader)
        self.live.discard(loader)
        loader.process.kill()
        task = asyncio.create_task(loader.stop())
        self._stopping[task] = loader
        task.add_done_callback(self._stopping.pop)
        return task
