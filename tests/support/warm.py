"""Forking Pythons from a parent that has done their imports, which are most of a test's time.

The parent is this file, run as a program. A worker's parent has imported torch, and has neither
imported weighthost nor started CUDA. A child ends as any Python does, exit handlers included.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import random
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading

_MESSAGE_BYTES = 1 << 20
_SYS_PIDFD_OPEN = 434  # conda's Python has no `os.pidfd_open`.
_asking = threading.Lock()


def can_fork(environment):
    """Whether a worker may get these further variables after the imports."""
    return not any(name.startswith(("PYTHON", "LD_", "OMP_", "TORCH")) for name in environment)


class Forked:
    """As `python -m MODULE ARGUMENT...`, with the part of Popen's interface that the tests use."""

    def __init__(self, imports, command, env, cwd=None, stderr=2):
        (their_input, ours_in), (ours_out, their_output) = os.pipe(), os.pipe()
        self._status, their_status = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = json.dumps([[*map(str, command)], env, os.fspath(cwd or os.getcwd())]).encode()
        with _asking, their_status:
            fds = [their_input, their_output, stderr, their_status.fileno()]
            socket.send_fds(_parent(imports), [request], fds)
        os.close(their_input)
        os.close(their_output)
        self.stdin, self.stdout = open(ours_in, "w"), open(ours_out)  # noqa: SIM115
        self.pid, self.returncode = int(self._status.recv(32)), None

    def poll(self, seconds=0):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._status, select.POLLIN)
            if poller.poll(1000 * seconds):
                with self._status:
                    self.returncode = int(self._status.recv(32))
        return self.returncode

    def wait(self, timeout=120):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("a forked Python", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _parent(imports):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno()), *imports]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], **streams)
    atexit.register(process.kill)
    return ours


def _serve(requests):
    """Report each child's pid, and later its status. Returns only in a child."""
    children = {}
    while True:
        for ready in select.select([requests, *children], [], [])[0]:
            if ready in children:
                pid, report = children.pop(ready)
                with contextlib.suppress(OSError):
                    os.write(report, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                os.close(report)
                os.close(ready)
                continue
            request, fds, _, _ = socket.recv_fds(requests, _MESSAGE_BYTES, 4)
            if not request:
                os._exit(0)
            *streams, report = fds
            if pid := os.fork():
                os.write(report, b"%d" % pid)
                children[ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, pid, 0)] = pid, report
                for fd in streams:
                    os.close(fd)
                continue
            for number, fd in enumerate(streams):
                os.dup2(fd, number)
            for fd in (*fds, *children, *(each for _, each in children.values())):
                os.close(fd)
            requests.close()
            return json.loads(request)


def _run(command, environment, folder):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv[:] = command
    tempfile.tempdir = None
    if "torch" in sys.modules:
        sys.modules["numpy"].random.seed()
        sys.modules["torch"].default_generator.manual_seed(random.getrandbits(63))
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()
    _run(*_serve(socket.socket(fileno=int(sys.argv[1]))))
