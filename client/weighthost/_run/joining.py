"""Modules that a program has loaded as usual, and that are to follow the name of their source.

That is how a `load_state_dict` program begins, and any program that cannot get a hosted version at
once. Until its modules have joined, the process shows as behind. They join as an update would come:
at the start of a call or while the process is idle, and only if they still hold just what they were
loaded with.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from weighthost._common import heap, render
from weighthost._common.background import uninterrupted
from weighthost._common.patches import Wrapper
from weighthost._common.read_write_lock import Entry
from weighthost._common.torch import torch
from weighthost._common.torch_private import is_transforming
from weighthost._eager import derived, hooks
from weighthost._eager.outermost import Callee
from weighthost._eager.slots import Slot, slots_of
from weighthost._eager.tensors import is_dense
from weighthost._model.attach import attach
from weighthost._model.attached_model import AttachedModel
from weighthost._model.idle import Subject
from weighthost._model.model import attached_of
from weighthost._rpc.admin import Admin
from weighthost._run import latecomers, program
from weighthost._run.latecomers import Latecomer, Refusal, Sources
from weighthost._share.options import Options, busy
from weighthost._weights import graphs
from weighthost.errors import MismatchError, WeightHostError

# How long a join waits for other threads' calls.
_DRAIN_SECONDS = 0.25

# A checksum has this many sums of 8 bytes each. With a prime number, they show a change of order.
_SUMS = 1021
# So many values are converted at a time, which needs no copy of a whole tensor.
_PIECE = 8 * _SUMS * 512

Checksum = tuple[object, ...]

_is_within_load = contextvars.ContextVar("weighthost.is_within_load", default=False)


def following() -> program.Program | None:
    """The program, if what it loads now is to follow a name."""
    running = program.current()
    return running if running and running.options.follow and not _is_within_load.get() else None


@contextlib.contextmanager
def one_load() -> Iterator[None]:
    """For a load that follows as a whole. Its files and components do not follow by themselves."""
    outer = _is_within_load.set(True)
    try:
        yield
    finally:
        _is_within_load.reset(outer)


def checksum(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> Checksum:
    """Shows whether a program has changed a tensor. It is quick, and the same on any device.

    With a `dtype`, it is the checksum that the tensor would have after that conversion.
    """
    dtype, sums = dtype or tensor.dtype, []
    # Unlike `view`, this also gives a single value the stride of 1.
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    for piece in flat.split(_PIECE):
        data = piece.to(dtype).view(torch.uint8)
        if data.storage_offset() % 8:
            data = data.clone()
        rows = len(data) // (8 * _SUMS)
        whole, rest = data.tensor_split([rows * 8 * _SUMS])
        if rows:
            sums.append(hash((*whole.view(torch.int64).view(rows, _SUMS).sum(0).tolist(),)))
        sums += rest.tolist()
    return dtype, tensor.shape, hash((*sums,))


def checksums(tensor: torch.Tensor) -> set[Checksum]:
    """The tensor's checksum, and those that it would have after `half()` and the like."""
    dtypes = {tensor.dtype}
    if tensor.is_floating_point():
        dtypes |= {torch.float32, torch.float16, torch.bfloat16}
    found = set()
    for dtype in dtypes:
        with contextlib.suppress(NotImplementedError):  # torch cannot convert float4.
            found.add(checksum(tensor, dtype))
    return found


def has_weights(slot: Slot) -> bool:
    is_lazy = torch.nn.parameter.is_lazy(slot.tensor)
    return slot.persistent and not is_lazy and slot.tensor.numel() > 0


class Origin(NamedTuple):
    """What a slot was loaded with: a name in the source, and the checksums of that tensor."""

    name: str
    checksums: Collection[Checksum]
    # The keys of the dicts in which the source has it.
    nest: tuple[str, ...] = ()


# Gives modules, by prefix, the tensors of a model, and binds them. The slots are by their origins.
Bind = Callable[[AttachedModel, Mapping[str, "torch.nn.Module"], Mapping[str, Slot]], None]


