"""Finding the outermost call that a module's call is part of, and seeing such a call begin.

A hook fires when a layer is called. By then the program may be deep in `generate`, in a pipeline or
in `encode`, and all of that is one call. The stack shows it: the outermost method of the module, of
a module around it, or of a pipeline or an encoder that holds it.

A method may use the weights before any hook fires, so an update must come before the method begins.
For that, a follower's methods are wrapped in their classes. Other instances pass straight through.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from types import CodeType, FrameType, FunctionType
from typing import Any

from weighthost._common.living import Living
from weighthost._common.read_write_lock import Entry, ReadWriteLock
from weighthost._common.torch import torch
from weighthost._eager.derived import State

_IS_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MAY_PAUSE = _IS_ASYNC | inspect.CO_GENERATOR

_ById = MutableMapping[int, object]


class Callee:
    """Keeps the weights of some modules unchanged while those are being called."""

    def __init__(self, *, follows: bool) -> None:
        self.follows = follows
        self.lock = ReadWriteLock()
        # The running calls, by the ids of their frames.
        self.calls: dict[int, weakref.ref[Entry]] = {}

    def enter(self, entry: Entry, may_update: bool = True) -> object:
        """Enter the lock, after an update if one is due."""
        raise NotImplementedError

    async def let_holds_end(self) -> None:
        """Before a coroutine enters: wait for other coroutines that keep an update out."""

    def begin_call(self, frame: FrameType, may_update: bool) -> Entry:
        """Enter for as long as `frame` runs. A generator or a coroutine runs until it is over."""
        entry, variables = Entry(), frame.f_locals
        if frame.f_globals is globals() and "method" in variables:
            entry.name = f"a call of {variables['method'].__qualname__}"
        elif not frame.f_globals.get("__name__", "").startswith("torch."):
            entry.name = f"a call of {frame.f_code.co_qualname}"
        if not frame.f_code.co_flags & _MAY_PAUSE:
            entry.frame = id(frame)
        # Like a hold, a coroutine's call belongs to its task, and not to the whole thread.
        entry.is_hold = bool(frame.f_code.co_flags & _IS_ASYNC)
        # The frame alone refers to the entry, so the entry goes when the frame does.
        variables[f"<weighthost {id(self)}>"] = entry
        try:
            self.enter(entry, may_update)
        except BaseException:
            entry.close()
            raise
        self.calls[id(frame)] = weakref.ref(entry, functools.partial(self.calls.pop, id(frame)))
        return entry

    def end_calls_around_caller(self) -> None:
        """A method may itself ask for an update, between two calls of its module."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not _is_torch_s(frame):
            reference = self.calls.pop(id(frame), None)
            if reference and (entry := reference()):
                entry.close()
            frame = frame.f_back


def _is_torch_s(frame: FrameType) -> bool:
    """Whether it is one of the frames through which torch calls a module."""
    return frame.f_globals.get("__name__") == "torch.nn.modules.module"


