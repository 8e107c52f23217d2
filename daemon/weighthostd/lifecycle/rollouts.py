"""Choosing which of a name's versions is the current one."""

import logging
from collections.abc import Callable, Sequence

from weighthost.errors import ModelInUseError
from weighthostd.core.catalog import Visible
from weighthostd.core.replicas import Replica, State
from weighthostd.lifecycle.loads import Loads
from weighthostd.lifecycle.unparker import Unparker
from weighthostd.state.daemon_state import DaemonState

log = logging.getLogger(__name__)


class Rollouts:
    def __init__(self, state: DaemonState, loads: Loads, unparker: Unparker) -> None:
        self._state, self._loads, self._unparker = state, loads, unparker

    async def roll_back(self, name: str, version: int | None, visible: Visible) -> list[Replica]:
        catalog = self._state.catalog
        catalog.need_listed(name, visible)
        self._loads.need_idle(name)
        await self._unparker.check_sources(catalog.of(name, State.RETIRED))
        replicas = catalog.previous(name, version)
        await self._make_current(replicas, catalog.roll_back)
        log.info("rolled %s back to version %d", name, replicas[0].version)
        return replicas

    async def promote(self, name: str, version: int | None, visible: Visible) -> list[Replica]:
        catalog = self._state.catalog
        catalog.need_listed(name, visible)
        current = catalog.ready(name)
        if current and current[0].version == version:
            return current
        self._loads.need_idle(name)
        replicas = catalog.staged(name, version)
        await self._make_current(replicas, catalog.promote)
        log.info("promoted %s to version %d", name, replicas[0].version)
        return replicas

    async def _make_current(
        self, replicas: Sequence[Replica], switch: Callable[[Sequence[Replica]], None]
    ) -> None:
        """The replicas come onto their devices first, so that a failure changes nothing."""
        name, catalog = replicas[0].name, self._state.catalog
        old = catalog.of(name, State.CURRENT)
        with self._state.in_use(*replicas):
            await self._unparker.unpark(*replicas)
            self._loads.need_idle(name)
            unloaded = any(r.state == State.UNLOADED for r in replicas)
            if unloaded or catalog.of(name, State.CURRENT) != old:
                raise ModelInUseError(f"{name} got another version meanwhile; look, and try again")
            self._state.fell_back.pop(name, None)
            switch(replicas)
