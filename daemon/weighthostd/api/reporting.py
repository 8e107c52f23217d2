"""What the daemon tells of its replicas and of itself."""

import dataclasses
import datetime
import json
import os
import time
from collections import defaultdict
from collections.abc import Sequence

from weighthost._protocol.reports import (
    ClientInfo,
    DaemonStatus,
    DeviceInfo,
    ModelInfo,
    VersionInfo,
)
from weighthost._version import __version__
from weighthostd.config.settings import LiveSettings
from weighthostd.core.pool import PARKED
from weighthostd.core.replicas import Replica, Residency, State
from weighthostd.memory.budgets import Budgets
from weighthostd.state.daemon_state import DaemonState

# For a current version, from best to worst: its state, and the reason for that.
_STATES = {
    Residency.DEVICE: ("ready", None),
    Residency.HOST: ("parked", "in host memory"),
    Residency.DROPPED: ("parked", "to be read again from its source"),
    Residency.RECOVERING: ("recovering", "waiting for a client to hand it back"),
    Residency.LOST: ("lost", None),
}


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


def _state_of(replica: Replica) -> str:
    own = replica.state == State.CURRENT or replica.lost
    return _STATES[_residency(replica)][0] if own else replica.state.value


def _moment(seconds: float | None) -> str | None:
    if not seconds:
        return None
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")


def _digest(digest: bytes) -> str | None:
    return f"sha256:{digest.hex()}" if digest else None


class Reporting:
    def __init__(self, state: DaemonState, budgets: Budgets, settings: LiveSettings) -> None:
        self._catalog, self._pool = state.catalog, state.pool
        self._budgets, self._settings = budgets, settings
        self._fell_back, self._locks = state.fell_back, state.locks
        # By session: the name whose version a follower runs but the daemon lacks, and a sentence.
        self.orphans: dict[object, tuple[str, str]] = {}
        self._started, self._instance = time.monotonic(), os.urandom(16).hex()

    def info(
        self, replica: Replica, *, clients: bool = True, gone: Sequence[Replica] = ()
    ) -> ModelInfo:
        loaded, version = replica.loaded, self._catalog.version(replica)
        common = 0
        for id, used in zip(replica.part_ids, loaded.used, strict=True):
            entry = self._pool.get(id)
            users = entry.users if entry else ()
            others = (isinstance(user, Replica) and user not in (replica, *gone) for user in users)
            if replica in users and any(others):  # A lost or dropped replica has nothing in common.
                common += used
        return ModelInfo(
            name=replica.name,
            version=replica.version,
            state=_state_of(replica),
            reason=replica.why_lost if replica.lost else _STATES[_residency(replica)][1],
            device=loaded.device,
            gpu_uuid=loaded.gpu_uuid,
            handles=loaded.handles,
            source=replica.source.path,
            publisher_uid=replica.source.publisher_uid,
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
            clients=self._clients(replica) if clients else (),
            files=version.files,
            digest=_digest(version.digest),
            last_used=_moment(replica.used_at),
            fell_back=self._fell_back.get(replica.name) if replica.state == State.CURRENT else None,
            cut_off=self._cut_off(replica) if clients else (),
            **vars(replica.shard),
        )

    def _cut_off(self, replica: Replica) -> tuple[str, ...]:
        if self._catalog.of(replica.name, State.CURRENT)[:1] != [replica]:
            return ()
        draining = self._catalog.of(replica.name, State.DRAINING)
        absent = filter(self._locks.has_earlier_clients, draining)
        texts = [f"a client of {each} has not reconnected since the restart" for each in absent]
        return (*(text for name, text in self.orphans.values() if name == replica.name), *texts)

    def _clients(self, replica: Replica) -> tuple[ClientInfo, ...]:
        def why_behind(client: ClientInfo) -> str | None:
            if replica.state != State.DRAINING or not client.follow or client.asleep:
                return None
            return client.behind or "it has not begun a call since the version changed"

        return tuple(dataclasses.replace(c, behind=why_behind(c)) for c in replica.clients)

    def history(self, name: str) -> tuple[VersionInfo, ...]:
        held = (r for r in self._catalog.of(name) if r.state != State.UNLOADED)
        states = {r.version: "lost" if r.lost else r.state.value for r in held}
        return tuple(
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
            )
            for each in self._catalog.history.of(name)
        )

    def infos(self, replicas: Sequence[Replica], *, clients: bool = True) -> tuple[ModelInfo, ...]:
        return tuple(self.info(r, clients=clients) for r in replicas)

    def leaving(self, replicas: Sequence[Replica]) -> tuple[ModelInfo, ...]:
        """For an unload. Memory that only these replicas share counts as the last one's own."""
        return tuple(self.info(replica, gone=replicas[:at]) for at, replica in enumerate(replicas))

    def status(self, unready: Sequence[str], *, ready: bool) -> DaemonStatus:
        resident = [r for r in self._catalog if r.residency in (Residency.DEVICE, Residency.HOST)]
        uses = defaultdict(list)
        for replica in resident:
            for id, used in zip(replica.part_ids, replica.loaded.used, strict=True):
                uses[id].append(used)
        usage, budgets = self._pool.usage, self._budgets
        tiers = [tier for tier in budgets.names if usage[tier] or tier in budgets.totals]
        devices = (
            DeviceInfo(budgets.names[p], usage[p], budgets.limit(p), budgets.loader_bytes(p))
            for p in tiers
        )
        segments = sum(size for tier, size in usage.items() if tier not in (None, PARKED))
        return DaemonStatus(
            pid=os.getpid(),
            version=__version__,
            socket=self._settings.now.address.path,
            device=self._settings.now.device,
            uptime_seconds=round(time.monotonic() - self._started, 3),
            models=len(self._catalog.names()),
            clients=sum(len(r.clients) for r in self._catalog),
            resident_bytes=segments + sum(r.loaded.private_bytes for r in resident),
            saved_bytes=sum(map(_saved_bytes, resident)),
            deduplicated_bytes=sum(sum(each) - max(each) for each in uses.values()),
            parked_bytes=usage[PARKED],
            host_copy_bytes=budgets.kept_bytes,
            devices=tuple(devices),
            instance=self._instance,
            ready=ready,
            unready=tuple(unready),
        )
