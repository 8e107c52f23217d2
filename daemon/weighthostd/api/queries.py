"""What the daemon tells of its models and of itself."""

import asyncio
import dataclasses
import datetime
import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from weighthost._common import render
from weighthost._protocol import messages
from weighthost._protocol.manifest import read_manifest
from weighthost._protocol.reports import (
    ChangeInfo,
    ClientInfo,
    DaemonStatus,
    DeviceInfo,
    ModelDetails,
    ModelInfo,
    VersionInfo,
)
from weighthost._version import __version__
from weighthost.errors import IncompatibleError, ModelNotFoundError
from weighthostd.api.names import UNNOTICED, name_of, sources_of
from weighthostd.api.processes import not_sharing, processes, why_behind
from weighthostd.config.access import Peer
from weighthostd.core.catalog import Visible
from weighthostd.core.pool import PARKED
from weighthostd.core.replicas import Replica, Residency, State
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.lifecycle.preloads import unready
from weighthostd.lifecycle.unparking import check_sources
from weighthostd.state.sources import has_left_its_source
from weighthostd.workers.loaders import Report

# For a current version, from best to worst: its state, and the reason for that.
_STATES = {
    Residency.DEVICE: ("ready", None),
    Residency.HOST: ("parked", "in host memory"),
    Residency.DROPPED: ("parked", "to be read again from its source"),
    Residency.RECOVERING: ("recovering", "waiting for a client to hand it back"),
    Residency.LOST: ("lost", None),
}


async def find(
    daemon: Daemon, request: messages.Find, visible: Visible, report: Report
) -> messages.Models:
    name, version, catalog = request.name, request.version, daemon.catalog
    await check_sources(daemon, catalog.ready(name))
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
            return messages.Models(infos(daemon, replicas, clients=False))
        loading = name in daemon.loads or name in daemon.pending
        if not (request.wait or replicas or loading) or version == 0:
            if version is not None and catalog.ready(name):
                raise ModelNotFoundError(f"{name} has no version {version} yet")
            raise not_found(daemon, name, visible, wanted=True)
        report(messages.Progress())
        await daemon.wait_for_change(name)


async def show(daemon: Daemon, request: messages.Show, visible: Visible) -> ModelDetails:
    name, version = request.name, request.version
    if request.current:
        replicas = daemon.catalog.of(name, State.CURRENT)
        rows = list(infos(daemon, replicas))
    else:
        rows, replicas = _rows(daemon, name), daemon.catalog.listed(name)
    if not rows:
        raise not_found(daemon, name, visible)
    rows = [row for row in rows if version in (None, row.version)]
    if not rows:
        raise ModelNotFoundError(
            f"{name}@{version} is not held; `weightctl history {name}` lists the versions"
        )
    current = {each.version for each in daemon.catalog.of(name, State.CURRENT)}
    rows.sort(key=lambda row: row.state == "loading" or row.version not in current)
    if failure := daemon.failures.get(name):
        note = f"the configured source did not load: {failure}"
        rows[0] = dataclasses.replace(rows[0], notes=(*rows[0].notes, note))
    # Only here, since these take a look at each file, and a manifest may take long to read.
    left = {r.version for r in replicas if r.reload and has_left_its_source(r, daemon.pool)}
    packed = {(r.version, r.shard): r.loaded.manifest for r in replicas}
    dtypes = {each: await asyncio.to_thread(_main_dtype, each) for each in {*packed.values()}}
    found = {place: dtypes[each] for place, each in packed.items()}
    return ModelDetails.of(
        [
            dataclasses.replace(
                row, dtype=found.get((row.version, row.shard)), source_changed=row.version in left
            )
            for row in rows
        ]
    )


async def history(daemon: Daemon, request: messages.History, visible: Visible) -> messages.Versions:
    name, catalog = request.name, daemon.catalog
    if request.wait:
        await daemon.digests.finish(name)
        await check_sources(daemon, catalog.of(name, State.RETIRED))
    if not catalog.history.get(name):
        raise not_found(daemon, name, visible)
    held = (r for r in catalog.of(name) if r.state != State.UNLOADED)
    states = {r.version: "lost" if r.lost else r.state.value for r in held}
    versions = (
        VersionInfo(
            version=each.number,
            state=states.get(each.number, "gone"),
            source=each.source,
            commit=each.commit,
            digest=_digest(each.digest),
            time=_moment(each.time),
            user=each.user,
            metadata=json.loads(each.metadata),
            replaced=each.replaced or None,
            files_digest=_digest(each.files_digest),
            target=each.target,
            nan=each.nan,
            changes=tuple(
                ChangeInfo(c.action, _moment(c.time), c.user, c.replaced or None)
                for c in each.changes
            ),
        )
        for each in catalog.history[name].values()
    )
    return messages.Versions(tuple(versions))


def not_found(
    daemon: Daemon, name: str, visible: Visible, *, wanted: bool = False
) -> ModelNotFoundError:
    if failure := daemon.failures.get(name):
        return ModelNotFoundError(f"{name} is configured, but did not load: {failure}")
    return daemon.catalog.not_found(name, visible, wanted=wanted)


