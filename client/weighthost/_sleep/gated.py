"""This process's supervisor, which it has if it started behind the gate and uses CUDA."""

import os
import subprocess
import sys

from weighthost._gate import environment
from weighthost._gate.claim import Claim
from weighthost._gate.requests import Place, Requests, Weights
from weighthost._rpc import presence
from weighthost._segments import cuda
from weighthost._weights.mapping import Mapping

_TRIAL_SECONDS = 60

_requests: Requests | None = None


def uses_cuda() -> bool:
    """Makes no call of the driver's, which would count as a use, and wake the process."""
    torch = sys.modules.get("torch")
    has_started = torch and hasattr(torch, "cuda") and torch.cuda.is_initialized()
    return bool(has_started) and not cuda.forked()


def supervisor() -> Requests | None:
    global _requests
    if _requests is None and uses_cuda():
        _requests = Requests.behind(cuda.any_function())
    return _requests


def key_of(mapping: Mapping) -> int:
    return mapping.regions[0].address


def described(mapping: Mapping, *, keeps_memory: bool) -> Weights:
    """What the supervisor needs to unmap the weights, and to map them again."""
    places, fds = [], []
    for region in mapping.leaving():
        segment = mapping.lease.manifest.segments[region.segment]
        gpu, peers = mapping.kind(segment).gpu, mapping.is_open_to_peers
        uuid = gpu.uuid if gpu else ""
        places.append(Place(region.segment, uuid, region.address, segment.size, peers))
        if keeps_memory and not mapping.lease.asleep:  # vLLM's own sleep may have come first.
            fds.append(mapping.lease.fds[segment.descriptor])
    return Weights(Claim.of(mapping.lease), places, fds)


def why_contexts_cannot_sleep() -> str | None:
    """Suspend and restore a new process's context on the first GPU. None means that this worked."""
    if why := environment.why_no_gate():
        return why
    try:
        done = subprocess.run(
            [sys.executable, "-c", f"import {__name__} as gated; gated._trial()"],
            env=os.environ | environment.variables(),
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
    gpu = cuda.gpus()[0]
    gpu.synchronize()
    if not (requests := Requests.behind(cuda.any_function())):
        return print("the dynamic linker has not loaded the gate")
    requests.ask("sleep", {}, {}, None)
    print(requests.ask("look", presence.identity(), set()).note, flush=True)
    gpu.synchronize()


def _after_fork() -> None:
    global _requests
    _requests = None


os.register_at_fork(after_in_child=_after_fork)
