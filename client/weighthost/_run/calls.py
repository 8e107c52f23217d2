"""Seeing each module's first call, and finding the model that a layer belongs to.

Every call of a module passes through `Module.__call__`, which gets one more statement. So no frame
is added to a call, a module has no hook that would take it off a fast path, and nothing is stored
on a module that a copy or a pickle could take along. A wrapper or a property would each cost
several times as much, and a model makes hundreds of such calls.

`Module.__getattr__` gets such a statement too, for a `forward` that is run by name.

tests/client/test_first_calls.py fails when torch changes a private name that is used here.
"""

from __future__ import annotations

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Container, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

from weighthost._common import torch_private
from weighthost._common._weighthost_imports import when_imported
from weighthost._common.patches import Wrapper, patch, prepend
from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS, PARAMETERS, SUBMODULES, TORCH
from weighthost._eager import hooks
from weighthost._run import pinned
from weighthost._share import uncalled
from weighthost._share.options import is_busy
from weighthost._weights import awake, graphs, mapping

if TYPE_CHECKING:
    from torch.nn import Module

# What `Module.__call__` begins with. A module's own `__hash__` may fail. To win back the time that
# this takes, a module without hooks gets what `_call_impl` would do for it, but not that frame.
_CHECK = """
if not {is_compiling}():
    try:
        passes, state = self.__weakref__ in {passing}, self.__dict__
        is_plain = self._compiled_call_impl is None and not (
            type(self)._call_impl is not {known_call} or "_call_impl" in state
            or state["_backward_hooks"] or state["_backward_pre_hooks"]
            or state["_forward_hooks"] or state["_forward_pre_hooks"]
            or _global_backward_pre_hooks or _global_backward_hooks
            or _global_forward_hooks or _global_forward_pre_hooks
            or {is_tracing}()
        )
    except Exception:
        passes = False
    if not passes:
        {before_call}(self)
    elif is_plain:
        return self.forward(*args, **kwargs)
"""

# What `Module.__getattr__` begins with. It finds what torch would, and sooner.
_LOOK_UP = """
if not {is_compiling}():
    state = self.__dict__
    table = state.get("_parameters", ())
    if name not in table:
        table = state.get("_buffers", ())
    if name not in table:
        table = state.get("_modules", ())
    elif {uncalled} and id(self) in {uncalled}:
        {before_use}(self)
    if name in table:
        return table[name]
"""

Listener = Callable[["Module"], None]

# These go by a module's id, since a module may define its own equality, or have no hash.
_seen: dict[int, weakref.ref[Module]] = {}
_parents: dict[int, weakref.ref[Module]] = {}
_watchers: dict[int, tuple[_Watcher, ...]] = {}
# The modules whose calls need nothing of us, until that changes. Each call looks here, by the weak
# reference that is the module's `__weakref__`. Making a key takes several times as long.
_passing: dict[weakref.ref[Module], weakref.ref[Module]] = {}


class _Watcher:
    """Gives `begin` the frame of each call of a module, until `remove` or the module's end."""

    def __init__(self, module: Module, begin: Callable[[FrameType], None]) -> None:
        self.begin, self._key = begin, id(module)
        _watchers[self._key] = (*_watchers.get(self._key, ()), self)
        _stop_passing(module)
        self.remove = weakref.finalize(module, self._forget)
        self.remove.atexit = False

    def _forget(self) -> None:
        _watchers[self._key] = tuple(each for each in _watchers[self._key] if each is not self)
        if not _watchers[self._key]:
            del _watchers[self._key]


