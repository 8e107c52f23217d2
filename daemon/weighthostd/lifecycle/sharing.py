"""Finding the segments that may hold a new replica's tensors already."""

import itertools
import logging

from weighthost._protocol import messages
from weighthost._protocol.manifest import HASH_BYTES
from weighthostd.config.settings import LiveSettings
from weighthostd.core.pool import PoolEntry
from weighthostd.core.replicas import Replica
from weighthostd.state.daemon_state import OTHER_LOAD_SECONDS, DaemonState

log = logging.getLogger(__name__)


class Sharing:
    def __init__(self, state: DaemonState, settings: LiveSettings) -> None:
        self._state, self._settings = state, settings
        # The loads in the order of their coming, each with what it has asked for on each device.
        self._queue: dict[object, list[tuple[messages.Borrow, set[bytes]]]] = {}

    async def queue(self, load: object, request: messages.Borrow) -> None:
        """Wait for earlier loads with tensors in common, since only finished ones are reused.

        Later loads wait for this one until `end`.
        """
        hashes = _hashes(request)
        self._queue.setdefault(load, []).append((request, hashes))
        for other in [*itertools.takewhile(lambda each: each is not load, self._queue)]:
            for theirs, their_hashes in self._queue.get(other, ()):
                may_share = self._may_share(request, theirs.name, theirs.gpu_uuid, theirs.kind)
                if may_share and not hashes.isdisjoint(their_hashes):
                    await self._wait_for(other, theirs.name, request.name)
                    break

    def end(self, load: object) -> None:
        self._queue.pop(load, None)

    def alike(self, request: messages.Borrow) -> list[PoolEntry]:
        """The segments that may hold one of the tensors, oldest first."""

        def offers(user: object) -> bool:
            if not (isinstance(user, Replica) and user.on_device):
                return False
            return self._may_share(request, user.name, user.loaded.gpu_uuid, user.loaded.handles)

        likely = self._state.pool.with_any(_hashes(request))
        return [e for e in likely if e.part.kind == request.kind and any(map(offers, e.users))]

    def _may_share(self, ours: messages.Borrow, name: str, gpu_uuid: str | None, kind: str) -> bool:
        """Models share only where the same users may attach them."""
        access = self._settings.now.access
        same_users = access.rule(name).audience == access.rule(ours.name).audience
        return same_users and (gpu_uuid, kind) == (ours.gpu_uuid, ours.kind)

    async def _wait_for(self, other: object, its_name: str, name: str) -> None:
        log.info("%s waits for the load of %s, to share its tensors", name, its_name)
        if not await self._state.until(lambda: other not in self._queue, None, OTHER_LOAD_SECONDS):
            log.warning("%s goes on without %s after %g s", name, its_name, OTHER_LOAD_SECONDS)


def _hashes(request: messages.Borrow) -> set[bytes]:
    packed = request.samples
    return {packed[at : at + HASH_BYTES] for at in range(0, len(packed), HASH_BYTES)}
