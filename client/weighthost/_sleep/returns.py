"""Getting a sleeping mapping's weights back from the daemon."""

from collections.abc import Callable

from weighthost import errors
from weighthost._common.background import Background
from weighthost._common.closing import Closing
from weighthost._model.attached_model import AttachedModel
from weighthost._model.fetch import Fetch
from weighthost._protocol import messages
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc.connection import Connection, Deadline
from weighthost._rpc.lease import Lease
from weighthost._weights.mapping import Mapping


def look_up(connection: Connection, lease: Lease, deadline: Deadline) -> ModelInfo:
    """The daemon's report on the lease's replica. Raises if nobody could attach that again."""
    name, version, gpu_uuid = lease.model
    request = messages.Find(name, False, version, shards=True)
    for replica in connection.request(request, messages.Models, deadline=deadline).models:
        if replica.gpu_uuid == gpu_uuid:
            return replica
    raise errors.ModelNotFoundError(f"{name}@{version} is no longer on {gpu_uuid or 'the CPU'}")


class Return(Closing):
    """`job` takes a new lease, and needs no CUDA. `finish` then maps the weights.

    `follower` is the attached model, if that follows and is on this mapping.
    """

    def __init__(
        self, mapping: Mapping, follower: AttachedModel | None, deadline: Deadline
    ) -> None:
        self.mapping, self._follower, self._deadline = mapping, follower, deadline
        self._newer: Fetch | None = None
        self._same: Lease | None = None
        self.job = Background(self._lease)

    def _lease(self) -> None:
        """A version that needs other addresses is left to the next update, unless ours is lost."""
        old, follower = self.mapping.lease, self._follower
        if follower and self._lease_newer(follower.can_swap):
            return
        try:
            self._same = self._lease_same(old)
        except errors.ModelNotFoundError as error:
            if not (follower and self._lease_newer(follower.can_rebuild_asleep)):
                raise errors.ModelNotFoundError(
                    f"{old.model.name}@{old.model.version} was lost while this process slept "
                    f"({error}); drop that model with its modules and views and load it again, "
                    "or restart the process"
                ) from None

    def _lease_newer(self, will_do: Callable[[Lease], bool]) -> bool:
        fetch = Fetch(self.mapping.lease, asked=False)
        try:
            if not fetch.job.wait(max(self._deadline.left(), 1.0)):
                raise errors.WaitTimeoutError(f"{fetch.old.model.name} is not back on its device")
            fetch.job.result()
            if fetch.lease and will_do(fetch.lease):
                self._newer = fetch
        except (errors.OutOfMemoryError, errors.WaitTimeoutError, errors.DaemonUnavailableError):
            raise
        except errors.WeightHostError:
            pass  # The follower will meet the same error once it is awake, and warn.
        finally:
            if self._newer is None:
                fetch.close()
        return self._newer is not None

    def _lease_same(self, old: Lease) -> Lease:
        connection = Connection(old.socket, self._deadline)
        try:
            digest = look_up(connection, old, self._deadline).digest
            new = Lease(connection, old.model, old.label, old.follow, old, self._deadline)
        except BaseException:
            connection.close()
            raise
        # A daemon that has lost its state may have given the number to other weights.
        if new.lineage != old.lineage and not (digest and digest == old.digest):
            new.close()
            raise errors.ModelNotFoundError("the daemon has other weights under that number")
        if not self.mapping.fits(new.manifest):
            new.close()
            raise errors.ModelNotFoundError("it has come back with another layout")
        return new

    def finish(self) -> None:
        old = self.mapping.lease
        if self._newer and self._follower:
            self._follower.update_asleep(self._newer)
        elif new := self._same:
            self.mapping.show(new)
            self._same = None
            new.inherit_notices(old)
            old.close()

    def close(self) -> None:
        self.job.wait()
        for unused in (self._newer, self._same):
            if unused:
                unused.close()
