"""Classic CUDA IPC segments: they live while the process that allocated them does.

That process is the GPU's IPC holder. A handle's file descriptor is a socket to the IPC holder,
which frees the segment when the last copy of the socket is closed. The socket carries no data.
"""

import os
import select
from collections.abc import Callable

from weighthost._common.locks import reentrant_lock
from weighthost._segments import cuda
from weighthost._segments.base import GpuKind, GpuSegment, Handle
from weighthost.errors import DeviceError, UsageError, WeightHostError

# The driver packs smaller allocations into blocks of this size, and shares a block whole.
BLOCK_BYTES = 2 << 20

# The driver counts opens, so a process may map a segment more than once. But it refuses an open
# that meets another thread's open or close of it. Reentrant, since a finalizer may close one.
_opening = reentrant_lock()

# Asks the holder of the GPU with this UUID for a segment of this size.
Allocate = Callable[[str, int], Handle]


def allocate(gpu: cuda.Gpu, size: int) -> tuple[int, bytes]:
    """Run by an IPC holder: the address of new memory in this process, and its IPC handle."""
    with gpu.current():
        address, token = cuda.fetch("cuMemAlloc_v2", size), cuda.IpcHandle()
        try:
            cuda.call("cuIpcGetMemHandle", token, address)
        except WeightHostError:
            gpu.release("cuMemFree_v2", address)
            raise
    return address, bytes(token)


def _close(gpu: cuda.Gpu, address: int) -> None:
    with _opening:
        gpu.release("cuIpcCloseMemHandle", address)


class Ipc(GpuKind):
    name = "ipc"
    unit = BLOCK_BYTES

    def __init__(self, gpu: cuda.Gpu, holder: Allocate | None = None) -> None:
        super().__init__(gpu)
        self._holder = holder
        self._lifeline: int | None = None

    def create(self, size: int) -> GpuSegment:
        if self._holder is None:
            raise UsageError("an ipc segment can be created only by way of a holder")
        handle = self._holder(self.gpu.uuid, self.rounded(size))
        self._owned.callback(os.close, handle.fd)

        def export() -> Handle:
            return Handle(handle.size, os.dup(handle.fd), handle.token)

        return GpuSegment(export, self.gpu, self.map(handle))

    def map(self, handle: Handle) -> int:
        self._lifeline = os.dup(handle.fd)
        self._owned.callback(os.close, self._lifeline)
        self.check()
        token = cuda.IpcHandle.from_buffer_copy(handle.token)
        with _opening, self.gpu.current():
            address = cuda.fetch("cuIpcOpenMemHandle_v2", token, cuda.IPC_LAZY_PEER_ACCESS)
        self._owned.callback(_close, self.gpu, address)
        return address

    def check(self) -> None:
        if self._lifeline is None:
            return
        hang_up = select.poll()
        hang_up.register(self._lifeline, select.POLLHUP)
        if hang_up.poll(0):
            raise DeviceError(
                f"the process that held these ipc weights on {self.gpu} has ended, and they with "
                "it; load and attach the model again. vmm handles have no such process"
            )
