"""`weighthost.from_pretrained`: a library's class, on a hosted model or one loaded on demand."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from weighthost._common import arguments
from weighthost._common.torch import torch
from weighthost._model.attach import attach
from weighthost._model.model import Model
from weighthost._protocol import messages
from weighthost._protocol.names import CPU, split_version
from weighthost._rpc.admin import find
from weighthost._rpc.connection import Connection, Deadline
from weighthost._rpc.lease import Lease, Target
from weighthost._rpc.pieces import Piece
from weighthost._share.options import Options
from weighthost._source import address
from weighthost._source.hub import SCHEME
from weighthost._source.request import load_request
from weighthost._transport.address import StrPath
from weighthost._weights.devices import wanted_gpu
from weighthost.errors import ModelNotFoundError, UsageError
from weighthost.integrations._adapters import adapt
from weighthost.integrations._huggingface import diffusers as _diffusers
from weighthost.integrations._huggingface import folder as _folder
from weighthost.integrations._huggingface import hosted as _hosted
from weighthost.integrations._huggingface import names as _names
from weighthost.integrations._huggingface import placement as _placement
from weighthost.integrations._huggingface import torchao as _torchao
from weighthost.integrations._huggingface import transformers as _transformers

# What a transient name keeps of the folder's.
_STEM_LENGTH = 64

_TOKENIZER_FILES = ("tokenizer", "vocab", "spiece", "sentencepiece", "tekken", "tiktoken")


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
    arguments.check(follow=follow, timeout=timeout, socket=socket, label=label)
    arguments.check(device_index=device_index)
    private = arguments.patterns("private", private)
    if not isinstance(name, Model | os.PathLike) and not address.is_address(name):
        split_version(name)
    library = _hosted.library_of(cls) if isinstance(cls, type) else None
    is_sentence = library == "sentence_transformers"
    if not (is_sentence or (library and hasattr(cls, "from_pretrained"))):
        raise UsageError(
            "from_pretrained takes a class of transformers, diffusers or sentence-transformers, "
            "and then a name"
        )
    if library == "transformers" and cls.__name__.startswith("Auto"):
        options.setdefault("trust_remote_code", False)  # Otherwise it would ask on the terminal.
    sharing = Options(socket, label, timeout, private, strict=False)
    if isinstance(name, Model) and (
        follow or device_index != -1 or sharing != Options(strict=False)
    ):
        raise UsageError(
            f"{name.name} is attached already; pass follow, private, device_index, timeout, "
            "socket and label to attach instead"
        )
    if not _has_weights(cls):
        return _without_weights(cls, name, sharing, options)

    for module, adapter in (*_transformers.ADAPTERS, *_diffusers.ADAPTERS, *_torchao.LOADING):
        adapt(module, adapter)
    with contextlib.ExitStack() as stack:
        if isinstance(name, Model):
            model = name
        else:
            model = stack.enter_context(
                attach(
                    _locate(name, sharing, device_index, options),
                    follow=follow,
                    timeout=timeout,
                    socket=socket,
                    label=label,
                    device_index=device_index,
                    private=private,
                )
            )
        lease = model._open().lease
        _names.check_choices(lease, options)
        sharing = dataclasses.replace(sharing, socket=lease.socket, label=lease.label)
        loader = _hosted.Loader(cls, cls if is_sentence else cls.from_pretrained, options, sharing)
        return loader.bind(model, updates=follow or model is name)


def _has_weights(cls: type) -> bool:
    names = [base.__name__ for base in cls.__mro__]
    kinds = "AutoModel", "AutoPipeline", "DiffusionPipeline", "_BaseAutoModelClass"
    return issubclass(cls, torch.nn.Module) or any(name.startswith(kinds) for name in names)


def _connect(sharing: Options) -> Connection:
    deadline = Deadline(sharing.timeout)
    return deadline.retry(lambda: Connection(sharing.socket, deadline))


def _known_as(name: str | os.PathLike[str], sharing: Options) -> str | None:
    """The hosted name for a name, a repository's id or its address. None if it is to be loaded."""
    if not isinstance(name, str):
        return None
    if "/" not in name:
        return name
    with _connect(sharing) as connection:
        if address.is_address(name):
            return _names.hosted_from(connection, address.shown(name).rstrip("/"))
        try:
            find(connection, name, Deadline())
        except ModelNotFoundError:
            found = (_names.hosted_from(connection, SCHEME + name, ever=e) for e in (False, True))
            return next(filter(None, found), name)
    return name


def _locate(
    name: str | os.PathLike[str], sharing: Options, device_index: int, options: dict[str, Any]
) -> str:
    if isinstance(name, str) and name.startswith(SCHEME) and options.get("revision"):
        name = f"{name.partition('@')[0]}@{options['revision']}"
    chooses = options.get("variant") or options.get("subfolder")
    # An object may have been overwritten, as a file may. The load finds that out.
    is_source = address.is_stored(name) or (chooses and address.is_address(name))
    if not is_source and (known := _known_as(name, sharing)):
        return known
    asked = options.get("device_map", options.get("device"))
    if asked in (None, *_placement.AUTOMATIC):
        has_gpu = device_index != -1 or torch.cuda.is_available()
        device = torch.device(str(wanted_gpu("the model", device_index)) if has_gpu else "cpu")
    else:
        # A model for several devices may fit none of them but the CPU.
        device = _placement.device_of(asked) or torch.device("cpu")
    if options.get("quantization_config") is not None:
        # Only the quantised weights have to fit on the device.
        options["device_map"] = asked if isinstance(asked, dict) else device
        device = torch.device("cpu")
    where = wanted_gpu("the model", device.index).uuid if device.type == "cuda" else CPU
    choices: dict[str, Any] = {
        key: options.pop(key, None) or None for key in ("variant", "subfolder")
    }
    with (
        _connect(sharing) as to,
        load_request(name, None, where, **choices) as (request, fds),
    ):
        request = dataclasses.replace(request, name=request.name[:_STEM_LENGTH], naming="transient")
        return to.request(request, messages.Loaded, fds=fds).models[0].name


def _without_weights(
    cls: Any, name: str | os.PathLike[str] | Model, sharing: Options, options: dict[str, Any]
) -> Any:
    """A tokenizer, a processor, a scheduler or a configuration. Nothing is mapped for it."""
    if isinstance(name, Model):
        known, files = name.name, name._open().lease.files()
    elif found := _known_as(name, sharing) or (
        address.is_stored(name) and _locate(name, sharing, -1, {})
    ):
        with _connect(sharing) as connection:
            replica = find(connection, found, Deadline(sharing.timeout))[0]
            target = Target(replica.name, replica.version, replica.gpu_uuid)
            lease = Lease(connection, target, sharing.label, False, pieces=[Piece.of(replica)])
            with contextlib.closing(lease):
                known, files = replica.name, lease.files()
    else:
        if isinstance(name, str):
            name, _, revision = name.removeprefix(SCHEME).partition("@")
            options = ({"revision": revision} if revision else {}) | options
        return cls.from_pretrained(name, **options)
    # Some tokenizers would fail obscurely without any of their files.
    if "Tokenizer" in cls.__name__ and not any(w in f for f in files for w in _TOKENIZER_FILES):
        raise _folder.no_tokenizer(known)
    with _folder.written(files) as folder, _folder.explained(folder, known):
        built = cls.from_pretrained(str(folder), **options)
        _folder.check_tokenizers(built, folder, known)
        return built
