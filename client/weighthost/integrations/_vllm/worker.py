"""A rank's shard, for as long as the engine runs. The engine's core calls the functions."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NoReturn

from vllm.v1.serial_utils import run_method

from weighthost._common import render
from weighthost._common.patches import patch, replace
from weighthost._common.torch import torch
from weighthost._eager.binding import Binding
from weighthost._protocol import messages
from weighthost._rpc.admin import Admin
from weighthost._rpc.lease import Lease
from weighthost._weights.views import Weights
from weighthost.errors import MismatchError, UsageError, WeightHostError
from weighthost.integrations._vllm import filling
from weighthost.integrations._vllm.builds import Builds, log
from weighthost.integrations._vllm.options import Options
from weighthost.integrations._vllm.sources import Source, Version

# The worker's methods that write weights, or prepare to.
WRITERS = (
    "init_weight_transfer_engine",
    "start_weight_update",
    "update_weights",
    "start_draft_weight_update",
    "finish_weight_update",
    "reset_weights",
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
        self.size = self._weights.size
        self._scalars = filling.scalars_of(lease)
        self._next: tuple[Source, Lease] | None = None

    def model(self, config: Any, prefix: str) -> Any:
        model = filling.empty_model(config, prefix)
        self._binding = Binding(self._weights)
        self._derived_from = filling.fill(model, config.model_config, self._binding)
        refusal = functools.partial(refuse, self.options, "load_weights")
        for module in model.modules():
            if hasattr(module, "load_weights"):
                replace(module, "load_weights", refusal)
        setattr(model, _ATTRIBUTE, self)
        return model.eval()

    def prepare(self, version: Version) -> bool:
        """Have the version's build at hand. Returns whether it differs from what is served."""
        self.discard()
        if isinstance(self.source, Version) and self.source.key == version.key:
            self.source = version
            return False
        lease = self._builds.lease(version)
        self._next = version, lease
        self._ranks.each(lambda: self._check_fits(version, lease))
        return True

    def discard(self) -> None:
        if self._next:
            self._next[1].close()
        self._next = None

    def _check_fits(self, source: Source, new: Lease) -> None:
        """CUDA graphs and compiled code keep the addresses, and the numbers, that they saw."""
        old, why = self._weights, None
        if not old.mapping.fits(new.manifest):
            why = "its tensors are laid out differently"
        elif others := sorted({name for name, _ in self._scalars ^ filling.scalars_of(new)}):
            why = f"it has other values for {render.some(others, 4)}"
        elif self._derived_from and not old.mapping.asleep:
            # A mapping owns its lease.
            theirs = Weights(self._builds.hold(new.model), old.gpu, ())
            if changed := [
                entry.name
                for index, entry in enumerate(old.manifest.tensors)
                if entry.name in self._derived_from
                and not filling.are_same(old.view(index), theirs.view(index))
            ]:
                why = f"vLLM has derived private values from {render.some(changed, 4)}"
        if why:
            raise MismatchError(f"{source} cannot be swapped in, since {why}; restart the engine")

    def commit(self) -> None:
        assert self._next is not None
        source, new = self._next
        self._weights.swap(new, together=self._ranks.each)
        self.source, self._next = source, None

    def sleep(self) -> None:
        if all(self._ranks.gather(self._weights.mapping.asleep)):
            return
        self._ranks.each(self._weights.mapping.sleep)
        self._ranks.once(lambda: park(self.options, self._weights.lease.model.name))

    def wake(self) -> None:
        """If the daemon has lost the build meanwhile, it is made again."""
        began = time.monotonic()
        if not any(self._ranks.gather(self._weights.mapping.asleep)):
            return
        new = self._builds.lease(self.source)

        def wake() -> None:
            with contextlib.ExitStack() as undo:
                undo.push(new)
                self._check_fits(self.source, new)
                self._weights.mapping.wake(new)
                undo.pop_all()
            new.notify(messages.Woke(time.monotonic() - began))

        self._ranks.each(wake)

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
    name = options.follow or "NAME"
    how = f"run `weightctl load FOLDER --name {name}`, or weighthost.publish({name!r}, model)"
    if not options.follow:
        flag = """--model-loader-extra-config '{"follow": "NAME"}'"""
        how = f"start the engine with {flag}, and then {how}"
    why = f"{what} would write the weights, which are shared and read-only"
    raise UsageError(f"{why}; to change them, {how}")


def park(options: Options, name: str) -> None:
    """The daemon would wait until it needs the room itself, but a trainer does not ask it."""
    try:
        Admin(options.socket).park(name)
    except WeightHostError as error:
        log.info("weighthost: %s stays on its device: %s", name, error)


def adapt(wrapper: Any) -> Source:
    """Redirect this worker's sleep, and its ways of writing weights. Returns what it serves."""
    worker = wrapper.worker
    held: HeldShard = getattr(worker.get_model(), _ATTRIBUTE)

    def sleep_too(sleep: Callable[[int], None], level: int = 1) -> None:
        # Level 2 would discard what little is private, and no reload would bring that back.
        sleep(1)
        held.sleep()

    def wake_too(wake_up: Callable[..., None], tags: list[str] | None = None) -> None:
        if tags is None or "weights" in tags:
            held.wake()
        wake_up(tags)

    patch(worker, "sleep", sleep_too)
    patch(worker, "wake_up", wake_too)
    for owner in (worker, worker.model_runner):
        replace(owner, "reload_weights", held.reload)
    for name in WRITERS:
        replace(worker, name, functools.partial(refuse, held.options, name))
    # `Following` calls these by name.
    worker.weighthost_prepare = held.prepare
    worker.weighthost_commit = held.commit
    worker.weighthost_discard = held.discard
    return held.source


def call(method: str | Callable[..., Any], worker: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Returns our errors. After one that is raised, vLLM leaves the other ranks' replies unread."""
    try:
        return run_method(worker, method, args, kwargs)
    except WeightHostError as error:
        log.debug("weighthost: %s", error, exc_info=True)
        return messages.Failure.of(error)
