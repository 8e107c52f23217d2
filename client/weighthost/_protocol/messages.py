"""The messages between a client and the daemon."""

from typing import ClassVar, Literal, dataclass_transform

from weighthost._protocol.codec import Codec
from weighthost._protocol.loading import CONFIGURATION
from weighthost._protocol.loading import Origin as Origin
from weighthost._protocol.manifest import Kind, Part
from weighthost._protocol.names import check_device, check_dtype, check_metadata, check_name
from weighthost._protocol.record import record
from weighthost._protocol.reports import (
    DaemonStatus,
    ModelDetails,
    ModelInfo,
    ModelUse,
    ProcessInfo,
    Unshared,
    VersionInfo,
)
from weighthost._protocol.shards import GATHER_SECONDS, WHOLE, Shard
from weighthost.errors import ModelNotFoundError, UsageError, WeightHostError


@dataclass_transform(frozen_default=True)
class Tagged:
    """A record that is sent with its class's name as its `type`, so a released name must stay."""

    TAG: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.TAG = cls.__name__
        record(cls)


@record
class Process:
    """Tells which sessions are one process's, where a PID namespace hides that from the daemon.

    `family` is random, and a forked child inherits it. `pid` is as the process itself counts.
    """

    family: bytes
    pid: int


# Requests, over ZeroMQ.


class _Named(Tagged):
    name: str

    def __post_init__(self) -> None:
        check_name(self.name)


class Load(_Named):
    """`naming` says where `name` came from: the person's "explicit" choice may replace another
    source, a "default" may not, and a "transient" one is a prefix for the daemon to complete.

    `small_files` are the paths, in the model's folder, of its tokenizer and the like. Their file
    descriptors follow those of the origins. The first release's client has not `looked` for any.
    """

    source: Origin
    naming: Literal["explicit", "default", "transient"] = "default"
    devices: tuple[str, ...] = ()
    handles: Literal["vmm", "ipc"] | None = None
    weights: Origin | None = None
    dtype: str | None = None
    pin: bool | None = None
    key: str | None = None
    stage: bool = False
    metadata: str = "{}"
    small_files: tuple[str, ...] = ()
    looked: bool = False
    # Set by the daemon: `dtype` is the name's, and so no mistake for a package.
    inherits_dtype: bool = False
    # Likewise: `key` is the name's, and so no mistake for a file without it.
    inherits_key: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_metadata(self.metadata)
        for device in self.devices:
            check_device(device)
        if self.dtype is not None:
            object.__setattr__(self, "dtype", check_dtype(self.dtype))

    @property
    def transient(self) -> bool:
        return self.naming == "transient"

    @property
    def is_streamed(self) -> bool:
        """Whether any of it comes through the client, and so cannot be read once that has gone."""
        return bool(self.source.sizes or (self.weights and self.weights.sizes))

    @property
    def brings_no_files(self) -> bool:
        """Whether it is weights alone, which keep the configuration of the version before."""
        names = (self.weights or self.source).files
        return not self.small_files and set(names).isdisjoint(CONFIGURATION)

    @property
    def origin_descriptors(self) -> int:
        """Only these belong to a source's identity."""
        return self.source.count + (self.weights.count if self.weights else 0)

    @property
    def descriptors(self) -> int:
        return self.origin_descriptors + len(self.small_files)


class Find(_Named):
    """The replicas to attach. Waits for a running load and, with `wait`, for a load to begin.

    Only a client that says `shards` is told of a version that is made of them.
    """

    wait: bool = False
    version: int | None = None
    shards: bool = False
    retired: bool = False


class Attach(_Named):
    """With no `version`: the current one, if that is on the device now."""

    version: int | None = None
    gpu_uuid: str | None = None
    label: str = ""
    follow: bool = False
    shard: Shard = WHOLE
    # The version may be one that only a rollback could get, which is then read again.
    retired: bool = False
    # Also send what it takes to publish the replica to another daemon.
    describe: bool = False
    # The daemon may send `Attached` by the plain socket, which is quicker.
    direct: bool = False
    process: Process | None = None


class Resume(_Named):
    """Take a lease again on what this process still holds. Its parts were sent ahead."""

    copy: bytes
    descriptors: int
    label: str = ""
    follow: bool = False
    version: int = 0
    process: Process | None = None


