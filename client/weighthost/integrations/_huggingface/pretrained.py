"""`weighthost.from_pretrained`: a library's class, on a hosted model or one loaded on demand."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

from weighthost._common import arguments, render
from weighthost._common.patches import adapt
from weighthost._common.torch import torch
from weighthost._model.attach import attach
from weighthost._model.model import Model, attached_of
from weighthost._protocol import messages
from weighthost._protocol.names import CPU, split_version
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc.admin import Admin, find, name_of
from weighthost._rpc.contact import Contact
from weighthost._rpc.lease import Lease
from weighthost._share.options import Options
from weighthost._source import address
from weighthost._source.folders import WEIGHTS, is_standard, with_variant
from weighthost._source.hub import SCHEME
from weighthost._source.request import load_request
from weighthost._transport.address import StrPath
from weighthost._weights.devices import wanted_gpu
from weighthost.errors import UsageError
from weighthost.integrations._huggingface import belongings, folder, hosted
from weighthost.integrations._huggingface.placement import AUTOMATIC, device_of


def from_pretrained(
    cls: Any,
    name: str | os.PathLike[str] | Model,
    *,
    follow: bool = False,
    timeout: float | None = None,
    socket: StrPath | None = None,
    label: str | None = None,
    device_index: int = -1,
    private: Sequence[str] = (),
    **options: Any,
) -> Any:
    """In place of `cls.from_pretrained`, for the hosted model `name`.

    >>> model = weighthost.from_pretrained(AutoModelForCausalLM, "gpt2")

    `cls` is a model, pipeline, tokenizer or processor class of transformers, diffusers or
    sentence-transformers. Its weights and files come from the daemon. A `Path`, or an address such
    as "hf://org/name" or "s3://bucket/key", is loaded unless it is hosted. The first keywords are
    those of `attach`; the other `options` go to the library. Pass an attached model for `name` to
    keep the use of its `refresh` and `hold`.
    """
    arguments.check(follow=follow, device_index=device_index)
    private = arguments.patterns("private", private)
    sharing = Options(socket, label, timeout, private, strict=False)
    if not isinstance(name, Model | os.PathLike) and not address.is_address(name):
        split_version(name)
    library = hosted.library_of(cls) if isinstance(cls, type) else None
    load = cls if library == "sentence_transformers" else getattr(cls, "from_pretrained", None)
    if not (library and load):
        raise UsageError(
            "from_pretrained takes a class of transformers, diffusers or sentence-transformers, "
            "and then a name"
        )
    if library == "transformers" and cls.__name__.startswith("Auto"):
        options.setdefault("trust_remote_code", False)  # Otherwise it would ask on the terminal.
    if isinstance(name, Model) and (
        follow or device_index != -1 or sharing != Options(strict=False)
    ):
        raise UsageError(
            f"{name.name} is attached already; pass follow, private, device_index, timeout, "
            "socket and label to attach instead"
        )
    if isinstance(name, str) and options.get("revision"):
        name = _at_revision(name, options["revision"])
    if not _has_weights(cls):
        return _from_small_files(cls, name, sharing, options)

    def bind(model: Model, *, updates: bool) -> Any:
        attached = attached_of(model)
        lease = attached.lease
        check_choices(lease, options)
        same_daemon = dataclasses.replace(sharing, socket=lease.socket, label=lease.label)
        return hosted.Loader(cls, load, options, same_daemon).bind(attached, updates=updates)

    for adapter in hosted.ADAPTERS:
        adapt(adapter)
    if isinstance(name, Model):
        return bind(name, updates=True)
    # Only a load finds the files that these options choose, or that an object was overwritten.
    chooses = options.get("variant") or options.get("subfolder")
    must_load = address.is_stored(name) or (chooses and address.is_address(name))
    known = None if must_load else resolve(name, sharing)
    with attach(
        known or _load_on_demand(name, sharing, options, device_index),
        follow=follow,
        timeout=timeout,
        socket=socket,
        label=label,
        device_index=device_index,
        private=private,
    ) as model:
        return bind(model, updates=follow)


def _at_revision(name: str, revision: str) -> str:
    """The address of a repository's revision. A plain name has no revisions."""
    if "/" in name and not address.is_address(name) and revision != "main":
        name = SCHEME + name
    return f"{name.partition('@')[0]}@{revision}" if name.startswith(SCHEME) else name