def watch(on_call: Listener, on_change: Listener) -> None:
    """Run `on_call` before each call of a module that is not marked as seen, and may have weights.

    `on_change` gets a module that is seen, and is being given another parameter or layer.
    """
    from torch.compiler import is_dynamo_compiling, is_exporting

    parameter_class = torch.nn.Parameter

    def before_call(module: Module) -> None:
        key = id(module)
        if key not in _seen and not (_is_bare(module) or _is_being_traced()):
            on_call(module)
        for watcher in _watchers.get(key, ()):
            watcher.begin(sys._getframe(1))
        if _may_pass(key) and _is_ordinary(module):
            _note(_passing, weakref.ref(module), module)
            if not _may_pass(key):  # Another thread has come in between.
                _stop_passing(module)

    def before_use(layer: Module) -> None:
        """A `forward` that is run by name may call no layer, but it looks up its weights."""
        if id(layer) in _seen or is_busy():  # A load looks up thousands.
            return
        if _is_within_forward(layer) and not _is_being_traced():
            on_call(layer)

    def on_compile(wrap: Wrapper, builder: object, module: Module) -> Any:
        """Compiled code calls no modules, so the compiler's look at one stands for its calls."""
        is_whole = SUBMODULES in vars(module)
        if is_whole and id(module) not in _seen and not is_exporting():
            on_call(module)
        return wrap(builder, module)

    def watch_compiler(builder: Any) -> None:
        patch(builder.VariableBuilder, "wrap_module", on_compile)

    def on_lookup(find: Wrapper, module: Module, name: str) -> Any:
        """TorchScript's methods run in C++. A module looks each one up once."""
        found = find(module, name)
        is_first = type(found) is torch.ScriptMethod and id(module) not in _seen
        if is_first and not (_is_being_traced() or _is_within_jit()):
            on_call(module)
        return found

    def on_layer(module: Module, name: str, layer: Module | None) -> None:
        if is_dynamo_compiling():
            return
        # A model may make a slice of its layers in each call.
        if layer is not None and id(layer) not in _seen:
            _note(_parents, id(layer), module)
        if id(module) in _seen:
            on_change(module)

    def on_unpickle(restore: Wrapper, module: Module, state: Any) -> None:
        """A module from `torch.load` or `deepcopy` registers neither its layers nor its weights."""
        restore(module, state)
        adopt_children([module])
        if vars(module).get(PARAMETERS) or vars(module).get(BUFFERS):
            uncalled.note(module, is_loaded=True)

    def on_tensor(module: Module, name: str, tensor: torch.Tensor | None) -> None:
        if is_dynamo_compiling():
            return
        if id(module) not in _seen:
            uncalled.note(module, is_loaded=False)
        elif isinstance(tensor, parameter_class):
            on_change(module)

    for function in (before_call, before_use, on_lookup, on_layer, on_tensor):
        torch_private.never_compile(function)
    hooks.see_calls = _Watcher
    graphs.on_capture.append(_passing.clear)
    awake.before_first_sleep.append(_wait_for_unwatched_calls)
    # The compiler must not trace the rest, and guard on it. It compiles the layers anyway.
    prepend(
        torch.nn.Module._wrapped_call_impl,
        _CHECK,
        is_compiling=is_dynamo_compiling,
        passing=_passing,
        known_call=_known_call(),
        is_tracing=torch._C._is_tracing,
        before_call=before_call,
    )
    prepend(
        torch.nn.Module.__getattr__,
        _LOOK_UP,
        is_compiling=is_dynamo_compiling,
        uncalled=uncalled.entries,
        before_use=before_use,
    )
    patch(torch.nn.Module, "__setstate__", on_unpickle)
    patch(torch.jit._script.RecursiveScriptModule, "__getattr__", on_lookup)
    torch.nn.modules.module.register_module_module_registration_hook(on_layer)
    torch.nn.modules.module.register_module_parameter_registration_hook(on_tensor)
    torch.nn.modules.module.register_module_buffer_registration_hook(on_tensor)
    when_imported("torch._dynamo.variables.builder", watch_compiler)


def _known_call() -> object:
    """`Module._call_impl`, unless the program or a later torch may have made it do more."""
    call = torch.nn.Module._call_impl
    is_torchs = getattr(call, "__globals__", None) is vars(torch.nn.modules.module)
    return call if is_torchs and TORCH.covers(torch.__version__) else None


def _may_pass(key: int) -> bool:
    """Weights that never update need a watcher only for sleep, a capture, or ipc handles."""
    if key not in _watchers:
        return key in _seen
    is_needed = awake.may_sleep or graphs.is_capturing()
    return key in _seen and not is_needed and all(m.keeps_addresses for m in mapping.in_use())


