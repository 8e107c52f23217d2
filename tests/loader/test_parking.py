"""Each way by which a parked segment returns to its GPU gives the same bytes."""

import contextlib
import os
import platform
import re
from pathlib import Path

import pytest

import packed
from weighthost._common import linux
from weighthost._segments import cuda as driver
from weighthost._segments.base import Handle
from weighthost._segments.copier import Copier
from weighthost._segments.memfd import Mapping, Memfd
from weighthost._segments.spans import Mapped, read
from weighthost._segments.vmm import Vmm
from weighthostd.loader import parking
from weighthostd.loader.packing import Layout, Unpacked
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
    with open(linux.memfd_create("test"), "r+b", buffering=0) as file:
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


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("pages", "may_wait"),
    [("kept", False), ("kept", True), ("huge", True), ("small", True), ("refused", True)],
)
def test_a_segment_goes_there_and_back_on_cuda(cuda, monkeypatch, pages, may_wait, is_packed):
    data, fits = packed.mixed() if is_packed else (os.urandom(130 * MiB), b"")
    gpu, pin = driver.gpus()[0], HostCopy.pin

    def pin_a_page_first(copy, start):
        if start == 64 * MiB:  # The driver pins no page twice.
            flags = driver.HOST_REGISTER_READ_ONLY
            driver.call("cuMemHostRegister_v2", copy.address + start, 2 * MiB, flags)
            try:
                return pin(copy, start)
            finally:
                driver.call("cuMemHostUnregister", copy.address + start)
        return pin(copy, start)

    if pages == "small":
        monkeypatch.setattr(HostCopy, "allocate", lambda *_: None)
    if pages == "refused":
        monkeypatch.setattr(HostCopy, "pin", pin_a_page_first)
    with contextlib.ExitStack() as owned:
        gpu.make_current()
        device, host = owned.enter_context(Vmm(gpu)), owned.enter_context(Memfd())
        copier = owned.enter_context(Copier())
        original = device.create(len(data))
        owned.callback(os.close, (source := host.sealed(data)).fd)
        copier.copy([(original, 0, Mapped(host, host.map(source), len(data)))])

        ((away, copy),) = parking.park(gpu, [original.export()])
        owned.callback(os.close, away)
        layout = Layout.of(away, len(data))
        assert layout.packed == fits
        if pages != "kept":
            copy.close()
            copy = map_if_huge(gpu, Handle(len(data), away))
        owned.callback(copy.close if copy else int)
        with parking.Returns(gpu, copier) as returns:
            returns.start([(Handle(len(data), away), copy)], may_wait=may_wait)
            (back,) = returns.finish()
        owned.callback(os.close, back)
        pinned = {"small": 0, "refused": 64 * MiB}.get(pages, layout.stored_bytes)
        assert (copy.pinned if copy else 0) == pinned
        on_gpu = Mapped(device, device.map(Handle(len(data), back)), len(data))
        same = [read(each) == data for each in (Unpacked(away, layout, 0, len(data)), on_gpu)]
        assert same == [True, True]  # pytest would take minutes to show how they differ.
        with pytest.raises(PermissionError):
            os.pwrite(away, b"x", 0)
