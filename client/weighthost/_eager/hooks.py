"""Hooks that let the library see a bound module's calls, so that no update interrupts one."""

from __future__ import annotations

import collections
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from weighthost._common import render, torch_private
from weighthost._common.living import Living
from weighthost._common.patches import Adapter, adapt, patch
from weighthost._common.torch import torch
from weighthost._eager import generated, outermost
from weighthost._eager.binding import Binding
from weighthost._eager.derived import State
from weighthost._eager.outermost import Callee

# A hook adds a few microseconds to each call of its submodule, so only the top ones get a hook.
MAX_WATCHED_SUBMODULES = 64

# These hear of each deep or frozen copy of a watched module, and get a part of that copy.
copy_listeners: list[Callable[[Callee, object], None]] = []

# `run` sees every call anyway. This takes a hook's place, at a fraction of its cost.
see_calls: Callable[[torch.nn.Module, Callable[[FrameType], None]], Any] | None = None


class _Hook:
    """The pickles of released clients have hooks of this class."""

    def __call__(self, *arguments: object) -> None:
        pass


class Watch:
    """A hook that sees a module's calls, and what the program makes of the module.

    The module keeps its watch alive. Only a module that `may_update` has its `state` recorded.
    """

    def __init__(self, module: torch.nn.Module, attached: Callee, *, may_update: bool) -> None:
        from torch.compiler import is_dynamo_compiling

        self.module, self.attached = weakref.ref(module), attached
        self.binding: Binding | None = None
        self.state = State(module) if may_update else None
        # Whether compiled code may have the module in it.
        self.is_compiled = False
        self._is_traced = is_dynamo_compiling
        self._while_tracing = _note_compiled_in(weakref.ref(self))
        self._outermost = outermost.Outermost(module, attached, self.state)
        self._handles: list[Any] = []
        self._wrappers: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        # What torch has folded the weights into. The watch stands for code that lasts for good.
        self._frozen: weakref.WeakSet[object] = weakref.WeakSet()
        for earlier in _watches:
            if earlier.module() is module:
                self._take_over(earlier)
        _watches.add(self)
        if may_update:
            _watch_compilers()
        # A hook takes this class off its fused path.
        if may_update or not isinstance(module, torch.nn.TransformerEncoderLayer):
            self._watch(module)
        if attached.follows:
            for submodule in _top_submodules(module):
                self._watch(submodule)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()

    def __call__(self, *arguments: object) -> None:
        if self._is_traced():
            self._while_tracing()
            return
        if torch_private.is_tracing_a_function():  # The weights become the trace's constants.
            self._frozen.add(self)
        # Relies on the frame above the hook's caller lasting for the whole call.
        self._outermost.begin(sys._getframe(2))

    @property
    def members(self) -> frozenset[int]:
        return self._outermost.members

    @property
    def is_frozen(self) -> bool:
        """Whether torch has made code of the module that has the weights' values in it."""
        return bool(self._frozen)

    def made_from_weights(self, *, has_moved: bool = False) -> str:
        """What an update would leave as it is, if anything."""
        if self.is_frozen:
            return "torch has frozen or traced its weights into code"
        names = self.state.derived(has_moved=has_moved) if self.state else []
        if not names:
            return ""
        some = render.some(sorted(set(names)), 4)
        return f"it has got {some} since it was loaded, which may be made from its weights"

    def note_update(self) -> None:
        if self.state:
            self.state.note_update()
            # The module's own loading code has made anew what it derives.
            if self.binding and (self.binding.load or self.binding.extra_states):
                self.state.accept()

    def note_copy(self, part: object) -> None:
        for listener in copy_listeners:
            listener(self.attached, part)

    def _watch(self, module: torch.nn.Module) -> None:
        _watch_derived_modules()
        if see_calls and not self.state:
            self._handles.append(see_calls(module, self._outermost.begin))
            return
        # The module's copies and pickles lack the hook, so they load without weighthost.
        table = torch_private.forward_pre_hooks(module)
        table.__reduce_ex__ = functools.partial(_reduce_table, weakref.ref(table))
        table.__deepcopy__ = functools.partial(_copy_table, weakref.ref(table))
        # A TorchScript module runs its hooks, but its own method refuses to add one.
        self._handles.append(torch.nn.Module.register_forward_pre_hook(module, self, prepend=True))

    def _take_over(self, earlier: Watch) -> None:
        self.is_compiled |= earlier.is_compiled
        for wrapper in list(earlier._wrappers):
            self.watch_wrapper(wrapper)

    def watch_wrapper(self, wrapper: torch.nn.Module) -> None:
        if wrapper not in self._wrappers:
            self._wrappers.add(wrapper)
            self._watch(wrapper)

    def remove(self) -> None:
        _watches.discard(self)
        self._outermost.stop()
        while self._handles:
            self._handles.pop().remove()


def _reduce_table(table: Callable[[], Any], protocol: int) -> tuple[Any, ...]:
    others = [item for item in table().items() if not isinstance(item[1], Watch)]
    return collections.OrderedDict, (), None, None, iter(others)


def _copy_table(table: Callable[[], Any], memo: dict[Any, Any]) -> Any:
    *_, others = _reduce_table(table, 0)
    copied = collections.OrderedDict((key, copy.deepcopy(hook, memo)) for key, hook in others)
    for hook in table().values():
        # The listeners hear only of the first table of each copy.
        if isinstance(hook, Watch) and memo.setdefault(hook, copied) is copied:
            hook.note_copy(copied)
    return copied


