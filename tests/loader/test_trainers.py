"""Checkpoints as trainers write them: nested, among other data, or in each rank's chunks."""

import argparse
import collections
import enum
import io
import json
import os
import pathlib
import pickle
import sys

import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.filesystem import SerializationFormat

import fuzz
import weighthost
from weighthost._segments.spans import pieces, read
from weighthost._source.request import load_request
from weighthostd.loader import formats

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def tensor_of(view, piece_bytes=1 << 20):
    data = bytearray().join(read(each) for _, each in pieces(view.storage.span, piece_bytes))
    flat = torch.frombuffer(data, dtype=getattr(torch, view.dtype)) if data else torch.empty(0)
    return flat.as_strided(view.shape, view.strides, view.storage_offset)


def loaded(path, piece_bytes=1 << 20, **options):
    with load_request(path, **options) as (request, fds):
        found = formats.read(request, fds)
        return {v.name: tensor_of(v, piece_bytes) for v in found.views}, " ".join(found.notes)


def equal(ours, expected):
    torch.testing.assert_close(ours, dict(expected), rtol=0, atol=0)


def optimiser_of(module):
    optimiser = torch.optim.Adam(module.parameters())
    sum(each.sum() for each in module.parameters()).backward()
    optimiser.step()
    return optimiser.state_dict()


A, B = ({"weight": torch.randn(4, 4), "bias": torch.randn(4)} for _ in range(2))
BOTH = {f"{part}.{name}": t for part, of in (("a", A), ("b", B)) for name, t in of.items()}
MODULE = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Linear(2, 2))
RNG, OPTIMISER = torch.get_rng_state(), optimiser_of(torch.nn.Linear(9, 9))


@pytest.mark.parametrize(
    ("saved", "key", "expected", "note"),
    [
        ({"model": A, "ema": {"module": B, "n": torch.tensor(1)}}, None, A, "under 'ema.module'"),
        ({"model": A, "ema": {"module": B}}, "ema.module", B, ""),
        ({"model": A, "ema": {"shadow": [*B.values()]}}, None, A, "under 'ema.shadow'"),
        ({"net": A, "criterion": torch.nn.MSELoss()}, None, A, "'net'"),
        ({"model": {"a": A, "b": B}}, None, BOTH, "parts 'model.a', 'model.b'"),
        ({"params": A, "params_ema": B}, "params_ema", B, ""),
        ({"model": {"language_model": {"a": A, "b": B}}, "rng_state": RNG}, None, BOTH, "language"),
        ({"app": {"model": A, "optim": OPTIMISER}}, None, A, "'app.model'"),
        ({"net": A, "adam": OPTIMISER, "metrics": {"loss": torch.tensor(1.0)}}, None, A, "'net'"),
        ({"run": {"net": A}, "rng": {"cuda": [RNG]}, "torch_rng_state": RNG}, None, A, "'run.net'"),
        ([A, OPTIMISER, 7], None, A, "under '0'"),
        (A | {"x._extra_state": {"big": torch.ones(99)}}, None, A, "not tensors: x._extra_state"),
        ({"state_dict": BOTH}, "state_dict.b", B, ""),
        ({"a": A, "b": B}, ".", BOTH, ""),
        ({"model": MODULE, "model_state_dict": A}, None, A, "pickled modules: 'model'"),
        ({"model": MODULE, "ema": MODULE, "net": A}, None, A, "pickled modules: 'model', 'ema'"),
        ({"state_dict": A, "ema": MODULE}, None, A, "'state_dict' passed over"),
    ],
)
def test_the_weights_are_found_at_any_depth(tmp_path, saved, key, expected, note):
    torch.save(saved, tmp_path / "c")
    found, notes = loaded(tmp_path / "c", key=key)
    equal(found, expected)
    assert note in notes if note else not notes


