"""One builder for a key: of the processes that want the same tensors, one hosts them.

The others wait, and then attach. The daemon hands the task on if the builder ends without a result.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._protocol import messages
from weighthost._protocol.reports import ModelInfo
from weighthost._publish.replica import Contents, publish_pieces
from weighthost._rpc.connection import Connection
from weighthost._rpc.contact import Contact
from weighthost._rpc.lease import default_label
from weighthost._segments.cuda import Gpu
from weighthost._share.attached_build import Build
from weighthost._share.options import Options
from weighthost.errors import ModelNotFoundError


class Key(NamedTuple):
    """`values` are all that decides a build's tensors, as JSON's values. `stem` begins its name."""

    stem: str
    gpu: Gpu | None
    values: object


class Made(NamedTuple):
    """What a builder hosts. The tensors move into the new segments as those are filled."""

    tensors: Mapping[str, torch.Tensor]
    files: Sequence[messages.ConfigurationFile] = ()


def get_or_build(
    key: Key,
    make: Callable[[], Made | None],
    options: Options,
    is_equal: Callable[[Build], bool] | None = None,
) -> Build | None:
    """Attach the build that has this key. If there is none, host what `make` gives first.

    Another user's build is taken only if `is_equal` vouches for it. Gives None if no build can be
    taken, or if `make` gives None. `make` is called once at most.
    """
    make_once, clashes = functools.cache(make), 0
    # A build may go between the answer and the attach, or be of other weights with one key.
    for _ in range(4):
        name = name_for(key.stem, key.gpu, key.values, clashes)
        with contextlib.suppress(ModelNotFoundError), turn(name, options) as (connection, hosted):
            if hosted is None:
                made = make_once()
                if made is None:
                    return None
                return Build(_publish(connection, name, made, options), key.gpu, options)
            if is_equal is None:
                return Build(hosted, key.gpu, options) if is_trusted(hosted) else None
            build = Build(hosted, key.gpu, options)
            if is_equal(build):
                return build
            clashes += 1
    return None


@contextlib.contextmanager
def turn(
    name: str, contact: Contact, *, again: bool = False
) -> Iterator[tuple[Connection, ModelInfo | None]]:
    """Wait until `name` is hosted, or until it is this process's turn to build it.

    Gives the hosted replica, or else None. The turn lasts until the block ends. With `again`,
    this waits for the turn even if the name is hosted, in order to build a further version.
    """
    with contact.connect() as connection:
        request = messages.Build(name, contact.label or default_label(), again=again)
        replicas = connection.request(request, messages.Models).models
        yield connection, next(iter(replicas), None)


def _publish(connection: Connection, name: str, made: Made, contact: Contact) -> ModelInfo:
    label, named = contact.label or default_label(), list(made.tensors.items())
    # The daemon waits this long for the rest of a build that lies on several devices.
    request = messages.Publish(name, 0, label, transient=True, timeout=3600.0)
    with torch_private.no_torch_function():
        contents = Contents(named, made.files, in_steps=True)
        return publish_pieces(connection, request, contents)[0]


def is_trusted(hosted: ModelInfo) -> bool:
    """Whether this user or root published it. Any user who may load can choose a name."""
    return hosted.publisher_uid in (os.getuid(), 0)


def stem_of(module: object) -> str:
    return re.sub(r"\W", "", type(module).__name__)[:64]


def name_for(stem: str, gpu: Gpu | None, *key: object) -> str:
    """`key` is all else that decides the tensors, as JSON's values."""
    text = json.dumps([gpu and gpu.uuid, torch.__version__, *key], sort_keys=True)
    return f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:32]}"
