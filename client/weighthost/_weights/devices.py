"""Which of this process's GPUs to use. Processes number GPUs differently, so UUIDs decide."""

import sys
from collections.abc import Sequence

from weighthost._common import arguments, torch_private
from weighthost._common.torch import torch
from weighthost._protocol.reports import ModelInfo
from weighthost._segments import cuda
from weighthost._weights import awake
from weighthost.errors import DeviceError, IncompatibleError, UsageError


def fork_error(what: str) -> UsageError:
    return UsageError(
        f"{what} is on a GPU, and this process was forked after CUDA had started, which CUDA "
        "does not survive; attach after the fork instead, or start workers with 'spawn'"
    )


def wanted_gpu(what: str, device_index: int) -> cuda.Gpu:
    """The GPU that the stock loader would use: `device_index`, or for -1 the current one."""
    if cuda.forked() or torch_private.is_in_bad_fork():
        raise fork_error(what)
    if torch.version.cuda is None:
        raise IncompatibleError(
            f"{what} needs CUDA, but torch {torch.__version__} was built without it; install a "
            "CUDA build of torch, or host the model on the CPU"
        )
    try:
        visible = cuda.gpus()
        index = torch.cuda.current_device() if device_index == -1 else device_index
    except (DeviceError, RuntimeError) as error:
        raise IncompatibleError(
            f"{what} needs a GPU, and this process has none: {error}; check "
            "CUDA_VISIBLE_DEVICES and the container's devices, or run `weightctl doctor`"
        ) from None
    if not 0 <= index < len(visible):
        raise UsageError(f"device_index is {index}, but this process sees {len(visible)} GPU(s)")
    return visible[index]


def shrink_context(device_index: int = -1) -> None:
    """Give back what this process's CUDA context sets aside for stacks, `malloc` and `printf`.

    Call it before any work on the GPU. A kernel that calls `malloc` then fails, and what kernels
    print may be lost. The driver grows the stack again for a kernel that needs one.
    """
    arguments.check(device_index=device_index)
    with awake.stay_awake():
        wanted_gpu("shrink_context", device_index).shrink_context()


def gpu_named(what: str, device: "str | torch.device") -> cuda.Gpu | None:
    """The GPU that torch means by `device`, or None for the CPU."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"the device for {what} must be cpu or cuda:N")
    index: int | None = device.index
    return None if device.type == "cpu" else wanted_gpu(what, -1 if index is None else index)


def likely_device(device_index: int) -> tuple[cuda.Gpu | None] | None:
    """The device that `choose_replica` would prefer, where that is known without starting CUDA."""
    if "torch" not in sys.modules or device_index != -1:
        return None
    if torch.version.cuda is None:
        return (None,)
    if torch.cuda.is_initialized() and not cuda.forked():
        return (wanted_gpu("the model", device_index),)
    return None


def choose_pieces(
    replicas: Sequence[ModelInfo], device_index: int
) -> tuple[Sequence[ModelInfo], cuda.Gpu | None]:
    """One whole replica or all of a rank's pieces, and the first one's GPU."""
    if (first := replicas[0]).shard.is_whole:
        replica, gpu = choose_replica(replicas, device_index)
        return [replica], gpu
    if first.gpu_uuid is None:
        return replicas, None
    named = wanted_gpu(first.name, device_index)
    visible = {gpu.uuid: gpu for gpu in cuda.gpus()}
    for each in replicas:
        if each.gpu_uuid and each.gpu_uuid not in visible:
            raise IncompatibleError(
                f"{each.name} ({each.shard}) is on {each.gpu_uuid}, which this process does not "
                "see; check CUDA_VISIBLE_DEVICES and the container's devices"
            )
    if (gpu := visible[first.gpu_uuid]) != named and device_index != -1:
        raise IncompatibleError(
            f"{first.name} ({first.shard}) is on {gpu}, not on {named}; leave device_index out"
        )
    return replicas, gpu


def choose_replica(
    replicas: Sequence[ModelInfo], device_index: int
) -> tuple[ModelInfo, cuda.Gpu | None]:
    """A replica on one of this process's GPUs or, failing that, the replica on the CPU."""
    by_uuid = {replica.gpu_uuid: replica for replica in reversed(replicas)}
    on_gpus = [replica for replica in replicas if replica.gpu_uuid]
    if not on_gpus:
        return replicas[0], None
    name = on_gpus[0].name
    try:
        wanted = wanted_gpu(name, device_index)
        # Where no GPU was named, any that this process sees will do.
        for gpu in (wanted, *cuda.gpus()) if device_index == -1 else (wanted,):
            if gpu.uuid in by_uuid:
                return by_uuid[gpu.uuid], gpu
        raise IncompatibleError(
            f"{name} is on {', '.join(str(each.gpu_uuid) for each in on_gpus)}, but this process's "
            f"{wanted} is {wanted.uuid}; add a copy there with `weightctl load "
            f"{on_gpus[0].source} --name {name} --device {wanted.uuid}`"
        )
    except IncompatibleError:
        if None not in by_uuid or device_index != -1:
            raise
    return by_uuid[None], None
