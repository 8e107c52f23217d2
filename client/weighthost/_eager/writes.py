"""Giving a process its own copy of a shared tensor, just before it writes the tensor.

The writes that are seen are those through a Parameter's in-place methods or its `data`, by
`load_state_dict`, and by an optimiser. Nothing is added to the operations that only read.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from weighthost._common.torch import torch
from weighthost._common.torch_private import pytree
from weighthost._eager.figures import FLATTENED, mark_of
from weighthost._eager.tensors import inner, point
from weighthost._weights.awake import stay_awake

_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
_WRITING_OPERATORS = {"__setitem__", *(f"__i{each}__" for each in _OPERATORS.split())}

# In-place methods that change no value.
_HARMLESS = {
    *("as_strided_", "detach_", "rename_", "requires_grad_", "set_", "share_memory_"),
    *("squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
}

_ADVICE = (
    "weighthost: this process shares weights on the GPU, where they are read-only. If the program "
    "writes to them, name those tensors with private=[PATTERN], or `weightctl run --private "
    "PATTERN`; '*' names them all."
)


def _writes(name: str) -> bool:
    in_place = name.endswith("_") and not name.startswith("_") and name not in _HARMLESS
    return in_place or name in _WRITING_OPERATORS


def before_write(written: torch.Tensor) -> None:
    for _, tensor in inner("", written):
        if (mark := mark_of(tensor)) is None:
            continue
        mark.written = True
        if mark.figures:
            mark.figures.wrote(mark.name)
        if mark.read_only:
            if mark.copy is None:
                with stay_awake():
                    mark.copy = tensor.untyped_storage().clone()
            point(tensor, mark.copy, int(tensor.storage_offset()))


@functools.cache
def watch() -> None:
    """From now on, see writes. Relies on `Module._load_from_state_dict` doing a load's copies."""
    from multiprocessing.reduction import ForkingPickler

    from torch.optim.optimizer import register_optimizer_step_pre_hook

    parameter: Any = torch.nn.Parameter
    for name in filter(_writes, dir(torch.Tensor)):
        setattr(parameter, name, _watched(getattr(parameter, name)))
    data: Any = torch.Tensor.data
    parameter.data = property(functools.partial(_data_of, data.__get__), data.__set__)
    register_optimizer_step_pre_hook(_before_step)
    module: Any = torch.nn.Module
    module._load_from_state_dict = _watched_load(module._load_from_state_dict)
    recurrent: Any = torch.nn.RNNBase
    recurrent.flatten_parameters = _watched_flatten(recurrent.flatten_parameters)
    parallel: Any = torch.nn.parallel.DistributedDataParallel
    parallel.__init__ = _watched_broadcast(parallel.__init__)
    for kind in (torch.Tensor, parameter):
        ForkingPickler.register(kind, _send)


def _send(tensor: torch.Tensor) -> Any:
    """torch.multiprocessing shares writable memory, and on a GPU only what torch has allocated."""
    before_write(tensor)
    return torch.multiprocessing.reductions.reduce_tensor(tensor)


