"""A failed swap of a vmm segment leaves the old one mapped."""

import os

import pytest

from weighthost._segments.base import Handle
from weighthost._segments.cuda import gpus
from weighthost._segments.vmm import Vmm
from weighthost._weights.views import bytes_at
from weighthost.errors import DeviceError


@pytest.mark.parametrize("failing", ["import", "mapping"])
def test_a_failed_remap_leaves_the_old_segment_mapped_on_cuda(cuda, failing):
    gpu = gpus()[0]
    with Vmm(gpu) as kind, open(os.devnull) as no_segment:

        def filled(value, units):
            segment = kind.create(units * kind.unit)
            bytes_at(segment.address, kind.unit, gpu, None).fill_(value)
            gpu.synchronize()
            return segment.export()

        old, new, larger = filled(1, 1), filled(2, 1), filled(3, 2)
        shown = bytes_at(address := kind.map(old), old.size, gpu, None)
        # The driver maps a segment only whole.
        fd = no_segment.fileno() if failing == "import" else larger.fd
        with pytest.raises(DeviceError):
            kind.remap(address, old, Handle(old.size, fd))
        assert shown.unique().tolist() == [1]
        kind.remap(address, old, new)
        assert shown.unique().tolist() == [2]
    for each in (old, new, larger):
        os.close(each.fd)
