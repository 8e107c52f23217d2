"""A rank's shard, for as long as the engine runs. The engine's core calls the functions."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from vllm.v1.serial_utils import run_method

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._protocol import messages
from weighthost._rpc.admin import Admin
from weighthost._rpc.lease import Lease
from weighthost._weights.views import Weights
from weighthost.errors import MismatchError, UsageError, WeightHostError
from weighthost.integrations._vllm import adopting
from weighthost.integrations._vllm.builds import Builds, log
from weighthost.integrations._vllm.options import Options
from weighthost.integrations._vllm.processing import are_same
from weighthost.integrations._vllm.sources import Source, Version

# The worker's methods that write weights, or prepare to.
WRITERS = (
    *("init_weight_transfer_engine", "start_weight_update", "update_weights"),
    *("start_draft_weight_update", "finish_weight_update", "reset_weights"),
)

_ATTRIBUTE = "_weighthost_shard"


class HeldShard:
    """The constructor and each method are collectives."""

    def __init__(self, config: Any) -> None:
        self._builds = builds = Builds(config)
        self.options, self._ranks = builds.options, builds.ranks
        self._checkpoint = builds.checkpoint()
        self.source, lease = builds.first()
        with torch.inference_mode(False):
            self._weights = Weights(lease, builds.gpu, ())
        self._scalars = adopting.scalars_of(lease)
        self._next: tuple[Source, Lease] | None = None

    @property
    def size(self) -> int:
        return self._weights.size

    def model(self, config: Any, prefix: str) -> Any:
        model = adopting.empty_model(config, prefix)
        self._copies, self._derived_from = adopting.adopt(model, config.model_config, self._weights)
        for module in model.modules():
            if hasattr(module, "load_weights"):
                module.load_weights = functools.partial(refuse, self.options, "load_weights")
        setattr(model, _ATTRIBUTE, self)
        return model.eval()

    def prepare(self, version: Version) -> bool:
        """Have the version's build at hand. Returns whether it differs from what is served."""
        self.discard()
        if isinstance(self.source, Version) and self.source.key == version.key:
            self.source = version
            return False
        self._next = version, (lease := self._builds.lease(version))
        self._ranks.each(lambda: self._check_fits(version, lease))
        return True

    def discard(self) -> None:
        if self._next:
            self._next[1].close()
        self._next = None

    def _check_fits(self, source: Source, new: Lease) -> None:
        """CUDA graphs and compiled code keep the addresses, and the numbers, that they saw."""
        old, why = self._weights, None
        if not old.fits(new.manifest):
            why = "its tensors are laid out differently"
        elif others := sorted({name for name, _ in self._scalars ^ adopting.scalars_of(new)}):
            why = f"it has other values for {render.some(others, 4)}"
        elif self._derived_from and not old.lease.asleep:
            # A mapping owns its lease.
            theirs = Weights(self._builds.hold(new.model), old.gpu, ())
            if changed := [
                entry.name
                for index, entry in enumerate(old.manifest.tensors)
                if entry.name in self._derived_from
                and not are_same(old.view(index), theirs.view(index))
            ]:
                why = f"vLLM has derived private values from {render.some(changed, 4)}"
        if why:
            raise MismatchError(f"{source} cannot be swapped in, since {why}; restart the engine")

    def commit(self) -> None:
        assert self._next is not None
        (source, new), weights = self._next, self._weights
        old = weights.lease
        try:
            self._ranks.each(lambda: weights.swap_in_place(new))
        except WeightHostError:
            if weights.lease is new:  # Another rank has failed.
                weights.swap_in_place(old)
            raise
        self.source, self._next = source, None
        new.inherit_notices(old)
        old.close()

    def sleep(self) -> None:
        lease = self._weights.lease
        if lease.asleep:
            return
        self._weights._mapping.unmap()
        lease.sleep()
        self._ranks.gather(None)
        self._ranks.once(lambda: park(self.options, lease.model.name))

    def wake(self) -> None:
        """If the daemon has lost the build meanwhile, it is made again."""
        began, mapping = time.monotonic(), self._weights._mapping
        if not any(self._ranks.gather(mapping.asleep)):
            return
        old, new = mapping.lease, self._builds.lease(self.source)

        def show() -> None:
            with contextlib.ExitStack() as undo:
                undo.callback(new.close)
                self._check_fits(self.source, new)
                mapping.show(new)
                undo.pop_all()
            new.inherit_notices(old)
            new.notify(messages.Woke(time.monotonic() - began))
            old.close()

        self._ranks.each(show)

    def reload(
        self, weights_iterator: Any = None, weights_path: Any = None, *_: Any, **__: Any
    ) -> None:
        """After a sleep of level 2, programs ask for the same weights again. Those are there."""
        if weights_iterator is not None or weights_path is not None:
            refuse(self.options, "reload_weights")
        now = self._builds.checkpoint()
        if any(self._ranks.gather(now.stamp not in (None, self._checkpoint.stamp))):
            refuse(self.options, f"reload_weights, now that {now} has changed,")


def refuse(options: Options, what: str, /, *_: object, **__: object) -> NoReturn:
    raise UsageError(
        f"{what} would write the weights, which are shared and read-only; to change them, "
        f"{options.how_to_update()}"
    )


def park(options: Options, name: str) -> None:
    """The daemon would wait until it needs the room itself, but a trainer does not ask it."""
    try:
        Admin(options.socket).park(name)
    except WeightHostError as error:
        log.info("weighthost: %s stays on its device: %s", name, error)


def _held(worker: Any) -> HeldShard:
    held: HeldShard = getattr(worker.get_model(), _ATTRIBUTE)
    return held


def adapt(wrapper: Any) -> Source:
    """Redirect this worker's sleep, and its ways of writing weights. Returns what it serves."""
    worker, held = wrapper.worker, _held(wrapper)
    sleep, wake_up = worker.sleep, worker.wake_up

    def sleep_too(level: int = 1) -> None:
        # Level 2 would discard what little is private, and no reload would bring that back.
        sleep(1)
        held.sleep()

    def wake_too(tags: list[str] | None = None) -> None:
        if tags is None or "weights" in tags:
            held.wake()
        wake_up(tags)

    worker.sleep, worker.wake_up = sleep_too, wake_too
    worker.reload_weights = worker.model_runner.reload_weights = held.reload
    for name in WRITERS:
        setattr(worker, name, functools.partial(refuse, held.options, name))
    return held.source


def prepare(worker: Any, version: Version) -> bool:
    return _held(worker).prepare(version)


def commit(worker: Any) -> None:
    _held(worker).commit()


def discard(worker: Any) -> None:
    _held(worker).discard()


class Failed(NamedTuple):
    """Not an exception, which vLLM would take for a raised one."""

    kind: type[WeightHostError]
    message: str


def call(method: str | Callable[..., Any], worker: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Returns our errors. After one that is raised, vLLM leaves the other ranks' replies unread."""
    try:
        return run_method(worker, method, args, kwargs)
    except WeightHostError as error:
        log.debug("weighthost: %s", error, exc_info=True)
        return Failed(type(error), str(error))
