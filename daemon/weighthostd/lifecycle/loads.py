"""Loads under way: one loader per name, shared by everybody who asks for the same thing."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence

from weighthost._common import render
from weighthost._protocol.messages import Load
from weighthost._transport.channel import close_all, duplicate_all
from weighthost.errors import SourceError, WeightHostError
from weighthostd.core import jobs
from weighthostd.core.catalog import Visible
from weighthostd.core.history import Version
from weighthostd.core.replicas import Replica, Source
from weighthostd.lifecycle.daemon import Daemon, Running
from weighthostd.lifecycle.unparking import unpark
from weighthostd.lifecycle.versions import NewVersion
from weighthostd.state import sources
from weighthostd.workers.loaders import Report

log = logging.getLogger(__name__)


async def load(
    daemon: Daemon,
    request: Load,
    files: Sequence[int],
    user: str,
    check_may_start: Callable[[], None],
    report: Report = lambda progress: None,
    visible: Visible = lambda name: True,
) -> tuple[list[Replica], bool]:
    """The ready replicas that answer `request`, and whether it took a load to make them."""
    source, compared = sources.identify(request, files), False
    while True:
        replicas = daemon.catalog.serving(request, source, visible)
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
                replica.reload = sources.reload_spec(request, files)
                daemon.take_files(replica, replica.reload, files)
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
    )
    replicas = new.commit(source, new.finished, about, request, reload=reload, fill_seconds=seconds)
    running.made = True
    return replicas


def _check_source(running: Running, files: Sequence[int]) -> None:
    if sources.identify(running.request, files) != running.source:
        raise SourceError(f"{running.source.path} changed while it was being read; load it again")
