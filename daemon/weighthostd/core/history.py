"""What each version of each name was, also after its weights have gone. No I/O."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from weighthost._common import render

# Of one name, beside the versions that are still held. A trainer may publish thousands.
MAX_REMEMBERED = 100

# Stands for the user, in the history of a configured model.
CONFIGURATION = "(configuration)"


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
