"""An attached model, as a program holds it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeVar

from weighthost._common import arguments, heap
from weighthost._common.closing import Closing
from weighthost._common.read_write_lock import Entry
from weighthost._common.torch import torch
from weighthost._common.transformers import translator_for
from weighthost._eager.bind import bind
from weighthost._eager.slots import fully_sharded
from weighthost._model.attached_model import AttachedModel
from weighthost._model.group import Group, refresh_all
from weighthost._weights import awake, release
from weighthost.errors import UsageError

M = TypeVar("M", bound="torch.nn.Module")
C = TypeVar("C", bound=Callable[[], object])


class Model(Closing):
    """What `attach` and `load_package` return. Call it as you would the exported module."""

    def __init__(self, attached: AttachedModel, group: Group | None = None) -> None:
        self._group = group
        self._attached: AttachedModel | None = attached
        self._last = attached.lease.model
        self._device = attached.mapped.weights.device

    @property
    def name(self) -> str:
        return self._last.name

    @property
    def version(self) -> int:
        """The version that this process is on or, inside `hold()`, the version that is held."""
        attached = self._attached
        return (attached.lease.model if attached else self._last).version

    @property
    def device(self) -> torch.device:
        """Where the model runs, as this process numbers its devices. Of several, the first GPU."""
        return self._device

    @property
    def rebuilds(self) -> int:
        """How many updates went to new addresses."""
        return attached_of(self).rebuilds

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with Entry() as entry:
            return attached_of(self).enter(entry).run(args, kwargs)

    def refresh(self, version: int | None = None) -> bool:
        """Update to the version that a new client would get. Returns whether the version changed.

        Running calls and work queued on the GPU finish first. Bound modules update too, and
        private copies get the new version's values. A model attached as `name@3` stays.
        With `version`, any model that does not follow goes to that version. In a group, all ranks
        must call this: all of them update, or none does.
        """
        arguments.check(version=version)
        attached = attached_of(self)
        version = None if version is None else int(version)
        if version is not None and attached.follows:
            raise UsageError(f"{self.name} follows the current version; attach it without follow")
        with Entry() as entry:
            before = attached.lease.model.version
            if self._group:
                moved = refresh_all(self._group, attached, version, entry)
            else:
                awake.enter(entry)
                moved = attached.refresh(version)
            attached.run_callbacks()
            attached.give_warnings()
            return moved or attached.lease.model.version != before

    def on_update(self, callback: C) -> C:
        """Call `callback()` after each update and before the next call. May be a decorator.

        >>> model.on_update(net.cache.clear)

        The callback must rebuild all that the program has made from the weights: caches, frozen
        modules, views and CUDA graphs. Those then no longer keep the model from updating. It runs
        without gradients, on any thread, and may call the model. If it raises, so does each call,
        until the callback succeeds.
        """
        if not callable(callback):
            raise UsageError(f"on_update takes a function, not {type(callback).__name__}")
        attached_of(self).add_callback(callback)
        return callback

    def hold(self) -> Hold:
        """Keep to one version for the block: for a graph's replay, raw views or a loop of calls.

        >>> with model.hold():
        ...     graph.replay()

        With `follow=True`, the model may update as the block begins. In a coroutine, write
        `async with`, which lets other coroutines' blocks end first.
        """
        return Hold(self)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Views of the shared memory, by their original names.

        A write gives this process its own copy, and reaches no bound module. A view keeps the
        memory and the lease alive, also after `close()`. After a swap in place it shows the new
        version. An update that needs a rebuild is refused while a view lives.
        """
        with self.hold():
            return attached_of(self).mapped.state_dict()

    def bind(self, module: M, *, shared: Sequence[str] = (), strict: bool = True) -> M:
        """Give `module` the shared views as its parameters, and return it.

        >>> net = weighthost.attach("net").bind(Net()).eval()

        The module may be on the meta device. It keeps the memory and the lease alive. A write
        gives the module its own copy. An update overwrites written buffers, but not those that
        match a pattern in `shared`: like written parameters, they keep it on its version. Without
        `strict`, hosted tensors may be left over, and the module may keep real ones of its own.
        """
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"bind takes a torch.nn.Module, not {type(module).__name__}")
        if isinstance(module, torch.jit.ScriptModule):
            raise UsageError("a TorchScript module cannot be bound; bind its eager module instead")
        if fully_sharded(module):
            raise UsageError(
                "a module under FSDP cannot be bound; load its shard from state_dict()"
            )
        arguments.check(strict=strict)
        shared = arguments.patterns("shared", shared)
        has_own_weights = any(each.is_cpu for each in module.parameters())
        attached = attached_of(self)
        with attached.weights_to_bind() as (weights, hosted):
            binding = bind(module, weights, hosted, translator_for(module), shared, strict=strict)
            attached.add_module(module, binding)
        if has_own_weights:
            heap.trim()
        return module

    def close(self) -> None:
        """Close the model. Running calls finish first, and views stay valid."""
        if self._attached is not None:
            self._last = self._attached.lease.model
        self._attached = None
        release.catch_up()

    def __deepcopy__(self, memo: object) -> Self:
        """Like the stock loader's model, so that a module which holds one can be copied."""
        return self

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            f"an attached model cannot be pickled; call weighthost.attach({self.name!r}) "
            "in the other process"
        )

    def __repr__(self) -> str:
        state = ", closed" if self._attached is None else ""
        return f"<weighthost.Model {self.name}@{self.version} on {self._device}{state}>"


def attached_of(model: Model) -> AttachedModel:
    """What lies behind a model, for the library's own use. Raises if the model is closed."""
    attached = model._attached
    if attached is None:
        raise UsageError(f"{model.name} is closed; attach it again")
    return attached


class Hold(Entry, contextlib.ContextDecorator):
    """For one `with` or `async with` block, or as a decorator."""

    is_hold, name = True, "a hold()"

    def __init__(self, model: Model) -> None:
        self._model = model

    def _recreate_cm(self) -> Hold:
        return Hold(self._model)

    def __enter__(self) -> Model:  # type: ignore[override]
        try:
            # Kept, so that the weights stay mapped if the model is closed inside the block.
            self._attached = attached_of(self._model)
            self._attached.enter(self)
            return self._model
        except BaseException:
            self.close()
            raise

    async def __aenter__(self) -> Model:
        import asyncio

        if awake.wake:
            await asyncio.to_thread(_wake)
        await attached_of(self._model).let_holds_end()
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.close()


def _wake() -> None:
    with awake.stay_awake():
        pass