class Sleep(_Named):
    """Hold a lease that keeps the version, but not its memory on the device.

    It replaces the session's lease on that replica, if there is one. To wake, attach the version
    again, and then end this session. `note` says what could not sleep, and why.
    """

    version: int
    gpu_uuid: str | None
    label: str = ""
    follow: bool = False
    note: str = ""
    shard: Shard = WHOLE
    process: Process | None = None


class MakeRoom(Tagged):
    """Set `size` bytes of a GPU that has `free` aside for a CUDA context, until the session ends.

    Idle models are parked, and other processes asked to sleep, for what is lacking.
    """

    gpu_uuid: str
    size: int
    free: int
    process: Process | None = None


class Build(_Named):
    """Wait until `name` is hosted, or until this session is the one that is to publish `rank`."""

    label: str = ""
    rank: int = 0
    # Wait for the turn even if `name` is hosted, to publish its next version.
    again: bool = False
    # "cpu" or a GPU's UUID, if the builder is yet to load the weights there. Idle builds make way.
    tier: str | None = None


class Borrow(_Named):
    """What a new version may reuse. With `update`, it is weights alone, for any code there is."""

    gpu_uuid: str | None
    kind: Kind
    samples: bytes = b""
    update: bool = False
    shard: Shard = WHOLE
    # Of a build: a hash of all its bytes, which is never shown. It opens other users' equal builds.
    proof: bytes = b""


class Reserve(_Named):
    """Room for `size` more bytes on a device that has `total`. The `kept` parts are reused."""

    gpu_uuid: str | None
    size: int
    total: int
    kept: tuple[bytes, ...] = ()
    # What the device has now. Idle builds make way for what is lacking, whatever the budget.
    free: int | None = None


class Publish(_Named):
    """Host segments that the client has filled. The last descriptor holds a Publication."""

    descriptors: int
    label: str = ""
    pin: bool | None = None
    stage: bool = False
    metadata: str = "{}"
    transient: bool = False
    # Another replica follows, and the version appears with the last.
    more: bool = False
    shard: Shard = WHOLE
    # How long to wait for the ranks that other sessions bring.
    timeout: float = GATHER_SECONDS
    # It brings its own code or has none, whatever the current version has.
    own_code: bool = False
    # Of a build: every client loads its own copy first, and then finds this one by its content.
    by_content: bool = False
    # Of a rank: the version that it last published, and how many publishes have failed since.
    after: int = 0
    missed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_metadata(self.metadata)
        if not self.timeout >= 0:
            raise UsageError(f"a timeout must be 0 seconds or more, not {self.timeout}")


class Promote(_Named):
    """With no `version`: the newest staged one."""

    version: int | None = None


class History(_Named):
    """With `wait`, the digests that are being taken are waited for."""

    wait: bool = True


class Rollback(_Named):
    """With no `version`: to the one that the current version replaced."""

    version: int | None = None


class Park(_Named):
    pass


class Show(_Named):
    version: int | None = None
    # Leaves out the other versions, of which clients may hold hundreds.
    current: bool = False


class Unload(_Named):
    force: bool = False
    # A staged version, to be discarded alone.
    version: int | None = None


class Lookup(Tagged):
    """The model that was loaded from one of these paths or addresses. Earlier ones count more."""

    sources: tuple[str, ...]


class List(Tagged):
    pass


class Ps(Tagged):
    pass


class Status(Tagged):
    pass


class Metrics(Tagged):
    pass


RequestBody = (
    Load | Borrow | Reserve | Publish | Build | Promote | Rollback | Park | Unload
    | Find | Attach | Resume | Sleep | MakeRoom
    | Show | History | Lookup | List | Ps | Status | Metrics
)  # fmt: skip


@record
class Header:
    """The part of a request that is the same in every protocol version."""

    protocol: int
    session: bytes
    id: int


@record
class Request(Header):
    body: RequestBody


# Replies, over ZeroMQ.


class Progress(Tagged):
    """The request is still pending. `total` is 0 when there is nothing to count."""

    done: int = 0
    total: int = 0


class Models(Tagged):
    models: tuple[ModelInfo, ...]


class Loaded(Tagged):
    models: tuple[ModelInfo, ...]
    changed: bool


# The first so many bytes of a replica's id stay when the daemon reads the replica again.
LINEAGE_BYTES = 8


class Attached(Tagged):
    """`manifest` is a packed Manifest, which the daemon passes on as its loader wrote it.

    A descriptor comes for each of `parts`. One more is the liveness lock.
    """

    manifest: bytes
    descriptors: int
    copy: bytes
    parts: tuple[bytes, ...]
    version: int
    # With `describe`: a packed Publication, without its manifest.
    publication: bytes = b""


