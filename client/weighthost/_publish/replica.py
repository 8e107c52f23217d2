"""Publishing one replica: this process fills the segments, and hands them to the daemon."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from weighthost._common.torch import torch
from weighthost._protocol import messages
from weighthost._protocol.loading import CONFIGURATION
from weighthost._protocol.manifest import MANIFEST, Publication
from weighthost._protocol.reports import ModelInfo
from weighthost._publish import steps, tensors
from weighthost._publish.channel import ClientChannel
from weighthost._publish.fill import fill
from weighthost._publish.tensors import Storage
from weighthost._rpc.connection import Connection
from weighthost._segments import reuse
from weighthost._segments.base import Handle
from weighthost._segments.cuda import Gpu
from weighthost._segments.layout import Plan
from weighthost._segments.memfd import Memfd
from weighthost._segments.spans import Mapped
from weighthost._segments.vmm import Vmm
from weighthost._segments.writer import ReplicaWriter
from weighthost.errors import IncompatibleError, WeightHostError


@dataclasses.dataclass(frozen=True)
class Contents:
    """`source` is the module or dict that `named` came from.

    With `in_steps`, the tensors themselves move into the segments, and free their memory.
    """

    named: tensors.Named
    files: Sequence[messages.ConfigurationFile] = ()
    source: object = None
    in_steps: bool = False


def publish_replica(
    connection: Connection, request: messages.Publish, gpu: Gpu | None, contents: Contents
) -> tuple[ModelInfo, ...]:
    """The new version's replicas, or none if the request says that `more` are to come."""
    if gpu is not None and not gpu.has_vmm:
        raise IncompatibleError(
            f"the driver has no vmm handles on {gpu}, so memory made here would end with this "
            "process; save the weights to a file and load that"
        )
    channel = ClientChannel(connection)
    with Vmm(gpu) if gpu else Memfd() as kind, Memfd() as host:
        try:
            with ReplicaWriter(channel, request.name, kind, host, request.shard) as writer:
                publication = _write(writer, contents, is_first_piece=request.shard.piece == 0)
                if gpu:
                    torch.cuda.current_stream(gpu.index).synchronize()
                return channel.hand_over(writer, request, publication, meanwhile=kind.close)
        except OSError as error:
            if isinstance(error, WeightHostError):
                raise
            raise WeightHostError(f"cannot publish {request.name}: {error}") from error
        finally:
            if gpu:  # After a failure, copies may still be on their way into what is unmapped now.
                torch.cuda.current_stream(gpu.index).synchronize()


def _write(writer: ReplicaWriter, contents: Contents, *, is_first_piece: bool) -> Publication:
    gpu = writer.kind.gpu
    items = tensors.items_of(contents.named)
    hashes = tensors.prefix_hashes(items, gpu)
    offered = writer.borrow(reuse.wanted(hashes), update=True)
    current = offered.current
    if current and current.runners:
        named = tensors.without_spares(contents.named, contents.source, current)
        items = tensors.for_package(writer.name, named, current, offered)
        hashes = tensors.prefix_hashes(items, gpu)
    else:
        items = reuse.in_order_of(current, items)

    def fill_segments(plans: Sequence[Plan[Storage]]) -> Iterator[Handle]:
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
