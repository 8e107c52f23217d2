"""Taking over the parts that a client has filled with `weighthost.publish`, after checking them."""

import asyncio
import functools
import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from weighthost._common import render
from weighthost._protocol import MAX_CONFIGURATION_BYTES
from weighthost._protocol.loading import CONFIGURATION, MAX_SMALL_BYTES
from weighthost._protocol.manifest import (
    HASH_ENTRY,
    MANIFEST,
    PART_ID_BYTES,
    PUBLICATION,
    SMALL_MANIFEST_BYTES,
    Manifest,
    Part,
    read_manifest,
    used_bytes,
)
from weighthost._protocol.messages import Borrow, Build, ConfigurationFile, Lent, Publish, Reserve
from weighthost._protocol.names import CPU, builder_in, check_device
from weighthost._protocol.reports import ClientInfo, RunnerInfo
from weighthost._protocol.shards import Shard
from weighthost.errors import NameConflictError, ProtocolError, WaitTimeoutError
from weighthostd.common.job_channel import MAX_FRAME_BYTES
from weighthostd.config.access import Peer
from weighthostd.core.gathering import Gathering
from weighthostd.core.history import Version
from weighthostd.core.jobs import LoadResult
from weighthostd.core.pool import Pool
from weighthostd.core.replicas import PUBLISHED_IDENTITY_BYTES, Replica, Source
from weighthostd.lifecycle import build_limits
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.lifecycle.reservations import Reservation
from weighthostd.lifecycle.versions import NewVersion
from weighthostd.state.sources import sealed_size

log = logging.getLogger(__name__)

# One for each rank that a version may have.
_MAX_TURNS = 256


@dataclass(eq=False)
class _Publisher:
    """One session's share of a version. If it ends early, the version fails for all its ranks."""

    new: NewVersion
    gathering: Gathering
    # What the session is filling now.
    shard: Shard
    # The user, if this is a build that counts against that user's share.
    limited: int | None


