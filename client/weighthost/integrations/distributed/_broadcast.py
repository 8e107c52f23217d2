"""One rank's part in a broadcast."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from weighthost._common import arguments
from weighthost._common.torch import torch
from weighthost._protocol.names import CPU, check_device, split_version
from weighthost._protocol.reports import ModelDetails
from weighthost._publish.transfer import placement
from weighthost._publish.transfer.description import DESCRIPTION, Chunk, Description, size_of
from weighthost._publish.transfer.incoming import Incoming
from weighthost._publish.transfer.outgoing import Outgoing
from weighthost._rpc.admin import Admin
from weighthost._rpc.lease import default_label
from weighthost._transport.address import StrPath
from weighthost._weights.awake import stay_awake
from weighthost.errors import ModelNotFoundError, UsageError, WeightHostError
from weighthost.integrations.distributed._ranks import Hop, Ranks

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")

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
    group: ProcessGroup | None = None,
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
    ranks = Ranks(group, src)
    with contextlib.ExitStack() as owned:
        work = _Broadcast(ranks, owned, socket)
        work.meet(name, device, stage)
        try:
            work.stage()
        except BaseException:
            work.discard()
            raise
        owned.close()  # Or the source's lease would count as a client.
        return work.finish(promote=not stage)


class _Broadcast:
    """One rank's part. Of the ranks that share a daemon, one leads, and the others only vote."""

    def __init__(self, ranks: Ranks, owned: contextlib.ExitStack, socket: StrPath | None) -> None:
        self._ranks, self._owned, self._socket = ranks, owned, socket
        self._outgoing: Outgoing | None = None
        self._incoming: Incoming | None = None
        self._name, self._version, self._received = "", 0, 0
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
            if ranks.is_source:
                outgoing = Outgoing(self._socket, name, default_label())
                self._outgoing = self._owned.enter_context(outgoing)
            instance = Admin(self._socket).status().instance
            return (self._name, stage, ranks.source), instance, _uuids(device)

        calls, daemons, devices = zip(*self._all(introduce), strict=True)
        if odd := [rank for rank, call in enumerate(calls) if call != calls[0]]:
            raise UsageError(
                f"every rank must broadcast with the same name, src and stage, but {ranks.name(0)} "
                f"passed {calls[0]} and {ranks.name(odd[0])} passed {calls[odd[0]]}"
            )
        together = [rank for rank, daemon in enumerate(daemons) if daemon == daemons[ranks.rank]]
        self._leader = ranks.source if ranks.source in together else together[0]
        packed = DESCRIPTION.pack(self._outgoing.description) if self._outgoing else None
        self._description: Description = DESCRIPTION.unpack(ranks.from_source(packed))
        self._devices = [each for rank in together for each in devices[rank]]

    def stage(self) -> None:
        for shard in range(len(self._description.shards)):
            self._send(shard)
        if self._incoming:
            self._version = self._incoming.version
        elif self._outgoing:
            self._version = self._description.version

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
        ranks.relay(self._hops(shard, lacking))
        checksums = from_source(lambda: taking() if taking else {})
        self._all(lambda: incoming.finish(checksums) if incoming else None)

    def _hops(self, shard: int, lacking: Sequence[set[int]]) -> Iterable[Hop]:
        """A part goes along the chain of the ranks that lack it."""
        ranks, outgoing, incoming = self._ranks, self._outgoing, self._incoming
        chunks: Sequence[Sequence[Chunk]] = ()
        if outgoing:
            chunks = outgoing.shards[shard].chunks
        elif incoming:
            chunks = incoming.chunks
        for part, of_part in enumerate(chunks):
            chain = [ranks.source, *(rank for rank, each in enumerate(lacking) if part in each)]
            if ranks.rank not in chain or len(chain) == 1:
                continue
            at = chain.index(ranks.rank)
            after = chain[at + 1] if at + 1 < len(chain) else None
            for chunk in of_part:
                if outgoing:
                    yield Hop(outgoing.shards[shard].memory[part], chunk, None, after)
                elif incoming:
                    arrived = functools.partial(incoming.replica.arrived, chunk)
                    yield Hop(
                        incoming.replica.room_for(chunk), chunk, chain[at - 1], after, arrived
                    )
            if incoming:
                self._received += size_of(of_part)

    def discard(self) -> None:
        if self._incoming and self._incoming.is_staged:
            with contextlib.suppress(WeightHostError):
                Admin(self._socket).unload(f"{self._name}@{self._incoming.version}", force=True)

    def finish(self, *, promote: bool) -> Broadcast:
        client = Admin(self._socket)

        def switch() -> int:
            version = f"{self._name}@{self._version}"
            # A source that sent its current version may have got a newer one since.
            if self._version and promote and (self._incoming or self._is_numbered):
                if self._outgoing and client.show(version).state == "draining":
                    client.rollback(version)
                else:
                    client.promote(version)
            return self._version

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
    gpus = (
        placement.device_named(check_device(_current_gpu() if each == "cuda" else each))
        for each in map(str, named)
    )
    return [gpu.uuid if gpu else CPU for gpu in gpus]


def _current_gpu() -> str:
    return f"cuda:{torch.cuda.current_device() if torch.cuda.is_available() else 0}"
