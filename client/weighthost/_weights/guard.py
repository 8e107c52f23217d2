"""Seeing every write to a tensor just before it happens, in torch's dispatcher.

A guarded tensor carries two spare dispatch keys, which its views inherit and its results do not.
An operator that writes has a kernel at those keys, which reports what it is about to write. Every
other operator falls through, in C++. The upper key comes before autograd and the sparse kernels.
The lower key serves inside a subclass's `__torch_dispatch__`, where torch turns the upper one off.

This file relies on much of torch's private surface. tests/client/test_guard.py covers all of that.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from weighthost._common import torch_private
from weighthost._common.locks import reentrant_lock
from weighthost._common.patches import Adapter, adapt, patch
from weighthost._common.torch import torch
from weighthost._common.torch_private import TORCH, pytree
from weighthost._weights import extensions, plain_layers

# A storage's attribute: what to call, with the storage, before a write.
_ON_WRITE = "_weighthost_on_write"

_UPPER, _LOWER = "DeferredInit", "CustomRNGKeyId"

# These write their running statistics, though their schemas do not say so.
_NORMS = {
    *("aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm"),
    *("aten::batch_norm_update_stats", "aten::batch_norm_gather_stats"),
    "aten::batch_norm_gather_stats_with_counts",
}

# Their schemas declare a write, but they change only a tensor's shape or which storage it has.
_RESHAPING = {
    *("aten::as_strided_", "aten::detach_", "aten::requires_grad_", "aten::record_stream"),
    *("aten::resize_", "aten::resize_as_", "aten::retain_grad", "aten::set_", "aten::set_data"),
    *("aten::squeeze_", "aten::swapaxes_", "aten::swapdims_", "aten::t_", "aten::transpose_"),
    "aten::unsqueeze_",
}

# What torch says when code that passes the dispatcher by meets a shared tensor.
_FAULTS = "illegal memory access", f"Unrecognized tensor type ID: {_UPPER}"
_ADVICE = (
    "weighthost: this process shares weights on the GPU, where they are read-only. If a kernel "
    "writes them through a raw pointer, or C++ code refuses their type, name those tensors with "
    "private=[PATTERN], or `weightctl run --private PATTERN`; '*' names them all."
)

# By operator: the schema that it has kernels for, the library that keeps those registered, and
# whether they are ours or only fall through.
_registered: dict[str, tuple[Any, Any, bool]] = {}
_registering = reentrant_lock()
# The operators that must not see the keys: see `extensions`.
_keyless: set[str] = set()


def is_needed(device: torch.device) -> bool:
    """On the CPU, the kernel copies a page for the process that writes it."""
    return device.type != "cpu"


def watch(storage: torch.UntypedStorage, on_write: Callable[[torch.UntypedStorage], None]) -> None:
    """Call `on_write` before each write to the storage by a tensor that has the keys."""
    setattr(storage, _ON_WRITE, on_write)


def is_watched(storage: torch.UntypedStorage) -> bool:
    return hasattr(storage, _ON_WRITE)


def prepare() -> None:
    """Take now the tenth of a second that the first guarded tensor would take."""
    with _registering:
        _install()


def register_kernels() -> None:
    """The slow part of `prepare`. It starts no CUDA, and only guarded tensors can notice it."""
    with _registering:
        _fall_through()
        _register_all(frozenset(torch._C._dispatch_get_all_op_names()))


def tensor_on(storage: torch.UntypedStorage, dtype: torch.dtype, *form: Any) -> torch.Tensor:
    """A tensor with the keys. `form` is its offset, its shape and its strides."""
    native = torch._C
    with torch_private.no_torch_function(), native._DisableTorchDispatch():
        seed = _seed(dtype, storage.device, torch.is_inference_mode_enabled())
        with native._AutoDispatchBelowADInplaceOrView():
            alias: torch.Tensor = seed[...]
        return native.TensorBase.set_(alias, storage, *form)


@functools.cache
def _seed(dtype: torch.dtype, device: torch.device, is_inference: bool) -> torch.Tensor:
    """torch lets only a wrapper subclass have further keys, but a plain alias of one keeps them.

    An alias of an inference tensor is one too, so each mode needs a seed of its own.
    """

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
            raise NotImplementedError

    prepare()
    wrapper = torch.Tensor._make_wrapper_subclass(
        Wrapper, (0,), dtype=dtype, device=device, _extra_dispatch_keys=_keys()
    )
    with torch._C._AutoDispatchBelowADInplaceOrView():
        alias: torch.Tensor = torch.ops.aten.alias.default(wrapper)
    return alias


def add_keys(tensor: torch.Tensor) -> None:
    """Guard a tensor. It keeps its identity, its class and its place in an autograd graph."""
    with torch_private.no_torch_function(), torch.inference_mode(tensor.is_inference()):
        if _has_keys(tensor):
            return
        form = tensor.storage_offset(), tensor.shape, tensor.stride()
        keyed = tensor_on(tensor.untyped_storage(), tensor.dtype, *form)
        torch._C._set_conj(keyed, tensor.is_conj())
        torch._C._set_neg(keyed, tensor.is_neg())
        tensor.data = keyed


def kernel_calls() -> int:
    """A count that grows with each operator that passes through Python."""
    counts = _plan.cache_info()
    return counts.hits + counts.misses


@functools.cache
def _keys() -> Any:
    upper, lower = map(_key_set, (_UPPER, _LOWER))
    return upper | lower


def _key_set(name: str) -> Any:
    return torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name))


def _has_keys(tensor: torch.Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).raw_repr() & _keys().raw_repr())


def _is_guarded(value: object) -> bool:
    return isinstance(value, torch.Tensor) and _has_keys(value)


def _is_plain(value: object) -> bool:
    """Such a tensor may be on a watched storage too, if it comes from `_without_keys`."""
    return type(value) is torch.Tensor and torch_private.has_storage(value)


def _before_write(value: Any) -> None:
    if isinstance(value, list | tuple):
        for each in value:
            _before_write(each)
    elif _is_guarded(value) or _is_plain(value):
        _before_storage_write(value.untyped_storage())


def _before_storage_write(storage: torch.UntypedStorage) -> None:
    if on_write := getattr(storage, _ON_WRITE, None):
        with torch._C._DisableTorchDispatch():
            on_write(storage)


@functools.cache
def _install() -> None:
    register_kernels()
    patch(torch._ops, "_get_packet", _register_looked_up)
    extensions.wrap_functions(_call_extension)

    _patch_what_passes_the_dispatcher_by()
    _hide_keys()
    torch_private.never_compile(_kernel)
    torch_private.never_compile(_call_extension)
    adapt(Adapter(TORCH, "torch._inductor.output_code", {"CompiledFxGraph.__call__": _compiled}))
    patch(sys, "excepthook", _advise)
    patch(threading, "excepthook", _advise)


@functools.cache  # Which keeps the library, and so its registrations.
def _fall_through() -> object:
    fallbacks = torch._C._dispatch_library("IMPL", "_", "")
    for key in (_UPPER, _LOWER):
        fallbacks.fallback(key, torch.library.fallthrough_kernel)
    return fallbacks


@functools.lru_cache(1)
def _register_all(dispatched: frozenset[str]) -> None:
    """Give the operators with these names the kernels that they still lack."""
    # torch takes the lower key for a backend's, and would prefer a generic kernel to the device's.
    having = torch._C._dispatch_get_registrations_for_dispatch_key
    generic = {
        *having("CompositeExplicitAutograd"),
        *having("CompositeExplicitAutogradNonFunctional"),
        *having("CompositeImplicitAutograd"),
    }
    specific = {name for key in ("CPU", "CUDA", "QuantizedCPU") for name in having(key)}
    both = generic & specific
    # A factory chooses its backend by itself, and cannot fall through a key of its arguments.
    factories = set(having("BackendSelect")) - (generic - specific)
    old_extensions = extensions.loaded()
    for schema in torch._C._jit_get_all_schemas():
        name = _name_of(schema)
        if name not in dispatched:
            continue
        is_custom = not name.startswith("aten::")
        if is_custom:
            _note_if_keyless(schema, old_extensions)
        if name in factories or name in _keyless or _may_write(schema) or _wraps_a_number(schema):
            _register(schema, has_kernel=True)
        elif name in both or is_custom:
            _register(schema, has_kernel=False)


def _name_of(schema: Any) -> str:
    return f"{schema.name}.{schema.overload_name}".rstrip(".")


def _is_collective(schema: Any) -> bool:
    """A collective writes its first argument, and its schema does not say so."""
    return bool(schema.name.startswith("c10d::") and schema.name.endswith("_"))


def _may_write(schema: Any) -> bool:
    if schema.is_mutable:
        return schema.name not in _RESHAPING
    return schema.name in _NORMS or _is_collective(schema)


def _wraps_a_number(schema: Any) -> bool:
    """Whether it may make a tensor of a number, on the GPU, for an operator that writes.

    torch cannot pass such a tensor to a Python kernel, so the keys have to be off by then. Only
    an operator with a number in place of its first tensor does that, as `2 ** weight` does.
    """
    kinds = (str(each.type) for each in schema.arguments)
    return next(kinds, None) == "number" and "Tensor" in kinds


def _register(schema: Any, *, has_kernel: bool) -> None:
    name = _name_of(schema)
    known, library, had_kernel = _registered.get(name, (None, None, False))
    if known is not None and known == schema and (had_kernel or not has_kernel):
        return
    if library is not None:  # The operator has been defined anew, or given further kernels.
        library.reset()
    library = torch._C._dispatch_library("IMPL", name.partition("::")[0], "")
    if has_kernel:
        for key in (_UPPER, _LOWER):
            library.impl(name, key, functools.partial(_kernel, name, key), True)  # type: ignore[call-arg]
    else:
        library.impl(name, _LOWER, torch.library.fallthrough_kernel)
    _registered[name] = schema, library, has_kernel
    _plan.cache_clear()


def _note_if_keyless(schema: Any, old_extensions: list[str]) -> None:
    if extensions.may_define(old_extensions, schema.name):
        _keyless.add(_name_of(schema))


def _register_looked_up(get_packet: Callable[..., Any], name: str, *args: Any) -> Any:
    """An operator that is defined later gets its kernels when Python first looks it up."""
    if not name.startswith("aten::"):
        with _registering:
            for schema in torch._C._jit_get_schemas_for_operator(name):
                if torch._C._dispatch_has_kernel(_name_of(schema)):
                    _note_if_keyless(schema, extensions.loaded())
                    _register(schema, has_kernel=_may_write(schema) or _name_of(schema) in _keyless)
    return get_packet(name, *args)


class _Plan(NamedTuple):
    """What an operator's kernel needs to know. The numbers are places among its arguments."""

    operator: Callable[..., Any]
    written: list[tuple[int, str]]
    # Of a norm, which writes only while it trains.
    training: int | None
    # Where the operator takes a tensor, and no number.
    tensors: list[int]


