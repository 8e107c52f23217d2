"""Storages that stand for hosted tensors, and giving the process its own copy of a written one.

On the CPU the kernel copies the pages that are written. On a GPU the `guard` reports a write before
it happens, and the storage's memory is exchanged for a copy, so that all its tensors follow.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from dataclasses import dataclass, field, replace

from weighthost._common import storages
from weighthost._common.torch import torch
from weighthost._segments import pages
from weighthost._weights import awake, graphs, guard
from weighthost._weights.mapping import Mapping, Region, lock
from weighthost.errors import UsageError

# Relies on torch keeping a storage's Python object, with its attributes, as long as the storage.
_LOAN = "_weighthost_loan"

_COMPARED_BYTES = 1 << 20


@dataclass(eq=False)
class Loan:
    """On a storage that stands for the manifest's tensor `index`, which is mapped at `address`."""

    mapping: Mapping
    index: int
    address: int
    since: float = field(default_factory=time.monotonic)
    # Where the storage's own copy is, once it has one. A swap gives that the new values.
    copied_to: int | None = None
    # The shared memory then stays mapped, since another thread's kernel may be reading it.
    kept: object = None
    # On the CPU: what `is_written` last found.
    was_written: bool = False

    @property
    def place(self) -> object:
        """Equal for all loans of the same bytes, at whatever address."""
        entry = self.mapping.lease.manifest.tensors[self.index]
        return self.mapping, entry.segment, entry.offset

    @property
    def region(self) -> Region:
        return self.mapping.regions[self.mapping.lease.manifest.tensors[self.index].segment]

    def put_on(self, storage: torch.UntypedStorage) -> None:
        if self.address in self.region.own:
            raise UsageError(
                f"this process has written {self.mapping.lease.model.name} under a CUDA graph, and "
                "no longer sees its hosted bytes; attach it again"
            )
        setattr(storage, _LOAN, self)
        if self.copied_to is None and guard.is_needed(storage.device):
            graphs.watch()
            guard.watch(storage, make_own)
        self.mapping.borrowers.add(storage)
        self.mapping.before_sleep = _note_writes


def loan_of(storage: torch.UntypedStorage) -> Loan | None:
    """None too once `resize_` or `share_memory_` has given the storage other memory."""
    loan: Loan | None = getattr(storage, _LOAN, None)
    return loan if loan and storage.data_ptr() in (loan.address, loan.copied_to) else None


def has_left(storage: torch.UntypedStorage) -> bool:
    """Whether a storage was on shared memory, and the program has given it other memory."""
    return hasattr(storage, _LOAN) and loan_of(storage) is None


def lend(borrower: torch.UntypedStorage, lent: torch.UntypedStorage) -> None:
    """Give a storage the memory and the loan of `lent`, which gets the storage's own to free."""
    loan = loan_of(lent)
    assert loan is not None
    storages.exchange(borrower, lent)
    replace(loan).put_on(borrower)


def is_written(storage: torch.UntypedStorage) -> bool:
    """Whether a storage that stood for a hosted tensor has been written, or is a copy."""
    loan = loan_of(storage)
    if loan is None:
        return has_left(storage)
    if loan.copied_to is not None or guard.is_watched(storage):
        return loan.copied_to is not None
    with lock:
        if not loan.mapping.asleep:
            loan.was_written = _has_written_pages(loan, storage)
    return loan.was_written


def takes_own_memory(storage: torch.UntypedStorage) -> bool:
    """Whether the storage has been written, or copied along with one that was."""
    loan = loan_of(storage)
    return bool(loan and loan.region.own) or is_written(storage)


def _note_writes(mapping: Mapping) -> None:
    for storage in mapping.borrowers.copy():
        is_written(storage)


def _has_written_pages(loan: Loan, storage: torch.UntypedStorage) -> bool:
    start, end = loan.address, loan.address + storage.nbytes()
    try:
        runs = [(max(at, start), min(at + n, end)) for at, n in pages.written(start, end - start)]
        # Only the first and the last page can have been written for the sake of a neighbour.
        if any(high - low >= 2 * mmap.PAGESIZE for low, high in runs):
            return True
    except (FileNotFoundError, PermissionError):
        # gVisor has no pagemap, and a process that has changed its user may not open its own.
        runs = [(at, min(at + _COMPARED_BYTES, end)) for at in range(start, end, _COMPARED_BYTES)]
    return any(_differs(loan, low, ctypes.string_at(low, high - low)) for low, high in runs)


def _differs(loan: Loan, address: int, present: bytes) -> bool:
    """Whether the bytes that the process has at this address are not the hosted ones."""
    lease = loan.mapping.lease
    entry = lease.manifest.tensors[loan.index]
    segment = lease.fds[lease.manifest.segments[entry.segment].descriptor]
    return present != os.pread(segment, len(present), entry.offset + address - loan.address)


def make_own(storage: torch.UntypedStorage) -> None:
    """Give a storage memory of its own, in which even a raw pointer may write."""
    loan = loan_of(storage)
    if loan is None or loan.copied_to is not None:
        return
    with awake.stay_awake(), lock:
        if loan.copied_to is not None:
            return
        if storage.device.type == "cuda" and graphs.captured_since(loan.since):
            _copy_in_place(storage, loan)
            return
        copy = storage.clone()
        if storage.device.type == "cuda":  # The next read may come on another stream.
            torch.cuda.current_stream(storage.device).synchronize()
        loan.copied_to, loan.kept = copy.data_ptr(), copy
        storages.exchange(storage, copy)


def _copy_in_place(storage: torch.UntypedStorage, loan: Loan) -> None:
    """A graph has to see the write, so a copy of the whole segment takes the same addresses."""
    mapping = loan.mapping
    entry = mapping.lease.manifest.tensors[loan.index]
    users = sum(each.data_ptr() == loan.address for each in mapping.borrowers.copy())
    if users > 1 or not mapping.keeps_addresses:
        why = "another module or view reads them too" if users > 1 else "they are on ipc handles"
        raise UsageError(
            f"{entry.name} cannot be written while a CUDA graph may read its shared bytes, since "
            f"{why}; write it before the capture, or name it with private=[PATTERN] or "
            "`weightctl run --private PATTERN`"
        )
    if not loan.region.own:
        segment = mapping.lease.manifest.segments[entry.segment]
        if not torch.cuda.is_current_stream_capturing():  # torch waited as the capture began.
            torch.cuda.synchronize(storage.device)
        mapping.kind(segment).make_own(loan.region.address, segment.size)
    loan.region.own.add(loan.address)
    loan.copied_to = loan.address
