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
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from weighthost._common import fork, heap, torch_private
from weighthost._common.torch import torch
from weighthost._eager import figures, hooks, writes
from weighthost._eager.binding import Binding
from weighthost._eager.slots import Slot, dense_slots, weights_of
from weighthost._eager.tensors import assign
from weighthost._model.attach import attach
from weighthost._model.model import attached_of
from weighthost._protocol import messages
from weighthost._protocol.reports import ModelInfo
from weighthost._publish.replica import Contents, publish_pieces
from weighthost._rpc.connection import Connection
from weighthost._rpc.contact import Contact
from weighthost._rpc.lease import default_label
from weighthost._segments.cuda import Gpu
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


class Build:
    """An attached build. It stays attached for as long as a tensor looks into it."""

    def __init__(self, hosted: ModelInfo, gpu: Gpu | None, options: Options) -> None:
        name, index = f"{hosted.name}@{hosted.version}", gpu.index if gpu else -1
        model = attach(name, socket=options.socket, label=options.label, device_index=index)
        self._attached = attached_of(model)
        with self._attached.weights_to_bind() as (weights, _):
            self.binding = Binding(weights)
        # Other builds that are to last as long as this one.
        self.kept: list[Build] = []
        self._options = options
        in_use.add(self)

    def tensor(self, name: str) -> torch.Tensor:
        """A hosted tensor, whose storage is marked with its origin, and keeps this build."""
        binding, weights = self.binding, self.binding.weights
        with torch.inference_mode(False):
            tensor = binding.shared(name)
        if figures.mark_of(tensor) is None:
            segment, offset, _ = weights.storage_key(binding.indices[name])
            part = weights.lease.parts[weights.manifest.segments[segment].descriptor]
            storage = tensor.untyped_storage()
            figures.Mark(
                name,
                storage.data_ptr(),
                binding.figures,
                read_only=tensor.is_cuda,
                origin=f"{part.hex()}/{offset}",
                owner=self,
            ).put_on(storage)
        return tensor

    def take(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Put these tensors on the hosted ones of the same names. Each keeps its identity."""
        self.binding.weights.synchronize()  # Queued work may be reading the memory that is freed.
        for name, tensor in tensors.items():
            assign(tensor, self.tensor(name))

    def finish(self, module: torch.nn.Module) -> None:
        """Make private what has to be, report the figures, and have calls wake the process."""
        heap.trim()  # The module's own tensors have been freed by now.
        writes.watch()
        if self.binding.weights.gpu:
            writes.explain_faults()
        else:
            fork.protect_openmp()
        self.binding.count_rest(dense_slots(module).values())
        slots = weights_of(module, hidden=True).values()
        for slot in slots:
            if self._options.is_private(slot.name):
                self._keep_private(slot, figures.ASKED_FOR)
            elif slot.may_be_written and slot.tensor.is_cuda:
                self._keep_private(slot, figures.MAY_BE_WRITTEN)
        marks = (figures.mark_of(slot.tensor) for slot in slots)
        if any(mark and not mark.origin for mark in marks):
            # The module is bound to a name, and keeps the guard that updates it.
            self.binding.report()
        else:
            self._attached.add_module(module, self.binding)
            # The guard keeps the lease, so it goes with the last tensor.
            references = weakref.ref(module), weakref.ref(self.binding)
            weakref.finalize(self, _unguard, *references).atexit = False

    def _keep_private(self, slot: Slot, reason: str) -> None:
        mark, tally = figures.mark_of(slot.tensor), self.binding.figures
        if mark is None:
            tally.keep_private(slot.name, slot.tensor.nbytes, reason)
        elif mark.owner is self:
            tally.keep_private(mark.name, slot.tensor.untyped_storage().nbytes(), reason)
            mark.read_only = True
            writes.before_write(slot.tensor)


in_use: weakref.WeakSet[Build] = weakref.WeakSet()


def _unguard(module: weakref.ref[torch.nn.Module], binding: weakref.ref[Binding]) -> None:
    if (guarded := module()) is not None and (bound := binding()) is not None:
        hooks.unguard(guarded, bound)
