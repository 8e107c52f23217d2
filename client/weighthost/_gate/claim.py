"""What a sleeper knows of its weights, so that any process can lease the same ones again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from weighthost._protocol import messages
from weighthost._rpc.connection import Connection
from weighthost._rpc.deadline import Deadline
from weighthost._rpc.lease import Lease, Target
from weighthost._rpc.pieces import Piece
from weighthost.errors import ModelNotFoundError


@dataclass(frozen=True)
class Claim:
    socket: str
    model: Target
    pieces: Sequence[Piece]
    label: str
    lineage: list[bytes]
    digest: str | None
    layout: bytes

    @classmethod
    def of(cls, lease: Lease) -> Claim:
        facts = lease.pieces, lease.label, lease.lineage, lease.digest
        return cls(lease.socket, lease.model, *facts, _layout(lease))

    def look_up(self, connection: Connection, deadline: Deadline) -> str | None:
        """The digest that the daemon has under this number. Raises if nobody could attach that."""
        name, version, gpu_uuid = self.model
        request = messages.Find(name, False, version, shards=True)
        for replica in connection.request(request, messages.Models, deadline=deadline).models:
            if replica.gpu_uuid == gpu_uuid:
                return replica.digest
        raise ModelNotFoundError(f"{name}@{version} is no longer on {gpu_uuid or 'the CPU'}")

    def redeem(
        self, connection: Connection, digest: str | None, deadline: Deadline, old: Lease | None
    ) -> Lease:
        """`digest` is from `look_up`. The new lease takes the place of `old`, if there is one."""
        follows = bool(old and old.follow)
        new = Lease(connection, self.model, self.label, follows, old, deadline, self.pieces)
        # A daemon that has lost its state may have given the number to other weights.
        is_same = new.lineage == self.lineage or (digest and digest == self.digest)
        if is_same and _layout(new) == self.layout:
            return new
        new.close()
        what = "another layout" if is_same else "other weights"
        raise ModelNotFoundError(f"the daemon has {what} under that number")


def _layout(lease: Lease) -> bytes:
    """Equal for leases that have each tensor in the same place."""
    import xxhash

    segments = [(each.kind, each.size) for each in lease.manifest.segments]
    return xxhash.xxh3_128_digest(repr((segments, lease.manifest.tensors)).encode())
