"""Seeing each module's first call, and finding the model that a layer belongs to.

Every call of a module begins by reading `_compiled_call_impl`, which is None on `nn.Module`. A
property takes the place of that None. So no frame is added to a call, a module has no hook that
would take it off a fast path, and nothing is stored on a module that a copy or a pickle could take
along. tests/client/test_first_calls.py fails when torch changes a private name that is used here.
"""

from __future__ import annotations

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Container, Iterable
from typing import TYPE_CHECKING, Any

from weighthost._common import torch_private
from weighthost._common._weighthost_imports import when_imported
from weighthost._common.patches import Wrapper, patch, replace
from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS, PARAMETERS, SUBMODULES
from weighthost._run import pinned, weights
from weighthost._share import private
from weighthost._weights import plain_layers

if TYPE_CHECKING:
    from torch.nn import Module

Listener = Callable[["Module"], None]

_COMPILED_CALL = "_compiled_call_impl"

# These go by a module's id, since a module may define its own equality, or have no hash.
_seen: dict[int, weakref.ref[Module]] = {}
_parents: dict[int, weakref.ref[Module]] = {}


def watch(on_call: Listener, on_change: Listener) -> None:
    """Run `on_call` before each call of a module that is not marked as seen, and may have weights.

    `on_change` gets a module that is seen, and is being given another parameter or layer.
    """
    from torch.compiler import is_dynamo_compiling, is_exporting

    call, parameter_class = torch.nn.Module._wrapped_call_impl.__code__, torch.nn.Parameter

    @torch.jit.unused  # TorchScript would compile the property.
    def before_call(module: Module) -> Any:
        # The compiler must not trace the rest, and guard on it. It compiles the layers anyway.
        if is_dynamo_compiling():
            return None
        if id(module) not in _seen:
            is_call = sys._getframe(1).f_code is call
            if is_call and not (_is_bare(module) or _is_being_traced()):
                on_call(module)
        return module.__dict__.get(_COMPILED_CALL)

    def before_layer(layer: Module) -> None:
        if id(layer) not in _seen and not _is_being_traced():
            on_call(layer)

    def set_compiled_call(module: Module, compiled: object) -> None:
        module.__dict__[_COMPILED_CALL] = compiled

    def delete_compiled_call(module: Module) -> None:
        module.__dict__.pop(_COMPILED_CALL, None)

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

    def note_parameter(module: Module, parameter: torch.Tensor | None) -> None:
        if type(parameter) is parameter_class and weights.size_of(parameter) >= weights.TINY_BYTES:
            private.note_uncalled(module)

    def on_unpickle(restore: Wrapper, module: Module, state: Any) -> None:
        """A module from `torch.load` or `deepcopy` registers neither its layers nor its weights."""
        restore(module, state)
        adopt_children([module])
        for parameter in vars(module).get(PARAMETERS, {}).values():
            note_parameter(module, parameter)

    def on_parameter(module: Module, name: str, parameter: torch.Tensor) -> None:
        if is_dynamo_compiling():
            return
        note_parameter(module, parameter)
        if id(module) in _seen:
            on_change(module)

    plain_layers.before_layer = before_layer
    for function in (before_call, before_layer, on_lookup, on_layer, on_parameter):
        torch_private.never_compile(function)
    compiled_call = property(before_call, set_compiled_call, delete_compiled_call)
    replace(torch.nn.Module, _COMPILED_CALL, compiled_call)
    patch(torch.nn.Module, "__setstate__", on_unpickle)
    patch(torch.jit._script.RecursiveScriptModule, "__getattr__", on_lookup)
    torch.nn.modules.module.register_module_module_registration_hook(on_layer)
    torch.nn.modules.module.register_module_parameter_registration_hook(on_parameter)
    when_imported("torch._dynamo.variables.builder", watch_compiler)


def _is_bare(module: Module) -> bool:
    """A quick way out for an activation or a loss, which a program may make for each call."""
    state = module.__dict__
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


def _is_within_jit() -> bool:
    """Whether a method is looked up to script, trace or freeze a module, rather than to call it."""
    return any(
        frame.f_globals.get("__name__", "").startswith("torch.jit.")
        and frame.f_code.co_name not in ("__get__", "__getattr__")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _note(table: dict[int, weakref.ref[Module]], key: int, module: Module) -> None:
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


def mark_seen(modules: Iterable[Module]) -> None:
    for module in modules:
        _note(_seen, id(module), module)


def mark_unseen(modules: Iterable[Module]) -> None:
    for module in modules:
        _seen.pop(id(module), None)


def mark_all_unseen() -> None:
    _seen.clear()
