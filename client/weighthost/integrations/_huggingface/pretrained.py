"""`weighthost.from_pretrained`: a library's class, on a hosted model or one loaded on demand."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

from weighthost._common import arguments
from weighthost._common.patches import adapt
from weighthost._common.torch import torch
from weighthost._model.attach import attach
from weighthost._model.model import Model, attached_of
from weighthost._protocol.names import split_version
from weighthost._rpc.admin import find
from weighthost._rpc.contact import Contact
from weighthost._rpc.lease import Lease
from weighthost._share.options import Options
from weighthost._source import address
from weighthost._source.hub import SCHEME
from weighthost._transport.address import StrPath
from weighthost.errors import UsageError
from weighthost.integrations._huggingface import folder, hosted, names
from weighthost.integrations._huggingface.libraries import library_of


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
    library = library_of(cls) if isinstance(cls, type) else None
    if not (library == "sentence_transformers" or (library and hasattr(cls, "from_pretrained"))):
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
    if not _has_weights(cls):
        return _from_small_files(cls, name, sharing, options)

    for adapter in hosted.ADAPTERS:
        adapt(adapter)
    if isinstance(name, Model):
        return _load(cls, name, sharing, options, updates=True)
    if isinstance(name, str) and name.startswith(SCHEME) and options.get("revision"):
        name = f"{name.partition('@')[0]}@{options['revision']}"
    # Only a load finds the files that these options choose, or that an object was overwritten.
    chooses = options.get("variant") or options.get("subfolder")
    must_load = address.is_stored(name) or (chooses and address.is_address(name))
    known = None if must_load else names.resolve(name, sharing)
    with attach(
        known or names.load_on_demand(name, sharing, options, device_index),
        follow=follow,
        timeout=timeout,
        socket=socket,
        label=label,
        device_index=device_index,
        private=private,
    ) as model:
        return _load(cls, model, sharing, options, updates=follow)


def _load(
    cls: Any, model: Model, sharing: Options, options: dict[str, Any], *, updates: bool
) -> Any:
    lease = attached_of(model).lease
    names.check_choices(lease, options)
    sharing = dataclasses.replace(sharing, socket=lease.socket, label=lease.label)
    load = cls if library_of(cls) == "sentence_transformers" else cls.from_pretrained
    return hosted.Loader(cls, load, options, sharing).bind(model, updates=updates)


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
    elif known := names.resolve(given, contact):
        name, files = _small_files(known, contact)
    elif address.is_stored(given):
        name, files = _small_files(names.load_on_demand(given, contact, {}), contact)
    elif isinstance(given, str):  # The library reads a repository, or a folder, by itself.
        repository, _, revision = given.removeprefix(SCHEME).partition("@")
        if revision:
            options.setdefault("revision", revision)
        return cls.from_pretrained(repository, **options)
    else:
        return cls.from_pretrained(given, **options)
    if "Tokenizer" in cls.__name__:
        folder.check_tokenizer_files(files, name)
    with folder.written(files) as path:
        return folder.load_from(path, name, functools.partial(cls.from_pretrained, **options))


def _small_files(name: str, contact: Contact) -> tuple[str, dict[str, bytes]]:
    """The name without a version, and its files."""
    with contact.connect() as connection:
        lease = Lease.current(
            connection, lambda: find(connection, name, contact.deadline())[:1], contact.label
        )
        assert lease is not None
        with lease:
            return lease.model.name, lease.files()
