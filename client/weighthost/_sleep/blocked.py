"""Waking the process for a CUDA call that no tripwire saw, and that would wait for ever.

While a context is suspended, a thread of the driver's holds the locks that CUDA's and NVML's calls
take. The kernel says which lock each thread waits for, and a lock says which thread holds it.
"""

import contextlib
import functools
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from weighthost._weights import awake
from weighthost.errors import WeightHostError

_LOOK_SECONDS = 0.2

_DRIVER_THREADS = "cuda"

# The system call's number on x86-64, the only processor on which a context can be suspended.
_FUTEX = "202"

# A waiter passes the kernel 2 for glibc's mutex, and 3 for its read-write lock. By that value: how
# many bytes after the word that is waited on the holder's thread id lies.
_HOLDER_OFFSETS = {2: (8,), 3: (12, 16)}


def is_waiting_for(holders: str) -> bool:
    """Whether another thread waits for a lock that a thread with this start of its name holds."""
    theirs, possible = set[int](), set[int]()
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # The thread has ended.
                if (thread / "comm").read_bytes().startswith(holders.encode()):
                    theirs.add(int(thread.name))
                    continue
                call, *arguments = (thread / "syscall").read_text().split()
                if call == _FUTEX:
                    word, _, value = (int(each, 16) for each in arguments[:3])
                    for offset in _HOLDER_OFFSETS.get(value, ()):
                        holder = os.pread(memory.fileno(), 4, word + offset)
                        possible.add(int.from_bytes(holder, sys.byteorder))
    return bool(theirs & possible)


@functools.cache
def watch(wake: Callable[[], None]) -> None:
    """From now on, call `wake` whenever a thread waits for the suspended context."""

    def run() -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            try:
                with contextlib.suppress(PermissionError, FileNotFoundError):  # /proc is closed.
                    if awake.context_is_suspended and is_waiting_for(_DRIVER_THREADS):
                        wake()
            except (WeightHostError, OSError) as error:
                warnings.warn(f"a CUDA call is still waiting: {error}", stacklevel=1)

    threading.Thread(target=run, name="weighthost-blocked", daemon=True).start()
