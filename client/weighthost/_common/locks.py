"""Locks that an interrupt does not leave held.

On Python 3.14 a signal's handler may run between a C `__enter__` and its `with` block. If it
raises, as Ctrl-C does, `__exit__` is never called (python/cpython#148874). No handler runs as an
`__enter__` that is written in Python returns.
"""

import _thread
import sys
import threading


class _Guarded(_thread.RLock):  # type: ignore[misc]
    def __enter__(self) -> bool:  # type: ignore[override]
        depth = self._recursion_count()  # type: ignore[attr-defined]
        try:
            return self.acquire()
        except BaseException:
            if self._recursion_count() > depth:  # type: ignore[attr-defined]
                self.release()
            raise


def reentrant_lock() -> _thread.RLock:
    lock = threading.RLock()  # Under gevent it is gevent's own.
    return _Guarded() if sys.version_info[:2] == (3, 14) and type(lock) is _thread.RLock else lock
