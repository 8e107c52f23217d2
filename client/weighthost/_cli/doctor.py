"""`weightctl doctor`: try what a client needs, and say how to mend what fails."""

import contextlib
import importlib.metadata
import os
import stat
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import click

from weighthost._client import Client
from weighthost._common import render
from weighthost._protocol.manifest import Runner
from weighthost._protocol.reports import ModelInfo
from weighthost._run import following, install
from weighthost._run.modules import TORCH
from weighthost._runner.files import RunnerFiles
from weighthost._segments import cuda, ipc, mps
from weighthost._segments.base import SegmentKind
from weighthost._segments.memfd import Memfd
from weighthost._segments.vmm import Vmm
from weighthost._sleep import why_contexts_cannot_sleep
from weighthost.errors import AccessDeniedError, WeightHostError
from weighthost.integrations._vllm import engine

# CUDA 12.0, as cuDriverGetVersion counts. No supported torch runs on an older driver.
OLDEST_CUDA, OLDEST_DRIVER = 12000, 525

# A client of MPS that gets no context in this time is queued behind another user's server.
_MPS_SECONDS = 20
_MPS_CLIENT = """
import sys
from weighthost._segments import base, cuda, vmm
uuid, size, fd = sys.argv[1:]
gpu = next(each for each in cuda.gpus() if each.uuid == uuid)
vmm.Vmm(gpu).map(base.Handle(int(size), int(fd)))
"""

_COLOURS = {"ok": "green", "note": "yellow", "FAIL": "red"}


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def examine(socket: str | None) -> bool:
    """Print each finding as it is made. Returns whether nothing failed."""
    failed = []
    for finding in _findings(socket):
        verdict = click.style(finding.verdict.ljust(4), fg=_COLOURS[finding.verdict])
        click.echo(f"{verdict}  {finding.subject:<11}  {finding.text}")
        if finding.verdict == "FAIL":
            failed.append(finding.subject)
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
    yield _runner_directory()

    on_gpus = [model for model in models if model.gpu_uuid]
    gpus: tuple[cuda.Gpu, ...] = ()
    pipes = mps.pipe_directory()
    # As a loader does, so that these checks never wait for an MPS server.
    outside_mps = mps.avoid()
    try:
        gpus = cuda.gpus()
    except WeightHostError as error:
        yield _no_driver(error, gpu_needed=bool(on_gpus))
    for gpu in gpus:
        yield from _gpu(gpu, under_mps=mps.is_running(pipes))
    if gpus:
        yield _sleep()
    if gpus and mps.is_running(pipes):
        yield _mps(gpus[0], pipes, outside=outside_mps)
    reachable = {model.name for model in on_gpus if model.gpu_uuid in {gpu.uuid for gpu in gpus}}
    if gpus and (unreachable := sorted({model.name for model in on_gpus} - reachable)):
        yield Finding(
            "FAIL",
            "driver",
            f"this process sees no GPU that holds {render.some(unreachable)}; give it the "
            f"daemon's GPU, or load with --device {gpus[0].uuid}",
        )
    yield _torch(gpu_present=bool(gpus), gpu_needed=bool(on_gpus))
    yield from _patches()


def _permissions(socket: str) -> Finding:
    directory = os.path.dirname(socket)
    mode = os.stat(directory).st_mode if os.path.isdir(directory) else 0
    if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
        return Finding(
            "note",
            "permissions",
            f"any user can replace the socket and hand clients code; `chmod o-w {directory}`",
        )
    return Finding("ok", "permissions", f"uid {os.getuid()} may attach")


def _segment(kind: SegmentKind, remedy: str) -> Finding:
    place = f" on {kind.gpu}" if kind.gpu else ""
    try:
        with kind:
            handle = kind.create(1).export()
            try:
                kind.map(handle)
            finally:
                os.close(handle.fd)
    except (WeightHostError, OSError) as error:
        return Finding("FAIL", kind.name, f"{error}{place}; {remedy}")
    return Finding("ok", kind.name, f"a segment was made, exported and mapped{place}")


def _runner_directory() -> Finding:
    try:
        with Memfd() as host, open(host.create_file(0).export().fd, "rb") as library:
            runner = Runner("model", "weightless", "probe.so", 0)
            with RunnerFiles(runner, [library.fileno()]) as files:
                os.stat(files.library)
                return Finding(
                    "ok", "runners", f"can be opened in {os.path.dirname(files.directory)}"
                )
    except WeightHostError as error:
        return Finding("FAIL", "runners", str(error))
    except OSError as error:
        return Finding("FAIL", "runners", f"{error}; see that /proc is mounted")


def _no_driver(error: WeightHostError, *, gpu_needed: bool) -> Finding:
    if not cuda.no_gpu():
        return Finding("FAIL", "driver", f"{error}. {cuda.START_ADVICE}")
    return Finding(
        "FAIL" if gpu_needed else "note",
        "driver",
        f"{error}; only CPU models will work. For a GPU, see that `nvidia-smi` runs here "
        "and that CUDA_VISIBLE_DEVICES does not hide it",
    )


def driver_finding(version: int, gpu: str) -> Finding:
    release = "CUDA {}.{}".format(*divmod(version // 10, 100))
    if version < OLDEST_CUDA:
        return Finding(
            "FAIL", "driver", f"{release} is too old; install driver {OLDEST_DRIVER} or later"
        )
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
    return Finding("ok", "sleep", "a CUDA context outside MPS was suspended and restored")


def _mps(gpu: cuda.Gpu, pipes: Path, *, outside: bool) -> Finding:
    """Whether a client of MPS can map a segment that was made as a loader makes it."""
    if not gpu.has_vmm:
        return Finding("note", "mps", f"runs in {pipes}, and was not tried: {gpu} has no vmm")
    try:
        with Vmm(gpu) as kind, contextlib.ExitStack() as owned:
            handle = kind.create(1).export()
            owned.callback(os.close, handle.fd)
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
        yield Finding("note", "vmm", f"{gpu} has none, so ipc is used; a newer driver may have it")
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
    adapters = (*install.ADAPTERS, *following.ADAPTERS, engine.ADAPTER)
    for library in dict.fromkeys(each.library for each in adapters):
        try:
            version = importlib.metadata.version(library.name)
        except importlib.metadata.PackageNotFoundError:
            continue
        names = (name for each in adapters if each.library == library for name in each.wrappers)
        text = f"{library.name} {version}: {', '.join(dict.fromkeys(names))}"
        if library.covers(version):
            yield Finding("ok", "patches", text)
        else:
            yield Finding("note", "patches", f"{text}; they were written for {library.releases}")
