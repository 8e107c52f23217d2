"""One look at a model: share what it has of its own, and say why the rest stays private."""

from __future__ import annotations

import os
import resource
import time
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from weighthost._common import render, torch_private
from weighthost._common.torch import torch
from weighthost._eager import figures, hooks
from weighthost._eager.slots import Slot, weights_of
from weighthost._rpc import presence
from weighthost._run import calls, pinned, weights
from weighthost._share import content, loads, private
from weighthost._share.options import Options, busy
from weighthost._weights import graphs
from weighthost.errors import LimitError, UsageError, WeightHostError

if TYPE_CHECKING:
    from torch.nn import Module

# Sharing is wasted on weights that change or go. After this many times, the waste may take only
# this part of the process's time.
FREE_WASTES, WASTED_PART = 16, 0.02

TRAINED = "the module is being trained"
IN_USE = "another thread is running the model or a capture; they are shared at a later call"
CAPTURED = "a CUDA graph is being captured; call the model once before that"
SHARDED = "FSDP gathers and frees them around each call"
FLEETING = "this process keeps changing or dropping its weights; they are shared once they last"


@dataclass
class History:
    """What is known of one whole model."""

    # When it was first seen, or last loaded, converted or given another layer.
    changed_at: float = field(default_factory=time.monotonic)
    # Whether a call has had it shared since then, as far as it can be.
    is_settled: bool = False
    # Whether it is loaded, and has not been looked at since. The load has left out `missing`.
    is_waiting: bool = False
    missing: Collection[str] = ()
    # The seconds that the looks have taken since the change.
    cost: float = 0.0
    # `presence.chances`, if the daemon was away or has refused the model.
    refused_at: int | None = None
    opaque: dict[str, int] = field(default_factory=dict)
    # The storages that have been shared. One that no longer is has been written.
    shared: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)

    def begin_anew(self) -> None:
        self.changed_at, self.is_settled = time.monotonic(), False
        self.cost, self.refused_at = 0.0, None


class Waste:
    """The time that this process has spent on sharing weights that it no longer has."""

    def __init__(self) -> None:
        self._started, self._count, self._seconds = time.monotonic(), 0, 0.0

    def add(self, history: History) -> None:
        if history.cost:
            self._count += 1
            self._seconds += history.cost

    def is_too_much(self) -> bool:
        allowed = WASTED_PART * (time.monotonic() - self._started)
        return self._count >= FREE_WASTES and self._seconds > allowed

    @property
    def seconds_to_settle(self) -> float:
        """Weights that have lasted this long are worth sharing in any case."""
        return max(1.0, self._seconds / max(1, self._count) / WASTED_PART)


