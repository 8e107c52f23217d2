"""Deciding when digests are taken: in the background and in turn, unless somebody needs one.

Every version gets a digest of its content, which tells whether files with new times have really
changed. A replica also gets a digest of each part if some user may attach it but not load it, or
a model that shares its parts: by those, the next daemon checks what such a user hands back.
"""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

from weighthost._common import render
from weighthost._protocol.messages import Load
from weighthost._transport.channel import close_all, duplicate_all
from weighthost.errors import MismatchError, SourceError, UsageError, WeightHostError
from weighthostd.common.async_io import cancel_all
from weighthostd.core import jobs
from weighthostd.core.eviction import users_of
from weighthostd.core.history import Version
from weighthostd.core.pool import PoolEntry
from weighthostd.core.replicas import Replica, State
from weighthostd.state import sources
from weighthostd.state.daemon_state import DaemonState
from weighthostd.workers.loaders import Loaders, Turns, pauses

log = logging.getLogger(__name__)


# For a digest that somebody is waiting for.
_ATTEMPTS = 3


@dataclasses.dataclass(eq=False)
class _Due:
    """A digest that has not been taken yet."""

    replica: Replica
    of: Literal["content", "parts"]
    part_ids: set[bytes]
    hurry: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    # Whether the pool has freed one of the parts, which this may be keeping alive.
    outlives_a_part: bool = False


