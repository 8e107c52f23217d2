"""The prefix hashes of a source's storages, which say what is worth comparing."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from weighthost._segments.copier import STREAM_THREADS
from weighthost._segments.hashing import PREFIX_BYTES, prefix_hash
from weighthost._segments.layout import Plan
from weighthost._segments.spans import Bytes, Mapped, read
from weighthostd.loader.contents import Contents, Storage


def _hash(source: Bytes) -> bytes:
    return prefix_hash(source.size, read(source.part(0, min(source.size, PREFIX_BYTES))))


class Hashes(Mapping[Storage, bytes]):
    """Each storage's prefix hash.

    Each read of a `streamed` source is a request, so most of its hashes are taken after the copy.
    """

    def __init__(self, contents: Contents, *, streamed: bool) -> None:
        self._storages = [s for s in dict.fromkeys(v.storage for v in contents.views) if s.size]
        self._known: dict[Storage, bytes] = {}
        self._at_once = 1
        if not streamed:
            self._read(self._storages)

    def __iter__(self) -> Iterator[Storage]:
        return iter(self._storages)

    def __len__(self) -> int:
        return len(self._storages)

    def __getitem__(self, storage: Storage) -> bytes:
        if known := self._known.get(storage):
            return known
        # Ever more at once: a comparison mostly ends at its first storage, or needs them all.
        after = self._storages[self._storages.index(storage) :]
        self._fetch([each for each in after if each not in self._known][: self._at_once])
        self._at_once *= 2
        return self._known[storage]

    def _read(self, storages: Sequence[Storage]) -> None:
        for each in storages:
            self._known[each] = _hash(each.span)

    def _fetch(self, storages: Sequence[Storage]) -> None:
        # Neighbours go to one thread, since they may share a block.
        step = -(-len(storages) // STREAM_THREADS)
        shares = (storages[at : at + step] for at in range(0, len(storages), step))
        with ThreadPoolExecutor(STREAM_THREADS) as pool:
            list(pool.map(self._read, shares))

    def sample(self) -> dict[Storage, bytes]:
        """Enough to find out whether anything hosted is alike: all, or a few, evenly spread."""
        if self._storages and not self._known:
            ends = list(itertools.accumulate(each.size for each in self._storages))
            marks = range(0, ends[-1], -(-ends[-1] // STREAM_THREADS))
            chosen = dict.fromkeys(self._storages[bisect.bisect(ends, mark)] for mark in marks)
            self._fetch(list(chosen))
        return dict(self._known)

    def complete_from(self, plan: Plan[Storage], segment: Mapped) -> None:
        for storage, offset in plan.storages.items():
            if storage.size and storage not in self._known:
                self._known[storage] = _hash(segment.part(offset, storage.size))
