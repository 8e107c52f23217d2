"""`weightctl doctor`: try what a client needs, and say how to mend what fails."""

import contextlib
import importlib.metadata
import os
import stat
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import click

from weighthost._client import Client
from weighthost._common import render
from weighthost._common.patches import Library
from weighthost._common.torch_private import TORCH
from weighthost._protocol.reports import ModelInfo
from weighthost._run import following
from weighthost._run.install import ADAPTERS
from weighthost._segments import cuda, ipc, mps
from weighthost._segments.base import Handle, SegmentKind
from weighthost._segments.memfd import Memfd
from weighthost._segments.vmm import Vmm
from weighthost._sleep import why_contexts_cannot_sleep
from weighthost.errors import AccessDeniedError, WeightHostError
from weighthost.integrations._vllm import engine

# A client of MPS that gets no context in this time is queued behind another user's server.
_MPS_SECONDS = 20
_MPS_CLIENT = """
import sys
from weighthost._segments import base, cuda, vmm
uuid, size, fd = sys.argv[1:]
gpu = next(each for each in cuda.gpus() if each.uuid == uuid)
vmm.Vmm(gpu).map(base.Handle(int(size), int(fd)))
"""

_GPU_ADVICE = "See that `nvidia-smi` lists the GPU here, and CUDA_VISIBLE_DEVICES does not hide it"
_COLOURS = {"ok": "green", "note": "yellow", "FAIL": "red"}


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def examine(socket: str | None) -> bool:
    """Print each finding as it is made. Returns whether nothing failed."""
    failed = []
    for verdict, subject, text in _findings(socket):
        click.echo(f"{click.style(verdict.ljust(4), fg=_COLOURS[verdict])}  {subject:<11}  {text}")
        if verdict == "FAIL":
            failed.append(subject)
    if failed:
        click.echo(f"Error: mend what failed above ({', '.join(failed)})", err=True)
    return not failed


def _findings(socket: str | None) -> Iterator[Finding]:
    models: list[ModelInfo] = []
    try:
        status, models = Client(socket).status(), Client(socket).list()
    except WeightHostError as error:
        subject = "permissions" if isinstance(error, AccessDeniedError) else "socket"
        yield Finding("FAIL", subject, str(error))
    else:
        yield Finding("ok", "socket", f"weighthostd {status.version} answers at {status.socket}")
        yield _permissions(status.socket)
    yield _segment(Memfd(), "run on Linux 3.17 or later, with memfd_create allowed")

    gpus: tuple[cuda.Gpu, ...] = ()
    pipes = mps.pipe_directory()
    under_mps = mps.is_running(pipes)
    # As a loader does, so that these checks never wait for an MPS server.
    outside_mps = mps.avoid()
    try:
        gpus = cuda.gpus()
    except WeightHostError as error:
        if cuda.no_gpu():
            yield Finding("note", "driver", f"{error}; only CPU models will work. {_GPU_ADVICE}")
        else:
            yield Finding("FAIL", "driver", f"{error}. {cuda.START_ADVICE}")
    for gpu in gpus:
        yield from _gpu(gpu, under_mps=under_mps)
    if gpus:
        yield _sleep()
    if gpus and under_mps:
        yield _mps(gpus[0], pipes, outside=outside_mps)
    on_gpus = {model.name for model in models if model.gpu_uuid}
    reachable = {model.name for model in models if model.gpu_uuid in {gpu.uuid for gpu in gpus}}
    if unreachable := render.some(sorted(on_gpus - reachable)):
        yield Finding("FAIL", "driver", f"no visible GPU holds {unreachable}. {_GPU_ADVICE}")
    yield _torch(gpu_present=bool(gpus), gpu_needed=bool(on_gpus))
    yield from _patches()


def _permissions(socket: str) -> Finding:
    directory = os.path.dirname(socket)
    mode = os.stat(directory).st_mode if os.path.isdir(directory) else 0
    if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
        text = f"any user can replace the socket and hand clients code; `chmod o-w {directory}`"
        return Finding("note", "permissions", text)
    return Finding("ok", "permissions", f"uid {os.getuid()} may attach")


@contextlib.contextmanager
def _exported(kind: SegmentKind) -> Iterator[Handle]:
    with kind:
        handle = kind.create(1).export()
        try:
            yield handle
        finally:
            os.close(handle.fd)


def _segment(kind: SegmentKind, remedy: str) -> Finding:
    place = f" on {kind.gpu}" if kind.gpu else ""
    try:
        with _exported(kind) as handle:
            kind.map(handle)
    except (WeightHostError, OSError) as error:
        return Finding("FAIL", kind.name, f"{error}{place}; {remedy}")
    return Finding("ok", kind.name, f"a segment was made, exported and mapped{place}")


