"""The catalog and the pool, kept in step with each other and with the stored records."""

import asyncio
import contextlib
import dataclasses
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from weighthost._common import render
from weighthost._protocol.manifest import Part
from weighthost.errors import WeightHostError
from weighthostd.config.settings import Settings, Size
from weighthostd.core.catalog import Catalog
from weighthostd.core.history import CONFIGURATION, Version
from weighthostd.core.pool import Pool, PoolEntry
from weighthostd.core.replicas import ReloadSpec, Replica, Residency, State
from weighthostd.state.liveness import LivenessLocks
from weighthostd.state.notify import Notifier
from weighthostd.state.records import (
    FORMAT,
    Configured,
    Ledger,
    Record,
    RecordPacker,
    Records,
    state_directory,
)

log = logging.getLogger(__name__)


# How long a load waits for another: enough for a large model, and an end if that one is stuck.
OTHER_LOAD_SECONDS = 120.0


def stored_name(id: bytes, *, parked: bool) -> str:
    """What systemd's store knows a part as. The next daemon relies on this."""
    return f"{id.hex()}.parked" if parked else id.hex()


class DaemonState:
    def __init__(self, directory: Path, notifier: Notifier, settings: Settings) -> None:
        self.catalog = Catalog(self._changed)
        self.configure(settings)
        self.pool = Pool(self._freed)
        self.records = Records(directory)
        self.saved_records = Records(Path(settings.state or directory, "saved"), synced=True)
        self.serial = 0
        self._packers: dict[str, RecordPacker] = defaultdict(RecordPacker)
        self.locks = LivenessLocks(directory)
        self.notifier = notifier
        self.configured: dict[str, Configured] = {}
        # For a name that serves an earlier version since a restart: what was lost, and why.
        self.fell_back: dict[str, str] = {}
        self.ledger = Ledger(directory.with_suffix(".versions"))
        self._directory = directory
        self.on_change: list[Callable[[str], None]] = []
        self.on_record: list[Callable[[str], None]] = []
        self.on_free: list[Callable[[PoolEntry], None]] = []
        self._changes: dict[str | None, asyncio.Event] = {}
        self._unwritten: dict[str, asyncio.TimerHandle] = {}
        self._failing: set[str] = set()

    def configure(self, settings: Settings) -> None:
        """At the start, and again on SIGHUP."""
        access = dataclasses.replace(settings.access, builder_of=self.catalog.builder_of)
        self.settings = dataclasses.replace(settings, access=access)

    async def wait_for_change(self, name: str | None = None) -> None:
        """Wait until something has changed, or something of `name`."""
        await self._changes.setdefault(name, asyncio.Event()).wait()

    async def until(
        self, condition: Callable[[], object], name: str | None = None, seconds: float | None = None
    ) -> bool:
        """Wait for `condition`, which depends on `name` if given. False after `seconds` in vain."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self.wait_for_change(name)
        return bool(condition())

    def notify_change(self, name: str | None = None) -> None:
        for each in (name, None):
            if each in self._changes:
                self._changes.pop(each).set()

    def take(
        self, user: object, parts: Sequence[Part], gpu_uuid: str | None, fds: Sequence[int]
    ) -> None:
        """Hold these parts for `user`. The descriptors stay the caller's."""
        for part, fd in zip(parts, fds, strict=True):
            if self.pool.get(part.id) is None:
                entry = PoolEntry(part, gpu_uuid, os.dup(fd))
                self.pool.add(entry)
                self._kept(entry)
            self.pool.hold(user, [part.id])

    def take_files(self, user: object, spec: ReloadSpec, fds: Sequence[int]) -> None:
        """Keep a source's files open for `user`, to read it again."""
        self.take(user, [file.part for file in spec.files], None, fds)

    def move(self, entry: PoolEntry, fd: int) -> None:
        """Park or unpark a segment. The pool takes over `fd`, the new copy of its bytes."""
        before = self.pool.move(entry, fd)
        self._kept(entry)
        self._freed(before)

    @contextlib.contextmanager
    def in_use(self, *replicas: Replica) -> Iterator[None]:
        """For the block, these replicas are neither parked nor freed."""
        for replica in replicas:
            replica.awaited += 1
        try:
            yield
        finally:
            for replica in replicas:
                replica.awaited -= 1
                self.catalog.tidy(replica)

    def is_for_disk(self, replica: Replica, version: Version) -> bool:
        """Published weights have no other copy. A configured model's update must not need one."""
        is_update = replica.name in self.settings.preloads and version.user != CONFIGURATION
        return self.can_save(replica) and (replica.source.published or is_update)

    def can_save(self, replica: Replica) -> bool:
        is_lasting = not replica.transient and replica.loaded.handles != "ipc"
        return is_lasting and self.settings.state_limit != Size(0)

    def lose(self, replica: Replica, reason: str) -> None:
        if replica.state == State.CURRENT and not replica.transient and reason != replica.reason:
            log.error("lost %s: %s", replica, reason)
        replica.move_to(Residency.LOST, reason)
        replica.reload = replica.package = None
        replica.saved = ()
        if replica.transient and replica in self.catalog:
            self.catalog.withdraw(replica.shards)
        else:
            self.catalog.changed(replica.name)

    def _changed(
        self, name: str, replicas: Sequence[Replica], gone: Sequence[Replica], urgent: bool
    ) -> None:
        # In this order, so that a record never needs a part that the store has let go of.
        for replica in replicas:
            self.pool.hold(replica, replica.needs)
        if gone and not self.catalog.has(name) and all(r.transient for r in gone):
            # Whatever is hosted on demand has a name of its own, which is never an update's.
            self.catalog.last_version.pop(name, None)
            self.catalog.history.pop(name, None)
        if not any(r.transient for r in replicas):
            self.ledger.note(name, self.catalog.last_version.get(name, 0))
        if urgent or not self.catalog.has(name):
            self.write(name)
        else:
            self.write_soon(name)
        for replica in replicas:
            self.pool.release(replica, but=replica.needs)
        for replica in gone:
            self.pool.release(replica)
            self.locks.remove(replica)
            if replica.in_memory:
                log.info("freed %s: %s", replica, render.size(replica.loaded.bytes))
        for listener in self.on_change:
            listener(name)
        self.notify_change(name)

    def write_soon(self, name: str) -> None:
        """A record that still names a released version does no harm, so releases share a write."""
        if name not in self._unwritten:
            self._unwritten[name] = asyncio.get_running_loop().call_later(0.5, self.write, name)

    def record_of(self, name: str) -> bytes:
        self.serial += 1
        rest = Record(
            format=FORMAT,
            name=name,
            last_version=self.catalog.last_version[name],
            configured=self.configured.get(name),
            copies=(),
            fell_back=self.fell_back.get(name),
            serial=self.serial,
        )
        history = list(self.catalog.history.get(name, {}).values())
        return self._packers[name].pack(rest, self.catalog.of(name), history)

    def write(self, name: str) -> None:
        if timer := self._unwritten.pop(name, None):
            timer.cancel()
        for listener in self.on_record:
            listener(name)
        try:
            if name not in self.catalog.last_version:
                self._packers.pop(name, None)
                self.records.remove(name)
            else:
                self.records.write(name, self.record_of(name))
            self._failing.discard(name)
        except OSError as error:
            if name not in self._failing:
                log.error("cannot record %s, so it would not survive a restart: %s", name, error)
            self._failing.add(name)
            self.write_soon(name)

    def flush(self) -> None:
        for name in list(self._unwritten):
            self.write(name)

    async def keep_directory(self) -> None:
        """Write the records again after something, such as a cleaner of /tmp, has removed them."""
        while True:
            await asyncio.sleep(2)
            for name in self.records.missing():
                with contextlib.suppress(WeightHostError):  # The write says what is wrong.
                    state_directory(str(self._directory))
                self.write(name)

    def _kept(self, entry: PoolEntry) -> None:
        if entry.part.kind != "ipc":
            self.notifier.store(stored_name(entry.part.id, parked=entry.parked), entry.fd)

    def _freed(self, entry: PoolEntry) -> None:
        if entry.part.kind != "ipc":
            self.notifier.remove(stored_name(entry.part.id, parked=entry.parked))
        os.close(entry.fd)
        for listener in self.on_free:
            listener(entry)
