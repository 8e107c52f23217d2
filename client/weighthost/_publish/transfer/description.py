"""What a receiver is told of a version, and how a part is cut into chunks. No I/O."""

from collections.abc import Iterable

from weighthost._protocol.codec import Codec
from weighthost._protocol.manifest import Manifest, Publication, read_and_keep_manifest
from weighthost._protocol.record import record
from weighthost._protocol.shards import Shard
from weighthost._segments.layout import ALIGNMENT
from weighthost._segments.spans import Mapped

# Large enough that a message's own cost vanishes, small enough to be passed on while more arrive.
CHUNK_BYTES = 16 << 20

# A start and an end in a part.
Span = tuple[int, int]


@record
class Chunk:
    """What is moved at once. Between its `spans` lies padding, which no digest covers."""

    part: int
    spans: tuple[Span, ...]

    @property
    def offset(self) -> int:
        return self.spans[0][0]

    @property
    def size(self) -> int:
        return self.spans[-1][1] - self.offset

    def spans_in(self, memory: Mapped) -> list[Mapped]:
        return [memory.part(start, end - start) for start, end in self.spans]


@record
class ShardDescription:
    """A shard, or a whole version. `devices` are where the source has it, in its numbering."""

    shard: Shard
    devices: tuple[str, ...]
    publication: Publication
    chunks: tuple[tuple[Chunk, ...], ...]  # For each part.

    @property
    def manifest(self) -> Manifest:
        return read_and_keep_manifest(self.publication.manifest)


@record
class Description:
    name: str
    version: int
    source: str
    metadata: str
    pinned: bool
    shards: tuple[ShardDescription, ...]


DESCRIPTION: Codec[Description] = Codec(Description)


def cut(part: int, spans: Iterable[Span], limit: int = CHUNK_BYTES) -> tuple[Chunk, ...]:
    """No chunk crosses a multiple of `limit`, or a gap in which a tensor could lie."""
    groups: list[list[Span]] = []
    for start, end in sorted(spans):
        if groups:  # Spans may overlap.
            start = max(start, groups[-1][-1][1])
        while start < end:
            stop = min(end, (start // limit + 1) * limit)
            last = groups[-1][-1] if groups else None
            if not (last and start - last[1] < ALIGNMENT and last[0] // limit == start // limit):
                groups.append([])
            groups[-1].append((start, stop))
            start = stop
    return tuple(Chunk(part, tuple(group)) for group in groups)


def size_of(chunks: Iterable[Chunk]) -> int:
    return sum(chunk.size for chunk in chunks)
