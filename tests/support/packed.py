"""Bytes for the tests of packing, and the format written a second time, with NumPy."""

import numpy
import torch

from weighthostd.loader.packing import CHUNK_BYTES, PACKED_ROW_BYTES, ROW_BYTES, Layout

VALUES = CHUNK_BYTES // 2


def trained(chunks, seed=0):
    """bfloat16 bits with the bell curve of trained weights."""
    values = torch.randn(chunks * VALUES, generator=torch.Generator().manual_seed(seed)) * 0.02
    return values.bfloat16().view(torch.uint16).numpy()


def every_pattern():
    """Each 16 bits, NaNs included, as a code at each distance from its base, and as a patch."""
    patterns = numpy.arange(1 << 16, dtype=numpy.uint16)
    as_codes = []
    for distance in range(8):
        groups = patterns.repeat(2).reshape(-1, 128)
        highest = numpy.minimum((groups[:, 1] >> 8 & 127) + distance, 127)
        groups[:, ::2] = (highest << 8)[:, None]
        as_codes.append(groups.ravel())
    as_patches = numpy.full(23 * VALUES, 0x7FFF, numpy.uint16)
    as_patches[: 351 << 16 : 351] = patterns  # Up to 47 in a row, and in each place of a word.
    return numpy.concatenate([*as_codes, as_patches])


def mixed():
    """Chunks that pack and chunks that do not, across several pieces. Also says which pack."""
    noise = numpy.random.default_rng(0).integers(1 << 16, size=VALUES, dtype=numpy.uint16)
    one_too_many = numpy.full(VALUES, 0x7FFF, numpy.uint16)
    one_too_many[-48 * 8 :: 8] = 0
    zeros = numpy.zeros(VALUES, numpy.uint16)
    parts = [every_pattern(), noise, trained(30), one_too_many, zeros, noise, trained(32, 1)]
    fits = [1] * 24 + [0] + [1] * 30 + [0, 1, 0] + [1] * 32
    return numpy.concatenate(parts).tobytes(), bytes(fits)


def pack_chunk(data):
    """None if a row has too many patches."""
    values = numpy.frombuffer(data, numpy.uint16).reshape(-1, ROW_BYTES // 2)
    highs = (values >> 8).astype(numpy.uint8)
    sizes = (highs & 127).astype(int).reshape(len(values), -1, 128)
    bases = numpy.maximum(sizes.max(axis=2), 7) - 7
    distances = (sizes - bases[:, :, None]).reshape(highs.shape)
    codes = (highs >> 7 << 3 | distances.clip(0)).astype(numpy.uint8)
    rows = []
    for at, row in enumerate(values):
        (words,) = (distances[at].reshape(-1, 4) < 0).any(axis=1).nonzero()
        if len(words) > 47:
            return None
        parts = [row.astype(numpy.uint8), codes[at, ::2] | codes[at, 1::2] << 4]
        parts += [bases[at].astype(numpy.uint8), numpy.array([len(words), 0], "<u4")]
        for word in words:
            parts += [numpy.array([word], "<u4"), highs[at, 4 * word : 4 * word + 4]]
        rows.append(b"".join(each.tobytes() for each in parts).ljust(PACKED_ROW_BYTES, b"\xff"))
    return b"".join(rows)


def pack(data):
    """What a memfd would hold."""
    chunks = [data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES)]
    packed = [pack_chunk(each) for each in chunks]
    layout = Layout.best(len(data), bytes(each is not None for each in packed))
    stored = bytearray(layout.stored_bytes)
    for place, plain, small in zip(layout.chunks, chunks, packed, strict=True):
        stored[place.at : place.at + place.stored_bytes] = small if place.is_packed else plain
    stored[len(stored) - len(layout.table) :] = layout.table
    return stored
