"""The configuration's models. A loader opens or downloads each, since a download can hang."""

import asyncio
import logging
import time

from weighthost._common import render
from weighthost.errors import NameConflictError, WeightHostError
from weighthostd.common.async_io import cancel_all
from weighthostd.core.history import CONFIGURATION
from weighthostd.core.jobs import Fetch, Preload
from weighthostd.core.replicas import Residency, State
from weighthostd.lifecycle import versions
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.lifecycle.unparking import unpark
from weighthostd.state.records import Configured
from weighthostd.state.sources import why_not_readable
from weighthostd.workers.loaders import pauses

log = logging.getLogger(__name__)


class Preloads:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._keepers: dict[str, _Keeper] = {}

    def apply(self, *, again: bool = False) -> None:
        """With `again`, a model that nobody has updated since is compared with its files anew."""
        daemon, preloads = self._daemon, self._daemon.settings.preloads
        for name, keeper in list(self._keepers.items()):
            if keeper.loading and keeper.preload == preloads.get(name):
                keeper.compare = True
            else:
                self._keepers.pop(name).task.cancel()
                daemon.pending.discard(name)
                daemon.failures.pop(name, None)
                daemon.notify_change(name)
        for name, preload in preloads.items():
            if name not in self._keepers:
                self._keepers[name] = _Keeper(daemon, name, preload, compare=again)
        daemon.notify_change()

    async def close(self) -> None:
        await cancel_all(keeper.task for keeper in self._keepers.values())


class _Keeper:
    """Keeps one configured model loaded."""

    def __init__(self, daemon: Daemon, name: str, preload: Preload, *, compare: bool) -> None:
        self._daemon, self._catalog, self._name = daemon, daemon.catalog, name
        self.preload = preload
        # Whether the model is to be compared with its files, once any load is over.
        self.compare = compare
        self.loading = False
        daemon.pending.add(name)
        self.task = asyncio.create_task(self._keep())

    async def _keep(self) -> None:
        name, first = self._name, True
        while True:
            await self._daemon.until(
                lambda: not any(r.recovering for r in self._catalog.listed(name)), name
            )
            await self._see_to(first=first)
            first = False
            self._end_wait()
            await self._daemon.until(lambda: self.compare or self._is_lost(), name)

    def _end_wait(self) -> None:
        self._daemon.pending.discard(self._name)
        self._daemon.notify_change(self._name)

    def _is_lost(self) -> bool:
        current = self._catalog.of(self._name, State.CURRENT)
        return bool(current) and all(replica.lost for replica in current)

    async def _see_to(self, *, first: bool) -> None:
        name, catalog = self._name, self._catalog
        compare, self.compare = self.compare, False
        made = self._daemon.configured.get(name)
        same_entry = made is not None and made.key == self.preload.identity
        if made and same_entry:
            await self._bring_back(made)
        elif made or catalog.of(name):
            self._daemon.fell_back.pop(name, None)
        elif catalog.last_version.get(name, 0) > 1 and not catalog.history.get(name):
            self._say_fell_back("its record was lost, and with that any update")
        replicas = catalog.ready(name)
        if not replicas or not same_entry:
            for pause in pauses():
                # Somebody may load it by hand meanwhile, and that is not to be replaced.
                if catalog.ready(name) not in ([], replicas) or await self._load():
                    break
                await asyncio.sleep(pause)
            self._daemon.failures.pop(name, None)
            return
        catalog.pin(replicas, self.preload.pin)
        if made != Configured(self.preload.identity, replicas[0].version):
            if compare:
                log.info("%s stays: it is not the version that the configuration made", replicas[0])
        elif compare or (first and why_not_readable(replicas[0], self._daemon.pool)):
            self._end_wait()  # The version serves meanwhile, and goes on if this fails.
            await self._load()

    async def _bring_back(self, made: Configured) -> None:
        """After a restart: the current version or, where that is lost, the best that is left."""
        name, catalog = self._name, self._catalog
        while current := catalog.of(name, State.CURRENT):
            try:
                with self._daemon.in_use(*current):
                    await unpark(self._daemon, *(r for r in current if r.displaced))
            except (WeightHostError, OSError) as error:
                log.warning("cannot read %s again yet: %s", name, error)
            if not self._is_lost():
                return
            lost = catalog.of(name, State.CURRENT)[0]
            if lost.version == made.version:
                return  # The configured source is the newest that the name has had.
            self._say_fell_back(f"{name}@{lost.version} is lost: {lost.why_lost}")
            earlier = catalog.earlier(name)
            if not earlier:
                return
            left = catalog.previous(name, earlier[0].version)
            for replica in left:
                replica.displaced = replica.residency == Residency.DROPPED
            catalog.version(left[0]).note(
                "rolled back to", time.time(), CONFIGURATION, lost.version
            )
            catalog.roll_back(left)

    def _say_fell_back(self, why: str) -> None:
        log.error("%s falls back to earlier weights: %s", self._name, why)
        self._daemon.fell_back.setdefault(self._name, why)

    async def _load(self) -> bool:
        """False if it failed, and should be tried again."""
        name, before = self._name, self._catalog.ready(self._name)

        def check_unchanged() -> None:
            """A configured load may not undo what somebody has done to the name since it began."""
            if self._catalog.ready(name) != before:
                raise NameConflictError(f"{name} has been changed meanwhile")

        self.loading = True
        if not before:
            self._daemon.pending.add(name)
        try:
            async with self._daemon.loaders.run(Fetch(name, self.preload), (), name) as fetched:
                assert fetched.done.request is not None
                check_unchanged()
                request, files = fetched.done.request, fetched.received
                replicas, _ = await versions.load(
                    self._daemon, request, files, CONFIGURATION, check_unchanged
                )
                version = replicas[0].version
                self._daemon.configured[name] = Configured(self.preload.identity, version)
                self._catalog.changed(name)
            self._daemon.failures.pop(name, None)
        except (WeightHostError, OSError) as error:
            if self._catalog.ready(name) in ([], before):
                failure = self._daemon.failures[name] = render.one_line(str(error))
                log.error("cannot load %s as configured: %s", name, failure)
                self._end_wait()
                return False
            log.info("%s stays as it is: it was changed after the configured load began", name)
        finally:
            self.loading = False
        return True


def unready(daemon: Daemon) -> dict[str, str]:
    """For each configured model that cannot be attached: why not."""
    reasons = {}
    for name in daemon.settings.preloads:
        replicas, pending = daemon.catalog.ready(name), name in daemon.pending
        if not replicas or any(r.recovering or (pending and r.displaced) for r in replicas):
            why = "it is on its way" if pending else "it was unloaded"
            reasons[name] = f"{name} is not ready: {daemon.failures.get(name, why)}"
    return reasons