async def arrival(daemon: Daemon, replicas: Sequence[Replica]) -> tuple[ModelInfo, ...]:
    """A new version, with notes on the running followers that probably cannot update to it."""
    rows = infos(daemon, replicas)  # Now, since the version may be replaced during an `await`.
    new = {(r.loaded.gpu_uuid, r.shard): r for r in replicas}
    notes: list[str] = []
    for old in daemon.catalog.of(replicas[0].name, State.CURRENT, State.DRAINING):
        # A follower that shares none of the bytes converts whatever it gets.
        count = sum(each.follow and each.shared_bytes != 0 for each in old.clients)
        if old in replicas or not count:
            continue
        same_place = new.get((old.loaded.gpu_uuid, old.shard))
        why: str | None = None
        if same_place is None and (old.siblings or replicas[0].siblings):
            why = "it is split in another way"
        elif same_place is None:
            why = f"it is not on {old.loaded.device}"
        elif (packed := same_place.loaded.manifest) != old.loaded.manifest:
            has_more = old.source.published and not same_place.source.published
            why = await asyncio.to_thread(_misfit, old.loaded.manifest, packed, has_more)
        if why:
            notes.append(f"this version does not fit {count} follower(s) of {old}: {why}")
    return tuple(dataclasses.replace(row, notes=(*row.notes, *notes)) for row in rows)


def _rows(daemon: Daemon, name: str) -> list[ModelInfo]:
    rows = list(infos(daemon, daemon.catalog.listed(name)))
    running = daemon.loads.get(name)
    if running is None or running.made:
        return rows
    loading = ModelInfo(
        name=name,
        version=running.version,
        state="loading",
        device=",".join(running.request.devices) or "auto",
        source=running.source.path,
        transient=running.request.transient,
        bytes=running.progress.total,
    )
    return [loading, *rows]


def models(daemon: Daemon, visible: Visible) -> tuple[ModelInfo, ...]:
    names = filter(visible, sorted({*daemon.catalog.names(), *daemon.loads}))
    return tuple(row for name in names for row in _rows(daemon, name))


def look_up(daemon: Daemon, sources: Sequence[str], visible: Visible) -> messages.Models:
    name = name_of(daemon, sources, visible)
    return messages.Models(tuple(_rows(daemon, name)) if name else ())


def exposition(daemon: Daemon, visible: Visible, asker: Peer | None = None) -> str:
    running = processes(daemon, visible, asker)
    return daemon.metrics.text(status(daemon, visible, asker), models(daemon, visible), running)


def info(
    daemon: Daemon, replica: Replica, *, clients: bool = True, gone: Sequence[Replica] = ()
) -> ModelInfo:
    loaded, version = replica.loaded, daemon.catalog.version(replica)
    state, reason = _STATES[_residency(replica)]
    if replica.state != State.CURRENT and not replica.lost:
        state = replica.state.value
    wants_disk = replica.for_disk or (replica.source.published and not replica.transient)
    common = 0
    for id, used in zip(replica.part_ids, loaded.used, strict=True):
        entry = daemon.pool.get(id)
        users = entry.users if entry else ()
        listed = (u for u in users if isinstance(u, Replica) and u.state != State.RETIRED)
        others = (user not in (replica, *gone) for user in listed)
        if replica in users and any(others):  # A lost or dropped replica has nothing in common.
            common += used
    return ModelInfo(
        name=replica.name,
        version=replica.version,
        state=state,
        reason=replica.why_lost if replica.lost else reason,
        device=loaded.device,
        gpu_uuid=loaded.gpu_uuid,
        handles=loaded.handles,
        source=replica.source.path,
        publisher_uid=replica.source.publisher_uid,
        checkpoint=daemon.catalog.checkpoint(replica),
        transient=replica.transient,
        pinned=replica.pinned,
        bytes=loaded.bytes,
        private_bytes=_private_bytes(replica),
        saved_bytes=_saved_bytes(replica),
        common_bytes=common,
        fill_seconds=round(replica.fill_seconds, 6),
        tensors=loaded.tensors,
        segments=loaded.segments,
        runners=loaded.runners,
        unshared=loaded.unshared,
        notes=loaded.notes,
        key=loaded.key,
        clients=_clients(replica) if clients else (),
        files=version.files,
        digest=_digest(version.digest),
        last_used=_moment(replica.used_at),
        fell_back=daemon.fell_back.get(replica.name) if replica.state == State.CURRENT else None,
        cut_off=_cut_off(daemon, replica) if clients else (),
        on_disk=replica.is_on_disk if wants_disk else None,
        disk_note=_why_not_on_disk(replica) if wants_disk else None,
        nan=version.nan,
        **vars(replica.shard),
    )


def _why_not_on_disk(replica: Replica) -> str | None:
    if replica.is_on_disk or not replica.in_memory:
        return None
    if not replica.for_disk:
        return "the daemon's state_limit was 0"
    return replica.not_saved or "it is being written"


