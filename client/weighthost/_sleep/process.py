"""Putting the whole process to sleep, and waking it. Both run on threads of their own."""

from __future__ import annotations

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
from weighthost._common.background import Background, uninterrupted
from weighthost._common.read_write_lock import Entry
from weighthost._eager import hooks
from weighthost._model import attached_model
from weighthost._model.attached_model import AttachedModel
from weighthost._model.fetch import Connect, Fetch, lease_current
from weighthost._protocol import messages
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc.connection import Connection, explain
from weighthost._rpc.deadline import PASSING, Deadline
from weighthost._rpc.lease import Lease
from weighthost._segments.cuda import Gpu
from weighthost._sleep import blocked, dormant, tripwires
from weighthost._sleep.context import Context, open_gpus
from weighthost._weights import awake, mapping, release
from weighthost._weights.mapping import Mapping

# How long a call waits for room, and for the daemon, before it raises.
_WAKE_SECONDS = 30.0

_context = Context()
_changing = threading.Lock()
# Marks the threads that put the process to sleep or wake it, which no tripwire may stop.
_changer = threading.local()


def sleep() -> None:
    """Unmap this process's models, and move its CUDA context to host memory.

    >>> weighthost.sleep()
    >>> model(x)  # Wakes the process.

    Other threads' calls finish first. The next call or `hold()` wakes the process, with every
    tensor at its old address. Call `wake` before any other use of the weights or of the GPU.
    """
    if awake.lock.entered:
        raise errors.UsageError("sleep() cannot be used inside hold() or a call")
    seconds = 0.25  # For running calls to end. It doubles, so that long calls cannot starve it.
    while not uninterrupted(functools.partial(fall_asleep, seconds)):
        seconds *= 2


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
    gpus = open_gpus()
    sleepers = [each for each in mapping.in_use() if each.keeps_addresses]
    for each in sleepers:
        _check_can_return(each)
    awake.wake = wake
    if gpus:
        tripwires.install(_on_trip)
        time.sleep(0.01)  # For a thread that has just passed a tripwire's place to queue its work.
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
        warn_once(f"this process's CUDA context stays on the GPU while it sleeps: {why}")


def _check_can_return(sleeper: Mapping) -> None:
    lease, deadline = sleeper.lease, Deadline(1.0)  # Calls wait meanwhile, so this is short.
    try:
        with Connection(lease.socket, deadline) as connection:
            if lease.orphaned:
                raise errors.ModelNotFoundError("the daemon no longer knows this version")
            lease.digest = _look_up(connection, lease, deadline).digest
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
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _on_trip() -> None:
    if not getattr(_changer, "here", False):  # Such as an update during the waking.
        with awake.stay_awake():
            pass


def _be_awake() -> None:
    dormant.remove()
    tripwires.remove()
    awake.wake = None


def wake(timeout: float = _WAKE_SECONDS) -> None:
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
            for attached in attached_model.everyone():
                attached.note_awake()
            for each in mapping.in_use():
                each.lease.notify(messages.Woke(time.monotonic() - began))
            _be_awake()


def _try_to_wake(deadline: Deadline) -> None:
    followers = {a.lease: a for a in attached_model.everyone() if a.follows}
    with contextlib.ExitStack() as owned:
        returns = [
            _Return(each, followers.get(each.lease), deadline)
            for each in mapping.in_use()
            if each.asleep
        ]
        del followers
        # While a context is restored, the driver allocates for nobody else. So the loader gets a
        # moment to make its segments first. Its copy then runs beside the restore.
        head_start = Deadline(0.04 if awake.context_is_suspended else 0)
        for each in returns:
            owned.enter_context(each.fetch).job.wait(head_start.left())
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


def _restore_beside(returns: list[_Return], deadline: Deadline) -> None:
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


def _look_up(connection: Connection, lease: Lease, deadline: Deadline) -> ModelInfo:
    """The daemon's report on the lease's replica. Raises if nobody could attach that again."""
    name, version, gpu_uuid = lease.model
    request = messages.Find(name, False, version, shards=True)
    for replica in connection.request(request, messages.Models, deadline=deadline).models:
        if replica.gpu_uuid == gpu_uuid:
            return replica
    raise errors.ModelNotFoundError(f"{name}@{version} is no longer on {gpu_uuid or 'the CPU'}")


class _Return:
    """`fetch` takes a new lease, and needs no CUDA. `finish` then maps the weights.

    `follower` is the attached model, if that follows and is on this mapping.
    """

    def __init__(
        self, mapping: Mapping, follower: AttachedModel | None, deadline: Deadline
    ) -> None:
        self.mapping, self._follower, self._deadline = mapping, follower, deadline
        self._is_newer = False
        self.fetch = Fetch(mapping.lease, self._choose)

    def _choose(self, old: Lease, connect: Connect) -> Lease:
        """A version that needs other addresses is left to the next update, unless ours is lost."""
        follower = self._follower
        if follower and (new := self._lease_newer(old, connect, follower.can_swap)):
            return new
        try:
            return self._lease_same(old, connect(old.socket, self._deadline))
        except errors.ModelNotFoundError as error:
            if follower and (new := self._lease_newer(old, connect, follower.can_rebuild_asleep)):
                return new
            raise errors.ModelNotFoundError(
                f"{old.model.name}@{old.model.version} was lost while this process slept "
                f"({error}); drop that model with its modules and views and load it again, "
                "or restart the process"
            ) from None

    def _lease_newer(
        self, old: Lease, connect: Connect, will_do: Callable[[Lease], bool]
    ) -> Lease | None:
        with contextlib.ExitStack() as undo:
            try:
                new = lease_current(old, connect)
                if new and will_do(undo.enter_context(new)):
                    self._is_newer = True
                    undo.pop_all()
                    return new
            except PASSING:
                raise
            except errors.WeightHostError:
                pass  # The follower will meet the same error once it is awake, and warn.
        return None

    def _lease_same(self, old: Lease, connection: Connection) -> Lease:
        digest = _look_up(connection, old, self._deadline).digest
        new = Lease(connection, old.model, old.label, old.follow, old, self._deadline)
        # A daemon that has lost its state may have given the number to other weights.
        is_same = new.lineage == old.lineage or (digest and digest == old.digest)
        if is_same and self.mapping.fits(new.manifest):
            return new
        new.close()
        what = "another layout" if is_same else "other weights"
        raise errors.ModelNotFoundError(f"the daemon has {what} under that number")

    def wait(self) -> None:
        """Wait for the fetch to end, whether with a lease or with an error."""
        # Even at the deadline, the daemon gets a second to hand the weights over.
        if not self.fetch.job.wait(max(self._deadline.left(), 1.0)):
            name = self.mapping.lease.model.name
            raise errors.WaitTimeoutError(f"{name} is not back on its device")

    def finish(self) -> None:
        if self._follower and self._is_newer:
            self._follower.update_asleep(self.fetch)
        elif self.fetch.lease:
            self.mapping.wake(self.fetch.lease)
            self.fetch.take()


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