class Publications:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._by_session: dict[object, _Publisher] = {}
        # Also those whose last request is being answered.
        self._all: set[_Publisher] = set()
        self._answering: set[object] = set()
        # By name: the gathering that a further rank joins.
        self._open: dict[str, Gathering] = {}
        # By name and rank: the session whose turn it is to publish a build.
        self._builders: dict[tuple[str, int], object] = {}

    async def await_build(
        self, session: object, request: Build, check_may_build: Callable[[], None]
    ) -> list[Replica]:
        """The name's replicas once it is hosted, or none once `session` is to build its rank."""
        name, key = request.name, (request.name, request.rank)
        while True:
            replicas = [] if request.again else self._daemon.catalog.ready(name)
            if replicas and not any(r.recovering for r in replicas):
                self._builders.pop(key, None)
                return replicas
            if not replicas and self._builders.get(key, session) is session:
                check_may_build()
                if list(self._builders.values()).count(session) > _MAX_TURNS:
                    raise ProtocolError(f"a session may have {_MAX_TURNS} turns to build")
                self._builders[key] = session
                if request.tier:
                    await self._daemon.evictor.clear_for_a_load(request.tier)
                return []
            await self._daemon.wait_for_change(name)

    async def borrow(self, session: object, request: Borrow, peer: Peer) -> tuple[Lent, list[int]]:
        """Begin a replica: the session's first, or a further one of the same version."""
        if session in self._answering:
            raise ProtocolError("a session that publishes makes one request at a time")
        name, publisher = request.name, self._by_session.get(session)
        if not (publisher and publisher.new.name == name and publisher.new.finished):
            self._abandon(session)
            await self._wait_for_load(name)
            self._abandon(session)
            gathering = self._open.get(name)
            if request.shard.world_size == 1:
                gathering = Gathering(name, 1)
            elif gathering is None or gathering.has_ended:
                gathering = self._open[name] = Gathering(name, request.shard.world_size)
            new, access = NewVersion(self._daemon, name, None), self._daemon.settings.access
            is_build = access.builder_of(name) == peer.uid
            if is_build:
                new.may_read = functools.partial(access.may_attach, peer)
            limited = peer.uid if is_build and not access.is_loader(peer) else None
            publisher = _Publisher(new, gathering, request.shard, limited)
            self._all.add(publisher)
            self._by_session[session] = publisher
        publisher.shard = request.shard
        try:
            publisher.gathering.join(publisher, request.shard)
        finally:
            self._daemon.notify_change(name)
        return await publisher.new.offer(request)

    async def reserve(self, session: object, request: Reserve) -> None:
        publisher, tier = self._publisher(session, request.name), request.gpu_uuid or CPU
        budgets = self._daemon.budgets
        if publisher.limited is not None:
            budgets.totals.setdefault(check_device(tier), request.total)
            await budgets.name_of(tier)
        elif request.gpu_uuid:  # Budgets depend on it, so a loader's word replaces any other.
            budgets.totals[tier] = request.total
        await publisher.new.reserve(request, functools.partial(self._check_share, publisher, tier))

    def _check_share(self, publisher: _Publisher, tier: str, more: int = 0) -> None:
        if publisher.limited is not None:
            under_way = [each.new for each in self._all if each.limited == publisher.limited]
            build_limits.check_share(self._daemon, publisher.limited, tier, more, under_way)

    async def publish(
        self, session: object, request: Publish, fds: Sequence[int], client: ClientInfo, user: str
    ) -> list[Replica]:
        """Take over one replica. After the last, return the version's, this rank's first."""
        publisher = self._publisher(session, request.name)
        del self._by_session[session]  # No other request may end it meanwhile.
        self._answering.add(session)
        try:
            publisher.gathering.check_step(request.after, request.missed)
            if request.shard != publisher.shard:
                raise ProtocolError("Borrow and Publish name the same shard")
            loaded = await _describe(self._daemon, request, fds, publisher.new)
            if builder_in(request.name) is not None or publisher.limited is not None:
                build_limits.check_form(self._daemon, request, loaded)
            publisher.new.take(loaded, fds[:-1])
            self._check_share(publisher, CPU)  # No room is reserved for files.
            if request.more:
                self._by_session[session] = publisher
                return []
            await self._gather(publisher, request, user)
            gathering = publisher.gathering
            if not gathering.replicas:
                gathering.replicas = self._commit(publisher, request, client, user)
            return sorted(gathering.replicas, key=lambda r: r.shard.rank != request.shard.rank)
        finally:
            self._answering.discard(session)
            if self._by_session.get(session) is not publisher:
                self._close(publisher)

    def end(self, session: object) -> None:
        """The next process that waits takes over any build that `session` has not published."""
        self._abandon(session)
        for name, rank in [key for key, builder in self._builders.items() if builder is session]:
            del self._builders[name, rank]
            self._daemon.notify_change(name)

    def _abandon(self, session: object) -> None:
        if publisher := self._by_session.pop(session, None):
            self._close(publisher)

    def _publisher(self, session: object, name: str) -> _Publisher:
        publisher = self._by_session.get(session)
        if publisher is None or publisher.new.name != name:
            raise ProtocolError("Borrow, Reserve and Publish come in that order, for one name")
        return publisher

    def _close(self, publisher: _Publisher) -> None:
        gathering = publisher.gathering
        gathering.leave(publisher)
        self._all.discard(publisher)
        if self._open.get(gathering.name) is gathering:
            del self._open[gathering.name]
            self._daemon.notify_change(gathering.name)
        publisher.new.close()

    async def _wait_for_load(self, name: str) -> None:
        """A load under way may bring a package, whose code the published weights must keep."""
        await self._daemon.until(lambda: name not in self._daemon.loads, name)

    async def _gather(self, publisher: _Publisher, request: Publish, user: str) -> None:
        """Wait for the other ranks. Raises if the version has failed."""
        gathering = publisher.gathering
        terms = {"user": user, "metadata": json.loads(request.metadata), "stage": request.stage}
        terms |= {"pin": request.pin, "transient": request.transient, "own_code": request.own_code}
        gathering.check_step(request.after, request.missed)
        gathering.arrive(publisher.new.finished, terms)
        if not await self._daemon.until(
            lambda: gathering.has_ended or not gathering.missing, request.name, request.timeout
        ):
            late = render.some([*map(str, gathering.missing)])
            why = f"rank {late} did not publish within {request.timeout:g} s"
            gathering.fail(WaitTimeoutError, f"{why}; all ranks publish at once, to one daemon")
        if not gathering.has_ended:
            await self._wait_for_load(request.name)
        gathering.check_step(request.after, request.missed)

    def _commit(
        self, publisher: _Publisher, request: Publish, client: ClientInfo, user: str
    ) -> list[Replica]:
        name, pool, results = request.name, self._daemon.pool, publisher.gathering.results
        current = self._daemon.catalog.ready(name)
        if results[0].runners:
            keeps = [r.loaded.runners and results[0].shares_code_with(r.loaded) for r in current]
        else:
            keeps = [not r.loaded.runners for r in current]
        if current and not request.own_code and not any(keeps):
            raise NameConflictError(
                f"{name} got other code while these weights were being published; publish again"
            )
        source = Source(os.urandom(PUBLISHED_IDENTITY_BYTES), f"published by {client}")
        # Freeing the previous version takes longer than a copy, so it follows the reply.
        before = object()
        pool.hold(before, [id for each in current for id in each.part_ids])
        asyncio.get_running_loop().call_soon(pool.release, before)
        about = Version(
            source=source.path, user=user, metadata=request.metadata, by_content=request.by_content
        )
        about.dtype = self._daemon.catalog.dtype_of(name)
        about.key = self._daemon.catalog.key_of(name)
        replicas = publisher.new.commit(source, results, about, request)
        for each in replicas[0].shards:
            log.info("%s was %s: %s", each, source.path, render.size(each.loaded.bytes))
        return replicas


