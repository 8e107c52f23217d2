"""What the daemon tells about itself. These are the objects of `weightctl ... --json`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from weighthost._common import render
from weighthost._protocol.codec import Metadata
from weighthost._protocol.shards import Shard

# Of what one process reports without a lease. With these, a report fits a frame.
MAX_REPORTED_MODELS, MAX_REASONS, MAX_REASON_BYTES = 16, 4, 400


@dataclass(frozen=True)
class Unshared:
    """Tensors of which each client has its own copy.

    Where `certain` is false, only a client can tell, and `reason` says what decides it.
    """

    reason: str
    bytes: int
    tensors: tuple[str, ...]
    certain: bool = True


@dataclass(frozen=True)
class ClientInfo:
    """The client of one lease. `pid` is None where the daemon cannot see the process."""

    uid: int
    pid: int | None
    label: str
    follow: bool = False
    # Why a follower is not on the current version.
    behind: str | None = None
    asleep: bool = False
    sleep_note: str | None = None
    wake_seconds: float | None = None
    # None until the client has reported its figures.
    shared_bytes: int | None = None
    unshared: tuple[Unshared, ...] = ()

    def __str__(self) -> str:
        process = "" if self.pid is None else f"pid {self.pid}, "
        return f"{self.label} ({process}uid {self.uid})"


@dataclass(frozen=True, kw_only=True)
class ModelUse:
    """What one process has of one model. Without a `version`, the process holds no lease on it."""

    name: str
    version: int | None = None
    device: str | None = None
    source: str | None = None
    checkpoint: str | None = None
    shared_bytes: int = 0
    unshared: tuple[Unshared, ...] = ()
    # Why it is not on the current version.
    behind: str | None = None


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    """A process that uses weighthost, sharing or not. `reasons` say what is private or behind."""

    # None where the daemon cannot see the process. `own_pid` is what the process calls itself.
    pid: int | None
    own_pid: int | None = None
    uid: int
    user: str
    label: str
    role: str | None = None
    asleep: bool = False
    shared_bytes: int = 0
    private_bytes: int = 0
    reasons: tuple[str, ...] = ()
    models: tuple[ModelUse, ...] = ()


def within_limits(uses: Sequence[ModelUse]) -> tuple[ModelUse, ...]:
    """A process's own reports, short and printable. What is left out still counts in the bytes."""
    ordered = sorted(uses, key=lambda use: (not use.behind, -_size(use.unshared)))
    if len(ordered) > MAX_REPORTED_MODELS:
        rest = ordered[MAX_REPORTED_MODELS - 1 :]
        parts = tuple(part for use in rest for part in use.unshared)
        ordered[-len(rest) :] = [ModelUse(name=f"{len(rest)} more models", unshared=parts)]
    return tuple(
        ModelUse(
            name=_short(use.name, 200),
            unshared=_by_reason(use.unshared),
            behind=_short(use.behind or "", MAX_REASON_BYTES) or None,
        )
        for use in ordered
    )


def _by_reason(parts: Sequence[Unshared]) -> tuple[Unshared, ...]:
    merged: dict[str, Unshared] = {}
    for part in sorted(parts, key=lambda part: -part.bytes):
        reason = _short(part.reason, MAX_REASON_BYTES)
        if reason not in merged and len(merged) >= MAX_REASONS - 1:
            reason = "other reasons"
        names = tuple(_short(name, 80) for name in part.tensors[:4])
        first = merged.get(reason, Unshared(reason, 0, names))
        merged[reason] = replace(first, bytes=first.bytes + _size([part]))
    return tuple(merged.values())


def _size(parts: Sequence[Unshared]) -> int:
    return sum(plausible(part).bytes for part in parts)


def plausible(part: Unshared) -> Unshared:
    """A client may send any number, and a sum of them must still fit the wire."""
    return replace(part, bytes=min(max(0, part.bytes), 1 << 40))


def _short(text: str, size: int) -> str:
    return render.plain(text[:size]).encode()[:size].decode(errors="ignore")


