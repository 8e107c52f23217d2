"""The messages between the daemon and its own subprocesses, the loaders and the holders.

Both ends are of one release, so any of these may change, except for what a docstring calls stored.
"""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Literal

from weighthost._protocol import messages
from weighthost._protocol.manifest import Part
from weighthost._protocol.messages import Tagged
from weighthost._protocol.reports import RunnerInfo, Unshared
from weighthost._protocol.shards import WHOLE, Shard

# Inside LoadResult, `bytes` is a field.
PartId = bytes

# For a context that has not been measured. A loader's takes 254 MiB of an H100.
ASSUMED_CONTEXT_BYTES = 512 << 20


class Job(Tagged):
    """A load. Every job's descriptors are sent ahead.

    If it names no device, it goes where the name's `current` version is, or else to `default`.
    With `update`, weights alone keep that version's code.
    """

    request: messages.Load
    default: str
    current: tuple[str, ...] = ()
    update: bool = True


@dataclass(frozen=True)
class Preload:
    source: str
    weights: str | None = None
    dtype: str | None = None
    devices: tuple[str, ...] = ()
    handles: Literal["vmm", "ipc"] | None = None
    pin: bool | None = None
    key: str | None = None
    variant: str | None = None
    subfolder: str | None = None

    @property
    def identity(self) -> bytes:
        """Stored, to tell after a restart whether the entry is for other weights."""
        values = dataclasses.asdict(dataclasses.replace(self, pin=None))
        given = {name: value for name, value in values.items() if value}
        return hashlib.blake2b(repr(given).encode(), digest_size=16).digest()


class Fetch(Tagged):
    """Open or download a configured model. `Done` has a Load, whose files were sent ahead."""

    name: str
    preload: Preload


class Exchange(Tagged):
    """Park the segments `out`, and meanwhile unpark `back`. Their descriptors come in that order.

    Unparking may take `room` bytes of the GPU, and whatever parking has freed. `Done` carries the
    unparked segments. First of all, the loader unmaps the host copies of the parts in `unpin`.
    With `in_turns` it leaves the bus to others now and then, as a waking process needs.
    """

    name: str
    gpu_uuid: str | None
    out: tuple[Part, ...] = ()
    back: tuple[Part, ...] = ()
    room: int = 0
    unpin: tuple[bytes, ...] = ()
    in_turns: bool = False


class Digest(Tagged):
    gpu_uuid: str | None
    parts: tuple[Part, ...]


class DigestContent(Tagged):
    """Take two digests from a version's parts: of its tensors and code, and of its files."""

    manifest: bytes
    parts: tuple[Part, ...]
    background: bool


class DigestSource(Tagged):
    """Take the two digests that a version made of these files would have."""

    request: messages.Load


class Save(Tagged):
    """Write each part to a file in `folder`, and sync it. `Done` has the parts' digests."""

    folder: str
    gpu_uuid: str | None
    parts: tuple[Part, ...]


class Restore(Tagged):
    """Make parts of the files that Save wrote, if those still have these digests."""

    name: str
    folder: str
    gpu_uuid: str | None
    parts: tuple[Part, ...]
    digests: tuple[bytes, ...]


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    """One device's replica is complete. This is also a part of the daemon's stored records.

    Its `parts`' descriptors were sent ahead, and `used` is how much of each its tensors take.
    `configuration` repeats the manifest's files, for when the parts have been let go. `starts` is a
    digest of the sorted prefix hashes of its source, which reading again must give too.
    """

    TAG = "LoadResult"

    device: str
    device_bytes: int
    gpu_uuid: str | None
    handles: str
    manifest: bytes
    starts: bytes = b""
    parts: tuple[Part, ...]
    used: tuple[int, ...]
    bytes: int
    shared_bytes: int
    private_bytes: int = 0
    tensors: int
    segments: int
    keeps_code: bool = False
    runners: tuple[RunnerInfo, ...] = ()
    unshared: tuple[Unshared, ...] = ()
    notes: tuple[str, ...] = ()
    configuration: tuple[messages.ConfigurationFile, ...] = ()
    shard: Shard = WHOLE
    key: str | None = None

    @property
    def file_ids(self) -> list[PartId]:
        """The parts that hold code, a configuration or small files."""
        return [part.id for part in self.parts if part.kind == "file"]

    def shares_code_with(self, other: "LoadResult") -> bool:
        """For packages. Their versions share files only by keeping their code."""
        return not set(self.file_ids).isdisjoint(other.file_ids)


class Parked(Tagged):
    """The memfd of `out[index]` was sent ahead. `Reserved` answers once the segment is freed."""

    index: int


class Done(Tagged):
    """The end of any job, with a digest job's `digests` or a Fetch's `request`."""

    digests: tuple[bytes, ...] = ()
    request: messages.Load | None = None
    # Of DigestContent: the tensors in which it has seen NaN.
    nan: tuple[str, ...] = ()


class Idle(Tagged):
    """The loader stays for another job. Its CUDA contexts take `context_bytes` of these GPUs."""

    gpu_uuids: tuple[str, ...]
    context_bytes: tuple[int, ...]


class Ping(Tagged):
    """An idle loader sends this back, so that no job goes to a loader that is dying."""


class Allocate(Tagged):
    """A loader wants an ipc segment from this GPU's holder."""

    gpu_uuid: str
    size: int


class Allocated(Tagged):
    token: bytes


Work = Job | Fetch | Exchange | Digest | DigestContent | DigestSource | Save | Restore
Message = (
    Work | LoadResult | Parked | Done | Idle | Ping | Allocate | Allocated
    | messages.Progress | messages.Descriptors | messages.Failure
    | messages.Borrow | messages.Lent | messages.Reserve | messages.Reserved
)  # fmt: skip
