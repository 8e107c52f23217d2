"""Starting or joining NVIDIA's Multi-Process Service, for `weightctl run --mps`.

Each command holds a shared lock on a file in the pipe directory, and its children inherit that. A
command that starts MPS also starts a keeper, which ends MPS once it can have that lock to itself.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import struct
import subprocess
import sys
import time
from pathlib import Path

from weighthost._rpc.deadline import Deadline
from weighthost._rpc.waiting import Notice
from weighthost._segments import mps
from weighthost.errors import DeviceError

CONTROL = "nvidia-cuda-mps-control"

_COMMANDS = "weighthost.lock"
_WAIT_SECONDS = 30.0

# All else in a command's environment, such as its limits or its choice of GPUs, would become the
# control daemon's, and so hold for the commands that join later.
_PASSED_ON = "PATH", "LD_LIBRARY_PATH", "CUDA_MPS_LOG_DIRECTORY"


def environment() -> dict[str, str]:
    """The variables that make this process a client of MPS, which is started if need be.

    The pipe directory is the one that CUDA_MPS_PIPE_DIRECTORY names, or NVIDIA's default if MPS
    runs there, or else one of this user's own.
    """
    directory = mps.pipe_directory().absolute()
    try:
        if mps.is_running(directory):
            _check_users(directory)
        elif not os.environ.get(mps.PIPE_DIRECTORY):
            directory = _own_directory()
        # Whoever runs MPS in a directory that this user may not write also ends it.
        if os.access(directory, os.W_OK) or not mps.is_running(directory):
            _join(directory)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DeviceError(
            f"cannot start MPS in {directory}: {error}; set {mps.PIPE_DIRECTORY} to a short path "
            "that this user may write"
        ) from None
    return {mps.PIPE_DIRECTORY: str(directory)}


def _check_users(directory: Path) -> None:
    """MPS serves one user at a time, and keeps the others waiting. Only root's serves several."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
        probe.settimeout(_WAIT_SECONDS)
        probe.connect(str(directory / "control"))
        _, user, _ = struct.unpack(
            "iII", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
    users = {user}
    # In a container, the control program may be missing, and the server's process out of sight.
    if user == 0 and shutil.which(CONTROL):
        for server in _busy_servers(directory):
            with contextlib.suppress(FileNotFoundError):
                users.add(os.stat(f"/proc/{server}").st_uid)
    if others := users - {0, os.geteuid()}:
        raise DeviceError(
            f"MPS in {directory} serves uid {min(others)}, and would keep this user waiting; set "
            f"{mps.PIPE_DIRECTORY} to a directory of this user's own, or leave --mps out"
        )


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


def _join(directory: Path) -> None:
    directory.mkdir(0o700, parents=True, exist_ok=True)
    held = os.open(directory / _COMMANDS, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        _lock(held, fcntl.LOCK_SH, f"MPS in {directory} to end")
        if not mps.is_running(directory):
            _start(directory)
    except BaseException:
        os.close(held)
        raise
    os.set_inheritable(held, True)


def _lock(fd: int, kind: int, what: str) -> None:
    notice = Notice(what, _WAIT_SECONDS)

    def attempt() -> None:
        try:
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            notice()
            raise DeviceError(f"waited for {what}; try again, or leave --mps out") from None

    Deadline(_WAIT_SECONDS).retry(attempt, DeviceError)


def _start(directory: Path) -> None:
    with open(directory / "weighthost.log", "a+") as log:
        # Of the commands that start together, one starts MPS and the others wait here.
        _lock(log.fileno(), fcntl.LOCK_EX, f"another command to start MPS in {directory}")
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
    if shutil.which(CONTROL) is None:
        raise DeviceError(
            f"--mps needs {CONTROL}, which is not on the PATH; it comes with NVIDIA's driver "
            "(on Ubuntu in nvidia-compute-utils, on Debian in nvidia-cuda-mps)"
        )

    def detach(command: list[str], variables: dict[str, str]) -> int:
        return subprocess.call(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            start_new_session=True,
            timeout=_WAIT_SECONDS,
        )

    failed = detach([CONTROL, "-d"], _variables(directory))
    deadline = Deadline(10)
    while not (failed or mps.is_running(directory) or deadline.passed):
        time.sleep(0.02)
    if not mps.is_running(directory):
        return False
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    detach([sys.executable, "-m", __name__], _variables(directory) | {"PYTHONPATH": path})
    return True


def _variables(directory: Path) -> dict[str, str]:
    passed_on = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    return {
        "CUDA_MPS_LOG_DIRECTORY": str(directory),
        mps.PIPE_DIRECTORY: str(directory),
    } | passed_on


def _ask(directory: Path, command: str) -> list[str]:
    """The process ids in the control daemon's answer."""
    done = subprocess.run(
        CONTROL,
        input=f"{command}\n",
        env=_variables(directory),
        text=True,
        capture_output=True,
        timeout=_WAIT_SECONDS,
    )
    return [line for line in map(str.strip, done.stdout.splitlines()) if line.isdigit()]


def _busy_servers(directory: Path) -> list[str]:
    servers = _ask(directory, "get_server_list")
    return [each for each in servers if _ask(directory, f"get_client_list {each}")]


def _keep(directory: Path) -> None:
    """End MPS after its last command, and after any client that has closed the lock's file."""
    with open(directory / _COMMANDS) as commands:
        if os.fork():  # The command must not find a child that it has not started.
            return
        while mps.is_running(directory):
            fcntl.flock(commands, fcntl.LOCK_EX)
            if not _busy_servers(directory):
                _ask(directory, "quit")
                # Until it has gone, a new command would take it for one to join.
                deadline = Deadline(_WAIT_SECONDS)
                while mps.is_running(directory) and not deadline.passed:
                    time.sleep(0.02)
                return
            fcntl.flock(commands, fcntl.LOCK_UN)
            time.sleep(5)


if __name__ == "__main__":
    _keep(mps.pipe_directory())