@dataclass(frozen=True)
class RunnerInfo:
    """One compiled model of a package, and how a client gets it onto the shared weights."""

    model_name: str
    route: str


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """One version of a model, or one of its shards, on one device."""

    name: str
    version: int
    state: str
    device: str
    gpu_uuid: str | None = None
    handles: str | None = None
    source: str
    reason: str | None = None
    transient: bool = False
    pinned: bool = False
    bytes: int = 0
    private_bytes: int = 0
    saved_bytes: int = 0
    common_bytes: int = 0
    fill_seconds: float = 0
    tensors: int = 0
    segments: int = 0
    runners: tuple[RunnerInfo, ...] = ()
    unshared: tuple[Unshared, ...] = ()
    notes: tuple[str, ...] = ()
    clients: tuple[ClientInfo, ...] = ()
    files: tuple[str, ...] = ()
    dtype: str | None = None
    digest: str | None = None
    last_used: str | None = None
    # Which later version a restart lost, where this one serves in its place.
    fell_back: str | None = None
    # Of a current version: the followers of earlier ones that hold no lease, since a restart.
    cut_off: tuple[str, ...] = ()
    rank: int = 0
    world_size: int = 1
    # A rank has one piece for each device that its module lies on.
    piece: int = 0
    pieces: int = 1
    # Who published the version, by the kernel's word. None for one that was loaded from a source.
    publisher_uid: int | None = None
    # Of a build: what its builder says it loaded.
    checkpoint: str | None = None
    # Of a version that the daemon keeps a copy of: whether that is written, and if not, why.
    on_disk: bool | None = None
    disk_note: str | None = None
    # The first few tensors in which the digest's pass has seen NaN.
    nan: str | None = None
    # Where in a trainer's checkpoint the weights were.
    key: str | None = None
    # Whether `source` no longer leads to the files that the version was read from.
    source_changed: bool = False

    @property
    def shard(self) -> Shard:
        return Shard(self.rank, self.world_size, self.piece, self.pieces)


@dataclass(frozen=True)
class ChangeInfo:
    """A version was "promoted", "rolled back to" or "unloaded"."""

    action: str
    time: str | None
    user: str
    # The version that was current before.
    replaced: int | None = None


@dataclass(frozen=True, kw_only=True)
class VersionInfo:
    """One entry of a name's history. `state` is "gone" for a version that cannot come back."""

    version: int
    state: str
    source: str
    commit: str | None = None
    digest: str | None = None
    time: str | None = None
    user: str | None = None
    metadata: Metadata = field(default_factory=dict)
    # The version that was current before this one.
    replaced: int | None = None
    # Of the configuration and the small files, which `digest` leaves out.
    files_digest: str | None = None
    # Where `source` led, if it has a symbolic link in it.
    target: str | None = None
    nan: str | None = None
    changes: tuple[ChangeInfo, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ModelDetails(ModelInfo):
    """What a new client would get, with the name's `others`: further devices and versions."""

    TAG = "ModelDetails"

    others: tuple[ModelInfo, ...] = ()

    @classmethod
    def of(cls, models: Sequence[ModelInfo]) -> "ModelDetails":
        return cls(**vars(models[0]), others=tuple(models[1:]))


@dataclass(frozen=True)
class DeviceInfo:
    """What is held in one memory tier: a GPU, "cpu", or "parked" for models moved off a GPU."""

    device: str
    resident_bytes: int
    budget_bytes: int | None
    loader_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class DaemonStatus:
    """`unready` says, for each configured model that cannot be attached, why not."""

    TAG = "DaemonStatus"

    pid: int
    version: str
    socket: str
    device: str
    uptime_seconds: float
    models: int
    clients: int
    resident_bytes: int
    saved_bytes: int
    deduplicated_bytes: int = 0
    parked_bytes: int = 0
    devices: tuple[DeviceInfo, ...] = ()
    ready: bool = True
    unready: tuple[str, ...] = ()
    host_copy_bytes: int = 0
    # Random, to tell whether two processes have reached the same daemon.
    instance: str = ""
    # The first few processes that have a model with no lease, for which `ps` has the reasons.
    not_sharing: tuple[str, ...] = ()
