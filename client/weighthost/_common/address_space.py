"""Keeping within `ulimit -v` and `ulimit -d`, where native code would end the process instead."""

import resource

from weighthost._common import render
from weighthost.errors import OutOfMemoryError

# Each limit, its flag, and the column of /proc/self/statm that counts toward it.
_LIMITS = (resource.RLIMIT_AS, "-v", 0), (resource.RLIMIT_DATA, "-d", 5)


def check_room(what: str, size: int, threads: int) -> None:
    """Raise unless this process may map `size` more bytes, and start so many threads."""
    for limit, flag, column in _LIMITS:
        most = resource.getrlimit(limit)[0]
        if most == resource.RLIM_INFINITY:
            continue
        with open("/proc/self/statm") as statm:
            left = most - int(statm.read().split()[column]) * resource.getpagesize()
        stack = max(resource.getrlimit(resource.RLIMIT_STACK)[0], 8 << 20)
        # One more stack's worth is for the threads' guard pages, and what they allocate.
        needed = size + (threads + 1) * stack
        if left < needed:
            raise OutOfMemoryError(
                f"{what} needs {render.size(needed)} of address space, and `ulimit {flag}` leaves "
                f"this process {render.size(max(0, left))}; raise that limit"
            )
