"""Which of a process's tensors are shared, and what the daemon is told about that.

Relies on torch keeping a storage's Python object, with its attributes, for as long as the storage.
So every view of a shared tensor finds the same mark.
"""

from __future__ import annotations

import contextlib
import functools
import time
import weakref
from dataclasses import dataclass

from weighthost._common.torch import torch
from weighthost._eager.tensors import is_dense
from weighthost._protocol import messages
from weighthost._protocol.reports import Unshared
from weighthost._rpc import lease_monitor
from weighthost._weights import writes
from weighthost._weights.views import Weights

WRITTEN = "this process wrote them"
ASKED_FOR = "the process asked for private copies"
MAY_BE_WRITTEN = "buffers and scales, which the engine may write"
SMALL_BUFFERS = "small buffers, which a kernel may write unseen"
FLATTENED = "cuDNN copied them into one block; publish the module from a GPU, or use share"
CONVERTED = "the library converted or initialised them"
NOT_HOSTED = "not among the hosted weights"

_MARK = "_weighthost_mark"

# Nothing tells a process of a write on the CPU, so it looks: this often at most, and so seldom
# that looking takes no more than this share of its time.
_LOOK_SECONDS, _LOOK_SHARE = 1.0, 0.002


class Figures:
    """The bytes of a model that this process shares, and those that it keeps private."""

    def __init__(self, weights: Weights) -> None:
        self.shared: dict[str, int] = {}
        self.private: dict[str, tuple[str, int]] = {}
        self._weights = weights
        self._storages: dict[str, weakref.ref[torch.UntypedStorage]] = {}
        self._is_looking = False

    def clear(self) -> None:
        self.shared, self.private = {}, {}

    def share(self, name: str, storage: torch.UntypedStorage) -> None:
        """Count a storage as shared, until this process writes it."""
        self.shared[name] = storage.nbytes()
        self._storages[name] = weakref.ref(storage)

    def keep_private(self, name: str, size: int, reason: str) -> None:
        self.shared.pop(name, None)
        if size:
            self.private[name] = reason, size

    def lose(self, name: str, reason: str) -> None:
        """Count a shared tensor as private from now on."""
        if (size := self.shared.get(name)) is not None:
            self.keep_private(name, size, reason)

    def recount(self) -> bool:
        """Count written storages as private, and freed ones not at all. True if there are any."""
        before = len(self.shared), len(self.private)
        for name, reference in self._storages.copy().items():
            storage = reference()
            mark: Mark | None = getattr(storage, _MARK, None)
            if storage is None:
                self.shared.pop(name, None)
            elif mark and mark.origin and mark.figures is not self:  # A later build has taken it.
                self.shared.pop(name, None)
                self.private.pop(name, None)
            elif name in self.shared and writes.takes_own_memory(storage):
                self.lose(name, WRITTEN)
        return (len(self.shared), len(self.private)) != before

    def report(self) -> None:
        if self._storages and not self._is_looking:
            self._is_looking = True
            lease_monitor.call_later(_LOOK_SECONDS, functools.partial(_look, weakref.ref(self)))
        by_reason: dict[str, dict[str, int]] = {}
        for name, (reason, size) in self.private.copy().items():
            by_reason.setdefault(reason, {})[name] = size
        unshared = tuple(
            Unshared(reason, sum(sizes.values()), _largest(sizes))
            for reason, sizes in by_reason.items()
        )
        self._weights.lease.notify(messages.Usage(sum(self.shared.copy().values()), unshared))


def _look(reference: weakref.ref[Figures]) -> None:
    figures, began = reference(), time.thread_time()
    if figures is None:
        return
    with contextlib.suppress(OSError):  # An update may close the lease's descriptors.
        if figures.recount():
            figures.report()
    seconds = max(_LOOK_SECONDS, (time.thread_time() - began) / _LOOK_SHARE)
    lease_monitor.call_later(seconds, functools.partial(_look, reference))


def _largest(sizes: dict[str, int]) -> tuple[str, ...]:
    """Few and short enough to keep a report within a frame."""
    names = sorted(sizes, key=lambda name: -sizes[name])[:20]
    return tuple(name[:120] for name in names)


@dataclass(eq=False)
class Mark:
    """On a storage whose memory other processes have too.

    `origin` stands for the storage's bytes, which no update changes. `owner` lives for as long as
    the storage.
    """

    name: str
    address: int
    figures: Figures | None
    origin: str | None = None
    owner: object = None

    def put_on(self, storage: torch.UntypedStorage) -> None:
        setattr(storage, _MARK, self)


def mark_of(tensor: torch.Tensor) -> Mark | None:
    if not is_dense(tensor):
        return None
    storage = tensor.untyped_storage()
    mark: Mark | None = getattr(storage, _MARK, None)
    # A write on a GPU, `resize_` and `share_memory_` each give a storage other memory.
    return mark if mark and mark.address == storage.data_ptr() else None
