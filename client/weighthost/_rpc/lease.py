"""A lease: this process's hold on one version of a model, or on one rank's shard of it."""

import contextlib
import dataclasses
import math
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from weighthost._common import render
from weighthost._common.closing import Closing
from weighthost._common.locks import reentrant_lock
from weighthost._protocol import MAX_REQUEST_BYTES, messages
from weighthost._protocol.manifest import Manifest, read_manifest
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc import lease_monitor
from weighthost._rpc.connection import Connection
from weighthost._rpc.current import use_current
from weighthost._rpc.deadline import Deadline
from weighthost._rpc.pieces import Piece, joined
from weighthost._rpc.presence import default_label as default_label
from weighthost._rpc.presence import identity
from weighthost._transport import dealer  # noqa: F401  A first attach must not wait for pyzmq.
from weighthost._transport.channel import close_all, duplicate_all
from weighthost.errors import AccessDeniedError, ModelNotFoundError, WeightHostError

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.25

# Called once a lease's `asked_to_sleep_at` has changed. They must not wait.
on_asked_to_sleep: list[Callable[[], None]] = []


class Target(NamedTuple):
    """A version on a device. Version 0 asks for the current one, if that is there now."""

    name: str
    version: int
    gpu_uuid: str | None


class Lease(Closing):
    """Takes `connection` over: the daemon ends the lease when the connection is closed.

    Owns the file descriptors that came with the manifest, and hands them to a daemon that has
    restarted. For a follower, `replaced` grows whenever another version may have become current.
    `orphaned` says that the daemon no longer knows this version.
    """

    def __init__(
        self,
        connection: Connection,
        model: Target,
        label: str | None,
        follow: bool,
        known: "Lease | None" = None,
        deadline: Deadline | None = None,
        pieces: Sequence[Piece] = (),
        on_replaced: "Callable[[Lease], None] | None" = None,
    ) -> None:
        """`known` is the lease that this one is to replace. Its manifest may well be the same.

        `pieces` are the shards to hold: by default those of `known`, or else the whole model.
        `on_replaced` is called whenever `replaced` grows, and is by default that of `known` too.
        """
        if known:
            pieces, on_replaced = pieces or known.pieces, on_replaced or known._on_replaced
        self.pieces: Sequence[Piece] = pieces or [Piece(model.gpu_uuid)]
        self.socket = connection.address.path
        self.label = render.plain(label or default_label())
        self.follow = follow
        self.replaced = 0
        # The version that the daemon has last named as current, if a follower may move to it.
        self.successor = 0
        self.orphaned = False
        self.asked_to_sleep_at = -math.inf
        # The version's content digest, if the daemon knew it when this lease went to sleep.
        self.digest: str | None = None
        self._sleep: list[messages.Sleep] = []
        self._on_replaced: Callable[[Lease], None] | None = on_replaced
        self._connection = connection
        self._resuming: Connection | None = None
        self._notices: dict[type, messages.Notice] = {}
        self._closed = False
        self._pause = _FIRST_PAUSE_SECONDS
        # Reentrant, since a finalizer may call `close` on the thread that holds the lock.
        self._lock = reentrant_lock()
        self.fds: list[int] = []
        self._liveness: list[int] = []
        try:
            replies = self._attach(model, deadline)
            self.model = model._replace(version=replies[0].version)
            self.packed = b"".join(reply.manifest for reply in replies)
            self.parts = tuple(part for reply in replies for part in reply.parts)
            self._copies = [(reply.copy, len(reply.parts)) for reply in replies]
            self.manifest: Manifest
            if known and (known.packed, len(known.parts)) == (self.packed, len(self.parts)):
                self.manifest = known.manifest
            else:
                manifests = [read_manifest(reply.manifest) for reply in replies]
                self.manifest = joined(manifests, [count for _, count in self._copies])
            _all.add(self)
            lease_monitor.listen(connection.fileno(), self._on_readable)
        except BaseException:
            self._close_fds()  # The connection stays the caller's, who may ask again.
            raise

    @classmethod
    def current(
        cls,
        connection: Connection,
        choose: Callable[[], Sequence[ModelInfo]],
        label: str | None,
        follow: bool = False,
        known: "Lease | None" = None,
    ) -> "Lease | None":
        """Lease the pieces that `choose` looks up, and ask again if their version was replaced.

        If `choose` returns none, there is no lease, and `connection` stays the caller's.
        """

        def take(replicas: Sequence[ModelInfo]) -> Lease | None:
            if not replicas:
                return None
            first, pieces = replicas[0], [Piece.of(each) for each in replicas]
            target = Target(first.name, first.version, first.gpu_uuid)
            return cls(connection, target, label, follow, known, pieces=pieces)

        return use_current(choose, take)

    def _attach(self, model: Target, deadline: Deadline | None) -> list[messages.Attached]:
        connection, version = self._connection, model.version or None
        replies: list[messages.Attached] = []
        for gpu_uuid, shard in self.pieces:
            request = messages.Attach(
                model.name,
                version,
                gpu_uuid,
                self.label,
                self.follow,
                shard,
                direct=True,
                process=identity(),
            )
            reply = connection.request(
                request,
                messages.Attached,
                deadline=deadline,
                meanwhile=lease_monitor.running,
                on_frame=self._on_frame,
            )
            received = connection.take_fds(reply.descriptors)
            self.fds += received[: len(reply.parts)]
            self._liveness += received[len(reply.parts) :]
            version = reply.version
            replies.append(reply)
        return replies

    @property
    def connected(self) -> bool:
        return self._connection.fileno() >= 0

    @property
    def lineage(self) -> list[bytes]:
        """What identifies the replicas through parking, reading again and restarts."""
        return [id[: messages.LINEAGE_BYTES] for id, _ in self._copies]

    def files(self, is_wanted: Callable[[str], bool] = lambda name: True) -> dict[str, bytes]:
        """A tokenizer's files take long to read, so a caller may choose by name."""
        return {
            file.name: os.pread(self.fds[file.descriptor], file.size, file.offset)
            for file in self.manifest.files
            if is_wanted(file.name)
        }

    def notify(self, notice: messages.Notice) -> None:
        """Never waits. The last notice of each type is sent again when the lease is renewed."""
        with self._lock:
            notice = _within_limit(notice)
            self._notices[type(notice)] = notice
            self._connection.notify(notice)

    def has_sent(self, kind: type) -> bool:
        return kind in self._notices

    def sleep(self, note: str = "") -> None:
        """Keep the version, but not its memory. A daemon that is away is told on its return."""
        name, version, _ = self.model
        with self._lock:
            self._sleep = [
                messages.Sleep(
                    name, version, gpu_uuid, self.label, self.follow, note, shard, identity()
                )
                for gpu_uuid, shard in self.pieces
            ]
            self._close_fds()
            if self.connected:
                with contextlib.suppress(WeightHostError):
                    for request in self._sleep:
                        self._connection.request(request, messages.Reserved, deadline=Deadline(0))

    @property
    def asleep(self) -> bool:
        return bool(self._sleep)

    def retract(self, kind: type) -> None:
        self._notices.pop(kind, None)

    def inherit_notices(self, old: "Lease") -> None:
        for kind, notice in old._notices.copy().items():
            if kind is not messages.Behind and kind not in self._notices:
                self.notify(notice)

    def poll(self) -> bool:
        """Read the daemon's frames, without waiting. Returns false if the daemon has gone."""
        with self._lock:
            try:
                self._connection.poll(self._on_frame)
            except WeightHostError:
                return False
        return True

    def _on_frame(self, frame: messages.Frame) -> None:
        if isinstance(frame, messages.Replaced):
            self._note_replaced(frame.version)
        elif isinstance(frame, messages.PleaseSleep):
            self.asked_to_sleep_at = time.monotonic()
            for listener in on_asked_to_sleep:
                listener()

    def _note_replaced(self, successor: int = 0) -> None:
        if self.follow:
            self.successor = successor
            self.replaced += 1
            if self._on_replaced:
                self._on_replaced(self)

    def _on_readable(self) -> None:
        with self._lock:
            if not self.poll():
                self._hang_up()
                lease_monitor.call_later(0, self.renew)

    def _hang_up(self) -> None:
        if self.connected:
            lease_monitor.forget(self._connection.fileno())
            self._connection.abort()  # The monitor's poll keeps a closed socket open for a while.
            self._connection.close()

    def renew(self) -> None:
        """Take the lease again, after the daemon's restart or a fork, or keep trying to.

        The mapping keeps the memory alive with or without a lease, so no call fails for this.
        """
        if self._closed or self.connected:
            return
        try:
            self._resume()
            self._pause = _FIRST_PAUSE_SECONDS
        except AccessDeniedError:
            # Let the daemon stop waiting for this client. It may yet trust another one.
            self._replace_liveness([])
            self._note_replaced()
            lease_monitor.call_later(5.0, self.renew)
        except (WeightHostError, OSError):
            lease_monitor.call_later(self._pause, self.renew)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)

    def await_renewal(self) -> bool:
        """Now that a daemon answers, give the lease monitor time to come round to it.

        Returns whether it has, so that `orphaned` speaks of that daemon.
        """
        end = time.monotonic() + 3 * _LONGEST_PAUSE_SECONDS
        while not (self.orphaned or (self.poll() and self.connected)):
            if time.monotonic() > end:
                return False
            time.sleep(_FIRST_PAUSE_SECONDS / 4)
        return True

    def _resume(self) -> None:
        with contextlib.ExitStack() as attempt:
            connection = attempt.enter_context(Connection(self.socket))
            with self._lock:
                if self._closed:
                    return
                # `close` must not wait for the daemon, so it aborts this connection instead.
                self._resuming = connection
                fds, sleep = duplicate_all(self.fds), self._sleep
            orphaned, liveness = False, []
            try:
                if sleep:
                    for request in sleep:
                        connection.request(request, messages.Reserved)
                else:
                    liveness = self._hand_back(connection, fds)
            except ModelNotFoundError:
                orphaned = True
            finally:
                close_all(fds)
            with self._lock:
                # The daemon takes this to mean that the next call will hear its news.
                self._replace_liveness(liveness)
                self.orphaned = orphaned
                # The daemon counts an orphaned follower as behind while its session is open.
                if not self._closed and (self.follow or not orphaned):
                    self._connection, self._resuming = connection, None
                    lease_monitor.listen(connection.fileno(), self._on_readable)
                    attempt.pop_all()
                    for notice in list(self._notices.values()):
                        connection.notify(notice)
                    if self._sleep and self._sleep is not sleep:  # It fell asleep meanwhile.
                        self.sleep(self._sleep[0].note)
                if orphaned:
                    self._note_replaced()

    def _hand_back(self, connection: Connection, fds: list[int]) -> list[int]:
        """Returns the new liveness locks."""
        name, version, _ = self.model
        liveness: list[int] = []
        try:
            for copy, count in self._copies:
                request = messages.Resume(
                    name, copy, count, self.label, self.follow, version, identity()
                )
                reply = connection.request(request, messages.Resumed, fds=fds[:count])
                liveness += connection.take_fds(reply.descriptors)
                fds = fds[count:]
        except BaseException:
            close_all(liveness)
            raise
        return liveness

    def _replace_liveness(self, fds: list[int]) -> None:
        """While a liveness lock is open, the next daemon knows that the replica has a client."""
        with self._lock:
            if not self._closed:
                fds, self._liveness = self._liveness, fds
        close_all(fds)

    def _close_fds(self) -> None:
        held, self.fds, self._liveness = self.fds + self._liveness, [], []
        close_all(held)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._close_fds()  # First, so that freeing the memory falls to the daemon.
            self._hang_up()
            if self._resuming:
                self._resuming.abort()


def _within_limit(notice: messages.Notice) -> messages.Notice:
    """The daemon ends a session that sends too large a frame."""
    if isinstance(notice, messages.Behind):
        return messages.Behind(notice.reason[:500])
    if isinstance(notice, messages.Usage) and not _fits(notice):
        groups = [dataclasses.replace(g, tensors=g.tensors[:8]) for g in notice.unshared]
        notice = messages.Usage(notice.shared_bytes, tuple(groups))
        while not _fits(notice):
            half = notice.unshared[: len(notice.unshared) // 2]
            notice = messages.Usage(notice.shared_bytes, half)
    return notice


def _fits(notice: messages.Notice) -> bool:
    return len(messages.FRAME.pack(notice)) <= MAX_REQUEST_BYTES


_all: "weakref.WeakSet[Lease]" = weakref.WeakSet()


def _after_fork() -> None:
    for lease in list(_all):
        lease._lock = reentrant_lock()
        lease._replace_liveness([])


os.register_at_fork(after_in_child=_after_fork)
