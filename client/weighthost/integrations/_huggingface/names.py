"""From what a program calls a model (a name, a path, a repository or an address) to its name."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from weighthost._common.torch import torch
from weighthost._protocol import messages
from weighthost._protocol.names import CPU, split_version
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc.admin import find
from weighthost._rpc.connection import Connection
from weighthost._rpc.contact import Contact
from weighthost._rpc.deadline import Deadline
from weighthost._rpc.lease import Lease
from weighthost._source import address
from weighthost._source.folders import WEIGHTS, is_standard, with_variant
from weighthost._source.hub import SCHEME
from weighthost._source.request import load_request
from weighthost._transport.address import StrPath
from weighthost._weights.devices import wanted_gpu
from weighthost.errors import UsageError
from weighthost.integrations._huggingface.placement import AUTOMATIC, device_of

# What a transient name keeps of the folder's.
_STEM_LENGTH = 64


def resolve(given: StrPath, contact: Contact, *, to_follow: bool = False) -> str | None:
    """The hosted name for a name, a repository's id or an address. None if none is hosted.

    A path may have changed since it was loaded, so only a follower gets a name for it. A follower
    takes no name that was loaded on demand, since that gets no further versions.
    """
    is_path = not isinstance(given, str)
    if is_path and not to_follow:
        return None
    if isinstance(given, str) and "/" not in given:
        return given
    name = None
    if is_path:
        source = os.path.abspath(given)
    elif address.is_address(given):
        source = address.shown(str(given)).rstrip("/")
    else:
        name, source = str(given), f"{SCHEME}{given}"
    with contact.connect() as connection:
        listed = connection.request(messages.List(), messages.Models).models
        usable = [each for each in listed if each.state in ("ready", "parked", "loading")]
        if name and any(each.name == split_version(name)[0] for each in usable):
            return name
        lasting = [each for each in usable if not each.transient]
        on_demand = [] if to_follow else [each for each in usable if _is_default(each)]
        for each in (*lasting, *on_demand):
            if each.source == source:
                return each.name
        # An address means what is there. The others also mean the versions that came after it.
        if name or to_follow:
            for candidate in dict.fromkeys(each.name for each in lasting):
                history = connection.request(messages.History(candidate), messages.Versions)
                if any(version.source == source for version in history.versions):
                    return candidate
    return name


def _is_default(model: ModelInfo) -> bool:
    """Another process may have asked for a variant, which is not what this one means."""
    return all(name in WEIGHTS for name in map(os.path.basename, model.files) if is_standard(name))


def load_on_demand(
    source: StrPath, contact: Contact, options: dict[str, Any], device_index: int = -1
) -> str:
    """Host `source` under a transient name. The options that choose its files are taken out."""
    asked = options.get("device_map", options.get("device"))
    if asked in (None, *AUTOMATIC):
        has_gpu = device_index != -1 or torch.cuda.is_available()
        device = torch.device(str(wanted_gpu("the model", device_index)) if has_gpu else "cpu")
    else:
        # A model for several devices may fit none of them but the CPU.
        device = device_of(asked) or torch.device("cpu")
    if options.get("quantization_config") is not None:
        # Only the quantised weights have to fit on the device.
        options["device_map"] = asked if isinstance(asked, dict) else device
        device = torch.device("cpu")
    where = wanted_gpu("the model", device.index).uuid if device.type == "cuda" else CPU
    variant, subfolder = (
        options.pop("variant", None) or None,
        options.pop("subfolder", None) or None,
    )
    opened = load_request(source, device=where, variant=variant, subfolder=subfolder)
    with contact.connect() as connection, opened as (request, fds):
        request = dataclasses.replace(request, name=request.name[:_STEM_LENGTH], naming="transient")
        return connection.request(request, messages.Loaded, fds=fds).models[0].name


def check_choices(lease: Lease, options: dict[str, Any]) -> None:
    """Take out the options that the daemon has already honoured, and refuse those it has not."""
    name = lease.model.name
    variant, subfolder = options.pop("variant", None), options.get("subfolder")
    if subfolder and any(file.name.startswith(f"{subfolder}/") for file in lease.manifest.files):
        subfolder = None
    if not (variant or subfolder):
        return
    with Connection(lease.socket) as connection:
        hosted = find(connection, f"{name}@{lease.model.version}", Deadline())[0]
    files = {os.path.basename(each) for each in hosted.files}
    if variant and files.isdisjoint(with_variant(variant)):
        raise UsageError(f"{name} is not the variant {variant!r}; load that with --variant")
    if subfolder:
        if not hosted.source.partition("@")[0].endswith(f"/{subfolder}"):
            raise UsageError(f"{name} has no subfolder {subfolder!r}; load that with --subfolder")
        del options["subfolder"]
