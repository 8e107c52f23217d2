"""A build that this process has attached, and whose tensors it puts in place of its own."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping

from weighthost._common import fork, heap, torch_private
from weighthost._common.torch import torch
from weighthost._eager import figures, hooks, recurrent
from weighthost._eager.aliases import Aliases
from weighthost._eager.binding import Binding
from weighthost._eager.slots import Slot, dense_slots, weights_of
from weighthost._eager.tensors import assign
from weighthost._model.attach import attach
from weighthost._model.model import attached_of
from weighthost._protocol.reports import ModelInfo
from weighthost._segments.cuda import Gpu
from weighthost._share.options import Options
from weighthost._weights import guard, writes
from weighthost._weights.views import StorageKey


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
        self._storages = weakref.WeakValueDictionary[StorageKey, torch.UntypedStorage]()

    def tensor(self, name: str) -> torch.Tensor:
        """A hosted tensor, whose storage is marked with its origin, and keeps this build."""
        weights, index = self.binding.weights, self.binding.indices[name]
        storage = self._storages.get(weights.storage_key(index))
        if storage is None:
            storage = weights.lend(index)
            self._mark(name, storage)
        with torch.inference_mode(False):
            return weights.view(index, storage)

    def _mark(self, name: str, storage: torch.UntypedStorage) -> None:
        weights, tally = self.binding.weights, self.binding.figures
        segment, offset, _ = key = weights.storage_key(self.binding.indices[name])
        self._storages[key] = storage
        part = weights.lease.parts[weights.manifest.segments[segment].descriptor]
        tally.share(name, storage)
        figures.Mark(
            name,
            storage.data_ptr(),
            tally,
            origin=f"{part.hex()}/{offset}",
            owner=self,
        ).put_on(storage)

    def take(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Put these tensors on the hosted ones of the same names. Each keeps its identity.

        Its aliases follow, unless the hosted tensor has another form: then `Module.to` too would
        leave them behind.
        """
        weights, indices = self.binding.weights, self.binding.indices
        weights.synchronize()  # Queued work may be reading the memory that is freed.
        with torch_private.no_torch_function():
            alike = {n: each for n, each in tensors.items() if weights.is_like(indices[n], each)}
            aliases = Aliases(each for each in alike.values() if guard.is_needed(each.device))
            for name, tensor in tensors.items():
                if name not in alike:
                    assign(tensor, self.tensor(name))
                elif weights.storage_key(indices[name]) not in self._storages:
                    aliases.move(tensor.untyped_storage(), weights.lend(indices[name]))
                    self._mark(name, tensor.untyped_storage())

    def finish(self, module: torch.nn.Module, reported: Collection[str] = ()) -> None:
        """Make private what has to be, report the figures, and have calls wake the process.

        The figures leave out the private slots that the caller has `reported` itself.
        """
        heap.trim()  # The module's own tensors have been freed by now.
        recurrent.watch()
        if not self.binding.weights.gpu:
            fork.protect_openmp()
        self.binding.count_rest(s for s in dense_slots(module).values() if s.name not in reported)
        slots = weights_of(module, hidden=True).values()
        for slot in slots:
            if self._options.is_private(slot.name):
                self._keep_private(slot, figures.ASKED_FOR)
            elif slot.is_small_gpu_buffer:
                self._keep_private(slot, figures.SMALL_BUFFERS)
        marks = (figures.mark_of(slot.tensor) for slot in slots)
        if hooks.follows(module) or any(mark and not mark.origin for mark in marks):
            # The module is bound to a name, and keeps the guard that updates it or says why not.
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
            writes.make_own(slot.tensor.untyped_storage())


def _unguard(module: weakref.ref[torch.nn.Module], binding: weakref.ref[Binding]) -> None:
    if (guarded := module()) is not None and (bound := binding()) is not None:
        hooks.unguard(guarded, bound)
