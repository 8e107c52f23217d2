"""Getting a sleeping mapping's weights back from the daemon."""

import contextlib
from collections.abc import Callable

from weighthost import errors
from weighthost._common.closing import Closing
from weighthost._model.attached_model import AttachedModel
from weighthost._model.fetch import Connect, Fetch, lease_current
from weighthost._protocol import messages
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc.connection import Connection
from weighthost._rpc.deadline import PASSING, Deadline
from weighthost._rpc.lease import Lease
from weighthost._weights.mapping import Mapping

# Even at the deadline, the daemon gets this long to hand the weights over.
_GRACE_SECONDS = 1.0


def look_up(connection: Connection, lease: Lease, deadline: Deadline) -> ModelInfo:
    """The daemon's report on the lease's replica. Raises if nobody could attach that again."""
    name, version, gpu_uuid = lease.model
    request = messages.Find(name, False, version, shards=True)
    for replica in connection.request(request, messages.Models, deadline=deadline).models:
        if replica.gpu_uuid == gpu_uuid:
            return replica
    raise errors.ModelNotFoundError(f"{name}@{version} is no longer on {gpu_uuid or 'the CPU'}")


class Return(Closing):
    """`fetch` takes a new lease, and needs no CUDA. `finish` then maps the weights.

    `follower` is the attached model, if that follows and is on this mapping.
    """

    def __init__(
        self, mapping: Mapping, follower: AttachedModel | None, deadline: Deadline
    ) -> None:
        self.mapping, self._follower, self._deadline = mapping, follower, deadline
        self._is_newer = False
        self.fetch = Fetch(mapping.lease, self._choose)

    def _choose(self, old: Lease, connect: Connect) -> Lease:
        """A version that needs other addresses is left to the next update, unless ours is lost."""
        follower = self._follower
        if follower and (new := self._lease_newer(old, connect, follower.can_swap)):
            return new
        try:
            return self._lease_same(old, connect(old.socket, self._deadline))
        except errors.ModelNotFoundError as error:
            if follower and (new := self._lease_newer(old, connect, follower.can_rebuild_asleep)):
                return new
            raise errors.ModelNotFoundError(
                f"{old.model.name}@{old.model.version} was lost while this process slept "
                f"({error}); drop that model with its modules and views and load it again, "
                "or restart the process"
            ) from None

    def _lease_newer(
        self, old: Lease, connect: Connect, will_do: Callable[[Lease], bool]
    ) -> Lease | None:
        with contextlib.ExitStack() as undo:
            try:
                new = lease_current(old, connect)
                if new and will_do(undo.enter_context(new)):
                    self._is_newer = True
                    undo.pop_all()
                    return new
            except PASSING:
                raise
            except errors.WeightHostError:
                pass  # The follower will meet the same error once it is awake, and warn.
        return None

    def _lease_same(self, old: Lease, connection: Connection) -> Lease:
        digest = look_up(connection, old, self._deadline).digest
        new = Lease(connection, old.model, old.label, old.follow, old, self._deadline)
        # A daemon that has lost its state may have given the number to other weights.
        if new.lineage != old.lineage and not (digest and digest == old.digest):
            new.close()
            raise errors.ModelNotFoundError("the daemon has other weights under that number")
        if not self.mapping.fits(new.manifest):
            new.close()
            raise errors.ModelNotFoundError("it has come back with another layout")
        return new

    def wait(self) -> None:
        """Wait for the fetch to end, whether with a lease or with an error."""
        if not self.fetch.job.wait(max(self._deadline.left(), _GRACE_SECONDS)):
            name = self.mapping.lease.model.name
            raise errors.WaitTimeoutError(f"{name} is not back on its device")

    def finish(self) -> None:
        if self._follower and self._is_newer:
            self._follower.update_asleep(self.fetch)
        elif self.fetch.lease:
            self.mapping.wake(self.fetch.lease)
            self.fetch.take()

    def close(self) -> None:
        self.fetch.close()
