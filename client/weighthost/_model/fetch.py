"""Getting a lease on a name's current version, on a thread that no call has to wait for."""

import threading
from collections.abc import Sequence

from weighthost import errors
from weighthost._common.background import Background
from weighthost._model.mapped_version import MappedVersion
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc.admin import find
from weighthost._rpc.connection import Connection, Deadline
from weighthost._rpc.lease import Lease, Target
from weighthost._rpc.pieces import Piece


class Fetch:
    """Once `job` is done, `lease` is the new lease, or None if `old` is on the current version.

    Owns that lease until `take` is called. With `asked`, any current version will do. With
    `version`, that one stands for the current one.
    """

    def __init__(
        self,
        old: Lease,
        *,
        asked: bool,
        instead_of: "Fetch | None" = None,
        version: int | None = None,
    ) -> None:
        self.old, self.replaced = old, old.replaced
        self.lease: Lease | None = None
        # The version at new addresses, kept for the next try if calls were in the way.
        self.rebuilt: MappedVersion | None = None
        self._asked, self._instead_of, self._version = asked, instead_of, version
        self._connection: Connection | None = None
        self._closed = False
        self._lock = threading.RLock()
        self.job = Background(self._run)

    @property
    def is_outdated(self) -> bool:
        if (lease := self.lease) and lease.poll() and lease.replaced:
            return True
        return self.replaced != self.old.replaced

    def _run(self) -> None:
        if self._instead_of:
            self._instead_of.close()
            self._instead_of = None
        connection = Connection(self.old.socket)
        try:
            with self._lock:
                self._connection = connection
            lease = None if self._closed else self._lease_current(connection)
        except BaseException:
            connection.close()
            raise
        with self._lock:
            self.lease, self._connection = lease, None
            if lease is None:
                connection.close()
            elif self._closed:
                self.close()

    def _lease_current(self, connection: Connection) -> Lease | None:
        old = self.old
        name, version, gpu_uuid = old.model
        wanted = name if self._version is None else f"{name}@{self._version}"
        while True:
            replica = _counterpart(old, find(connection, wanted, Deadline()))
            if replica.version == version and not old.orphaned:
                return None
            if not self._asked:
                refuse_to_go_back(old, replica)
            try:
                target = Target(name, replica.version, gpu_uuid)
                return Lease(connection, target, old.label, old.follow, old)
            except errors.ModelNotFoundError:
                continue  # The version was replaced between the two requests.

    def after_fork(self) -> None:
        self._lock, self._instead_of = threading.RLock(), None
        self.close()

    def take(self) -> None:
        self.lease = self.rebuilt = None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for unfinished in (self._instead_of, self.lease):
                if unfinished:
                    unfinished.close()
            if self._connection:
                self._connection.abort()
            self.take()


def _counterpart(old: Lease, replicas: Sequence[ModelInfo]) -> ModelInfo:
    """The replica that takes the place of the lease's first piece. Raises if a piece has none."""
    by_piece, first = {Piece.of(each): each for each in replicas}, replicas[0]
    if all(piece in by_piece for piece in old.pieces):
        return by_piece[old.pieces[0]]
    if first.shard.is_whole and old.pieces[0].shard.is_whole:
        why = f"is on {first.device} only; load it with --device {old.model.gpu_uuid or 'cpu'} too"
    else:
        why = "is split over ranks or devices in another way than this version; attach it afresh"
    raise errors.IncompatibleError(f"{first.name}@{first.version} {why}")


def refuse_to_go_back(old: Lease, current: ModelInfo) -> None:
    """Nobody has rolled back, so a follower must not get older weights than its own."""
    advice = "load or publish the newer weights again, or call refresh() to go back"
    if current.fell_back:
        raise errors.WeightHostError(
            f"the daemon fell back to version {current.version} ({current.fell_back}); {advice}"
        )
    if current.version < old.model.version and (old.orphaned or not old.connected):
        raise errors.WeightHostError(
            f"the daemon has lost this version, and serves version {current.version}; {advice}"
        )
