"""The one thread that listens on this process's leases, and renews them after a restart.

gevent makes it a greenlet, and leaves `select.poll` as the way to wait that lets the others run.
"""

import os
import select
import threading
import time
import traceback
from collections.abc import Callable

Listener = Callable[[], None]


class _Monitor:
    def __init__(self) -> None:
        self.listeners: dict[int, Listener] = {}
        # Any thread may add to this list. Only the monitor's thread takes from it.
        self.planned: list[tuple[float, Listener]] = []
        self.bell = os.eventfd(0)
        self.ended = False
        threading.Thread(target=self._run, name="weighthost", daemon=True).start()

    def _run(self) -> None:
        while not self.ended:
            try:
                self._step()
            except Exception:  # Such as a warning that is an error. The other leases need us.
                traceback.print_exc()

    def _step(self) -> None:
        moments = [moment for moment, _ in self.planned]
        wait = 1000 * max(0.0, min(moments) - time.monotonic()) if moments else None
        poller = select.poll()
        for fd in (self.bell, *self.listeners.copy()):
            poller.register(fd, select.POLLIN)
        ready = poller.poll(wait)
        if self.ended:
            return
        for fd, _ in ready:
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
_starting = threading.RLock()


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


def _leave_to_parent() -> None:
    global _monitor, _starting
    if _monitor:
        _monitor.ended = True  # Unlike a thread, a greenlet lives on in the child.
        os.close(_monitor.bell)
    _monitor, _starting = None, threading.RLock()


os.register_at_fork(after_in_child=_leave_to_parent)