@pytest.mark.parametrize(
    ("saved", "key", "phrase"),
    [
        (
            {"run": {"G": A, "D": {"net": B}}},
            None,
            "under 'run.G', 'run.D.net'; take one with --key",
        ),
        ({"model": A}, "modle", "no tensors under 'modle'; --key takes '.', 'model'"),
        ({"a.b": A, "a": {"b": B}}, ".", "would get one name"),
        ({"optimizer": OPTIMISER, "step": 3}, None, "no state_dict of weights; --key"),
        ({"model": [*A.values()], "loss": torch.tensor(1.0)}, None, "no state_dict of weights"),
        ({"model": None, "ema": MODULE, "optimizer": OPTIMISER}, None, "whole pickled module"),
        ({"model": None, "ema": MODULE}, "ema", "whole pickled module"),
        ({"model": None, "ema": MODULE}, "model", "whole pickled module"),
        ({"G": MODULE, "D": {"net": MODULE, "n": torch.tensor(1)}}, None, "whole pickled module"),
        ({"net": MODULE, "norm": {"mean": torch.ones(3)}}, None, "whole pickled module"),
        ({"model": MODULE, "labels": torch.ones(99)}, None, "whole pickled module"),
        ({"model": {"a": A, "b": MODULE}}, None, "whole pickled module"),
        (MODULE, None, "whole pickled module"),
        ({"G": A, "D": B, "ema": MODULE}, None, "under 'G', 'D'; take one"),
        ({"net": A, "ema": MODULE}, "typo", r"--key takes '\.', 'net'$"),
    ],
)
def test_a_choice_is_not_made_in_silence(tmp_path, saved, key, phrase):
    torch.save(saved, tmp_path / "c")
    with pytest.raises(weighthost.SourceError, match=phrase):
        loaded(tmp_path / "c", key=key)


class Mode(enum.Enum):
    TRAIN = 1


class Settings(dict):
    pass


class Tagged(torch.nn.Parameter):
    pass


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, fuzz.LEGACY], ids=str)
def test_other_data_is_skipped_and_nothing_that_it_names_is_run(tmp_path, monkeypatch, options):
    (tmp_path / "trap.py").write_text("raise SystemExit\n")
    monkeypatch.syspath_prepend(tmp_path)
    (cycle := []).append(cycle)
    tagged = Tagged(A["weight"])
    (noted := A["bias"].clone()).note = argparse.Namespace()
    others = [
        *(argparse.Namespace(lr=0.1), numpy.float64(1), numpy.ones(3), pathlib.Path("a"), {1, 2}),
        *(Mode.TRAIN, Settings(a=1), collections.defaultdict(list, a=[1]), collections.deque([1])),
        *(
            cycle,
            range(3),
            b"\xff",
            len,
            torch.float16,
            fuzz.Calls(os.mkdir, str(tmp_path / "ran")),
        ),
    ]
    saved = {"hyper": others, "model": Settings(weight=tagged, bias=noted, path=others[3])}
    torch.save(saved, file := io.BytesIO(), **options)
    (tmp_path / "c").write_bytes(file.getvalue().replace(b"cargparse\nName", b"ctrap\nabcdName"))
    found, notes = loaded(tmp_path / "c")
    equal(found, A)
    assert "not tensors: path" in notes
    assert "trap" not in sys.modules and not (tmp_path / "ran").exists()


def test_a_key_is_a_part_of_the_source_s_identity(daemon, tmp_path):
    torch.save({"model": A, "ema": B}, tmp_path / "c")
    assert "under 'ema'; --key" in daemon.ctl("load", tmp_path / "c").stdout
    assert daemon.client.load(tmp_path / "c", "c", key="ema").version == 2
    with daemon.attach("c") as model:
        equal({name: each.cpu() for name, each in model.state_dict().items()}, B)


@pytest.mark.parametrize("format", SerializationFormat)
def test_a_distributed_checkpoint(daemon, tmp_path, format):
    state = {"app": {"model": A | {"none": torch.empty(0, 3)}, "optim": OPTIMISER}, "ema": B}
    writer = dcp.FileSystemWriter(tmp_path / "step-9", thread_count=2, serialization_format=format)
    dcp.save(state | {"step": 9}, storage_writer=writer, no_dist=True)
    assert daemon.client.load(tmp_path / "step-9", key="app.model").name == "step-9"
    with daemon.attach("step-9") as model:
        equal(
            {name: each.cpu() for name, each in model.state_dict().items()}, state["app"]["model"]
        )
    equal(loaded(tmp_path / "step-9/__0_1.distcp", key="ema")[0], B)
    with pytest.raises(weighthost.SourceError, match=r"under 'app\.model', 'ema'"):
        loaded(tmp_path / "step-9")
    (tmp_path / "step-9/__0_0.distcp").unlink()
    with pytest.raises(weighthost.SourceError, match=r"lacks its file '__0_0\.distcp'"):
        loaded(tmp_path / "step-9", key=".")


