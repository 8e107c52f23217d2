"""The configuration's models. A loader opens or downloads each, since a download can hang."""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from weighthost.errors import NameConflictError, WeightHostError
from weighthostd.common.async_io import cancel_all
from weighthostd.config.settings import LiveSettings
from weighthostd.core.history import CONFIGURATION
from weighthostd.core.jobs import Fetch, Preload
from weighthostd.core.replicas import Residency, State
from weighthostd.lifecycle.loads import Loads
from weighthostd.lifecycle.unparker import Unparker
from weighthostd.state.daemon_state import DaemonState
from weighthostd.state.records import Configured
from weighthostd.state.sources import why_not_readable
from weighthostd.workers.loaders import Loaders
from weighthostd.workers.turns import pauses

log = logging.getLogger(__name__)


@dataclass
class _Entry:
    """One configured model, and the task that keeps it loaded."""

    name: str
    preload: Preload
    # Whether the model is to be compared with its files, once any load is over.
    compare: bool
    task: asyncio.Task[None] = field(init=False)
    pending: bool = True
    loading: bool = False
    failure: str | None = None


class Preloads:
    def __init__(
        self,
        state: DaemonState,
        settings: LiveSettings,
        loaders: Loaders,
        loads: Loads,
        unparker: Unparker,
    ) -> None:
        self._loaders, self._loads, self._unparker = loaders, loads, unparker
        self._state, self._catalog, self._settings = state, state.catalog, settings
        self._entries: dict[str, _Entry] = {}

    def apply(self, *, again: bool = False) -> None:
        """With `again`, a model that nobody has updated since is compared with its files anew."""
        before, self._entries = self._entries, {}
        for name, preload in self._settings.now.preloads.items():
            if name in before and before[name].preload == preload and before[name].loading:
                entry = before.pop(name)
                entry.compare = True
            else:
                entry = _Entry(name, preload, compare=again)
                entry.task = asyncio.create_task(self._keep(entry))
            self._entries[name] = entry
        for entry in before.values():
            entry.task.cancel()
            self._state.notify_change(entry.name)
        self._state.notify_change()

    @property
    def pending(self) -> set[str]:
        """The names that a client, and systemd, should wait for."""
        return {name for name, entry in self._entries.items() if entry.pending}

    def failure(self, name: str) -> str | None:
        """Why the latest load of this name's entry failed."""
        return self._entries[name].failure if name in self._entries else None

    def unready(self) -> Iterator[tuple[str, str]]:
        for name, entry in self._entries.items():
            replicas = self._catalog.ready(name)
            returning = entry.pending and any(r.displaced for r in replicas)
            if not replicas or returning or any(r.recovering for r in replicas):
                why = "it is on its way" if entry.pending else "it was unloaded"
                yield name, f"{name} is not ready: {entry.failure or why}"

    async def close(self) -> None:
        await cancel_all(entry.task for entry in self._entries.values())

    async def _keep(self, entry: _Entry) -> None:
        name, first = entry.name, True
        while True:
            await self._state.until(
                lambda: not any(r.recovering for r in self._catalog.listed(name)), name
            )
            await self._see_to(entry, first=first)
            first = False
            self._end_wait(entry)
            await self._state.until(lambda: entry.compare or self._is_lost(name), name)

    def _end_wait(self, entry: _Entry) -> None:
        entry.pending = False
        self._state.notify_change(entry.name)

    def _is_lost(self, name: str) -> bool:
        return bool(self._catalog.of(name, State.CURRENT)) and not self._catalog.ready(name)

    async def _see_to(self, entry: _Entry, *, first: bool) -> None:
        name, catalog = entry.name, self._catalog
        compare, entry.compare = entry.compare, False
        made = self._state.configured.get(name)
        same_entry = made is not None and made.key == entry.preload.identity
        if made and same_entry:
            await self._bring_back(name, made)
        elif made or catalog.has(name):
            self._state.fell_back.pop(name, None)
        elif catalog.last_version.get(name, 0) > 1 and not catalog.history.of(name):
            self._say_fell_back(name, "its record was lost, and with that any update")
        replicas = catalog.ready(name)
        if not replicas or not same_entry:
            for pause in pauses():
                # Somebody may load it by hand meanwhile, and that is not to be replaced.
                if catalog.ready(name) not in ([], replicas) or await self._load(entry):
                    break
                await asyncio.sleep(pause)
            entry.failure = None
            return
        catalog.pin(replicas, entry.preload.pin)
        if made != Configured(entry.preload.identity, replicas[0].version):
            if compare:
                log.info("%s stays: it is not the version that the configuration made", replicas[0])
        elif compare or (first and why_not_readable(replicas[0], self._state.pool)):
            self._end_wait(entry)  # The version serves meanwhile, and goes on if this fails.
            await self._load(entry)

    async def _bring_back(self, name: str, made: Configured) -> None:
        """After a restart: the current version or, where that is lost, the best that is left."""
        catalog = self._catalog
        while current := catalog.of(name, State.CURRENT):
            try:
                with self._state.in_use(*current):
                    await self._unparker.unpark(*(r for r in current if r.displaced))
            except (WeightHostError, OSError) as error:
                log.warning("cannot read %s again yet: %s", name, error)
            if not self._is_lost(name):
                return
            lost = catalog.of(name, State.CURRENT)[0]
            if lost.version == made.version:
                return  # The configured source is the newest that the name has had.
            self._say_fell_back(name, f"{name}@{lost.version} is lost: {lost.why_lost}")
            earlier = catalog.earlier(name)
            if not earlier:
                return
            left = catalog.previous(name, earlier[0].version)
            for replica in left:
                replica.displaced = replica.residency == Residency.DROPPED
            catalog.roll_back(left)

    def _say_fell_back(self, name: str, why: str) -> None:
        log.error("%s falls back to earlier weights: %s", name, why)
        self._state.fell_back.setdefault(name, why)

    async def _load(self, entry: _Entry) -> bool:
        """False if it failed, and should be tried again."""
        name, before = entry.name, self._catalog.ready(entry.name)

        def check_unchanged() -> None:
            """A configured load may not undo what somebody has done to the name since it began."""
            if self._catalog.ready(name) != before:
                raise NameConflictError(f"{name} has been changed meanwhile")

        entry.pending, entry.loading = entry.pending or not before, True
        try:
            async with self._loaders.run(Fetch(name, entry.preload), (), name) as fetched:
                assert fetched.done.request is not None
                check_unchanged()
                replicas, _ = await self._loads.load(
                    fetched.done.request, fetched.received, CONFIGURATION, check_unchanged
                )
                version = replicas[0].version
                self._state.configured[name] = Configured(entry.preload.identity, version)
                self._catalog.changed(name)
            entry.failure = None
        except (WeightHostError, OSError) as error:
            if self._catalog.ready(name) in ([], before):
                entry.failure = " ".join(str(error).split())
                log.error("cannot load %s as configured: %s", name, entry.failure)
                self._end_wait(entry)
                return False
            log.info("%s stays as it is: it was changed after the configured load began", name)
        finally:
            entry.loading = False
        return True
