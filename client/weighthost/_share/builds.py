"""One builder for a key: of the processes that want the same tensors, one hosts them.

The others wait, and then attach. The daemon hands the task on if the builder ends without a result.
A builder may also be suspended, so the others give up after a time that grows with the build.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from weighthost._common import address_space, torch_private
from weighthost._common.torch import torch
from weighthost._protocol import messages
from weighthost._protocol.names import CPU, build_name, pack_metadata
from weighthost._protocol.reports import ModelInfo
from weighthost._publish.replica import Contents, publish_pieces
from weighthost._rpc.connection import Connection
from weighthost._rpc.contact import Contact
from weighthost._rpc.deadline import Deadline
from weighthost._rpc.lease import default_label
from weighthost._segments.cuda import Gpu
from weighthost._segments.spans import THREADS
from weighthost._share.attached_build import Build
from weighthost._share.checkpoint import Checkpoint
from weighthost._share.options import Options
from weighthost.errors import ModelNotFoundError, WaitTimeoutError

# A builder gets this long, and as much again as a slow network disk takes to read the tensors.
_PATIENCE_SECONDS = 20.0
_SLOW_BYTES_PER_SECOND = 20e6

# What a process maps besides the tensors: threads' heaps, buffers, and the modules that it imports.
_WORKING_BYTES = 256 << 20


class Key(NamedTuple):
    """What identifies a build. `values` are all that decides its tensors, and must suit JSON."""

    stem: str
    gpu: Gpu | None
    values: object
    nbytes: int = 0

    def name(self, *more: object) -> str:
        return name_for(self.stem, self.gpu, self.values, *more)


class Made(NamedTuple):
    """What a builder hosts. The tensors move into the new segments as those are filled.

    `checkpoint` is what they were read from, which the operator gets to see.
    """

    tensors: Mapping[str, torch.Tensor]
    files: Sequence[messages.ConfigurationFile] = ()
    checkpoint: Checkpoint | None = None


def get_or_build(
    key: Key,
    make: Callable[[], Made | None],
    options: Options,
    is_equal: Callable[[Build], bool] | None = None,
) -> Build | None:
    """Attach the build that has this key. If there is none, host what `make` gives first.

    A build is this user's own. With `is_equal`, this process has the tensors already, and compares
    them. Gives None if no build can be taken, or if `make` gives None. `make` runs once at most.
    """
    mapped = _WORKING_BYTES if key.gpu else _WORKING_BYTES + key.nbytes
    address_space.check_room("sharing", mapped, THREADS + 3)
    make_once, clashes = functools.cache(make), 0
    by_content = is_equal is not None
    tier = None if by_content else (key.gpu.uuid if key.gpu else CPU)
    # A build may go between the answer and the attach, or be of other weights with one key.
    for _ in range(4):
        name = key.name(clashes)
        with (
            contextlib.suppress(ModelNotFoundError),
            turn(name, options, tier=tier, seconds=patience(key.nbytes)) as (connection, hosted),
        ):
            if hosted is None:
                made = make_once()
                if made is None:
                    return None
                hosted = _publish(connection, name, made, options, by_content)
                return Build(hosted, key.gpu, options)
            build = Build(hosted, key.gpu, options)
            if is_equal is None or is_equal(build):
                return build
            clashes += 1
    return None


def patience(nbytes: int) -> float:
    """How many seconds to wait for another process that builds so many bytes."""
    return _PATIENCE_SECONDS + nbytes / _SLOW_BYTES_PER_SECOND


@contextlib.contextmanager
def turn(
    name: str,
    contact: Contact,
    *,
    again: bool = False,
    tier: str | None = None,
    seconds: float = 3600.0,
) -> Iterator[tuple[Connection, ModelInfo | None]]:
    """Wait until `name` is hosted, or until it is this process's turn to build it.

    Gives the hosted replica, or else None. The turn lasts until the block ends. With `again`,
    this waits for the turn even if the name is hosted, in order to build a further version.
    Idle builds make way on the `tier` that the builder is going to load the weights into.
    """
    with contact.connect() as connection:
        name = build_name(name, connection.hello.uid)
        request = messages.Build(name, contact.label or default_label(), again=again, tier=tier)
        builder = f"another process that is loading the same weights, {name}"
        try:
            answer = connection.request(
                request, messages.Models, deadline=Deadline(seconds), waits_for=builder
            )
        except WaitTimeoutError:
            raise WaitTimeoutError(
                f"gave up after {seconds:.0f} s on {builder}; see whether one of the processes "
                "in `weightctl ps` is suspended"
            ) from None
        yield connection, next(iter(answer.models), None)


def _publish(
    connection: Connection, name: str, made: Made, contact: Contact, by_content: bool
) -> ModelInfo:
    name = build_name(name, connection.hello.uid)
    label, named = contact.label or default_label(), list(made.tensors.items())
    # The daemon waits this long for the rest of a build that lies on several devices.
    request = messages.Publish(
        name, 0, label, transient=True, timeout=3600.0, by_content=by_content
    )
    check = None
    if made.checkpoint:
        source, check = made.checkpoint.source[-300:], made.checkpoint.check
        request = dataclasses.replace(request, metadata=pack_metadata({"source": source}))
    with torch_private.no_torch_function():
        contents = Contents(named, made.files, in_steps=True, check=check)
        return publish_pieces(connection, request, contents)[0]


def stem_of(module: object) -> str:
    return re.sub(r"\W", "", type(module).__name__)[:64]


def name_for(stem: str, gpu: Gpu | None, *key: object) -> str:
    """A build's name: `stem`, and a hash of all that decides its tensors."""
    text = json.dumps([gpu and gpu.uuid, torch.__version__, *key], sort_keys=True)
    return f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:32]}"
