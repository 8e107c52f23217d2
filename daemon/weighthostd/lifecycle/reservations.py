"""What a replica has on its way in: reused parts, reserved room, and parts of its own."""

import abc
import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Sequence

from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._protocol.manifest import HASH_BYTES
from weighthost._protocol.names import CPU
from weighthost.errors import WeightHostError
from weighthostd.core.catalog import Visible
from weighthostd.core.jobs import LoadResult
from weighthostd.core.pool import PoolEntry
from weighthostd.core.replicas import ReloadSpec, Replica
from weighthostd.lifecycle import small_files
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.state.daemon_state import OTHER_LOAD_SECONDS

log = logging.getLogger(__name__)

# Each offered part is a file descriptor in the loader. The oldest are the bases, so they go first.
MAX_OFFERED = 512

# A packed manifest for the new replica to follow, and the ids of the parts that it names.
Layout = tuple[bytes | None, list[bytes]]


class Reservation(Closing):
    """Answers a loader or a publisher. Until it is closed, what it holds stays where it is."""

    # Whether it waits for earlier loads that are alike, and later ones for it.
    queued = True

    def __init__(self, daemon: Daemon, name: str) -> None:
        self._daemon, self.name = daemon, name
        self.reserved: Counter[str] = Counter()
        # By GPU: the current version, where that is a package whose code the new one may keep.
        self.packages: dict[str | None, LoadResult] = {}
        # How to read that package again, for a rollback of the new weights.
        self.package: ReloadSpec | None = None
        # The replicas that have been handed over. They become visible together.
        self.finished: list[LoadResult] = []
        # Of a build: which models its builder may attach, and the proof of its bytes.
        self.may_read: Visible = lambda name: False
        self._proof = b""
        self._owes_small_files = False
        self._settled: set[bytes] = set()
        self._arriving: Counter[str] = Counter()

    @abc.abstractmethod
    async def _layout(self, request: messages.Borrow) -> Layout:
        """What the replica builds on."""

    def _predecessor(self) -> Replica | None:
        """The replica whose configuration is kept by weights that bring none."""
        return next(iter(self._daemon.catalog.ready(self.name)), None)

    def build_on(self, package: LoadResult, spec: ReloadSpec | None) -> None:
        """The new weights keep this package's code. Its parts must be on their device."""
        files = [file.id for file in spec.files] if spec else []
        self._daemon.pool.hold(self, [part.id for part in package.parts] + files)
        self._settled.update(files)
        self.packages[package.gpu_uuid], self.package = package, spec

    async def offer(self, request: messages.Borrow) -> tuple[messages.Lent, list[int]]:
        pool, self._proof = self._daemon.pool, request.proof[:32]
        layout, ids = await self._layout(request)
        pool.hold(self, ids)
        offered = [pool[id] for id in ids]
        if request.kind != "ipc":
            if self.queued:
                await self._queue(request)
            offered += [e for e in self._alike(request) if e not in offered][:MAX_OFFERED]
            pool.hold(self, [entry.part.id for entry in offered])
        before = self._predecessor()
        configuration = before.loaded.configuration if before else ()
        parts = tuple(entry.part for entry in offered)
        return messages.Lent(layout, parts, configuration), [entry.fd for entry in offered]

    async def reserve(
        self, request: messages.Reserve, check: Callable[[int], None] = lambda more: None
    ) -> None:
        """`check` may refuse so many more bytes."""
        tier, size = request.gpu_uuid or CPU, max(0, request.size)
        self._settled.update(request.kept)
        self._daemon.pool.release(self, but=self._settled)
        self._give_up(tier)
        self._daemon.budgets.totals.setdefault(tier, request.total)
        check(size)
        await self._daemon.evictor.reserve(self.name, tier, size, request.free)
        self.reserved[tier] = self._arriving[tier] = size
        self._daemon.budgets.arriving[tier] += size
        try:
            check(0)  # Others may have reserved meanwhile.
        except WeightHostError:
            self._give_up(tier)
            raise

    def take(self, loaded: LoadResult, fds: Sequence[int]) -> None:
        """Hold a finished replica's parts, in place of the room that was reserved for them."""
        tier = loaded.gpu_uuid or CPU
        new = [part.id for part in loaded.parts if part.id not in self._daemon.pool]
        self._daemon.take(self, loaded.parts, loaded.gpu_uuid, fds)
        for id in new:
            self._daemon.pool[id].proof = self._proof
        self._settled.update(part.id for part in loaded.parts)
        self._daemon.budgets.reserved[tier] -= self.reserved.pop(tier, 0)
        if not loaded.shard.is_whole:
            # A further shard must not wait for room that this one gives up only with that shard.
            self._give_up(tier)
            self._daemon.notify_change()
        if self._owes_small_files and not small_files.are_in(loaded):
            loaded = dataclasses.replace(loaded, notes=(*loaded.notes, small_files.NOT_KEPT))
        if loaded.keeps_code and self.packages:  # A saved replica has all that already.
            package = self.packages[loaded.gpu_uuid]
            written = package.bytes - package.shared_bytes
            loaded = dataclasses.replace(
                loaded,
                runners=package.runners,
                unshared=package.unshared,
                shared_bytes=max(0, loaded.bytes - written),
            )
        self.finished.append(loaded)

    def _give_up(self, tier: str) -> None:
        self._daemon.budgets.reserved[tier] -= self.reserved.pop(tier, 0)
        self._daemon.budgets.arriving[tier] -= self._arriving.pop(tier, 0)

    def close(self) -> None:
        for tier in list(self._arriving):
            self._give_up(tier)
        self._daemon.pool.release(self)
        self._daemon.borrowers.pop(self, None)
        self._daemon.notify_change()

    async def _queue(self, request: messages.Borrow) -> None:
        """Wait for earlier loads with tensors in common, since only finished ones are reused."""
        borrowers, hashes = self._daemon.borrowers, _hashes(request)
        borrowers.setdefault(self, []).append(request)
        for other in [*itertools.takewhile(lambda each: each is not self, borrowers)]:
            for theirs in borrowers.get(other, ()):
                may_share = self._may_share(request, theirs.name, theirs.gpu_uuid, theirs.kind)
                if may_share and not hashes.isdisjoint(_hashes(theirs)):
                    log.info("%s waits for %s, to share its tensors", self.name, theirs.name)
                    await self._wait_for(other)
                    break

    async def _wait_for(self, other: object) -> None:
        daemon = self._daemon
        await daemon.until(lambda: other not in daemon.borrowers, None, OTHER_LOAD_SECONDS)

    def _alike(self, request: messages.Borrow) -> list[PoolEntry]:
        """The segments that may hold one of the tensors, oldest first."""

        def offers(user: object, entry: PoolEntry) -> bool:
            if not (isinstance(user, Replica) and user.on_device):
                return False
            # Nobody can change a sealed memfd, so it is enough that a builder may know its bytes.
            is_known = self.may_read(user.name) or (entry.proof and entry.proof == self._proof)
            if is_known and request.kind == "memfd" and user.loaded.gpu_uuid is None:
                return True
            return self._may_share(request, user.name, user.loaded.gpu_uuid, user.loaded.handles)

        likely = self._daemon.pool.with_any(_hashes(request))
        return [
            e for e in likely if e.part.kind == request.kind and any(offers(u, e) for u in e.users)
        ]

    def _may_share(self, ours: messages.Borrow, name: str, gpu_uuid: str | None, kind: str) -> bool:
        """Models share only where the same users may attach them."""
        access = self._daemon.settings.access
        same_users = access.rule(name).audience == access.rule(ours.name).audience
        return same_users and (gpu_uuid, kind) == (ours.gpu_uuid, ours.kind)


def _hashes(request: messages.Borrow) -> set[bytes]:
    packed = request.samples
    return {packed[at : at + HASH_BYTES] for at in range(0, len(packed), HASH_BYTES)}
