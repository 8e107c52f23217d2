"""The hashes that releases have stored or sent. The values are those that 8d3d832 computes."""

import pytest

from weighthost._protocol.manifest import Part, Tensor
from weighthost._protocol.messages import Lent
from weighthost._publish.transfer.description import cut
from weighthost._publish.transfer.outgoing import Original
from weighthost._segments import hashing
from weighthost._segments.memfd import Memfd
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.spans import Span
from weighthostd.loader import digests

DATA = bytes(range(251)) * 70000
DIGESTS = [
    "580ee5cef31f38cae08c40ad6e68e43617f4ed8eaad4c66b824be78af059b644",
    "71e2121a322e64318a2517488def735dd0b92d6d7693b75991b7203fc4527cc9",
    "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
]


@pytest.fixture
def held():
    with Memfd() as host:
        fd = host.sealed(DATA).fd
    with ReusableParts(Lent(None, (Part(b"i" * 16, "memfd", len(DATA)),)), [fd], None) as parts:
        yield parts


def test_a_stored_digest_is_the_same_of_a_file_and_of_a_mapping(held):
    for whole in (Span(held.fds[0], 0, len(DATA)), held.mapped(0)):
        found = hashing.digests([whole, whole.part(3, 100), whole.part(0, 0)])
        assert [each.hex() for each in found] == DIGESTS
    assert hashing.digests_of_files([f"/proc/self/fd/{held.fds[0]}"])[0].hex() == DIGESTS[0]


def test_the_digest_of_a_version_s_content(held):
    tensor = Tensor("w", 0, 0, 4000, "float32", (10, 20), (20, 1), 4)
    found = digests._of_content([(tensor, held.mapped(0).part(0, 4000))], [("model", b"code")])
    assert found.hex() == "b519727d83ce1f5420f50cc62d54fe8de02c2ccda6d6a54a8ce24ff6da89e23b"


def test_the_prefix_hash():
    start = DATA[: hashing.PREFIX_BYTES]
    assert hashing.prefix_hash(len(DATA), start).hex() == "b8cda663a88c2446"
    assert hashing.prefix_hash(5, DATA[:5]).hex() == "c8b22e688678fcb5"


def test_the_hashes_that_nodes_compare(held):
    with hashing.Hasher() as hasher:
        original = Original(hasher, held, [cut(0, [(0, 1000), (1024, len(DATA))])])
        digest, checksum = original.digests([0])[0], original.checksums([0])()[0]
    assert digest.hex() == "1865eee47ab3f066a776b80d7971dc5c0c261e30f4045ff2788136fcc97cb3bb"
    assert checksum.hex() == "d455971faeab07d693694219799d02a840d770109b3bb661528e4614092f0d9c"
