"""A failed swap of a vmm segment leaves the old one mapped. Needs no GPU."""

import contextlib
from unittest import mock

import pytest

from weighthost._segments import cuda
from weighthost._segments.base import Handle
from weighthost._segments.vmm import Vmm
from weighthost.errors import DeviceError

ADDRESS, OLD, NEW = 4096, Handle(64, fd=10), Handle(64, fd=11)


@pytest.mark.parametrize("failing", ["every import", "the new mapping"])
def test_a_failed_remap_leaves_the_old_segment_mapped(monkeypatch, failing):
    mapped = {ADDRESS: OLD.fd}

    def imported(name, fd, handle_type):
        if failing == "every import":
            raise DeviceError(name)
        return fd

    def call(name, *arguments):
        if name == "cuMemUnmap":
            del mapped[arguments[0]]
        elif name == "cuMemMap":
            if arguments[3] == NEW.fd:
                raise DeviceError(name)
            mapped[arguments[0]] = arguments[3]

    monkeypatch.setattr(cuda, "fetch", imported)
    monkeypatch.setattr(cuda, "call", call)
    gpu = mock.Mock(index=0, has_rdma=False, current=contextlib.nullcontext)
    with pytest.raises(DeviceError):
        Vmm(gpu).remap(ADDRESS, OLD, NEW)
    assert mapped == {ADDRESS: OLD.fd}
