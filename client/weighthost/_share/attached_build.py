"""A build that this process has attached, and whose tensors it puts in place of its own."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

from weighthost._common import fork, heap
from weighthost._common.torch import torch
from weighthost._eager import figures, hooks, writes
from weighthost._eager.binding import Binding
from weighthost._eager.slots import Slot, dense_slots, weights_of
from weighthost._eager.tensors import assign
from weighthost._model.attach import attach
from weighthost._model.model import attached_of
from weighthost._protocol.reports import ModelInfo
from weighthost._segments.cuda import Gpu
from weighthost._share.options import Options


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
