"""The paths through which torch opens a runner's library and kernels.

The library stays in its memfd behind a symbolic link, so the directory may be `noexec`.
"""

import contextlib
import fcntl
import functools
import os
import shutil
import stat
from collections.abc import Sequence

from weighthost._common.closing import Closing
from weighthost._protocol.manifest import Runner
from weighthost._segments.memfd import write_all
from weighthost.errors import WeightHostError


class RunnerFiles(Closing):
    """Owns a directory whose name is never used twice: `dlopen` remembers libraries by path."""

    def __init__(self, runner: Runner, fds: Sequence[int]) -> None:
        self._pid = os.getpid()
        self.directory, self._lock = _new_directory()
        self.library = os.path.join(self.directory, os.path.basename(runner.library_name))
        try:
            os.symlink(f"/proc/self/fd/{fds[runner.descriptor]}", self.library)
            for file in runner.files:
                path = os.path.join(self.directory, os.path.basename(file.name))
                kernel = os.pread(fds[file.descriptor], file.size, file.offset)
                with open(path, "xb", buffering=0) as copy:  # A buffer costs further system calls.
                    write_all(copy.fileno(), memoryview(kernel), 0)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._pid == os.getpid():
            shutil.rmtree(self.directory, ignore_errors=True)
        os.close(self._lock)


def _new_directory() -> tuple[str, int]:
    """A directory, and a lock on it that tells sweeps and systemd-tmpfiles that it is in use."""
    parents = [os.environ.get("TMPDIR") or "/tmp", "/dev/shm"]
    for parent in parents:
        home = os.path.join(parent, f"weighthost-runners-{os.getuid()}")
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileExistsError):
                os.mkdir(home, 0o700)
            status = os.lstat(home)
            # Whoever can write here chooses the code that this process runs.
            if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o022:
                continue
            _sweep(home)
            # Locked before it gets a name that another process's sweep would look at.
            name = os.urandom(8).hex()
            nascent, directory = os.path.join(home, f".{name}"), os.path.join(home, name)
            os.mkdir(nascent)
            lock = os.open(nascent, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(nascent, directory)
            return directory, lock
    raise WeightHostError(
        f"cannot make a directory for the runner's kernels in {' or '.join(parents)}; "
        "set TMPDIR to a writable directory (noexec will do)"
    )


@functools.cache
def _sweep(home: str) -> None:
    """Remove, once per process, what processes that have ended left behind."""
    for name in os.listdir(home):
        if name.startswith("."):
            continue
        with contextlib.suppress(OSError):
            lock = os.open(os.path.join(home, name), os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(os.path.join(home, name))
            finally:
                os.close(lock)
