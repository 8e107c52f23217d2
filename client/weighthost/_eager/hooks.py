"""Hooks that let the library see a bound module's calls, so that no update interrupts one."""

from __future__ import annotations

import collections
import functools
import sys
import weakref
from collections.abc import Callable, Container, Iterator
from types import FrameType
from typing import Any, Protocol

from weighthost._common import torch_private
from weighthost._common.patches import patch
from weighthost._common.torch import torch
from weighthost._eager.binding import Binding

# A hook adds a few microseconds to each call of its submodule, so only the top ones get a hook.
MAX_WATCHED_SUBMODULES = 64


class Attached(Protocol):
    """What the hooks need of an attached model."""

    @property
    def follows(self) -> bool: ...
    @property
    def calls(self) -> Container[int]: ...
    def begin_call(self, frame: FrameType) -> None: ...
    def note_compiled(self) -> None: ...


class Hook:
    """Runs before each call of a module. A copy of a hook does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()

    def __call__(self, *arguments: object) -> None:
        pass

    def before_deriving(self) -> None:
        """The module is about to be compiled, scripted or traced."""

    def put_on(
        self, module: torch.nn.Module, *, prepend: bool = False
    ) -> torch.utils.hooks.RemovableHandle:
        """The module's copies and pickles lack the hook, so they load without weighthost."""
        _watch_derived_modules()
        table = torch_private.forward_pre_hooks(module)
        table.__reduce_ex__ = functools.partial(_reduce_table, weakref.ref(table))
        # A TorchScript module runs its hooks, but its own method refuses to add one.
        return torch.nn.Module.register_forward_pre_hook(module, self, prepend=prepend)


_Hook = Hook  # The pickles of released clients name this.


def _reduce_table(table: Callable[[], Any], protocol: int) -> tuple[Any, ...]:
    others = [item for item in table().items() if not isinstance(item[1], Hook)]
    return collections.OrderedDict, (), None, None, iter(others)


class _Before(Hook):
    """Through this hook, the module keeps its model and its binding alive."""

    def __init__(self, module: torch.nn.Module, attached: Attached, binding: Binding) -> None:
        from torch.compiler import is_dynamo_compiling

        def while_tracing() -> None:
            attached.note_compiled()

        # `torch.compiler.assume_constant_result` would import the whole compiler.
        setattr(while_tracing, torch_private.RUN_WHILE_TRACING, True)
        self.attached, self.binding = attached, binding
        self.is_traced, self.while_tracing = is_dynamo_compiling, while_tracing
        self.members = frozenset(map(id, module.modules()))
        self.handles: list[Any] = []
        self.wrappers: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self.watches_submodules = False

    def __call__(self, *arguments: object) -> None:
        if self.is_traced():
            self.binding.compiled = True
            self.while_tracing()
        # Relies on the frame above the hook's caller lasting for the whole call.
        elif call := self._new_call(sys._getframe(2)):
            self.attached.begin_call(call)

    def _new_call(self, call: FrameType) -> FrameType | None:
        """The outermost frame of the call, or None if that call has been seen already."""
        seen, methods = self.attached.calls, []
        frame: FrameType | None = call
        while frame is not None:
            if id(frame) in seen:
                return None
            # One run of such a method, of the bound module or of a submodule, counts as one call.
            if frame.f_code.co_name in ("forward", "generate"):
                methods.append(frame)
            frame = frame.f_back
        ours = (each for each in reversed(methods) if id(each.f_locals.get("self")) in self.members)
        return next(ours, call)

    def watch(self, module: torch.nn.Module) -> None:
        self.handles.append(self.put_on(module, prepend=True))

    def watch_wrapper(self, wrapper: torch.nn.Module) -> None:
        self.wrappers.add(wrapper)
        self.watch(wrapper)

    def watch_submodules(self, module: torch.nn.Module) -> None:
        if not self.watches_submodules:
            self.watches_submodules = True
            for submodule in top_submodules(module):
                self.watch(submodule)


def top_submodules(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Breadth first, leaving out what a hook would break or take off its fused path."""
    unhookable = torch.nn.TransformerEncoderLayer, torch.jit.ScriptModule
    found, pending = set[int](), collections.deque(module.children())
    while pending and len(found) < MAX_WATCHED_SUBMODULES:
        submodule = pending.popleft()
        if id(submodule) not in found and not isinstance(submodule, unhookable):
            found.add(id(submodule))
            pending += submodule.children()
            yield submodule


_guarded: weakref.WeakKeyDictionary[torch.nn.Module, _Before] = weakref.WeakKeyDictionary()
_watch_all = False


def guard(module: Any, attached: Attached, binding: Binding) -> None:
    hook = _Before(module, attached, binding)
    if earlier := _guarded.get(module):
        unguard(module, earlier.binding)
        for wrapper in earlier.wrappers:
            hook.watch_wrapper(wrapper)
    _guarded[module] = hook
    binding.cover(module)
    hook.watch(module)
    if attached.follows or _watch_all:
        hook.watch_submodules(module)


def unguard(module: Any, binding: Binding) -> None:
    """Remove the module's hooks, if they are still those that were made for `binding`."""
    if (hook := _guarded.get(module)) and hook.binding is binding:
        for handle in _guarded.pop(module).handles:
            handle.remove()


def watch_all_submodules() -> None:
    """From now on, see the submodules' calls of every bound module, and not only a follower's."""
    global _watch_all
    _watch_all = True
    for module, hook in list(_guarded.items()):
        hook.watch_submodules(module)


def is_called(layer: torch.nn.Module) -> bool:
    """Whether a call is running of a bound module that has this layer."""
    return any(id(layer) in hook.members and hook.attached.calls for hook in [*_guarded.values()])


def report(module: torch.nn.Module) -> None:
    """Tell the daemon how much of a bound module is still shared."""
    if hook := _guarded.get(module):
        hook.binding.report()


def guarded() -> list[torch.nn.Module]:
    return list(_guarded)


@functools.cache
def _watch_derived_modules() -> None:
    """See the calls of what `torch.compile`, `torch.jit.script` and `trace` make of a module."""

    def on_registration(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        if name == torch_private.COMPILED_MODULE and child is not None:
            _prepare(child)
            _watch_derived(parent, child)

    torch.nn.modules.module.register_module_module_registration_hook(on_registration)
    for module, function in torch_private.SCRIPT_MAKERS:
        patch(sys.modules[module], function, _derive)


def _hooks_in(root: torch.nn.Module) -> list[tuple[Any, int, Hook]]:
    tables = map(torch_private.forward_pre_hooks, root.modules())
    return [(t, key, hook) for t in tables for key, hook in t.items() if isinstance(hook, Hook)]


def _prepare(original: torch.nn.Module) -> None:
    for _, _, hook in _hooks_in(original):
        hook.before_deriving()


def _watch_derived(derived: torch.nn.Module, original: torch.nn.Module) -> None:
    inside = set(map(id, original.modules()))
    for module, hook in list(_guarded.items()):
        if id(module) in inside or id(original) in hook.members:
            hook.watch_wrapper(derived)


def _derive(derive: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    _prepare(module)
    ours = _hooks_in(module)
    for table, key, _ in ours:  # TorchScript would try to compile the hooks.
        table.pop(key, None)
    try:
        derived = derive(module, *args, **kwargs)
    finally:
        for table, key, hook in reversed(ours):
            table[key] = hook
            table.move_to_end(key, last=False)
    if derived is not module:
        _watch_derived(derived, module)
    return derived
