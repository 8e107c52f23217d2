"""From which device a version is read, and to which devices it goes."""

import contextlib
from collections.abc import Sequence

from weighthost._protocol.manifest import Manifest
from weighthost._protocol.names import CPU
from weighthost._protocol.reports import ModelInfo
from weighthost._publish.transfer.description import Description
from weighthost._segments import cuda, targets
from weighthost._segments.cuda import Gpu
from weighthost.errors import DeviceError, IncompatibleError


def _visible() -> Sequence[Gpu]:
    if cuda.forked():
        raise DeviceError(
            "this process was forked after CUDA had started, which CUDA does not survive; start "
            "it with 'spawn'"
        )
    return () if cuda.no_gpu() else cuda.gpus()


def device_named(device: str) -> Gpu | None:
    """cpu, cuda:N as this process numbers them, or a GPU's UUID."""
    if device == CPU:
        return None
    visible = _visible()
    for gpu in visible:
        if device in (str(gpu), gpu.uuid):
            return gpu
    raise DeviceError(
        f"this process sees {len(visible)} GPU(s), and {device} is not among them; check "
        "CUDA_VISIBLE_DEVICES and the container's devices, or name other devices"
    )


def readable(replicas: Sequence[ModelInfo]) -> tuple[ModelInfo, Gpu | None]:
    """One of a shard's replicas that this process can map, and not a parked one if possible."""
    *others, last = sorted(replicas, key=lambda each: (bool(each.reason), not each.gpu_uuid))
    for replica in others:
        with contextlib.suppress(DeviceError):
            return replica, device_named(replica.gpu_uuid or CPU)
    return last, device_named(last.gpu_uuid or CPU)


def choose(
    description: Description,
    index: int,
    named: Sequence[str],
    current: Sequence[ModelInfo],
    default: str,
    like_source: bool,
) -> list[Gpu | None]:
    """The devices for the shard with this index.

    They are the `named` ones, or else where the `current` version has the shard. Failing that,
    they are like the source's or, without `like_source`, the daemon's `default`.
    """
    described = description.shards[index]
    manifest = described.manifest
    shard, on_gpu = described.shard, manifest.gpu_uuid is not None
    before = [row.gpu_uuid or CPU for row in current if row.shard == shard]
    if manifest.runners:  # Code runs on one type of device.
        before = [device for device in before if (device != CPU) == on_gpu]
    if named and not shard.is_whole:
        offloaded = shard.pieces > 1 and not on_gpu
        named = [CPU if offloaded else named[index % len(named)]]
    if named or before:
        gpus = [device_named(device) for device in named or before]
    elif manifest.runners:
        gpus = _like(described.devices) if on_gpu else [None]
    elif default == CPU:
        gpus = [None]
    elif like_source or not shard.is_whole:
        gpus = _like(described.devices)
    else:
        gpus = _like(["cuda:0"]) if default == "auto" else [device_named(default)]
    for gpu in gpus:
        _check(description.name, manifest, gpu)
    return list(dict.fromkeys(gpus))


def _like(devices: Sequence[str]) -> list[Gpu | None]:
    """The GPUs with the same numbers, counted round if there are fewer. With none, the CPU."""
    visible = _visible() if set(devices) != {CPU} else ()
    return [
        visible[int(device.removeprefix("cuda:")) % len(visible)]
        if visible and device != CPU
        else None
        for device in devices
    ]


def _check(name: str, manifest: Manifest, gpu: Gpu | None) -> None:
    if manifest.runners and bool(gpu) != bool(manifest.gpu_uuid):
        made_for = "CUDA" if manifest.gpu_uuid else "the CPU"
        raise IncompatibleError(
            f"{name} was compiled for {made_for}, so it cannot go on {gpu or 'the CPU'}"
        )
    for target in {runner.target for runner in manifest.runners if runner.target}:
        targets.check_machine(name, target)
        if gpu:
            targets.check_gpu(name, target, gpu)
        else:
            targets.check_processor(name, target)
