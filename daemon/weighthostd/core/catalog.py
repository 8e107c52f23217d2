"""The catalog: which versions of which models there are, and who holds a lease. No I/O."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

from weighthost._common import render
from weighthost._protocol.messages import Load
from weighthost._protocol.names import builder_in
from weighthost._protocol.shards import WHOLE, Shard
from weighthost.errors import ModelInUseError, ModelNotFoundError, NameConflictError
from weighthostd.core.history import MAX_REMEMBERED, Version
from weighthostd.core.replicas import TRANSITIONS, Lease, Replica, Residency, Source, State

Visible = Callable[[str], bool]
OnChange = Callable[[str, Sequence[Replica], Sequence[Replica], bool], None]


# The states in which a replica stays without any client.
_KEPT = State.CURRENT, State.STAGED


class Catalog:
    """Tells `on_change` of a name's replicas that may have changed, and of those that have gone.

    The last argument says whether the change is urgent, or only lets go of an old version.
    """

    def __init__(self, on_change: OnChange) -> None:
        self._on_change = on_change
        self._replicas: dict[str, dict[Replica, None]] = {}
        # So that a name's many old versions do not slow the search for its current one.
        self._by_state: dict[tuple[str, State], dict[Replica, None]] = {}
        self._uses = itertools.count(1)
        # By name and number, the oldest first.
        self.history: dict[str, dict[int, Version]] = {}
        # Outlives an unload, so that a name and a number never stand for two things.
        self.last_version: dict[str, int] = {}

    def __iter__(self) -> Iterator[Replica]:
        return iter([replica for replicas in self._replicas.values() for replica in replicas])

    def __contains__(self, replica: Replica) -> bool:
        return replica in self._replicas.get(replica.name, ())

    def of(self, name: str, *states: State) -> list[Replica]:
        """The name's replicas in these states, or in any. The newest come first."""
        groups = [self._by_state.get((name, state), ()) for state in states or State]
        return sorted(itertools.chain(*groups), key=operator.attrgetter("order"))

    def has(self, name: str) -> bool:
        return name in self._replicas

    def builder_of(self, name: str) -> int | None:
        """Whose build this is, or would be. An earlier release put no user into the name."""
        uid, first = builder_in(name), next(iter(self._replicas.get(name, ())), None)
        if uid is None and first and first.is_build:
            return first.source.publisher_uid
        return uid

    def checkpoint(self, replica: Replica) -> str | None:
        return self.version(replica).checkpoint if replica.is_build else None

    def dtype_of(self, name: str) -> str | None:
        """What the name's next file is converted to. Earlier releases stored only the request."""
        for replica in self.of(name, State.CURRENT) or self.of(name, State.STAGED):
            if replica.reload and not replica.reload.request.inherits_dtype:
                return replica.reload.request.dtype
            return self.version(replica).dtype
        return None

    def key_of(self, name: str) -> str | None:
        """Which part of the name's next file is taken."""
        for replica in self.of(name, State.CURRENT) or self.of(name, State.STAGED):
            return replica.reload.request.key if replica.reload else self.version(replica).key
        return None

    def listed(self, name: str) -> list[Replica]:
        return self.of(name, State.CURRENT, State.STAGED, State.DRAINING)

    def version(self, replica: Replica) -> Version:
        return self.history[replica.name][replica.version]

    def names(self) -> list[str]:
        return sorted(name for name in self._replicas if self.listed(name))

    def ready(self, name: str) -> list[Replica]:
        """What a new client gets, though it may have to wait."""
        return [r for r in self.of(name, State.CURRENT) if not r.lost]

    def not_found(self, name: str, visible: Visible, *, wanted: bool = False) -> ModelNotFoundError:
        """`wanted` is for a caller who would be helped by its being loaded."""
        if lost := self.of(name, State.CURRENT):
            remedy = ", or ".join(filter(None, (lost[0].remedy, self._way_back(name))))
            return ModelNotFoundError(f"{name} is lost: {lost[0].why_lost}; {remedy}", lost=True)
        if staged := self.of(name, State.STAGED):
            return ModelNotFoundError(
                f"{name} has no current version; attach {name}@{staged[0].version}, which is "
                f"staged, or run `weightctl promote {name}`"
            )
        hosted = [each for each in self.names() if self.ready(each) and visible(each)]
        # A model is called by the last part of its path or its hub address, less the extension.
        last = name.rstrip("/").rpartition("/")[2]
        meant = next((each for each in (last, last.rpartition(".")[0]) if each in hosted), None)
        if meant:
            remedy = f"if you mean {meant}, use that name"
        elif wanted:
            remedy = f"load it with `weightctl load FILE --name {name}`"
        else:
            remedy = "check the name"
        return ModelNotFoundError(
            f"no model called {name} is loaded (loaded: {render.some(hosted) or 'none'}); {remedy}"
        )

    def made_of(self, name: str, source: Source, *, stage: bool) -> list[Replica]:
        """The version that loading `source` would add a replica to, rather than make anew."""
        found = self.ready(name) + (self.of(name, State.STAGED) if stage else [])
        same = [r for r in found if r.source == source and not r.lost]
        return [r for r in same if r.version == same[0].version]

    def version_for(self, name: str, source: Source, *, stage: bool = False) -> int:
        """The version that loading `source` under `name` would make, or add a replica to."""
        same = self.made_of(name, source, stage=stage)
        return same[0].version if same else self.last_version.get(name, 0) + 1

    def serving(self, request: Load, source: Source, visible: Visible) -> list[Replica]:
        """The replicas that already are what `request` asks for, if there are such."""
        for name in self._replicas if request.transient else [request.name]:
            replicas = self.made_of(name, source, stage=request.stage)
            if replicas and visible(name) and not _lacking(request.devices, replicas):
                _check_handles(request, replicas)
                return replicas
        return []

    def devices_to_fill(self, request: Load, source: Source) -> tuple[str, ...]:
        """Which of the request's devices need a replica. Raises if it may not have the name."""
        if same := self.made_of(request.name, source, stage=request.stage):
            _check_handles(request, same)
            return _lacking(request.devices, same)
        current = self.ready(request.name)
        if current and request.naming != "explicit" and not request.stage:
            theirs = current[0].source.path
            origin = f"another source ({theirs})"
            if theirs == source.path:
                origin = "that source as it was before a change, or with other options"
                origin += ", or as another user has sent it" if source.streamed else ""
            options = {"dtype": self.dtype_of(request.name), "key": self.key_of(request.name)}
            kept = " ".join(f"--{flag} {value}" for flag, value in options.items() if value)
            raise NameConflictError(
                f"cannot load {source.path}: the name {request.name} is in use for {origin}; pass "
                f"`--name {request.name}` to make this its next version, or choose another name"
                + (f". The name keeps `{kept}` unless you give other options" if kept else "")
            )
        return request.devices

    def add(self, replicas: Sequence[Replica], about: Version) -> list[Replica]:
        """Make a version's replicas visible, all at once, and return all that the version has."""
        name, version, state = replicas[0].name, replicas[0].version, replicas[0].state
        self.last_version[name] = max(version, self.last_version.get(name, 0))
        about.number, about.was_staged = version, state == State.STAGED
        self.history.setdefault(name, {}).setdefault(version, about)
        if state == State.CURRENT:
            self._replace_current(replicas)
        self._insert(replicas)
        for replica in replicas:
            self.touch(replica)
        # A follower finds its name by a source in the history, so publishes push out no load.
        history = self.history[name]
        gone = history.keys() - {next(iter(history))} - {r.version for r in self._replicas[name]}
        alike = sorted(n for n in gone if history[n].is_published == about.is_published)
        for number in alike[:-MAX_REMEMBERED]:
            del history[number]
        # A staged version changes no other, of which there may be hundreds.
        self._let_go(name, replicas if state == State.STAGED else self.of(name), urgent=True)
        return [r for r in self.of(name, state) if r.version == version and not r.lost]

    def _replace_current(self, replicas: Sequence[Replica]) -> None:
        current, version = self.of(replicas[0].name, State.CURRENT), replicas[0].version
        for replica, old in itertools.product(replicas, current):
            replica.before = old.before if old.version == version else old.version
            self.version(replica).replaced = replica.before
        if current and current[0].version != version:
            retired = self.of(replicas[0].name, State.RETIRED)
            self._become(State.UNLOADED, [r for r in retired if _is_passed_over(r, current)])
        self._become(State.DRAINING, [r for r in current if r.version != version])
        self._become(State.UNLOADED, [r for r in current if r.lost])

    def restore(self, name: str, history: Sequence[Version], replicas: Sequence[Replica]) -> None:
        """Take over what an earlier daemon had. Format 1 stored no history."""
        versions = self.history[name] = {version.number: version for version in history}
        for replica in sorted(replicas, key=lambda replica: replica.version):
            about = Version(number=replica.version, source=replica.source.path)
            versions.setdefault(replica.version, about)
            replica.before_is_gone = "it was let go before the daemon restarted"
        self._insert(replicas)

    def staged(self, name: str, version: int | None) -> list[Replica]:
        """The staged version with this number or, without one, the newest, even if it is lost."""
        staged, current = self.of(name, State.STAGED), self.of(name, State.CURRENT)
        if version is None:
            version = staged[0].version if staged else 0
            # Repeating a promotion must not go on to an older version.
            last = self.version(current[0]) if current else Version(source="")
            if not staged or (last.was_staged and last.number > version):
                raise ModelNotFoundError(
                    f"{name} has no staged version newer than its current one; make one with "
                    f"`weightctl load FILE --stage`, or name a version as {name}@N"
                )
        if found := [r for r in staged if r.version == version]:
            return found
        those = render.some([*dict.fromkeys(str(r.version) for r in staged)]) or "none"
        raise ModelNotFoundError(f"{name}@{version} is not staged (staged: {those})")

    def promote(self, replicas: Sequence[Replica]) -> None:
        self._replace_current(replicas)
        self._become(State.CURRENT, replicas)
        self.changed(replicas[0].name)

    def previous(self, name: str, version: int | None = None) -> list[Replica]:
        """What a rollback would go back to: `version`, or else the one before the current one."""
        current = self.of(name, State.CURRENT)
        if not current:
            raise self.not_found(name, lambda _: False)
        wanted = current[0].before if version is None else version
        if found := [r for r in self._replaced(name) if r.version == wanted]:
            return found
        if version == current[0].version:
            why = f"{name}@{version} is the current version"
        elif version is None and not wanted:
            why = f"{name}@{current[0].version} replaced no other version, so there is no way back"
        elif wanted and wanted == current[0].before:
            lost = (r.why_lost for r in self.of(name) if r.version == wanted and r.lost)
            why = f"{name}@{wanted} is no longer held and cannot be read again: "
            why += next(lost, current[0].before_is_gone)
        else:
            why = f"{name}@{wanted} is not held, and its files are not open"
        remedy = self._way_back(name) or "load or publish the weights that you want"
        raise ModelNotFoundError(f"{why}; {remedy}")

    def earlier(self, name: str) -> list[Replica]:
        """The replicas to go back to, the newest first. None that a rollback has left."""
        current = self.of(name, State.CURRENT)
        return [r for r in self._replaced(name) if not _is_passed_over(r, current)]

    def _replaced(self, name: str) -> list[Replica]:
        return [r for r in self.of(name, State.DRAINING, State.RETIRED) if not r.lost]

    def _way_back(self, name: str) -> str | None:
        if earlier := self.earlier(name):
            command = f"weightctl rollback {name}@{earlier[0].version}"
            return f"go back to one that is there with `{command}`"
        return None

    def roll_back(self, replicas: Sequence[Replica]) -> None:
        current = self.of(replicas[0].name, State.CURRENT)
        for replica in replicas:
            replica.pinned = any(each.pinned for each in current)
        self._become(State.DRAINING, current)
        self._become(State.CURRENT, replicas)
        self.changed(replicas[0].name)

    def find(
        self,
        name: str,
        version: int | None,
        gpu_uuid: str | None,
        shard: Shard = WHOLE,
        *,
        retired: bool = False,
    ) -> Replica:
        """With no `version`, the current one if nobody would have to wait for it."""
        if version is None:
            found = [r for r in self.of(name, State.CURRENT) if r.on_device]
        else:
            # A client that slept through a forced unload still wakes on its version.
            unloaded = [r for r in self.of(name, State.UNLOADED) if r.slept_on]
            unlisted = unloaded + (self.of(name, State.RETIRED) if retired else [])
            found = [r for r in self.listed(name) + unlisted if r.version == version]
        for replica in found:
            if (replica.loaded.gpu_uuid, replica.shard) == (gpu_uuid, shard) and not replica.lost:
                return replica
        if any(replica.shard != shard for replica in found):
            raise ModelNotFoundError(
                f"that version of {name} is in other shards; `weightctl show {name}` lists them"
            )
        place = gpu_uuid or "the CPU"
        if version is None:
            raise ModelNotFoundError(f"{name} is not ready on {place}; name the version from Find")
        raise ModelNotFoundError(f"that version of {name} is not on {place}")

    def next_use(self) -> int:
        return next(self._uses)

    def touch(self, replica: Replica) -> None:
        use = self.next_use()
        for each in replica.shards:
            each.last_used = use

    def attach(self, lease: Lease) -> None:
        """Count a new lease, or one whose client has fallen asleep."""
        if lease.client.asleep:
            lease.replica.leases.pop(lease, None)
            lease.replica.sleepers[lease] = None
        else:
            lease.replica.leases[lease] = None

    def release(self, lease: Lease) -> None:
        if lease in lease.replica.sleepers:
            del lease.replica.sleepers[lease]
        else:
            del lease.replica.leases[lease]
            self.touch(lease.replica)
        self.tidy(lease.replica)

    def pin(self, replicas: Sequence[Replica], pinned: bool | None) -> None:
        """None leaves them as they are."""
        if pinned is not None and any(r.pinned != pinned for r in replicas):
            for replica in replicas:
                replica.pinned = pinned
            self.changed(replicas[0].name)

    def tidy(self, replica: Replica) -> None:
        """Call this when a replica may have lost its last client."""
        if replica.state not in _KEPT and not replica.wanted and replica in self:
            self._let_go(replica.name, replica.shards, urgent=False)

    def unload(self, replicas: Sequence[Replica], what: object, *, force: bool) -> None:
        if any(r.wanted for r in replicas) and not force:
            raise ModelInUseError(
                f"{what} is in use by {clients_of(replicas)}; stop them, or pass --force to take "
                "it out of the catalog now and free it when the last has gone"
            )
        self.withdraw(replicas)

    def withdraw(self, replicas: Sequence[Replica]) -> None:
        """Take these replicas of a name out of the catalog, whoever is using them."""
        self._become(State.UNLOADED, replicas)
        self.changed(replicas[0].name)

    def drop(self, replica: Replica) -> None:
        """Give up its memory. It is read again when it is needed."""
        replica.move_to(Residency.DROPPED)
        self.changed(replica.name)

    def changed(self, name: str) -> None:
        """Let go of what nothing needs any more, and tell of whatever has been done to `name`."""
        self._let_go(name, self.of(name), urgent=True)

    def _let_go(self, name: str, replicas: Sequence[Replica], *, urgent: bool) -> None:
        current = self.of(name, State.CURRENT)
        gone = []
        for replica in replicas:
            if replica.state in _KEPT or replica.wanted:
                continue
            if self._may_return(replica, current):
                self._become(State.RETIRED, [replica])
                if not replica.awaits_disk:
                    replica.move_to(Residency.DROPPED)
            else:
                del self._replicas[name][replica], self._by_state[name, replica.state][replica]
                gone.append(replica)
                for later in current + self.of(name, State.RETIRED):
                    if later.before == replica.version and not replica.reload:
                        why = replica.why_lost if replica.lost else replica.why_no_reload
                        later.before_is_gone = why
        if not self._replicas.get(name):
            self._replicas.pop(name, None)
            for state in State:
                self._by_state.pop((name, state), None)
        self._on_change(name, [r for r in replicas if r in self], gone, urgent)

    def _may_return(self, replica: Replica, current: Sequence[Replica]) -> bool:
        """Whether a replaced version that has no client stays, for a rollback or a restart."""
        if replica.state == State.UNLOADED or replica.lost or not current:
            return False
        if _is_passed_over(replica, current) or replica.version in (r.before for r in current):
            return replica.can_be_read or replica.awaits_disk
        if not current[0].for_disk or current[0].is_on_disk:
            return False
        # While a trainer is faster than the disk: the version being written, and the one before.
        on_disk = [r.version for r in self.earlier(replica.name) if r.is_on_disk]
        return (replica.is_being_saved and replica.awaits_disk) or [replica.version] == on_disk[:1]

    def _become(self, state: State, replicas: Sequence[Replica]) -> None:
        for replica in replicas:
            if state != replica.state and state not in TRANSITIONS[replica.state]:
                raise ValueError(f"{replica} cannot go from {replica.state} to {state}")
            del self._by_state[replica.name, replica.state][replica]
            self._by_state.setdefault((replica.name, state), {})[replica] = None
            replica.state = state

    def _insert(self, replicas: Sequence[Replica]) -> None:
        shards: dict[int, list[Replica]] = {}
        for replica in sorted(replicas, key=lambda replica: replica.shard.order):
            self._replicas.setdefault(replica.name, {})[replica] = None
            self._by_state.setdefault((replica.name, replica.state), {})[replica] = None
            if not replica.shard.is_whole:
                replica.siblings = shards.setdefault(replica.version, [])
                replica.siblings.append(replica)


def clients_of(replicas: Sequence[Replica]) -> str:
    """Who keeps these replicas busy, for a message."""
    clients = [str(client) for r in replicas for client in r.clients]
    return render.some(clients) or "clients that are connecting"


def _is_passed_over(replaced: Replica, current: Sequence[Replica]) -> bool:
    """Whether an older version was chosen over it, as by a rollback. It stays until the next."""
    return any(r.version < replaced.version != r.before for r in current)


def _lacking(devices: Sequence[str], replicas: Sequence[Replica]) -> tuple[str, ...]:
    there = {name for r in replicas for name in (r.loaded.device, r.loaded.gpu_uuid)}
    return tuple(device for device in devices if device not in there)


def _check_handles(request: Load, replicas: Sequence[Replica]) -> None:
    theirs = replicas[0].loaded.handles
    if request.handles not in (None, theirs):
        raise NameConflictError(
            f"{replicas[0].name} is already loaded from this file with {theirs} "
            f"handles; unload it first, or choose another --name, to have {request.handles}"
        )
