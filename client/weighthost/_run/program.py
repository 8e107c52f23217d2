"""Sharing for a program that does not ask for it: when to look at a model, and what to do then.

A model is looked at before its first call, and again before a call that follows a change. Some
changes cannot be seen, so a model that is in use is also looked at now and then, ever more rarely.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import TYPE_CHECKING, TypeVar

from weighthost._eager import hooks
from weighthost._rpc import lease_monitor, presence
from weighthost._run import calls, pinned, weights
from weighthost._run.look import History, Look, Waste
from weighthost._share import conversions, loads, uncalled
from weighthost._share.conversions import Conversion
from weighthost._share.options import Options, busy, is_busy
from weighthost._weights import graphs
from weighthost.errors import IncompatibleError

if TYPE_CHECKING:
    from torch.nn import Module

T = TypeVar("T")

# The first and the longest time between two looks at a model that is in use.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 2.0, 600.0
# Where those looks are slow, they are spread out to take this part of the time.
LOOKING_PART = 0.002

# A model that is loaded or moved in more parts than this is shared in one piece, at its call.
MOST_PARTS = 16


class Program:
    """What is known of this process's modules. Nothing here keeps a module alive."""

    def __init__(self, options: Options) -> None:
        self.options = options
        # The modules whose weights are about to come from a hosted name.
        self.left_alone: weakref.WeakSet[Module] = weakref.WeakSet()
        self._histories: weakref.WeakKeyDictionary[Module, History] = weakref.WeakKeyDictionary()
        # Some libraries call `to` before each batch. A repeat must cost nothing.
        self._last: weakref.WeakKeyDictionary[Module, Conversion] = weakref.WeakKeyDictionary()
        self._waste, self._looked_seconds = Waste(), 0.0
        self._pause, self._next_look = FIRST_PAUSE_SECONDS, math.inf
        calls.watch(self._before_call, self._note_change)
        pinned.watch()
        presence.on_chance(calls.mark_all_unseen)
        os.register_at_fork(before=self._before_fork, after_in_child=self._look_again)

    def cares_for(self, module: Module, *, is_load: bool) -> bool:
        """Whether to tell of a load or a conversion. Under `strict`, no load is too small."""
        layers = calls.layers_of(module)
        if not (is_load and self.options.strict) and weights.are_tiny(layers):
            return False
        return all(isinstance(each, Hashable) for each in (*layers, *calls.lineage(module)))

    def has_loaded(self, module: Module, missing: Collection[str]) -> None:
        """Share a loaded module, without the `missing` tensors: those differ in each process."""
        self._last.clear()
        self._note_change(module)
        history = self._history_of(module)
        history.is_waiting, history.missing = True, missing
        self._share_early(module)

    def convert(self, module: Module, conversion: Conversion, stock: Callable[[], T]) -> T:
        """Run `stock`, the program's `to`, after taking from a build what it would convert."""
        if self._last.get(module) == conversion:
            return stock()
        conversion.start_driver(module)
        changes = conversion.changes(module)
        if changes:
            self._last.clear()
        self._last[module] = conversion
        if not changes:
            return stock()
        self._note_change(module)
        history, converted, began = self._history_of(module), [], time.monotonic()
        # A move back finds the build of an earlier trip, but each cast may need a new one.
        is_cast = conversion.casts(module)
        with busy():
            if _may_convert(module) and not (is_cast and self._is_thrifty()):
                with self.options.attempt(module):
                    converted = conversions.convert(module, conversion, self.options)
            if converted and is_cast:
                history.cost += time.monotonic() - began
            result = stock()
        hooks.report(module)
        for build in converted:
            build.finish(module)
        if history.is_waiting:
            self._share_early(module)
        return result

    def _share_early(self, module: Module) -> None:
        """Share before the first call, since a worker may wait long for work."""
        first = next(module.parameters(), None)
        is_on_its_way = first is not None and first.is_cpu and loads.is_staging()
        if not (is_on_its_way or _is_small_part(module) or self._is_thrifty()):
            self._look_at(module, is_called=False)

    def _before_fork(self) -> None:
        """Share what is loaded, or the parent would keep a copy once its children have shared."""
        for module in hooks.guarded():  # It may have been quantised or merged since its load.
            if calls.model_of(module) not in self._histories:
                self._history_of(module).is_waiting = True
        for model, history in list(self._histories.items()):
            if history.is_waiting and not is_busy():
                self._look_at(model, is_called=False)

    def _before_call(self, module: Module) -> None:
        if is_busy():
            return
        model = calls.model_of(module)
        layers = calls.unseen_in(model)
        try:
            is_known = isinstance(model, Hashable) and model in self._histories
            if is_known or not weights.are_tiny(layers):
                if weights.are_stand_ins(module, model):
                    return
                self._at_call(model)
        except (RuntimeError, TypeError) as error:
            # Such as a module that has no hash, or contains itself. PyTorch can call it.
            why = IncompatibleError(f"looking at its weights has failed: {error}")
            self.options.forgive(type(model).__name__, why)
        calls.mark_seen(layers)
        if module is not model:
            original = calls.unwrapped(module)
            if original is not module:  # It may have been compiled before it was shared.
                hooks.watch_derived(module, original)
            calls.mark_seen(calls.unseen_in(module))

    def _at_call(self, model: Module) -> None:
        """Look at the model before its call, unless that has to wait until it has lasted."""
        if model not in self._histories and self._is_thrifty():
            self._history_of(model)  # If it lasts, it gets the planned look.
        else:
            with pinned.turn():
                if not calls.is_seen(model):  # Another thread may have had its turn meanwhile.
                    calls.adopt_children(calls.layers_of(model))
                    self._look_at(model, is_called=True)
                    calls.mark_seen(calls.layers_of(model))
                    self._share_uncalled()
        self._plan_look()

    def _share_uncalled(self) -> None:
        """A program that makes calls may keep further models, such as one that it has copied."""
        if pinned.is_training() or self._is_thrifty():
            return
        for model in _lasting_uncalled():
            with pinned.unused(model) as is_unused:
                if is_unused and model not in self.left_alone:
                    self._look_at(model, is_called=False)

    def _look_at(self, module: Module, *, is_called: bool) -> None:
        presence.register(self.options)
        history = self._history_of(module)
        is_young = time.monotonic() - history.changed_at < self._waste.seconds_to_settle
        look = Look(module, history, self.options, self.left_alone)
        was_settled, began = history.is_settled, time.thread_time()
        with pinned.turn():
            look.take(is_called=is_called, is_fleeting=is_young and self._is_thrifty())
        if was_settled:
            self._looked_seconds += time.thread_time() - began

    def _note_change(self, module: Module) -> None:
        """The module is getting other weights or layers, so its model needs another look."""
        model = calls.model_of(module)
        if isinstance(model, Hashable) and (history := self._histories.get(model)):
            self._waste.add(history)
            history.begin_anew()
            if calls.is_seen(module):
                self._pause = FIRST_PAUSE_SECONDS
                self._plan_look()
        # Layers that are cast for each call would otherwise cost a look each.
        if not self._is_thrifty():
            calls.mark_unseen([*calls.lineage(module), *calls.layers_of(module)])

    def _is_thrifty(self) -> bool:
        """Whether weights have to last a while to be shared. `strict` shares at any price."""
        return self._waste.is_too_much() and not self.options.strict

    def _history_of(self, module: Module) -> History:
        model = calls.model_of(module)
        if model not in self._histories:
            history = self._histories[model] = History()
            weakref.finalize(model, self._waste.add, history).atexit = False
            self._pause = FIRST_PAUSE_SECONDS
        return self._histories[model]

    def _plan_look(self) -> None:
        """Have the first call after a pause look again. An idle process never looks."""
        pause = min(max(self._pause, self._looked_seconds / LOOKING_PART), LONGEST_PAUSE_SECONDS)
        if (moment := time.monotonic() + pause) < self._next_look:
            self._next_look, self._looked_seconds = moment, 0.0
            with contextlib.suppress(RuntimeError, OSError):  # There may be no thread to spare.
                lease_monitor.call_later(pause, self._look_again)

    def _look_again(self) -> None:
        self._pause, self._next_look = min(4 * self._pause, LONGEST_PAUSE_SECONDS), math.inf
        calls.mark_all_unseen()