async def _describe(
    daemon: Daemon, request: Publish, fds: Sequence[int], reservation: Reservation
) -> LoadResult:
    """The replica that these make. The last holds the Publication, and is not a part of it."""
    size, own_code = sealed_size(fds[-1]), request.own_code
    if size > MAX_FRAME_BYTES:
        raise ProtocolError(f"a publication of {size} bytes is over the limit")
    publication = PUBLICATION.unpack(os.pread(fds[-1], size, 0))
    packed, parts = publication.manifest, publication.parts
    if size < SMALL_MANIFEST_BYTES:
        manifest = read_manifest(packed)
    else:  # On a thread, so as not to hold up other requests.
        manifest = await asyncio.to_thread(MANIFEST.unpack, packed)
    _check_manifest(manifest, parts)
    if not own_code and bool(manifest.runners) != (manifest.gpu_uuid in reservation.packages):
        raise ProtocolError("a publication has the runners that were offered to it, and no others")
    tier = manifest.gpu_uuid or CPU
    device = await daemon.budgets.name_of(tier)
    _check_parts(reservation, parts, fds[:-1], daemon.pool, tier)
    # A new part must not pass for one that is only on disk now.
    dropped = {id for r in daemon.catalog if r.saved and not r.in_memory for id in r.part_ids}
    if any(part.id in dropped and part.id not in daemon.pool for part in parts):
        raise ProtocolError("a publication names a part that was not offered to it")
    used, private = used_bytes(manifest, len(parts)), max(0, publication.private_bytes)
    return LoadResult(
        device=device,
        device_bytes=daemon.budgets.totals.get(tier, 0),
        gpu_uuid=manifest.gpu_uuid,
        handles="vmm" if manifest.gpu_uuid else "memfd",
        manifest=packed,
        parts=parts,
        used=used,
        bytes=sum(used) + private,
        shared_bytes=sum(used) - (_written_bytes(manifest) if own_code else 0),
        private_bytes=private,
        tensors=len(manifest.tensors),
        segments=len(manifest.segments),
        keeps_code=bool(manifest.runners) and not own_code,
        runners=tuple(RunnerInfo(render.plain(r.model_name), r.route) for r in manifest.runners),
        unshared=publication.unshared,
        notes=tuple(map(render.plain, publication.notes)),
        configuration=tuple(
            ConfigurationFile(f.name, os.pread(fds[f.descriptor], f.size, f.offset))
            for f in manifest.files
            if f.name in CONFIGURATION
        ),
        shard=request.shard,
    )


