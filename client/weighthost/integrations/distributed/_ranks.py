"""A process group's ranks: exchanging small values, and passing chunks along.

Values travel as msgpack, since the ranks may be on other machines, and a pickle could run code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._model.group import Group
from weighthost._publish.transfer.description import Chunk
from weighthost._segments.spans import Mapped
from weighthost._weights.views import bytes_at
from weighthost.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# Keeps gloo from matching a chunk with a message of the program's own.
_TAG = 0x7768

# Most answers fit in this, and then a step takes one collective instead of two.
_SHORT_BYTES = 256
_LENGTH_BYTES = 8


class Hop(NamedTuple):
    """A chunk comes from the rank `before`, if any, and goes on to the rank `after`, if any."""

    memory: Mapped
    chunk: Chunk
    before: int | None
    after: int | None
    arrived: Callable[[], None] = lambda: None


class Ranks:
    """Ranks are numbered within the group. Only messages use their global numbers."""

    def __init__(self, group: ProcessGroup | None, src: int) -> None:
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
        self.is_source = self.rank == self.source
        # NCCL moves only a GPU's memory, and gloo sends only the host's.
        on_gpu = "cuda:nccl" in dist.get_backend_config(group)
        self._device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
        self.group = Group(self._gather, self._members)

    def name(self, rank: int) -> str:
        return f"rank {self._members[rank]}"

    def _tensor(self, data: bytes, size: int) -> torch.Tensor:
        return torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8).to(self._device)

    def _gather(self, value: object) -> list[Any]:
        data = _pack(value)
        data, size = len(data).to_bytes(_LENGTH_BYTES) + data, _SHORT_BYTES
        while True:
            rows = torch.empty(len(self._members), size, dtype=torch.uint8, device=self._device)
            torch.distributed.all_gather(list(rows), self._tensor(data[:size], size), self._group)
            flat = _bytes_of(rows)
            whole = [flat[at : at + size] for at in range(0, len(flat), size)]
            ends = [_LENGTH_BYTES + int.from_bytes(row[:_LENGTH_BYTES]) for row in whole]
            if max(ends) <= size:
                answers = zip(whole, ends, strict=True)
                return [_unpack(row[_LENGTH_BYTES:end]) for row, end in answers]
            size = max(ends)

    def from_source(self, value: object) -> Any:
        """The source's `value`, on every rank."""

        def send(data: bytes, size: int) -> bytes:
            tensor = self._tensor(data, size)
            torch.distributed.broadcast(tensor, group=self._group, group_src=self.source)
            return _bytes_of(tensor)

        data = _pack(value)
        size = int.from_bytes(send(len(data).to_bytes(_LENGTH_BYTES), _LENGTH_BYTES))
        return _unpack(send(data, size))

    def relay(self, hops: Iterable[Hop]) -> None:
        """Receive each chunk while the one before it goes on, so that every link is busy.

        All ranks take their chunks in one order, which rules out a deadlock.
        """
        dist, hops = torch.distributed, iter(hops)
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
                    operations.append(self._operation(dist.irecv, wire, hop.before))
                if hop.after is not None:
                    passing.append(self._operation(dist.isend, wire, hop.after))
            works = dist.batch_isend_irecv(operations) if operations else []
            try:
                following = next(hops, None)  # This may wait for the chunk's pages.
            finally:
                self._wait(works)
            if hop and hop.before is not None:
                if wire is not shared:
                    shared.copy_(wire)
                    _synchronize(shared.device)
                hop.arrived()
            hop = following

    def _operation(self, verb: Callable[..., Any], tensor: torch.Tensor, peer: int) -> Any:
        return torch.distributed.P2POp(verb, tensor, group=self._group, tag=_TAG, group_peer=peer)

    def _wait(self, works: Sequence[Any]) -> None:
        """For all, even after one has failed, since the caller then unmaps their memory."""
        with contextlib.ExitStack() as waits:
            waits.callback(_synchronize, self._device)
            for work in works:
                waits.callback(work.wait)


def _pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, unicode_errors="backslashreplace")
    return packed


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False)


def _bytes_of(tensor: torch.Tensor) -> bytes:
    data = bytearray(tensor.numel())
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor.flatten())
    return bytes(data)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