class Digests:
    def __init__(self, state: DaemonState, loaders: Loaders) -> None:
        self._state, self._catalog, self._loaders = state, state.catalog, loaders
        self._tasks: dict[_Due, asyncio.Task[None]] = {}
        # A queue for each kind, so that a large model's content does not hold up the parts.
        self._turns = {"content": Turns(lambda: 1), "parts": Turns(lambda: 1)}
        self._closing: set[asyncio.Future[None]] = set()
        state.on_free.append(self._freed)

    async def take(self, job: jobs.Work, fds: Sequence[int], what: str) -> jobs.Done:
        async with self._loaders.run(job, fds, what) as run:
            return run.done

    def begin(self, replica: Replica) -> None:
        """Take the content digest of a version that is on its devices, unless it has one."""
        first, shards = replica.shards[0], replica.shards
        if self.has_or_expects(first) or not all(each.on_device for each in shards):
            return
        ids = [id for each in shards for id in each.part_ids]
        # File descriptors of its own, since the replica may be parked before its turn has come.
        try:
            fds = duplicate_all(self._state.pool[id].fd for id in ids)
        except OSError as error:
            log.warning("cannot take the digest of %s: %s", first, error)
            return
        due = _Due(first, "content", set(ids))
        version, results = self._catalog.version(first), [each.loaded for each in shards]

        async def take() -> None:
            if not version.digest:  # A replica on another device may have come first.
                digests = await self._of_version(due, version, results, fds)
                version.digest, version.files_digest = digests
            if due.hurry.is_set():
                self._state.write(first.name)
            else:  # The next daemon can take it again.
                self._state.write_soon(first.name)

        self._schedule(due, take).add_done_callback(lambda _: self._let_go(fds))

    def _let_go(self, fds: Sequence[int]) -> None:
        """On a thread: the last close frees the memory, which would hold up an update's clients."""
        closing = asyncio.get_running_loop().run_in_executor(None, close_all, fds)
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)

    def has_or_expects(self, replica: Replica) -> bool:
        """Whether the replica's content digest has been taken, or is on its way."""
        if self._catalog.version(replica).digest:
            return True
        return any(due.replica is replica and due.of == "content" for due in self._tasks)

    async def finish(self, name: str) -> None:
        """Wait for the content digests of this name's versions."""
        for replica in self._catalog.listed(name):
            self.begin(replica)  # A restart may have come before its turn.
        wanted = [due for due in self._tasks if due.replica.name == name and due.of == "content"]
        for due in wanted:
            due.hurry.set()
        if wanted:
            await asyncio.wait([self._tasks[due] for due in wanted])

    async def adopt(self, replicas: Sequence[Replica], request: Load, files: Sequence[int]) -> bool:
        """Whether these files hold this version's content. If so, they become its source."""
        first, source = replicas[0], sources.identify(request, files)
        if not can_compare(first) or first.differs_from == source:
            return False
        version, reload = self._catalog.version(first), sources.reload_spec(request, files)
        await self.finish(first.name)
        same = False
        with contextlib.suppress(SourceError, MismatchError, UsageError):  # A load says why.
            done = await self.take(jobs.DigestSource(request), files, first.name)
            same = version.matches(done.digests, inherits_files=request.brings_no_files)
        if sources.identify(request, files) != source:
            raise SourceError(f"{source.path} changed while it was being read; try again")
        if not same:
            first.differs_from = source
            return False
        for replica in replicas:
            if replica in self._catalog and not replica.lost:
                self._state.take_files(replica, reload, files)
                replica.source, replica.reload = source, reload
        self._catalog.changed(first.name)
        return True

    async def confirm(self, replica: Replica) -> bool:
        """Whether the replica's files seemed changed, and have turned out to be the same."""
        pool, reload = self._state.pool, replica.reload
        if not (reload and replica in self._catalog and sources.why_not_readable(replica, pool)):
            return False
        files = duplicate_all(pool[file.id].fd for file in reload.files)
        try:
            return await self.adopt([replica], reload.request, files)
        finally:
            close_all(files)

    async def watch(self) -> None:
        """Record the digests of the parts of each replica that comes to need them."""
        while True:
            if self._state.settings.access.has_other_users:
                begun = {due.replica for due in self._tasks if due.of == "parts"}
                lacking = [r for r in self._catalog if r not in begun and self._lacks_parts(r)]
                for replica in lacking:
                    due = _Due(replica, "parts", set(replica.part_ids))
                    task = self._schedule(due, functools.partial(self._record_parts, replica))
                    task.add_done_callback(lambda _: self._state.notify_change())
            await self._state.wait_for_change()

    async def settle(self) -> None:
        """Wait until no digest keeps alive what the pool has freed."""
        if tasks := [task for due, task in self._tasks.items() if due.outlives_a_part]:
            await asyncio.wait(tasks)
        if self._closing:
            await asyncio.wait(self._closing)

    async def close(self) -> None:
        await cancel_all(self._tasks.values())

    def _schedule(self, due: _Due, take: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        task = self._tasks[due] = asyncio.create_task(self._keep_trying(due, take))
        task.add_done_callback(lambda _: self._tasks.pop(due))
        return task

    async def _keep_trying(self, due: _Due, take: Callable[[], Awaitable[None]]) -> None:
        # A new version's first clients get the machine to themselves for one pause. The parts'
        # digests cannot wait, since a restart before them may lose the replica.
        urgent = due.of == "parts"
        waits = itertools.chain([0], pauses()) if urgent else pauses()

        async def await_turn(pause: float, turn: contextlib.AsyncExitStack) -> None:
            await asyncio.sleep(pause)
            await turn.enter_async_context(self._turns[due.of].take(urgent=urgent))

        for attempt, pause in enumerate(waits, 1):
            async with contextlib.AsyncExitStack() as turn:
                hurried = asyncio.create_task(due.hurry.wait())
                in_turn = asyncio.create_task(await_turn(pause, turn))
                try:
                    await asyncio.wait([hurried, in_turn], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    await cancel_all([hurried, in_turn])
                try:
                    return await take()
                except (WeightHostError, OSError) as error:
                    log.warning("cannot take the digest of %s: %s", due.replica, error)
            if due.hurry.is_set() and attempt >= _ATTEMPTS:
                return

    def _freed(self, entry: PoolEntry) -> None:
        for due, task in self._tasks.items():
            if entry.part.id in due.part_ids:
                due.outlives_a_part = True
                if due.of == "content" and due.replica.reload and due.replica in self._catalog:
                    due.hurry.set()  # Only the digest can vouch for the files from now on.
                elif not task.cancelling():
                    task.cancel()

    async def _of_version(
        self, due: _Due, version: Version, shards: Sequence[jobs.LoadResult], fds: Sequence[int]
    ) -> tuple[bytes, ...]:
        """A set's digests are taken over its shards' own. Stored records rely on this."""
        rest, digests, nan = iter(fds), [], list[str]()
        for loaded in shards:
            job = jobs.DigestContent(loaded.manifest, loaded.parts, not due.hurry.is_set())
            own = [next(rest) for _ in loaded.parts]
            done = await self.take(job, own, due.replica.name)
            digests.append(done.digests)
            nan += done.nan
        if nan:
            version.nan = render.plain(render.some([name[:200] for name in dict.fromkeys(nan)], 4))
            log.warning("%s@%d has NaN in %s", due.replica.name, version.number, version.nan)
        if shards[0].shard.is_whole:
            return digests[0]
        places = [loaded.shard.order for loaded in shards]
        columns = ([*zip(places, column, strict=True)] for column in zip(*digests, strict=True))
        return tuple(hashlib.sha256(ascii(column).encode()).digest() for column in columns)

    def _lacks_parts(self, replica: Replica) -> bool:
        return (
            not replica.digests
            and replica.on_device
            and replica.state != State.UNLOADED
            and replica.loaded.handles != "ipc"
            and self._may_come_unvouched(replica)
        )

    def _may_come_unvouched(self, replica: Replica) -> bool:
        """Whether a user may hand its parts back who may not load every model that has them."""
        rule = self._state.settings.access.rule
        audience, sharers = rule(replica.name).audience, users_of(self._state.pool.of(replica))
        return any(not audience <= rule(each.name).load for each in sharers)

    async def _record_parts(self, replica: Replica) -> None:
        if replica not in self._catalog or not self._lacks_parts(replica):
            return
        pool, loaded = self._state.pool, replica.loaded
        # What it shares with other replicas, such as a fine-tune's base, is not read again.
        others = users_of(pool[id] for id in replica.part_ids)
        known = {id: d for r in others for id, d in zip(r.part_ids, r.digests, strict=False)}
        if parts := tuple(part for part in loaded.parts if part.id not in known):
            fds = [pool[part.id].fd for part in parts]
            done = await self.take(jobs.Digest(loaded.gpu_uuid, parts), fds, replica.name)
            known.update(zip((part.id for part in parts), done.digests, strict=True))
        if replica.loaded is loaded and replica in self._catalog:
            replica.digests = tuple(known[id] for id in replica.part_ids)
            self._catalog.changed(replica.name)
            log.info("recorded the digests of %s", replica)


def can_compare(replica: Replica) -> bool:
    """Whether the digest of the replica's files can be taken without loading them."""
    loaded = replica.loaded
    return not (loaded.keeps_code or any(each.route == "private" for each in loaded.runners))
