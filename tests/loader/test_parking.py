"""Each way by which a parked segment returns to its GPU gives the same bytes."""

import contextlib
import os
import platform
import re
from pathlib import Path

import pytest

from weighthost._segments import cuda as driver
from weighthost._segments.copier import Copier
from weighthost._segments.memfd import Mapping, Memfd
from weighthost._segments.spans import Mapped, read
from weighthost._segments.vmm import Vmm
from weighthostd.loader import parking
from weighthostd.loader.parking import HostCopy, map_if_huge

MiB = 1 << 20
SETTING = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
pytestmark = pytest.mark.skipif(
    tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 7)
    or not (SETTING.exists() and re.search(r"\[(never|advise)\]", SETTING.read_text())),
    reason="needs Linux 6.7, with huge pages for shared memory on request only",
)


def counted_as_huge():
    """The kernel's own count, for this process's shared mappings."""
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return 1024 * int(re.search(r"ShmemPmdMapped: +(\d+)", rollup)[1])


@pytest.mark.parametrize("huge", [False, True])
def test_huge_pages_are_got_and_told_from_small_ones(huge):
    with open(os.memfd_create("test"), "r+b", buffering=0) as file:
        file.truncate(4 * MiB)
        os.pwrite(file.fileno(), b"kept", 0)
        if huge:
            with Mapping(file.fileno(), 4 * MiB, writable=True) as mapping:
                mapping.allocate(0, 4 * MiB)
        assert file.read() == b"kept".ljust(4 * MiB, b"\0")
        os.pwrite(file.fileno(), b"x" * 4 * MiB, 0)
        before = counted_as_huge()
        with Mapping(file.fileno(), 4 * MiB, writable=False) as mapping:
            assert mapping.ends_in_a_huge_page() == huge
            assert counted_as_huge() - before == huge * 2 * MiB
    assert "memfd:test" not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("pages", "pinned", "may_wait"),
    [
        ("kept", 130, False),
        ("kept", 130, True),
        ("huge", 130, True),
        ("small", 0, True),
        ("refused", 64, True),
    ],
)
def test_a_segment_goes_there_and_back_on_cuda(cuda, monkeypatch, pages, pinned, may_wait):
    data, gpu, pin = os.urandom(130 * MiB), driver.gpus()[0], HostCopy.pin

    def pin_a_page_first(copy, offset, size):
        if offset == 64 * MiB:  # The driver pins no page twice.
            flags = driver.HOST_REGISTER_READ_ONLY
            driver.call("cuMemHostRegister_v2", copy.address + offset, 2 * MiB, flags)
            try:
                return pin(copy, offset, size)
            finally:
                driver.call("cuMemHostUnregister", copy.address + offset)
        return pin(copy, offset, size)

    if pages == "small":
        monkeypatch.setattr(HostCopy, "allocate", lambda *_: None)
    if pages == "refused":
        monkeypatch.setattr(HostCopy, "pin", pin_a_page_first)
    with contextlib.ExitStack() as owned:

        def contents(kind, handle):
            owned.callback(os.close, handle.fd)
            return read(Mapped(kind, kind.map(handle), len(data)))

        gpu.make_current()
        device, host = owned.enter_context(Vmm(gpu)), owned.enter_context(Memfd())
        copier = owned.enter_context(Copier())
        original = device.create(len(data))
        owned.callback(os.close, (source := host.sealed(data)).fd)
        copier.copy([(original, 0, Mapped(host, host.map(source), len(data)))])

        ((away, copy),) = parking.park(gpu, [original.export()])
        if pages != "kept":
            copy.close()
            copy = map_if_huge(gpu, away)
        owned.callback(copy.close if copy else int)
        (back,) = parking.unpark(device, [(away, copy)], copier, may_wait=may_wait)
        gpu.synchronize()
        assert (copy.pinned if copy else 0) == pinned * MiB
        same = [contents(host, away) == data, contents(device, back.export()) == data]
        assert same == [True, True]  # pytest would take minutes to show how they differ.
        with pytest.raises(PermissionError):
            os.pwrite(away.fd, b"x", 0)
