"""A process's use of one name, from version to version. A Model and its bound modules share it."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Sequence
from types import FrameType

from weighthost import errors
from weighthost._common import fork, render
from weighthost._common.background import Background, uninterrupted
from weighthost._common.read_write_lock import Entry, ReadWriteLock
from weighthost._common.torch import torch
from weighthost._model.bound_modules import BoundModules
from weighthost._model.fetch import Fetch
from weighthost._model.follower import WAIT_SECONDS, Follower, warn
from weighthost._model.mapped_version import MappedVersion
from weighthost._model.overtaking import Overtaken
from weighthost._protocol import messages
from weighthost._rpc import lease_monitor
from weighthost._rpc.lease import Lease
from weighthost._runner.options import Options
from weighthost._segments.cuda import Gpu
from weighthost._weights import awake, release
from weighthost._weights.devices import fork_error

# How long an update first waits for running calls. It doubles, so long calls cannot starve it.
_DRAIN_SECONDS = 0.25

# After calls or holds have kept an update out for this long, the follower says so or works around.
_STARVED_SECONDS = 1.0

# After this long without a call, a follower tells the daemon why it is behind.
_IDLE_SECONDS = 2.0


class AttachedModel:
    def __init__(
        self,
        lease: Lease,
        gpu: Gpu | None,
        options: Options,
        private: Sequence[str],
        pinned: bool,
        in_group: bool = False,
    ) -> None:
        self.mapped = MappedVersion(lease, gpu, options, private)
        # A group's ranks are told of new versions too, but only move together.
        self.follows = lease.follow and not in_group
        # Why the model may no longer be used.
        self.refusal: str | None = None
        self.rebuilds = 0
        self.modules = BoundModules(self.mapped)
        self.lock = ReadWriteLock()
        # By the id of its frame: each running call of a bound module.
        self.calls: dict[int, object] = {}
        # Whether the library has seen a call or a hold since a module was last bound.
        self.called = False
        self._gpu, self._options, self._private, self._pinned = gpu, options, private, pinned
        self._updating = threading.Lock()
        self._generation = fork.generation
        self._renewal: Background[None] | None = None
        self._drain_seconds, self._draining_since = _DRAIN_SECONDS, 0.0
        self._kept_for_compiled: list[object] = []
        self._unsaid: collections.deque[str] = collections.deque()
        self._overtaken = Overtaken(self.lock, self.modules)
        self._called_outside_holds = False
        # In a list, since the finalizer must find the latest without referring to this object.
        self._followers: list[Follower] = []
        self._start_following(lease)
        weakref.finalize(self, _close_all, self._followers).atexit = False
        _all.add(weakref.ref(self, _all.discard))

    @property
    def lease(self) -> Lease:
        return self.mapped.weights.lease

    def _start_following(self, lease: Lease) -> None:
        self._followers[:] = [Follower(lease, self._unsaid)]
        check = functools.partial(_check_idle, weakref.ref(self))
        lease.on_replaced = functools.partial(lease_monitor.call_later, _IDLE_SECONDS, check)
        if lease.replaced:
            lease.on_replaced()

    def enter(self, entry: Entry) -> MappedVersion:
        """The version to use. It stays mapped, and unchanged, until `entry` ends."""
        if self.refusal:
            raise errors.WeightHostError(self.refusal)
        self.called = True
        awake.enter(entry)
        most_seconds = WAIT_SECONDS if self._generation == fork.generation else self._adopt()
        if self.follows:
            self.lease.poll()  # The lease monitor may not have come round to it yet.
            if self._followers[0].is_stale:
                self._follow(entry, most_seconds)
            if self._unsaid:
                warn(self._unsaid)
        self.lock.enter(entry)
        mapped = self._enter_overtaken(entry) if self._overtaken.is_in_use else self.mapped
        if self._gpu is not None:
            mapped.weights.check()
            if self._is_capturing():
                for kept in self._memory(mapped):
                    release.keep_for_graph(kept, self._gpu)
        return mapped

    def begin_call(self, frame: FrameType) -> None:
        """Enter for as long as `frame` runs."""
        entry = Entry()
        entry.frame = id(frame)
        # The frame alone refers to the entry, so the entry goes when the frame does.
        frame.f_locals[f"<weighthost {id(self)}>"] = entry
        try:
            self.enter(entry)
        except BaseException:
            entry.close()
            raise
        forget = functools.partial(self.calls.pop, entry.frame)
        self.calls[entry.frame] = weakref.ref(entry, forget)

    def note_compiled(self) -> None:
        """torch.compile is tracing a bound module, so the hooks will not see these calls."""
        if self.follows and not self.lock.entered:
            self._unsaid.append(
                f"{self.lease.model.name} cannot update inside this compiled code; compile the "
                "bound module itself with torch.compile(module), or call inside model.hold()"
            )
            warn(self._unsaid)

    def _is_capturing(self) -> bool:
        return self._gpu is not None and torch.cuda.is_current_stream_capturing()

    def _memory(self, mapped: MappedVersion) -> list[object]:
        return [mapped, *(binding.copies for binding in self.modules.bindings)]

    def _adopt(self) -> float:
        """Make the model this forked child's own. Returns how much longer the call may wait."""
        if self._gpu is not None:
            raise fork_error(self.lease.model.name)
        began = time.monotonic()
        self._renewal = self._renewal or Background(self.lease.renew)
        self._renewal.wait(WAIT_SECONDS)
        self._generation = fork.generation
        return began + WAIT_SECONDS - time.monotonic()

    def _after_fork(self) -> None:
        self.lock.after_fork()
        self._updating, self._renewal = threading.Lock(), None
        if fetch := self._followers[0].fetch:
            fetch.after_fork()
        self._followers[:] = [Follower(self.lease, self._unsaid)]

    def stop_fetching(self) -> None:
        self._followers[0].close()

    def update_asleep(self, fetch: Fetch) -> None:
        """Wake on a version that `can_swap` or `can_rebuild_asleep`. No call can be running."""
        assert fetch.lease is not None
        self.modules.use_device()
        self._rebuild_if_needed(fetch, fetch.lease)
        self._commit(fetch, fetch.lease)

    def note_awake(self) -> None:
        if self._followers[0].lease is not self.lease:
            self._start_following(self.lease)
            for binding in self.modules.bindings:
                binding.report()

    def refresh(self, version: int | None = None) -> bool:
        """The caller keeps the process awake."""
        self.check_may_refresh()
        if self._pinned and version is None:
            return False
        first = self.lease
        while True:
            with contextlib.closing(Fetch(self.lease, asked=True, version=version)) as fetch:
                fetch.job.result()
                if fetch.lease is None:
                    return self.lease is not first
                if self.update(fetch):  # Or another thread has updated meanwhile.
                    return True

    def give_warnings(self) -> None:
        warn(self._unsaid)

    def check_may_refresh(self) -> None:
        if self._generation != fork.generation:
            self._adopt()
        if self.lock.entered or self._is_capturing():
            raise errors.UsageError(
                "refresh() cannot be used inside hold(), a call or a graph's capture"
            )

    @property
    def has_news(self) -> bool:
        """Whether the daemon has told of another version, since the last `settle`."""
        self.lease.poll()
        return self._followers[0].is_stale

    def settle(self, replaced: int, behind: str | None = None) -> None:
        self._followers[0].settle(replaced)
        if behind:
            self.lease.notify(messages.Behind(behind))
        else:
            self.lease.retract(messages.Behind)

    def prepare(self, fetch: Fetch) -> None:
        """Raise now for whatever can be known to keep the model from the fetched version."""

        def check() -> None:
            self.modules.use_device()
            with self._updating:
                if fetch.lease:
                    self._rebuild_if_needed(fetch, fetch.lease)
                if fetch.rebuilt:
                    self.modules.check_fit(fetch.rebuilt)

        uninterrupted(check)

    def update(self, fetch: Fetch) -> bool:
        """Wait for running calls, and update. Returns whether the fetched version was taken."""
        if fetch.lease is None:
            return False
        while not uninterrupted(functools.partial(self._update, fetch)):
            time.sleep(_DRAIN_SECONDS)
        return fetch.lease is None

    def _follow(self, entry: Entry, most_seconds: float) -> None:
        ours = self.lock.of_this_thread()
        if self._is_capturing() or not all(each.is_hold for each in ours):
            return
        if self.lock.hold_of_this_task() is not None:
            return
        follower = self._followers[0]
        if follower.blocked_since is None:
            self._called_outside_holds = False
        elif not entry.is_hold and not ours:
            self._called_outside_holds = True
        # Other coroutines' holds on this thread cannot end while this one waits.
        follower.follow(self._overtake if ours else self._update_or_defer, most_seconds)

    def should_wait_for_holds(self) -> bool:
        """Whether an `async with` block should let other coroutines' blocks end, for an update."""
        if not self.follows or self._generation != fork.generation:
            return False
        self.lease.poll()
        follower, now = self._followers[0], time.monotonic()
        ours = self.lock.of_this_thread()
        if not (follower.is_stale and ours and (follower.fetch or follower.has_not_tried)):
            self._draining_since = 0.0
            return False
        if self.lock.hold_of_this_task() is not None or not all(each.is_hold for each in ours):
            return False
        self._draining_since = self._draining_since or now
        if now > self._draining_since + self._drain_seconds:
            # One of the blocks may be waiting for this one. Let blocks in for a while.
            self._draining_since = now + self._drain_seconds
            self._drain_seconds *= 2
        return now >= self._draining_since

    def _is_starved(self) -> bool:
        since = self._followers[0].blocked_since
        return since is not None and time.monotonic() - since > _STARVED_SECONDS

    def _update_or_defer(self, fetch: Fetch) -> bool:
        if self._update(fetch):
            return True
        follower = self._followers[0]
        follower.not_before = time.monotonic() + self._drain_seconds
        if self._is_starved():
            follower.stay("a call or a hold() is still running; a later call will update")
        return False

    def _overtake(self, fetch: Fetch) -> bool:
        """Update at new addresses, and leave the holds that are open on the old version."""
        if not self._is_starved() or self._draining_since:
            return False
        # A call on another thread may be working for any of the holds.
        if self._called_outside_holds or self._may_be_in_a_graph():
            self._followers[0].stay(
                "coroutines' hold() blocks always overlap; write `async with model.hold()`"
            )
            return False
        return self._update(fetch, overtake=True)

    def can_swap(self, new: Lease) -> bool:
        """Whether `new` can take the same addresses. Raises if a bound module refuses it."""
        model_name = self._options.model_name
        return self.modules.can_stay_on(new) and self.mapped.can_swap(new, model_name)

    def can_rebuild_asleep(self, new: Lease) -> bool:
        """Whether the model can move to `new` at new addresses, and never read its old version."""
        ours, theirs = (
            {(each.name, each.dtype, each.shape) for each in lease.manifest.tensors}
            for lease in (self.lease, new)
        )
        # The library that would make such views again needs the process to be awake.
        has_views = any(each.has_views for each in self.modules.bindings)
        is_plain = ours <= theirs and not has_views and self.modules.can_stay_on(new)
        return is_plain and not self._may_be_in_a_graph()

    def _update(self, fetch: Fetch, *, overtake: bool = False) -> bool:
        """Returns false if running calls were in the way. Must not be interrupted."""
        self.modules.use_device()
        with self._updating:
            if fetch.old is not self.lease or (new := fetch.lease) is None:
                return True
            self._rebuild_if_needed(fetch, new, overtake=overtake)
            commit = functools.partial(self._commit, fetch, new)
            done = self.lock.exclusively(commit, self._drain_seconds, holds=not overtake)
            self._drain_seconds = _DRAIN_SECONDS if done else 2 * self._drain_seconds
            release.catch_up()
            return done

    def _rebuild_if_needed(self, fetch: Fetch, new: Lease, *, overtake: bool = False) -> None:
        if not ((self.can_swap(new) and not overtake) or fetch.rebuilt):
            fetch.rebuilt = MappedVersion(new, self._gpu, self._options, self._private)
            if self.mapped.is_callable and not fetch.rebuilt.is_callable:
                raise errors.MismatchError(
                    f"{new.model.name}@{new.model.version} is weights without code"
                )

    def _commit(self, fetch: Fetch, new: Lease) -> None:
        old, follower = self.lease, self._followers[0]
        if rebuilt := fetch.rebuilt:
            self._replace(rebuilt)
        else:
            self.modules.show(self.mapped)
            self.mapped.weights.swap_in_place(new)
        fetch.take()
        new.inherit_notices(old)
        self._start_following(new)
        follower.close()
        if not rebuilt:
            old.close()
        self.modules.catch_up()
        if added := [name for each in self.modules.bindings for name in each.take_added()]:
            self._unsaid.append(
                f"{new.model.name} has updated, but not {render.some(added, 4)}, which the module "
                "got after it was bound; if those were made from its weights, bind it afresh"
            )

    def _may_be_in_a_graph(self) -> bool:
        return self.modules.may_have_graphs or release.is_in_a_graph(self.mapped)

    def _replace(self, rebuilt: MappedVersion) -> None:
        """Put everything at new addresses."""
        old, memory, in_graph = self.mapped, self._memory(self.mapped), self._may_be_in_a_graph()
        name, version, _ = self.lease.model
        self.modules.rebind(rebuilt)
        if self.modules.may_have_graphs:
            self._kept_for_compiled += memory
        self.mapped = rebuilt
        self.rebuilds += 1
        if in_graph:
            self._unsaid.append(
                f"{name} has moved to new addresses, so CUDA graphs captured before still run "
                f"version {version}, and keep its memory; capture them again"
            )
        if holds := [entry for entry in self.lock.running() if entry.is_hold]:
            self._overtaken.add(holds, old)
            self._unsaid.append(
                f"{name} has moved to new addresses, since coroutines' hold() blocks always "
                f"overlap. Calls in the open blocks, and earlier views, keep version {version}; "
                "write `async with model.hold()` to update in place"
            )

    def held(self) -> MappedVersion:
        """The version that the current task's calls get."""
        return self._overtaken.held() or self.mapped

    def _enter_overtaken(self, entry: Entry) -> MappedVersion:
        while (mapped := self._overtaken.enter(entry, self.mapped)) is None:
            self.lock.enter(entry)
        return mapped


