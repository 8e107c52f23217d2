"""Sharing for a program that does not ask for it: what it has loaded, and when to share that."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary, WeakSet, ref

from weighthost._common import render, torch_private
from weighthost._common.torch import torch
from weighthost._eager import hooks
from weighthost._eager.figures import mark_of
from weighthost._eager.slots import Slot, weights_of
from weighthost._share import content, conversions, loads
from weighthost._share.aliased import aliased
from weighthost._share.attached_build import in_use
from weighthost._share.conversions import Conversion
from weighthost._share.options import Options, busy, is_busy
from weighthost.errors import UsageError

if TYPE_CHECKING:
    from torch.nn import Module

T = TypeVar("T")

# A module that changes more often is being trained or offloaded, and each change costs a build.
MAX_CHANGES = 6

# Each takes several file descriptors, and a library may convert hundreds of layers one by one.
MAX_BUILDS = 64


class Program:
    """What is known of this process's modules. Nothing here keeps a module alive."""

    def __init__(self, options: Options) -> None:
        self.options = options
        # The modules whose own tensors came from a file, and so are equal in other processes.
        self._loaded: WeakSet[Module] = WeakSet()
        self._changes: WeakKeyDictionary[Module, int] = WeakKeyDictionary()
        # Some libraries call `to` before each batch. A repeat must cost nothing.
        self._last: WeakKeyDictionary[Module, Conversion] = WeakKeyDictionary()
        self._waiting: WeakKeyDictionary[Module, Callable[[], None]] = WeakKeyDictionary()
        os.register_at_fork(before=self._share_all_waiting)

    def has_loaded(self, module: Module, missing: Iterable[str]) -> None:
        slots = weights_of(module, set(missing))
        self._loaded.update(slot.owner for slot in slots.values())
        self._last.clear()
        self._changed(module)

    def convert(self, module: Module, conversion: Conversion, stock: Callable[[], T]) -> T:
        if self._last.get(module) == conversion:
            return stock()
        self._last[module] = conversion
        conversion.start_driver(module)
        if not (self._note_shared(module) and conversion.changes(module)):
            return stock()
        converted = []
        with busy():
            if self._may_build(module):
                with self.options.attempt(type(module).__name__):
                    converted = conversions.convert(module, conversion, self.options)
            if converted:
                self._changes[module] = self._changes.get(module, 0) + 1
            result = stock()
        hooks.report(module)
        self._changed(module)
        for build in converted:
            build.finish(module)
        return result

    def rewrite(self, module: Module, stock: Callable[[], T]) -> T:
        """For what every process does alike to loaded weights, such as quantising them."""
        self._note_shared(module)
        with busy():
            result = stock()
        self._last.clear()
        self._changed(result if isinstance(result, torch.nn.Module) else module)
        return result

    def _note_shared(self, module: Module) -> bool:
        """Count the shared tensors' modules as loaded. Returns whether any module is."""
        found = False
        for slot in weights_of(module).values():
            if (mark := mark_of(slot.tensor)) and mark.origin:
                self._loaded.add(slot.owner)
            found = found or slot.owner in self._loaded
        return found

    def _changed(self, module: Module) -> None:
        first = next(module.parameters(), None)
        if first is not None and first.is_cpu and loads.is_staging():
            self._wait(module)
        else:
            self._share(module, may_wait=True)

    def _wait(self, module: Module) -> None:
        if module not in self._waiting:
            self._waiting[module] = _AtFirstUse(module, self._share).remove

    def _share_all_waiting(self) -> None:
        for module in list(self._waiting):
            self._share(module)

    def _share(self, module: Module, *, may_wait: bool = False) -> None:
        if remove_hook := self._waiting.pop(module, None):
            remove_hook()
        slots = weights_of(module)
        own = {
            n: slot for n, slot in content.not_shared(slots).items() if slot.owner in self._loaded
        }
        kept = {name: own.pop(name) for name in aliased([module], own)}
        least = loads.NOTABLE * _size(slots)
        if may_wait and _size(kept) > least:
            return self._wait(module)  # A state dict is often gone by the first use.
        with busy(), self.options.attempt(type(module).__name__):
            if _size(kept) > least:
                raise UsageError(
                    f"the program also reaches {render.some([*kept], 3)} through a state_dict, a "
                    "view, an output's autograd graph or share_memory(), which sharing would cut "
                    "off; delete such tensors before the module's first call"
                )
            if _size(own) > least:
                if not self._may_build(module):
                    raise UsageError(
                        f"the program has loaded or moved it more than {MAX_CHANGES} times, or "
                        f"{MAX_BUILDS} modules one by one; call weighthost.share on the whole "
                        "model once it has its final weights"
                    )
                self._changes[module] = self._changes.get(module, 0) + 1
                content.share_slots(module, own, self.options)

    def _may_build(self, module: Module) -> bool:
        return self._changes.get(module, 0) < MAX_CHANGES and len(in_use) < MAX_BUILDS


def _size(slots: Mapping[str, Slot]) -> int:
    return sum(slot.tensor.nbytes for slot in slots.values())


class _AtFirstUse(hooks.Hook):
    """Shares a module once the program uses it. By then it is not on its way to a GPU."""

    def __init__(self, module: Module, share: Callable[[Module], None]) -> None:
        self._module, self._share = ref(module), share
        self._handles = [self.put_on(each) for each in (module, *hooks.top_submodules(module))]

    def __call__(self, *arguments: object) -> None:
        if not torch.compiler.is_compiling():
            self.before_deriving()

    def before_deriving(self) -> None:
        module = self._module()
        if module is None or torch_private.is_transforming() or not self._handles:
            return
        # `functional_call` gives a module other tensors, for the call alone.
        if all(isinstance(each, torch.nn.Parameter) for each in module.parameters()):
            self._share(module)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


_program: Program | None = None


def start(options: Options) -> Program:
    global _program
    _program = _program or Program(options)
    _program.options = options
    return _program


def current() -> Program | None:
    """The program, if sharing is installed and this thread is not in the middle of sharing."""
    return None if is_busy() else _program
