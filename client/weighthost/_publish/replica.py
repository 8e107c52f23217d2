"""Publishing one replica: this process fills the segments, and hands them to the daemon."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence

from weighthost._common.torch import torch
from weighthost._protocol import manifest, messages
from weighthost._protocol.loading import CONFIGURATION
from weighthost._protocol.reports import ModelInfo
from weighthost._publish import steps, tensors
from weighthost._publish.fill import fill
from weighthost._publish.tensors import Storage
from weighthost._rpc.connection import Connection
from weighthost._segments import reuse
from weighthost._segments.base import SegmentKind
from weighthost._segments.cuda import Gpu
from weighthost._segments.manifest_builder import ManifestBuilder, code_of, small_files_of
from weighthost._segments.memfd import Memfd
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.vmm import Vmm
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
    with Vmm(gpu) if gpu else Memfd() as kind, Memfd() as host:
        try:
            return _publish(connection, kind, host, request, contents)
        except OSError as error:
            if isinstance(error, WeightHostError):
                raise
            raise WeightHostError(f"cannot publish {request.name}: {error}") from error
        finally:
            if gpu:  # After a failure, copies may still be on their way into what is unmapped now.
                torch.cuda.current_stream(gpu.index).synchronize()


def _publish(
    connection: Connection,
    kind: SegmentKind,
    host: Memfd,
    request: messages.Publish,
    contents: Contents,
) -> tuple[ModelInfo, ...]:
    name = request.name
    uuid = kind.gpu.uuid if kind.gpu else None
    named, source = contents.named, contents.source
    items = tensors.items_of(named)
    hashes = tensors.prefix_hashes(items, kind.gpu)
    borrow = messages.Borrow(name, uuid, kind.name, reuse.wanted(hashes), True, request.shard)
    offered = connection.request(borrow, messages.Lent)
    with (
        ReusableParts(offered, connection.take_fds(len(offered.parts)), kind.gpu) as reusable,
        ManifestBuilder(kind, reusable) as builder,
        contextlib.ExitStack() as owned,
    ):
        current = reusable.current
        if current and current.runners:
            named = tensors.without_spares(named, source, current)
            items = tensors.for_package(name, named, current, reusable)
            hashes = tensors.prefix_hashes(items, kind.gpu)
        else:
            items = [*reuse.in_order_of(current, items)]
        equal = functools.partial(_equal, functools.partial(tensors.reusable_bytes, reusable))
        plans, entries = reuse.arrange(items, current, offered.parts, kind.name, hashes, equal)

        kept = {plan.reused for plan in plans if plan.reused is not None}
        kept |= code_of(current) if current else set()
        carried = [] if contents.in_steps else small_files_of(current)
        kept |= {file.descriptor for file in carried}
        new = [plan for plan in plans if plan.reused is None]
        needed = sum(kind.rounded(p.size) for p in new if not (p.on_host and kind.gpu))
        room = messages.Reserve(name, uuid, needed, kind.total_bytes(), reusable.keep_only(kept))
        connection.request(room, messages.Reserved)
        # A GPU refuses what it cannot give. The host would kill something instead.
        if not (kind.gpu or contents.in_steps) and needed > kind.free_bytes():
            raise kind.no_room(name, needed)
        with kind.explaining_no_room(name, needed):
            if contents.in_steps:
                handles = owned.enter_context(steps.fill_in_steps(kind.gpu, new))
            else:
                handles = (writable.export() for writable in fill(kind, host, new))
        for plan in plans:
            made = next(handles) if plan.reused is None else None
            builder.add_segment(plan, hashes, made)

        runners = builder.current_runners()
        files = builder.current_files(carried)
        lent = [file for file in offered.configuration if file.name in CONFIGURATION]
        if request.shard.piece == 0:
            files += builder.add_configuration(contents.files or lent)
        described = manifest.Manifest(uuid, tuple(builder.segments), entries, runners, files)
        same = offered.current if described == current else None
        publication = manifest.Publication(
            same or manifest.MANIFEST.pack(described), (*builder.parts,)
        )
        last = host.sealed(manifest.PUBLICATION.pack(publication)).fd
        try:
            request = dataclasses.replace(request, descriptors=len(builder.parts) + 1)
            fds = [*builder.fds, last]
            if kind.gpu:
                torch.cuda.current_stream(kind.gpu.index).synchronize()
            if request.more:
                connection.request(request, messages.Reserved, fds=fds, meanwhile=kind.close)
                return ()
            return connection.request(
                request, messages.Loaded, fds=fds, meanwhile=kind.close
            ).models
        finally:
            os.close(last)


def _equal(
    offered: Callable[[int], torch.Tensor], storage: Storage, index: int, offset: int
) -> bool:
    return storage.equals(offered(index)[offset : offset + storage.size])
