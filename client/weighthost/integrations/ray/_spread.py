"""Copying a version from one node to others, through Ray's object store."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray

from weighthost._protocol.names import pack_metadata
from weighthost._publish.transfer.description import CHUNK_BYTES
from weighthost._rpc.connection import OnProgress
from weighthost.errors import WeightHostError
from weighthost.integrations.ray._agent import LABEL
from weighthost.integrations.ray._nodes import MOST_TRANSFERS, Node, Nodes, outcome

# One of Ray's objects. The command makes one call for each object and node.
OBJECT_BYTES = 4 * CHUNK_BYTES

# Ray fetches an object from any node that has it. So for each node that has an object, this many
# more may ask for it, and the object spreads as in a tree.
_FAN_OUT = 2

_TICK_SECONDS = 0.5


class Batch(NamedTuple):
    """The chunks of one object."""

    part: int
    first: int
    length: int
    size: int


@dataclasses.dataclass(eq=False)
class _Object:
    batch: Batch
    data: Any
    waiting: collections.deque[Node]


def spread(
    nodes: Nodes,
    holder: Node,
    others: Sequence[Node],
    metadata: Mapping[str, Any],
    options: Mapping[str, Any],
    progress: OnProgress | None,
) -> dict[Node, int]:
    """Stage what `holder` holds on the others. Returns its number on those that have not failed."""
    numbers: dict[Node, int] = {}
    if described := nodes.one(holder, holder.agent.describe.remote()):
        description = dataclasses.replace(described[0], metadata=pack_metadata(metadata))
        label, shared = f"{LABEL}, from {holder}", ray.put(description)
        nodes.each(lambda node: node.agent.expect.remote(shared, label, options), others)
        for shard, sizes in enumerate(described[1]):
            numbers = _spread_shard(nodes, holder, others, shard, sizes, progress)
    if not holder.works:
        for node in others:
            node.fail(f"it was to get the version from {holder}, which failed")
    return {node: number for node, number in numbers.items() if node.works}


def _spread_shard(
    nodes: Nodes,
    holder: Node,
    others: Sequence[Node],
    shard: int,
    sizes: Sequence[Sequence[int]],
    progress: OnProgress | None,
) -> dict[Node, int]:
    likely = nodes.each(lambda node: node.agent.begin.remote(shard), others)
    asked = sorted({part for parts in likely.values() for part in parts})
    digests = nodes.one(holder, holder.agent.digests.remote(shard, asked))
    if digests is None:
        return {}
    lacking = nodes.each(lambda node: node.agent.reserve.remote(digests), others)
    coming = holder.agent.checksums.remote(shard, sorted(set().union(*lacking.values())))
    read = functools.partial(holder.agent.read.remote, shard)
    _Mover(nodes, holder, read, progress).move(sizes, {n: set(p) for n, p in lacking.items()})
    checksums = nodes.one(holder, coming)
    if checksums is None:
        return {}
    return nodes.each(lambda node: node.agent.finish.remote(checksums), others)


def batches(part: int, sizes: Sequence[int], limit: int = OBJECT_BYTES) -> list[Batch]:
    made: list[Batch] = []
    for index, size in enumerate(sizes):
        if made and made[-1].size + size <= limit:
            last = made[-1]
            made[-1] = last._replace(length=last.length + 1, size=last.size + size)
        else:
            made.append(Batch(part, index, 1, size))
    return made


class _Mover:
    """Keeps a few objects on their way, so no object store ever holds the model."""

    def __init__(
        self, nodes: Nodes, holder: Node, read: Callable[..., Any], progress: OnProgress | None
    ) -> None:
        self._nodes, self._holder, self._read, self._progress = nodes, holder, read, progress
        # Each call under way, with its node and when it began. The holder's calls are reads.
        self._calls: dict[Any, tuple[_Object, Node, float]] = {}

    def move(self, sizes: Sequence[Sequence[int]], lacking: Mapping[Node, set[int]]) -> None:
        queue = collections.deque(b for at, each in enumerate(sizes) for b in batches(at, each))
        total = sum(sum(sizes[part]) for parts in lacking.values() for part in parts)
        done = 0
        while (queue or self._calls) and self._holder.works:
            under_way = len({each for each, _, _ in self._calls.values()})
            while queue and under_way < MOST_TRANSFERS:
                batch = queue.popleft()
                if takers := [n for n, parts in lacking.items() if n.works and batch.part in parts]:
                    data = self._read(batch.part, batch.first, batch.length)
                    made = _Object(batch, data, collections.deque(takers))
                    self._calls[data] = made, self._holder, time.monotonic()
                    under_way += 1
            done += self._collect()
            if self._progress and total:
                self._progress(done, total)

    def _collect(self) -> int:
        """Handle the calls that have ended or taken too long. Returns the bytes that arrived."""
        calls, arrived = list(self._calls), 0
        # The objects themselves are not to come to this node.
        if calls and ray.wait(calls, timeout=_TICK_SECONDS, fetch_local=False)[0]:
            ended = set(ray.wait(calls, num_returns=len(calls), timeout=0, fetch_local=False)[0])
        else:
            ended = set()
        for call in calls:
            item, node, began = self._calls[call]
            if call not in ended and node.works:
                if time.monotonic() - began < self._nodes.timeout:
                    continue
                self._blame(node, self._nodes.silence)
            elif node.works and node is not self._holder:
                answer = outcome(call, node)
                if isinstance(answer, WeightHostError):
                    self._blame(node, str(answer))
                else:
                    node.note(received_bytes=node.report.received_bytes + answer)
                    arrived += answer
            del self._calls[call]
            self._pass_on(item, _FAN_OUT if node.works else 1)
        return arrived

    def _blame(self, node: Node, reason: str) -> None:
        """A node cannot write what the holder no longer gives."""
        self._nodes.one(self._holder, self._holder.agent.ping.remote())
        if self._holder.works:
            node.fail(reason)

    def _pass_on(self, item: _Object, count: int) -> None:
        while item.waiting and count and self._holder.works:
            node = item.waiting.popleft()
            if node.works:
                call = node.agent.write.remote(item.batch.part, item.batch.first, item.data)
                self._calls[call] = item, node, time.monotonic()
                count -= 1
