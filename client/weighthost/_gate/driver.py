"""All that a supervisor asks of NVIDIA's driver and of NVML."""

import ctypes
import functools

from weighthost._gate.link import Link
from weighthost._gate.requests import Place
from weighthost._segments import cuda, nvml
from weighthost._segments.base import Handle
from weighthost._segments.vmm import Vmm
from weighthost.errors import DeviceError

_RUNNING, _LOCKED, _CHECKPOINTED, _FAILED = range(4)

# How long the driver waits for the program's queued work to end.
_LOCK_MILLISECONDS = 5000


class BrokenError(DeviceError):
    """The driver has given the process up, and a further try would fail too."""


class Driver:
    """The calls of `cuda` run in the program, and so only while it is not suspended."""

    functions = tuple(cuda.SIGNATURES)

    def __init__(self, link: Link, pid: int) -> None:
        self._pid = pid
        cuda.call_through(link.call)

    def contexts(self) -> dict[str, int | None]:
        """By UUID: what the program takes of each GPU that it uses, as far as NVML knows."""
        sizes = {gpu: nvml.used_bytes(gpu.uuid, self._pid) for gpu in cuda.gpus()}
        return {gpu.uuid: size for gpu, size in sizes.items() if size or gpu.has_context}

    def first_gpu(self) -> str:
        return cuda.gpus()[0].uuid

    def memory(self, uuid: str) -> tuple[int, int]:
        """A GPU's free and total bytes."""
        return nvml.memory(uuid)

    def unmap(self, places: list[Place]) -> None:
        """Places at which nothing is mapped are passed over."""
        for gpu in cuda.gpus():
            if places and gpu.has_context:  # Any GPU's kernels may be reading the weights.
                gpu.synchronize()
        for place in places:
            _gpu(place.gpu_uuid).release("cuMemUnmap", place.address, place.size)

    def map(self, place: Place, fd: int) -> None:
        """`fd` is a number in the program."""
        kind = Vmm(_gpu(place.gpu_uuid))
        kind.map_at(place.address, Handle(place.size, fd))
        if place.is_open_to_peers:
            kind.open_to_peers(place.address, place.size)

    def suspend(self) -> None:
        """Move the contexts to host memory. After a failure, call `resume`."""
        if self._state() == _RUNNING:
            self._checkpoint("Lock")
        if self._state() == _LOCKED:
            self._checkpoint("Checkpoint")

    def is_suspended(self) -> bool:
        return self._state() == _CHECKPOINTED

    def resume(self) -> None:
        if self.is_suspended():
            try:
                self._checkpoint("Restore")
            except DeviceError as error:
                raise BrokenError(str(error)) from None
        if self._state() == _LOCKED:
            self._checkpoint("Unlock")

    def _state(self) -> int:
        state = ctypes.c_int()
        self._checkpoint("GetState", ctypes.pointer(state))
        if state.value == _FAILED:
            raise BrokenError("the driver reports an error that it cannot correct")
        return state.value

    def _checkpoint(self, step: str, argument: object = None) -> None:
        # Each step's options are 64 bytes, which are reserved but for Lock's timeout.
        argument = argument or (ctypes.c_uint * 16)(_LOCK_MILLISECONDS if step == "Lock" else 0)
        name = f"cuCheckpointProcess{step}"
        cuda.check(name, getattr(_own_driver(), name)(self._pid, argument))


def _gpu(uuid: str) -> cuda.Gpu:
    return next(each for each in cuda.gpus() if each.uuid == uuid)


@functools.cache
def _own_driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    if not hasattr(driver, "cuCheckpointProcessLock"):
        raise DeviceError("the driver is too old to suspend a context; that takes driver 570")
    driver.cuInit(0)  # Without persistence mode, a restore needs this.
    return driver
