"""The requests that only ask: find, show, list, history, status and metrics."""

import asyncio
import dataclasses
from collections.abc import Sequence

from weighthost._protocol import messages
from weighthost._protocol.reports import DaemonStatus, ModelDetails, ModelInfo
from weighthost.errors import IncompatibleError, ModelNotFoundError
from weighthostd.api.reporting import Reporting
from weighthostd.core import manifests
from weighthostd.core.catalog import Visible
from weighthostd.core.replicas import Replica, State
from weighthostd.lifecycle.assembly import Lifecycle
from weighthostd.workers.loader_pool import Report


class Queries:
    def __init__(self, lifecycle: Lifecycle, reporting: Reporting) -> None:
        self._lifecycle, self._reporting = lifecycle, reporting
        self._state, self._catalog = lifecycle.state, lifecycle.state.catalog
        self._loads = lifecycle.loads

    async def find(
        self, request: messages.Find, visible: Visible, report: Report
    ) -> messages.Models:
        name, version, catalog = request.name, request.version, self._catalog
        await self._lifecycle.unparker.check_sources(catalog.ready(name))
        while True:
            replicas = catalog.ready(name)
            if version is not None:
                retired = catalog.of(name, State.RETIRED) if request.retired else []
                replicas = [r for r in catalog.listed(name) + retired if r.version == version]
                replicas = [r for r in replicas if not r.lost]
                if not replicas and 0 < version <= catalog.last_version.get(name, 0):
                    raise ModelNotFoundError(
                        f"{name}@{version} is no longer held; `weightctl show {name}` lists the "
                        "versions that are"
                    )
            if replicas and replicas[0].siblings and not request.shards:
                raise IncompatibleError(
                    f"{name}@{replicas[0].version} is hosted as {len(replicas)} shards, which this "
                    "release of weighthost cannot attach; upgrade weighthost in this program"
                )
            if replicas and not any(r.recovering for r in replicas):
                return messages.Models(self._reporting.infos(replicas, clients=False))
            loading = name in self._loads.running or name in self._lifecycle.preloads.pending
            if not (request.wait or replicas or loading) or version == 0:
                if version is not None and catalog.ready(name):
                    raise ModelNotFoundError(f"{name} has no version {version} yet")
                raise self._not_found(name, visible, wanted=True)
            report(messages.Progress())
            await self._state.wait_for_change(name)

    def _not_found(self, name: str, visible: Visible, *, wanted: bool) -> ModelNotFoundError:
        if failure := self._lifecycle.preloads.failure(name):
            return ModelNotFoundError(f"{name} is configured, but did not load: {failure}")
        return self._catalog.not_found(name, visible, wanted=wanted)

    async def show(self, request: messages.Show, visible: Visible) -> ModelDetails:
        name, version = request.name, request.version
        if request.current:
            replicas = self._catalog.of(name, State.CURRENT)
            rows = list(self._reporting.infos(replicas))
        else:
            rows, replicas = self._rows(name), self._catalog.listed(name)
        if not rows:
            raise self._not_found(name, visible, wanted=False)
        rows = [row for row in rows if version in (None, row.version)]
        if not rows:
            raise ModelNotFoundError(
                f"{name}@{version} is not held; `weightctl history {name}` lists the versions"
            )
        rows.sort(key=lambda row: row.state in ("loading", "staged", "draining"))
        if failure := self._lifecycle.preloads.failure(name):
            note = f"the configured source did not load: {failure}"
            rows[0] = dataclasses.replace(rows[0], notes=(*rows[0].notes, note))
        # Only here, since a manifest may take long to read.
        packed = {(r.version, r.shard): r.loaded.manifest for r in replicas}
        dtypes = {
            each: await asyncio.to_thread(manifests.main_dtype, each) for each in {*packed.values()}
        }
        found = {place: dtypes[each] for place, each in packed.items()}
        return ModelDetails.of(
            [dataclasses.replace(r, dtype=found.get((r.version, r.shard))) for r in rows]
        )

    async def history(self, name: str, visible: Visible, *, wait: bool) -> messages.Versions:
        if wait:
            await self._lifecycle.digests.finish(name)
            await self._lifecycle.unparker.check_sources(self._catalog.of(name, State.RETIRED))
        if versions := self._reporting.history(name):
            return messages.Versions(versions)
        raise self._not_found(name, visible, wanted=False)

    async def arrival(self, replicas: Sequence[Replica]) -> tuple[ModelInfo, ...]:
        """A new version, with notes on the running followers that probably cannot update to it."""
        infos = self._reporting.infos(replicas)
        new = {(r.loaded.gpu_uuid, r.shard): r for r in replicas}
        notes: list[str] = []
        for old in self._catalog.of(replicas[0].name, State.CURRENT, State.DRAINING):
            count = sum(each.follow for each in old.clients)
            if old in replicas or not count:
                continue
            same_place = new.get((old.loaded.gpu_uuid, old.shard))
            why: str | None = None
            if same_place is None and (old.siblings or replicas[0].siblings):
                why = "it is split in another way"
            elif same_place is None:
                why = f"it is not on {old.loaded.device}"
            elif (packed := same_place.loaded.manifest) != old.loaded.manifest:
                why = await asyncio.to_thread(manifests.misfit, old.loaded.manifest, packed)
            if why:
                notes.append(f"this version does not fit {count} follower(s) of {old}: {why}")
        return tuple(dataclasses.replace(info, notes=(*info.notes, *notes)) for info in infos)

    def _rows(self, name: str) -> list[ModelInfo]:
        running = self._loads.running.get(name)
        loading = [running.info()] if running and not running.made else []
        return [*loading, *self._reporting.infos(self._catalog.listed(name))]

    def models(self, visible: Visible) -> tuple[ModelInfo, ...]:
        names = filter(visible, sorted({*self._catalog.names(), *self._loads.running}))
        return tuple(row for name in names for row in self._rows(name))

    def status(self, visible: Visible) -> DaemonStatus:
        unready = dict(self._lifecycle.preloads.unready())
        shown = [why for name, why in unready.items() if visible(name)]
        return self._reporting.status(shown, ready=not unready)

    def exposition(self, visible: Visible) -> str:
        return self._lifecycle.metrics.text(self.status(visible), self.models(visible))
