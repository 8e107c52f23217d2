"""Every part that the daemon holds, and the users of each. No I/O."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from weighthost._protocol.manifest import HASH_ENTRY, Part
from weighthost._protocol.names import CPU

# The memory tier of a GPU's segment while its bytes are in host memory.
PARKED = "parked"


@dataclass(eq=False)
class PoolEntry:
    part: Part
    gpu_uuid: str | None
    fd: int
    parked: bool = False
    # That of the build which brought this part. Whoever has it holds all the part's bytes already.
    proof: bytes = b""
    users: set[object] = field(default_factory=set)
    arrival: int = field(default_factory=itertools.count().__next__)

    @property
    def hashes(self) -> set[bytes]:
        return {prefix_hash for prefix_hash, _ in HASH_ENTRY.iter_unpack(self.part.samples)}

    @property
    def home(self) -> str | None:
        """The part's memory tier when it is not parked. A file has none."""
        if self.part.kind == "file":
            return None
        return CPU if self.part.kind == "memfd" else self.gpu_uuid

    @property
    def tier(self) -> str | None:
        return PARKED if self.parked else self.home


class Pool(dict[bytes, PoolEntry]):
    """The parts by id. `on_free` closes the descriptor of each that has lost its last user."""

    def __init__(self, on_free: Callable[[PoolEntry], None]) -> None:
        self._on_free = on_free
        self._by_user: dict[object, dict[bytes, PoolEntry]] = {}
        self._by_hash: dict[bytes, list[PoolEntry]] = {}
        self.usage: Counter[str | None] = Counter()

    def of(self, user: object) -> list[PoolEntry]:
        return list(self._by_user.get(user, {}).values())

    def with_any(self, hashes: Iterable[bytes]) -> list[PoolEntry]:
        """The segments that may hold one of these tensors, oldest first."""
        found = {entry for prefix_hash in hashes for entry in self._by_hash.get(prefix_hash, ())}
        return sorted(found, key=lambda entry: entry.arrival)

    def add(self, entry: PoolEntry) -> None:
        """Take over a new part. The caller goes on to `hold` it."""
        self[entry.part.id] = entry
        self.usage[entry.tier] += entry.part.size
        for prefix_hash in entry.hashes:
            self._by_hash.setdefault(prefix_hash, []).append(entry)

    def hold(self, user: object, ids: Iterable[bytes]) -> None:
        """Add `user` to each of these parts that is in the pool."""
        for entry in filter(None, map(self.get, ids)):
            entry.users.add(user)
            self._by_user.setdefault(user, {})[entry.part.id] = entry

    def release(self, user: object, *, but: Iterable[bytes] = ()) -> None:
        mine = self._by_user.get(user, {})
        for id in mine.keys() - set(but):
            entry = mine.pop(id)
            entry.users.remove(user)
            if not entry.users:
                del self[id]
                self.usage[entry.tier] -= entry.part.size
                for prefix_hash in entry.hashes:
                    self._by_hash[prefix_hash].remove(entry)
                    if not self._by_hash[prefix_hash]:
                        del self._by_hash[prefix_hash]
                self._on_free(entry)
        if not mine:
            self._by_user.pop(user, None)

    def move(self, entry: PoolEntry, fd: int) -> PoolEntry:
        """Park or unpark the entry, and return it as it was. `fd` is the new copy of its bytes."""
        before = PoolEntry(entry.part, entry.gpu_uuid, entry.fd, entry.parked)
        entry.fd, entry.parked = fd, not entry.parked
        self.usage[before.tier] -= entry.part.size
        self.usage[entry.tier] += entry.part.size
        return before
