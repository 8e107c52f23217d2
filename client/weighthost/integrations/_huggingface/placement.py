"""Reading and writing the `device_map` of transformers and diffusers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from weighthost._common.torch import torch
from weighthost._share.loads import Placement
from weighthost._weights.views import Weights
from weighthost.errors import UsageError

AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


def placement_of(device_map: Any) -> Placement | None:
    """What a resolved device map says. None if it names the disk, or an unknown kind of device."""
    places = device_map if isinstance(device_map, dict) else {"": device_map}
    if "disk" in places.values():
        return None
    devices = {name: torch.device("cpu" if at is None else at) for name, at in places.items()}
    if not devices or any(each.type not in ("cpu", "cuda") for each in devices.values()):
        return None
    if len(set(places.values())) == 1:  # As the libraries tell whether to dispatch.
        devices = {"": next(iter(devices.values()))}
    return {name: _numbered(device) for name, device in devices.items()}


def _numbered(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return torch.device("cpu")
    index: int | None = device.index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def device_of(device_map: Any) -> torch.device | None:
    """The one device on which a resolved device map puts everything, if there is one."""
    placement = placement_of(device_map) or {}
    return placement.get("") if len(placement) == 1 else None


def device_map_for(asked: Any, weights: Weights, hosted: Mapping[str, int]) -> dict[str, Any]:
    """The resolved device map for a hosted model, whose own devices are the default."""
    if asked in (None, *AUTOMATIC) or (asked == "cuda" and weights.gpu):
        asked = _as_it_lies(weights, hosted) if weights.is_split else weights.device
    if placement_of(asked) is None:
        raise UsageError(
            "a hosted model runs on GPUs and the CPU, and this device_map names the disk or "
            "another device; load it as usual under `weightctl run`"
        )
    device = device_of(asked)
    return dict(asked) if device is None else {"": device}


def _as_it_lies(weights: Weights, hosted: Mapping[str, int]) -> dict[str, int | str]:
    """The shortest device map that leaves each hosted module where it is."""
    # A layer that is offloaded to the CPU has its buffers on a GPU, so its largest tensor decides.
    by_size = sorted(hosted.items(), key=lambda each: weights.manifest.tensors[each[1]].nbytes)
    devices = {name: weights.device_of(index) for name, index in by_size}
    owners = {name.rpartition(".")[0]: device for name, device in devices.items()}
    return shortest_map({name: owners[name.rpartition(".")[0]] for name in hosted})


def shortest_map(devices: Mapping[str, torch.device], prefix: str = "") -> dict[str, int | str]:
    """`devices` are those of the tensors under `prefix`, by their names within it."""
    if len(distinct := set(devices.values())) == 1:
        device = distinct.pop()
        return {prefix: device.index if device.type == "cuda" else str(device)}
    children: dict[str, dict[str, torch.device]] = {}
    for name, device in devices.items():
        child, _, rest = name.partition(".")
        children.setdefault(f"{prefix}.{child}".lstrip("."), {})[rest] = device
    return {k: v for child, own in children.items() for k, v in shortest_map(own, child).items()}
