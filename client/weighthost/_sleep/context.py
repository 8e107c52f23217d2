"""Moving this process's CUDA contexts to host memory, and back once there is room."""

import contextlib
import errno
import os
import resource
import subprocess
import sys
from collections.abc import Iterator, Mapping

from weighthost._common import render
from weighthost._protocol import messages
from weighthost._rpc.connection import Connection
from weighthost._rpc.deadline import Deadline
from weighthost._segments import cuda
from weighthost._sleep.helper import Helper
from weighthost._weights import awake, release
from weighthost.errors import DeviceError, OutOfMemoryError, WeightHostError

# Asked for beyond a context's size, since a restore that runs out of memory cannot be repeated.
_SPARE_BYTES = 128 << 20

# Beyond those that the driver closed, since the weights' descriptors arrive during a restore.
_SPARE_DESCRIPTORS = 32

_TRIAL_SECONDS = 60


def open_gpus() -> list[cuda.Gpu]:
    """The GPUs on which this process has a context. Does not start CUDA."""
    torch = sys.modules.get("torch")
    if not (torch and hasattr(torch, "cuda") and torch.cuda.is_initialized()) or cuda.forked():
        return []
    return [gpu for gpu in cuda.gpus() if gpu.has_context]


class Context:
    def __init__(self) -> None:
        self.helper = Helper()
        # By UUID: the room that a restore needs. Empty unless the context is suspended.
        self.sizes: dict[str, int] = {}
        self._descriptors = 0
        self._broken: str | None = None

    def suspend(self, gpus: list[cuda.Gpu]) -> str | None:
        """No shared segment may be mapped. Returns why not, if the context stays on the GPU."""
        try:
            self.helper.ask("state")
            for gpu in gpus:
                self.helper.ask("free_bytes", gpu.uuid)  # Or there would be no safe way back.
            listed = {gpu.uuid: self.helper.ask("used_bytes", gpu.uuid) for gpu in gpus}
            before, descriptors = _resident_bytes(), _open_descriptors()
        except (DeviceError, OSError) as error:
            return str(error)
        with release.lock:
            awake.context_is_suspended = True
        try:
            self.helper.ask("suspend")
        except DeviceError as error:
            self.restore()
            return str(error)
        self._descriptors = descriptors - _open_descriptors() + _SPARE_DESCRIPTORS
        # The driver has moved the contexts into this process's memory, less some of their tables.
        moved = (_resident_bytes() - before) * 9 // 8
        self.sizes = {uuid: (size or moved) + _SPARE_BYTES for uuid, size in listed.items()}
        return None

    def has_room_beside(self, others: Mapping[str, int]) -> bool:
        """Whether the contexts fit even if so many further bytes arrive on each GPU first."""
        return all(
            self.helper.ask("free_bytes", uuid) >= size + others.get(uuid, 0)
            for uuid, size in self.sizes.items()
        )

    @contextlib.contextmanager
    def room(self, socket: str | None, deadline: Deadline) -> Iterator[None]:
        """Have the daemon at `socket` keep room for the block, and check that the room is there."""
        if self._broken:
            raise DeviceError(self._broken)
        with contextlib.ExitStack() as reserved:
            for uuid, size in self.sizes.items():
                if socket is not None:
                    connection = reserved.enter_context(Connection(socket, deadline))
                    request = messages.MakeRoom(uuid, size, self.helper.ask("free_bytes", uuid))
                    connection.request(request, messages.Reserved, deadline=deadline)
                if (free := self.helper.ask("free_bytes", uuid)) < size:
                    raise OutOfMemoryError(
                        f"this process's CUDA context needs {render.size(size)} on {uuid}, and "
                        f"{render.size(free)} is free; stop what else is using the GPU"
                    )
            # The driver opens its devices again in this process.
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            if _open_descriptors() + self._descriptors > limit:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            yield

    def restore(self) -> None:
        if why := self.helper.ask("resume"):
            self._broken = f"the CUDA context cannot come back: {why}; restart this process"
            raise DeviceError(self._broken)
        self.sizes, awake.context_is_suspended = {}, False


def _open_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def _resident_bytes() -> int:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def why_contexts_cannot_sleep() -> str | None:
    """Suspend and restore a new process's context on the first GPU. None means that this worked."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", f"import {__name__} as context; context._trial()"],
            capture_output=True,
            text=True,
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"the driver did not suspend and restore a context within {_TRIAL_SECONDS} s"
    if done.returncode:
        return f"the trial exited with status {done.returncode}: {done.stderr.strip()[-200:]}"
    return done.stdout.strip() or None


def _trial() -> None:
    context = Context()
    try:
        gpu = cuda.gpus()[0]
        gpu.synchronize()
        if not (why := context.suspend([gpu])):
            with context.room(None, Deadline(0)):
                context.restore()
            gpu.synchronize()
    except WeightHostError as error:
        why = str(error)
    print(why or "", flush=True)
    os._exit(0)  # CUDA's own clean-up would block if the context is still suspended.
