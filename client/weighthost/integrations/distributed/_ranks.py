"""A process group's ranks: agreeing on a step's outcome, and passing chunks along."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgpack

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._protocol.messages import Failure
from weighthost._publish.transfer.description import Chunk
from weighthost._publish.transfer.memory import Memory
from weighthost._weights.views import bytes_at
from weighthost.errors import UsageError, WeightHostError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")

# Keeps gloo from matching a chunk with a message of the program's own.
_TAG = 0x7768

# Most answers fit in this, and then a step takes one collective instead of two.
_SHORT_BYTES = 256
_LENGTH_BYTES = 8


class Hop(NamedTuple):
    """A chunk comes from the rank `before`, if any, and goes on to the rank `after`, if any."""

    memory: Memory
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

    def name(self, rank: int) -> str:
        return f"rank {self._members[rank]}"

    def agree(self, work: Callable[[], T], task: str, outcome: str) -> list[T]:
        """Every rank's result, as msgpack gives it back. If any rank fails, all raise."""
        answer, error = _attempt(work)
        answers = [msgpack.unpackb(each, use_list=False) for each in self._gather(answer)]
        self._raise_failures(dict(enumerate(answers)), task, outcome, error)
        return [value for _, value in answers]

    def agree_on_source(self, work: Callable[[], T], task: str, outcome: str) -> T:
        """The same for work that only the source does."""
        answer, error = _attempt(work) if self.is_source else (None, None)
        code, value = msgpack.unpackb(self.from_source(answer), use_list=False)
        self._raise_failures({self.source: (code, value)}, task, outcome, error)
        result: T = value
        return result

    def _raise_failures(
        self, answers: dict[int, Any], task: str, outcome: str, own: Exception | None
    ) -> None:
        failed: dict[tuple[str, str], list[str]] = {}
        for rank, (code, value) in answers.items():
            if code:
                failed.setdefault((code, value), []).append(self.name(rank))
        if failed:
            lines = "".join(f"\n  {render.some(who)}: {why}" for (_, why), who in failed.items())
            raise Failure(next(iter(failed))[0], f"{task}; {outcome}:{lines}").error() from own

    def _tensor(self, data: bytes, size: int) -> torch.Tensor:
        return torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8).to(self._device)

    def _gather(self, data: bytes) -> list[bytes]:
        data, size = len(data).to_bytes(_LENGTH_BYTES) + data, _SHORT_BYTES
        while True:
            rows = torch.empty(len(self._members), size, dtype=torch.uint8, device=self._device)
            torch.distributed.all_gather(list(rows), self._tensor(data[:size], size), self._group)
            flat = _bytes_of(rows)
            whole = [flat[at : at + size] for at in range(0, len(flat), size)]
            ends = [_LENGTH_BYTES + int.from_bytes(row[:_LENGTH_BYTES]) for row in whole]
            if max(ends) <= size:
                return [row[_LENGTH_BYTES:end] for row, end in zip(whole, ends, strict=True)]
            size = max(ends)

    def from_source(self, data: bytes | None) -> bytes:
        def send(data: bytes, size: int) -> bytes:
            tensor = self._tensor(data, size)
            torch.distributed.broadcast(tensor, group=self._group, group_src=self.source)
            return _bytes_of(tensor)

        data = data or b""
        size = int.from_bytes(send(len(data).to_bytes(_LENGTH_BYTES), _LENGTH_BYTES))
        return send(data, size)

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


def _attempt(work: Callable[[], object]) -> tuple[bytes, Exception | None]:
    try:
        return msgpack.packb(("", work())), None
    except WeightHostError as error:
        return msgpack.packb((error.code, render.plain(str(error)))), error
    except Exception as error:  # The other ranks would otherwise wait until the group times out.
        return msgpack.packb((WeightHostError.code, render.plain(repr(error)))), error


def _bytes_of(tensor: torch.Tensor) -> bytes:
    data = bytearray(tensor.numel())
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor.flatten())
    return bytes(data)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
