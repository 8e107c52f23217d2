"""Asking idle clients to sleep, and keeping room on a GPU for one that wakes."""

import asyncio
import contextlib
import logging

from weighthost._common import render
from weighthost._protocol import messages
from weighthost.errors import OutOfMemoryError
from weighthostd.api.leases import Lease, leases_on
from weighthostd.api.session import Session
from weighthostd.core.replicas import Replica
from weighthostd.memory.evictor import Evictor
from weighthostd.state.daemon_state import DaemonState

log = logging.getLogger(__name__)

# A call under way ends first, and then the client needs about a second.
ASK_SECONDS = 10.0


class Sleepers:
    def __init__(self, state: DaemonState, evictor: Evictor) -> None:
        self._state, self._evictor = state, evictor
        self._contexts: dict[Session, messages.MakeRoom] = {}
        evictor.ask_to_sleep = self._ask

    async def _ask(self, tier: str, lacking: int) -> bool:
        """Whether all clients of one replica, the least recently used that can, fell asleep."""
        pool = self._state.pool
        sizes = {
            replica: sum(entry.part.size for entry in pool.of(replica) if entry.tier == tier)
            for replica in self._state.catalog
            if _may_be_asked(replica)
        }
        if sum(sizes.values()) < lacking:
            return False
        for replica in sorted(filter(sizes.get, sizes), key=lambda each: each.last_used):
            if _may_be_asked(replica) and await self._ask_clients(replica):
                return True
        return False

    async def _ask_clients(self, replica: Replica) -> bool:
        log.info("asking the clients of %s to sleep", replica)
        for lease in (asked := _leases_on_all(replica)):
            with contextlib.suppress(OSError):
                lease.session.channel.send(messages.PleaseSleep())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ASK_SECONDS):
                while any(lease in lease.replica.leases for lease in asked):
                    await self._state.wait_for_change(replica.name)
                return True
        return False

    async def make_room(self, session: Session, request: messages.MakeRoom) -> None:
        self.end(session)
        theirs = (
            each.size for each in self._contexts.values() if each.gpu_uuid == request.gpu_uuid
        )
        lacking = request.size + sum(theirs) - request.free
        self._contexts[session] = request
        if lacking > 0 and not await self._evictor.free_up(request.gpu_uuid, lacking):
            self.end(session)
            raise OutOfMemoryError(
                f"waking needs {render.size(lacking)} more than is free on the GPU, and no idle "
                "model can be parked for that; stop what else is using the GPU"
            )

    def end(self, session: Session) -> None:
        self._contexts.pop(session, None)


def _leases_on_all(replica: Replica) -> list[Lease]:
    """No shard is parked while a client of any other is awake."""
    return [lease for each in replica.shards for lease in leases_on(each)]


def _may_be_asked(replica: Replica) -> bool:
    leases = _leases_on_all(replica)
    if replica.pinned or any(each.awaited for each in replica.shards) or not leases:
        return False
    return all(lease.may_sleep for lease in leases)
