"""The messages between a client and the daemon."""

from weighthost._protocol.codec import Codec
from weighthost._protocol.loading import Load as Load
from weighthost._protocol.loading import Origin as Origin
from weighthost._protocol.manifest import Kind, Part
from weighthost._protocol.names import check_metadata, check_name
from weighthost._protocol.record import message, record
from weighthost._protocol.reports import (
    DaemonStatus,
    ModelDetails,
    ModelInfo,
    Unshared,
    VersionInfo,
)
from weighthost._protocol.shards import GATHER_SECONDS, WHOLE, Shard
from weighthost.errors import ModelNotFoundError, UsageError, WeightHostError

# Requests, over ZeroMQ.


@record
class _Named:
    name: str

    def __post_init__(self) -> None:
        check_name(self.name)


@message("Find")
class Find(_Named):
    """The replicas to attach. Waits for a running load and, with `wait`, for a load to begin.

    Only a client that says `shards` is told of a version that is made of them.
    """

    wait: bool = False
    version: int | None = None
    shards: bool = False
    retired: bool = False


@message("Attach")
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


@message("Resume")
class Resume(_Named):
    """Take a lease again on what this process still holds. Its parts were sent ahead."""

    copy: bytes
    descriptors: int
    label: str = ""
    follow: bool = False
    version: int = 0


@message("Sleep")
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


@message("MakeRoom")
class MakeRoom:
    """Set `size` bytes of a GPU that has `free` aside for a CUDA context, until the session ends.

    Idle models are parked, and idle clients asked to sleep, for what is lacking.
    """

    gpu_uuid: str
    size: int
    free: int


@message("Build")
class Build(_Named):
    """Wait until `name` is hosted, or until this session is the one that is to publish `rank`."""

    label: str = ""
    rank: int = 0
    # Wait for the turn even if `name` is hosted, to publish its next version.
    again: bool = False


@message("Borrow")
class Borrow(_Named):
    """What a new version may reuse. With `update`, it is weights alone, for any code there is."""

    gpu_uuid: str | None
    kind: Kind
    samples: bytes = b""
    update: bool = False
    shard: Shard = WHOLE


@message("Reserve")
class Reserve(_Named):
    """Room for `size` more bytes on a device that has `total`. The `kept` parts are reused."""

    gpu_uuid: str | None
    size: int
    total: int
    kept: tuple[bytes, ...] = ()


@message("Publish")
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

    def __post_init__(self) -> None:
        super().__post_init__()
        check_metadata(self.metadata)
        if not self.timeout >= 0:
            raise UsageError(f"a timeout must be 0 seconds or more, not {self.timeout}")


@message("Promote")
class Promote(_Named):
    """With no `version`: the newest staged one."""

    version: int | None = None


@message("History")
class History(_Named):
    """With `wait`, the digests that are being taken are waited for."""

    wait: bool = True


@message("Rollback")
class Rollback(_Named):
    """With no `version`: to the one that the current version replaced."""

    version: int | None = None


@message("Park")
class Park(_Named):
    pass


@message("Show")
class Show(_Named):
    version: int | None = None
    # Leaves out the other versions, of which clients may hold hundreds.
    current: bool = False


@message("Unload")
class Unload(_Named):
    force: bool = False
    # A staged version, to be discarded alone.
    version: int | None = None


@message("List")
class List:
    pass


@message("Status")
class Status:
    pass


@message("Metrics")
class Metrics:
    pass


RequestBody = (
    Load | Borrow | Reserve | Publish | Build | Promote | Rollback | Park | Unload
    | Find | Attach | Resume | Sleep | MakeRoom | Show | History | List | Status | Metrics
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


@message("Progress")
class Progress:
    """The request is still pending. `total` is 0 when there is nothing to count."""

    done: int = 0
    total: int = 0


@message("Models")
class Models:
    models: tuple[ModelInfo, ...]


@message("Loaded")
class Loaded:
    models: tuple[ModelInfo, ...]
    changed: bool


# The first so many bytes of a replica's id stay when the daemon reads the replica again.
LINEAGE_BYTES = 8


@message("Attached")
class Attached:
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


@message("Resumed")
class Resumed:
    """May carry a new liveness lock. The client keeps it, and closes the one from `Attached`."""

    descriptors: int


@record
class ConfigurationFile:
    name: str
    contents: bytes


@message("Lent")
class Lent:
    """A descriptor comes for each part. They begin with those of the `current` manifest.

    Weights alone say nothing of a configuration, so they keep this one.
    """

    current: bytes | None
    parts: tuple[Part, ...]
    configuration: tuple[ConfigurationFile, ...] = ()


@message("Reserved")
class Reserved:
    pass


@message("Versions")
class Versions:
    versions: tuple[VersionInfo, ...]


@message("Exposition")
class Exposition:
    text: str


@message("Failure")
class Failure:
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
    | ModelDetails | DaemonStatus | Versions | Exposition | Failure
)  # fmt: skip


@record
class Reply:
    id: int
    body: ReplyBody


# Frames, on the plain socket.


@message("Hello")
class Hello:
    session: bytes
    protocols: tuple[int, ...]
    version: str
    features: tuple[str, ...] = ()


@message("Descriptors")
class Descriptors:
    """Carries descriptors that belong to the request or reply with this `id`."""

    id: int


@message("Replaced")
class Replaced:
    """To a lease that follows: new clients now get another version."""


@message("PleaseSleep")
class PleaseSleep:
    """To a lease that has sent MaySleep: another request needs the memory."""


@message("Behind")
class Behind:
    """From a follower: why it has not updated to the current version."""

    reason: str


@message("Usage")
class Usage:
    """From a client: how much of the model it really shares, and what it keeps private."""

    shared_bytes: int
    unshared: tuple[Unshared, ...] = ()


@message("MaySleep")
class MaySleep:
    """From a client that sleeps when asked. It is sent again to say that the model was used."""


@message("Woke")
class Woke:
    """From a client: how long it took to wake."""

    seconds: float


Notice = Behind | Usage | MaySleep | Woke
Frame = Hello | Descriptors | Replaced | PleaseSleep | Notice | Failure

HEADER: Codec[Header] = Codec(Header)
REQUEST: Codec[Request] = Codec(Request)
REPLY: Codec[Reply] = Codec(Reply)
FRAME: Codec[Frame] = Codec(Frame)
