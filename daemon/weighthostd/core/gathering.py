"""The shards of one version while their publishers bring them. No I/O."""

from collections.abc import Mapping, Sequence

from weighthost._common import render
from weighthost._protocol.shards import Shard
from weighthost.errors import (
    ModelInUseError,
    NameConflictError,
    ProtocolError,
    UsageError,
    WeightHostError,
)
from weighthostd.core.jobs import LoadResult
from weighthostd.core.replicas import Replica


class Gathering:
    """Ends in one way for all its publishers: with `replicas`, or with a `failure`.

    A whole model is a gathering too, of one publisher.
    """

    def __init__(self, name: str, world_size: int) -> None:
        self.name, self.world_size = name, world_size
        self.results: list[LoadResult] = []
        self.replicas: list[Replica] = []
        self.failure: WeightHostError | None = None
        self._publishers: dict[int, object] = {}
        self._arrived: set[int] = set()
        self._terms: dict[str, object] = {}
        # By the version that ranks last published: the most publishes that one has missed since.
        self._missed: dict[int, int] = {}
        self._is_out_of_step = False

    @property
    def has_ended(self) -> bool:
        return bool(self.replicas or self.failure)

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self._arrived]

    def join(self, publisher: object, shard: Shard) -> None:
        """`publisher` begins to fill this shard."""
        if shard.world_size != self.world_size:
            self._differ("world_size", self.world_size, shard.world_size)
        elif self._publishers.setdefault(shard.rank, publisher) is not publisher:
            # Nothing tells which of the two belongs with the other ranks.
            why = f"two processes publish rank {shard.rank}; let one group publish at a time"
            self.fail(ModelInUseError, why)
        self.check()

    def check_step(self, after: int, missed: int) -> None:
        """A rank that has failed more often than another has gone on to later weights."""
        most = self._missed.setdefault(after, missed)
        if most != missed and not self.has_ended:
            self._missed[after], self._is_out_of_step = max(most, missed), True
            why = "its ranks are at different steps, since one came too late for an earlier publish"
            self.fail(UsageError, f"{why}; every rank must publish equally often")
        if self._is_out_of_step and missed == self._missed[after]:
            raise NameConflictError(str(self.failure))  # On this, the ranks in front try again.
        self.check()

    def arrive(self, results: Sequence[LoadResult], terms: Mapping[str, object]) -> None:
        """A publisher has filled all its shards. Every publisher must state the same `terms`."""
        for term, value in terms.items():
            if self._terms.setdefault(term, value) != value:
                self._differ(term, self._terms[term], value)
        if not _are_whole_ranks(results):
            why = "a publisher brings one replica for each device, or each piece of its ranks once"
            self.fail(ProtocolError, why)
        self.check()
        self.results = sorted([*self.results, *results], key=lambda each: each.shard.order)
        self._arrived.update(each.shard.rank for each in results)

    def leave(self, publisher: object) -> None:
        ranks = [str(rank) for rank, each in self._publishers.items() if each is publisher]
        why = f"the publisher of rank {render.some(ranks)} failed or ended; publish on all again"
        self.fail(WeightHostError, why)

    def fail(self, kind: type[WeightHostError], why: str) -> None:
        if not self.has_ended:
            self.failure = kind(f"{self.name} has no new version: {why}")

    def check(self) -> None:
        if self.failure:
            raise type(self.failure)(str(self.failure))

    def _differ(self, term: str, one: object, other: object) -> None:
        why = f"its ranks differ in {term}, {one!s:.200} against {other!s:.200}; make them agree"
        self.fail(UsageError, render.plain(why))


def _are_whole_ranks(results: Sequence[LoadResult]) -> bool:
    shards = sorted((each.shard for each in results), key=lambda shard: shard.order)
    if all(shard.is_whole for shard in shards):
        return len({each.gpu_uuid for each in results}) == len(results)
    return shards == [
        Shard(rank, last.world_size, piece, last.pieces)
        for rank, last in {shard.rank: shard for shard in shards}.items()
        for piece in range(last.pieces)
    ]
