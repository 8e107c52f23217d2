"""All that one daemon knows and has under way. Most of the daemon's functions take this."""

import asyncio
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from weighthost._protocol.messages import Borrow, Load, Progress
from weighthost._protocol.reports import ClientInfo, ModelUse
from weighthost.errors import ModelInUseError
from weighthostd.common.async_io import cancel_all
from weighthostd.common.metrics import Metrics
from weighthostd.config.access import Peer
from weighthostd.config.settings import Settings
from weighthostd.core.replicas import ProcessId, Replica, Source
from weighthostd.memory.budgets import Budgets
from weighthostd.memory.evictor import Evictor
from weighthostd.state.daemon_state import DaemonState
from weighthostd.state.notify import Notifier
from weighthostd.workers.digests import Digests
from weighthostd.workers.loaders import Loaders, Report
from weighthostd.workers.saving import Saver


@dataclass(eq=False)
class Running:
    """One load under way. It is cancelled once no request waits for it."""

    request: Load
    source: Source
    version: int
    user: str
    task: asyncio.Task[list[Replica]] = field(init=False)
    progress: Progress = field(default_factory=Progress)
    reports: list[Report] = field(default_factory=list)
    made: bool = False

    def report(self, progress: Progress) -> None:
        self.progress = progress
        for report in self.reports:
            report(progress)

    async def join(self, report: Report) -> list[Replica] | None:
        """The load's outcome, or None if it was stopped."""
        self.reports.append(report)
        try:
            if self.progress.total:
                report(self.progress)  # A slow source may not bring the next for a while.
            await asyncio.wait([self.task])
        finally:
            self.reports.remove(report)
            if not self.reports and not self.task.cancelling():
                self.task.cancel()
        return None if self.task.cancelled() else self.task.result()


@dataclass(frozen=True)
class Registration:
    """A process that has registered, and what it last said beyond what its leases say."""

    peer: Peer
    process: ProcessId
    client: ClientInfo
    role: str | None
    models: tuple[ModelUse, ...]
    # The sources that it is to follow, and knows no name for.
    awaits: tuple[str, ...] = ()


class Daemon(DaemonState):
    """The state, with the parts that work on it and the work that is under way."""

    def __init__(self, directory: Path, notifier: Notifier, settings: Settings) -> None:
        super().__init__(directory, notifier, settings)
        self.started, self.instance = time.monotonic(), os.urandom(16).hex()
        self.metrics = Metrics()
        self.loaders = Loaders(self)
        self.digests = Digests(self, self.loaders)
        self.budgets = Budgets(self)
        self.saver = Saver(self, self.loaders)
        self.evictor = Evictor(self, self.budgets, self.loaders, self.digests, self.saver)
        self.loads: dict[str, Running] = {}
        self.unparkings: dict[Replica, asyncio.Task[None]] = {}
        # The loads' reservations in the order of their coming, with what each has asked for.
        self.borrowers: dict[object, list[Borrow]] = {}
        # The configured models that a client, and systemd, should wait for.
        self.pending: set[str] = set()
        # By configured model: why its latest load failed.
        self.failures: dict[str, str] = {}
        # By session: the name whose version a follower runs but the daemon lacks, and a sentence.
        self.orphans: dict[object, tuple[str, str]] = {}
        # By session.
        self.registrations: dict[object, Registration] = {}

    def need_idle(self, name: str) -> None:
        if name in self.loads:
            raise ModelInUseError(
                f"{name} is being loaded; wait for that, or interrupt whoever is loading it"
            )

    async def close(self) -> None:
        """Nothing is freed, so that the next daemon finds it all."""
        await cancel_all(running.task for running in self.loads.values())
        await cancel_all(self.unparkings.values())
        await self.digests.close()
        await cancel_all(filter(None, [self.evictor.mover.unpinning]))
        await self.saver.finish()
        await self.loaders.close()
        self.flush()
