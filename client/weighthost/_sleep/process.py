"""Putting the whole process to sleep, and waking it. Both run on threads of their own."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import os
import threading
import time
import warnings
from collections.abc import Callable

from weighthost import errors
from weighthost._common.background import Background, NoThreadError, uninterrupted
from weighthost._common.read_write_lock import Entry
from weighthost._gate import environment, rules
from weighthost._gate.claim import Claim
from weighthost._gate.requests import Report
from weighthost._model import attached_model
from weighthost._protocol import messages
from weighthost._rpc import lease as leases
from weighthost._rpc import presence
from weighthost._rpc.connection import Connection, explain
from weighthost._rpc.deadline import PASSING, Deadline
from weighthost._segments import cuda
from weighthost._sleep import gated, ungated
from weighthost._sleep.returns import Return
from weighthost._weights import awake, mapping, release
from weighthost._weights.mapping import Mapping

# Held while the process falls asleep or wakes, and for every request to the supervisor.
_changing = threading.Lock()
# Marks the threads that put the process to sleep or wake it, which no tripwire may stop.
_changer = threading.local()

# How long the last wake took.
wake_seconds = 0.0


def sleep() -> None:
    """Give back this process's weights on GPUs and, behind the gate, its CUDA context.

    >>> weighthost.sleep()
    >>> model(x)  # Wakes the process.

    Other threads' calls finish first. The next use of the weights wakes the process, with every
    tensor at its old address. Only `weightctl run --sleep-after` starts a process behind the gate.
    """
    if awake.lock.entered:
        raise errors.UsageError("sleep() cannot be used inside hold() or a call")
    awake.expect_sleep()
    if (report := uninterrupted(look)) and report.has_woken:
        wake()
    seconds = 0.25  # For running calls to end. It doubles, so that long calls cannot starve it.
    while not uninterrupted(functools.partial(fall_asleep, seconds)):
        seconds *= 2
        time.sleep(rules.TICK_SECONDS)
    if (report := uninterrupted(look)) and report.note:  # The context has gone by then.
        warn_once(f"this process sleeps, but {report.note}")


def look() -> Report | None:
    """What the supervisor sees, if there is one."""
    with _changing:
        if supervisor := gated.supervisor():
            asleep = {gated.key_of(each) for each in mapping.in_use() if each.asleep}
            report: Report = supervisor.ask("look", presence.identity(), asleep)
            return report
        return None


def fall_asleep(
    drain_seconds: float, is_idle: Callable[[], bool] = lambda: True, calls: int | None = None
) -> bool:
    """Returns false if calls did not end within `drain_seconds`, or `is_idle` then said no.

    With `calls`, also if the gate's count is no longer that.
    """
    _changer.here = True
    with _changing:
        if awake.wake is None:
            awake.lock.exclusively(functools.partial(_sleep, is_idle, calls), drain_seconds)
        return awake.wake is not None


def why_stays(held: Mapping) -> str:
    """Why these weights stay mapped while the process sleeps, if they do."""
    name = held.lease.model.name
    if not held.keeps_addresses:
        return f"{name} is on ipc handles, which cannot sleep; load it with --handles vmm"
    if not held.leaving():
        return f"{name} stays mapped: it is in host memory, or the process has written it"
    return ""


def _sleep(is_idle: Callable[[], bool], calls: int | None) -> None:
    release.catch_up()
    with mapping.held() as mappings:
        reasons = {each: why_stays(each) for each in mappings}
        supervisor, stays = gated.supervisor(), ""
        if not supervisor:
            for each in mappings:
                if not reasons[each] and (readers := ungated.unseen_readers(each)):
                    name = each.lease.model.name
                    reasons[each] = f"{name} stays mapped for {readers}; {ungated.ADVICE}"
                    warn_once(reasons[each])
            if gated.uses_cuda():
                advice = environment.why_no_gate() or ungated.ADVICE
                stays = f"its CUDA context stays on the GPU, since it has no gate: {advice}"
                warn_once(f"this process sleeps, but {stays}")
        leaving = [each for each in mappings if not reasons[each]]
        for attached in attached_model.everyone():
            if supervisor or attached.mapped.weights.mapping in leaving:
                attached.follower.close()
        going = list(filter(_may_let_go, leaving))
        with release.lock:
            awake.wake, awake.has_given_back = wake, bool(supervisor or leaving)
        has_slept = False
        try:
            if supervisor:
                has_slept = is_idle() and _sleep_gated(leaving, going, calls)
            else:
                has_slept = _sleep_ungated(leaving, is_idle)
        except OSError as error:
            if isinstance(error, errors.WeightHostError):
                raise
            raise errors.WeightHostError(f"cannot sleep: {explain(error)}") from error
        finally:
            if not (has_slept or any(each.asleep for each in leaving)):
                _be_awake()
        if has_slept:
            for each, why in reasons.items():
                each.lease.notify(messages.Rests(True, each in leaving, why or stays))
            for each in going:
                each.lease.sleep(stays)


def _sleep_gated(leaving: list[Mapping], going: list[Mapping], calls: int | None) -> bool:
    supervisor = gated.supervisor()
    assert supervisor is not None
    weights = {gated.key_of(m): gated.described(m, keeps_memory=m not in going) for m in leaving}
    if not supervisor.ask("sleep", weights, cuda.sharing_calls, calls):
        return False
    for each in leaving:
        each.note_unmapped(each.leaving())
    return True


def _sleep_ungated(leaving: list[Mapping], is_idle: Callable[[], bool]) -> bool:
    if leaving:
        ungated.watch(_on_use)
    if not is_idle():
        return False
    for each in leaving:
        each.unmap(each.leaving())
    return True


def _may_let_go(sleeper: Mapping) -> bool:
    """Whether the daemon has asked for these weights' room, and could give them back later."""
    lease, deadline = sleeper.lease, Deadline(1.0)  # Calls wait meanwhile, so this is short.
    if lease.orphaned or time.monotonic() - lease.asked_to_sleep_at > rules.ASKED_SECONDS:
        return False
    try:
        with Connection(lease.socket, deadline) as connection:
            lease.digest = Claim.of(lease).look_up(connection, deadline)
    except (errors.WeightHostError, OSError):
        return False
    return True


