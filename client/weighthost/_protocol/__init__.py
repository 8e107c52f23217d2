"""The wire protocol, as docs/protocol.md describes it. No I/O and no torch.

Every message is a `record`: a frozen dataclass, checked when it is made. A `Codec` turns records
into msgpack and back, guided by their annotations, so nothing past it handles bare dicts.
`messages` has the requests, replies and frames, and this file the limits that both sides keep to.
"""

# Versions that this release speaks. A new optional field or message type needs no new one.
VERSIONS = (1,)

# A daemon of these releases would ignore fields that this client relies on.
OUTDATED_DAEMONS = ("0.1.0",)

# Part of the greeting, and never changed. A client of 0.1.0 sends only what the greeting lists.
FEATURES = (
    "builds",
    "key",
    "notices",
    "rollouts",
    "shards",
    "sleep",
    "small_files",
    "streams",
    "transfers",
)

# A publisher's metadata, as JSON. It is kept for every version in a name's history.
MAX_METADATA_BYTES = 4096

# A request is a name and a few options: anything near this size is a mistake.
MAX_REQUEST_BYTES = 64 * 1024

# The kernel's SCM_MAX_FD: what one message on a Unix socket can carry.
MAX_DESCRIPTORS_PER_FRAME = 253

# The daemon reports on a pending request this often, so that silence means trouble.
HEARTBEAT_SECONDS = 2.0

# Shards of one source. The largest public models have under 200, and the names must fit a request.
MAX_FILES = 500

# A header, an index or a pickle is parsed whole. This much takes a second, and holds MAX_TENSORS.
MAX_HEADER_BYTES = 64 << 20

# Of one file. Every client gets these, whole.
MAX_CONFIGURATION_BYTES = 16 << 20

# The largest public mixtures of experts have about 140,000.
MAX_TENSORS = 250_000