def save_chunk(path, chunk, offsets):
    info = json.dumps({"w": {"saved_offsets": offsets}})
    safetensors.torch.save_file({"w": chunk.contiguous()}, path, {"DCP_SHARDING_INFO": info})


def test_chunks_in_safetensors(tmp_path):
    fuzz.save_in_chunks(tmp_path, whole := torch.randn(2, 5), [[2], [3, 2]])
    save_chunk(tmp_path / "__0_0.distcp", whole[:, :3], [0, 0])
    save_chunk(second := tmp_path / "__1_0.distcp", whole[:, 3:], [0, 3])
    equal(loaded(tmp_path)[0], {"w": whole})
    save_chunk(second, whole[:, :2], [0, 0])
    with pytest.raises(weighthost.SourceError, match="a chunk of w is damaged or missing"):
        loaded(tmp_path)


def test_a_rank_s_file_is_refused_under_any_name(tmp_path):
    save_chunk(tmp_path / "model.safetensors", torch.ones(2), [2])
    with pytest.raises(weighthost.SourceError, match="it holds one rank's part"):
        loaded(tmp_path)


def test_the_remedies_for_an_unconsolidated_checkpoint_work(tmp_path):
    from torch.distributed.checkpoint import _consolidate_hf_safetensors as merging

    state = A | {"1.0": torch.ones(1)}  # That name is also the value of DCP_VERSION.
    for name, merge in (("ranks", False), ("whole", True)):
        options = {"save_distributed": True, "enable_consolidation": merge}
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path / name), **options)
        dcp.save(state, storage_writer=writer, no_dist=True)
    dcp.save(
        state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "one")), no_dist=True
    )
    ranks = tmp_path / "ranks"
    for source in (ranks, *ranks.iterdir()):
        with pytest.raises(weighthost.SourceError, match=f"one rank's.*{merging.__name__}"):
            loaded(source)
    merging.consolidate_safetensors_files(str(ranks), str(ranks), dict.fromkeys(state, 1))
    for name in ("ranks", "whole", "one"):
        equal(loaded(tmp_path / name)[0], state)


CUTS = st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3), min_size=1, max_size=3)


@given(CUTS.filter(lambda cuts: all(map(sum, cuts))), st.integers(1, 99), st.booleans())
def test_chunks_in_any_grid_are_read_in_any_pieces(tmp_path_factory, cuts, piece_bytes, turned):
    whole = torch.randn([*map(sum, cuts)]).bfloat16()
    folder = tmp_path_factory.mktemp("chunks")
    fuzz.save_in_chunks(folder, whole, cuts, turned=turned)
    equal(loaded(folder, piece_bytes)[0], {"w": whole})


def test_chunks_as_torch_reads_them_and_with_a_hole(tmp_path):
    fuzz.save_in_chunks(tmp_path, whole := torch.randn(5, 3), [[2, 3], [1, 2]])
    dcp.load(theirs := {"w": torch.empty(5, 3)}, checkpoint_id=tmp_path, no_dist=True)
    equal(theirs, {"w": whole})
    equal(loaded(tmp_path, dtype="float16")[0], {"w": whole.half()})
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.storage_data.popitem()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(weighthost.SourceError, match=r"do not form a grid.*dcp_to_torch_save"):
        loaded(tmp_path)


def test_dtype_leaves_the_scales_of_quantised_weights(tmp_path):
    saved = {name: torch.randn(2, 2) for name in ("q.weight_scale_inv", "q.bias", "norm.scale")}
    torch.save(saved | {"q.weight": torch.ones(2, 2).to(torch.float8_e4m3fn)}, tmp_path / "c")
    found, notes = loaded(tmp_path / "c", dtype="bfloat16")
    assert [name for name in saved if found[name].dtype == torch.float32] == ["q.weight_scale_inv"]
    assert "not made bfloat16" in notes


def test_dtype_never_runs_a_repository_s_code(tmp_path):
    torch.save(A, tmp_path / "pytorch_model.bin")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    config = '{"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}'
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(weighthost.SourceError, match="could not say which tensors"):
        loaded(tmp_path, dtype="float16")
    assert not (tmp_path / "ran").exists()
    # Nothing is lost where every tensor has that dtype already.
    torch.save(halved := {n: each.half() for n, each in A.items()}, tmp_path / "pytorch_model.bin")
    equal(loaded(tmp_path, dtype="float16")[0], halved)
