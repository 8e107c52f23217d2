"""The prefix hashes of a source's storages, which say what is worth comparing."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from weighthost._segments.copier import STREAM_THREADS
from weighthost._segments.hashing import PREFIX_BYTES, prefix_hash
from weighthost._segments.spans import Bytes, read
from weighthostd.loader import streams
from weighthostd.loader.contents import Contents, Storage

# Bytes, and their offset in a segment.
Placed = tuple[int, Bytes]


def _read_hashes(storages: Sequence[Storage]) -> list[tuple[Storage, bytes]]:
    return [
        (each, prefix_hash(each.size, read(each.span.part(0, min(each.size, PREFIX_BYTES)))))
        for each in storages
    ]


class Hashes(Mapping[Storage, bytes]):
    """Each storage's prefix hash. From a file on a disk, all are read at the first need."""

    def __init__(self, contents: Contents) -> None:
        self._storages = [s for s in dict.fromkeys(v.storage for v in contents.views) if s.size]
        self._known: dict[Storage, bytes] = {}

    def __iter__(self) -> Iterator[Storage]:
        return iter(self._storages)

    def __len__(self) -> int:
        return len(self._storages)

    def __getitem__(self, storage: Storage) -> bytes:
        known = self._known.get(storage)  # Once, since a Storage is slow to hash.
        if known is None:
            self._find(storage)
            return self._known[storage]
        return known

    def _find(self, storage: Storage) -> None:
        self._known.update(_read_hashes(self._storages))

    def sample(self) -> Mapping[Storage, bytes]:
        """Enough to find out whether anything hosted is alike."""
        return self

    def to_copy(self, storages: Mapping[Storage, int]) -> Iterable[Placed]:
        """What to copy into a segment that has these storages at these offsets."""
        return ((offset, storage.span) for storage, offset in storages.items())


class StreamedHashes(Hashes):
    """For a streamed source. Each read is a request, so most hashes are taken during the copy."""

    _at_once = 1

    def _find(self, storage: Storage) -> None:
        """Ever more at once: a comparison mostly ends at its first storage, or needs them all."""
        after = self._storages[self._storages.index(storage) :]
        unknown = (each for each in after if each not in self._known)
        self._fetch(list(itertools.islice(unknown, self._at_once)))
        self._at_once *= 2

    def _fetch(self, storages: Sequence[Storage]) -> None:
        # Neighbours go to one thread, since they may share a block.
        step = -(-len(storages) // STREAM_THREADS) or 1
        shares = (storages[at : at + step] for at in range(0, len(storages), step))
        with ThreadPoolExecutor(STREAM_THREADS) as pool:
            self._known.update(itertools.chain(*pool.map(_read_hashes, shares)))

    def sample(self) -> Mapping[Storage, bytes]:
        """A few storages' hashes, evenly spread over the source's bytes."""
        ends = list(itertools.accumulate(each.size for each in self._storages))
        marks = range(0, ends[-1], -(-ends[-1] // STREAM_THREADS)) if ends else ()
        chosen = dict.fromkeys(self._storages[bisect.bisect(ends, mark)] for mark in marks)
        self._fetch([each for each in chosen if each not in self._known])
        return {each: self._known[each] for each in chosen}

    def to_copy(self, storages: Mapping[Storage, int]) -> Iterable[Placed]:
        """Neighbours in both the file and the segment are joined, for fewer and larger requests."""
        runs: list[tuple[int, Bytes, list[tuple[int, Storage]]]] = []
        for storage, offset in storages.items():
            if not storage.size:
                continue
            start, before, inside = runs[-1] if runs else (-1, storage.span, [])
            follows = inside and start + before.size == offset
            if follows and (both := streams.joined(before, storage.span)):
                inside.append((before.size, storage))
                runs[-1] = start, both, inside
            else:
                runs.append((offset, storage.span, [(0, storage)]))
        return ((start, _Hashing(span, 0, inside, self._known)) for start, span, inside in runs)


@dataclass(frozen=True, eq=False)
class _Hashing:
    """Part of a run of storages, from `offset`. Reading it notes the hashes that come by."""

    source: Bytes
    offset: int
    starts: Sequence[tuple[int, Storage]]
    known: dict[Storage, bytes]

    @property
    def size(self) -> int:
        return self.source.size

    def part(self, offset: int, size: int) -> Bytes:
        source = self.source.part(offset, size)
        return dataclasses.replace(self, source=source, offset=self.offset + offset)

    def read_into(self, buffer: memoryview) -> None:
        self.source.read_into(buffer)
        first, last = (
            bisect.bisect_left(self.starts, self.offset + at, key=lambda start: start[0])
            for at in (0, self.size)
        )
        for start, storage in self.starts[first:last]:
            at = start - self.offset
            end = at + min(storage.size, PREFIX_BYTES)
            if end <= self.size:
                self.known[storage] = prefix_hash(storage.size, bytes(buffer[at:end]))