def _check_idle(reference: weakref.ref[AttachedModel]) -> None:
    if (attached := reference()) is None or not attached._followers[0].has_not_tried:
        return
    if attached.lease.asleep:
        return
    if not attached.follows:
        return attached.lease.notify(messages.Behind("its group has not called refresh() since"))
    name, version, _ = attached.lease.model
    reason = "it has begun no call or hold() since the version changed"
    attached.lease.notify(messages.Behind(reason))
    if attached.modules.bindings and not attached.called and not attached.lease.orphaned:
        attached._unsaid.append(
            f"{name} stays at version {version}: no call of its bound module has been seen. If "
            "the program uses the weights in another way, do that inside model.hold()"
        )
        warn(attached._unsaid)


def _close_all(followers: list[Follower]) -> None:
    for follower in followers:
        follower.close()


# Unlike a WeakSet, this can be copied while another thread adds to it.
_all: set[weakref.ref[AttachedModel]] = set()


def everyone() -> list[AttachedModel]:
    return [attached for each in _all.copy() if (attached := each())]


def adopt_inherited() -> None:
    """In a forked child, take the leases now, since the parent may leave its versions."""
    for attached in everyone():
        if attached._generation != fork.generation and attached._gpu is None:
            attached._adopt()


def _after_fork() -> None:
    for attached in everyone():
        attached._after_fork()


os.register_at_fork(after_in_child=_after_fork)
