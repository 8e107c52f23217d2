"""The one thread that listens on this process's leases, and renews them after a restart."""

import _thread
import atexit
import gc
import os
import select
import time
import traceback
import weakref
from collections.abc import Callable

from weighthost._common.locks import reentrant_lock
from weighthost._common.native import unpatched

Listener = Callable[[], None]

_COLLECTION_SECONDS = 5.0


class _Monitor:
    def __init__(self) -> None:
        self.listeners: dict[int, Listener] = {}
        # Any thread may add to this list. Only the monitor's thread takes from it.
        self.planned: list[tuple[float, Listener]] = []
        self.bell = os.eventfd(0)
        unpatched(_thread, "start_new_thread")(self._run, ())

    def _run(self) -> None:
        while True:
            try:
                self._step()
            except Exception:  # Such as a warning that is an error. The other leases need us.
                traceback.print_exc()

    def _step(self) -> None:
        moments = [moment for moment, _ in self.planned]
        wait = 1000 * max(0.0, min(moments) - time.monotonic()) if moments else None
        poller = unpatched(select, "poll")()
        for fd in (self.bell, *self.listeners.copy()):
            poller.register(fd, select.POLLIN)
        for fd, _ in poller.poll(wait):
            if fd == self.bell:
                os.eventfd_read(self.bell)
            elif listener := self.listeners.get(fd):
                listener()
        for moment, action in self.planned.copy():
            if moment <= time.monotonic():
                self.planned.remove((moment, action))
                action()


_monitor: _Monitor | None = None
# Reentrant, since a finalizer may close a lease at any point of any thread.
_starting = reentrant_lock()


def running() -> _Monitor:
    global _monitor
    with _starting:
        _monitor = _monitor or _Monitor()
        return _monitor


def listen(fd: int, listener: Listener) -> None:
    """Call `listener` whenever there may be something to read."""
    monitor = running()
    monitor.listeners[fd] = listener
    os.eventfd_write(monitor.bell, 1)


def forget(fd: int) -> None:
    if _monitor and _monitor.listeners.pop(fd, None):
        os.eventfd_write(_monitor.bell, 1)  # A socket stays open for as long as it is polled.


def call_later(seconds: float, action: Listener) -> None:
    monitor = running()
    monitor.planned.append((time.monotonic() + seconds, action))
    os.eventfd_write(monitor.bell, 1)


@atexit.register
def _await_collection() -> None:
    """Any thread may collect garbage. The process aborts if it ends while ours frees a tensor."""
    if _monitor:
        gc.set_threshold(0)  # Unlike `gc.disable`, this leaves Python's own last collection.
        end = time.monotonic() + _COLLECTION_SECONDS
        while _is_collecting() and time.monotonic() < end:
            unpatched(time, "sleep")(0.001)


def _is_collecting() -> bool:
    """`gc.collect` does nothing while another thread collects."""

    def cycle() -> None:
        pass

    reference = weakref.ref(cycle)
    cycle.__dict__["itself"] = cycle
    del cycle
    gc.collect(0)
    return reference() is not None


def _leave_to_parent() -> None:
    global _monitor, _starting
    if _monitor:
        os.close(_monitor.bell)
    _monitor, _starting = None, reentrant_lock()


os.register_at_fork(after_in_child=_leave_to_parent)
