"""What a source is made of, as a request to load it says."""

from weighthost._protocol.record import record

# The files that the daemon also keeps in its records, and lends to a name's next version.
CONFIGURATION = ("config.json", "generation_config.json")

# A model's small files, together. The largest public tokenizers take about 40 MiB.
MAX_SMALL_BYTES = 64 << 20
MAX_SMALL_FILES = 128

# A torchao folder keeps each weights file's header as a small file, whose name ends so.
HEADER = ".safetensors-header"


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
    # Where `path` leads, if it has a symbolic link in it.
    target: str | None = None

    @property
    def count(self) -> int:
        return len(self.files) or 1
