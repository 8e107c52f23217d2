"""The parsers, on files that are sound, damaged or hostile."""

import functools
import io
import json
import os
import random
import zipfile

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

import fuzz
import weighthost
from weighthost._protocol import MAX_HEADER_BYTES, MAX_TENSORS

SHAPES = st.lists(st.integers(0, 4), max_size=3)
DTYPES = st.sampled_from([torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.int64])
NAMES = st.text(max_size=8).filter(lambda name: name != "__metadata__")


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


@given(st.dictionaries(NAMES, st.tuples(SHAPES, DTYPES), min_size=1, max_size=6))
def test_whatever_is_written_is_read(described):
    tensors = {name: (99 * torch.rand(shape)).to(kind) for name, (shape, kind) in described.items()}
    expected = {name: bytes(tensor.untyped_storage()) for name, tensor in tensors.items()}
    assert fuzz.parse(safetensors.torch.save(tensors)) == expected
    assert fuzz.parse(saved(tensors)) == expected
    assert fuzz.parse(saved(tensors, _use_new_zipfile_serialization=False)) == expected


def test_a_damaged_file_is_refused_or_stays_within_itself(package):
    rng = random.Random(0)
    rounds = [(sample, 600) for sample in fuzz.samples()]
    for sample, count in [*rounds, (package("relu", "cpu").read_bytes(), 40)]:
        assert fuzz.parse(sample)
        outcomes = {fuzz.parse(fuzz.damage(sample, rng)) is None for _ in range(count)}
        assert outcomes == {True, False}
        for _ in range(20):
            assert fuzz.parse(sample[: rng.randrange(len(sample))]) is None


def test_a_damaged_folder_is_refused_or_stays_within_itself():
    rng = random.Random(0)
    for files in fuzz.folder_samples():
        assert fuzz.parse_folder(files)
        outcomes = {fuzz.parse_folder(fuzz.damage_folder(files, rng)) is None for _ in range(300)}
        assert outcomes == {True, False}


def with_header(entries, size):
    header = {
        name: {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}
        for name, (start, end) in entries.items()
    }
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(size)


def zipped(name, claimed_size=1):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, b"x")
        archive.getinfo(name).file_size = claimed_size
    return file.getvalue()


def test_each_bad_file_is_named_with_its_cause(daemon, tmp_path):
    trace, one = tmp_path / "it ran", {"a": torch.ones(99)}
    cases = {
        "empty": b"",
        "cut off": safetensors.torch.save(one)[:-1],
        "cut off or damaged": saved(one)[:-30],
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
        "HTML": b"\n<!DOCTYPE html><title>403</title>",
        "b overlaps a": with_header({"a": (0, 4), "b": (2, 6)}, 6),
        "outside its 6 bytes": with_header({"a": (0, 9)}, 6),
        "no tensors": with_header({}, 0),
        "holds no tensors": saved({"a": fuzz.Calls(os.mkdir, str(trace))}),
        "it holds no tensors; give": saved({"a": fuzz.Calls(torch.save, 1, str(trace))}),
        "torch.nn.modules.linear.Linear": saved(torch.nn.Linear(1, 1)),
        "whole pickled module": saved({"model": torch.nn.Linear(1, 1), "optimizer": one}),
        "no state_dict": saved([torch.ones(1)]),
        "lone tensor": saved(torch.ones(1)),
        "no state_dict of weights": saved({"rng": torch.get_rng_state(), "n": torch.tensor(1)}),
        "meta device": saved({"a": torch.ones(1, device="meta")}),
        "conjugated": saved({"a": torch.ones(1, dtype=torch.complex64).conj()}),
        "TwoTensor": saved({"a": TwoTensor(torch.ones(1), torch.ones(1))}),
        "nested too deeply": saved(functools.reduce(lambda a, _: [a, a], range(30), one)),
        "several state_dicts": saved({"actor": one, "critic": one}),
        "sparse": saved({"a": torch.eye(3).to_sparse()}),
        "quantised tensors": saved({"a": fuzz.Calls(torch._utils._rebuild_qtensor)}),
        "points outside the archive": zipped("../../escape"),
        "its header of": (MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{}",
        "tensors, over the limit": with_header(dict.fromkeys(range(MAX_TENSORS + 1), (0, 0)), 0),
        "unpacks to": zipped("a/data.pkl", 1300 << 20),
        "GGUF": b"GGUF\3\0\0\0",
    }
    for number, (cause, data) in enumerate(cases.items()):
        (path := tmp_path / f"{number}.safetensors").write_bytes(data)
        with pytest.raises(weighthost.SourceError, match=f"{path}: .*{cause}"):
            daemon.client.load(path)
    assert not trace.exists()
    daemon.assert_holds_nothing()
