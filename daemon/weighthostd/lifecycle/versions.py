"""How a version becomes the current one: by a load, a promotion or a rollback."""

import asyncio
import dataclasses
import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from weighthost._common import render
from weighthost._protocol.manifest import MANIFEST, Manifest
from weighthost._protocol.messages import Borrow, Load, Publish
from weighthost._transport.channel import close_all, duplicate_all
from weighthost.errors import (
    IncompatibleError,
    ModelInUseError,
    ModelNotFoundError,
    SourceError,
    WeightHostError,
)
from weighthostd.core import jobs
from weighthostd.core.catalog import Visible
from weighthostd.core.history import CONFIGURATION, Version
from weighthostd.core.jobs import LoadResult
from weighthostd.core.replicas import Replica, Source, State
from weighthostd.lifecycle import small_files
from weighthostd.lifecycle.daemon import Daemon, Running
from weighthostd.lifecycle.reservations import Layout, Reservation
from weighthostd.lifecycle.unparking import check_sources, unpark
from weighthostd.state import sources
from weighthostd.workers.loaders import Report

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
        for replica in replicas:
            replica.for_disk = self._daemon.is_for_disk(replica, about)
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


async def roll_back(daemon: Daemon, name: str, version: int | None, user: str) -> list[Replica]:
    catalog = daemon.catalog
    daemon.need_idle(name)
    await check_sources(daemon, catalog.of(name, State.RETIRED))
    replicas = catalog.previous(name, version)
    await _make_current(daemon, replicas, user)
    log.info("rolled %s back to version %d", name, replicas[0].version)
    return replicas


async def promote(daemon: Daemon, name: str, version: int | None, user: str) -> list[Replica]:
    catalog = daemon.catalog
    current = catalog.ready(name)
    if current and current[0].version == version:
        return current
    daemon.need_idle(name)
    replicas = catalog.staged(name, version)
    await _make_current(daemon, replicas, user)
    log.info("promoted %s to version %d", name, replicas[0].version)
    return replicas


async def _make_current(daemon: Daemon, replicas: Sequence[Replica], user: str) -> None:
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
        version, replaced = catalog.version(replicas[0]), old[0].version if old else 0
        if replicas[0].state == State.STAGED:
            version.note("promoted", time.time(), user, replaced)
            catalog.promote(replicas)
        else:
            version.note("rolled back to", time.time(), user, replaced)
            catalog.roll_back(replicas)


async def load(
    daemon: Daemon,
    request: Load,
    files: Sequence[int],
    user: str,
    check_may_start: Callable[[], None],
    report: Report = lambda progress: None,
    visible: Visible = lambda name: True,
) -> tuple[list[Replica], bool]:
    """The ready replicas that answer `request`, and whether it took a load to make them.

    A name has one load at a time, shared by everybody who asks for the same thing.
    """
    source, compared = sources.identify(request, files, user), False
    trusted = sources.identify(request, files, CONFIGURATION)
    while True:
        replicas = daemon.catalog.serving(request, source, visible)
        if not replicas and trusted != source:
            replicas = daemon.catalog.serving(request, trusted, visible)
        if any(r.recovering for r in replicas or daemon.catalog.ready(request.name)):
            await daemon.wait_for_change(replicas[0].name if replicas else request.name)
            continue
        if replicas:
            return await _reuse(daemon, request, replicas, files), False
        check_may_start()
        current = daemon.catalog.ready(request.name)
        # A file that was touched, or written again as it was, is still the same version.
        # To find that out of a streamed one would be to download it twice.
        same_path = current and current[0].source.path == source.path and not source.streamed
        if same_path and current[0].source != source and not compared:
            compared = True
            await daemon.digests.adopt(current, request, files)
            continue
        other = daemon.loads.get(request.name)
        if request.transient:
            other = next((each for each in daemon.loads.values() if each.source == source), other)
        running = other or _start(daemon, request, source, files, user)
        try:
            made = await running.join(report)
            if made and not other:
                return made, True
        except WeightHostError:
            # Another client's stream may have failed only because that client has gone.
            theirs = other and source.streamed
            if (running.request, running.source) == (request, source) and not theirs:
                raise


