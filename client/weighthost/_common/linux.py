"""Linux's memfds, seals and pidfds.

`os` and `fcntl` lack them in a Python that was compiled for an old C library, such as conda's.
"""

import ctypes
import fcntl
import os

SEAL_SEAL, SEAL_SHRINK, SEAL_GROW, SEAL_WRITE = 0x1, 0x2, 0x4, 0x8
SEAL_FUTURE_WRITE = 0x10  # Linux 5.1 and later
FIXED_SIZE = SEAL_SHRINK | SEAL_GROW
UNCHANGEABLE = FIXED_SIZE | SEAL_WRITE

MFD_EXEC = 0x10  # Linux 6.3 and later
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 0x1, 0x2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
# The same on x86-64 and Arm. glibc has a function for it only since 2.36.
_SYS_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    """The result of a C function that returns -1 and sets `errno` when it fails."""
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd_create(name: str, flags: int = 0) -> int:
    return checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING | flags))


def add_last_seals(fd: int, seals: int) -> None:
    """No further seal can be added after these."""
    fcntl.fcntl(fd, _F_ADD_SEALS, seals | SEAL_SEAL)


def seals_of(fd: int) -> int:
    """Raises OSError for a file that is not in memory."""
    return fcntl.fcntl(fd, _F_GET_SEALS)


def pidfd_open(pid: int) -> int:
    return checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))