class Outermost:
    """Begins the calls of one module. Without a `state`, only its own methods count as calls."""

    def __init__(self, module: torch.nn.Module, callee: Callee, state: State | None) -> None:
        self.members = frozenset(map(id, module.modules()))
        self.callee, self._state, self._kind = callee, state, type(module)
        self._attributes = {name.rpartition(".")[2] for name, _ in module.named_parameters()}
        # The ids of the modules around it whose methods have been found on the stack.
        self._around: set[int] = set()
        # Since which change, and by their ids: the modules that use this one, and the others.
        self._searched: tuple[object, _ById, _ById] = None, {}, {}
        if callee.follows:
            _followed.add(self)
            for name in dir(self._kind):
                if not name.startswith("_"):
                    _wrap(self._kind, name)

    def begin(self, call: FrameType, *, may_be_unrelated: bool = False) -> None:
        """`call` is about to use the module. Begin its outermost call, unless that has begun."""
        seen = self.callee.calls
        frame: FrameType | None = call
        while seen and frame is not None:
            if id(frame) in seen:
                return
            frame = frame.f_back
        outermost, is_late = call, False
        frame = call.f_back
        while frame is not None:
            receiver = self._receiver(frame)
            if receiver is not None and self._is_handed(receiver, may_be_unrelated):
                outermost = frame
                is_late |= self._note_method(receiver, frame.f_code)
            frame = frame.f_back
        self.callee.begin_call(outermost, not is_late)

    def stop(self) -> None:
        _followed.discard(self)

    def _receiver(self, frame: FrameType) -> object:
        """The `self` of a method that may be a call. Reading it is slow, and keeps locals alive."""
        code = frame.f_code
        if not code.co_argcount:
            return None
        if id(code) not in _verdicts:
            _verdicts[id(code)] = code, _may_be_a_call(frame)
        may_be = _verdicts[id(code)][1]
        # A class may also take a plain function as its method.
        if may_be or (may_be is None and hasattr(self._kind, code.co_name)):
            receiver = frame.f_locals.get(code.co_varnames[0])
            if may_be or id(receiver) in self.members or _is_graph(receiver):
                return receiver
        return None

    def _is_handed(self, receiver: object, may_be_unrelated: bool = False) -> bool:
        """Whether it is the module, a part of it, or a module, pipeline or encoder around it."""
        if id(receiver) in self.members:
            return True
        if not (self._state and _can_be_handed(type(receiver))):
            return False
        held = getattr(receiver, "__dict__", {}).values()
        modules = [each for each in (receiver, *held) if isinstance(each, torch.nn.Module)]
        if any(map(self.is_used_by, modules)):
            return True
        # Some changes, such as `Sequential.insert`, make torch call no registration hook.
        return not may_be_unrelated and any(map(self._holds, modules))

    def _holds(self, module: torch.nn.Module) -> bool:
        return any(id(layer) in self.members for layer in module.modules())

    def is_used_by(self, module: torch.nn.Module) -> bool:
        """Whether `module` has a layer or a weight of this one. A search is too slow to repeat."""
        since, users, others = self._searched
        if since is not _last_change:
            users, others = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
            self._searched = _last_change, users, others
        if id(module) not in users and id(module) not in others:
            uses = self._holds(module) or (self._state and self._state.shares_with(module))
            (users if uses else others)[id(module)] = module
        return id(module) in users

    def _note_method(self, receiver: object, code: CodeType) -> bool:
        """See this method's next call begin. Returns whether this one may have used the weights."""
        if not self.callee.follows:
            return False
        is_own = id(receiver) in self.members
        if not is_own:
            self._around.add(id(receiver))
        names_a_weight = not self._attributes.isdisjoint(code.co_names)
        return _wrap(type(receiver), code.co_name) and (is_own or names_a_weight)

    def is_for(self, receiver: object) -> bool:
        """For a wrapped method. An unrelated module must not be searched at each of its calls."""
        if id(receiver) in self.members:
            return True
        is_near = id(receiver) in self._around or not isinstance(receiver, torch.nn.Module)
        return is_near and self._is_handed(receiver)


# Only its identity counts. The compiler can trace the making of a list, but not of an `object`.
_last_change: list[None] = []


def forget_searches() -> None:
    """For when any module gets another submodule."""
    global _last_change
    _last_change = []


# By the id of a function's code: that code, and what `_may_be_a_call` said of it.
_verdicts: dict[int, tuple[CodeType, bool | None]] = {}


def _may_be_a_call(frame: FrameType) -> bool | None:
    """Whether it may be a method of something that a program is handed. None for no method."""
    path = frame.f_code.co_qualname.split(".")
    if path[-1] == "__init__" or _is_torch_s(frame):
        return False
    if len(path) < 2 or path[-2] == "<locals>":
        return None
    owner = frame.f_globals.get(path[0]) if len(path) == 2 else None
    return not isinstance(owner, type) or any(map(_can_be_handed, _family(owner)))


def _is_graph(receiver: object) -> bool:
    """Its `forward` is generated as a plain function."""
    return isinstance(receiver, torch.fx.GraphModule)


