"""Getting a lease on another version, on a thread that no call has to wait for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from weighthost import errors
from weighthost._common.background import Background
from weighthost._common.closing import Closing
from weighthost._common.locks import reentrant_lock
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc.admin import find
from weighthost._rpc.connection import Connection
from weighthost._rpc.deadline import Deadline
from weighthost._rpc.lease import Lease
from weighthost._rpc.pieces import Piece
from weighthost._transport.address import StrPath

# Opens a connection, which the fetch closes unless the new lease has taken it over.
Connect = Callable[[StrPath | None, Deadline | None], Connection]

# Given the old lease, if there is one, returns the lease to move to, or None to stay.
Choose = Callable[[Any, Connect], Lease | None]


class Fetch(Closing):
    """One run of `choose`, which the first wait for `job` starts and `close` cuts short.

    Once `job` is done, `lease` or `error` is the outcome. The fetch owns that lease until `take`.
    """

    def __init__(self, old: Lease | None, choose: Choose, instead_of: Fetch | None = None) -> None:
        """`instead_of` is closed on this fetch's thread, where no interrupt can split that."""
        self.old = old
        # When this fetch was made: how often `old` had been told of another version, and of which.
        self.news = old.replaced if old else 0
        self.successor = old.successor if old else 0
        self.lease: Lease | None = None
        self.error: Exception | None = None
        # What has been built on `lease`, kept for the next try if calls were in the way.
        self.rebuilt: Any = None
        self._instead_of = instead_of
        self._connection: Connection | None = None
        self._closed = False
        self._lock = reentrant_lock()
        self.job = Background(functools.partial(self._run, choose))

    def _run(self, choose: Choose) -> None:
        if self._instead_of:
            self._instead_of.close()
            self._instead_of = None
        lease = None
        try:
            lease = choose(self.old, self._connect)
        except Exception as error:
            self.error = error
        with self._lock:
            if self._connection and lease is None:
                self._connection.close()
            self.lease, self._connection = lease, None
            if self._closed:
                self.close()

    def _connect(self, socket: StrPath | None, deadline: Deadline | None) -> Connection:
        connection = Connection(socket, deadline)
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = connection
            if self._closed:
                connection.abort()
        return connection

    def result(self) -> Lease | None:
        """Wait for the job, and return its lease or raise its error."""
        self.job.wait()
        if self.error:
            raise self.error
        return self.lease

    @property
    def is_outdated(self) -> bool:
        """Whether the fetched version has itself been replaced."""
        lease = self.lease
        return lease is not None and lease.poll() and lease.replaced > 0

    def take(self) -> None:
        """The new lease is the caller's from now on."""
        self.lease = self.rebuilt = None

    def after_fork(self) -> None:
        self._lock, self._instead_of = reentrant_lock(), None
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for unfinished in (self._instead_of, self.lease):
                if unfinished:
                    unfinished.close()
            if self._connection:
                self._connection.abort()
            self.take()
            self.error = None  # Its traceback may refer to a whole model.


def lease_current(
    old: Lease, connect: Connect, *, version: int | None = None, may_go_back: bool = False
) -> Lease | None:
    """Lease `version`, or else the current one, in the pieces of `old`. None if `old` is on it."""
    if version is None and (lease := _lease_successor(old, connect)):
        return lease
    connection = connect(old.socket, None)
    wanted = old.model.name if version is None else f"{old.model.name}@{version}"

    def choose() -> Sequence[ModelInfo]:
        replicas = _counterparts(old, find(connection, wanted, Deadline()))
        if replicas[0].version == old.model.version and not old.orphaned:
            return ()
        if not may_go_back:
            refuse_to_go_back(old, replicas[0])
        return replicas

    return Lease.current(connection, choose, old.label, old.follow, old)


def _lease_successor(old: Lease, connect: Connect) -> Lease | None:
    """One try at the version that the daemon has named. It saves a request while calls wait."""
    successor = old.successor
    if successor and old.connected and not old.orphaned:
        with contextlib.suppress(errors.ModelNotFoundError):
            current = old.model._replace(version=0)
            lease = Lease(connect(old.socket, None), current, old.label, old.follow, old)
            if lease.model.version == successor:
                return lease
            lease.close()
    return None


def _counterparts(old: Lease, replicas: Sequence[ModelInfo]) -> list[ModelInfo]:
    """The replicas that take the place of the lease's pieces. Raises if a piece has none."""
    by_piece, first = {Piece.of(each): each for each in replicas}, replicas[0]
    if all(piece in by_piece for piece in old.pieces):
        return [by_piece[piece] for piece in old.pieces]
    if first.shard.is_whole and old.pieces[0].shard.is_whole:
        why = f"is on {first.device} only; load it with --device {old.model.gpu_uuid or 'cpu'} too"
    else:
        why = "is split over ranks or devices in another way than this version; attach it afresh"
    raise errors.IncompatibleError(f"{first.name}@{first.version} {why}")


def refuse_to_go_back(old: Lease, current: ModelInfo) -> None:
    """Raise if `current` is older than the follower's weights, although nobody has rolled back."""
    advice = "load or publish the newer weights again, or call refresh() to go back"
    if current.fell_back:
        raise errors.WeightHostError(
            f"the daemon fell back to version {current.version} ({current.fell_back}); {advice}"
        )
    if current.version >= old.model.version:
        return
    if not old.await_renewal():
        raise errors.WeightHostError(
            f"the daemon serves version {current.version}, and has not taken this version back "
            "since its restart; a later call will ask again, or call refresh() to go back"
        )
    if old.orphaned:
        raise errors.WeightHostError(
            f"the daemon has lost this version, and serves version {current.version}; {advice}"
        )
