"""One builder for a key: of the processes that want the same tensors, one hosts them.

The others wait, and then attach. The daemon hands the task on if the builder ends without a result.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence

from weighthost._common import fork, heap
from weighthost._common.torch import torch
from weighthost._eager import figures, hooks, writes
from weighthost._eager.adopt import Leaf, all_leaves_of
from weighthost._eager.binding import Binding
from weighthost._eager.tensors import assign, is_dense
from weighthost._model.attach import attach
from weighthost._protocol import messages
from weighthost._protocol.reports import ModelInfo
from weighthost._protocol.shards import WHOLE, Shard
from weighthost._publish import pieces
from weighthost._publish.replica import Contents
from weighthost._rpc.connection import Connection, Deadline
from weighthost._rpc.lease import default_label
from weighthost._segments.cuda import Gpu
from weighthost._share.options import Options
from weighthost._weights.views import StorageKey

# 128 bits of the key go into a name.
_DIGEST_DIGITS = 32
_STEM_LENGTH = 64

# A rank waits this long for the others, which may still be reading a very large checkpoint.
_GATHER_SECONDS = 3600.0


def stem_of(module: object) -> str:
    return re.sub(r"\W", "", type(module).__name__)[:_STEM_LENGTH]


def name_for(stem: str, gpu: Gpu | None, *key: object) -> str:
    """`key` is all else that decides the tensors, as JSON's values."""
    text = json.dumps([gpu and gpu.uuid, torch.__version__, *key], sort_keys=True)
    return f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_DIGITS]}"


def _trusted_users() -> tuple[int, ...]:
    return os.getuid(), 0


class Build:
    """Either `hosted` is what another process built, or this process is to `publish` it.

    Each rank of a set of shards has a builder of its own.
    """

    def __init__(
        self,
        connection: Connection,
        name: str,
        gpu: Gpu | None,
        options: Options,
        shard: Shard = WHOLE,
    ) -> None:
        self._shard = shard
        self.name, self._gpu, self._options, self._connection = name, gpu, options, connection
        self._label = options.label or default_label()
        request = messages.Build(name, self._label, shard.rank)
        replicas = connection.request(request, messages.Models).models
        self.hosted: ModelInfo | None = next(iter(replicas), None)

    @property
    def is_trusted(self) -> bool:
        """Whether this user or root published it. Any user who may load can choose a name."""
        assert self.hosted is not None
        return self.hosted.source.endswith(tuple(f"uid {uid})" for uid in _trusted_users()))

    def publish(
        self, leaves: Mapping[str, Leaf], files: Sequence[messages.ConfigurationFile] = ()
    ) -> None:
        """The leaves move into the new segments as those are filled, each on its own device."""
        request = messages.Publish(
            self.name, 0, self._label, transient=True, shard=self._shard, timeout=_GATHER_SECONDS
        )
        named = [(name, leaf.tensor) for name, leaf in leaves.items()]
        with torch._C.DisableTorchFunction():
            contents = Contents(named, files, in_steps=True)
            split = pieces.by_device(self.name, named)
            self.hosted = pieces.publish_pieces(self._connection, request, split, contents)[0]

    def attach(self) -> Adoption:
        assert self.hosted is not None
        version = f"{self.name}@{self.hosted.version}"
        return Adoption(version, self._gpu, self._options, self._shard.rank)


@contextlib.contextmanager
def build(name: str, gpu: Gpu | None, options: Options, shard: Shard = WHOLE) -> Iterator[Build]:
    deadline = Deadline(options.timeout)
    with deadline.retry(lambda: Connection(options.socket, deadline)) as connection:
        yield Build(connection, name, gpu, options, shard)


