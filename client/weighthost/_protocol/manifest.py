"""The manifest: all that a client needs to run one version of a model on one device.

A `descriptor` is an index into the descriptors that travel with the manifest.
"""

import functools
import struct
from typing import Literal

from weighthost._protocol.codec import Codec
from weighthost._protocol.record import record
from weighthost._protocol.reports import Unshared

# How a runner comes to use shared weights; docs/design.md compares them.
Route = Literal["weightless", "patched", "constructor", "swapped", "private", "exported"]
Kind = Literal["vmm", "ipc", "memfd"]

PART_ID_BYTES = 16

# An entry of a Part's `samples`: a storage's prefix hash, and its offset.
HASH_BYTES = 8
HASH_ENTRY = struct.Struct(f"<{HASH_BYTES}sQ")


@record
class Segment:
    kind: Kind
    size: int
    descriptor: int
    handle: bytes = b""


@record
class Tensor:
    """A strided view of the `nbytes` that begin at `offset` in a segment."""

    name: str
    segment: int
    offset: int
    nbytes: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage_offset: int = 0


@record
class OperatorUse:
    """A constant is handed to this operator. `argument` is None where it is not known."""

    operator: str
    argument: str | None


@record
class Constant:
    """Which tensor the runner knows as `key`, and whether it must be a private copy."""

    key: str
    tensor: int
    private: bool = False
    uses: tuple[OperatorUse, ...] = ()


@record
class File:
    """A small file: a runner's kernel or custom operators' calls, or a model's configuration."""

    name: str
    descriptor: int
    offset: int
    size: int


@record
class Target:
    """What a package's code was compiled for. A field is empty where it does not say."""

    device: str
    machine: str = ""
    cpu_features: tuple[str, ...] = ()
    capability: tuple[int, int] | None = None
    # Finished kernels run on one generation of GPUs only.
    has_cubins: bool = False


@record
class Runner:
    """Two runners with the same `code`, unless that is empty, compute the same."""

    model_name: str
    route: Route
    library_name: str
    descriptor: int
    files: tuple[File, ...] = ()
    constants: tuple[Constant, ...] = ()
    folded: tuple[str, ...] = ()
    code: bytes = b""
    target: Target | None = None


@record
class Manifest:
    gpu_uuid: str | None
    segments: tuple[Segment, ...]
    tensors: tuple[Tensor, ...]
    runners: tuple[Runner, ...] = ()
    files: tuple[File, ...] = ()


@record
class Part:
    """What one of a manifest's descriptors holds: a segment, or a "file" of code or settings.

    The `id` is random, and the same in every model that has this part. `samples` are the
    prefix hashes of what a segment holds, as `_segments.layout` packs them.
    """

    id: bytes
    kind: Literal["vmm", "ipc", "memfd", "file"]
    size: int
    samples: bytes = b""


@record
class Publication:
    """The last three are what a loader said of a package, for one that brings its own code."""

    manifest: bytes
    parts: tuple[Part, ...]
    unshared: tuple[Unshared, ...] = ()
    notes: tuple[str, ...] = ()
    private_bytes: int = 0


def used_bytes(manifest: Manifest, parts: int) -> tuple[int, ...]:
    """How much of each part the tensors take."""
    used = [0] * parts
    for segment, _, size in {(each.segment, each.offset, each.nbytes) for each in manifest.tensors}:
        used[manifest.segments[segment].descriptor] += size
    return tuple(used)


MANIFEST: Codec[Manifest] = Codec(Manifest)
PUBLICATION: Codec[Publication] = Codec(Publication)

SMALL_MANIFEST_BYTES = 256 << 10
_read_small = functools.lru_cache(maxsize=4)(MANIFEST.unpack)


def read_manifest(packed: bytes) -> Manifest:
    """The same one comes again and again, and takes longer than a swap. A large one is not kept."""
    return _read_small(packed) if len(packed) < SMALL_MANIFEST_BYTES else MANIFEST.unpack(packed)


# For a writer of versions, which would otherwise read a large one again at each of them.
read_and_keep_manifest = functools.lru_cache(maxsize=1)(read_manifest)