def _is_ordinary(module: Module) -> bool:
    """Weak references are equal if their modules are, and `_CHECK` reads attributes directly."""
    kind = type(module)
    return kind.__hash__ is object.__hash__ and kind.__getattribute__ is object.__getattribute__


def _stop_passing(module: Module) -> None:
    if _is_ordinary(module):
        _passing.pop(weakref.ref(module), None)


def _wait_for_unwatched_calls() -> None:
    with pinned.turn():
        mark_all_unseen()
        pinned.wait_for_threads([layer for each in hooks.guarded() for layer in layers_of(each)])


def _is_bare(module: Module) -> bool:
    """A quick way out for an activation or a loss, which a program may make for each call."""
    state = module.__dict__
    if PARAMETERS not in state:  # It is no module, or an unfinished one.
        return True
    if state.get(PARAMETERS) or state.get(BUFFERS) or state.get(SUBMODULES):
        return False
    return id(module) not in _parents and type(module).__module__.startswith("torch.nn.")


def _is_being_traced() -> bool:
    """Whether the call only serves to make a graph or to transform the module."""
    is_symbolic = torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    if not (torch.compiler.is_compiling() or torch_private.is_transforming() or is_symbolic):
        return False
    with pinned.turn():  # Such a call may read the weights, which another thread may be moving.
        return True


def _is_within_forward(layer: Module) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            receiver = frame.f_locals.get(code.co_varnames[0])
            if any(each is receiver for each in lineage(layer)):
                return True
        frame = frame.f_back
    return False


def _is_within_jit() -> bool:
    """Whether a method is looked up to script, trace or freeze a module, rather than to call it."""
    return any(
        frame.f_globals.get("__name__", "").startswith("torch.jit.")
        and frame.f_code.co_name not in ("__get__", "__getattr__")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _note(table: dict[Any, weakref.ref[Module]], key: object, module: Module) -> None:
    """As in a WeakValueDictionary, which takes several times as long."""
    table[key] = weakref.ref(module, functools.partial(table.pop, key))


def adopt_children(modules: Iterable[Module]) -> None:
    for module in modules:
        for child in children_of(module):
            _note(_parents, id(child), module)


def children_of(module: Module) -> list[Module]:
    children = vars(module).get(SUBMODULES, {})
    return [child for child in children.values() if child is not None]


def parent_of(module: Module) -> Module | None:
    reference = _parents.get(id(module))
    parent = reference() if reference else None
    if parent is not None and id(module) in map(id, children_of(parent)):
        return parent
    return None


def lineage(module: Module) -> list[Module]:
    """The module, its parent, and so on."""
    line = {id(module): module}
    while (parent := parent_of(module)) is not None and id(parent) not in line:
        module = line[id(parent)] = parent
    return list(line.values())


def model_of(module: Module) -> Module:
    """The whole model that a module belongs to, without the wrapper of `torch.compile`."""
    module = unwrapped(module)
    return unwrapped(lineage(module)[-1]) if id(module) in _parents else module


def unwrapped(module: Module) -> Module:
    children = vars(module).get(SUBMODULES, {})
    if torch_private.COMPILED_MODULE in children:
        return unwrapped(children[torch_private.COMPILED_MODULE])
    return module


def is_seen(module: Module) -> bool:
    return id(module) in _seen


def unseen_in(module: Module) -> list[Module]:
    """The module and its layers, but for those that are seen and what lies within those."""
    return layers_of(module, _seen)


def layers_of(module: Module, without: Container[int] = ()) -> list[Module]:
    """As `module.modules()`, which is slower, and fails on a module that has no hash."""
    pending, found = [module], {}
    while pending:
        module = pending.pop()
        if id(module) not in without and id(module) not in found:
            found[id(module)] = module
            pending += children_of(module)
    return list(found.values())


def mark_seen(modules: Collection[Module]) -> None:
    uncalled.forget(modules)
    for module in modules:
        _note(_seen, id(module), module)


def mark_unseen(modules: Iterable[Module]) -> None:
    for module in modules:
        _seen.pop(id(module), None)
        _stop_passing(module)


def mark_all_unseen() -> None:
    _seen.clear()
    _passing.clear()