def _lasting_uncalled() -> list[Module]:
    """The whole models that have had no call, are not waiting for their load, and are not tiny."""
    models, young, now = {}, set(), time.monotonic()
    for entry in uncalled.entries.copy().values():
        if (layer := entry.layer()) is not None:
            model = calls.model_of(layer)
            models[id(model)] = model
            if entry.due > now:
                young.add(id(model))
    lasting = []
    for key, model in models.items():
        if key in young:
            continue
        layers = calls.layers_of(model)
        is_usual = all(isinstance(each, Hashable) for each in layers)
        if calls.is_seen(model) or weights.are_tiny(layers):
            uncalled.forget(layers)
        elif is_usual and not weights.are_stand_ins(model, model):
            lasting.append(model)
    return lasting


def _may_convert(module: Module) -> bool:
    bound = set(map(id, hooks.guarded()))
    line = calls.lineage(module)
    is_for_one_call = len(line) > 1 and pinned.is_within_call([m for m in line if id(m) in bound])
    if is_for_one_call or _is_small_part(module):
        return False
    return not (graphs.is_capturing() or pinned.is_trained(module))


def _is_small_part(module: Module) -> bool:
    parents = calls.lineage(module)[1:]
    return math.prod(len(calls.children_of(each)) for each in parents) > MOST_PARTS


_program: Program | None = None


def start(options: Options) -> Program:
    global _program
    _program = _program or Program(options)
    _program.options = options
    presence.register(options)
    return _program


def current() -> Program | None:
    """The program, if sharing is installed and this thread is not in the middle of sharing."""
    return None if is_busy() else _program
