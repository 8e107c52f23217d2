"""What only NVIDIA's management library tells. It starts no CUDA."""

import contextlib
from typing import Any

import pynvml

from weighthost.errors import DeviceError


def handle_of(gpu_uuid: str) -> Any:
    """CUDA gives a UUID no prefix, and NVML's prefix tells a GPU from a MIG instance."""
    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid)
    except pynvml.NVMLError_NotFound:
        return pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid.replace("GPU-", "MIG-"))


def memory(gpu_uuid: str) -> tuple[int, int]:
    """A GPU's free and total bytes."""
    try:
        found = pynvml.nvmlDeviceGetMemoryInfo(handle_of(gpu_uuid))
        return int(found.free), int(found.total)
    except pynvml.NVMLError as error:
        raise DeviceError(f"NVML does not tell the free memory of {gpu_uuid} ({error})") from None


def used_bytes(gpu_uuid: str, pid: int) -> int | None:
    """A process's memory on the GPU. NVML may not know a process in another PID namespace."""
    with contextlib.suppress(pynvml.NVMLError):
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle_of(gpu_uuid))
        return next((each.usedGpuMemory for each in processes if each.pid == pid), None)
    return None


def any_is_exclusive() -> bool:
    """Whether a GPU is in EXCLUSIVE_PROCESS mode."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        modes = map(pynvml.nvmlDeviceGetComputeMode, handles)
        return pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS in modes
    return False
