"""The thread that puts an idle process to sleep, after a time or when the daemon asks."""

import atexit
import math
import numbers
import os
import threading
import time

from weighthost._gate import rules
from weighthost._model import attached_model
from weighthost._protocol import messages
from weighthost._sleep import process, ungated
from weighthost._weights import awake, mapping
from weighthost.errors import UsageError, WeightHostError


class Watch:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        # None while the process sleeps.
        self._turn: rules.Turn | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="weighthost-sleep", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopped.wait(rules.TICK_SECONDS):
            try:
                self._tick()
            except (WeightHostError, RuntimeError) as error:  # Or a module changed meanwhile.
                if self._turn:
                    self._turn.note_failure(time.monotonic())
                process.warn_once(str(error))

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _tick(self) -> None:
        attached_model.adopt_inherited()
        was_asleep = awake.wake is not None
        report, mappings = process.look(), mapping.in_use()
        if was_asleep and report and report.has_woken:  # A call has met the gate.
            process.wake(0)
        if was_asleep or not (report or mappings):
            self._turn = None
            return

        def activity() -> object:
            return awake.entries, None if report else ungated.activity()

        now, seen, calls = time.monotonic(), activity(), report.calls if report else None
        turn = self._turn = self._turn or rules.Turn(now, min(process.wake_seconds, 1.0))
        is_running = bool(awake.lock.running() or (report and report.is_running))
        is_used = turn.note(now, (seen, calls), is_running=is_running)
        leases = [each.lease for each in mappings if not process.why_stays(each)]
        for lease in leases:
            if is_used or not lease.has_sent(messages.MaySleep):
                lease.notify(messages.MaySleep())
        asked = [each.asked_to_sleep_at for each in leases]
        asked_at = max([*asked, report.asked_at if report else -math.inf])
        if turn.is_idle(now, self.seconds, asked_at):
            has_slept = process.fall_asleep(0, lambda: activity() == seen, calls)
        else:
            has_slept = turn.is_over(now, asked_at) and process.fall_asleep(rules.DRAIN_SECONDS)
        if has_slept:
            self._turn = None  # It may be awake again before the next tick.


_watch: Watch | None = None


def sleep_when_idle(seconds: float) -> None:
    """Sleep after `seconds` without a call, and sooner if the daemon needs the room.

    With `math.inf`, the process sleeps only when the daemon asks. Forked children do the same.
    """
    global _watch
    if isinstance(seconds, bool) or not (isinstance(seconds, numbers.Real) and seconds >= 0):
        raise UsageError(f"sleep_when_idle takes 0 seconds or more, not {seconds!r}")
    awake.expect_sleep()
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
