"""Starting or joining NVIDIA's Multi-Process Service, for `weightctl run --mps`."""

import fcntl
import os
import shutil
import stat
import subprocess
import time
from pathlib import Path

from weighthost._segments import mps
from weighthost.errors import DeviceError

CONTROL = "nvidia-cuda-mps-control"


def environment() -> dict[str, str]:
    """The variables that make a command a client of MPS, which is started if need be.

    The pipe directory is the one that CUDA_MPS_PIPE_DIRECTORY names, or NVIDIA's default if MPS
    runs there, or else one of this user's own. MPS outlives the command, since others may join.
    """
    directory = mps.pipe_directory().absolute()
    try:
        if not mps.is_running(directory):
            if not os.environ.get(mps.PIPE_DIRECTORY):
                directory = _own_directory()
            _start(directory)
    except OSError as error:
        raise DeviceError(
            f"cannot start MPS in {directory}: {error}; set {mps.PIPE_DIRECTORY} to a short path "
            "that this user may write"
        ) from None
    return {mps.PIPE_DIRECTORY: str(directory)}


def _own_directory() -> Path:
    # Not in XDG_RUNTIME_DIR, which goes at logout, nor in TMPDIR, which differs between jobs.
    directory = Path(f"/tmp/weighthost-mps-{os.geteuid()}")
    directory.mkdir(0o700, exist_ok=True)
    found = directory.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise DeviceError(
            f"{directory} is not this user's directory; set {mps.PIPE_DIRECTORY} to another"
        )
    return directory


def _start(directory: Path) -> None:
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with open(directory / "weighthost.log", "a+") as log:
        # Of the commands that start together, one starts MPS and the others wait here.
        fcntl.flock(log, fcntl.LOCK_EX)
        try:
            log.truncate(0)
            if not mps.is_running(directory) and not _launch(directory, log.fileno()):
                log.seek(0)
                raise DeviceError(
                    f"{CONTROL} did not start: {log.read().strip() or 'it gave no reason'}; see "
                    f"its logs in {directory}, or leave --mps out"
                )
        finally:
            fcntl.flock(log, fcntl.LOCK_UN)  # The control daemon may keep the file open.


def _launch(directory: Path, log: int) -> bool:
    if (program := shutil.which(CONTROL)) is None:
        raise DeviceError(
            f"--mps needs {CONTROL}, which is not on the PATH; it comes with NVIDIA's driver "
            "(on Ubuntu in nvidia-compute-utils, on Debian in nvidia-cuda-mps)"
        )
    # The control daemon would hide the other GPUs from later clients, and renumber the rest.
    variables = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    variables[mps.PIPE_DIRECTORY] = str(directory)
    variables.setdefault("CUDA_MPS_LOG_DIRECTORY", str(directory))
    failed = subprocess.call(
        [program, "-d"],
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        cwd="/",
        start_new_session=True,
    )
    deadline = time.monotonic() + 10
    while not failed and not mps.is_running(directory) and time.monotonic() < deadline:
        time.sleep(0.02)
    return mps.is_running(directory)
