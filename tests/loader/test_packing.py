"""The stored form of a parked segment. test_parking.py has a GPU write and read it."""

import hashlib
import os

import pytest

import packed
from weighthost._common import linux
from weighthost._protocol.manifest import Part
from weighthost._protocol.messages import Lent
from weighthost._segments.spans import read
from weighthost.errors import WeightHostError
from weighthostd.loader.digests import readable
from weighthostd.loader.packing import CHUNK_BYTES, PIECE_BYTES, Layout


@pytest.fixture
def memfd():
    with open(linux.memfd_create("test"), "wb") as file:
        yield file


def test_a_packed_segment_is_read_without_a_gpu(memfd):
    data, fits = packed.mixed()
    memfd.write(packed.pack(data))
    memfd.flush()
    assert Layout.of(memfd.fileno(), len(data)).packed == fits
    lent = Lent(None, (Part(bytes(16), "memfd", len(data)),))
    with readable(None, lent, [os.dup(memfd.fileno())]) as (source,):
        assert hashlib.sha256(read(source)).digest() == hashlib.sha256(data).digest()
        for start in (1, 24 * CHUNK_BYTES - 3, 25 * CHUNK_BYTES - 40_001):
            assert read(source.part(start, 70_001)) == data[start : start + 70_001]


def test_what_gains_nothing_stays_plain():
    assert not Layout.best(64 * CHUNK_BYTES, bytes(62) + b"\1\1").packed
    assert Layout.best(512 * CHUNK_BYTES, b"\1" * 512).stored_bytes == 400 * CHUNK_BYTES


@pytest.mark.parametrize("fits", [b"", b"\1" * 200, b"\1\1\0" * 66 + b"\0\1"])
@pytest.mark.parametrize("most", [16 << 20, PIECE_BYTES])
def test_runs_cover_the_segment_and_keep_to_their_pieces(fits, most):
    layout, offset, end = Layout(200 * CHUNK_BYTES, fits), 0, 0
    for start, runs in layout.pieces(most):
        for run in runs:
            assert run.offset == offset and run.at >= max(start, end) and run.stored_bytes <= most
            offset, end = offset + run.size, run.at + run.stored_bytes
            assert end <= min(start + PIECE_BYTES, layout.stored_bytes - len(layout.table))
    assert offset == layout.size


def test_an_unknown_format_is_refused(memfd):
    memfd.truncate(CHUNK_BYTES)
    with pytest.raises(WeightHostError, match="later release"):
        Layout.of(memfd.fileno(), 2 * CHUNK_BYTES)
