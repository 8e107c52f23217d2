"""Which of a process's tensors are shared, and what the daemon is told about that.

Relies on torch keeping a storage's Python object, with its attributes, for as long as the storage.
So every view of a shared tensor finds the same mark.
"""

from __future__ import annotations

from dataclasses import dataclass

from weighthost._common.torch import torch
from weighthost._eager.tensors import is_dense
from weighthost._protocol import messages
from weighthost._protocol.reports import Unshared
from weighthost._rpc import lease_monitor
from weighthost._weights.views import Weights

WRITTEN = "this process wrote them"
ASKED_FOR = "the process asked for private copies"
MAY_BE_WRITTEN = "buffers, which forward may write"
FLATTENED = "cuDNN copied them into one block; publish the module from a GPU, or use share"
CONVERTED = "the library converted or initialised them"
NOT_HOSTED = "not among the hosted weights"

_MARK = "_weighthost_mark"


class Figures:
    """The bytes of a model that this process shares, and those that it keeps private."""

    def __init__(self, weights: Weights) -> None:
        self.shared: dict[str, int] = {}
        self.private: dict[str, tuple[str, int]] = {}
        self._weights = weights

    def keep_private(self, name: str, size: int, reason: str) -> None:
        self.shared.pop(name, None)
        if size:
            self.private[name] = reason, size

    def wrote(self, name: str, reason: str = WRITTEN) -> None:
        if (size := self.shared.get(name)) is not None:
            self.keep_private(name, size, reason)
            # Writes come in runs, as when an optimiser steps. One report follows the last.
            lease_monitor.call_later(0.05, self.report)

    def report(self) -> None:
        by_reason: dict[str, dict[str, int]] = {}
        for name, (reason, size) in self.private.copy().items():
            by_reason.setdefault(reason, {})[name] = size
        unshared = tuple(
            Unshared(reason, sum(sizes.values()), _largest(sizes))
            for reason, sizes in by_reason.items()
        )
        self._weights.lease.notify(messages.Usage(sum(self.shared.copy().values()), unshared))


def _largest(sizes: dict[str, int]) -> tuple[str, ...]:
    """Few and short enough to keep a report within a frame."""
    names = sorted(sizes, key=lambda name: -sizes[name])[:20]
    return tuple(name[:120] for name in names)


@dataclass(eq=False)
class Mark:
    """On a storage whose memory other processes have too.

    `origin` stands for the storage's bytes, which no update changes. `owner` lives for as long as
    the storage. `copy` takes the place of a `read_only` storage in each tensor that is written.
    """

    name: str
    address: int
    figures: Figures | None
    read_only: bool = False
    origin: str | None = None
    owner: object = None
    written: bool = False
    copy: torch.UntypedStorage | None = None

    def put_on(self, storage: torch.UntypedStorage) -> None:
        setattr(storage, _MARK, self)


def mark_of(tensor: torch.Tensor) -> Mark | None:
    if not is_dense(tensor):
        return None
    storage = tensor.untyped_storage()
    mark: Mark | None = getattr(storage, _MARK, None)
    # `share_memory_` gives a storage other memory.
    return mark if mark and mark.address == storage.data_ptr() else None