def _note_compiled_in(reference: weakref.ref[Watch]) -> Callable[[], None]:
    """For code that is traced ahead of its calls, which may be captured before any is seen.

    A watch in a cycle would delay the end of its lease.
    """

    def while_tracing() -> None:
        if watch := reference():
            watch.is_compiled = True

    # `torch.compiler.assume_constant_result` would import the whole compiler.
    setattr(while_tracing, torch_private.RUN_WHILE_TRACING, True)
    return while_tracing


_watches = Living[Watch]()


def watches_of(attached: Callee) -> list[Watch]:
    return [each for each in _watches if each.attached is attached]


def note_copy(original: torch.nn.Module, copy: object) -> None:
    """Tell the listeners of each watched module that is within `original`."""
    inside = set(map(id, original.modules()))
    for watch in _watches:
        if id(watch.module()) in inside:
            watch.note_copy(copy)


def _top_submodules(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Breadth first, leaving out what a hook would break or take off its fused path."""
    unhookable = torch.nn.TransformerEncoderLayer, torch.jit.ScriptModule
    found, pending = set[int](), collections.deque(module.children())
    while pending and len(found) < MAX_WATCHED_SUBMODULES:
        submodule = pending.popleft()
        if id(submodule) not in found and not isinstance(submodule, unhookable):
            found.add(id(submodule))
            pending += submodule.children()
            yield submodule


_guarded: weakref.WeakKeyDictionary[torch.nn.Module, Watch] = weakref.WeakKeyDictionary()


def guard(module: Any, attached: Callee, binding: Binding, *, may_update: bool) -> None:
    """Through its watch, the module keeps its model and its binding alive."""
    watch = Watch(module, attached, may_update=may_update)
    watch.binding = binding
    if earlier := _guarded.get(module):
        earlier.remove()
    _guarded[module] = watch


def unguard(module: Any, binding: Binding) -> None:
    """Remove the module's hooks, if they are still those that were made for `binding`."""
    if (watch := _guarded.get(module)) and watch.binding is binding:
        _guarded.pop(module).remove()


def follows(module: torch.nn.Module) -> bool:
    return module in _guarded and _guarded[module].attached.follows


def report(module: torch.nn.Module) -> None:
    """Tell the daemon how much of a bound module is still shared."""
    if (watch := _guarded.get(module)) and watch.binding:
        watch.binding.report()


def guarded() -> list[torch.nn.Module]:
    return list(_guarded)


@functools.cache
def _watch_derived_modules() -> None:
    """See the calls of what `torch.compile`, `torch.jit.script` and `trace` make of a module."""

    def on_registration(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        outermost.forget_searches()
        if name == torch_private.COMPILED_MODULE and child is not None:
            watch_derived(parent, child)

    torch.nn.modules.module.register_module_module_registration_hook(on_registration)
    for module, function in torch_private.SCRIPT_MAKERS:
        patch(sys.modules[module], function, _derive)


def watch_derived(derived: torch.nn.Module, original: torch.nn.Module) -> None:
    """See the calls of a wrapper that torch has made around `original`."""
    inside = set(map(id, original.modules()))
    for watch in _watches:
        is_user = watch.state and watch._outermost.is_used_by(original)
        if is_user or id(watch.module()) in inside or id(original) in watch.members:
            watch.watch_wrapper(derived)


def _derive(derive: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    tables = map(torch_private.forward_pre_hooks, module.modules())
    ours = [(t, key, hook) for t in tables for key, hook in t.items() if isinstance(hook, Watch)]
    for table, key, _ in ours:  # TorchScript would try to compile the hooks.
        table.pop(key, None)
    try:
        with outermost.unwrapped():
            derived = derive(module, *args, **kwargs)
    finally:
        for table, key, hook in reversed(ours):
            table[key] = hook
            table.move_to_end(key, last=False)
    if derived is not module:
        watch_derived(derived, module)
    return derived


def _freeze_script(freeze: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
    frozen = freeze(script, *args, **kwargs)
    for watch in _watches:
        if any(getattr(each, torch_private.SCRIPT, None) is script for each in watch._wrappers):
            watch._frozen.add(frozen)
            watch.note_copy(frozen)
    return frozen


def _freeze_graph(freeze: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Inductor does not say whose weights it folds."""
    for watch in _watches:
        watch._frozen.add(watch)
    return freeze(*args, **kwargs)


def _begin_compiled_call(choose: Callable[[Any], Any], compiler: Any) -> Any:
    if compiler is not None:
        _begin_generated(sys._getframe(2), generated.COMPILED)
    return choose(compiler)


def _begin_generated(call: FrameType, code: object) -> None:
    """A graph is a call of the modules whose weights it has, and compiled code is one of each."""
    if torch_private.is_in_bad_fork():
        return
    for watch in _watches:
        if not watch.state:
            continue
        if code is generated.COMPILED:
            # Code that was traced for another module of its class runs this one untraced.
            watch.is_compiled = True
            watch._outermost.begin(call, may_be_unrelated=True)
        elif isinstance(code, torch.nn.Module) and watch._outermost.is_used_by(code):
            watch._outermost.begin(call)


@functools.cache
def _watch_compilers() -> None:
    for (module, function), wrapper in (
        (torch_private.FREEZES_SCRIPT, _freeze_script),
        (torch_private.FREEZES_GRAPH, _freeze_graph),
        (torch_private.BEGINS_COMPILED_CALL, _begin_compiled_call),
    ):
        adapt(Adapter(torch_private.TORCH, module, {function: wrapper}))
    generated.see_calls(_begin_generated)
