"""Calls run side by side, and an update waits until none is running.

An exception, such as KeyboardInterrupt, can come between any two steps of Python code. So no
Python code has to run for a call to release this lock.
"""

import _thread
import contextvars
import io
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType

from weighthost._common.locks import reentrant_lock
from weighthost._common.native import unpatched


class Entry(io.BytesIO):
    """One call or `hold()`. It ends with its `with` block, or when nothing refers to it.

    The base class provides an `__exit__` written in C, which no signal handler can interrupt.
    """

    thread = 0
    is_hold = False
    # What to call it in a message.
    name = "a call"
    # The id of a frame that owns this entry. The entry ends when that frame stops running.
    frame: int | None = None


# The holds that the current task or thread has begun, innermost last. Some may have ended.
_holds: contextvars.ContextVar[tuple[weakref.ref[Entry], ...]] = contextvars.ContextVar(
    "weighthost.holds", default=()
)


def give_to_this_task(hold: Entry) -> None:
    earlier = (each for each in _holds.get() if (entry := each()) and not entry.closed)
    _holds.set((*earlier, weakref.ref(hold)))


class ReadWriteLock:
    def __init__(self) -> None:
        self._entries: set[weakref.ref[Entry]] = set()
        self._gate = reentrant_lock()
        self._has_writer = False

    def after_fork(self) -> None:
        self._entries.intersection_update([*map(weakref.ref, self.of_this_thread())])
        self._gate = reentrant_lock()
        self._has_writer = False

    def enter(self, entry: Entry) -> None:
        """Waits for a writer, unless the writer is itself waiting for this thread or task."""
        entry.thread = threading.get_ident()
        reference = weakref.ref(entry, self._entries.discard)
        self._entries.add(reference)
        if self._has_writer:
            ours = (*self.of_this_thread(), self.hold_of_this_task())
            if all(each is None or each is entry for each in ours):
                self._entries.discard(reference)
                with self._gate:
                    self._entries.add(reference)

    def hold_of_this_task(self) -> Entry | None:
        for reference in reversed(_holds.get()):
            if (hold := reference()) and not hold.closed and reference in self._entries:
                return hold
        return None

    def running(self) -> list[Entry]:
        found = []
        for reference in self._entries.copy():
            entry = reference()
            if entry and not entry.closed and (not entry.frame or _is_running(entry)):
                found.append(entry)
            else:
                self._entries.discard(reference)
        return found

    def of_this_thread(self) -> list[Entry]:
        me = threading.get_ident()
        return [entry for entry in self.running() if entry.thread == me]

    @property
    def entered(self) -> bool:
        return bool(self.of_this_thread() or self.hold_of_this_task())

    def exclusively(self, work: Callable[[], None], timeout: float) -> bool:
        """Keep new entries out, and do `work` if the running ones end within `timeout`.

        One of them may be waiting for a thread that is being kept out, hence the limit.
        """
        end, pause = time.monotonic() + timeout, 0.0001
        with self._gate:
            self._has_writer = True
            try:
                # Twice, since an entry may let another in and then end during one look.
                while self.running() or self.running():
                    if time.monotonic() >= end:
                        return False
                    pause = min(2 * pause, 0.005)
                    time.sleep(pause)
                work()
                return True
            finally:
                self._has_writer = False


def _is_running(entry: Entry) -> bool:
    """A traceback keeps a frame, and so its entry, alive after the frame has ended."""
    is_greenlet = threading.get_ident is not unpatched(_thread, "get_ident")
    if is_greenlet and entry.thread != threading.get_ident():
        return True  # Its frames cannot be found from here.
    frame = sys._getframe(1) if is_greenlet else _top_frame(entry.thread)
    while frame is not None and id(frame) != entry.frame:
        frame = frame.f_back
    return frame is not None


def _top_frame(thread: int) -> FrameType | None:
    """A function of its own, since a frame that refers to itself would outlive its call."""
    return sys._current_frames().get(thread)