def _let_go(mappings: list[Mapping]) -> None:
    """Give up the memory of the sleeping weights that the daemon has asked for."""
    supervisor = gated.supervisor()
    for each in mappings:
        if each.asleep and not each.lease.asleep and _may_let_go(each):
            claim = Claim.of(each.lease)
            if not supervisor or supervisor.ask("let_go", gated.key_of(each), claim):
                each.lease.sleep()


def _on_asked() -> None:
    def let_go() -> None:
        with _changing, mapping.held() as mappings:
            _let_go(mappings)

    with contextlib.suppress(NoThreadError):
        Background(let_go).wait(0)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _on_use() -> None:
    if not getattr(_changer, "here", False):  # Such as an update during the waking.
        with awake.stay_awake():
            pass


def _be_awake() -> None:
    ungated.stop_watching()
    awake.wake, awake.has_given_back = None, False


def wake(timeout: float = rules.WAKE_SECONDS) -> None:
    """Bring back the models and the CUDA context, if this process sleeps.

    Waits up to `timeout` seconds for room and for the daemon. After an error the process
    sleeps on, and may try again.
    """
    deadline = Deadline(timeout)
    if timeout is None:
        raise errors.UsageError("wake needs a timeout; to wait without end, pass math.inf")
    with Entry() as entry:
        awake.lock.enter(entry)
        awake.entries += 1
        if awake.wake:
            # If the caller is interrupted, the waking goes on.
            Background(functools.partial(_wake, deadline, time.monotonic())).result()


def _wake(deadline: Deadline, began: float) -> None:
    global wake_seconds
    _changer.here = True
    attempt = functools.partial(_try_to_wake, deadline)
    gave_up = (
        f"this process could not wake within {deadline.seconds:g} s, and sleeps on; try again later"
    )
    with _changing:
        while awake.wake is not None:
            try:
                deadline.retry(attempt, on=PASSING, pause=0.1, gave_up=gave_up)
            except OSError as error:
                if isinstance(error, errors.WeightHostError):
                    raise
                raise errors.WeightHostError(f"cannot wake: {explain(error)}") from error
            if any(each.asleep for each in mapping.in_use()):
                # A follower has left a lost version. The next try raises if views of it are alive.
                gc.collect()
                continue
            if supervisor := gated.supervisor():  # It may now end the leases that it took.
                supervisor.ask("look", presence.identity(), set())
            for attached in attached_model.everyone():
                attached.note_awake()
            wake_seconds = time.monotonic() - began
            for each in mapping.in_use():
                each.lease.asked_to_sleep_at = -math.inf
                each.lease.notify(messages.Rests(False))
                each.lease.notify(messages.Woke(wake_seconds))
            _be_awake()
    release.catch_up()  # Frees the models that were closed during the sleep.


def _try_to_wake(deadline: Deadline) -> None:
    with mapping.held() as mappings, contextlib.ExitStack() as owned:
        _let_go(mappings)  # Or two processes that both want to wake could keep each other out.
        followers = {a.lease: a for a in attached_model.everyone() if a.follows}
        sleepers = [each for each in mappings if each.asleep]
        kept = [each for each in sleepers if not each.lease.asleep]
        returns = [Return(m, followers.get(m.lease), deadline) for m in sleepers if m not in kept]
        del followers
        for each in returns:
            owned.enter_context(each.fetch).job.wait(0)
        if supervisor := gated.supervisor():
            claims: dict[int, Claim | None] = dict.fromkeys(map(gated.key_of, kept))
            for each in returns:
                claim = each.newer_claim()
                if not each.needs_new_addresses:
                    claims[gated.key_of(each.mapping)] = claim
            shown = supervisor.ask("wake", claims, min(deadline.left(), rules.WAKE_SECONDS))
            for sleeper in sleepers:
                for region in sleeper.leaving():
                    region.shows = shown.get(gated.key_of(sleeper), 0)
        for each in returns:
            each.wait()
        for sleeper in kept:
            sleeper.show(sleeper.lease)
        for each in returns:
            each.finish()


def _after_fork() -> None:
    global _changing
    _changing = threading.Lock()


leases.on_asked_to_sleep.append(_on_asked)
os.register_at_fork(after_in_child=_after_fork)