class Joiner(Latecomer, Subject):
    """Stands in for the attached model of `modules`, which keep it alive, until they have one."""

    def __init__(
        self,
        sources: Sources,
        options: Options,
        modules: Mapping[str, torch.nn.Module],
        origin_of: Callable[[Slot], Origin | None],
        bind: Bind,
    ) -> None:
        Subject.__init__(self, follows=True)
        self._modules = weakref.WeakValueDictionary(modules)
        # By the object that holds a slot, and then by its attribute there.
        self._origins: weakref.WeakKeyDictionary[object, dict[str, Origin]] = (
            weakref.WeakKeyDictionary()
        )
        self._count = 0
        for slot in self._slots():
            if origin := origin_of(slot):
                self._origins.setdefault(slot.owner, {})[_attribute(slot)] = origin
                self._count += 1
        self._form = self._present_form()
        # After `assign=True`, the checkpoint's own tensors look into these.
        self._assigned = weakref.WeakSet(derived.viewed(slot.tensor for slot in self._slots()))
        self._bind = bind
        self._attached: AttachedModel | None = None
        self._is_due = self._was_called = False
        # The version that has been refused, with the modules' form at the time, and why.
        self._refused: tuple[object, str] | None = None
        self._why = "it still has the weights that it loaded from its own files"
        for module in modules.values():
            leave(module)
            hooks.Watch(module, self, may_update=True)
        Latecomer.__init__(self, sources, options)
        self.look()

    def _slots(self) -> list[Slot]:
        slots = (slot for at, module in self._modules.items() for slot in slots_of(module, at))
        return list(filter(has_weights, slots))

    def _present_form(self) -> object:
        return {(slot.tensor.device, slot.tensor.dtype) for slot in self._slots()}

    def on_name(self) -> None:
        self.tell_why_behind(self._why)
        self._is_due = True
        self.idle.start()

    def tell_why_behind(self, reason: str) -> None:
        self._why = self._refused[1] if self._refused else reason
        super().tell_why_behind(self._why)

    def begin_call(self, frame: FrameType, may_update: bool) -> Entry:
        entry = super().begin_call(frame, may_update)
        if self._attached is None:
            return entry
        # The modules have joined since this call chose its hooks.
        entry.close()
        return self._attached.begin_call(frame, False)

    def enter(self, entry: Entry, may_update: bool = True) -> None:
        self.look_after_fork()
        self.idle.interrupt()
        # A module may have moved to the hosted device since it was refused while idle.
        is_due = self._is_due or (self.name and not self._was_called)
        if is_due and may_update and not (self.lock.entered or is_transforming()):
            self._was_called = True
            if running := program.current():  # If they cannot join, they are shared as any others.
                running.left_alone -= set(self._modules.values())
            with self._options.attempt(str(self.name), "is not followed"):
                uninterrupted(self._try_to_join)
        self.lock.enter(entry)

    def _try_to_join(self) -> None:
        with self.updating:
            # Sharing moves the same tensors. A thread that shares may be waiting for `updating`.
            self._is_due = not graphs.lock.acquire(timeout=_DRAIN_SECONDS)
            if self._is_due:
                return
            try:
                if self._is_waiting and not self.lock.exclusively(self._join, _DRAIN_SECONDS):
                    self._is_due = True
            except WeightHostError as error:
                self.tell_why_behind(str(error))
                raise
            finally:
                graphs.lock.release()

    def _join(self) -> None:
        name, options = str(self.name), self._options
        current = Admin(options.socket).show(name)
        case = current.version, self._present_form()
        if self._refused and self._refused[0] == case:
            raise MismatchError(self._refused[1])
        self._refused = None
        try:
            with busy():
                slots = self._unchanged_slots()
                device = next(iter(slots.values())).tensor.device
                if device.type == "cuda":
                    torch.cuda.set_device(device)
                elif all(each.gpu_uuid for each in (current, *current.others)):
                    raise MismatchError(f"the module is on the CPU, and {name} on a GPU only")
                attached = _follow(name, device, options)
                self._bind(attached, dict(self._modules), slots)
        except Exception as error:
            if isinstance(error, WeightHostError) and not isinstance(error, MismatchError):
                raise
            # Whatever the library makes of the version, the program's call must go on.
            self._refused = case, render.plain(str(error))
            raise MismatchError(self._refused[1]) from None
        self._attached = attached
        for watch in attached.watches():
            watch.note_update()
        self.stop()
        heap.trim()

    def _unchanged_slots(self) -> dict[str, Slot]:
        """Raises unless the modules are as a new process would have them, once it has loaded."""
        for watch in self.watches():
            if made := watch.made_from_weights(has_moved=self._form != self._present_form()):
                raise MismatchError(render.plain(f"the module cannot update: {made}"))
        slots = {}
        for slot in self._slots():
            origin = self._origins.get(slot.owner, {}).get(_attribute(slot))
            if origin is None:
                continue
            if not (is_dense(slot.tensor) and checksum(slot.tensor) in origin.checksums):
                raise MismatchError(render.plain(f"the program has changed {slot.name}"))
            slots[origin.name] = slot
        if not slots or len(slots) < self._count:
            raise MismatchError("the program has replaced or dropped tensors that it had loaded")
        if self._has_views(slots.values()):
            gc.collect()  # Loading may have left views in a cycle.
            if self._has_views(slots.values()):
                raise WeightHostError("the program's views of the weights would keep the old ones")
        if any(graphs.may_have_address(slot.tensor.untyped_storage()) for slot in slots.values()):
            raise WeightHostError("the program's CUDA graphs may read the weights that it loaded")
        return slots

    def _has_views(self, slots: Iterable[Slot]) -> bool:
        viewed = derived.viewed(slot.tensor for slot in slots)
        return any(storage not in self._assigned for storage in viewed)

    def stop(self) -> None:
        super().stop()
        self._is_due = False
        for watch in self.watches():
            watch.remove()

    def is_behind(self) -> bool:
        return self._is_due

    def update_idle(self) -> None:
        with contextlib.suppress(WeightHostError):  # The daemon has been told.
            self._try_to_join()


