"""Receiving a version, shard after shard, until this node's daemon has staged it."""

import contextlib
from collections.abc import Mapping, Sequence

from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._protocol.manifest import MANIFEST
from weighthost._protocol.reports import DaemonStatus
from weighthost._publish.transfer import placement
from weighthost._publish.transfer.description import Chunk, Description, chunks_of
from weighthost._publish.transfer.digests import Original
from weighthost._publish.transfer.replica import IncomingReplica
from weighthost._rpc.connection import Connection
from weighthost._rpc.current import current_replicas
from weighthost._segments.cuda import Gpu
from weighthost._segments.hashing import Hasher
from weighthost._segments.reusable import ReusableParts
from weighthost._transport.address import StrPath


class Incoming(Closing):
    """If this is closed before the last shard is finished, the daemon keeps nothing.

    After that, `version` is this daemon's number for the version. It is staged, unless the daemon's
    current version was the same already. `devices` and `like_source` go to `placement.choose`.
    """

    replica: IncomingReplica
    chunks: list[list[Chunk]]

    def __init__(
        self,
        socket: StrPath | None,
        description: Description,
        label: str,
        devices: Sequence[str] = (),
        *,
        like_source: bool = True,
        pin: bool | None = None,
    ) -> None:
        self.version = 0
        self.is_staged = False
        self._description, self._label = description, label
        self._pin = (description.pinned or None) if pin is None else pin
        self._manifests = [MANIFEST.unpack(s.publication.manifest) for s in description.shards]
        self._unchanged = True
        with contextlib.ExitStack() as owned:
            self._connection = connection = owned.enter_context(Connection(socket))
            self._open = owned.enter_context(contextlib.ExitStack())
            default = connection.request(messages.Status(), DaemonStatus).device
            self._current = current = current_replicas(connection, description.name)
            self._gpus = [
                placement.choose(
                    description, index, manifest, devices, current, default, like_source=like_source
                )
                for index, manifest in enumerate(self._manifests)
            ]
            self._owned = owned.pop_all()

    def begin(self, shard: int) -> list[int]:
        """The shard's parts that the daemon may have."""
        self._shard = shard
        self.chunks = chunks_of(self._description.shards[shard], self._manifests[shard])
        self.replica = self._replica_on(self._gpus[shard][0])
        return self.replica.may_have

    def reserve(self, digests: Mapping[int, bytes]) -> list[int]:
        """The parts to be sent to `replica`, given the digests of those that `begin` named."""
        return self.replica.reserve(digests)

    def finish(self, checksums: Mapping[int, bytes]) -> None:
        """Check the parts that were sent, and hand the shard to the daemon."""
        others = self._gpus[self._shard][1:]
        with self._open:
            first = self._hand_over(self.replica, checksums, last=not others)
            if first and others:
                self._copy(first, others)

    def _copy(self, first: ReusableParts, gpus: Sequence[Gpu | None]) -> None:
        """Further devices get their replicas from the first, so the bytes travel once."""
        with Hasher() as hasher:
            original = Original(hasher, first, self.chunks)
            for gpu in gpus:
                with self._replica_on(gpu) as replica:
                    lacking = replica.reserve(original.digests(replica.may_have))
                    checksums = original.checksums(lacking)
                    for part in lacking:
                        for chunk in self.chunks[part]:
                            replica.write(chunk, original.read(chunk))
                    self._hand_over(replica, checksums(), last=gpu is gpus[-1])

    def _replica_on(self, gpu: Gpu | None) -> IncomingReplica:
        name, shard = self._description.name, self._shard
        described, manifest = self._description.shards[shard], self._manifests[shard]
        replica = IncomingReplica(self._connection, name, described, manifest, self.chunks, gpu)
        return self._open.enter_context(replica)

    def _hand_over(
        self, replica: IncomingReplica, checksums: Mapping[int, bytes], *, last: bool
    ) -> ReusableParts | None:
        replica.check(checksums)
        description = self._description
        more = not last or self._shard + 1 < len(description.shards)
        self._unchanged &= replica.is_current
        if self._unchanged and self._current and not more:
            self.version = self._current[0].version
            return None
        request = messages.Publish(
            *(description.name, 0, self._label, self._pin),
            stage=True,
            metadata=description.metadata,
            more=more,
            own_code=True,
        )
        parts, version = replica.publish(request)
        if version is not None:
            self.version, self.is_staged = version, True
        return self._open.enter_context(parts)

    def close(self) -> None:
        self._owned.close()