class Adoption:
    """A process's use of one build. It lasts for as long as a tensor looks into the build.

    `kept` is for other adoptions that are to last as long as this one.
    """

    def __init__(self, version: str, gpu: Gpu | None, options: Options, rank: int = 0) -> None:
        index = gpu.index if gpu else -1
        self.model = attach(
            version, socket=options.socket, label=options.label, device_index=index, rank=rank
        )
        with self.model._binding() as (self.weights, self.indices):
            self.figures = figures.Figures(self.weights)
        adoptions.add(self)
        self.kept: list[Adoption] = []
        self._options = options
        self._storages: weakref.WeakValueDictionary[StorageKey, torch.UntypedStorage] = (
            weakref.WeakValueDictionary()
        )

    def tensor(self, name: str) -> torch.Tensor:
        """On the CPU, a page that is written becomes the process's own."""
        weights, index = self.weights, self.indices[name]
        with torch.inference_mode(False):
            if (storage := self._storages.get(key := weights.storage_key(index))) is None:
                on_gpu = weights.device_of(index).type == "cuda"
                storage = weights.storage(index)
                self._storages[key] = storage
                part = weights.lease.parts[weights.manifest.segments[key[0]].descriptor]
                figures.Mark(
                    *(name, storage.data_ptr(), self.figures),
                    read_only=on_gpu,
                    origin=f"{part.hex()}/{key[1]}",
                    owner=self,
                ).put_on(storage)
                self.figures.shared[name] = storage.nbytes()
            return weights.view(index, storage)

    def take(self, leaves: Mapping[str, Leaf]) -> None:
        """Put the hosted tensors in the place of these, which keep their identity."""
        self.weights.synchronize()  # Queued work may be reading the memory that is freed.
        for name, leaf in leaves.items():
            assign(leaf.tensor, self.tensor(name))

    def finish(self, module: torch.nn.Module) -> None:
        """Make private what has to be, report the figures, and have calls wake the process."""
        heap.trim()  # The module's own tensors have been freed by now.
        writes.watch()
        if self.weights.gpu:
            writes.explain_faults()
        else:
            fork.protect_openmp()
        leaves = all_leaves_of(module)
        for name, leaf in leaves.items():
            mark = figures.mark_of(leaf.tensor)
            if mark is None:
                self.figures.keep_private(name, leaf.tensor.nbytes, self._why_private(name, leaf))
            elif mark.owner is self and self._options.is_private(name):
                self._copy(mark, leaf, figures.ASKED_FOR)
            elif mark.owner is self and mark.read_only and leaf.may_be_written:
                self._copy(mark, leaf, figures.MAY_BE_WRITTEN)
        known = {id(leaf.tensor) for leaf in leaves.values()}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if id(tensor) not in known and is_dense(tensor):
                self.figures.keep_private(name, tensor.nbytes, figures.NOT_HOSTED)
        self.figures.report()
        marks = (figures.mark_of(leaf.tensor) for leaf in leaves.values())
        if any(mark and not mark.origin for mark in marks):
            return  # The module is bound to a name, and keeps the guard that updates it.
        binding = Binding(self.weights, [], strict=False)
        self.model._adopt(module, binding)
        # The guard keeps the lease, so it goes with the last tensor.
        weakref.finalize(self, _unguard, weakref.ref(module), weakref.ref(binding)).atexit = False

    def _why_private(self, name: str, leaf: Leaf) -> str:
        if self._options.is_private(name):
            return figures.ASKED_FOR
        is_copied = leaf.may_be_written and leaf.tensor.is_cuda
        return figures.MAY_BE_WRITTEN if is_copied else figures.NOT_HOSTED

    def _copy(self, mark: figures.Mark, leaf: Leaf, reason: str) -> None:
        self.figures.keep_private(mark.name, leaf.tensor.untyped_storage().nbytes(), reason)
        mark.read_only = True
        writes.before_write(leaf.tensor)


adoptions: weakref.WeakSet[Adoption] = weakref.WeakSet()


def _unguard(module: weakref.ref[torch.nn.Module], binding: weakref.ref[Binding]) -> None:
    if (guarded := module()) is not None and (bound := binding()) is not None:
        hooks.unguard(guarded, bound)
