"""`weightctl ps`: the leases and the registrations, joined by process."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from weighthost._common import render
from weighthost._protocol.reports import ClientInfo, ModelUse, ProcessInfo
from weighthostd.api.names import reports_of
from weighthostd.config.access import Peer, user_name
from weighthostd.core.catalog import Visible
from weighthostd.core.replicas import Lease, ProcessId, Program, Replica, State
from weighthostd.lifecycle.daemon import Daemon, Registration


def processes(daemon: Daemon, visible: Visible, asker: Peer | None) -> tuple[ProcessInfo, ...]:
    """Of other users' processes, an `asker` sees only the leases that `show` would list."""
    leases: dict[ProcessId, list[Lease]] = defaultdict(list)
    for replica in daemon.catalog:
        if visible(replica.name):
            for lease in (*replica.leases, *replica.sleepers):
                leases[lease.process].append(lease)
    programs = {each.process: each for each in daemon.evictor.programs.values()}
    registered: dict[ProcessId, Registration] = {}
    supervisors = {id(daemon.registrations.get(session)) for session in daemon.evictor.programs}
    for each in _registered(daemon, asker):
        # A process knows more of itself than its supervisor does.
        if id(each) not in supervisors or each.process not in registered:
            registered[each.process] = each
    ids = {*leases, *registered}
    users = {uid: user_name(uid) for uid in {each.uid for each in ids}}
    found = []
    for process in ids:
        own = registered.get(process)
        program = programs.get(process) if own else None
        found.append(_info(daemon, process, users[process.uid], leases[process], own, program))
    return tuple(sorted(found, key=lambda each: (each.label, each.pid or each.own_pid or 0)))


def not_sharing(daemon: Daemon, asker: Peer | None) -> tuple[str, ...]:
    """A few of the processes that report weights of their own, for `weightctl status`."""
    found = _registered(daemon, asker)
    keeping = [each for each in found if any(use.unshared for use in each.models)]
    return tuple(str(each.client) for each in keeping[:8])


def _registered(daemon: Daemon, asker: Peer | None) -> list[Registration]:
    found = daemon.registrations.values()
    if asker is None or daemon.settings.access.is_owner(asker):
        return list(found)
    return [each for each in found if each.process.uid == asker.uid]


def why_behind(replica: Replica, client: ClientInfo) -> str | None:
    if replica.state != State.DRAINING or not client.follow or client.asleep:
        return None
    return client.behind or "it has not begun a call since the version changed"


def _info(
    daemon: Daemon,
    id: ProcessId,
    user: str,
    leases: Sequence[Lease],
    registered: Registration | None,
    program: Program | None,
) -> ProcessInfo:
    reported = reports_of(daemon, registered) if registered else ()
    uses = (*(_use(daemon, lease) for lease in leases), *reported)
    notes = [lease.client.sleep_note for lease in leases if lease.client.sleep_note]
    is_asleep = bool(leases) and all(lease.client.asleep for lease in leases)
    if program:
        is_asleep |= program.asleep
        notes += filter(
            None, [program.note, program.waits_for and f"waits for {program.waits_for}"]
        )
    return ProcessInfo(
        pid=id.pid,
        own_pid=id.own_pid,
        uid=id.uid,
        user=user,
        label=(registered or leases[0]).client.label,
        role=registered.role if registered else None,
        asleep=is_asleep,
        shared_bytes=sum(use.shared_bytes for use in uses),
        private_bytes=sum(part.bytes for use in uses for part in use.unshared),
        reasons=tuple(dict.fromkeys([*_reasons(uses), *notes])),
        models=uses,
    )


def _use(daemon: Daemon, lease: Lease) -> ModelUse:
    """Until a client has reported its own figures, they are those that the loader expects."""
    replica, client = lease.replica, lease.client
    shared, unshared = client.shared_bytes, client.unshared
    if shared is None:
        shared = replica.loaded.shared_bytes
        unshared = tuple(part for part in replica.loaded.unshared if part.certain)
    return ModelUse(
        name=replica.name,
        version=replica.version,
        device=replica.loaded.device,
        source=replica.source.path,
        checkpoint=daemon.catalog.checkpoint(replica),
        shared_bytes=shared,
        unshared=unshared,
        behind=why_behind(replica, client),
    )


def _reasons(uses: Sequence[ModelUse]) -> Iterator[str]:
    for use in uses:
        if use.behind:
            yield f"{use.name} is behind: {use.behind}"
        for part in use.unshared:
            what = f"{render.size(part.bytes)} of {use.name} is private: "
            yield render.plain(what + part.reason if part.bytes or part.tensors else part.reason)
