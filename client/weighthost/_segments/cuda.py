"""The few calls of the CUDA driver API that segments need.

They go through ctypes because importing `cuda-bindings` alone takes many times as long as a
whole attach. tests/unit/test_cuda_abi.py holds the declarations to NVIDIA's own.
"""

import contextlib
import ctypes
import functools
import os
import uuid
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from weighthost._protocol.record import record
from weighthost.errors import DeviceError, OutOfMemoryError

ERROR_OUT_OF_MEMORY = 2
ERROR_STUB_LIBRARY = 34
ERROR_NO_DEVICE = 100
ATTRIBUTE_COMPUTE_MODE = 20
ATTRIBUTE_CAPABILITY_MAJOR = 75
ATTRIBUTE_CAPABILITY_MINOR = 76
ATTRIBUTE_VMM = 102
ATTRIBUTE_POSIX_HANDLES = 103
ATTRIBUTE_RDMA_WITH_VMM = 110
ALLOCATION_PINNED = 1
HANDLE_POSIX = 1
LOCATION_DEVICE = 1
ACCESS_READ = 1
ACCESS_READ_WRITE = 3
GRANULARITY_RECOMMENDED = 1
IPC_LAZY_PEER_ACCESS = 1
EVENT_DISABLE_TIMING = 2
STREAM_NON_BLOCKING = 1
COMPUTE_MODE_PROHIBITED = 2
COMPUTE_MODE_EXCLUSIVE_PROCESS = 3
HOST_REGISTER_READ_ONLY = 8
LIMIT_STACK_SIZE = 0
LIMIT_PRINTF_FIFO_SIZE = 1
LIMIT_MALLOC_HEAP_SIZE = 2
USER_OBJECT_NO_DESTRUCTOR_SYNC = 1
GRAPH_USER_OBJECT_MOVE = 1
CAPTURE_RELAXED = 2
MEMORY_HOST = 1
MEMORY_DEVICE = 2

# For a driver that is installed, and does not start.
START_ADVICE = (
    "Error 802 means that nvidia-fabricmanager is not up yet, and 803 that the driver's library "
    "and kernel module differ, as after an upgrade with no reboot"
)


class Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class AllocationFlags(ctypes.Structure):
    _fields_ = (
        ("compressionType", ctypes.c_ubyte),
        ("gpuDirectRDMACapable", ctypes.c_ubyte),
        ("usage", ctypes.c_ushort),
        ("reserved", ctypes.c_ubyte * 4),
    )


class AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", Location),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", AllocationFlags),
    )


class AccessDescription(ctypes.Structure):
    _fields_ = (("location", Location), ("flags", c_int))


