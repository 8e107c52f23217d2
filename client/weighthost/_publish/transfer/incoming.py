"""Receiving a version, shard after shard, until this node's daemon has staged it."""

import contextlib
from collections.abc import Mapping, Sequence

from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._protocol.reports import DaemonStatus
from weighthost._publish.channel import ClientChannel
from weighthost._publish.transfer import placement
from weighthost._publish.transfer.description import Chunk, Description, chunks_of
from weighthost._publish.transfer.digests import Original
from weighthost._publish.transfer.replica import IncomingReplica
from weighthost._rpc.connection import Connection
from weighthost._rpc.current import current_replicas
from weighthost._segments.cuda import Gpu
from weighthost._segments.hashing import Hasher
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
        self._unchanged = True
        with contextlib.ExitStack() as owned:
            connection = owned.enter_context(Connection(socket))
            self._channel = ClientChannel(connection)
            self._open = owned.enter_context(contextlib.ExitStack())
            default = connection.request(messages.Status(), DaemonStatus).device
            self._current = current = current_replicas(connection, description.name)
            self._gpus = [
                placement.choose(
                    description, at, devices, current, default, like_source=like_source
                )
                for at in range(len(description.shards))
            ]
            self._owned = owned.pop_all()

    def begin(self, shard: int) -> list[int]:
        """The shard's parts that the daemon may have."""
        self._shard = shard
        self.chunks = chunks_of(self._description.shards[shard])
        self.replica = self._open.enter_context(self._replica_on(self._gpus[shard][0]))
        return self.replica.may_have

    def reserve(self, digests: Mapping[int, bytes]) -> list[int]:
        """The parts to be sent to `replica`, given the digests of those that `begin` named."""
        return self.replica.reserve(digests)

    def finish(self, checksums: Mapping[int, bytes]) -> None:
        """Check the parts that were sent, and hand the shard to the daemon."""
        others = self._gpus[self._shard][1:]
        with self._open:
            self._hand_over(self.replica, checksums, last=not others)
            if others:
                self._copy(others)

    def _copy(self, gpus: Sequence[Gpu | None]) -> None:
        """Further devices get their replicas from the first, so the bytes travel once."""
        with self.replica.published_parts() as first, Hasher() as hasher:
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
        name, described = self._description.name, self._description.shards[self._shard]
        return IncomingReplica(self._channel, name, described, self.chunks, gpu)

    def _hand_over(
        self, replica: IncomingReplica, checksums: Mapping[int, bytes], *, last: bool
    ) -> None:
        replica.check(checksums)
        description = self._description
        more = not last or self._shard + 1 < len(description.shards)
        self._unchanged = self._unchanged and replica.is_current
        if self._unchanged and self._current and not more:
            self.version = self._current[0].version
            return
        request = messages.Publish(
            description.name,
            descriptors=0,
            label=self._label,
            pin=self._pin,
            stage=True,
            metadata=description.metadata,
            more=more,
            shard=description.shards[self._shard].shard,
            own_code=True,
        )
        if replicas := replica.publish(request):
            self.version, self.is_staged = replicas[0].version, True

    def close(self) -> None:
        self._owned.close()
