"""Following a name: when to ask for its current version, and what to do after each outcome.

A follower maps nothing and starts no CUDA. Its owner asks `has_offer` where an update could happen,
takes the fetch with `claim`, updates, and tells the outcome: `moved_to`, `postpone` or `fail`.
"""

import enum
import math
import time
from collections.abc import Callable

from weighthost import errors
from weighthost._common.locks import reentrant_lock
from weighthost._model.fetch import Choose, Fetch, lease_current
from weighthost._protocol import messages
from weighthost._rpc.connection import explain
from weighthost._rpc.lease import Lease

# How long calls wait for the daemon to hand over one new version, in all.
WAIT_SECONDS = 1.0

# After calls or holds have kept an update out for this long, the follower says so.
_STARVED_SECONDS = 1.0


class State(enum.Enum):
    SETTLED = enum.auto()  # on the current version, or has refused it; waits for news
    NOTIFIED = enum.auto()  # another version may be current, and nobody has asked for it yet
    FETCHING = enum.auto()  # has asked for it; the lease may have come
    UPDATING = enum.auto()  # one thread is moving to it, and the others go on with the old one
    BLOCKED = enum.auto()  # has its lease, but calls were in the way
    RETRYING = enum.auto()  # has failed, and asks again later


class Event(enum.Enum):
    NEWS = enum.auto()
    ASKED = enum.auto()
    CLAIMED = enum.auto()
    POSTPONED = enum.auto()
    FAILED = enum.auto()
    FINISHED = enum.auto()


TRANSITIONS = {
    **{(state, Event.NEWS): State.NOTIFIED for state in State},
    (State.UPDATING, Event.NEWS): State.UPDATING,  # The news counts once the update has ended.
    (State.NOTIFIED, Event.ASKED): State.FETCHING,
    (State.RETRYING, Event.ASKED): State.FETCHING,
    (State.FETCHING, Event.CLAIMED): State.UPDATING,
    (State.BLOCKED, Event.CLAIMED): State.UPDATING,
    (State.UPDATING, Event.POSTPONED): State.BLOCKED,
    (State.FETCHING, Event.FAILED): State.RETRYING,
    (State.UPDATING, Event.FAILED): State.RETRYING,
    (State.BLOCKED, Event.FAILED): State.RETRYING,
    # An update that the program has asked for may end in any state.
    **{(state, Event.FINISHED): State.SETTLED for state in State},
}

_WITH_FETCH = State.FETCHING, State.BLOCKED


