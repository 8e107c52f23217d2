"""Putting the whole process to sleep, and waking it. Both run on threads of their own."""

import atexit
import collections
import contextlib
import functools
import gc
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable

from weighthost import errors
from weighthost._common.background import Background
from weighthost._eager import hooks
from weighthost._model import attached_model
from weighthost._protocol import messages
from weighthost._rpc.connection import Connection, explain
from weighthost._rpc.deadline import PASSING, Deadline
from weighthost._segments.cuda import Gpu
from weighthost._sleep import blocked, dormant, tripwires
from weighthost._sleep.context import Context, open_gpus
from weighthost._sleep.returns import Return, look_up
from weighthost._weights import awake, mapping, release
from weighthost._weights.mapping import Mapping

# How long a call waits for room, and for the daemon, before it raises.
WAKE_SECONDS = 30.0

_RETRY_SECONDS = 0.1

# Calls wait while the daemon is asked whether a version can come back, so this is short.
_CHECK_SECONDS = 1.0

# For a thread that passed a tripwire's place just before it was set, to queue its work.
_SETTLE_SECONDS = 0.01

# While a context is restored, the driver allocates for nobody else. So the loader gets this long
# to make its segments first. Its copy then runs beside the restore.
_HEAD_START_SECONDS = 0.04

_context = Context()
_changing = threading.Lock()
# Marks the threads that put the process to sleep or wake it, which no tripwire may stop.
_changer = threading.local()


def fall_asleep(drain_seconds: float, is_idle: Callable[[], bool] = lambda: True) -> bool:
    """Returns false if calls did not end within `drain_seconds`, or `is_idle` then said no."""
    _changer.here = True
    with _changing:
        if awake.wake is None:
            hooks.watch_all_submodules()
            awake.lock.exclusively(functools.partial(_sleep, is_idle), drain_seconds)
        return awake.wake is not None


def _sleep(is_idle: Callable[[], bool]) -> None:
    for attached in attached_model.everyone():
        attached.follower.close()
    release.catch_up()
    gpus, mappings = open_gpus(), mapping.in_use()
    sleepers = [each for each in mappings if each.keeps_addresses]
    for each in sleepers:
        _check_can_return(each)
    awake.wake = wake
    if gpus:
        tripwires.install(_on_trip)
        time.sleep(_SETTLE_SECONDS)
    try:
        dormant.install(_on_trip)
        if not is_idle():
            return _be_awake()
        for gpu in gpus:
            gpu.synchronize()
        for each in sleepers:
            each.sleep()  # Before the context goes, so that the daemon can use the room meanwhile.
    except BaseException as error:
        if not any(each.asleep for each in sleepers):
            _be_awake()
        if isinstance(error, OSError) and not isinstance(error, errors.WeightHostError):
            raise errors.WeightHostError(f"cannot sleep: {explain(error)}") from error
        raise
    if gpus and (why := _suspend_context(gpus)):
        for each in sleepers:
            each.lease.sleep(f"its CUDA context stays on the GPU: {why}")
        _warn_once(f"this process's CUDA context stays on the GPU while it sleeps: {why}")


def _check_can_return(sleeper: Mapping) -> None:
    lease, deadline = sleeper.lease, Deadline(_CHECK_SECONDS)
    try:
        with Connection(lease.socket, deadline) as connection:
            if lease.orphaned:
                raise errors.ModelNotFoundError("the daemon no longer knows this version")
            lease.digest = look_up(connection, lease, deadline).digest
    except errors.WeightHostError as error:
        raise type(error)(
            f"this process stays awake, since it could not get {lease.model.name}@"
            f"{lease.model.version} back: {error}"
        ) from None


def _suspend_context(gpus: list[Gpu]) -> str | None:
    if staying := [each for each in mapping.in_use() if each.gpu and not each.asleep]:
        name = staying[0].lease.model.name
        return f"{name} is on ipc handles, which cannot sleep; load it with --handles vmm"
    _restore_at_exit()
    blocked.watch(_on_trip)
    return _context.suspend(gpus)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _on_trip() -> None:
    if getattr(_changer, "here", False):  # Such as an update during the waking.
        return
    with awake.stay_awake():
        pass


