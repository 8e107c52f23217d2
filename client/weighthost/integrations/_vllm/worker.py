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
        self._checkpoint = builds.checkpoint(
            config.model_config.model, config.model_config.revision
        )
        self.source, lease = builds.first(self._checkpoint)
        with torch.inference_mode(False):
            self._weights = Weights(lease, builds.gpu, ())
        self.size = self._weights.size
        self._fixed = filling.description_of(lease)["fixed"]
        self._next: tuple[Source, Lease] | None = None

    def model(self, config: Any, prefix: str) -> Any:
        model = filling.empty_model(config, prefix)
        self._binding = Binding(self._weights)
        filling.fill(model, config.model_config, self._binding)
        refusal = functools.partial(refuse, self.options, "load_weights")
        for module in model.modules():
            if hasattr(module, "load_weights"):
                replace(module, "load_weights", refusal)
        setattr(model, _ATTRIBUTE, self)
        return model

    def prepare(self, source: Source) -> bool:
        """Have the source's build at hand. Returns whether it differs from what is served."""
        self.discard()
        old = self.source
        if isinstance(old, Version) and isinstance(source, Version) and old.key == source.key:
            self.source = source
            return False
        lease = self._builds.lease(source)
        self._next = source, lease
        self._ranks.each(lambda: self._check_fits(source, lease))
        return True

    def discard(self) -> None:
        if self._next:
            self._next[1].close()
        self._next = None

    def _check_fits(self, source: Source, new: Lease) -> None:
        """CUDA graphs and compiled code keep the addresses, and the numbers, that they saw."""
        fixed, why = filling.description_of(new)["fixed"], None
        if not self._weights.mapping.fits(new.manifest):
            why = "its tensors are laid out differently"
        elif others := sorted({name for name, _ in self._fixed.items() ^ fixed.items()}):
            why = f"it has other values for {render.some(others, 4)}"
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
        self,
        worker: Any,
        weights_iterator: Any = None,
        weights_path: Any = None,
        *_: Any,
        **__: Any,
    ) -> None:
        """Move to the checkpoint, unless it is the same, as after a sleep of level 2."""
        if weights_iterator is not None:
            refuse(self.options, "reload_weights")
        model, old = worker.vllm_config.model_config, self._checkpoint
        wanted = (weights_path, None) if weights_path else (model.model, model.revision)
        new = self._builds.checkpoint(*wanted)
        if all(self._ranks.gather(new.path == old.path and new.stamp in (None, old.stamp))):
            return
        if self.options.follow or self.options.build:
            refuse(self.options, f"reload_weights of {new}")
        self.wake()
        try:
            self.prepare(new)
            self.commit()
        finally:
            self.discard()
        self._checkpoint, (model.model, model.revision) = new, wanted
        worker.reset_encoder_cache()
        worker.reset_mm_cache()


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
        replace(owner, "reload_weights", functools.partial(held.reload, worker))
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
