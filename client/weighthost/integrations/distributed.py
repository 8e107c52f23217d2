"""Giving every rank's daemon one version, over a torch.distributed process group.

The steps of a copy are those of `_publish.transfer`. `_Broadcast` takes each step on all ranks at
once, so that it fails on all or on none, and `_Ranks` moves the bytes from one rank to the next.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgpack

from weighthost._common import arguments, render
from weighthost._common.torch import torch
from weighthost._model.group import Group
from weighthost._protocol.names import CPU, check_device, split_version
from weighthost._protocol.reports import ModelDetails
from weighthost._publish.transfer import placement
from weighthost._publish.transfer.description import DESCRIPTION, Chunk
from weighthost._publish.transfer.incoming import Incoming
from weighthost._publish.transfer.outgoing import Outgoing
from weighthost._rpc.admin import Admin
from weighthost._rpc.lease import default_label
from weighthost._segments.spans import Mapped
from weighthost._transport.address import StrPath
from weighthost._weights.awake import stay_awake
from weighthost._weights.views import bytes_at
from weighthost.errors import ModelNotFoundError, UsageError, WeightHostError
from weighthost.integrations._nccl import twin_of

__all__ = ["Broadcast", "broadcast"]

T = TypeVar("T")

# Keeps gloo from matching a chunk with a message of the program's own.
_TAG = 0x7768

_UNCHANGED = "no daemon's current version has changed"
_PARTLY = "the other daemons have the new version, and a further broadcast brings these level"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Broadcast(ModelDetails):
    """The version as this rank's daemon has it, and how many bytes this rank received."""

    received_bytes: int = 0


@stay_awake()
def broadcast(
    name: str,
    src: int = 0,
    group: torch.distributed.ProcessGroup | None = None,
    *,
    device: str | torch.device | Iterable[str | torch.device] = (),
    stage: bool = False,
    socket: StrPath | None = None,
) -> Broadcast:
    """Give every rank's daemon the version of `name` that the daemon of rank `src` has.

    >>> if rank == 0:
    ...     weighthost.publish("policy", policy)
    >>> broadcast("policy", src=0)

    Every rank of `group` calls this, and `src` is a global rank, as in torch. The version is the
    current one, or on `src` "policy@4", which may be staged. Each daemon receives only the segments
    that it lacks, and once. When all have staged the version, all promote it; with `stage` they do
    not. A failure on one rank is raised on all, and before promotion it changes nothing.

    The version goes to `device`, which may list several. By default it goes where the daemon has
    the current version or, for a new name, to devices like the source's.
    """
    with _Ranks(group, src) as ranks:
        with contextlib.ExitStack() as owned:
            work = _Broadcast(ranks, owned, socket)
            work.meet(name, device, stage)
            work.stage()
        # Outside the block, or the source's lease would count as a client.
        return work.finish(promote=not stage)


