"""What a child inherits from its parent and cannot change. A command must have just the same."""

import _blake2
import os
import sys

_STATUS = ("Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "Seccomp", "SigIgn", "THP", "Cpus", "Mems")
_FILES = ("cgroup", "limits", "oom_score_adj", "personality", "attr/current", "loginuid")
# The linker and Python have read these before any import can be watched.
_VARIABLES = ("LD_", "PYTHON", "LC_", "TZ", "WEIGHTHOST_SOCKET")


def read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def stat_fields(pid: int) -> dict[int, bytes]:
    """The fields of /proc/PID/stat after the name, by the numbers that proc(5) gives them."""
    return dict(enumerate(read(f"/proc/{pid}/stat").rpartition(b")")[2].split(), 3))


def of_process(pid: int) -> list[object]:
    """As the kernel tells it, so that a confined process cannot get out by asking the parent."""
    folder = f"/proc/{pid}"
    status = os.fsdecode(read(f"{folder}/status")).splitlines()
    places = [os.stat(f"{folder}/{name}") for name in ("root", "exe")]
    return [
        [line for line in status if line.startswith(_STATUS)],
        [read(f"{folder}/{name}") for name in _FILES],
        [os.readlink(f"{folder}/ns/{name}") for name in sorted(os.listdir(f"{folder}/ns"))],
        [(place.st_dev, place.st_ino) for place in places],
        os.getpriority(os.PRIO_PROCESS, pid),
        os.sched_getscheduler(pid),
    ]


def program() -> list[str]:
    """Python's command line, without the program's arguments."""
    return [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]]


def has_terminal() -> bool:
    return stat_fields(os.getpid())[7] != b"0"


def leads_session() -> bool:
    return os.getsid(0) == os.getpid()


def of_command() -> str:
    """Commands for which this text is equal may have the same parent."""
    # Only a process of the terminal's session can join a job. A leader can give the terminal away.
    session = os.getsid(0) if has_terminal() and not leads_session() else None
    variables = sorted(each for each in os.environ.items() if each[0].startswith(_VARIABLES))
    folder = os.getcwd(), os.stat(".").st_ino
    terminals = "".join(str(int(os.isatty(fd))) for fd in range(3))  # The parent reads these.
    return ascii([of_process(os.getpid()), program(), folder, session, variables]) + terminals


def digests() -> dict[str, bytes]:
    """The environment in a form that can be compared, and leaves no secret in a parent's memory."""
    variables = {os.fsdecode(name): value for name, value in os.environb.items()}
    variables.pop("WEIGHTHOST_RUN", None)  # It is for each child, and a parent lacks it.
    return {name: _blake2.blake2s(value).digest() for name, value in variables.items()}


def descriptors() -> list[int]:
    # The listing's own descriptor is closed again by now.
    return [int(fd) for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")]
