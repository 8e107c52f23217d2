"""Making a version in a client: from its tensors or, in `transfer`, from another node's version.

`publish` finds the tensors and their storages (`tensors`), and chooses the devices. For each
device, `replica` has the segments' writer reuse what is unchanged, fills the rest, and hands the
descriptors to the daemon. With `steps`, the tensors move into the segments, so that memory never
holds the model twice.
"""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping, Sequence

from weighthost._common import arguments
from weighthost._common.torch import torch
from weighthost._protocol import messages
from weighthost._protocol.names import check_name, pack_metadata
from weighthost._protocol.reports import ModelDetails, ModelInfo
from weighthost._protocol.shards import GATHER_SECONDS, Shard
from weighthost._publish import replica, tensors
from weighthost._publish.replica import Contents, publish_pieces, publish_replica
from weighthost._rpc.connection import Connection
from weighthost._rpc.current import current_replicas
from weighthost._rpc.lease import default_label
from weighthost._segments import cuda
from weighthost._transport.address import Address, StrPath, candidates
from weighthost._weights.awake import stay_awake
from weighthost._weights.devices import gpu_named
from weighthost.errors import DeviceError, NameConflictError, UpdateWarning, UsageError

# A publish starts again if the name's code is replaced meanwhile, or a rank is a step behind.
_ATTEMPTS = 4

# By socket, name and shard: the version that this process last published, and its failures since.
_steps: dict[tuple[Address, str, Shard], tuple[int, int]] = {}


@stay_awake()
def publish(
    name: str,
    module_or_state_dict: torch.nn.Module | Mapping[str, torch.Tensor],
    *,
    device: str | torch.device | None = None,
    pin: bool | None = None,
    socket: StrPath | None = None,
    stage: bool = False,
    metadata: Mapping[str, object] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: float | None = None,
) -> ModelDetails:
    """Host a copy of these weights as the next version of `name`. It outlives this process.

    >>> weighthost.publish("policy", policy).version
    1

    The copy goes to `device`, as this process numbers them. By default it goes to every device
    that the current version is on or, for a new name, where the tensors are. A module's
    non-persistent buffers go with it, and so does a transformers model's configuration. If `name`
    is a package, its code stays. With `pin`, the model is never parked to make room. With `stage`,
    the version is not current until it is promoted. `metadata` goes into the name's history.

    With `rank` and `world_size`, these weights are one rank's shard, and stay where they are. All
    ranks call this at once, and each waits up to `timeout` seconds for the others, or ten minutes.
    For DTensors, the rank and the size are by default those of torch.distributed.
    """
    check_name(name)
    arguments.check(pin=pin, stage=stage, rank=rank, world_size=world_size, timeout=timeout)
    source = module_or_state_dict
    named = tensors.tensors_of(source)
    shard = _shard(source, rank, world_size)
    key = candidates(socket)[0], name, shard
    after, missed = _steps.get(key, (0, 0))
    request = messages.Publish(
        name,
        descriptors=0,
        label=default_label(),
        pin=pin,
        stage=stage,
        metadata=pack_metadata(metadata),
        shard=shard,
        timeout=GATHER_SECONDS if timeout is None else float(timeout),
        after=after,
        missed=missed,
    )
    _steps[key] = after, missed + 1
    contents = Contents(named, tensors.configuration_of(source), source)
    on_gpu = next((tensor.device for _, tensor in named if not tensor.is_cpu), None)
    own = gpu_named(name, (on_gpu or "cpu") if device is None else device)
    is_spread = (
        device is None and len(replica.by_device(name, tensors.weights_of(source, named))) > 1
    )

    def attempt() -> ModelDetails:
        with Connection(socket) as connection:
            replicas = []
            if device is None:
                replicas = current_replicas(connection, name, meanwhile=lambda: contents.items)
            # Shards do not say where a whole model would fit, nor the other way round.
            current = [each for each in replicas if each.shard.is_whole and request.shard.is_whole]
            is_split = is_spread or any(each.pieces > 1 for each in replicas)
            if is_split and named and not current:
                return ModelDetails.of(publish_pieces(connection, request, contents))
            gpus, left_out = _reachable(current)
            *first, last = gpus or [own]
            for gpu in first:
                publish_replica(connection, dataclasses.replace(request, more=True), gpu, contents)
            details = ModelDetails.of(publish_replica(connection, request, last, contents))
        if left_out:
            message = (
                f"{name}@{details.version} is not on {', '.join(left_out)}, as the version before "
                "was, since this process cannot publish there; clients there keep their version. "
                "Publish from a process that sees those GPUs, or pass device= if this is meant"
            )
            warnings.warn(message, UpdateWarning, stacklevel=4)
        return details

    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(NameConflictError):
            published = attempt()
            break
    else:
        published = attempt()
    _steps[key] = published.version, 0
    return published


def _shard(source: object, rank: int | None, world_size: int | None) -> Shard:
    if rank is not None and world_size is not None:
        return Shard(int(rank), int(world_size))
    if rank is not None or world_size is not None:
        raise UsageError("a shard needs both rank and world_size")
    if tensors.has_local_parts(source):
        return Shard(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return Shard()


def _reachable(replicas: Sequence[ModelInfo]) -> tuple[list[cuda.Gpu | None], list[str]]:
    """The replicas' devices that this process can publish to, and the others' names."""
    visible: dict[str | None, cuda.Gpu | None] = {None: None}
    if any(each.gpu_uuid for each in replicas) and torch.version.cuda and not cuda.forked():
        with contextlib.suppress(DeviceError):
            visible |= {gpu.uuid: gpu for gpu in cuda.gpus() if gpu.has_vmm}
    reached = [each for each in replicas if each.gpu_uuid in visible]
    left_out = [each.gpu_uuid or each.device for each in replicas if each not in reached]
    return [visible[each.gpu_uuid] for each in reached], left_out
