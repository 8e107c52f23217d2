"""What each version of each name was, also after its weights have gone. No I/O."""

import hashlib
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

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

    def matches(self, digests: Sequence[bytes], *, inherits_files: bool) -> bool:
        return digests[0] == self.digest and (inherits_files or digests[1] == self.files_digest)


def digest_of_files(files: Iterable[tuple[str, bytes | bytearray]]) -> bytes:
    """Of the configuration and the small files, which a version may inherit from another."""
    facts = sorted((name, hashlib.sha256(data).digest()) for name, data in files)
    return hashlib.sha256(ascii(facts).encode()).digest() if facts else b""


class History:
    def __init__(self) -> None:
        self._versions: dict[str, dict[int, Version]] = {}

    def of(self, name: str) -> list[Version]:
        """The oldest come first."""
        return list(self._versions.get(name, {}).values())

    def get(self, name: str, number: int) -> Version:
        return self._versions[name][number]

    def add(self, name: str, versions: Iterable[Version]) -> None:
        """A version that is known already stays as it is."""
        for version in versions:
            self._versions.setdefault(name, {}).setdefault(version.number, version)

    def trim(self, name: str, held: Container[int]) -> None:
        versions = self._versions.get(name, {})
        for number in [number for number in versions if number not in held][:-MAX_REMEMBERED]:
            del versions[number]

    def forget(self, name: str) -> None:
        self._versions.pop(name, None)