class Resumed(Tagged):
    """May carry a new liveness lock. The client keeps it, and closes the one from `Attached`."""

    descriptors: int


@record
class ConfigurationFile:
    name: str
    contents: bytes


class Lent(Tagged):
    """A descriptor comes for each part. They begin with those of the `current` manifest.

    Weights alone say nothing of a configuration, so they keep this one.
    """

    current: bytes | None
    parts: tuple[Part, ...]
    configuration: tuple[ConfigurationFile, ...] = ()


class Reserved(Tagged):
    pass


class Versions(Tagged):
    versions: tuple[VersionInfo, ...]


class Processes(Tagged):
    processes: tuple[ProcessInfo, ...]


class Exposition(Tagged):
    text: str


class Failure(Tagged):
    code: str
    message: str
    # With the code "not_found": the name has a current version, which is lost.
    lost: bool = False

    @classmethod
    def of(cls, error: WeightHostError) -> "Failure":
        return cls(error.code, str(error), isinstance(error, ModelNotFoundError) and error.lost)

    def error(self) -> WeightHostError:
        if self.code == ModelNotFoundError.code:
            return ModelNotFoundError(self.message, lost=self.lost)
        known = {kind.code: kind for kind in reversed(WeightHostError.__subclasses__())}
        return known.get(self.code, WeightHostError)(self.message)


ReplyBody = (
    Progress | Models | Loaded | Attached | Resumed | Lent | Reserved
    | ModelDetails | DaemonStatus | Versions | Processes | Exposition | Failure
)  # fmt: skip


@record
class Reply:
    id: int
    body: ReplyBody


# Frames, on the plain socket.


class Hello(Tagged):
    session: bytes
    protocols: tuple[int, ...]
    version: str
    features: tuple[str, ...] = ()
    # The client's user as the daemon sees it, which a user namespace hides from the client.
    uid: int = 0
    has_other_users: bool = False


class Descriptors(Tagged):
    """Carries descriptors that belong to the request or reply with this `id`."""

    id: int


class Replaced(Tagged):
    """To a lease that follows: new clients now get another version."""

    # That version, or 0 if it serves only because a later one was lost.
    version: int = 0


class PleaseSleep(Tagged):
    """To a lease that has sent MaySleep: another request needs the memory."""


class Behind(Tagged):
    """From a follower: why it has not updated to the current version."""

    reason: str


class Usage(Tagged):
    """From a client: how much of the model it really shares, and what it keeps private."""

    shared_bytes: int
    unshared: tuple[Unshared, ...] = ()


class MaySleep(Tagged):
    """From a client that sleeps when asked. It is sent again to say that the model was used."""


class Rests(Tagged):
    """From a client that has fallen asleep, or woken, and has kept its lease.

    With `lets_go`, it sends a `Sleep` when it is asked. `note` says what could not sleep, and why.
    """

    asleep: bool
    lets_go: bool = False
    note: str = ""


@record
class Context:
    """What a program's CUDA context and its private memory take of a GPU."""

    gpu_uuid: str
    size: int


@record
class Program:
    """A supervised process. It gives `contexts` up when asked. `uses` grows whenever it is used."""

    process: Process
    asleep: bool = False
    note: str = ""
    contexts: tuple[Context, ...] = ()
    uses: int = 0


class Woke(Tagged):
    """From a client: how long it took to wake."""

    seconds: float


class Present(Tagged):
    """From a process that registers, and again after each change: what its leases do not say."""

    process: Process
    label: str = ""
    role: str = ""
    models: tuple[ModelUse, ...] = ()
    # From a supervisor, which registers in this program's name.
    program: Program | None = None


class Awaits(Tagged):
    """From a registered process: it is to follow these sources, once they have a name."""

    sources: tuple[str, ...]


class TryAgain(Tagged):
    """To a registered process: room, a version, or a name that it awaits may have come."""


Notice = Behind | Usage | MaySleep | Rests | Woke | Present | Awaits
Frame = Hello | Descriptors | Attached | Replaced | PleaseSleep | TryAgain | Notice | Failure

HEADER: Codec[Header] = Codec(Header)
REQUEST: Codec[Request] = Codec(Request)
REPLY: Codec[Reply] = Codec(Reply)
FRAME: Codec[Frame] = Codec(Frame)
