"""A version that is being loaded or published: what it keeps of the current one, and its entry."""

import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from weighthost._protocol.manifest import MANIFEST, Manifest
from weighthost._protocol.messages import Borrow, Load, Publish
from weighthost.errors import IncompatibleError, ModelNotFoundError
from weighthostd.core.history import CONFIGURATION, Version
from weighthostd.core.jobs import LoadResult
from weighthostd.core.replicas import Replica, Source, State
from weighthostd.lifecycle import small_files
from weighthostd.lifecycle.reservations import Layout, Reservation
from weighthostd.lifecycle.sharing import Sharing
from weighthostd.lifecycle.unparker import Unparker
from weighthostd.memory.evictor import Evictor
from weighthostd.state.daemon_state import DaemonState
from weighthostd.workers.digests import Digests


class NewVersion(Reservation):
    """`load` is None for a publisher."""

    def __init__(
        self,
        state: DaemonState,
        evictor: Evictor,
        sharing: Sharing,
        unparker: Unparker,
        digests: Digests,
        name: str,
        load: Load | None,
    ) -> None:
        super().__init__(state, evictor, sharing, name)
        self._catalog, self._unparker, self._digests = state.catalog, unparker, digests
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
            self._state.fell_back.pop(name, None)
        pinned = request.pin
        if pinned is None:
            pinned = any(r.pinned for r in same or catalog.of(name, State.CURRENT))
        fields.update(state=state, pinned=pinned, transient=request.transient, package=self.package)
        replicas = [Replica(os.urandom(16), name, version, source, r, **fields) for r in results]
        about.time = time.time()
        visible = catalog.add(replicas, about)
        self._digests.begin(replicas[0])
        return visible

    def _predecessor(self) -> Replica | None:
        return next(iter(self._catalog.ready(self.name)), None)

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
        files = await small_files.hold(self._state, self, lender)
        if not files:
            return None, []
        places = [*dict.fromkeys(file.descriptor for file in files)]
        lent = tuple(dataclasses.replace(f, descriptor=places.index(f.descriptor)) for f in files)
        return MANIFEST.pack(Manifest(request.gpu_uuid, (), (), (), lent)), [
            ids[at] for at in places
        ]

    async def _current(self, request: Borrow) -> Replica | None:
        """The current version's replica in the same place, if it is there or has to be."""
        name, catalog = self.name, self._catalog
        await self._state.until(lambda: not any(r.recovering for r in catalog.ready(name)), name)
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
        with self._state.in_use(here):
            await self._unparker.unpark(here)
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


BeginVersion = Callable[[str, Load | None], NewVersion]
