"""The request to load a source."""

from typing import Literal

from weighthost._protocol.names import check_device, check_dtype, check_metadata, check_name
from weighthost._protocol.record import message, record

# The files that the daemon also keeps in its records, and lends to a name's next version.
CONFIGURATION = ("config.json", "generation_config.json")

# A model's small files, together. The largest public tokenizers take about 40 MiB.
MAX_SMALL_BYTES = 64 << 20
MAX_SMALL_FILES = 128


@record
class Origin:
    """A source whose file descriptors were sent ahead. `path` is only ever displayed.

    `files` names the open files, the main one first, unless the source is a single file. `notes`
    tell the user which files were passed over.

    With `sizes`, the source is streamed: each of its file descriptors is a socket, on which the
    client answers requests for ranges. There is a size for each file, and then for each small file.
    """

    path: str
    files: tuple[str, ...] = ()
    fingerprint: bytes = b""
    commit: str | None = None
    notes: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return len(self.files) or 1


@message("Load")
class Load:
    """`naming` says where `name` came from: the person's "explicit" choice may replace another
    source, a "default" may not, and a "transient" one is a prefix for the daemon to complete.

    `small_files` are the paths, in the model's folder, of its tokenizer and the like. Their file
    descriptors follow those of the origins. The first release's client has not `looked` for any.
    """

    name: str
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

    def __post_init__(self) -> None:
        check_name(self.name)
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