def _be_awake() -> None:
    dormant.remove()
    tripwires.remove()
    awake.wake = None


def wake(seconds: float = WAKE_SECONDS) -> None:
    """The caller has entered `awake.lock`. If the caller is interrupted, the waking goes on."""
    Background(functools.partial(_wake, Deadline(seconds), time.monotonic())).result()


def _wake(deadline: Deadline, began: float) -> None:
    _changer.here = True
    attempt = functools.partial(_try_to_wake, deadline)
    gave_up = (
        f"this process could not wake within {deadline.seconds:g} s, and sleeps on; try again later"
    )
    with _changing:
        while awake.wake is not None:
            try:
                deadline.retry(attempt, on=PASSING, pause=_RETRY_SECONDS, gave_up=gave_up)
            except OSError as error:
                if isinstance(error, errors.WeightHostError):
                    raise
                raise errors.WeightHostError(f"cannot wake: {explain(error)}") from error
            if any(each.asleep for each in mapping.in_use()):
                # A follower has left a lost version. The next try raises if views of it are alive.
                gc.collect()
                continue
            for attached in attached_model.everyone():
                attached.note_awake()
            for each in mapping.in_use():
                each.lease.notify(messages.Woke(time.monotonic() - began))
            _be_awake()


def _try_to_wake(deadline: Deadline) -> None:
    followers = {a.lease: a for a in attached_model.everyone() if a.follows}
    with contextlib.ExitStack() as owned:
        returns = [
            owned.enter_context(Return(each, followers.get(each.lease), deadline))
            for each in mapping.in_use()
            if each.asleep
        ]
        del followers
        head_start = Deadline(_HEAD_START_SECONDS if awake.context_is_suspended else 0)
        for each in returns:
            each.fetch.job.wait(head_start.left())
        if awake.context_is_suspended:
            _restore_beside(returns, deadline)
        release.catch_up()  # Frees the models that were closed during the sleep.
        wanted = [each for each in returns if each.mapping in mapping.in_use()]
        try:
            for each in wanted:
                each.wait()
                each.fetch.result()
        except errors.WeightHostError as error:
            is_last_try = deadline.passed or not isinstance(error, PASSING)
            if is_last_try and (gpus := open_gpus()):
                _suspend_context(gpus)
            raise
        for each in wanted:
            each.finish()


def _restore_beside(returns: list[Return], deadline: Deadline) -> None:
    """Restore the context while the daemon brings the weights back, if there is room for both."""
    arriving = collections.Counter[str]()
    for each in returns:
        if gpu := each.mapping.gpu:
            arriving[gpu.uuid] += sum(s.size for s in each.mapping.lease.manifest.segments)
    if not _context.has_room_beside(arriving):
        for each in returns:
            each.wait()
    sockets = (each.mapping.lease.socket for each in returns)
    with _context.room(next(sockets, None), deadline):
        _context.restore()


@functools.cache
def _restore_at_exit() -> None:
    """CUDA's clean-up would block for ever on a suspended context."""

    def restore() -> None:
        with _changing:
            tripwires.remove()
            try:
                if awake.context_is_suspended:
                    with _context.room(None, Deadline(0)):
                        _context.restore()
            except (errors.WeightHostError, OSError):
                for stream in (sys.stdout, sys.stderr):
                    with contextlib.suppress(Exception):
                        stream.flush()
                os._exit(1 if hasattr(sys, "last_value") else 0)

    atexit.register(restore)


def _after_fork() -> None:
    global _changing
    _changing = threading.Lock()
    _context.helper.leave_to_parent()
    _context.sizes, awake.context_is_suspended = {}, False
    tripwires.remove()


os.register_at_fork(after_in_child=_after_fork)
