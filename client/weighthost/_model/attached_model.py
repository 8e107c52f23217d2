"""A process's use of one name, from version to version. A Model and its bound modules share it."""

from __future__ import annotations

import collections
import contextlib
import functools
import time
import warnings
import weakref
from collections.abc import Callable, Iterator

from weighthost import errors
from weighthost._common import fork, render
from weighthost._common.background import Background, NoThreadError, uninterrupted
from weighthost._common.read_write_lock import Entry, give_to_this_task
from weighthost._common.torch import torch
from weighthost._eager import derived, hooks
from weighthost._eager.binding import Binding
from weighthost._model.callbacks import Callbacks
from weighthost._model.fetch import Fetch, lease_current
from weighthost._model.follower import WAIT_SECONDS, Follower, State
from weighthost._model.idle import Subject, subjects
from weighthost._model.mapped_version import MappedVersion
from weighthost._protocol import messages
from weighthost._rpc.lease import Lease
from weighthost._weights import awake, graphs, release
from weighthost._weights.devices import fork_error
from weighthost._weights.views import Weights

# How long an update first waits for running calls. It doubles, so long calls cannot starve it.
_DRAIN_SECONDS = 0.25


class AttachedModel(Subject):
    """With `pinned`, `refresh` needs a version's number. With `follows`, calls update the model."""

    def __init__(self, mapped: MappedVersion, *, pinned: bool, follows: bool) -> None:
        self.mapped, self._pinned = mapped, pinned
        # Why the model may no longer be used.
        self.refusal: str | None = None
        self.rebuilds = 0
        self._bindings: weakref.WeakSet[Binding] = weakref.WeakSet()
        self.callbacks = Callbacks()
        self._gpu = mapped.weights.gpu
        self._generation = fork.generation
        self._renewal: Background[None] | None = None
        self._drain_seconds, self._draining_since = _DRAIN_SECONDS, 0.0
        self._kept_for_compiled: list[object] = []
        # Warnings wait for a caller's thread, whose filters may turn them into errors.
        self._unsaid: collections.deque[str] = collections.deque()
        # A group's ranks are told of new versions too, but get an error in place of a warning.
        say = functools.partial(_say_stays, self._unsaid) if follows else lambda *_: None
        self.follower = Follower(self.lease, say)
        super().__init__(follows=follows)  # From here on, other threads can find it.
        self._follow_from_here()
        weakref.finalize(self, self.follower.close).atexit = False

    @property
    def lease(self) -> Lease:
        return self.mapped.weights.lease

    def _follow_from_here(self) -> None:
        self.follower.moved_to(self.lease)
        if self.lease.replaced:
            self.note_news()

    def note_news(self) -> None:
        """The daemon has told of another version."""
        if self.follows:
            self.idle.start()
        else:
            self.tell_why_behind("its group has not called refresh() since")

    def enter(self, entry: Entry, may_update: bool = True) -> MappedVersion:
        """The version to use. It stays mapped, and unchanged, until `entry` ends."""
        if self.refusal:
            raise errors.WeightHostError(self.refusal)
        awake.enter(entry)
        most_seconds = WAIT_SECONDS if self._generation == fork.generation else self._inherit()
        if self.follows:
            self.idle.interrupt()
            if may_update and self.follower.is_behind:
                self._follow(most_seconds)
                self.idle.interrupt()  # An idle update may have begun during that wait.
            if self._unsaid:
                self.give_warnings()
        self.lock.enter(entry)
        mapped = self.mapped
        if self._gpu is not None:
            mapped.weights.mapping.check()
            if self._is_capturing():
                for kept in self._memory():
                    release.keep_for_graph(kept, self._gpu)
        if entry.is_hold:
            give_to_this_task(entry)
            release.catch_up()
        if self.callbacks.are_owed:
            self.callbacks.run()
        return mapped

    def add_callback(self, callback: Callable[[], object]) -> None:
        self.callbacks.add(callback)
        if self.follows and self.follower.reason:  # It may now take the version that it refused.
            self.follower.look_again()
            self.idle.start()

    def run_callbacks(self) -> None:
        """Run them now if they are owed, rather than as the next call begins."""
        if self.callbacks.are_owed:
            with Entry() as entry:
                self.enter(entry, may_update=False)

    @contextlib.contextmanager
    def weights_to_bind(self) -> Iterator[tuple[Weights, dict[str, int]]]:
        """Hold one version for the block. Gives its weights, and each tensor's index by name."""
        with Entry() as hold:
            hold.is_hold = True
            mapped = self.enter(hold)
            # Tensors made in inference mode could not be written, or compiled with, outside it.
            with torch.inference_mode(False):
                yield mapped.weights, mapped.hosted()

    def add_module(self, module: torch.nn.Module, binding: Binding) -> None:
        """From now on, see the module's calls and update it. It keeps this object alive."""
        self._bindings.add(binding)
        hooks.guard(module, self, binding, may_update=binding.is_on_hosted or not self._pinned)
        binding.report()

    def give_warnings(self) -> None:
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            while self._unsaid:
                warnings.warn(self._unsaid.popleft(), errors.UpdateWarning, stacklevel=4)

    def _is_capturing(self) -> bool:
        return self._gpu is not None and torch.cuda.is_current_stream_capturing()

    def _memory(self) -> list[object]:
        return [self.mapped, *(binding.copies for binding in self._bindings)]

    def _inherit(self) -> float:
        """Make the model this forked child's own. Returns how much longer the call may wait."""
        if self._gpu is not None:
            raise fork_error(self.lease.model.name)
        began = time.monotonic()
        self._renewal = self._renewal or Background(self.lease.renew)
        self._renewal.wait(WAIT_SECONDS)
        self._generation = fork.generation
        return began + WAIT_SECONDS - time.monotonic()

    def update_asleep(self, fetch: Fetch) -> None:
        """Wake on a version that `can_swap` or `can_rebuild_asleep`. No call can be running."""
        self._rebuild_if_needed(fetch)
        self._commit(fetch)

    def note_awake(self) -> None:
        if self.follower.lease is not self.lease:
            self._follow_from_here()
            for binding in self._bindings:
                binding.report()

    def check_may_refresh(self) -> None:
        if self._generation != fork.generation:
            self._inherit()
        self.idle.interrupt()
        self.end_calls_around_caller()
        if self.lock.entered or self._is_capturing():
            raise errors.UsageError(
                "refresh() cannot be used inside hold(), a call or a graph's capture"
            )

    def fetch(self, version: int | None) -> Fetch:
        """For an update that the program has asked for, which may also go to older weights."""
        choose = functools.partial(lease_current, version=version, may_go_back=True)
        return Fetch(self.lease, choose)

    def refresh(self, version: int | None = None) -> bool:
        """Update, and return whether the lease has changed. The caller keeps the process awake."""
        self.check_may_refresh()
        if self._pinned and version is None:
            return False
        first = self.lease
        while True:
            with self.fetch(version) as fetch:
                if fetch.result() is None:
                    return self.lease is not first
                if self.update(fetch):  # If not, another thread has updated meanwhile.
                    return True

    def prepare(self, fetch: Fetch) -> None:
        """Raise now for whatever can be known to keep the model from the fetched version."""

        def check() -> None:
            assert fetch.lease is not None
            with self.updating:
                self._rebuild_if_needed(fetch)
                self._check_not_derived(fetch.lease)
                if fetch.rebuilt:
                    self._moves_to(fetch.rebuilt)

        if fetch.lease:
            uninterrupted(check)

    def update(self, fetch: Fetch) -> bool:
        """Wait for running calls, and update. Returns whether the fetched version was taken."""
        if fetch.lease is None:
            return False
        while not uninterrupted(lambda: self._try_update(fetch)):
            time.sleep(_DRAIN_SECONDS)
        return fetch.lease is None

    def _follow(self, most_seconds: float) -> None:
        """Update as a call or a hold begins. The caller goes on, whatever fails."""
        if self._is_capturing() or self._is_inside_call_or_own_hold():
            return
        has_other_holds = bool(self.lock.of_this_thread())
        try:
            if self.follower.has_offer(most_seconds):
                uninterrupted(functools.partial(self._take_offer, has_other_holds))
        except NoThreadError as error:
            self.follower.stay(str(error))

    def _is_inside_call_or_own_hold(self) -> bool:
        """If not, whatever this thread has entered is other coroutines' holds."""
        in_call = not all(each.is_hold for each in self.lock.of_this_thread())
        return in_call or self.lock.hold_of_this_task() is not None

    def _take_offer(self, has_other_holds: bool) -> None:
        follower = self.follower
        fetch = follower.claim()
        if fetch is None:
            return
        if has_other_holds:  # Those coroutines cannot leave their blocks while their thread waits.
            why = "coroutines' calls or holds always overlap; write `async with model.hold()`"
            return follower.postpone(fetch, 0, "" if self._draining_since else why)
        try:
            is_done = self._try_update(fetch)
        except Exception as error:
            return follower.fail(fetch, error)
        if is_done:
            fetch.close()
        else:
            why = "a call or a hold() is still running; a later call will update"
            follower.postpone(fetch, self._drain_seconds, why)

    async def let_holds_end(self) -> None:
        import asyncio

        with contextlib.suppress(RuntimeError):  # The event loop is not asyncio's.
            while self._should_wait_for_holds():  # noqa: ASYNC110
                await asyncio.sleep(0.002)

    def _should_wait_for_holds(self) -> bool:
        if not self.follows or self._generation != fork.generation:
            return False
        may_update = State.NOTIFIED, State.FETCHING, State.BLOCKED
        is_near = self.follower.is_behind and self.follower.state in may_update
        if not (is_near and self.lock.of_this_thread()):
            self._draining_since = 0.0
            return False
        if self._is_inside_call_or_own_hold():
            return False
        now = time.monotonic()
        self._draining_since = self._draining_since or now
        if now > self._draining_since + self._drain_seconds:
            # One of the blocks may be waiting for this one. Let blocks in for a while.
            self._draining_since = now + self._drain_seconds
            self._drain_seconds *= 2
        return now >= self._draining_since

    def can_swap(self, new: Lease) -> bool:
        """Whether `new` can take the same addresses. Raises if a bound module refuses it."""
        return self._modules_can_stay_on(new) and self.mapped.can_swap(new)

    def can_rebuild_asleep(self, new: Lease) -> bool:
        """Whether the model can move to `new` at new addresses, and never read its old version."""
        ours, theirs = (
            {(each.name, each.dtype, each.shape) for each in lease.manifest.tensors}
            for lease in (self.lease, new)
        )
        # The library that would make such views again needs the process to be awake.
        has_views = any(each.has_views for each in self._bindings)
        is_plain = ours <= theirs and not has_views and self._modules_can_stay_on(new)
        return is_plain and not self._may_be_in_a_graph() and not self._keeps_old_version()

    def _modules_can_stay_on(self, new: Lease) -> bool:
        for binding in self._bindings:
            binding.check_can_update(new)
        if self.lease.asleep:  # A sleeper must know beforehand on which version it will wake.
            self._check_not_derived(new)
        return all(binding.ties_hold(new.manifest.tensors) for binding in self._bindings)

    def _try_update(self, fetch: Fetch) -> bool:
        """Returns false if running calls were in the way. Must not be interrupted."""
        with self.updating:
            if fetch.lease is None or fetch.old is not self.lease:
                return True
            self._rebuild_if_needed(fetch)
            done = self.lock.exclusively(lambda: self._commit(fetch), self._drain_seconds)
            self._drain_seconds = _DRAIN_SECONDS if done else 2 * self._drain_seconds
            release.catch_up()
            return done

    def _rebuild_if_needed(self, fetch: Fetch) -> None:
        """The first step of each update, which runs on a new thread."""
        assert fetch.lease is not None
        if self._gpu is not None:  # torch would otherwise open a context on the first GPU.
            torch.cuda.set_device(self._gpu.index)
        if not self.can_swap(fetch.lease) and not fetch.rebuilt:
            self._check_may_rebuild(fetch.lease)
            fetch.rebuilt = self.mapped.rebuilt_on(fetch.lease)

    def _check_may_rebuild(self, new: Lease) -> None:
        """The program may drop what is in the way, so a follower tries again after this error."""
        if users := self._keeps_old_version():
            raise errors.UsageError(
                f"{new.model.name}@{new.model.version} needs new addresses, and {users} would go "
                "on with the old version; delete those, or make them anew in model.on_update"
            )

    def _keeps_old_version(self) -> str:
        if self.callbacks:
            return ""
        if self._may_be_in_a_graph():
            return "the program's CUDA graphs"
        return "the program's views of the weights" if self._has_views() else ""

    def _has_views(self) -> bool:
        states = (watch.state for watch in self.watches() if watch.state)
        tensors = [tensor for state in states for tensor in state.weights()]
        return self.mapped.has_views() or bool(derived.viewed(tensors))

    def _check_not_derived(self, new: Lease) -> None:
        """Refuse a version if something that was made from the weights would stay as it is."""
        if self.callbacks:
            return
        for watch in self.watches():
            if made := watch.made_from_weights():
                raise errors.MismatchError(
                    render.plain(
                        f"a bound module cannot move to {new.model.name}@{new.model.version}: "
                        f"{made}; make that anew in model.on_update, or restart the process"
                    )
                )

    def _commit(self, fetch: Fetch) -> None:
        """No call is running, so none can derive anything between the checks and the update."""
        old, new = self.lease, fetch.lease
        assert new is not None
        self._check_not_derived(new)
        if fetch.rebuilt:
            self._check_may_rebuild(new)
            self._replace(fetch.rebuilt)
            new.inherit_notices(old)
        else:
            self.mapped.weights.swap(new)
        fetch.take()
        self.callbacks.owe()
        self._follow_from_here()
        for binding in self._bindings:
            binding.catch_up()
        for watch in self.watches():
            watch.note_update()
        if self._bindings:
            self.mapped.weights.synchronize()  # The next call may come on another stream.

    def _moves_to(self, rebuilt: MappedVersion) -> list[Callable[[], None]]:
        """What gives each module its new views. Raises, and changes nothing, if one refuses."""
        return [each.prepare(rebuilt.weights, rebuilt.hosted()) for each in self._bindings]

    def _has_compiled_graphs(self) -> bool:
        """No hook sees a capture of compiled code, so any graph may be one of a compiled module."""
        is_compiled = any(each.is_compiled for each in self.watches())
        return is_compiled and graphs.may_read(self.mapped.weights.device)

    def _may_be_in_a_graph(self) -> bool:
        return self._has_compiled_graphs() or release.is_in_a_graph(self.mapped)

    def _replace(self, rebuilt: MappedVersion) -> None:
        """Put everything at new addresses."""
        memory = self._memory()
        moves = self._moves_to(rebuilt)
        rebuilt.weights.synchronize()
        for move in moves:
            move()
        if self._has_compiled_graphs():
            self._kept_for_compiled += memory
        self.mapped = rebuilt
        self.rebuilds += 1

    def is_behind(self) -> bool:
        return self.follower.is_behind

    def unseen_users(self) -> str:
        if release.is_in_a_graph(self.mapped):
            return "a CUDA graph"
        return "the program's views" if self._has_views() else ""

    def look_for_version(self) -> bool:
        return self.follower.has_offer(0) or self.follower.state is State.FETCHING

    def update_idle(self) -> None:
        if self.follower.has_offer(0):
            self._take_offer(has_other_holds=False)

    def after_fork(self) -> None:
        super().after_fork()
        self._renewal = None
        self.callbacks.after_fork()
        self.follower.after_fork()

    def tell_why_behind(self, reason: str) -> None:
        """For what is no fault of the program's, and so gives no warning."""
        if not self.follower.reason and self.follower.state is not State.RETRYING:
            self.lease.notify(messages.Behind(reason))


def _say_stays(unsaid: collections.deque[str], lease: Lease | None, reason: str) -> None:
    assert lease is not None
    unsaid.append(f"{lease.model.name} stays at version {lease.model.version}: {reason}")


def note_news(lease: Lease) -> None:
    """What a model's lease calls when the daemon tells it of another version."""
    for attached in everyone():
        if attached.lease is lease:
            attached.note_news()


def everyone() -> list[AttachedModel]:
    return [each for each in subjects if isinstance(each, AttachedModel)]


def adopt_inherited() -> None:
    """In a forked child, take the leases now, since the parent may leave its versions."""
    for attached in everyone():
        if attached._generation != fork.generation and attached._gpu is None:
            attached._inherit()
