"""How parts are cut for a transfer, and which version a fleet's verb means."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from weighthost import ModelNotFoundError, UsageError, VersionInfo
from weighthost._publish.transfer.description import cut
from weighthost._segments.layout import ALIGNMENT
from weighthost.integrations.ray import _choice

LIMIT = 2048


@given(st.lists(st.tuples(st.integers(0, 4 * LIMIT), st.integers(0, 2 * LIMIT)), max_size=8))
def test_chunks_cover_each_wanted_byte_once_and_no_room_for_a_tensor(storages):
    chunks = cut(0, [(start, start + size) for start, size in storages], LIMIT)
    covered = [at for chunk in chunks for span in chunk.spans for at in range(*span)]
    assert covered == sorted({at for start, size in storages for at in range(start, start + size)})
    for chunk in chunks:
        assert 0 < chunk.size <= LIMIT
        assert all(b[0] - a[1] < ALIGNMENT for a, b in itertools.pairwise(chunk.spans))


def node(text):
    """Versions such as "b:current<1!": content b, which replaced version 1, made by a rollback."""
    versions = []
    for number, word in enumerate(text.split(), 1):
        content, _, rest = word.rstrip("!").partition(":")
        state, _, replaced = rest.partition("<")
        versions.append(
            VersionInfo(
                version=number,
                state=state or "gone",
                source="",
                digest="sha256:" + content * 64,
                time=f"{content}",
                replaced=int(replaced) if replaced else None,
                metadata={"fleet": {"verb": "rollback"}} if word.endswith("!") else {},
            )
        )
    return versions


def chosen(rule, nodes):
    return rule("policy", [*map(node, nodes)]).digest[-1]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (["a:current b:staged c:staged"] * 2, "c"),
        (["a:staged", ""], "a"),
        # A promotion reached one node of three, or two.
        (["a b:current<1", "a:current b:staged", "a:current b:staged"], "b"),
        (["a b:current<1", "a b:current<1", "a:current b:staged"], "b"),
        # Neither an older staged version nor a late node's is promoted.
        (["a b:staged c:current<1"] * 2, "c"),
        (["a c:current<1", "a c:current<1", "a:current b:staged"], "c"),
        (["a:current", "b:current"], "b"),
    ],
)
def test_what_a_promotion_means(nodes, expected):
    assert chosen(_choice.to_promote, nodes) == expected


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (["a b:<1 c:current<2"] * 2, "b"),
        # One node missed b, and a version that was only staged does not count.
        (["a b:<1 d c:current<2", "a b:<1 c:current<2", "a c:current<1"], "b"),
        (["a b:current<1", "a b:current<1", "a:current"], "a"),
        # A rollback reached some nodes: it goes on, and neither further back nor forward again.
        (["a b:current<1 c:<2", "a b:<1 c:<2 b:current<3!", "a b:<1 c:current<2"], "b"),
        (["a b:<1 c:<2 b:current<3!", ""], "b"),
        (["a b:current<1 c:<2", "a b:<1 c:current<2", "a b:<1 c:current<2"], "b"),
    ],
)
def test_what_a_rollback_means(nodes, expected):
    assert chosen(_choice.to_roll_back, nodes) == expected


@pytest.mark.parametrize("nodes", [["a:current"], ["a:staged"], [""]])
def test_a_rollback_needs_an_earlier_version(nodes):
    with pytest.raises(ModelNotFoundError):
        chosen(_choice.to_roll_back, nodes)


def test_a_version_is_named_by_its_digest_as_people_paste_it():
    for text in ("p@0123ABCD", "p@sha256:0123abcd"):
        assert _choice.split_digest(text) == ("p", "sha256:0123abcd")
    for text in ("p@3", "p@", "@0123abcd", None):
        with pytest.raises(UsageError):
            _choice.split_digest(text)
