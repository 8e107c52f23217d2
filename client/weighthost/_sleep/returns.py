"""Leasing weights again that a sleeper has let go of, or a newer version of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from weighthost import errors
from weighthost._gate.claim import Claim
from weighthost._model.attached_model import AttachedModel
from weighthost._model.fetch import Connect, Fetch, lease_current
from weighthost._rpc.deadline import PASSING, Deadline
from weighthost._rpc.lease import Lease
from weighthost._weights.mapping import Mapping


class Return:
    """`fetch` takes a new lease, and needs no CUDA. `finish` then maps the weights.

    `follower` is the attached model, if that follows and is on this mapping.
    """

    def __init__(
        self, mapping: Mapping, follower: AttachedModel | None, deadline: Deadline
    ) -> None:
        self.mapping, self._follower, self._deadline = mapping, follower, deadline
        self._is_newer = self._is_found = self.needs_new_addresses = False
        self.fetch = Fetch(mapping.lease, self._choose)

    def _choose(self, old: Lease, connect: Connect) -> Lease:
        """A version that needs other addresses is left to the next update, unless ours is lost."""
        follower = self._follower
        if follower and (new := self._lease_newer(old, connect, follower.can_swap)):
            return new
        try:
            claim, connection = Claim.of(old), connect(old.socket, self._deadline)
            digest = claim.look_up(connection, self._deadline)
            self._is_found = True
            return claim.redeem(connection, digest, self._deadline, old)
        except errors.ModelNotFoundError as error:
            if follower and (new := self._lease_newer(old, connect, follower.can_rebuild_asleep)):
                self.needs_new_addresses = True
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

    def newer_claim(self) -> Claim | None:
        """Wait until the version is chosen, though not until it is back. None is the old one."""
        while not (self._is_found or self._deadline.passed or self.fetch.job.wait(0.001)):
            pass
        if not self._is_found:
            self.wait()
        return Claim.of(self.fetch.lease) if self._is_newer and self.fetch.lease else None

    def wait(self) -> None:
        """Wait for the lease, or raise."""
        # Even at the deadline, the daemon gets a second to hand the weights over.
        if not self.fetch.job.wait(max(self._deadline.left(), 1.0)):
            name = self.mapping.lease.model.name
            raise errors.WaitTimeoutError(f"{name} is not back on its device")
        self.fetch.result()

    def finish(self) -> None:
        if self._follower and self._is_newer:
            self._follower.update_asleep(self.fetch)
        elif self.fetch.lease:
            self.mapping.wake(self.fetch.lease)
            self.fetch.take()