async def _reuse(
    daemon: Daemon, request: Load, replicas: list[Replica], files: Sequence[int]
) -> list[Replica]:
    with daemon.in_use(*replicas):
        if not request.transient:
            await unpark(daemon, *replicas)
        daemon.catalog.pin(replicas, request.pin)
        for replica in replicas:
            # A replica may have lost its files in a restart. Here they are again.
            lacks_files = not (replica.reload or replica.loaded.keeps_code)
            if lacks_files and not request.is_streamed and replica in daemon.catalog:
                reload = sources.reload_spec(request, files)
                daemon.take_files(replica, reload, files)
                replica.reload = reload
                daemon.catalog.changed(replica.name)
            daemon.catalog.touch(replica)
    return replicas


def _start(
    daemon: Daemon, request: Load, source: Source, files: Sequence[int], user: str
) -> Running:
    name = request.name
    current = daemon.catalog.ready(name)
    version = daemon.catalog.version_for(name, source, stage=request.stage)
    devices = daemon.catalog.devices_to_fill(request, source)
    to_fill = dataclasses.replace(request, devices=devices)
    inherits = current and (version == current[0].version or not devices)
    if inherits and not request.handles and current[0].loaded.handles == "ipc":
        to_fill = dataclasses.replace(to_fill, handles="ipc")
    tiers = tuple(r.tier for r in current if r.shard.is_whole)
    job = jobs.Job(to_fill, daemon.settings.device, tiers)
    # The load gets its own file descriptors, since it may outlast the request that began it.
    files = duplicate_all(files)
    running = daemon.loads[name] = Running(request, source, version, user)
    running.task = asyncio.create_task(_run(daemon, running, job, files))

    def ended(_: object) -> None:
        close_all(files)
        del daemon.loads[name]
        daemon.notify_change(name)

    running.task.add_done_callback(ended)
    return running


async def _run(
    daemon: Daemon, running: Running, job: jobs.Job, files: Sequence[int]
) -> list[Replica]:
    request, source, began = running.request, running.source, time.monotonic()
    log.info("loading %s from %s", request.name, source.path)
    try:
        with NewVersion(daemon, request.name, request) as new:
            async with daemon.loaders.run(job, files, source.path, new, running.report) as run:
                replicas = _commit(daemon, running, new, files, run.seconds)
                new.close()  # Others need not wait for the loader's exit.
    except BaseException as error:
        if running.made:
            raise
        why = render.plain(str(error)) or "nobody waits for it"
        log.warning("did not load %s: %s", request.name, why)
        if isinstance(error, WeightHostError):
            _check_source(running, files)  # A changed file would explain the loader's error.
        raise
    seconds = time.monotonic() - began
    daemon.metrics.load_seconds.observe(seconds)
    for each in replicas[-len(new.finished) :]:
        size = render.size(each.loaded.bytes)
        log.info("loaded %s: %s as %s in %.2f s", each, size, each.loaded.handles, seconds)
    return replicas


def _commit(
    daemon: Daemon, running: Running, new: NewVersion, files: Sequence[int], seconds: float
) -> list[Replica]:
    request, source = running.request, running.source
    # New weights for a package can be read again only together with that package.
    readable = not source.streamed and (new.package or not new.finished[0].keeps_code)
    reload = sources.reload_spec(request, files) if readable else None
    _check_source(running, files)
    if reload:
        daemon.take_files(new, reload, files)
    about = Version(
        source=source.path,
        files=tuple(map(render.plain, request.source.files)),
        commit=request.source.commit and render.plain(request.source.commit),
        user=running.user,
        metadata=request.metadata,
        key=request.key,
        target=request.source.target and render.plain(request.source.target),
    )
    is_package = new.finished[0].runners and not new.finished[0].keeps_code
    about.dtype = None if is_package and not request.weights else request.dtype
    replicas = new.commit(source, new.finished, about, request, reload=reload, fill_seconds=seconds)
    running.made = True
    return replicas


def _check_source(running: Running, files: Sequence[int]) -> None:
    if sources.identify(running.request, files, running.user) != running.source:
        raise SourceError(f"{running.source.path} changed while it was being read; load it again")
