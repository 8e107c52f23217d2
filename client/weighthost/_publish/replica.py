"""Publishing replicas: this process fills the segments, and hands them to the daemon."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from weighthost._common.torch import torch
from weighthost._protocol import messages
from weighthost._protocol.loading import CONFIGURATION
from weighthost._protocol.manifest import MANIFEST, PUBLICATION, Publication
from weighthost._protocol.reports import ModelInfo
from weighthost._protocol.shards import Shard
from weighthost._publish import steps, tensors
from weighthost._publish.proof import proof_of
from weighthost._publish.tensors import Named, Storage, fill
from weighthost._rpc.connection import Connection
from weighthost._segments import layout
from weighthost._segments.base import Handle
from weighthost._segments.cuda import Gpu
from weighthost._segments.memfd import Memfd
from weighthost._segments.spans import Mapped
from weighthost._segments.vmm import Vmm
from weighthost._segments.writer import ReplicaWriter
from weighthost._weights.devices import gpu_named
from weighthost.errors import IncompatibleError, WeightHostError


@dataclasses.dataclass(frozen=True)
class Contents:
    """`source` is the module or dict that `named` came from.

    With `in_steps`, the tensors themselves move into the segments, and free their memory.
    `check` is called once they have been read, and may raise to keep them from being hosted.
    """

    named: Named
    files: Sequence[messages.ConfigurationFile] = ()
    source: object = None
    in_steps: bool = False
    check: Callable[[], None] | None = None

    @functools.cached_property
    def items(self) -> list[tensors.Item]:
        return tensors.items_of(self.named, whole=self.in_steps)


class Publisher(ReplicaWriter):
    """A client's writer of a replica for `gpu`. It owns `host`."""

    def __init__(
        self, connection: Connection, name: str, shard: Shard, gpu: Gpu | None, host: Memfd
    ) -> None:
        if gpu and not gpu.has_vmm:
            raise IncompatibleError(
                f"the driver has no vmm handles on {gpu}, so memory made here would end with this "
                "process; load the weights from a file instead"
            )
        super().__init__(self._request, name, Vmm(gpu) if gpu else host, host, shard)
        self._connection, self.hello = connection, connection.hello

    def _request(self, request: messages.RequestBody, expected: type[Any]) -> tuple[Any, list[int]]:
        others = f"room for {self.name}, or for another load that has some of its tensors"
        answer = self._connection.request(request, expected, waits_for=others)
        if isinstance(answer, messages.Lent):
            return answer, self._connection.take_fds(len(answer.parts))
        return answer, []

    def hand_over(
        self,
        request: messages.Publish,
        publication: Publication,
        meanwhile: Callable[[], None] | None = None,
    ) -> tuple[ModelInfo, ...]:
        """Returns the new version's replicas, or none if the request says that `more` follow."""
        fds = [*self.fds, self.host.sealed(PUBLICATION.pack(publication)).fd]
        request = dataclasses.replace(request, descriptors=len(fds))
        send = self._connection.request
        try:
            if request.more:
                send(request, messages.Reserved, fds=fds, meanwhile=meanwhile)
                return ()
            return send(request, messages.Loaded, fds=fds, meanwhile=meanwhile).models
        finally:
            os.close(fds[-1])

    def close(self) -> None:
        super().close()
        self.host.close()
        self.kind.close()


def by_device(name: str, named: Named) -> list[tuple[Gpu | None, Named]]:
    """The GPUs come first, in this process's order."""
    groups: dict[torch.device, Named] = {}
    for each in named:
        groups.setdefault(each[1].device, []).append(each)
    devices = sorted(groups, key=lambda device: (device.type == "cpu", device.index))
    return [(gpu_named(name, device), groups[device]) for device in devices]


def publish_pieces(
    connection: Connection, request: messages.Publish, contents: Contents
) -> tuple[ModelInfo, ...]:
    """Publish a rank as it lies: one piece on each of its devices. Its replicas come first."""
    pieces = by_device(request.name, contents.named)
    replicas: tuple[ModelInfo, ...] = ()
    for at, (gpu, named) in enumerate(pieces):
        shard = dataclasses.replace(request.shard, piece=at, pieces=len(pieces))
        step = dataclasses.replace(request, shard=shard, more=request.more or at < len(pieces) - 1)
        own = dataclasses.replace(contents, named=named)
        replicas = publish_replica(connection, step, gpu, own)
    return replicas


def publish_replica(
    connection: Connection, request: messages.Publish, gpu: Gpu | None, contents: Contents
) -> tuple[ModelInfo, ...]:
    """The new version's replicas, or none if the request says that `more` are to come."""
    with Publisher(connection, request.name, request.shard, gpu, Memfd()) as writer:
        try:
            try:
                publication = _write(writer, contents, is_first_piece=request.shard.piece == 0)
            finally:
                if gpu:  # After a failure too, since copies may be on their way into the segments.
                    torch.cuda.current_stream(gpu.index).synchronize()
            if contents.check:
                contents.check()
            return writer.hand_over(request, publication, meanwhile=writer.kind.close)
        except OSError as error:
            if isinstance(error, WeightHostError):
                raise
            raise WeightHostError(f"cannot publish {request.name}: {error}") from error


def _write(writer: Publisher, contents: Contents, *, is_first_piece: bool) -> Publication:
    gpu, items = writer.kind.gpu, contents.items
    hashes = tensors.prefix_hashes(items, gpu)
    proof = b"" if gpu else proof_of(hashes, writer.name, writer.hello)
    offered = writer.borrow(layout.wanted(hashes), update=True, proof=proof)
    current = offered.current
    if current and current.runners:
        named = tensors.without_spares(contents.named, contents.source, current)
        items = tensors.for_package(writer.name, named, current, offered)
        hashes = tensors.prefix_hashes(items, gpu)
    else:
        items = layout.in_order_of(current, items)

    def fill_segments(plans: Sequence[layout.Plan[Storage]]) -> Iterator[Handle]:
        if contents.in_steps:
            with writer.kind.explaining_no_room(writer.name, writer.device_bytes(plans)):
                yield from steps.fill_in_steps(gpu, plans)
        else:
            yield from (each.export() for each in fill(plans, writer.create(plans)))

    small_files = []
    if current and not contents.in_steps:  # Such as a tokenizer's.
        small_files = [file for file in current.files if file.name not in CONFIGURATION]
    runners = current.runners if current else ()
    manifest = writer.write(items, hashes, _equal, fill_segments, runners, small_files)
    if is_first_piece:
        lent = [file for file in offered.configuration if file.name in CONFIGURATION]
        files = manifest.files + writer.add_configuration(contents.files or lent)
        manifest = dataclasses.replace(manifest, files=files)
    # Version after version has the same manifest, which takes a while to pack.
    same = offered.lent.current if manifest == current else None
    return Publication(same or MANIFEST.pack(manifest), tuple(writer.parts))


def _equal(storage: Storage, offered: Mapped) -> bool:
    return storage.equals(tensors.as_tensor(offered))
