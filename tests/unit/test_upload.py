"""Cutting a load into what fits one pinned buffer. Needs no GPU."""

from hypothesis import given
from hypothesis import strategies as st

from weighthost._segments.copier import BUFFER_BYTES, batches
from weighthost._segments.spans import Span

SIZES = st.one_of(st.integers(0, 200), st.integers(BUFFER_BYTES - 200, 3 * BUFFER_BYTES))


@given(st.lists(SIZES, max_size=12))
def test_every_byte_is_sent_once_and_pieces_of_a_batch_do_not_overlap(sizes):
    # Each source lies in its file where it goes on the GPU.
    copies = [(at, at << 32, Span(at, at << 32, size)) for at, size in enumerate(sizes)]
    sent = [0] * len(sizes)
    for batch in batches(copies, BUFFER_BYTES):
        end = 0
        for segment, target, at, piece in batch:
            assert at >= end and at % 8 == 0 and segment == piece.fd
            assert target == piece.offset == (piece.fd << 32) + sent[piece.fd]
            end = at + piece.size
            sent[piece.fd] += piece.size
        assert 0 < end <= BUFFER_BYTES
    assert sent == sizes
