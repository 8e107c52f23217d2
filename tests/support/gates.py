"""The real gate and the real supervisor, before the plain library in `plain/`."""

import contextlib
import ctypes
import json
import mmap
import os
import subprocess
import sys
import time
from pathlib import Path

from weighthost._common import host_memory
from weighthost._gate import environment, rules, supervisor
from weighthost._gate.driver import BrokenError
from weighthost.errors import ModelInUseError

GIB = 1 << 30
PLAIN = Path(__file__).with_name("plain")
_SOURCE = Path(environment.LIBRARY).with_suffix(".c")
_FLAGS = "-Wall", "-Wextra", "-Werror", "-fvisibility=hidden", "-Wl,-z,now", "-shared", "-fPIC"
_MAP_FIXED = 0x10


def _compile(output, *arguments):
    subprocess.run(["cc", "-O2", "-o", output, *arguments], check=True)


def build_real():
    """An install builds the gate. A checkout that has changed since, or was copied, needs this."""
    library = Path(environment.LIBRARY)
    if not library.exists() or library.stat().st_mtime < _SOURCE.stat().st_mtime:
        _compile(new := library.with_suffix(f".{os.getpid()}"), *_FLAGS, _SOURCE)
        new.replace(library)


def real():
    """The environment of a worker behind the real gate."""
    build_real()
    return environment.variables()


def gpu_bytes(pid):
    import pynvml

    pynvml.nvmlInit()
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(each.usedGpuMemory for each in listed if each.pid == pid)


def park(daemon, name):
    """Just after a restart, the daemon is still waiting for the model's clients."""
    from processes import eventually

    def parked():
        with contextlib.suppress(ModelInUseError):
            return daemon.client.park(name)

    return eventually(parked)


def supervisor_of(pid):
    """The other process that has this one's notes open."""
    import psutil

    def notes(pid):
        with contextlib.suppress(OSError):
            for fd in Path(f"/proc/{pid}/fd").iterdir():
                if "weighthost-gate" in os.readlink(fd):
                    return fd.stat().st_ino

    own = notes(pid)
    return next((each for each in psutil.pids() if each != pid and own and notes(each) == own), 0)


def build(folder):
    _compile(folder / "gate.so", *_FLAGS, '-DDRIVER="libplain.so"', '-DPREFIX="plain"', _SOURCE)
    _compile(folder / "libplain.so", "-shared", "-fPIC", "-Wl,-Bsymbolic", PLAIN / "library.c")
    _compile(folder / "auditor.so", "-shared", "-fPIC", PLAIN / "auditor.c")
    linked = PLAIN / "program.c", f"-L{folder}", "-lplain", f"-Wl,-rpath,{folder}"
    _compile(folder / "bypass.so", "-shared", "-fPIC", "-fno-plt", *linked)
    for binding in ("lazy", "now"):
        _compile(folder / binding, f"-Wl,-z,{binding}", *linked)
    return folder


def variables(built, pool, seconds, wake_seconds=30):
    code = f"import sys; sys.path += {sys.path!a}; import gates; gates.supervise({wake_seconds})"
    return {
        "LD_AUDIT": str(built / "gate.so"),
        "WEIGHTHOST_GATE_PYTHON": sys.executable,
        "WEIGHTHOST_GATE_CODE": code,
        "PLAIN_OPTIONS": json.dumps({"sleep_after": seconds}),
        "POOL": str(pool),
    }


def supervise(wake_seconds):
    os.environ["WEIGHTHOST_RUN"] = os.environ["PLAIN_OPTIONS"]
    rules.WAKE_SECONDS, rules.TURN_SECONDS, rules.RETRY_SECONDS = wake_seconds, 0.5, 0.3
    pool = Path(os.environ["POOL"])
    host_memory.available_bytes = lambda: 0 if (pool / "host-is-full").exists() else 64 * GIB
    supervisor.main(Plain)


class Plain:
    """Switches the library off, and takes the program's file out of the pool meanwhile."""

    functions = "switch_off", "mmap"

    def __init__(self, link, pid):
        self._link, self._pool = link, Path(os.environ["POOL"])
        self._held, self._away = self._pool / f"{pid}.held", self._pool / f"{pid}.away"
        (self._pool / f"{pid}.supervisor").write_text(str(os.getpid()))

    def contexts(self):
        return {"pool": self._held.stat().st_size} if self._held.exists() else {}

    def first_gpu(self):
        return "pool"

    def memory(self, uuid):
        used = 0
        for each in self._pool.glob("*.held"):
            with contextlib.suppress(FileNotFoundError):
                used += each.stat().st_size
        return 4 * GIB - used, 4 * GIB

    def unmap(self, places):
        for place in places:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            self._link.call("mmap", place.address, place.size, 0, flags, -1, 0)

    def map(self, place, fd):
        rights, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        self._link.call("mmap", place.address, place.size, rights, flags, fd, 0)

    def suspend(self):
        if (fate := self._pool / "dies-once").exists():
            fate.unlink()
            os._exit(1)
        if (self._pool / "is-slow").exists():
            time.sleep(0.2)
        self._switch_off(1)
        time.sleep(0.002)
        if not self.is_suspended():
            self._held.rename(self._away)

    def is_suspended(self):
        return self._away.exists()

    def resume(self):
        if (self._pool / "broken").exists():
            raise BrokenError("it is broken")
        if self.is_suspended():
            self._away.rename(self._held)
        self._switch_off(0)

    def _switch_off(self, off):
        self._link.call("switch_off", ctypes.c_int(off), now := ctypes.c_int(-1))
        assert now.value == off
