"""A follower's states, with stand-ins for its leases and no daemon."""

import threading

import pytest

from processes import eventually
from weighthost import errors
from weighthost._model import follower as module
from weighthost._model.follower import TRANSITIONS, Event, Follower, State


class Lease:
    def __init__(self):
        self.replaced, self.successor, self.behind, self.closed = 0, 0, None, False

    def poll(self):
        return True

    def notify(self, notice):
        self.behind = notice.reason

    def retract(self, kind):
        self.behind = None

    def close(self):
        self.closed = True


class Story:
    """Each fetch gets the next of `answers`: a lease, None, an error, or an event to wait for."""

    def __init__(self, *answers, wait_seconds=30):
        self.answers, self.said, self.old = list(answers), [], Lease()
        self.follower = Follower(self.old, self._say, self._choose, wait_seconds)
        self.old.replaced += 1

    def _say(self, lease, reason):
        self.said.append(reason)

    def _choose(self, old, connect):
        answer = self.answers.pop(0)
        if isinstance(answer, threading.Event):
            answer.wait(30)
            answer = self.answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def claim(self):
        assert self.follower.has_offer()
        return self.follower.claim()


def test_news_and_a_finished_update_can_come_in_any_state():
    for state in State:
        assert (state, Event.NEWS) in TRANSITIONS
        assert TRANSITIONS[state, Event.FINISHED] is State.SETTLED
    assert set(TRANSITIONS.values()) == set(State)


def test_one_thread_gets_the_offer_and_moves_on():
    new = Lease()
    story = Story(new)
    follower = story.follower
    assert follower.state is State.NOTIFIED and follower.is_due
    fetch = story.claim()
    assert fetch.lease is new and follower.state is State.UPDATING
    assert not follower.has_offer() and follower.claim() is None
    fetch.take()
    follower.moved_to(new)
    assert not follower.is_behind and not new.closed and not story.said
    new.replaced += 1
    assert follower.state is State.NOTIFIED


def test_news_of_the_same_version_settles_and_retracts():
    story = Story(None)
    story.old.behind = "idle"
    assert not story.follower.has_offer()
    assert story.follower.state is State.SETTLED and story.old.behind is None


def test_a_version_that_does_not_fit_is_refused_until_the_next():
    first, second = Lease(), Lease()
    story = Story(first, second)
    story.follower.fail(story.claim(), errors.MismatchError("no fit"))
    assert first.closed and story.old.behind == "no fit" and not story.follower.is_due
    story.old.replaced += 1
    story.follower.fail(story.claim(), errors.MismatchError("no fit"))
    assert story.said == ["no fit"] * 2


def test_a_failure_is_retried_and_said_once():
    story = Story(Lease(), Lease(), Lease())
    for retry_seconds in (0, 0, 3600):
        story.follower.fail(story.claim(), errors.OutOfMemoryError("no room"), retry_seconds)
    assert story.follower.state is State.RETRYING and not story.follower.is_due
    assert story.said == ["no room"]
    story.old.replaced += 1
    assert story.follower.is_due


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (errors.DaemonUnavailableError("away"), []),
        (errors.ModelNotFoundError("net is lost, say the words"), []),
        (errors.ModelNotFoundError("gone for good", lost=True), ["gone for good"]),
    ],
)
def test_only_a_version_that_exists_is_a_reason_to_be_behind(error, said):
    story = Story(error)
    assert not story.follower.has_offer()
    assert (story.follower.state, story.said) == (State.RETRYING, said)


def test_a_postponed_offer_is_kept_and_explained_once_that_lasts(monkeypatch):
    story = Story(Lease())
    monkeypatch.setattr(module, "_STARVED_SECONDS", 3600)
    fetch = story.claim()
    story.follower.postpone(fetch, 0, "busy")
    assert story.follower.state is State.BLOCKED and not story.said
    monkeypatch.setattr(module, "_STARVED_SECONDS", -1)
    assert story.claim() is fetch
    story.follower.postpone(fetch, 3600, "busy")
    assert story.said == ["busy"] and not story.follower.is_due


@pytest.mark.parametrize("told", ["old", "offered"])
def test_news_during_an_update_replaces_the_offer_afterwards(told):
    first, second = Lease(), Lease()
    story = Story(first, second)
    fetch = story.claim()
    (story.old if told == "old" else first).replaced += 1
    assert story.follower.state is State.UPDATING and not story.follower.is_due
    story.follower.postpone(fetch, 3600)
    assert story.claim().lease is second and first.closed


def test_calls_wait_for_a_slow_daemon_only_once():
    answered, new = threading.Event(), Lease()
    story = Story(answered, new, wait_seconds=0.01)
    for _ in range(10_000):  # With a wait for each, the test would time out.
        assert not story.follower.has_offer()
    assert story.follower.state is State.FETCHING
    assert len(story.said) == 1 and "has not handed over" in story.said[0]
    answered.set()
    eventually(story.follower.has_offer)


def test_an_update_by_other_means_ends_the_one_under_way():
    offered, other = Lease(), Lease()
    story = Story(offered)
    fetch = story.claim()
    story.follower.moved_to(other)
    story.follower.postpone(fetch, 0)
    assert offered.closed and story.follower.state is State.SETTLED


def test_a_closed_offer_is_fetched_again():
    first, second = Lease(), Lease()
    story = Story(first, second)
    assert story.follower.has_offer()
    story.follower.close()
    assert first.closed and story.claim().lease is second


def test_without_a_lease_the_owner_says_when_to_look():
    new = Lease()
    follower = Follower(None, print, lambda old, connect: new)
    assert not follower.is_due
    follower.look_again()
    assert follower.has_offer() and follower.claim().lease is new
