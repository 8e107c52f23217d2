"""What a replica has on its way in: reused parts, reserved room, and parts of its own."""

import abc
import dataclasses
from collections import Counter
from collections.abc import Sequence

from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._protocol.names import CPU
from weighthostd.core.jobs import LoadResult
from weighthostd.core.replicas import ReloadSpec, Replica
from weighthostd.lifecycle import small_files
from weighthostd.lifecycle.sharing import Sharing
from weighthostd.memory.evictor import Evictor
from weighthostd.state.daemon_state import DaemonState

# Each offered part is a file descriptor in the loader. The oldest are the bases, so they go first.
MAX_OFFERED = 512

# A packed manifest for the new replica to follow, and the ids of the parts that it names.
Layout = tuple[bytes | None, list[bytes]]


class Reservation(Closing):
    """Answers a loader or a publisher. Until it is closed, what it holds stays where it is."""

    # Whether it waits for earlier loads that are alike, and later ones for it.
    queued = True

    def __init__(self, state: DaemonState, evictor: Evictor, sharing: Sharing, name: str) -> None:
        self._state, self._evictor, self._sharing, self.name = state, evictor, sharing, name
        self._budgets = evictor.budgets
        self.reserved: Counter[str] = Counter()
        # By GPU: the current version, where that is a package whose code the new one may keep.
        self.packages: dict[str | None, LoadResult] = {}
        # How to read that package again, for a rollback of the new weights.
        self.package: ReloadSpec | None = None
        # The replicas that have been handed over. They become visible together.
        self.finished: list[LoadResult] = []
        self._owes_small_files = False
        self._settled: set[bytes] = set()
        self._arriving: Counter[str] = Counter()

    @abc.abstractmethod
    async def _layout(self, request: messages.Borrow) -> Layout:
        """What the replica builds on."""

    @abc.abstractmethod
    def _predecessor(self) -> Replica | None:
        """The replica whose configuration is kept by weights that bring none."""

    def build_on(self, package: LoadResult, spec: ReloadSpec | None) -> None:
        """The new weights keep this package's code. Its parts must be on their device."""
        files = [file.id for file in spec.files] if spec else []
        self._state.pool.hold(self, [part.id for part in package.parts] + files)
        self._settled.update(files)
        self.packages[package.gpu_uuid], self.package = package, spec

    async def offer(self, request: messages.Borrow) -> tuple[messages.Lent, list[int]]:
        pool = self._state.pool
        layout, ids = await self._layout(request)
        pool.hold(self, ids)
        offered = [pool[id] for id in ids]
        if request.kind != "ipc":
            if self.queued:
                await self._sharing.queue(self, request)
            offered += [e for e in self._sharing.alike(request) if e not in offered][:MAX_OFFERED]
            pool.hold(self, [entry.part.id for entry in offered])
        before = self._predecessor()
        configuration = before.loaded.configuration if before else ()
        parts = tuple(entry.part for entry in offered)
        return messages.Lent(layout, parts, configuration), [entry.fd for entry in offered]

    async def reserve(self, request: messages.Reserve) -> None:
        tier, size = request.gpu_uuid or CPU, max(0, request.size)
        self._settled.update(request.kept)
        self._state.pool.release(self, but=self._settled)
        self._give_up(tier)
        self._budgets.totals.setdefault(tier, request.total)
        await self._evictor.reserve(self.name, tier, size)
        self.reserved[tier] = self._arriving[tier] = size
        self._budgets.arriving[tier] += size

    def take(self, loaded: LoadResult, fds: Sequence[int]) -> None:
        """Hold a finished replica's parts, in place of the room that was reserved for them."""
        tier = loaded.gpu_uuid or CPU
        self._state.take(self, loaded.parts, loaded.gpu_uuid, fds)
        self._settled.update(part.id for part in loaded.parts)
        self._unreserve(tier)
        if not loaded.shard.is_whole:
            # A further shard must not wait for room that this one gives up only with that shard.
            self._give_up(tier)
            self._state.notify_change()
        if self._owes_small_files and not small_files.are_in(loaded):
            loaded = dataclasses.replace(loaded, notes=(*loaded.notes, small_files.NOT_KEPT))
        if loaded.keeps_code:
            package = self.packages[loaded.gpu_uuid]
            written = package.bytes - package.shared_bytes
            loaded = dataclasses.replace(
                loaded,
                runners=package.runners,
                unshared=package.unshared,
                shared_bytes=max(0, loaded.bytes - written),
            )
        self.finished.append(loaded)

    def _unreserve(self, tier: str) -> None:
        self._budgets.reserved[tier] -= self.reserved.pop(tier, 0)

    def _give_up(self, tier: str) -> None:
        self._unreserve(tier)
        self._budgets.arriving[tier] -= self._arriving.pop(tier, 0)

    def close(self) -> None:
        for tier in list(self._arriving):
            self._give_up(tier)
        self._state.pool.release(self)
        self._sharing.end(self)
        self._state.notify_change()
