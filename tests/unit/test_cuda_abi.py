"""Our declarations of the driver API, held to NVIDIA's own bindings. Needs no GPU."""

import ctypes

import pytest
from cuda.bindings import driver

from weighthost._segments import cuda

ATTRIBUTE = driver.CUdevice_attribute
CONSTANTS = {
    "ERROR_OUT_OF_MEMORY": driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,
    "ERROR_STUB_LIBRARY": driver.CUresult.CUDA_ERROR_STUB_LIBRARY,
    "ERROR_NO_DEVICE": driver.CUresult.CUDA_ERROR_NO_DEVICE,
    "ATTRIBUTE_COMPUTE_MODE": ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE,
    "COMPUTE_MODE_PROHIBITED": driver.CUcomputemode.CU_COMPUTEMODE_PROHIBITED,
    "COMPUTE_MODE_EXCLUSIVE_PROCESS": driver.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS,
    "STREAM_NON_BLOCKING": driver.CUstream_flags.CU_STREAM_NON_BLOCKING,
    "ATTRIBUTE_CAPABILITY_MAJOR": ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    "ATTRIBUTE_CAPABILITY_MINOR": ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    "ATTRIBUTE_VMM": ATTRIBUTE.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    "ATTRIBUTE_POSIX_HANDLES": (
        ATTRIBUTE.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
    ),
    "ATTRIBUTE_RDMA_WITH_VMM": (
        ATTRIBUTE.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
    ),
    "ALLOCATION_PINNED": driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED,
    "HANDLE_POSIX": driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    "LOCATION_DEVICE": driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE,
    "ACCESS_READ": driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ,
    "ACCESS_READ_WRITE": driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    "GRANULARITY_RECOMMENDED": (
        driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    ),
    "IPC_LAZY_PEER_ACCESS": driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
    "EVENT_DISABLE_TIMING": driver.CUevent_flags.CU_EVENT_DISABLE_TIMING,
    "HOST_REGISTER_READ_ONLY": driver.CU_MEMHOSTREGISTER_READ_ONLY,
    "LIMIT_STACK_SIZE": driver.CUlimit.CU_LIMIT_STACK_SIZE,
    "LIMIT_PRINTF_FIFO_SIZE": driver.CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE,
    "LIMIT_MALLOC_HEAP_SIZE": driver.CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE,
    "USER_OBJECT_NO_DESTRUCTOR_SYNC": driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
    "CAPTURE_RELAXED": driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
    "MEMORY_HOST": driver.CUmemorytype.CU_MEMORYTYPE_HOST,
    "MEMORY_DEVICE": driver.CUmemorytype.CU_MEMORYTYPE_DEVICE,
    "GRAPH_USER_OBJECT_MOVE": driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE,
}


def test_every_constant_has_nvidia_s_value():
    ours = {name: value for name, value in vars(cuda).items() if type(value) is int}
    ours.pop("_started_in", None)
    assert ours == {name: int(value) for name, value in CONSTANTS.items()}


def test_structures_are_laid_out_as_nvidia_s():
    location = cuda.Location(cuda.LOCATION_DEVICE, 5)
    properties = cuda.AllocationProperties(cuda.ALLOCATION_PINNED, cuda.HANDLE_POSIX, location)
    properties.allocFlags = cuda.AllocationFlags(7, 1, 2)
    theirs = driver.CUmemAllocationProp(ctypes.addressof(properties))
    assert (int(theirs.type), int(theirs.requestedHandleTypes)) == (1, 1)
    assert (theirs.location.id, theirs.allocFlags.compressionType) == (5, 7)
    assert (theirs.allocFlags.gpuDirectRDMACapable, theirs.allocFlags.usage) == (1, 2)

    rights = cuda.AccessDescription(location, cuda.ACCESS_READ_WRITE)
    theirs = driver.CUmemAccessDesc(ctypes.addressof(rights))
    assert (theirs.location.id, int(theirs.flags)) == (5, 3)
    assert ctypes.sizeof(cuda.IpcHandle) == driver.CU_IPC_HANDLE_SIZE

    names = [name for name, _ in cuda.Copy2D._fields_]
    copy = cuda.Copy2D(*[1 if "Type" in name else 10 + at for at, name in enumerate(names)])
    theirs = driver.CUDA_MEMCPY2D(ctypes.addressof(copy))
    assert [int(getattr(theirs, name)) for name in names] == [getattr(copy, n) for n in names]


@pytest.mark.parametrize("name", cuda.SIGNATURES)
def test_every_function_exists(name):
    assert callable(getattr(driver, name.removesuffix("_v2")))
