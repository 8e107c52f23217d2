"""Where storages go in segments."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from weighthost._segments.layout import ALIGNMENT, lay_out
from weighthost._segments.spans import Span
from weighthostd.loader.contents import Storage

LIMIT = 8192


@given(st.lists(st.tuples(st.integers(0, 2 * LIMIT), st.booleans())))
def test_each_storage_has_one_aligned_place_of_its_own(wanted):
    storages = [Storage(Span(0, at, size), host) for at, (size, host) in enumerate(wanted)]
    plans = lay_out(storages * 2, LIMIT)

    placed = [storage for plan in plans for storage in plan.storages]
    assert sorted(placed, key=lambda storage: storage.span.offset) == storages
    for plan in plans:
        assert {storage.on_host for storage in plan.storages} == {plan.on_host}
        assert all(offset % ALIGNMENT == 0 for offset in plan.storages.values())
        taken = [(at, at + each.span.size) for each, at in plan.storages.items() if each.span.size]
        for (_, end), (start, _) in itertools.pairwise([*sorted(taken), (plan.size, None)]):
            assert end <= start
        assert plan.size <= LIMIT or len(taken) == 1
