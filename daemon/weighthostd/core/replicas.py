"""One version of a model on one device, and the states of its life. No I/O."""

import enum
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from weighthost._protocol.manifest import Part
from weighthost._protocol.messages import Frame, Load
from weighthost._protocol.names import CPU
from weighthost._protocol.reports import ClientInfo
from weighthost._protocol.shards import Shard
from weighthostd.core.jobs import LoadResult

# The `Source` of published weights has this path, and a random identity. The identity of files is
# longer, so no path that a client sends with them can pass for a publisher's.
_PUBLISHED = re.compile(r"published by .*[( ]uid ([0-9]+)\)", re.DOTALL)
PUBLISHED_IDENTITY_BYTES = 32


class State(enum.StrEnum):
    CURRENT = "current"  # what a new client gets
    STAGED = "staged"  # can be attached by its number, and waits to be promoted
    DRAINING = "draining"  # replaced by another version; goes with its last lease
    RETIRED = "retired"  # one that a rollback can reach: a way to read it, but no memory
    UNLOADED = "unloaded"  # out of the catalog; its memory goes with its last lease


# The states that may come next.
TRANSITIONS = {
    State.STAGED: {State.CURRENT, State.UNLOADED},
    State.CURRENT: {State.DRAINING, State.UNLOADED},
    State.DRAINING: {State.CURRENT, State.RETIRED, State.UNLOADED},
    State.RETIRED: {State.CURRENT, State.UNLOADED},
    State.UNLOADED: set(),
}


class Residency(enum.Enum):
    """Where a replica's bytes are."""

    DEVICE = enum.auto()
    HOST = enum.auto()  # parked: some are in host memory
    DROPPED = enum.auto()  # parked: only in the files that it was read from
    RECOVERING = enum.auto()  # after a restart, until a client hands the memory back
    LOST = enum.auto()


# Where a replica's bytes may go next.
MOVES = {
    Residency.DEVICE: {Residency.HOST, Residency.DROPPED, Residency.LOST},
    Residency.HOST: {Residency.DEVICE, Residency.DROPPED, Residency.LOST},
    Residency.DROPPED: {Residency.DEVICE, Residency.HOST, Residency.LOST},
    Residency.RECOVERING: {Residency.DEVICE, Residency.HOST, Residency.DROPPED, Residency.LOST},
    Residency.LOST: {Residency.DEVICE, Residency.HOST},  # A late client hands the memory back.
}


@dataclass(frozen=True)
class Source:
    """Files as they were at one moment, and the options that decide what is made of them.

    `small_files` identifies the tokenizer and the like. It is empty for a load by the first
    release, which did not look for them, and then matches any.
    """

    identity: bytes
    path: str = field(compare=False)
    small_files: bytes = field(default=b"", compare=False)
    streamed: bool = field(default=False, compare=False)

    @property
    def publisher_uid(self) -> int | None:
        """Read from the path, which is where the records of every release have it."""
        if len(self.identity) != PUBLISHED_IDENTITY_BYTES:
            return None
        found = _PUBLISHED.fullmatch(self.path)
        return int(found[1]) if found else None

    @property
    def published(self) -> bool:
        return self.publisher_uid is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Source) or self.identity != other.identity:
            return False
        return len({self.small_files, other.small_files} - {b""}) < 2


@dataclass(frozen=True)
class SourceFile:
    """A file that the daemon keeps open as the part `id`, and its status when it was last checked.

    After a restart the daemon may open `path` again, if that is still this device's `inode`.
    """

    id: bytes
    size: int
    modified_ns: int
    changed_ns: int
    path: bytes = b""
    device: int = 0
    inode: int = 0

    @property
    def part(self) -> Part:
        return Part(self.id, "file", self.size)


@dataclass(frozen=True)
class ReloadSpec:
    """How to read a source again."""

    request: Load
    files: tuple[SourceFile, ...]