def _watched_broadcast(start: Callable[..., None]) -> Callable[..., None]:
    """DistributedDataParallel begins by writing one rank's tensors into the others'."""

    @functools.wraps(start)
    def watched(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        for tensor in (*module.parameters(), *module.buffers()):
            before_write(tensor)
        start(self, module, *args, **kwargs)

    return watched


def _watched_flatten(flatten: Callable[[Any], None]) -> Callable[[Any], None]:
    """cuDNN copies a layer's weights into a new block, even if they lie in one already."""

    @functools.wraps(flatten)
    def watched(self: Any) -> None:
        if torch.compiler.is_compiling():
            return flatten(self)
        weights = list(self.parameters(recurse=False))
        marks = [mark_of(weight) for weight in weights]
        if all(marks) and len({mark.address for mark in marks if mark}) == 1:
            return None
        flatten(self)
        for weight, mark in zip(weights, marks, strict=True):
            if mark and mark.figures and mark_of(weight) is not mark:
                mark.figures.wrote(mark.name, FLATTENED)
        return None

    return watched


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def write(self: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            before_write(self)
        return method(self, *args, **kwargs)

    return write


def _watched_load(load: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(load)
    def watched(self: Any, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        metadata = args[0] if args else kwargs["local_metadata"]
        if not metadata.get("assign_to_params_buffers"):
            for name, tensor in (*self._parameters.items(), *self._buffers.items()):
                if tensor is not None and prefix + name in state_dict:
                    before_write(tensor)
        load(self, state_dict, prefix, *args, **kwargs)

    return watched


def _before_step(optimizer: Any, *_: object) -> None:
    if not torch.compiler.is_compiling():
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad:
                    before_write(parameter)


def _data_of(get: Callable[[Any], torch.Tensor], parameter: torch.Tensor) -> torch.Tensor:
    data = get(parameter)
    if torch.compiler.is_compiling() or type(data) is not torch.Tensor:
        return data
    # Quantised layers read `data` in every call, and nothing writes their packed values in place.
    mark = mark_of(data) if data.is_floating_point() else None
    if mark is None or (mark.written and not mark.read_only):
        return data
    # torch's own code tests the class of `data`, and does not write through it.
    is_torch = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
    return data if is_torch else _view_of(parameter, data)


def _view_of(parameter: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    view: Any = data.as_subclass(_view_class())
    view.parameter = parameter
    return view  # type: ignore[no-any-return]


def _targets(name: str, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    if _writes(name.removeprefix("_foreach_")) or kwargs.get("inplace"):
        yield from pytree.tree_leaves(args[0] if args else kwargs.get("tensor"))
    yield from pytree.tree_leaves(kwargs.get("out"))


@functools.cache
def _view_class() -> Any:
    class SharedData(torch.Tensor):
        """A shared parameter's `data`, or a view of that. A write reaches the parameter's copy."""

        parameter: torch.Tensor

        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            with torch._C.DisableTorchFunctionSubclass():
                for target in _targets(getattr(func, "__name__", ""), args, kwargs):
                    if isinstance(target, cls):
                        before_write(target.parameter)
                        before_write(target)
                if len(types) == 1:
                    result = func(*args, **kwargs)
                    first = args[0] if args else None
                    if isinstance(first, cls) and type(result) is torch.Tensor:
                        mark = mark_of(result)
                        if mark and mark is mark_of(first):
                            return _view_of(first.parameter, result)
                    return result
                plain = pytree.tree_map_only(cls, cls._plain, (args, kwargs))
            return func(*plain[0], **plain[1])  # Another subclass has a say.

        def _plain(self) -> torch.Tensor:
            with torch._C.DisableTorchFunctionSubclass():
                return self.as_subclass(torch.Tensor)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return self._plain().__reduce_ex__(protocol)

        def __deepcopy__(self, memo: Any) -> Any:
            return self._plain().clone()

        def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
            return repr(self._plain())

    # A Parameter that is made of such a view must be an ordinary one.
    make = torch.nn.Parameter.__new__

    @functools.wraps(make)
    def new(cls: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        return make(cls, data._plain() if type(data) is SharedData else data, *args, **kwargs)

    torch.nn.Parameter.__new__ = staticmethod(new)  # type: ignore[method-assign]
    return SharedData


@functools.cache
def explain_faults() -> None:
    """Add advice to the uncaught error that follows a write which was not seen, on a GPU."""

    def advise(error: BaseException | None) -> None:
        if error is not None and "illegal memory access" in str(error):
            error.add_note(_ADVICE)

    in_main, in_thread = sys.excepthook, threading.excepthook

    def main_hook(kind: Any, error: BaseException, traceback: Any) -> None:
        advise(error)
        in_main(kind, error, traceback)

    def thread_hook(arguments: threading.ExceptHookArgs) -> None:
        advise(arguments.exc_value)
        in_thread(arguments)

    sys.excepthook, threading.excepthook = main_hook, thread_hook
