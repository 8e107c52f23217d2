"""Moving an engine to a name's new versions: between steps, and on all ranks at once."""

from __future__ import annotations

import functools
import math
import time
import weakref
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreRequestType

from weighthost import errors
from weighthost._common.patches import patch
from weighthost._model.fetch import Connect, Fetch, refuse_to_go_back
from weighthost._model.follower import Follower, State
from weighthost._protocol import messages
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc import lease_monitor
from weighthost._rpc.deadline import PASSING, Deadline
from weighthost._rpc.lease import Lease
from weighthost.integrations._vllm import sources, worker
from weighthost.integrations._vllm.builds import log
from weighthost.integrations._vllm.options import Options
from weighthost.integrations._vllm.sources import Source, Version

# How soon an idle engine notices a new version.
_TICK_SECONDS = 0.1

# The engine serves nothing while it waits for the daemon, or converts a version.
_WAIT_SECONDS, _RETRY_SECONDS = 1.0, 5.0


class Following:
    """Takes the place of some of the core's methods, and runs on the core's own thread.

    Its lease on the followed name maps nothing. The workers lease that version's build.
    """

    def __init__(self, core: Any, options: Options, source: Source) -> None:
        assert options.follow is not None
        self._core, self._options, self._name = core, options, options.follow
        self._asleep = False
        # Unparking takes as long as it takes.
        self._follower = follower = Follower(None, self._say, self._choose, wait_seconds=math.inf)
        follower.look_again()
        if isinstance(source, Version):
            core.set_weight_version(str(source))
            # From now on the daemon counts the engine as a follower.
            if follower.has_offer() and (fetch := follower.claim()) and fetch.lease:
                if Version.of(fetch.lease) == source:
                    self._accept(fetch)
                else:
                    follower.postpone(fetch, 0)
        patch(core, "step", self._step)
        patch(core, "step_with_batch_queue", self._step)
        patch(core, "add_request", self._add_request)
        patch(core, "shutdown", self._shutdown)
        if hasattr(core, "input_queue"):  # The core has a process and a loop of its own.
            patch(core, "_handle_client_request", self._handle)
            _tick(weakref.ref(self))

    def _choose(self, old: Lease | None, connect: Connect) -> Lease | None:
        """A lease on the current version, unless `old` is one."""

        def other_replicas() -> list[ModelInfo]:
            replicas = sources.current(connection, self._name, deadline)
            if not replicas:
                self._follower.reason = ""  # The daemon answers, and there is nothing to be behind.
                raise errors.ModelNotFoundError(f"{self._name} has no version yet")
            if old is None:
                return replicas
            if old.model.version == replicas[0].version and not (old.orphaned or old.asleep):
                return []
            refuse_to_go_back(old, replicas[0])
            return replicas

        deadline = Deadline(_WAIT_SECONDS)
        try:
            connection = connect(self._options.socket, deadline)
            return Lease.current(connection, other_replicas, None, follow=True)
        except errors.DaemonUnavailableError as error:  # A follower would not tell the log of that.
            raise errors.WeightHostError(str(error)) from None

    def _say(self, lease: Lease | None, reason: str) -> None:
        log.warning("weighthost: the engine does not update from %s: %s", self._name, reason)

    def sleep(self, level: int = 1) -> None:
        self._asleep = True
        self._follower.close()
        if lease := self._follower.lease:
            lease.sleep()
            if lease.model.gpu_uuid:
                worker.park(self._options, self._name)
        self._follower.look_again()  # No news reaches a lease that sleeps.

    def wake_up(self, tags: list[str] | None = None) -> None:
        if tags is None or "weights" in tags:
            self._asleep = False

    def _shutdown(self, shutdown: Callable[[], None]) -> None:
        self._asleep = True
        self._follower.close()
        if self._follower.lease:
            self._follower.lease.close()
        shutdown()

    def _is_due(self) -> bool:
        return not (self._asleep or self._core.model_executor.is_sleeping) and self._follower.is_due

    def _add_request(self, add: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # No news of a name's first version comes, and a request that follows it is to get it.
        if self._follower.lease is None and not self._follower.reason:
            self._follower.look_again()
        return add(*args, **kwargs)

    def _handle(self, handle: Callable[..., Any], kind: Any, request: Any) -> None:
        handle(kind, request)
        if kind == EngineCoreRequestType.WAKEUP and not self._core.has_work() and self._has_offer():
            self._update()

    def _step(self, step: Callable[[], Any]) -> Any:
        core = self._core
        if self._has_offer():
            if core.batch_queue:
                # Steps are under way. Collect one, and schedule no other.
                state = core.scheduler.pause_state
                core.scheduler.set_pause_state(PauseState.PAUSED_ALL)
                try:
                    return step()
                finally:
                    core.scheduler.set_pause_state(state)
            self._update()
        return step()

    def _has_offer(self) -> bool:
        if not self._is_due():
            return False
        follower = self._follower
        # The engine waits for what is new, and goes on serving while it tries again.
        is_retry = follower.reason and follower.state is not State.NOTIFIED
        return follower.has_offer(0 if is_retry else math.inf)

    def _update(self) -> None:
        core, fetch, began = self._core, self._follower.claim(), time.monotonic()
        assert fetch and fetch.lease
        version = Version.of(fetch.lease)
        try:
            is_new = core.collective_rpc("weighthost_prepare", args=(version,))[0]
            if is_new:
                self._reset_caches()
                core.collective_rpc("weighthost_commit")
        except errors.WeightHostError as error:
            core.collective_rpc("weighthost_discard")
            self._stay(fetch, error)
            return
        self._accept(fetch)
        core.set_weight_version(str(version))
        if is_new:
            log.info("weighthost: updated to %s in %.2f s", version, time.monotonic() - began)

    def _accept(self, fetch: Fetch) -> None:
        old, new = self._follower.lease, fetch.lease
        assert new is not None
        fetch.take()
        new.notify(messages.Usage(0))  # So the daemon does not expect a like layout of the next.
        self._follower.moved_to(new)
        if old:
            old.close()

    def _stay(self, fetch: Fetch, error: errors.WeightHostError) -> None:
        """Try again after an error that may pass. After any other, wait for the next version."""
        follower = self._follower
        if isinstance(error, (*PASSING, errors.ModelNotFoundError)):
            follower.stay(str(error))
            follower.fail(fetch, error, _RETRY_SECONDS)
        elif follower.lease is None or follower.lease.asleep:
            self._accept(fetch)  # Only a lease that is awake is told of the next version.
            follower.settle(0, refusal=str(error))
        else:
            follower.settle(fetch.news, refusal=str(error))
            fetch.close()

    def _reset_caches(self) -> None:
        """Running requests keep their tokens, and compute their keys and values again."""
        try:
            is_reset = self._core.reset_prefix_cache(True, reset_connector=True)
        except RuntimeError:  # Blocks are on their way to or from another engine.
            is_reset = False
        if not is_reset:
            raise errors.WaitTimeoutError("vLLM cannot reset its prefix cache yet")
        self._core.scheduler.reset_encoder_cache()
        self._core.model_executor.reset_encoder_cache()


def _tick(reference: weakref.ref[Following]) -> None:
    """An idle core waits for its queue."""
    if (following := reference()) is None:
        return
    if following._core.input_queue.empty() and following._is_due():
        following._core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))
    lease_monitor.call_later(_TICK_SECONDS, functools.partial(_tick, reference))
