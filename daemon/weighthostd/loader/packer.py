"""Running the kernels of `packing.ptx`. The calling thread must have the GPU's context."""

import contextlib
import ctypes
import functools
import itertools
from pathlib import Path

from weighthost._common.closing import Closing
from weighthost._protocol.record import record
from weighthost._segments import cuda
from weighthost._segments.base import GpuSegment
from weighthost.errors import DeviceError, OutOfMemoryError
from weighthostd.loader.packing import (
    CHUNK_BYTES,
    PACKED_ROW_BYTES,
    PIECE_BYTES,
    ROW_BYTES,
    Layout,
    Run,
)

# A smaller segment is back sooner than the driver has loaded the kernels.
_LEAST_BYTES = 16 << 20


@functools.cache
def _module(gpu: cuda.Gpu) -> int:
    return cuda.fetch("cuModuleLoadData", Path(__file__).with_name("packing.ptx").read_bytes())


def _launch(gpu: cuda.Gpu, name: str, size: int, stream: int, *addresses: int) -> None:
    function = cuda.fetch("cuModuleGetFunction", _module(gpu), name.encode())
    values = [ctypes.c_uint64(each) for each in addresses]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    grid, block = (size // ROW_BYTES, 1, 1), (256, 1, 1)
    cuda.call("cuLaunchKernel", function, *grid, *block, 0, stream, pointers, None)


class Packer(Closing):
    """Packs into a buffer on the GPU. All use of that is in the order of `stream`."""

    def __init__(self, gpu: cuda.Gpu, stream: int) -> None:
        self._gpu, self._stream, self._buffer = gpu, stream, 0

    def survey(self, address: int, size: int) -> Layout:
        """All is plain if there is no room for the buffer, or the driver has no compiler."""
        if size < _LEAST_BYTES or size % CHUNK_BYTES:
            return Layout(size)
        with contextlib.suppress(DeviceError, OutOfMemoryError):
            self._buffer = self._buffer or cuda.fetch("cuMemAlloc_v2", PIECE_BYTES)
            fits = ctypes.create_string_buffer(size // CHUNK_BYTES)
            cuda.call("cuMemsetD8Async", self._buffer, 1, len(fits), self._stream)
            _launch(self._gpu, "pack", size, self._stream, address, 0, self._buffer)
            cuda.call("cuMemcpyDtoHAsync_v2", fits, self._buffer, len(fits), self._stream)
            cuda.call("cuStreamSynchronize", self._stream)
            return Layout.best(size, fits.raw)
        return Layout(size)

    def stored(self, segment: int, run: Run) -> int:
        """Where the run will be as it is stored, until the next call."""
        if not run.is_packed:
            return segment + run.offset
        _launch(self._gpu, "pack", run.size, self._stream, segment + run.offset, self._buffer, 0)
        return self._buffer

    def close(self) -> None:
        if self._buffer:
            self._gpu.release("cuMemFree_v2", self._buffer)


@record
class Rows(GpuSegment):
    """A segment that is sent packed rows. Each goes to the start of its place, for `unpack`."""

    def put(self, offset: int, source: int, size: int, stream: int | None) -> None:
        copy = cuda.Copy2D(
            srcMemoryType=cuda.MEMORY_HOST,
            srcHost=source,
            srcPitch=PACKED_ROW_BYTES,
            dstMemoryType=cuda.MEMORY_DEVICE,
            dstDevice=self.address + offset,
            dstPitch=ROW_BYTES,
            WidthInBytes=PACKED_ROW_BYTES,
            Height=size // PACKED_ROW_BYTES,
        )
        cuda.call("cuMemcpy2DAsync_v2", copy, stream)


def unpack(segment: GpuSegment, layout: Layout, stream: int) -> None:
    for is_packed, chunks in itertools.groupby(layout.chunks, lambda each: each.is_packed):
        if is_packed:
            first, *rest = chunks
            size = first.size + sum(each.size for each in rest)
            _launch(segment.gpu, "unpack", size, stream, segment.address + first.offset)
