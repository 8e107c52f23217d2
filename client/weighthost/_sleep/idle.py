"""The thread that puts an idle process to sleep, after a time or when the daemon asks."""

import atexit
import numbers
import os
import sys
import threading
import time

from weighthost._eager import hooks
from weighthost._model import attached_model
from weighthost._protocol import messages
from weighthost._share import aliased
from weighthost._sleep import process
from weighthost._sleep.context import open_gpus
from weighthost._weights import awake, mapping
from weighthost.errors import UsageError, WeightHostError

# How often the thread looks. The daemon's request is met after one such period without use.
_TICK_SECONDS = 0.1

# With weights on the CPU, a process whose threads compute for this much of a tick may be reading
# them, as in a backward pass.
_BUSY_SHARE = 0.2


class Watch:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._activity: object = None
        self._used_at = time.monotonic()
        self._not_before = self._computed = 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="weighthost-sleep", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            self._tick()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _tick(self) -> None:
        attached_model.adopt_inherited()
        now = time.monotonic()
        before, self._computed = self._computed, time.process_time() - time.thread_time()
        sleepers = [each for each in mapping.in_use() if each.keeps_addresses]
        leases = [each.lease for each in sleepers]
        if awake.wake is not None or not leases:
            self._activity = None
            return
        activity = _activity()
        is_busy = self._computed - before > _BUSY_SHARE * _TICK_SECONDS
        may_read = is_busy and any(each.gpu is None for each in sleepers)
        used = activity != self._activity or awake.lock.running() or may_read
        for lease in leases:
            if used or not lease.has_sent(messages.MaySleep):
                lease.notify(messages.MaySleep())
        if used:
            self._activity, self._used_at = activity, now
            return
        # The daemon waits about 10 s for a client that it has asked.
        asked = any(now - lease.asked_to_sleep_at < 10 for lease in leases)
        if now >= self._not_before and (asked or now - self._used_at >= self.seconds):
            try:
                aliased.check_no_views()
                process.fall_asleep(0, lambda: _activity() == activity)
            except (WeightHostError, RuntimeError) as error:  # Or a module changed meanwhile.
                self._not_before = now + 5
                process.warn_once(str(error))


def _activity() -> object:
    """Changes with each call, and with nearly all other work of torch's on a GPU."""
    torch = sys.modules.get("torch")
    statistics = (torch.cuda.memory_stats_as_nested_dict(g.index) for g in open_gpus() if torch)
    return awake.entries, [each["allocation"]["all"]["allocated"] for each in statistics]


_watch: Watch | None = None


def sleep_when_idle(seconds: float) -> None:
    """Sleep after `seconds` without a call, and sooner if the daemon needs the room.

    With `math.inf`, the process sleeps only when the daemon asks. Forked children do the same.
    """
    global _watch
    if isinstance(seconds, bool) or not (isinstance(seconds, numbers.Real) and seconds >= 0):
        raise UsageError(f"sleep_when_idle takes 0 seconds or more, not {seconds!r}")
    hooks.watch_all_submodules()
    _watch = _watch or Watch(seconds)
    _watch.seconds = seconds


@atexit.register
def _stop() -> None:
    if _watch:
        _watch.stop()


def _after_fork() -> None:
    global _watch
    _watch = _watch and Watch(_watch.seconds)


os.register_at_fork(after_in_child=_after_fork)
