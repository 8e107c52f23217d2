"""Loads under way: one loader per name, shared by everybody who asks for the same thing."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence

from weighthost._common import render
from weighthost._protocol.messages import Load, Progress
from weighthost._protocol.reports import ModelInfo
from weighthost._transport.channel import close_all, duplicate_all
from weighthost.errors import ModelInUseError, SourceError, WeightHostError
from weighthostd.common.async_io import cancel_all
from weighthostd.common.metrics import Metrics
from weighthostd.config.settings import LiveSettings
from weighthostd.core import jobs
from weighthostd.core.catalog import Visible
from weighthostd.core.history import Version
from weighthostd.core.replicas import Replica, Source
from weighthostd.lifecycle.new_versions import BeginVersion, NewVersion
from weighthostd.lifecycle.unparker import Unparker
from weighthostd.memory.source_checks import SourceChecks
from weighthostd.state import sources
from weighthostd.state.daemon_state import DaemonState
from weighthostd.workers.loader_pool import Report
from weighthostd.workers.loaders import Loaders

log = logging.getLogger(__name__)


class Running:
    """One loader at work. The load is cancelled once no request waits for it."""

    task: asyncio.Task[list[Replica]]

    def __init__(self, request: Load, source: Source, version: int, user: str) -> None:
        self.request, self.source, self.version, self.user = request, source, version, user
        self.progress = Progress()
        self.reports: list[Report] = []
        self.made = False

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

    def check_source(self, files: Sequence[int]) -> None:
        if sources.identify(self.request, files) != self.source:
            raise SourceError(f"{self.source.path} changed while it was being read; load it again")

    def info(self) -> ModelInfo:
        return ModelInfo(
            name=self.request.name,
            version=self.version,
            state="loading",
            device=",".join(self.request.devices) or "auto",
            source=self.source.path,
            transient=self.request.transient,
            bytes=self.progress.total,
        )


class Loads:
    def __init__(
        self,
        state: DaemonState,
        settings: LiveSettings,
        loaders: Loaders,
        unparker: Unparker,
        checks: SourceChecks,
        begin_version: BeginVersion,
        metrics: Metrics,
    ) -> None:
        self._state, self._catalog, self._settings = state, state.catalog, settings
        self._loaders, self._unparker, self._checks = loaders, unparker, checks
        self._begin_version, self._metrics = begin_version, metrics
        self.running: dict[str, Running] = {}

    async def load(
        self,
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
            replicas = self._catalog.serving(request, source, visible)
            if any(r.recovering for r in replicas or self._catalog.ready(request.name)):
                await self._state.wait_for_change(replicas[0].name if replicas else request.name)
                continue
            if replicas:
                return await self._reuse(request, replicas, files), False
            check_may_start()
            current = self._catalog.ready(request.name)
            # A file that was touched, or written again as it was, is still the same version.
            # To find that out of a streamed one would be to download it twice.
            same_path = current and current[0].source.path == source.path and not source.streamed
            if same_path and current[0].source != source and not compared:
                compared = True
                await self._checks.adopt(current, request, files)
                continue
            other = self._in_the_way(request, source)
            running = other or self._start(request, source, files, user)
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
        self, request: Load, replicas: list[Replica], files: Sequence[int]
    ) -> list[Replica]:
        with self._state.in_use(*replicas):
            if not request.transient:
                await self._unparker.unpark(*replicas)
            self._catalog.pin(replicas, request.pin)
            for replica in replicas:
                # A replica may have lost its files in a restart. Here they are again.
                lacks_files = not (replica.reload or replica.loaded.keeps_code)
                if lacks_files and not request.is_streamed and replica in self._catalog:
                    reload = sources.reload_spec(request, files)
                    self._state.take_files(replica, reload.files, files)
                    replica.reload = reload
                    self._catalog.changed(replica.name)
                self._catalog.touch(replica)
        return replicas

    def _in_the_way(self, request: Load, source: Source) -> Running | None:
        for running in self.running.values():
            same_file = request.transient and running.source == source
            if same_file or running.request.name == request.name:
                return running
        return None

    def _start(self, request: Load, source: Source, files: Sequence[int], user: str) -> Running:
        name = request.name
        current = self._catalog.ready(name)
        version = self._catalog.version_for(name, source, stage=request.stage)
        devices = self._catalog.devices_to_fill(request, source)
        to_fill = dataclasses.replace(request, devices=devices)
        inherits = current and (version == current[0].version or not devices)
        if inherits and not request.handles and current[0].loaded.handles == "ipc":
            to_fill = dataclasses.replace(to_fill, handles="ipc")
        tiers = tuple(r.tier for r in current if r.shard.is_whole)
        job = jobs.Job(to_fill, self._settings.now.device, tiers)
        # The load gets its own file descriptors, since it may outlast the request that began it.
        files = duplicate_all(files)
        running = self.running[name] = Running(request, source, version, user)
        running.task = asyncio.create_task(self._run(running, job, files))

        def ended(_: object) -> None:
            close_all(files)
            del self.running[name]
            self._state.notify_change(name)

        running.task.add_done_callback(ended)
        return running

    async def _run(self, running: Running, job: jobs.Job, files: Sequence[int]) -> list[Replica]:
        request, source, began = running.request, running.source, time.monotonic()
        log.info("loading %s from %s", request.name, source.path)
        try:
            with self._begin_version(request.name, request) as new:
                async with self._loaders.run(job, files, source.path, new, running.report) as run:
                    replicas = self._commit(running, new, files, run.seconds)
                    new.close()  # Others need not wait for the loader's exit.
        except BaseException as error:
            if running.made:
                raise
            why = render.plain(str(error)) or "nobody waits for it"
            log.warning("did not load %s: %s", request.name, why)
            if isinstance(error, WeightHostError):
                running.check_source(files)  # A changed file would explain the loader's error.
            raise
        seconds = time.monotonic() - began
        self._metrics.load_seconds.observe(seconds)
        for each in replicas[-len(new.finished) :]:
            size = render.size(each.loaded.bytes)
            log.info("loaded %s: %s as %s in %.2f s", each, size, each.loaded.handles, seconds)
        return replicas

    def _commit(
        self, running: Running, new: NewVersion, files: Sequence[int], seconds: float
    ) -> list[Replica]:
        request, source = running.request, running.source
        # New weights for a package can be read again only together with that package.
        readable = not source.streamed and (new.package or not new.finished[0].keeps_code)
        reload = sources.reload_spec(request, files) if readable else None
        running.check_source(files)
        if reload:
            self._state.take_files(new, reload.files, files)
        about = Version(
            source=source.path,
            files=tuple(map(render.plain, request.source.files)),
            commit=request.source.commit and render.plain(request.source.commit),
            user=running.user,
            metadata=request.metadata,
        )
        replicas = new.commit(
            source, new.finished, about, request, reload=reload, fill_seconds=seconds
        )
        running.made = True
        return replicas

    def need_idle(self, name: str) -> None:
        if name in self.running:
            raise ModelInUseError(
                f"{name} is being loaded; wait for that, or interrupt whoever is loading it"
            )

    async def close(self) -> None:
        await cancel_all(running.task for running in self.running.values())