def _attribute(slot: Slot) -> str:
    return slot.name.rpartition(".")[2]


def leave(module: torch.nn.Module) -> None:
    """The module has been loaded anew, so it no longer waits for its earlier source."""
    for joiner in latecomers.waiting:
        if isinstance(joiner, Joiner) and any(each is module for each in joiner._modules.values()):
            joiner.stop()


# Modules that were loaded from one source must update together.
_followed: weakref.WeakValueDictionary[object, AttachedModel] = weakref.WeakValueDictionary()


def _follow(name: str, device: torch.device, options: Options) -> AttachedModel:
    attached = _followed.get((name, device))
    if attached is None:
        index = device.index if device.type == "cuda" else -1
        socket, label = options.socket, options.label
        with attach(name, follow=True, device_index=index, socket=socket, label=label) as model:
            attached = _followed[name, device] = attached_of(model)
    return attached


def note_copy(original: Callee, copy: object) -> None:
    """No update reaches a copy of a module, such as the one that `quantize_dynamic` returns."""
    running = following()
    why = "the program has made a copy of the module, which no update reaches"
    if running and isinstance(original, Joiner):
        Refusal(original.sources, running.options, copy, why, original.name)
    elif running and isinstance(original, AttachedModel) and original.follows:
        Refusal((), running.options, copy, why, original.lease.model.name)


hooks.copy_listeners.append(note_copy)


def export(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """For `torch.export.export`, whose result is a copy too."""
    exported = original(*args, **kwargs)
    hooks.note_copy(args[0] if args else kwargs["mod"], exported)
    return exported


def module_of_export(original: Wrapper, exported: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The copy lasts for as long as this module, so the module keeps the exported program."""
    module = original(exported, *args, **kwargs)
    weakref.finalize(module, id, exported).atexit = False
    return module
