"""A module on several devices is one replica on each. A client sees them as one manifest."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from weighthost._protocol.manifest import Manifest, Segment, Tensor
from weighthost._protocol.record import record
from weighthost._protocol.reports import ModelInfo
from weighthost._protocol.shards import WHOLE, Shard


class Piece(NamedTuple):
    """Tells one of a version's replicas from the others."""

    gpu_uuid: str | None
    shard: Shard = WHOLE

    @classmethod
    def of(cls, replica: ModelInfo) -> "Piece":
        return cls(replica.gpu_uuid, replica.shard)


@record
class _PlacedSegment(Segment):
    gpu_uuid: str | None = None


def gpu_uuid_of(manifest: Manifest, segment: Segment) -> str | None:
    if segment.kind == "memfd":
        return None
    return segment.gpu_uuid if isinstance(segment, _PlacedSegment) else manifest.gpu_uuid


def joined(manifests: Sequence[Manifest], descriptors: Sequence[int]) -> Manifest:
    """One manifest for all pieces, whose file descriptors come in a row.

    `descriptors` says how many each piece has. The first piece has the files.
    """
    if len(manifests) == 1:
        return manifests[0]
    segments: list[Segment] = []
    tensors: list[Tensor] = []
    for at, manifest in enumerate(manifests):
        before = sum(descriptors[:at])
        tensors += (
            dataclasses.replace(each, segment=len(segments) + each.segment)
            for each in manifest.tensors
        )
        segments += (
            _PlacedSegment(s.kind, s.size, before + s.descriptor, s.handle, manifest.gpu_uuid)
            for s in manifest.segments
        )
    return dataclasses.replace(manifests[0], segments=tuple(segments), tensors=tuple(tensors))
