"""The loaders for one type of job, of which one may stay warm for the next job."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence

from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._transport.channel import duplicate_all
from weighthost._version import __version__
from weighthost.errors import ProtocolError, WeightHostError
from weighthostd.common.async_io import receive
from weighthostd.core import jobs
from weighthostd.workers.subprocesses import Subprocess
from weighthostd.workers.turns import Turns

# An idle loader that takes longer to answer has been stopped, and is replaced.
_PING_SECONDS = 5.0

Report = Callable[[messages.Progress], None]
# Deals with a loader's request, and sends the loader any reply.
Answer = Callable[[jobs.Message], Awaitable[None]]


class Loader(Subprocess):
    def __init__(self) -> None:
        super().__init__("weighthostd.loader", __version__)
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


class LoaderPool:
    """`went_idle` is set whenever an idle loader has said what its contexts take."""

    def __init__(
        self, limit: Callable[[], int], idle_seconds: Callable[[], float], went_idle: asyncio.Event
    ) -> None:
        self.turns = Turns(limit)
        self._idle_seconds, self._went_idle = idle_seconds, went_idle
        self._busy: set[Loader] = set()
        self._idle: dict[Loader, asyncio.TimerHandle] = {}
        self._stopping: set[asyncio.Task[str]] = set()

    def __bool__(self) -> bool:
        return bool(self._busy or self._idle)

    def context_bytes(self, gpu_uuid: str) -> int:
        return sum(each.contexts.get(gpu_uuid, 0) for each in (*self._busy, *self._idle))

    async def take(self, what: str) -> Loader:
        """A loader for a job that has its turn. `run` the job, and then `release` the loader."""
        try:
            loader = await self.take_warm() or Loader()
        except OSError as error:
            raise WeightHostError(f"cannot start a loader for {what}: {error.strerror}") from None
        self._busy.add(loader)
        return loader

    async def take_warm(self) -> Loader | None:
        while self._idle:
            loader = next(iter(self._idle))
            self._wake(loader)
            self._busy.add(loader)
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

    async def run(self, loader: Loader, run: Run, answer: Answer) -> None:
        """Return once the job is done. After any error, the loader and its memory are gone."""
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
                        return
                    case _:
                        await answer(message)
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
        seconds = self._idle_seconds()
        if not seconds or (self._idle and not self.turns.wanted):
            return self._stop(loader)
        loop = asyncio.get_running_loop()
        self._busy.remove(loader)
        self._idle[loader] = loop.call_later(seconds, self._stop, loader)
        loop.add_reader(loader.channel.socket, self._hear, loader)
        return None

    def dismiss(self, gpu_uuid: str) -> bool:
        """Stop the idle loaders that have a context on this GPU. Returns whether there were any."""
        found = [each for each in self._idle if gpu_uuid in each.contexts]
        for loader in found:
            self._stop(loader)
        return bool(found)

    async def settle(self) -> None:
        """Wait until the loaders that were stopped have freed their memory."""
        if self._stopping:
            await asyncio.wait(self._stopping)

    async def close(self) -> None:
        for loader in list(self._idle):
            self._stop(loader)
        await self.settle()

    def _hear(self, loader: Loader) -> None:
        try:
            message, _ = loader.channel.receive()
        except BlockingIOError:
            return
        except (EOFError, ConnectionError, ProtocolError):
            message = None
        if isinstance(message, jobs.Idle):
            loader.note(message)
            self._went_idle.set()
        else:
            self._stop(loader)

    def _wake(self, loader: Loader) -> None:
        if expiry := self._idle.pop(loader, None):
            expiry.cancel()
            asyncio.get_running_loop().remove_reader(loader.channel.socket)

    def _stop(self, loader: Loader) -> asyncio.Task[str]:
        """The task ends once the loader's memory is free, and says how the loader ended."""
        self._wake(loader)
        self._busy.discard(loader)
        loader.process.kill()
        task = asyncio.create_task(loader.stop())
        self._stopping.add(task)
        task.add_done_callback(self._stopping.remove)
        return task