class Follower:
    """Follows on from `lease`, which stays its owner's. `say` hears each reason to stay, once.

    Without a lease, or with one that sleeps, no news comes, and the owner calls `look_again`.
    A call may be interrupted at any step, so a state is entered only once its fields are set.
    """

    def __init__(
        self,
        lease: Lease | None,
        say: Callable[[Lease | None, str], None],
        choose: Choose = lease_current,
        wait_seconds: float = WAIT_SECONDS,
    ) -> None:
        self.lease = lease
        # Why the follower is behind, if it has said so since the last news.
        self.reason = ""
        self._say, self._choose, self._wait_seconds = say, choose, wait_seconds
        self._state = State.SETTLED
        self._fetch: Fetch | None = None
        # The value of `lease.replaced` that the state accounts for.
        self._news = 0
        self._wait_left = wait_seconds
        self._not_before, self._blocked_since = 0.0, math.inf
        self._lock = reentrant_lock()

    @property
    def state(self) -> State:
        lease = self.lease
        if lease and lease.replaced != self._news:
            return TRANSITIONS[self._state, Event.NEWS]
        return self._state

    def _on(self, event: Event) -> None:
        self._state = TRANSITIONS[self._state, event]

    @property
    def is_behind(self) -> bool:
        """Whether there is news that has been neither followed nor refused. Any thread may ask."""
        if lease := self.lease:
            lease.poll()  # The lease monitor may not have come round to it yet.
        return self.state is not State.SETTLED

    @property
    def is_due(self) -> bool:
        """Whether `has_offer` has anything to do now. Any thread may ask."""
        if not self.is_behind:
            return False
        state = self.state
        if state in (State.BLOCKED, State.RETRYING):
            return time.monotonic() >= self._not_before
        return state is not State.UPDATING

    def look_again(self) -> None:
        """Act as if the daemon had told of another version."""
        with self._lock:
            self._wait_left, self.reason = self._wait_seconds, ""
            self._on(Event.NEWS)

    def has_offer(self, most_seconds: float = math.inf) -> bool:
        """Fetch if that is due, wait a while for it, and return whether `claim` has a version."""
        fetch = self._due_fetch()
        if fetch is None:
            return False
        began = time.monotonic()
        is_done = fetch.job.wait(min(self._wait_left, most_seconds))
        with self._lock:
            if fetch is not self._fetch or self._state not in _WITH_FETCH:
                return False  # Another thread has dealt with it.
            self._wait_left -= time.monotonic() - began
            if not is_done:
                if self._wait_left <= 0 and not self.reason:
                    self.stay(
                        "the daemon has not handed over the current version within "
                        f"{self._wait_seconds:g} s; a later call will update"
                    )
            elif fetch.lease:
                return True
            elif fetch.error:
                self.fail(fetch, fetch.error)
            else:
                self.settle(fetch.news)
        return False

    def _due_fetch(self) -> Fetch | None:
        with self._lock:
            if self._fetch and self._fetch.is_outdated:
                self.look_again()
            if not self.is_due:
                return None
            if self.state is State.NOTIFIED:
                self.look_again()
            if self._state in (State.NOTIFIED, State.RETRYING):
                self._fetch = Fetch(self.lease, self._choose, instead_of=self._fetch)
                self._news = self._fetch.news
                self._on(Event.ASKED)
            return self._fetch

    def claim(self) -> Fetch | None:
        """The offered fetch, unless another thread has it. Its outcome must then be told."""
        with self._lock:
            fetch = self._fetch
            if self._state not in _WITH_FETCH or not (fetch and fetch.lease):
                return None
            self._fetch = None
            self._on(Event.CLAIMED)
            return fetch

    def moved_to(self, lease: Lease) -> None:
        """The owner is on `lease` now, whether by a claimed fetch or in any other way."""
        with self._lock:
            self.lease, self.reason = lease, ""
            self._finish(0)

    def postpone(self, fetch: Fetch, seconds: float, reason: str = "") -> None:
        """Calls were in the way. Offer `fetch` again after `seconds`, and say why if that lasts."""
        with self._lock:
            if fetch.old is not self.lease:
                return fetch.close()
            now = time.monotonic()
            self._blocked_since = min(self._blocked_since, now)
            if reason and now - self._blocked_since > _STARVED_SECONDS:
                self.stay(reason)
            self._fetch, self._not_before = fetch, now + seconds
            self._on(Event.POSTPONED)

    def fail(self, fetch: Fetch, error: Exception, retry_seconds: float = 1.0) -> None:
        """Refuse a version that does not fit. After any other error, ask again later."""
        with self._lock:
            if fetch.old is not self.lease:  # The update has failed after the move itself.
                self._say(fetch.old, str(error))
            elif isinstance(error, errors.MismatchError | errors.IncompatibleError):
                self.settle(fetch.news, refusal=str(error))
            else:
                # After an unload, there is no version to be behind.
                is_unloaded = isinstance(error, errors.ModelNotFoundError) and not error.lost
                if isinstance(error, errors.DaemonUnavailableError):
                    if fetch.successor:
                        self.stay("the daemon went away before it had handed over the new version")
                elif not is_unloaded:
                    self.stay(explain(error) if isinstance(error, OSError) else str(error))
                self._not_before, self._blocked_since = time.monotonic() + retry_seconds, math.inf
                self._on(Event.FAILED)
                self._fetch = None
        fetch.close()

    def settle(self, news: int, refusal: str = "") -> None:
        """Do no more about the news up to this value of `lease.replaced`."""
        with self._lock:
            if news != self._news or not refusal:
                self.reason = ""
            if refusal:
                self.stay(refusal)
            elif self.lease:
                self.lease.retract(messages.Behind)
            self._finish(news)

    def _finish(self, news: int) -> None:
        self._news, self._blocked_since = news, math.inf
        self._on(Event.FINISHED)
        self.close()

    def stay(self, reason: str) -> None:
        """Tell the owner and the daemon why this follower is behind, once for each reason."""
        if reason != self.reason:
            self._say(self.lease, reason)
            if self.lease:
                self.lease.notify(messages.Behind(reason))
            self.reason = reason

    def close(self) -> None:
        """Give up what has been fetched. The follower asks again if it is used further."""
        with self._lock:
            if self._state in _WITH_FETCH:
                self._not_before = 0.0
                self._on(Event.FAILED)
            fetch, self._fetch = self._fetch, None
        if fetch:
            fetch.close()

    def after_fork(self) -> None:
        """The parent's threads have gone, so start over from the lease's first news."""
        self._lock = reentrant_lock()
        if self._fetch:
            self._fetch.after_fork()
        self.reason = ""
        self._finish(0)