@functools.cache
def _plan(name: str) -> _Plan:
    schema = _registered[name][0]
    names = [each.name for each in schema.arguments]
    written = [each.name for each in schema.arguments if each.is_write]
    if schema.name in _NORMS:
        written += ["running_mean", "running_var"]
    elif _is_collective(schema):
        written += names[:1]
    is_norm = written == ["running_mean", "running_var"] and "training" in names
    tensors = [at for at, each in enumerate(schema.arguments) if str(each.type) == "Tensor"]
    takes_numbers = torch._C._should_allow_numbers_as_tensors(schema.name.removeprefix("aten::"))
    return _Plan(
        torch._C._get_operation_overload(schema.name, schema.overload_name)[0],
        [(names.index(each), each) for each in written],
        names.index("training") if is_norm else None,
        [] if takes_numbers else tensors,
    )


def _with_tensors(args: tuple[Any, ...], places: list[int]) -> tuple[Any, ...]:
    """Make tensors again of the numbers that C++ had wrapped, and that reach Python unwrapped."""
    numbers = [
        at for at in places if at < len(args) and isinstance(args[at], int | float | complex)
    ]
    if not numbers:
        return args
    # As a wrapped number does, it raises the result's precision only above integers.
    has_floats = any(isinstance(each, torch.Tensor) and each.is_floating_point() for each in args)
    changed = list(args)
    for at in numbers:
        dtype = torch.float64 if has_floats and isinstance(args[at], float) else None
        changed[at] = torch.tensor(args[at], dtype=dtype, device="cpu")
    return tuple(changed)


