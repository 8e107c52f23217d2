"""Asking idle clients to sleep, so that their models can be parked."""

import logging

from weighthost._protocol import messages
from weighthostd.core import eviction
from weighthostd.core.replicas import Replica
from weighthostd.state.daemon_state import DaemonState

log = logging.getLogger(__name__)

# A call under way ends first, and then the client needs about a second.
ASK_SECONDS = 10.0


async def ask_to_sleep(state: DaemonState, tier: str, lacking: int) -> bool:
    """Whether all clients of one replica, the first that can, fell asleep."""
    for replica in eviction.sleep_candidates(state.catalog, state.pool, tier, lacking):
        if await _ask_clients(state, replica):
            return True
    return False


async def _ask_clients(state: DaemonState, replica: Replica) -> bool:
    asked = eviction.leases_to_ask(replica)
    if not asked:  # Its clients have changed while another replica's were being asked.
        return False
    log.info("asking the clients of %s to sleep", replica)
    for lease in asked:
        lease.tell(messages.PleaseSleep())
    return await state.until(
        lambda: not any(lease in lease.replica.leases for lease in asked), replica.name, ASK_SECONDS
    )
