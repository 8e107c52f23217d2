"""Sleeping without a gate, where only calls and a tripwire can notice a use of the weights."""

import collections
import time
from collections.abc import Callable

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._eager import hooks
from weighthost._eager.tensors import is_dense
from weighthost._eager.tripwire import Tripwire
from weighthost._model import attached_model
from weighthost._segments import cuda
from weighthost._sleep.gated import uses_cuda
from weighthost._weights import graphs
from weighthost._weights.mapping import Mapping

ADVICE = "start the process with `weightctl run --sleep-after SECONDS`"

_wires: list[Tripwire] = []


def unseen_readers(mapping: Mapping) -> str:
    """What could read the weights without waking the process, if anything. It would fault."""
    owners = (each for each in attached_model.everyone() if each.lease is mapping.lease)
    owner = next(owners, None)
    if owner is None:
        return "the program's views"
    if graphs.may_read(owner.mapped.weights.device):
        return "a CUDA graph"
    if mapping.lease.manifest.runners and not owner.watches():
        return owner.unseen_users()
    with torch_private.no_torch_function():
        tensors = (t for each in hooks.guarded() for t in (*each.parameters(), *each.buffers()))
        wired = [each for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter)]
        # A view keeps its base alive.
        known = {id(each): each for one in wired for each in (one, torch_private.base_of(one))}
        uses = collections.Counter(t.untyped_storage() for t in known.values() if is_dense(t))
    is_viewed = any(torch_private.storage_users(s) > uses[s] for s in mapping.borrowers.copy())
    return "the program's views" if is_viewed else ""


def _open_gpus() -> list[cuda.Gpu]:
    return [gpu for gpu in cuda.gpus() if gpu.has_context] if uses_cuda() else []


def activity() -> object:
    """Changes with nearly all work of torch's on a GPU."""
    statistics = (torch.cuda.memory_stats_as_nested_dict(gpu.index) for gpu in _open_gpus())
    return [each["allocation"]["all"]["allocated"] for each in statistics]


def watch(on_use: Callable[[], None]) -> None:
    """Call `on_use` before each use of a bound module's tensors, and let earlier uses end."""
    _wires.append(Tripwire(hooks.guarded(), on_use, harmless=("data_ptr", "untyped_storage")))
    time.sleep(0.01)  # For a thread that has just passed the tripwire's place to queue its work.
    for gpu in _open_gpus():
        gpu.synchronize()


def stop_watching() -> None:
    while _wires:
        _wires.pop().remove()