@functools.cache
def _passed(key: str, in_python: bool) -> Any:
    """The keys to turn off for the rest of a call. A subclass may yet write its inner tensors."""
    return _key_set(key) if in_python else _keys()


def _kernel(name: str, key: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Report what operator `name` is about to write, and then run it."""
    operator, written, training, tensors = _plan(name)
    native = torch._C
    plain_layers.note_operator(sys._getframe().f_back, _keys())
    with native.DisableTorchFunction():
        if training is None or args[training]:
            for at, keyword in written:
                _before_write(args[at] if at < len(args) else kwargs.get(keyword))
        if tensors:
            args = _with_tensors(args, tensors)
        with native._ExcludeDispatchKeyGuard(_passed(key, keys.has(native.DispatchKey.Python))):
            if name in _keyless:
                return _call_without_keys(operator, args, kwargs)
            return operator(*args, **kwargs)


def _call_extension(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """No schema says what the function writes, so the thread has the key in its tensors' place."""
    if torch.compiler.is_compiling() or not any(
        map(_is_guarded, pytree.tree_leaves((args, kwargs)))
    ):
        return function(*args, **kwargs)
    with torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse(_UPPER)):
        return _call_without_keys(function, args, kwargs)


def _call_without_keys(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = pytree.tree_map_only(_is_guarded, _without_keys, (args, kwargs))
    result = function(*args, **kwargs)
    for each in pytree.tree_leaves(result):
        if _is_plain(each) and is_watched(each.untyped_storage()):
            add_keys(each)
    return result


def _without_keys(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the whole tensor, through which gradients flow."""
    with torch_private.no_torch_function(), torch._C._ExcludeDispatchKeyGuard(_keys()):
        view = tensor.view_as(tensor)
        with torch.inference_mode(view.is_inference()):
            plain = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            form = tensor.storage_offset(), tensor.shape, tensor.stride()
            view.data = torch._C.TensorBase.set_(plain, tensor.untyped_storage(), *form)
    return view


def _compiled(run: Callable[..., Any], graph: Any, inputs: Any) -> Any:
    """Inductor's kernels write through raw pointers, but it knows which inputs they write."""
    for at in graph.mutated_input_idxs:
        with torch_private.no_torch_function():
            _before_write(inputs[at])
    with torch._C._ExcludeDispatchKeyGuard(_keys()):
        return run(graph, inputs)


def _advise(hook: Callable[..., None], *args: Any) -> None:
    """Add advice to an uncaught error. A thread's hook gets one record, and the main one three."""
    error = args[1] if len(args) > 1 else args[0].exc_value
    if any(fault in str(error) for fault in _FAULTS):
        error.add_note(_ADVICE)
    hook(*args)


def _patch_what_passes_the_dispatcher_by() -> None:
    def write_storage(method: Callable[..., Any], storage: Any, /, *args: Any, **kw: Any) -> Any:
        _before_storage_write(storage)
        return method(storage, *args, **kw)

    def set_(method: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kw: Any) -> Any:
        result = method(tensor, *args, **kw)
        if not torch.compiler.is_compiling() and is_watched(tensor.untyped_storage()):
            add_keys(tensor)
        return result

    # torch.multiprocessing sends writable memory, and only such as torch has allocated.
    for name in ("copy_", "fill_", "__setitem__", "_byteswap", "_share_cuda_"):
        patch(torch.UntypedStorage, name, write_storage)
    patch(torch.Tensor, "set_", set_)


def _hide_keys() -> None:
    """Keep the keys from the parts of torch that take a tensor's highest key for its backend."""

    def plain(value: Any) -> Any:
        if torch.compiler.is_compiling() or not isinstance(value, torch.Tensor):
            return value
        return value.new_empty(0) if _has_keys(value) else value

    def new(method: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kw: Any) -> Any:
        return method(plain(tensor), *args, **kw)

    for name in ("new", "new_tensor"):
        patch(torch.Tensor, name, new)
    # For `torch.cond`, FlexAttention and the like, which dispatch in Python.
    patch(torch._ops, "key_extractor", lambda extract, *args: extract(*args) - _keys())
    # For `isinstance(weight, torch.FloatTensor)`. That class's class takes no new attribute.
    legacy = type(torch.FloatTensor)
    (attributes,) = gc.get_referents(vars(legacy))
    is_instance = attributes["__instancecheck__"]
    attributes["__instancecheck__"] = lambda kind, value: is_instance(kind, plain(value))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(legacy))
