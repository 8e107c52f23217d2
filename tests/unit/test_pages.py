"""Which pages of a private mapping this process has written."""

import ctypes
import mmap
import os

import pytest

from weighthost._segments import pages
from weighthost._segments.memfd import Memfd

PAGE = mmap.PAGESIZE


@pytest.mark.parametrize("has_pagemap", [True, False])
def test_a_written_page_is_found(monkeypatch, has_pagemap):
    def refuse(*_):
        raise PermissionError

    if not has_pagemap:
        monkeypatch.setattr(pages, "_flags", refuse)
    elif not os.path.exists("/proc/self/pagemap"):
        pytest.skip("this kernel has no pagemap")
    with Memfd() as host:
        handle = host.sealed(b"x" * 3 * PAGE)
        address = host.map(handle)
        os.close(handle.fd)
        assert ctypes.string_at(address, 3 * PAGE) == b"x" * 3 * PAGE
        assert pages.MappedFiles().hold_unwritten(address, 3 * PAGE)
        ctypes.memset(address + PAGE + 9, 0, 1)
        files = pages.MappedFiles()
        assert files.hold(address, 3 * PAGE) and not files.hold(address, 4 * PAGE)
        assert not files.hold_unwritten(address + PAGE - 10, 20)
        assert files.hold_unwritten(address, PAGE) == has_pagemap