def _family(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _family(subclass)


def _can_be_handed(kind: type) -> bool:
    """A module or a pipeline can be called, and an encoder encodes. A server does neither."""
    return any(
        "__call__" in vars(base) or "encode" in vars(base)
        for base in kind.__mro__
        if base.__module__.partition(".")[0] not in sys.stdlib_module_names
    )


_followed = Living[Outermost]()

# By each wrapper: the class that has it, its name there, and the method that it stands for.
_wrappers: dict[Callable[..., Any], tuple[type, str, FunctionType]] = {}


def _wrap(kind: type, name: str) -> bool:
    """Wrap a method where it is defined, and return whether it is wrapped now.

    torch's own methods call a layer before they use any weights, and stay as they are.
    """
    owner = next((base for base in kind.__mro__ if name in vars(base)), None)
    if owner is None or owner.__module__.startswith("torch."):
        return False
    method = vars(owner)[name]
    if not isinstance(method, FunctionType):
        return False
    if method not in _wrappers:
        wrapper = _wrapper_of(method)
        _wrappers[wrapper] = owner, name, method
        setattr(owner, name, wrapper)
    return True


def _wrapper_of(method: FunctionType) -> Callable[..., Any]:
    """A function of the method's own kind, since frameworks ask what kind a method is."""
    from torch.compiler import is_dynamo_compiling

    def call(*args: Any, **kwargs: Any) -> Any:
        if args and not is_dynamo_compiling():
            begin_method(args[0], sys._getframe())
        return method(*args, **kwargs)

    def stream(*args: Any, **kwargs: Any) -> Any:
        if not args or is_dynamo_compiling():
            return (yield from method(*args, **kwargs))
        with _begin_stream(args[0], sys._getframe()):
            return (yield from method(*args, **kwargs))

    async def coroutine(receiver: object, /, *args: Any, **kwargs: Any) -> Any:
        await _let_holds_end(receiver)
        with _begin_stream(receiver, sys._getframe()):
            return await method(receiver, *args, **kwargs)

    async def async_stream(receiver: object, /, *args: Any, **kwargs: Any) -> Any:
        await _let_holds_end(receiver)
        with _begin_stream(receiver, sys._getframe()), contextlib.suppress(StopAsyncIteration):
            items = method(receiver, *args, **kwargs)
            item = await anext(items)
            while True:  # What `yield from` would do.
                try:
                    step = items.asend((yield item))
                except BaseException as error:
                    step = items.athrow(error)
                item = await step

    wrapper: Any = call
    if inspect.isgeneratorfunction(method):
        wrapper = stream
    elif inspect.iscoroutinefunction(method):
        wrapper = coroutine
    elif inspect.isasyncgenfunction(method):
        wrapper = async_stream
    wrapper.__signature__ = inspect.signature(method)  # `getfullargspec` does not unwrap.
    return functools.wraps(method)(wrapper)


def _followers_of(receiver: object) -> list[Outermost]:
    return [each for each in _followed if each.is_for(receiver)]


async def _let_holds_end(receiver: object) -> None:
    for each in _followers_of(receiver):
        await each.callee.let_holds_end()


def _begin_stream(receiver: object, frame: FrameType) -> contextlib.ExitStack:
    """A method that pauses may outlive the call in which it starts, so it is also a call itself."""
    with contextlib.ExitStack() as entries:
        for each in _followers_of(receiver):
            each.begin(frame)
            entries.enter_context(each.callee.begin_call(frame, False))
        return entries.pop_all()


def begin_method(receiver: object, frame: FrameType) -> None:
    """A method of `receiver` is about to run, for as long as `frame` does."""
    for each in _followers_of(receiver):
        each.begin(frame)


@contextlib.contextmanager
def unwrapped() -> Iterator[None]:
    """For TorchScript, which would try to compile the wrappers."""
    with contextlib.ExitStack() as undo:
        for wrapper, (owner, name, method) in _wrappers.copy().items():
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, method)
                undo.callback(setattr, owner, name, wrapper)
        yield
