"""An engine's ranks, as a group that knows which of them have the same daemon."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group

from weighthost._model.group import Group
from weighthost._protocol.shards import Shard
from weighthost._rpc.contact import Contact

T = TypeVar("T")

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Ranks(Group):
    """The ranks that have one daemon are a host. Their shards make one version there."""

    def __init__(self, contact: Contact) -> None:
        # Not vLLM's world, which may hold other data-parallel engines.
        axes = get_tp_group(), get_pcp_group(), get_pp_group()
        super().__init__(Group.of(*(axis.cpu_group for axis in axes if axis.world_size > 1)).gather)
        self.rank = 0
        for axis in reversed(axes):
            self.rank = self.rank * axis.world_size + axis.rank_in_group

        def daemon() -> tuple[str, str]:
            with contact.connect() as connection:
                return _BOOT_ID.read_text(), connection.address.path

        daemons = self.together(daemon)
        local = [rank for rank, each in enumerate(daemons) if each == daemons[self.rank]]
        # For each rank, the first rank of its host.
        self.hosts = [daemons.index(each) for each in daemons]
        self.shard = Shard(local.index(self.rank), len(local))

    def once(self, step: Callable[[], T]) -> T:
        """Run `step` on each host's first rank, and return the result of this rank's host."""
        results: list[Any] = self.together(lambda: step() if self.shard.rank == 0 else None)
        result: T = results[self.hosts[self.rank]]
        return result