@dataclass(frozen=True)
class ProcessId:
    """Equal for all sessions of a process. One without a `pid` is known by the other two fields."""

    uid: int
    pid: int | None
    family: bytes = b""
    own_pid: int | None = None


@dataclass(eq=False)
class Lease:
    """One client's hold on a replica. `tell` sends that client a frame, if it can."""

    replica: "Replica"
    client: ClientInfo
    tell: Callable[[Frame], None]
    process: ProcessId
    # The last version that a follower was told of.
    told: int = 0
    may_sleep: bool = False
    # Whether the client sleeps already, and gives the memory up as soon as it is asked.
    lets_go: bool = False


@dataclass(eq=False)
class Program:
    """A process behind a gate, as its supervisor reports it. `tell` reaches the supervisor."""

    process: ProcessId
    supervisor: ProcessId
    client: ClientInfo
    tell: Callable[[Frame], None]
    asleep: bool = False
    note: str = ""
    # By GPU: the memory that its sleep would free, besides hosted weights.
    contexts: dict[str, int] = field(default_factory=dict)
    uses: int = -1
    last_used: int = 0
    # While it waits for room: for what.
    waits_for: str = ""


@dataclass(eq=False)
class Replica:
    """One version on one device. `before` is the version that this one replaced.

    `package` is where the code came from, for new weights that kept a package's code. `digests`
    are those of the parts, by which the next daemon checks memory that a client hands back.

    A replica may be one shard of its version. The version is then busy, wanted or lost as a whole.
    """

    id: bytes
    name: str
    version: int
    source: Source
    loaded: LoadResult
    reload: ReloadSpec | None = None
    package: ReloadSpec | None = None
    transient: bool = False
    pinned: bool = False
    before: int = 0
    state: State = State.CURRENT
    residency: Residency = Residency.DEVICE
    reason: str = ""
    digests: tuple[bytes, ...] = ()
    fill_seconds: float = 0
    # The catalog's count of uses, which orders eviction, and the clock's time, which is shown.
    last_used: int = 0
    used_at: float | None = None
    leases: dict[Lease, None] = field(default_factory=dict)
    # Leases that keep the version in the catalog, but let its memory be parked.
    sleepers: dict[Lease, None] = field(default_factory=dict)
    # After a restart, until the clients that slept on this replica have had time to reconnect.
    expects_sleepers: bool = False
    # Whether a restart, and not a budget, took the replica off its device.
    displaced: bool = False
    # The number of pending requests for this replica, plus one while clients reconnect.
    awaited: int = 0
    # Why `before` cannot come back, once it has gone.
    before_is_gone: str = "files are kept open for only one version back"
    # Its files as they were when they were found to have other content.
    differs_from: Source | None = None
    # Whether the daemon keeps a copy in its state folder, and once it does, its files' digests.
    for_disk: bool = False
    saved: tuple[bytes, ...] = ()
    is_being_saved: bool = False
    # Why the daemon has given up that copy, and when. Until then: since when writing it fails.
    not_saved: str = ""
    save_failed_at: float = 0
    # Of a shard: all shards of its version, in order. The catalog sets this.
    siblings: "list[Replica]" = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        which = "" if self.shard.is_whole else f" ({self.shard})"
        return f"{self.name}@{self.version}{which} on {self.loaded.device}"

    @functools.cached_property
    def order(self) -> tuple[object, ...]:
        """Sorts the newest version first, and its shards in their own order."""
        return -self.version, self.shard.order

    @property
    def is_build(self) -> bool:
        return self.transient and self.source.published

    @property
    def shard(self) -> Shard:
        return self.loaded.shard

    @property
    def shards(self) -> "list[Replica]":
        """The replicas that only together are a model."""
        return self.siblings or [self]

    @property
    def tier(self) -> str:
        """The memory tier that is its device."""
        return self.loaded.gpu_uuid or CPU

    def move_to(self, residency: Residency, reason: str = "") -> None:
        """The only way to change `residency`. `reason` says why a replica is lost."""
        if residency != self.residency and residency not in MOVES[self.residency]:
            raise ValueError(f"{self} cannot go from {self.residency} to {residency}")
        self.residency, self.reason, self.displaced = residency, reason, False

    @property
    def lost(self) -> bool:
        return any(each.residency == Residency.LOST for each in self.shards)

    @property
    def why_lost(self) -> str:
        first = next((each for each in self.shards if each.residency == Residency.LOST), self)
        return first.reason if first.shard.is_whole else f"{first.shard}: {first.reason}"

    @property
    def on_device(self) -> bool:
        return self.residency == Residency.DEVICE

    @property
    def in_memory(self) -> bool:
        return self.residency in (Residency.DEVICE, Residency.HOST)

    @property
    def is_on_disk(self) -> bool:
        """Whether its files and its record are synced."""
        return bool(self.saved) and not self.is_being_saved

    @property
    def awaits_disk(self) -> bool:
        """Whether its memory is still needed, to write the copy on disk."""
        is_settled = self.is_on_disk or self.not_saved
        return self.for_disk and not is_settled and all(each.in_memory for each in self.shards)

    @property
    def can_be_read(self) -> bool:
        """Whether there are files to bring it back from: its source's, or the copy on disk."""
        return bool(self.reload or self.saved)

    @property
    def recovering(self) -> bool:
        return self.residency == Residency.RECOVERING

    @property
    def busy(self) -> bool:
        return any(each.leases or each.awaited for each in self.shards)

    @property
    def slept_on(self) -> bool:
        """Whether a client sleeps on this replica, or did before a restart and may yet return."""
        return bool(self.sleepers) or self.expects_sleepers

    @property
    def wanted(self) -> bool:
        """Whether a client, awake or asleep, would miss this version."""
        return self.busy or any(each.slept_on for each in self.shards)

    @property
    def clients(self) -> list[ClientInfo]:
        return [lease.client for lease in (*self.leases, *self.sleepers)]

    @property
    def why_no_reload(self) -> str:
        if self.source.published:
            why = f", and is not on disk: {self.not_saved}" if self.not_saved else ""
            return f"it was published{why}"
        if self.source.streamed:
            return "it came from object storage, and the daemon keeps no copy"
        if self.loaded.keeps_code:
            return "the files of its package are no longer open"
        return "the daemon has restarted without its files"

    @property
    def remedy(self) -> str:
        """What to do once the replica is lost."""
        staged = self.state == State.STAGED
        if self.source.published:
            again = "publish it again with stage=True" if staged else "publish it again"
        else:
            again = f"load {self.source.path} again{' with --stage' if staged else ''}"
        if self.loaded.keeps_code and not staged:
            return f"load its package with `--name {self.name}`, and then {again}"
        return (
            again
            if self.source.published
            else f"{again}, with its options and `--name {self.name}`"
        )

    @property
    def part_ids(self) -> list[bytes]:
        return [part.id for part in self.loaded.parts]

    @property
    def source_files(self) -> list[SourceFile]:
        return [file for spec in (self.reload, self.package) if spec for file in spec.files]

    @property
    def inherits_files(self) -> bool:
        """Whether it was read from weights alone, and has an earlier version's small files."""
        return self.reload is not None and self.reload.request.brings_no_files

    @property
    def needs(self) -> list[bytes]:
        """The parts that have to be kept for this replica."""
        files = [file.id for file in self.source_files]
        if self.residency == Residency.LOST:  # The other shards stay, for a late client.
            return []
        if self.residency != Residency.DROPPED:
            return files + self.part_ids
        # What it has inherited, such as a tokenizer, cannot be read again from its own source.
        if self.inherits_files and not (self.loaded.runners or self.saved):
            return files + self.loaded.file_ids
        return files
