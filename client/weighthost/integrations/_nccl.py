"""An NCCL group in which a dead rank is an error for the caller, and not the process's end.

torch's watchdog thread ends a process once an operation of its NCCL group fails or times out, and
no caller can catch that. A group that is made under TORCH_NCCL_BLOCKING_WAIT has no watchdog: there
`Work.wait` aborts the communicator, and raises. So a broadcast uses a twin of the program's group.

`new_group` cannot make the twin, since it needs the ranks outside the group too, or ranks that have
all made equally many groups. This relies on the private calls that `new_group` itself makes.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from weighthost._common.torch import torch

_NO_WATCHDOG = "TORCH_NCCL_BLOCKING_WAIT"

# A communicator takes long to start, so a twin lasts as long as its group.
_twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _unwatched(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    nccl = torch.distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    before, os.environ[_NO_WATCHDOG] = os.environ.get(_NO_WATCHDOG), "1"
    try:
        return nccl(store, rank, size, options)
    finally:
        del os.environ[_NO_WATCHDOG]
        if before is not None:
            os.environ[_NO_WATCHDOG] = before


@contextlib.contextmanager
def twin_of(
    group: Any, device: torch.device, new_backend: Callable[..., Any] = _unwatched
) -> Iterator[Any]:
    """A group of the same ranks, with the same timeout. Every rank of `group` calls this."""
    dist: Any = torch.distributed
    if group not in _twins:
        rank, size = group.rank(), group.size()
        timeout = group._get_backend(device).options._timeout
        store = dist.PrefixStore("weighthost", group.get_group_store())
        # NCCL's own start would wait for a dead rank without end.
        store.set(f"present/{rank}", "")
        store.wait([f"present/{each}" for each in range(size)], timeout)
        twin = dist.ProcessGroup(store, rank, size)
        kind = dist.Backend.backend_type_map["nccl" if device.type == "cuda" else "gloo"]
        twin._set_default_backend(kind)
        twin._register_backend(device, kind, new_backend(store, rank, size, timeout))
        twin._set_group_name(f"weighthost-{group.group_name}")
        _twins[group] = twin
        weakref.finalize(group, twin.abort)
    # torch's functions look a group's ranks up here.
    known = dist.distributed_c10d._world.pg_group_ranks
    known[_twins[group]] = known[group]
    try:
        yield _twins[group]
    finally:
        del known[_twins[group]]
