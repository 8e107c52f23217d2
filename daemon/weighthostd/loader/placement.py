"""Choosing devices and kinds of segment for a source, and checking that its code can run there.

As a program, this prints the number of the GPU that its argument names, or exits with an error.
"""

import contextlib
import sys

from weighthost._protocol.manifest import Target
from weighthost._protocol.messages import Load
from weighthost._protocol.names import CPU
from weighthost._segments import cuda, mps, targets
from weighthost._segments.base import SegmentKind
from weighthost._segments.ipc import Allocate, Ipc
from weighthost._segments.memfd import HugeMemfd
from weighthost._segments.vmm import Vmm
from weighthost.errors import DeviceError, IncompatibleError, WeightHostError
from weighthostd.core.jobs import Job
from weighthostd.loader.contents import Contents

# The GPUs on which this process has a CUDA context.
started: set[cuda.Gpu] = set()


def choose(job: Job, contents: Contents, holder: Allocate | None) -> list[SegmentKind]:
    """One kind of segment for each device that is to have a copy."""
    target, request = contents.target, job.request
    if target is None:
        return _anywhere(job, holder)
    targets.check_machine(request.name, target)
    if target.device == CPU:
        if request.handles or set(request.devices) - {CPU}:
            option = "--handles" if request.handles else "--device"
            raise IncompatibleError(
                f"{request.name} was compiled for the CPU; leave {option} out, or compile it again "
                "on the GPU"
            )
        targets.check_processor(request.name, target)
        return [HugeMemfd()]
    if target.device != "cuda":
        raise IncompatibleError(
            f"{request.name} was compiled for {target.device}; weighthost serves cpu and cuda only"
        )
    devices = request.devices or [each for each in job.current if each != CPU] or [job.default]
    if CPU in devices:
        who = "the load" if request.devices else "the daemon"
        raise IncompatibleError(
            f"{request.name} was compiled for CUDA, but {who} says --device cpu; pass --device "
            "cuda:N, or compile it again for the CPU"
        )
    try:
        gpus = dict.fromkeys(find_gpu(each) for each in devices)
    except DeviceError as error:
        raise IncompatibleError(f"{request.name} was compiled for CUDA, but {error}") from None
    return [_kind_on(gpu, request, target, holder) for gpu in gpus]


def _anywhere(job: Job, holder: Allocate | None) -> list[SegmentKind]:
    """Weights without code go to any device, and unless told otherwise to a GPU if there is one."""
    request = job.request
    gpus: dict[cuda.Gpu | None, None] = {}
    for device in request.devices or job.current or (job.default,):
        try:
            gpus[None if device == CPU else find_gpu(device)] = None
        except DeviceError:
            if device != "auto" or request.handles or not cuda.no_gpu():
                raise
            gpus[None] = None
    if request.handles and not any(gpus):
        raise IncompatibleError(f"{request.handles} handles are for GPUs; leave --handles out")
    return [_kind_on(gpu, request, Target("cuda"), holder) if gpu else HugeMemfd() for gpu in gpus]


def find_gpu(device: str) -> cuda.Gpu:
    try:
        visible = cuda.gpus()
    except DeviceError as error:
        if cuda.no_gpu():
            raise DeviceError(
                f"the daemon has no GPU: {error}; `weightctl doctor` says what to check"
            ) from None
        raise DeviceError(
            f"the daemon cannot start the NVIDIA driver: {error}. {cuda.START_ADVICE}. "
            "For the CPU, pass --device cpu"
        ) from None
    for gpu in visible:
        if device in ("auto", str(gpu), gpu.uuid):
            return gpu
    known = ", ".join(f"{gpu} ({gpu.uuid})" for gpu in visible)
    raise DeviceError(f"the daemon has no {device}; choose one of {known}")


def start_context(gpu: cuda.Gpu | None) -> None:
    """A small context, since a loader's kernels need no stack. A failure shows at the next call."""
    if gpu and gpu not in started:
        with contextlib.suppress(WeightHostError):
            gpu.shrink_context()
            started.add(gpu)


def _kind_on(gpu: cuda.Gpu, request: Load, target: Target, holder: Allocate | None) -> SegmentKind:
    targets.check_gpu(request.name, target, gpu)
    if request.handles == "ipc":
        return Ipc(gpu, holder)
    if not gpu.has_vmm:
        raise IncompatibleError(
            f"the driver has no vmm handles on {gpu}; upgrade it, or pass --handles ipc, with "
            "which a kernel that writes a weight changes it for every process"
        )
    return Vmm(gpu)


if __name__ == "__main__":
    mps.avoid()
    try:
        print(find_gpu(sys.argv[1]))
    except WeightHostError as failure:
        sys.exit(str(failure))