def driver_finding(version: int, gpu: str) -> Finding:
    """`version` is as cuDriverGetVersion counts. No supported torch runs below CUDA 12.0."""
    release = "CUDA {}.{}".format(*divmod(version // 10, 100))
    if version < 12000:
        return Finding("FAIL", "driver", f"{release} is too old; install driver 525 or later")
    return Finding("ok", "driver", f"{release}; {gpu}")


def mode_finding(mode: int, gpu: str, *, under_mps: bool) -> Finding:
    remedy = "an administrator can change that with `nvidia-smi -c DEFAULT`"
    if mode == cuda.COMPUTE_MODE_PROHIBITED:
        return Finding("FAIL", "mode", f"{gpu} is PROHIBITED, so no process may use it; {remedy}")
    if mode == cuda.COMPUTE_MODE_EXCLUSIVE_PROCESS and not under_mps:
        return Finding(
            "FAIL",
            "mode",
            f"{gpu} is in EXCLUSIVE_PROCESS mode, so a loader and a client cannot both use it; "
            f"{remedy}, or run the daemon and its clients under one MPS server",
        )
    return Finding("ok", "mode", f"several processes may use {gpu}")


def _sleep() -> Finding:
    if why := why_contexts_cannot_sleep():
        return Finding("note", "sleep", f"only the weights can sleep here: {why}")
    return Finding("ok", "sleep", "a CUDA context behind the gate was suspended and restored")


def _mps(gpu: cuda.Gpu, pipes: Path, *, outside: bool) -> Finding:
    """Whether a client of MPS can map a segment that was made as a loader makes it."""
    if not gpu.has_vmm:
        return Finding("note", "mps", f"runs in {pipes}, and was not tried: {gpu} has no vmm")
    try:
        with _exported(Vmm(gpu)) as handle:
            subprocess.run(
                [sys.executable, "-c", _MPS_CLIENT, gpu.uuid, str(handle.size), str(handle.fd)],
                env=os.environ | {mps.PIPE_DIRECTORY: str(pipes)},
                pass_fds=[handle.fd],
                capture_output=True,
                text=True,
                timeout=_MPS_SECONDS,
                check=True,
            )
    except subprocess.TimeoutExpired:
        why = f"a client got no context in {_MPS_SECONDS} s"
    except subprocess.CalledProcessError as error:
        why = (error.stderr.splitlines() or [str(error)])[-1]
    except (WeightHostError, OSError) as error:
        why = str(error)
    else:
        if outside:
            text = "a client of it mapped a segment; loaders stay outside it, whoever their user is"
            return Finding("ok", "mps", f"runs in {pipes}: {text}")
        return Finding(
            "note",
            "mps",
            f"runs in {pipes}, and a GPU is in EXCLUSIVE_PROCESS mode, so loaders must join it: "
            f"run the daemon as the clients' user, with the same {mps.PIPE_DIRECTORY}",
        )
    return Finding(
        "FAIL",
        "mps",
        f"runs in {pipes}, but {why}. It serves one user at a time; set {mps.PIPE_DIRECTORY} to a "
        "directory of this user's own",
    )


def _gpu(gpu: cuda.Gpu, *, under_mps: bool) -> Iterator[Finding]:
    capability = "".join(map(str, gpu.capability))
    described = f"{gpu} is {gpu.name}, sm_{capability}, {gpu.uuid}"
    yield driver_finding(cuda.fetch("cuDriverGetVersion"), described)
    yield mode_finding(gpu.compute_mode, str(gpu), under_mps=under_mps)
    if gpu.has_vmm:
        yield _segment(Vmm(gpu), "free some of its memory, or load with --handles ipc")
    else:
        yield Finding(
            "note", "vmm", f"{gpu} has none; upgrade the driver, or load with --handles ipc"
        )
    try:
        gpu.release("cuMemFree_v2", ipc.allocate(gpu, ipc.BLOCK_BYTES)[0])
    except WeightHostError as error:
        yield Finding("note" if gpu.has_vmm else "FAIL", "ipc", f"{error} on {gpu}; use vmm")
    else:
        yield Finding("ok", "ipc", f"a segment was made and exported on {gpu}")


def _torch(*, gpu_present: bool, gpu_needed: bool) -> Finding:
    remedy = f"install a torch from {TORCH.releases}"
    try:
        import torch
    except (ImportError, OSError) as error:
        return Finding("FAIL", "torch", f"cannot be imported ({error}); {remedy}")
    if not TORCH.covers(torch.__version__):
        return Finding("FAIL", "torch", f"{torch.__version__} is not supported; {remedy}")
    if gpu_present and not torch.cuda.is_available():
        return Finding(
            "FAIL" if gpu_needed else "note",
            "torch",
            f"{torch.__version__} cannot use the GPU; install a CUDA build that suits the driver",
        )
    return Finding("ok", "torch", f"{torch.__version__}; compile packages with this same release")


def _patches() -> Iterator[Finding]:
    """What the adapters patch in each installed library. None of those is imported."""
    patched: dict[Library, list[str]] = {}
    for adapter in (*ADAPTERS, *following.ADAPTERS, engine.ADAPTER):
        patched.setdefault(adapter.library, []).extend(adapter.wrappers)
    for library, names in patched.items():
        try:
            version = importlib.metadata.version(library.name)
        except importlib.metadata.PackageNotFoundError:
            continue
        text = f"{library.name} {version}: {', '.join(dict.fromkeys(names))}"
        if library.covers(version):
            yield Finding("ok", "patches", text)
        else:
            yield Finding("note", "patches", f"{text}; they were written for {library.releases}")
