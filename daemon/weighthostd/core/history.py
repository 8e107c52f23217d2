"""What each version of each name was, also after its weights have gone. No I/O."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from weighthost._common import render

# A name's loads, and its publishes, beside its first version and those that are still held.
MAX_REMEMBERED = 100

# Stands for the user, in the history of a configured model.
CONFIGURATION = "(configuration)"


@dataclass(frozen=True)
class Change:
    """A promotion, a rollback or an unload of a version. `replaced` was current before it."""

    action: str
    time: float
    user: str
    replaced: int = 0


@dataclass(kw_only=True)
class Version:
    """Stored in the daemon's records. The digests are empty until they have been taken."""

    number: int = 0
    source: str
    files: tuple[str, ...] = ()
    commit: str | None = None
    time: float | None = None
    user: str | None = None
    metadata: str = "{}"
    was_staged: bool = False
    replaced: int = 0
    digest: bytes = b""
    files_digest: bytes = b""
    by_content: bool = False
    # Where `source` leads, if it has a symbolic link in it.
    target: str | None = None
    # What the name's next file is converted to.
    dtype: str | None = None
    # Which part of the name's next file is taken, if the file has it.
    key: str | None = None
    # The first few tensors in which the digest's pass has seen NaN.
    nan: str | None = None
    changes: tuple[Change, ...] = ()

    def note(self, action: str, time: float, user: str, replaced: int = 0) -> None:
        change = Change(action, time, user, replaced)
        self.changes = (*self.changes, change)[-MAX_REMEMBERED:]

    @property
    def is_published(self) -> bool:
        return self.source.startswith("published by ")

    @property
    def checkpoint(self) -> str | None:
        """What the publisher of a build says it loaded."""
        source = json.loads(self.metadata).get("source")
        return render.plain(source) if isinstance(source, str) else None

    def matches(self, digests: Sequence[bytes], *, inherits_files: bool) -> bool:
        return digests[0] == self.digest and (inherits_files or digests[1] == self.files_digest)


def digest_of_files(files: Iterable[tuple[str, bytes | bytearray]]) -> bytes:
    """Of the configuration and the small files, which a version may inherit from another."""
    facts = sorted((name, hashlib.sha256(data).digest()) for name, data in files)
    return hashlib.sha256(ascii(facts).encode()).digest() if facts else b""
