"""The one thread that listens on this process's leases, and renews them after a restart."""

import contextlib
import os
import select
import threading
import time
import traceback
from collections.abc import Callable

Listener = Callable[[], None]


class _Monitor:
    def __init__(self) -> None:
        self.epoll = select.epoll()
        self.listeners: dict[int, Listener] = {}
        # Any thread may add to this list. Only the monitor's thread takes from it.
        self.planned: list[tuple[float, Listener]] = []
        self.bell = os.eventfd(0)
        self.epoll.register(self.bell, select.EPOLLIN)
        threading.Thread(target=self._run, name="weighthost", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                self._step()
            except Exception:  # Such as a warning that is an error. The other leases need us.
                traceback.print_exc()

    def _step(self) -> None:
        moments = [moment for moment, _ in self.planned]
        wait = max(0.0, min(moments) - time.monotonic()) if moments else None
        for fd, _ in self.epoll.poll(wait):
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
    monitor.epoll.register(fd, select.EPOLLIN)


def forget(fd: int) -> None:
    if _monitor and _monitor.listeners.pop(fd, None):
        with contextlib.suppress(OSError):
            _monitor.epoll.unregister(fd)


def call_later(seconds: float, action: Listener) -> None:
    monitor = running()
    monitor.planned.append((time.monotonic() + seconds, action))
    os.eventfd_write(monitor.bell, 1)


def _leave_to_parent() -> None:
    global _monitor, _starting
    if _monitor:
        _monitor.epoll.close()
        os.close(_monitor.bell)
    _monitor, _starting = None, threading.RLock()


os.register_at_fork(after_in_child=_leave_to_parent)