def _has_weights(cls: type) -> bool:
    bases = [base.__name__ for base in cls.__mro__]
    kinds = "AutoModel", "AutoPipeline", "DiffusionPipeline", "_BaseAutoModelClass"
    return issubclass(cls, torch.nn.Module) or any(base.startswith(kinds) for base in bases)


def _from_small_files(
    cls: Any, given: StrPath | Model, contact: Contact, options: dict[str, Any]
) -> Any:
    """A tokenizer, a processor, a scheduler or a configuration. Nothing is mapped for it."""
    if isinstance(given, Model):
        name, files = given.name, attached_of(given).lease.files()
    elif known := resolve(given, contact):
        name, files = _small_files(known, contact)
    elif address.is_stored(given):
        name, files = _small_files(_load_on_demand(given, contact, {}), contact)
    else:  # The library reads a repository, or a folder, by itself.
        if isinstance(given, str):
            given, _, revision = given.removeprefix(SCHEME).partition("@")
            if revision:
                options["revision"] = revision
        return cls.from_pretrained(given, **options)
    if "Tokenizer" in cls.__name__:
        folder.check_tokenizer_files(files, name)
    return folder.load_from(files, name, functools.partial(cls.from_pretrained, **options))


def _small_files(name: str, contact: Contact) -> tuple[str, dict[str, bytes]]:
    """The name without a version, and its files."""
    with contact.connect() as connection:
        lease = Lease.current(
            connection, lambda: find(connection, name, contact.deadline())[:1], contact.label
        )
        assert lease is not None
        with lease:
            if split_version(name)[1] is None:
                belongings.check_fits_followers(lease)
            return lease.model.name, lease.files()


def spellings_of(source: str) -> tuple[str, ...]:
    """An address as the daemon may know it. The hub's default revision has two spellings."""
    shown = render.plain(address.shown(source).rstrip("/"))
    return (shown, shown.removesuffix("@main")) if shown.startswith(SCHEME) else (shown,)


def resolve(given: StrPath, contact: Contact) -> str | None:
    """The hosted name for a name, a repository's id or an address. None if none is hosted.

    A path gets none, since it may have changed since it was loaded.
    """
    if not isinstance(given, str):
        return None
    if "/" not in given:
        return given
    name = None if address.is_address(given) else given
    sources = spellings_of(SCHEME + name if name else given)
    with contact.connect() as connection:
        listed = connection.request(messages.List(), messages.Models).models
        usable = [each for each in listed if each.state in ("ready", "parked", "loading")]
        if name and any(each.name == split_version(name)[0] for each in usable):
            return name
        lasting = [each for each in usable if not each.transient]
        for each in (*lasting, *filter(_is_default, usable)):
            if each.source in sources:
                return each.name
        # An address means what is there. An id also means the versions that came after it.
        later = name and name_of(connection, sources)
    return later if any(each.name == later for each in lasting) else name


def _is_default(model: ModelInfo) -> bool:
    """Another process may have asked for a variant, which is not what this one means."""
    return all(name in WEIGHTS for name in map(os.path.basename, model.files) if is_standard(name))


def _load_on_demand(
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
    variant = options.pop("variant", None) or None
    subfolder = options.pop("subfolder", None) or None
    opened = load_request(source, device=where, variant=variant, subfolder=subfolder)
    with contact.connect() as connection, opened as (request, fds):
        # The daemon adds to the name, which needs room.
        request = dataclasses.replace(request, name=request.name[:64], naming="transient")
        waits_for = f"the daemon to load {request.source.path}"
        loaded = connection.request(request, messages.Loaded, fds=fds, waits_for=waits_for)
        return loaded.models[0].name


def check_choices(lease: Lease, options: dict[str, Any]) -> None:
    """Take out the options that the daemon has already honoured, and refuse those it has not."""
    name = lease.model.name
    variant, subfolder = options.pop("variant", None), options.get("subfolder")
    if subfolder and any(file.name.startswith(f"{subfolder}/") for file in lease.manifest.files):
        subfolder = None
    if not (variant or subfolder):
        return
    shown = Admin(lease.socket).show(f"{name}@{lease.model.version}")
    files = {os.path.basename(each) for each in shown.files}
    if variant and files.isdisjoint(with_variant(variant)):
        raise UsageError(f"{name} is not the variant {variant!r}; load that with --variant")
    if subfolder:
        if not shown.source.partition("@")[0].endswith(f"/{subfolder}"):
            raise UsageError(f"{name} has no subfolder {subfolder!r}; load that with --subfolder")
        del options["subfolder"]