class _Broadcast:
    """One rank's part. Of the ranks that share a daemon, one leads, and the others only vote."""

    def __init__(self, ranks: _Ranks, owned: contextlib.ExitStack, socket: StrPath | None) -> None:
        self._ranks, self._owned, self._socket = ranks, owned, socket
        self._outgoing: Outgoing | None = None
        self._incoming: Incoming | None = None
        self._name, self._received = "", 0
        self._lacked_tensors = False

    def _all(self, work: Callable[[], T], outcome: str = _UNCHANGED) -> list[T]:
        heading = f"cannot broadcast {self._name}".strip()
        return self._ranks.group.together(work, f"{heading}; {outcome}")

    def meet(self, name: str, device: Any, stage: bool) -> None:
        """Find out who shares a daemon, and describe the version to the leaders."""
        ranks = self._ranks

        def introduce() -> tuple[tuple[str, bool, int], str, list[str]]:
            arguments.check(stage=stage)
            self._name, version = split_version(name)
            self._is_numbered = version is not None
            if ranks.rank == ranks.source:
                outgoing = Outgoing(self._socket, name, default_label())
                self._outgoing = self._owned.enter_context(outgoing)
            self._client = Admin(self._socket)
            return (self._name, stage, ranks.source), self._client.status().instance, _uuids(device)

        calls, daemons, devices = zip(*self._all(introduce), strict=True)
        if odd := [rank for rank, call in enumerate(calls) if call != calls[0]]:
            raise UsageError(
                f"every rank must broadcast with the same name, src and stage, but {ranks.name(0)} "
                f"passed {calls[0]} and {ranks.name(odd[0])} passed {calls[odd[0]]}"
            )
        together = [rank for rank, daemon in enumerate(daemons) if daemon == daemons[ranks.rank]]
        self._leader = ranks.source if ranks.source in together else together[0]
        packed = DESCRIPTION.pack(self._outgoing.description) if self._outgoing else None
        self._description = DESCRIPTION.unpack(ranks.gather(packed, only_source=True)[0])
        self._devices = [each for rank in together for each in devices[rank]]

    def stage(self) -> None:
        try:
            for shard in range(len(self._description.shards)):
                self._send(shard)
        except BaseException:
            if self._incoming and self._incoming.is_staged:
                with contextlib.suppress(WeightHostError):
                    self._client.unload(f"{self._name}@{self._incoming.version}", force=True)
            raise

    def _send(self, shard: int) -> None:
        ranks, outgoing = self._ranks, self._outgoing
        original = outgoing.shards[shard] if outgoing else None

        def begin() -> list[int]:
            if ranks.rank != self._leader or outgoing:
                return []
            if self._incoming is None:
                label = f"broadcast from {ranks.name(ranks.source)}"
                incoming = Incoming(self._socket, self._description, label, self._devices)
                self._incoming = self._owned.enter_context(incoming)
            return self._incoming.begin(shard)

        def from_source(take: Callable[[], Mapping[int, bytes]]) -> dict[int, bytes]:
            return dict(self._all(lambda: list(take().items()))[ranks.source])

        asked = {part for each in self._all(begin) for part in each}
        incoming = self._incoming
        digests = from_source(lambda: original.digests(asked) if original else {}) if asked else {}
        reserved = self._all(lambda: incoming.reserve(digests) if incoming else [])
        lacking = [set(parts) for parts in reserved]
        parts = self._description.shards[shard].publication.parts
        self._lacked_tensors |= any(parts[at].kind != "file" for at in lacking[ranks.rank])
        taking = original.checksums(sorted(set().union(*lacking))) if original else None
        ranks.relay(self._hops(shard, lacking), incoming)
        checksums = from_source(lambda: taking() if taking else {})
        self._all(lambda: incoming.finish(checksums) if incoming else None)

    def _hops(self, shard: int, lacking: Sequence[set[int]]) -> Iterator[_Hop]:
        """A part goes along the chain of the ranks that lack it."""
        ranks, outgoing, incoming = self._ranks, self._outgoing, self._incoming
        for part, chunks in enumerate(self._description.shards[shard].chunks):
            chain = [ranks.source, *(rank for rank, each in enumerate(lacking) if part in each)]
            if ranks.rank not in chain or len(chain) == 1:
                continue
            at = chain.index(ranks.rank)
            after = chain[at + 1] if at + 1 < len(chain) else None
            for chunk in chunks:
                if outgoing:
                    yield _Hop(outgoing.shards[shard].memory[part], chunk, None, after)
                elif incoming:
                    yield _Hop(incoming.replica.room_for(chunk), chunk, chain[at - 1], after)
                    self._received += chunk.size

    def finish(self, *, promote: bool) -> Broadcast:
        client = self._client
        own = self._incoming.version if self._incoming else self._description.version

        def switch() -> int:
            version = f"{self._name}@{own}"
            # A source that sent its current version may have got a newer one since.
            if promote and (self._incoming or (self._outgoing and self._is_numbered)):
                if self._outgoing and client.show(version).state == "draining":
                    client.rollback(version)
                else:
                    client.promote(version)
            return own

        version = self._all(switch, _PARTLY)[self._leader]
        if self._incoming and self._incoming.is_staged and not self._lacked_tensors:
            with contextlib.suppress(WeightHostError):
                _unload_twins(client, self._name, version)
        try:
            shown = client.show(f"{self._name}@{version}")
        except ModelNotFoundError:
            shown = client.show(self._name)
        return Broadcast(**vars(shown), received_bytes=self._received)


def _unload_twins(client: Admin, name: str, version: int) -> None:
    """What an earlier broadcast of the same version left staged would otherwise stay for ever."""
    shown = client.show(name)
    if not any(
        each.state == "staged" and each.version != version for each in (shown, *shown.others)
    ):
        return  # That spares the wait for a digest.
    history = {each.version: each for each in client.history(name)}
    new = history.pop(version)
    for each in history.values():
        is_twin = (each.digest, each.files_digest) == (new.digest, new.files_digest)
        if each.state == "staged" and each.digest and is_twin:
            client.unload(f"{name}@{each.version}", force=True)