def _cut_off(daemon: Daemon, replica: Replica) -> tuple[str, ...]:
    if daemon.catalog.of(replica.name, State.CURRENT)[:1] != [replica]:
        return ()
    draining = daemon.catalog.of(replica.name, State.DRAINING)
    absent = filter(daemon.locks.has_earlier_clients, draining)
    texts = [f"a client of {each} has not reconnected since the restart" for each in absent]
    is_awaited = any(each.awaits for each in daemon.registrations.values())
    sources = sources_of(daemon, replica.name) if is_awaited else {}
    for each in daemon.registrations.values():
        behind = [use.behind for use in each.models if use.behind and use.name == replica.name]
        if any(source in sources for source in each.awaits):
            behind.append(UNNOTICED)
        if behind and daemon.settings.access.may_attach(each.peer, replica.name):
            texts += [f"{each.client} is behind: {why}" for why in behind]
    return (*(text for name, text in daemon.orphans.values() if name == replica.name), *texts)


def _clients(replica: Replica) -> tuple[ClientInfo, ...]:
    return tuple(dataclasses.replace(c, behind=why_behind(replica, c)) for c in replica.clients)


def infos(
    daemon: Daemon, replicas: Sequence[Replica], *, clients: bool = True
) -> tuple[ModelInfo, ...]:
    return tuple(info(daemon, r, clients=clients) for r in replicas)


def status(daemon: Daemon, visible: Visible, asker: Peer | None) -> DaemonStatus:
    reasons = unready(daemon)
    resident = [r for r in daemon.catalog if r.in_memory]
    uses = defaultdict(list)
    for replica in resident:
        for id, used in zip(replica.part_ids, replica.loaded.used, strict=True):
            uses[id].append(used)
    usage, budgets = daemon.pool.usage, daemon.budgets
    tiers = [tier for tier in budgets.names if usage[tier] or tier in budgets.totals]
    devices = (
        DeviceInfo(budgets.names[p], usage[p], budgets.limit(p), daemon.loaders.context_bytes(p))
        for p in tiers
    )
    segments = sum(size for tier, size in usage.items() if tier not in (None, PARKED))
    return DaemonStatus(
        pid=os.getpid(),
        version=__version__,
        socket=daemon.settings.address.path,
        device=daemon.settings.device,
        uptime_seconds=round(time.monotonic() - daemon.started, 3),
        models=len(daemon.catalog.names()),
        clients=sum(len(r.clients) for r in daemon.catalog),
        resident_bytes=segments + sum(r.loaded.private_bytes for r in resident),
        saved_bytes=sum(map(_saved_bytes, resident)),
        deduplicated_bytes=sum(sum(each) - max(each) for each in uses.values()),
        parked_bytes=usage[PARKED],
        host_copy_bytes=daemon.evictor.mover.kept_bytes,
        devices=tuple(devices),
        instance=daemon.instance,
        not_sharing=not_sharing(daemon, asker),
        ready=not reasons,
        unready=tuple(why for name, why in reasons.items() if visible(name)),
    )


def _saved_bytes(replica: Replica) -> int:
    """What the clients would hold privately, less what is held for them."""
    usual = replica.loaded.shared_bytes
    reported = (lease.client.shared_bytes for lease in replica.leases)
    shared = (usual if each is None else each for each in reported)
    return max(0, sum(shared) - replica.loaded.bytes)


def _private_bytes(replica: Replica) -> int:
    """The most that any client keeps to itself."""
    certain = sum(part.bytes for part in replica.loaded.unshared if part.certain)
    return max([certain, *(sum(part.bytes for part in c.unshared) for c in replica.clients)])


def _residency(replica: Replica) -> Residency:
    """No shard is better off than the worst of its version."""
    return max((each.residency for each in replica.shards), key=[*_STATES].index)


def _moment(seconds: float | None) -> str | None:
    if not seconds:
        return None
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")


def _digest(digest: bytes) -> str | None:
    return f"sha256:{digest.hex()}" if digest else None


def _main_dtype(packed: bytes) -> str | None:
    """The dtype that most of the bytes have."""
    sizes = Counter[str]()
    for tensor in read_manifest(packed).tensors:
        sizes[tensor.dtype] += tensor.nbytes
    return render.plain(sizes.most_common(1)[0][0]) if sizes else None


def _misfit(old: bytes, new: bytes, has_more: bool) -> str | None:
    """Why a client that runs the `old` manifest probably cannot update to the `new` one.

    A published module `has_more` than a file: also the buffers that its followers compute.
    """
    before, after = read_manifest(old), read_manifest(new)
    if before.runners:  # The client builds a runner of whatever code there is.
        return None if after.runners else "it has no code"
    had = {each.name: f"{each.dtype} {list(each.shape)}" for each in before.tensors}
    has = {each.name: f"{each.dtype} {list(each.shape)}" for each in after.tensors}
    faults = [
        f"{name} is {has[name]} instead of {form}"
        for name, form in had.items()
        if has.get(name, form) != form
    ]
    if not has_more and (missing := render.some([name for name in had if name not in has], 4)):
        faults.insert(0, f"it lacks {missing} (which is harmless for a non-persistent buffer)")
    return render.plain(render.some(faults, 3)) or None