class Look:
    """Shares the weights of `module`, but for those of the layers that are to be `left_alone`."""

    def __init__(
        self, module: Module, history: History, options: Options, left_alone: Iterable[Module]
    ) -> None:
        self._module, self._history, self._options = module, history, options
        self._left_alone = left_alone
        self._private: private.Reasons = {}
        self._errors: list[WeightHostError] = []
        # Fewer private bytes than this are worth neither a build nor a word.
        self._least = 0.0

    def take(self, *, is_called: bool, is_fleeting: bool) -> None:
        """Share and report. The caller has `pinned.turn`.

        An obstacle is an error only once the model `is_called`, since the program may yet remove
        it. With `is_fleeting`, the weights are unlikely to last, and stay private for now.
        """
        module, history = self._module, self._history
        if history.refused_at == presence.chances and not self._options.strict:
            return
        began, was_settled = time.monotonic(), history.is_settled
        history.is_waiting, history.is_settled = False, is_called or was_settled
        with (
            busy(),
            torch_private.no_torch_function(),
            torch_private.dispatch._disable_current_modes(),
        ):
            slots = weights.shareable(module, self._left_alone)
            own = self._own(slots, () if is_called else history.missing, was_settled)
            if is_called and not was_settled:
                history.opaque = weights.opaque(module)
            total = weights.size(slots) + sum(history.opaque.values())
            is_too_small = total < weights.TINY_BYTES and not self._options.strict
            self._least = total if is_too_small else loads.NOTABLE * total
            if weights.size(own) > self._least:
                self._share(own, is_called=is_called, is_fleeting=is_fleeting)
            marked = (slot.tensor for slot in slots.values() if figures.mark_of(slot.tensor))
            history.shared.update(tensor.untyped_storage() for tensor in marked)
            if is_called:
                self._refuse(weights.OPAQUE, history.opaque)
                self._note_attributes(weights.in_attributes(module, slots), slots)
        if not (was_settled or FLEETING in self._private):
            history.cost += time.monotonic() - began
        private.report(module, self._private)
        for error in self._errors:
            self._options.forgive(type(module).__name__, error)

    def _note_attributes(self, sizes: dict[str, int], slots: dict[str, Slot]) -> None:
        """Beside other weights they may be caches, so they are shown, and are no error."""
        unasked = {name: size for name, size in sizes.items() if not self._options.is_private(name)}
        if sum(sizes.values()) >= max(self._least, weights.TINY_BYTES):
            if weights.size(slots) < weights.TINY_BYTES:
                self._refuse(weights.IN_ATTRIBUTES, unasked)
            self._private[weights.IN_ATTRIBUTES] = sizes

    def _own(
        self, slots: dict[str, Slot], missing: Collection[str], was_settled: bool
    ) -> dict[str, Slot]:
        """The slots that are worth sharing, and are not shared yet."""
        own = content.not_shared(slots)
        asked = self._asked_for(own)
        if asked and len(asked) == len(slots):  # Otherwise a build's figures have them.
            self._private[figures.ASKED_FOR] = _sizes(asked)
        skipped = {*asked, *missing}
        if was_settled:
            # What the program writes in place is its own, unless that has made another model. In
            # a trainer that is an average or a target, which the next step writes again.
            shared = self._history.shared
            written = {
                n: slot for n, slot in own.items() if slot.tensor.untyped_storage() in shared
            }
            rewritten = {name: slot for name, slot in written.items() if not slot.is_buffer}
            if pinned.is_training() or weights.size(rewritten) < weights.size(slots) / 2:
                skipped.update(written)
        return {name: slot for name, slot in own.items() if name not in skipped}

    def _asked_for(self, own: dict[str, Slot]) -> dict[str, Slot]:
        """The slots that `private` names, in the model or in a part that was shared by itself."""
        if not self._options.private:
            return {}
        asked = {
            id(slot.tensor)
            for module in (self._module, *hooks.guarded())
            for name, slot in weights_of(module, hidden=True).items()
            if self._options.is_private(name)
        }
        is_private = self._options.is_private
        return {n: slot for n, slot in own.items() if id(slot.tensor) in asked or is_private(n)}

    def _share(self, own: dict[str, Slot], *, is_called: bool, is_fleeting: bool) -> None:
        module, history, sizes = self._module, self._history, _sizes(own)
        if pinned.is_trained(module):
            self._private[TRAINED] = sizes
        elif pinned.is_sharded(module):
            self._refuse(SHARDED, sizes if is_called else {})
        elif is_fleeting:
            self._refuse(FLEETING, sizes)
        elif graphs.is_capturing() and torch.cuda.is_current_stream_capturing():
            self._refuse(CAPTURED, sizes)
        elif graphs.is_capturing() or not self._has_layers_alone():
            self._private[IN_USE] = sizes
        else:
            chances = presence.chances
            try:
                _check_descriptors()
                kept = content.share_slots(module, own, self._options)
            except WeightHostError as error:
                self._private[str(error)] = sizes
                self._errors.append(error)
                history.refused_at = chances
            else:
                self._private |= kept
                if is_called:
                    for reason in kept:
                        self._refuse(reason, kept[reason])
                return
        history.is_settled = False

    def _has_layers_alone(self) -> bool:
        """Wait until no other thread runs the layers, since sharing frees their memory."""
        layers = [*self._module.modules()]
        calls.mark_unseen([*calls.lineage(self._module), *layers])
        return pinned.wait_for_threads(layers)

    def _refuse(self, reason: str, sizes: dict[str, int]) -> None:
        """Note weights that stay private as an error, unless they are too few to matter."""
        if sum(sizes.values()) > self._least:
            self._private[reason] = sizes
            self._errors.append(UsageError(f"{render.some([*sizes], 3)} stay private: {reason}"))


def _sizes(slots: Mapping[str, Slot]) -> dict[str, int]:
    return {name: slot.tensor.nbytes for name, slot in slots.items()}


def _check_descriptors() -> None:
    """Each build takes several, and a program with hundreds of models needs some for itself."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if len(os.listdir("/proc/self/fd")) > 0.75 * limit:
        raise LimitError(f"this process has used most of its {limit} open files; raise `ulimit -n`")
