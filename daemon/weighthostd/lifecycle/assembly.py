"""The objects that look after versions. Each is built from those before it."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator

from weighthostd.common.metrics import Metrics
from weighthostd.config.settings import LiveSettings
from weighthostd.lifecycle.builds import Builds
from weighthostd.lifecycle.loads import Loads
from weighthostd.lifecycle.new_versions import NewVersion
from weighthostd.lifecycle.preloads import Preloads
from weighthostd.lifecycle.publications import Publications
from weighthostd.lifecycle.recovery import Recovery
from weighthostd.lifecycle.rollouts import Rollouts
from weighthostd.lifecycle.sharing import Sharing
from weighthostd.lifecycle.unparker import Unparker
from weighthostd.memory.budgets import Budgets
from weighthostd.memory.evictor import Evictor
from weighthostd.memory.parker import Parker
from weighthostd.memory.source_checks import SourceChecks
from weighthostd.state.daemon_state import DaemonState
from weighthostd.workers.digests import Digests
from weighthostd.workers.loaders import Loaders


class Lifecycle:
    def __init__(self, state: DaemonState, settings: LiveSettings) -> None:
        self.state, self.metrics = state, Metrics()
        self._loaders = loaders = Loaders(state, settings)
        self.digests = digests = Digests(state, loaders, settings)
        self.budgets = budgets = Budgets(state, settings, loaders)
        checks, sharing = SourceChecks(state, loaders, digests), Sharing(state, settings)
        parker = Parker(state, budgets, loaders.mover, digests)
        self.evictor = evictor = Evictor(state, budgets, loaders, parker, checks)
        self.unparker = unparker = Unparker(state, evictor, sharing, loaders, digests, checks)
        new_version = functools.partial(NewVersion, state, evictor, sharing, unparker, digests)
        self.loads = Loads(state, settings, loaders, unparker, checks, new_version, self.metrics)
        self.preloads = Preloads(state, settings, loaders, self.loads, unparker)
        self.publications = Publications(state, budgets, self.loads, new_version)
        self.rollouts = Rollouts(state, self.loads, unparker)
        self.builds = Builds(state)
        self.recovery = Recovery(state, loaders)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Nothing is freed at the end, so that the next daemon finds it all."""
        self.recovery.restore()
        self.preloads.apply()
        try:
            yield
        finally:
            for part in (self.preloads, self.loads, self.unparker, self.digests, self._loaders):
                await part.close()
            self.state.flush()

    async def work(self) -> None:
        await asyncio.gather(
            self.recovery.await_clients(),
            self.recovery.await_sleepers(),
            self.digests.watch(),
            self.evictor.watch_loaders(),
            self.state.keep_directory(),
        )
