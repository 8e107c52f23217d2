"""Updating a follower that makes no calls, at a moment when nothing can be using its weights.

That no call runs is not enough, since a program may use a parameter directly. So a tripwire is set
on the tensors, and must stay untouched for a while, before and after which no thread is computing.
It stays set during the update, and makes any use wait. What could pass a tripwire unseen, such as a
view, keeps the follower where it is. The daemon is then told why.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import weakref
from pathlib import Path

from weighthost._common.background import Background, NoThreadError
from weighthost._common.living import Living
from weighthost._common.locks import reentrant_lock
from weighthost._common.read_write_lock import Entry
from weighthost._eager import hooks
from weighthost._eager.outermost import Callee
from weighthost._eager.tripwire import Tripwire
from weighthost._weights import awake

# How long the weights must be left alone. Uses that lie closer together may be one computation.
QUIET_SECONDS = 1.0

_NEXT_CALL = "; it updates at its next call or hold()"


class Subject(Callee):
    """What can be updated, at a call or while it is idle. Every update holds `updating`."""

    def __init__(self, *, follows: bool) -> None:
        super().__init__(follows=follows)
        self.updating = reentrant_lock()
        self.idle = IdleUpdates(self)
        subjects.add(self)

    def watches(self) -> list[hooks.Watch]:
        return hooks.watches_of(self)

    def after_fork(self) -> None:
        self.updating = reentrant_lock()
        self.lock.after_fork()
        self.idle.after_fork()

    def is_behind(self) -> bool:
        raise NotImplementedError

    def tell_why_behind(self, reason: str) -> None:
        raise NotImplementedError

    def unseen_users(self) -> str:
        """What else can read the weights without passing a hook or a tripwire, if anything."""
        return ""

    def look_for_version(self) -> bool:
        """Whether a version to update to is at hand or on its way. Does not wait."""
        return True

    def update_idle(self) -> None:
        raise NotImplementedError

    def run_callbacks(self) -> None:
        """Run what the program wants done after an update. Other threads may use the weights."""


subjects = Living[Subject]()


class IdleUpdates:
    """Has a thread for as long as the subject is behind. Does not keep the subject alive."""

    def __init__(self, subject: Subject) -> None:
        self._subject = weakref.ref(subject)
        self._wire: Tripwire | None = None
        self._thread: Background[None] | None = None
        self._thread_id = 0
        self._was_used = False
        self._starting = reentrant_lock()

    def start(self) -> None:
        """The subject may have fallen behind."""
        with self._starting, contextlib.suppress(NoThreadError):  # Its calls still update it.
            if self._thread is None:
                thread = Background(self._run)
                thread.wait(0)
                self._thread = thread

    def interrupt(self) -> None:
        """The weights are about to be used. Waits for an idle update that has begun."""
        self._was_used = True
        if self._wire:
            subject = self._subject()
            with subject.updating if subject else contextlib.nullcontext():
                self._remove_wire()

    def after_fork(self) -> None:
        self._thread, self._starting = None, reentrant_lock()
        self._remove_wire()

    def _remove_wire(self) -> None:
        if wire := self._wire:
            wire.remove()
            self._wire = None

    def _run(self) -> None:
        self._thread_id = threading.get_ident()
        while self._goes_on():
            self._was_used = False
            self._pause()
            with _turn:
                try:
                    self._look()
                except Exception:  # Such as a module that changes meanwhile. It is not idle.
                    self.interrupt()

    def _pause(self) -> None:
        time.sleep(QUIET_SECONDS)

    def _goes_on(self) -> bool:
        subject = self._subject()
        if subject is not None and subject.is_behind():
            return True
        self.interrupt()
        with self._starting:
            self._thread = None
        if subject is not None and subject.is_behind():  # News came while this thread still ran.
            self.start()
        return False

    def _look(self) -> None:
        subject = self._subject()
        if subject is None:
            return
        with Entry() as entry:
            awake.lock.enter(entry)  # This neither wakes the process nor counts as its activity.
            if awake.has_given_back or not subject.is_behind():
                return
            if reason := self._obstacle(subject):
                self.interrupt()
                return subject.tell_why_behind(reason)
            with subject.updating:
                if self._was_used or not subject.look_for_version():
                    return self._remove_wire()
                if self._wire is None:
                    return self._set_wire(subject)
                subject.update_idle()
                self._remove_wire()
        subject.run_callbacks()  # After an error, the next call runs them again, and gets it.

    def _obstacle(self, subject: Subject) -> str:
        if running := subject.lock.running():
            return f"{running[0].name} is still running"
        if self._was_used:
            return f"the program uses the weights outside any call{_NEXT_CALL}"
        is_frozen = any(watch.is_frozen for watch in subject.watches())
        users = "frozen code" if is_frozen else subject.unseen_users()
        if users:
            return f"{users} may be using the weights unseen{_NEXT_CALL}"
        if subject.watches() and is_computing():
            return f"the process is computing, perhaps on the weights{_NEXT_CALL}"
        return ""

    def _set_wire(self, subject: Subject) -> None:
        def on_trip() -> None:
            if threading.get_ident() != self._thread_id:
                self.interrupt()

        states = (watch.state for watch in subject.watches() if watch.state)
        self._wire = Tripwire([root for state in states for root in state.roots()], on_trip)
        if not self._wire.is_complete:
            self._remove_wire()
            subject.tell_why_behind(f"uses of its tensor subclasses cannot be seen{_NEXT_CALL}")


def is_computing() -> bool:
    """Whether other threads are always at work. An operator may have begun before the tripwire."""
    for _ in range(5):
        if not any(map(_is_at_work, os.listdir("/proc/self/task"))):
            return False
        time.sleep(0.01)
    return True


def _is_at_work(thread: str) -> bool:
    if int(thread) == threading.get_native_id():
        return False
    try:
        status = Path("/proc/self/task", thread, "stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):  # It has ended.
        return False
    return status.rpartition(b")")[2].split()[0] in (b"R", b"D")


# Python's exit takes this for good. It would otherwise end a thread in the middle of torch's code.
_turn = threading.Lock()
atexit.register(lambda: _turn.acquire(timeout=10))


def _after_fork() -> None:
    global _turn
    _turn = threading.Lock()
    for subject in subjects:
        subject.after_fork()


os.register_at_fork(after_in_child=_after_fork)
