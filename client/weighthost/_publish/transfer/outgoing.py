"""A version that this process holds, to be read by others."""

import contextlib
import dataclasses
import errno
import json
import os
from collections.abc import Iterator, Sequence

from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._protocol.manifest import PUBLICATION, Manifest
from weighthost._protocol.names import split_version
from weighthost._protocol.reports import ModelInfo
from weighthost._protocol.shards import Shard
from weighthost._publish.transfer import placement
from weighthost._publish.transfer.description import Chunk, Description, ShardDescription, Span, cut
from weighthost._publish.transfer.digests import Original
from weighthost._rpc.connection import Connection
from weighthost._rpc.current import use_current
from weighthost._segments.hashing import Hasher
from weighthost._segments.reusable import ReusableParts
from weighthost._transport.address import StrPath
from weighthost._transport.channel import close_all


class Outgoing(Closing):
    """NAME's current version or NAME@N, with a lease on each shard.

    With `retired`, the version may be one that the daemon has to read again.
    """

    def __init__(
        self, socket: StrPath | None, name: str, label: str, *, retired: bool = False
    ) -> None:
        self._label, self._retired = label, retired
        bare, version = split_version(name)
        find = messages.Find(bare, version=version, shards=True, retired=retired)
        with Connection(socket) as connection:
            self.description = use_current(
                lambda: connection.request(find, messages.Models).models,
                lambda rows: self._hold(socket, rows),
            )

    def _hold(self, socket: StrPath | None, rows: Sequence[ModelInfo]) -> Description:
        first = rows[0]
        by_shard: dict[Shard, list[ModelInfo]] = {}
        for row in rows:
            by_shard.setdefault(row.shard, []).append(row)
        with contextlib.ExitStack() as owned:
            connection = owned.enter_context(Connection(socket))  # The leases end with it.
            shards = [self._attach(connection, each, owned) for each in by_shard.values()]
            history = connection.request(messages.History(first.name, False), messages.Versions)
            about = next(each for each in history.versions if each.version == first.version)
            hasher = owned.enter_context(Hasher())  # Last, so that it is closed first.
            self.shards = [Original(hasher, held, shard.chunks) for shard, held in shards]
            self._owned = owned.pop_all()
        described, metadata = tuple(shard for shard, _ in shards), json.dumps(about.metadata)
        return Description(
            first.name, first.version, first.source, metadata, first.pinned, described
        )

    def _attach(
        self, connection: Connection, replicas: Sequence[ModelInfo], owned: contextlib.ExitStack
    ) -> tuple[ShardDescription, ReusableParts]:
        row, gpu = placement.readable(replicas)
        request = messages.Attach(
            row.name,
            row.version,
            row.gpu_uuid,
            self._label,
            shard=row.shard,
            retired=self._retired,
            describe=True,
        )
        attached = connection.request(request, messages.Attached)
        fds = connection.take_fds(attached.descriptors)
        publication = PUBLICATION.unpack(attached.publication)
        publication = dataclasses.replace(publication, manifest=attached.manifest)
        parts = publication.parts
        close_all(fds[len(parts) :])  # The liveness lock: this lease is never resumed.
        lent = messages.Lent(attached.manifest, parts)
        held = owned.enter_context(ReusableParts(lent, fds[: len(parts)], gpu))
        devices = tuple(each.device for each in replicas)
        assert held.current
        return ShardDescription(row.shard, devices, publication, _chunks(held.current, held)), held

    def close(self) -> None:
        self._owned.close()


def _chunks(manifest: Manifest, held: ReusableParts) -> tuple[tuple[Chunk, ...], ...]:
    """A segment may also hold another model's tensors, and a library has a hole for its weights."""
    spans: list[set[Span]] = [set() for _ in held.parts]
    for tensor in manifest.tensors:
        part = manifest.segments[tensor.segment].descriptor
        spans[part].add((tensor.offset, tensor.offset + tensor.nbytes))
    for index, each in enumerate(held.parts):
        if each.kind == "file":
            spans[index].update(data_of(held.fds[index]))
    return tuple(cut(part, each) for part, each in enumerate(spans))


def data_of(fd: int) -> Iterator[Span]:
    """The stretches of a file that are no holes."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end
