"""How a version becomes the current one: as a new one, by a promotion, or by a rollback."""

import dataclasses
import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from weighthost._protocol.manifest import MANIFEST, Manifest
from weighthost._protocol.messages import Borrow, Load, Publish
from weighthost.errors import IncompatibleError, ModelInUseError, ModelNotFoundError
from weighthostd.core.history import CONFIGURATION, Version
from weighthostd.core.jobs import LoadResult
from weighthostd.core.replicas import Replica, Source, State
from weighthostd.lifecycle import small_files
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.lifecycle.reservations import Layout, Reservation
from weighthostd.lifecycle.unparking import check_sources, unpark

log = logging.getLogger(__name__)


class NewVersion(Reservation):
    """`load` is None for a publisher."""

    def __init__(self, daemon: Daemon, name: str, load: Load | None) -> None:
        super().__init__(daemon, name)
        self._catalog = daemon.catalog
        self.queued = load is not None  # A slow publisher must not hold up loads.
        self._inherits_files = load is None or load.brings_no_files

    def commit(
        self,
        source: Source,
        results: Sequence[LoadResult],
        about: Version,
        request: Load | Publish,
        **fields: Any,
    ) -> list[Replica]:
        """Make replicas whose parts are in the pool visible. `fields` go to each Replica."""
        name, catalog = self.name, self._catalog
        same = catalog.made_of(name, source, stage=request.stage)
        version = catalog.version_for(name, source, stage=request.stage)
        state = State.STAGED if request.stage else State.CURRENT
        if same:
            state = same[0].state
        elif state == State.CURRENT and about.user != CONFIGURATION:
            self._daemon.fell_back.pop(name, None)
        pinned = request.pin
        if pinned is None:
            pinned = any(r.pinned for r in same or catalog.of(name, State.CURRENT))
        fields.update(state=state, pinned=pinned, transient=request.transient, package=self.package)
        replicas = [Replica(os.urandom(16), name, version, source, r, **fields) for r in results]
        about.time = time.time()
        visible = catalog.add(replicas, about)
        self._daemon.digests.begin(replicas[0])
        return visible

    async def _layout(self, request: Borrow) -> Layout:
        current, lender = await self._current(request), None
        if self._inherits_files and request.update and not request.shard.piece:
            replicas = self._catalog.of(self.name, State.CURRENT)
            having = (replica for replica in replicas if small_files.are_in(replica.loaded))
            lender = min(having, key=lambda replica: replica.lost, default=None)
        self._owes_small_files = lender is not None
        if current:
            return current.loaded.manifest, current.part_ids
        if lender is None or lender.lost:
            return None, []
        # A version that is parked, or on another device, lends its small files alone.
        ids = lender.part_ids  # The replica may be read again meanwhile.
        files = await small_files.hold(self._daemon, self, lender)
        if not files:
            return None, []
        places = [*dict.fromkeys(file.descriptor for file in files)]
        lent = tuple(dataclasses.replace(f, descriptor=places.index(f.descriptor)) for f in files)
        layout = MANIFEST.pack(Manifest(request.gpu_uuid, (), (), files=lent))
        return layout, [ids[at] for at in places]

    async def _current(self, request: Borrow) -> Replica | None:
        """The current version's replica in the same place, if it is there or has to be."""
        name, catalog = self.name, self._catalog
        await self._daemon.until(lambda: not any(r.recovering for r in catalog.ready(name)), name)
        replicas = catalog.of(name, State.CURRENT)
        place = request.gpu_uuid, request.shard
        here = next((r for r in replicas if (r.loaded.gpu_uuid, r.shard) == place), None)
        if not (request.update and replicas and replicas[0].loaded.runners):
            return here if here and here.on_device else None
        if not request.shard.is_whole:
            raise IncompatibleError(
                f"{name} is a package, whose code takes whole weights on one device; unload it "
                "first, or publish the shards under another name"
            )
        if here is None:
            raise IncompatibleError(
                f"{name} is a package on {replicas[0].loaded.device}, so new weights for it must "
                "go there; name that device, or unload it first"
            )
        if here.lost:
            here = self._with_the_code_of(here)
        with self._daemon.in_use(here):
            await unpark(self._daemon, here)
            self.build_on(here.loaded, here.package if here.loaded.keeps_code else here.reload)
        return here

    def _with_the_code_of(self, lost: Replica) -> Replica:
        """An older version that clients hold."""
        for replica in self._catalog.of(self.name, State.DRAINING):
            if not replica.lost and replica.loaded.shares_code_with(lost.loaded):
                return replica
        raise ModelNotFoundError(
            f"the package {self.name} is lost: {lost.reason}; load it again before new "
            "weights for it, or unload it"
        )


async def roll_back(daemon: Daemon, name: str, version: int | None) -> list[Replica]:
    catalog = daemon.catalog
    daemon.need_idle(name)
    await check_sources(daemon, catalog.of(name, State.RETIRED))
    replicas = catalog.previous(name, version)
    await _make_current(daemon, replicas, catalog.roll_back)
    log.info("rolled %s back to version %d", name, replicas[0].version)
    return replicas


async def promote(daemon: Daemon, name: str, version: int | None) -> list[Replica]:
    catalog = daemon.catalog
    current = catalog.ready(name)
    if current and current[0].version == version:
        return current
    daemon.need_idle(name)
    replicas = catalog.staged(name, version)
    await _make_current(daemon, replicas, catalog.promote)
    log.info("promoted %s to version %d", name, replicas[0].version)
    return replicas


async def _make_current(
    daemon: Daemon, replicas: Sequence[Replica], switch: Callable[[Sequence[Replica]], None]
) -> None:
    """The replicas come onto their devices first, so that a failure changes nothing."""
    name, catalog = replicas[0].name, daemon.catalog
    old = catalog.of(name, State.CURRENT)
    with daemon.in_use(*replicas):
        await unpark(daemon, *replicas)
        daemon.need_idle(name)
        unloaded = any(r.state == State.UNLOADED for r in replicas)
        if unloaded or catalog.of(name, State.CURRENT) != old:
            raise ModelInUseError(f"{name} got another version meanwhile; look, and try again")
        daemon.fell_back.pop(name, None)
        switch(replicas)
