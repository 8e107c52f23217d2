"""A loader between two jobs."""

import contextlib
import ctypes
import functools
import gc
import os
import sys
import tempfile

from weighthost._common import heap
from weighthost._segments.cuda import Gpu
from weighthostd.core.jobs import Idle, Message, Ping
from weighthostd.loader import placement
from weighthostd.loader.daemon_channel import DaemonChannel

# What `ps` shows as the command of a loader that has no job.
IDLE_NAME = "idle-loader"

# For a context that NVML cannot measure. A loader's takes 254 MiB of an H100.
_ASSUMED_CONTEXT_BYTES = 512 << 20

_PR_SET_NAME = 15
_FIRST_OWN_DESCRIPTOR = 3

_libc = ctypes.CDLL(None)


def may_stay() -> bool:
    """Whether the last job left nothing behind that only an exit frees."""
    # The readers that need torch cache tensors by file descriptor, and the numbers recur.
    return "torch" not in sys.modules and not _has_temporary_file()


def _has_temporary_file() -> bool:
    """A compressed archive is unpacked into one."""
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            directory = os.path.dirname(os.readlink(f"/proc/self/fd/{fd}"))
            unlinked = int(fd) >= _FIRST_OWN_DESCRIPTOR and os.fstat(int(fd)).st_nlink == 0
            if unlinked and directory == os.path.realpath(tempfile.gettempdir()):
                return True
    return False


@functools.cache
def _context_bytes(gpu: Gpu) -> int:
    from weighthost._segments import nvml

    return nvml.used_bytes(gpu.uuid, os.getpid()) or _ASSUMED_CONTEXT_BYTES


def next_job(daemon: DaemonChannel) -> tuple[Message, list[int]]:
    gpus = placement.started
    daemon.send(Idle(tuple(gpu.uuid for gpu in gpus), tuple(map(_context_bytes, gpus))))
    gc.collect()
    heap.trim()
    _libc.prctl(_PR_SET_NAME, IDLE_NAME.encode())
    while True:
        message, fds = daemon.receive()
        if not isinstance(message, Ping):
            return message, fds
        _libc.prctl(_PR_SET_NAME, b"loader")
        daemon.send(Ping())