def _written_bytes(manifest: Manifest) -> int:
    """The size of the storages that each client of a package copies."""
    constants = (each for runner in manifest.runners for each in runner.constants if each.private)
    tensors = (manifest.tensors[each.tensor] for each in constants)
    return sum(size for _, _, size in {(t.segment, t.offset, t.nbytes) for t in tensors})


def _check_parts(
    reservation: Reservation, parts: Sequence[Part], fds: Sequence[int], pool: Pool, tier: str
) -> None:
    if not len(parts) == len({part.id for part in parts}) == len(fds):
        raise ProtocolError("a publication has one descriptor for each of its different parts")
    needed = 0
    for part, fd in zip(parts, fds, strict=True):
        if entry := pool.get(part.id):
            if reservation not in entry.users or entry.part != part:
                raise ProtocolError("a publication names a part that was not offered to it")
            continue
        if len(part.id) != PART_ID_BYTES or len(part.samples) % HASH_ENTRY.size or part.size < 0:
            raise ProtocolError("a part's id, size or samples are malformed")
        if part.kind != "vmm" and sealed_size(fd) != part.size:
            raise ProtocolError("a part's size is not that of its memfd")
        if part.kind == ("memfd" if tier == CPU else "vmm"):
            needed += part.size
    if needed > reservation.reserved[tier]:
        raise ProtocolError("a publication takes more than was reserved for it")


def _check_manifest(manifest: Manifest, parts: Sequence[Part]) -> None:
    """A mistake here would be a fault in every client."""
    kinds = {"vmm", "memfd", "file"} if manifest.gpu_uuid else {"memfd", "file"}
    # A package may keep all its weights inside its library.
    if not (manifest.segments or manifest.runners) or any(p.kind not in kinds for p in parts):
        raise ProtocolError("a publication has segments: memfds and, on a GPU, vmm ones")
    by_index = dict(enumerate(parts))
    for segment in manifest.segments:
        part = by_index.get(segment.descriptor)
        if part is None or (part.kind, part.size) != (segment.kind, segment.size):
            raise ProtocolError("a segment is not the part that it names")
    for file in (*manifest.files, *(each for runner in manifest.runners for each in runner.files)):
        part = by_index.get(file.descriptor)
        room = part.size if part and part.kind == "file" else -1
        if not 0 <= file.offset <= file.offset + file.size <= room:
            raise ProtocolError(f"the manifest puts {file.name!r} outside its part")
    for runner in manifest.runners:
        library = by_index.get(runner.descriptor)
        known = (0 <= each.tensor < len(manifest.tensors) for each in runner.constants)
        if library is None or library.kind != "file" or not all(known):
            raise ProtocolError("a runner's library or one of its constants is not in the manifest")
    if sum(file.size for file in manifest.files) > MAX_SMALL_BYTES + 2 * MAX_CONFIGURATION_BYTES:
        raise ProtocolError("a publication's configuration is over the limit")
    sizes = dict(enumerate(segment.size for segment in manifest.segments))
    for tensor in manifest.tensors:
        if not 0 <= tensor.offset <= tensor.offset + tensor.nbytes <= sizes.get(tensor.segment, -1):
            raise ProtocolError(f"the manifest puts {tensor.name!r} outside its segment")
