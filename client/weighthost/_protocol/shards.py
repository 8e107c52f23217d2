"""Which part of a version a replica holds, where no replica holds all of it."""

from weighthost._protocol.record import record
from weighthost.errors import UsageError

# All of a version's shards are on one machine, and each has a row in every listing.
MAX_RANKS = 256
MAX_PIECES = 64

# How long a rank that has brought its shard waits for the others. NCCL's collectives wait as long.
GATHER_SECONDS = 600.0


@record
class Shard:
    """A `rank` is a process of a group. Its module has one `piece` for each device."""

    rank: int = 0
    world_size: int = 1
    piece: int = 0
    pieces: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.world_size <= MAX_RANKS:
            raise UsageError(f"world_size must be from 1 to {MAX_RANKS}, not {self.world_size}")
        if not 0 <= self.rank < self.world_size:
            raise UsageError(
                f"with world_size={self.world_size}, rank must be from 0 to "
                f"{self.world_size - 1}, not {self.rank}"
            )
        if not 0 <= self.piece < self.pieces <= MAX_PIECES:
            raise UsageError(
                f"there is no piece {self.piece} of {self.pieces}: a module lies on 1 to "
                f"{MAX_PIECES} devices"
            )

    @property
    def is_whole(self) -> bool:
        return self.world_size == self.pieces == 1

    @property
    def order(self) -> tuple[int, int]:
        return self.rank, self.piece

    def __str__(self) -> str:
        words = []
        if self.world_size > 1:
            words.append(f"rank {self.rank} of {self.world_size}")
        if self.pieces > 1:
            words.append(f"piece {self.piece} of {self.pieces}")
        return ", ".join(words) or "whole"


WHOLE = Shard()