class Copy2D(ctypes.Structure):
    _fields_ = (
        ("srcXInBytes", c_size_t),
        ("srcY", c_size_t),
        ("srcMemoryType", c_int),
        ("srcHost", c_void_p),
        ("srcDevice", c_uint64),
        ("srcArray", c_void_p),
        ("srcPitch", c_size_t),
        ("dstXInBytes", c_size_t),
        ("dstY", c_size_t),
        ("dstMemoryType", c_int),
        ("dstHost", c_void_p),
        ("dstDevice", c_uint64),
        ("dstArray", c_void_p),
        ("dstPitch", c_size_t),
        ("WidthInBytes", c_size_t),
        ("Height", c_size_t),
    )


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetUuid_v2": (c_char_p, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDeviceCanAccessPeer": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuDevicePrimaryCtxGetState": (c_int, POINTER(c_uint), POINTER(c_int)),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuCtxSynchronize": (),
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpy2DAsync_v2": (POINTER(Copy2D), c_void_p),
    "cuMemsetD8Async": (c_uint64, ctypes.c_ubyte, c_size_t, c_void_p),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamQuery": (c_void_p,),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventDestroy_v2": (c_void_p,),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuCtxSetLimit": (c_int, c_size_t),
    "cuDeviceTotalMem_v2": (POINTER(c_size_t), c_int),
    "cuStreamGetCaptureInfo_v2": (
        c_void_p,
        POINTER(c_int),
        POINTER(c_uint64),
        POINTER(c_void_p),
        POINTER(c_void_p),
        POINTER(c_size_t),
    ),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuUserObjectCreate": (POINTER(c_void_p), c_void_p, c_void_p, c_uint, c_uint),
    "cuGraphRetainUserObject": (c_void_p, c_void_p, c_uint, c_uint),
    "cuMemGetAllocationGranularity": (POINTER(c_size_t), POINTER(AllocationProperties), c_int),
    "cuMemCreate": (POINTER(c_uint64), c_size_t, POINTER(AllocationProperties), c_uint64),
    "cuMemRelease": (c_uint64,),
    "cuMemExportToShareableHandle": (c_void_p, c_uint64, c_int, c_uint64),
    "cuMemImportFromShareableHandle": (POINTER(c_uint64), c_void_p, c_int),
    "cuMemAddressReserve": (POINTER(c_uint64), c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemAddressFree": (c_uint64, c_size_t),
    "cuMemMap": (c_uint64, c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemUnmap": (c_uint64, c_size_t),
    "cuMemSetAccess": (c_uint64, c_size_t, POINTER(AccessDescription), c_size_t),
    "cuIpcGetMemHandle": (POINTER(IpcHandle), c_uint64),
    "cuIpcOpenMemHandle_v2": (POINTER(c_uint64), IpcHandle, c_uint),
    "cuIpcCloseMemHandle": (c_uint64,),
}

# These never wait, and handing the GIL to and fro for them would halve a load's speed.
_QUICK = (
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpy2DAsync_v2",
    "cuStreamQuery",
)

_started_in: int | None = None

# How often this library has made the calls that would otherwise keep a context from sleeping.
sharing_calls = {"cuMemExportToShareableHandle": 0, "cuMemImportFromShareableHandle": 0}

_elsewhere: Callable[..., int] | None = None


def call_through(caller: Callable[..., int]) -> None:
    """Have `caller(name, *arguments)` make all calls from now on, as in another process."""
    global _elsewhere
    _elsewhere = caller


def any_function() -> Any:
    return _function("cuInit")


@functools.cache
def _driver(*, quick: bool) -> ctypes.CDLL:
    return (ctypes.PyDLL if quick else ctypes.CDLL)("libcuda.so.1")


@functools.cache
def _function(name: str) -> Any:
    if _elsewhere and name != "cuGetErrorString":  # That gives an address, to be read here.
        return functools.partial(_elsewhere, name)
    try:
        function = getattr(_driver(quick=name in _QUICK), name)
    except (OSError, AttributeError) as error:
        raise DeviceError(f"there is no usable NVIDIA driver ({error})") from None
    function.argtypes = SIGNATURES[name]
    return function


def call(name: str, *arguments: object) -> None:
    if name in sharing_calls:
        sharing_calls[name] += 1
    check(name, _function(name)(*arguments))


def check(name: str, status: int) -> None:
    if status:
        text = c_char_p()
        _function("cuGetErrorString")(status, text)
        kind = OutOfMemoryError if status == ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(f"CUDA's {name} failed: {(text.value or b'unknown').decode()} (error {status})")


def fetch(name: str, *arguments: object) -> int:
    """Call a function whose first parameter receives its result."""
    result = SIGNATURES[name][0]._type_()
    call(name, result, *arguments)
    return int(result.value)


def is_done(stream: int) -> bool:
    """False also after an error, which the next wait for the stream then raises."""
    return not _function("cuStreamQuery")(stream)


@contextlib.contextmanager
def beside_a_capture() -> Iterator[None]:
    """In the block, this thread may allocate and wait without spoiling a graph's capture."""
    mode = c_int(CAPTURE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", mode)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)


def no_gpu() -> bool:
    """Whether the machine has no driver library or no device. Other failures are faults."""
    try:
        _driver(quick=False)
    except OSError:
        return True
    # The toolkit's stub is what a linker uses where no driver is installed.
    return _function("cuInit")(0) in (ERROR_NO_DEVICE, ERROR_STUB_LIBRARY)


def forked() -> bool:
    """Whether this process was forked from one that had started CUDA."""
    return _started_in not in (None, os.getpid())


@record
class Gpu:
    """A GPU as this process numbers it, which is also how its torch does."""

    index: int
    uuid: str
    _device: int

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    @property
    def name(self) -> str:
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), self._device)
        return name.value.decode()

    @property
    def capability(self) -> tuple[int, int]:
        return self._has(ATTRIBUTE_CAPABILITY_MAJOR), self._has(ATTRIBUTE_CAPABILITY_MINOR)

    @property
    def has_vmm(self) -> bool:
        return bool(self._has(ATTRIBUTE_VMM) and self._has(ATTRIBUTE_POSIX_HANDLES))

    @property
    def has_rdma(self) -> bool:
        """Whether a vmm segment can be made so that a network card may register it."""
        return bool(self._has(ATTRIBUTE_RDMA_WITH_VMM))

    @property
    def compute_mode(self) -> int:
        return self._has(ATTRIBUTE_COMPUTE_MODE)

    @property
    def has_context(self) -> bool:
        """Whether this process has the primary context open. Asking does not open it."""
        active = c_int()
        failed = _function("cuDevicePrimaryCtxGetState")(self._device, c_uint(), active)
        return not failed and bool(active.value)

    def can_read(self, other: "Gpu") -> bool:
        """Whether this GPU can reach the memory of another one. Asking opens no context."""
        return self != other and bool(fetch("cuDeviceCanAccessPeer", self._device, other._device))

    def _has(self, attribute: int) -> int:
        return fetch("cuDeviceGetAttribute", attribute, self._device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the primary context, which is the one that torch uses, this thread's."""
        call("cuCtxPushCurrent_v2", _primary_context(self._device))
        try:
            yield
        finally:
            _function("cuCtxPopCurrent_v2")(c_void_p())

    def make_current(self) -> None:
        """For a thread that has no other use for CUDA."""
        call("cuCtxSetCurrent", _primary_context(self._device))

    def release(self, name: str, *arguments: object) -> None:
        """Make a call that gives something back.

        After a kernel's fault every call fails, and the driver cleans up at exit instead.
        """
        with contextlib.suppress(DeviceError), self.current():
            call(name, *arguments)

    def shrink_context(self) -> None:
        with self.current():
            call("cuCtxSetLimit", LIMIT_STACK_SIZE, 0)
            for limit in (LIMIT_MALLOC_HEAP_SIZE, LIMIT_PRINTF_FIFO_SIZE):
                with contextlib.suppress(DeviceError):  # Each is fixed once a kernel has used it.
                    call("cuCtxSetLimit", limit, 0)

    def synchronize(self) -> None:
        with self.current():
            call("cuCtxSynchronize")

    def total_bytes(self) -> int:
        return fetch("cuDeviceTotalMem_v2", self._device)


@functools.cache
def _primary_context(device: int) -> int:
    return fetch("cuDevicePrimaryCtxRetain", device)


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    """The visible GPUs. This starts the driver, but opens no context."""
    global _started_in
    call("cuInit", 0)
    _started_in = os.getpid()
    found = []
    for index in range(fetch("cuDeviceGetCount")):
        device, identity = fetch("cuDeviceGet", index), ctypes.create_string_buffer(16)
        # Unlike its first version, this call tells MIG instances apart.
        call("cuDeviceGetUuid_v2", identity, device)
        found.append(Gpu(index, f"GPU-{uuid.UUID(bytes=identity.raw)}", device))
    return tuple(found)