def _uuids(device: Any) -> list[str]:
    """Another rank may fill the device, and may number the GPUs in another way."""
    named = device if isinstance(device, Iterable) and not isinstance(device, str) else [device]
    uuids = []
    for each in map(str, named):
        if each == "cuda":
            each = f"cuda:{torch.cuda.current_device() if torch.cuda.is_available() else 0}"
        gpu = placement.device_named(check_device(each))
        uuids.append(gpu.uuid if gpu else CPU)
    return uuids


class _Hop(NamedTuple):
    """A chunk comes from the rank `before`, if any, and goes on to the rank `after`, if any."""

    memory: Mapped
    chunk: Chunk
    before: int | None
    after: int | None


class _Ranks(contextlib.ExitStack):
    """A process group. Ranks are numbered within it. Messages use their global numbers."""

    def __init__(self, group: torch.distributed.ProcessGroup | None, src: int) -> None:
        super().__init__()
        dist = torch.distributed
        if not (dist.is_available() and dist.is_initialized()):
            raise UsageError("broadcast needs a process group; call init_process_group first")
        self._group, self.rank = group, dist.get_rank(group)
        if self.rank < 0:
            raise UsageError(
                f"rank {dist.get_rank()} is not in the group, so it must not broadcast"
            )
        self._members = dist.get_process_group_ranks(group or dist.group.WORLD)
        if isinstance(src, bool) or src not in self._members:
            members = render.some([*map(str, self._members)])
            raise UsageError(f"src must be the global rank of a member ({members}), not {src!r}")
        self.source = self._members.index(src)
        # NCCL moves only a GPU's memory, and gloo sends only the host's.
        on_gpu = "cuda:nccl" in dist.get_backend_config(group)
        self._device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
        if on_gpu:
            self._group = self.enter_context(twin_of(group or dist.group.WORLD, self._device))
        self.group = Group(self.gather, self._members)

    def name(self, rank: int) -> str:
        return f"rank {self._members[rank]}"

    def gather(self, value: object, *, only_source: bool = False) -> list[Any]:
        """Every rank's value, or the source's alone. As msgpack, since a pickle could run code."""
        dist: Any = torch.distributed

        def exchange(data: bytes, size: int) -> list[bytes]:
            own = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8).to(self._device)
            if only_source:
                rows = own
                work = dist.broadcast(own, group=self._group, async_op=True, group_src=self.source)
            else:
                rows = own.new_empty(len(self._members), size)
                work = dist.all_gather(list(rows), own, self._group, async_op=True)
            work.wait()  # With NCCL, only this notices a dead rank.
            flat = bytearray(rows.numel())
            torch.frombuffer(flat, dtype=torch.uint8).copy_(rows.flatten())
            return [bytes(flat[at : at + size]) for at in range(0, len(flat), size)]

        data = msgpack.packb(value, unicode_errors="backslashreplace")
        sizes = [int.from_bytes(each) for each in exchange(len(data).to_bytes(8), 8)]
        rows = zip(exchange(data, max(sizes)), sizes, strict=True)
        return [msgpack.unpackb(row[:size], use_list=False) for row, size in rows]

    def relay(self, hops: Iterator[_Hop], incoming: Incoming | None) -> None:
        """Receive each chunk while the one before it goes on, so that every link is busy.

        All ranks take their chunks in one order, which rules out a deadlock.
        """
        dist = torch.distributed
        operation = functools.partial(dist.P2POp, group=self._group, tag=_TAG)
        passing: list[Any] = []
        hop = next(hops, None)
        while hop or passing:
            operations, passing = passing, []
            if hop:
                chunk, memory = hop.chunk, hop.memory
                shared = bytes_at(memory.address + chunk.offset, chunk.size, memory.kind.gpu, None)
                # Memory that the backend cannot reach goes by way of one chunk that it can.
                if hop.before is None or shared.device == self._device:
                    wire = shared.to(self._device)
                else:
                    wire = torch.empty_like(shared, device=self._device)
                if hop.before is not None:
                    operations.append(operation(dist.irecv, wire, group_peer=hop.before))
                if hop.after is not None:
                    passing.append(operation(dist.isend, wire, group_peer=hop.after))
            works = dist.batch_isend_irecv(operations) if operations else []
            # Wait for all, even after one has failed, since the caller then unmaps their memory.
            with contextlib.ExitStack() as waits:
                waits.callback(_synchronize, self._device)
                for work in works:
                    waits.callback(work.wait)
                following = next(hops, None)  # This may wait for the chunk's pages.
            if hop and incoming:
                if wire is not shared:
                    shared.copy_(wire)
                    _synchronize(shared.device)
                incoming.replica.arrived(hop.chunk)
            hop = following


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
