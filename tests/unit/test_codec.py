"""The codec against odd messages, and the protocol's page against the records."""

import dataclasses
import re
from pathlib import Path

import msgpack
from hypothesis import given, settings
from hypothesis import strategies as st

import weighthost
from weighthost._protocol import manifest, messages, reports

PAGE = (Path(__file__).parents[2] / "docs/protocol.md").read_text()

SCALARS = st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=5) | st.binary()
KEYS = st.sampled_from(
    ["name", "source", "dtype", "devices", "version", "naming", "force", "handles"]
)
TYPES = st.sampled_from([kind.TAG for kind in messages.RequestBody.__args__])


@settings(max_examples=200)
@given(TYPES, st.dictionaries(KEYS, SCALARS | st.lists(SCALARS)))
def test_any_request_is_refused_or_survives_a_round_trip(kind, fields):
    packed = msgpack.packb(
        {"protocol": 1, "session": b"", "id": 1, "body": fields | {"type": kind}}
    )
    try:
        request = messages.REQUEST.unpack(packed)
    except weighthost.WeightHostError:
        return
    assert kind == request.body.TAG
    assert messages.REQUEST.unpack(messages.REQUEST.pack(request)) == request


@settings(max_examples=300)
@given(
    st.sampled_from([field.name for field in dataclasses.fields(manifest.Tensor)]),
    st.dictionaries(st.sampled_from(["same", "later"]), SCALARS | st.lists(SCALARS, max_size=2)),
)
def test_a_long_table_is_read_as_a_short_one_is(field, replacement):
    """Long ones are checked by column. Here one field is missing, wrong, or joined by another."""
    sound = manifest.Tensor("w", 0, 256, 24, "float32", (2, 3), (3, 1))
    odd = {key: value for key, value in vars(sound).items() if key != field}
    odd |= {field if key == "same" else key: value for key, value in replacement.items()}

    def read(count):
        described = {"gpu_uuid": None, "segments": [], "tensors": [vars(sound)] * count + [odd]}
        try:
            *others, last = manifest.MANIFEST.unpack(msgpack.packb(described)).tensors
        except weighthost.ProtocolError as error:
            return str(error)
        assert others == [sound] * count
        return last

    assert read(100) == read(1)


def test_the_reference_names_every_record_field_and_error():
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", PAGE))))
    for module in (messages, manifest, reports):
        for name, record in vars(module).items():
            if dataclasses.is_dataclass(record) and name not in ("_Named", "Header", "WHOLE"):
                assert {name, *(field.name for field in dataclasses.fields(record))} <= quoted
    errors = weighthost.WeightHostError.__subclasses__()
    assert {kind.code for kind in errors if kind.__module__ == "weighthost.errors"} <= quoted
