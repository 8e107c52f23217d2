"""Weights without code: every format gives what torch and safetensors read from it."""

import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import stock
import weighthost
from processes import assert_fails
from weighthostd.loader.formats.checkpoints import pickled
from weighthostd.loader.formats.checkpoints.safetensors import DTYPES


def weights():
    torch.manual_seed(0)
    return {"a.weight": torch.randn(5, 7), "a.steps": torch.tensor(3), "b": torch.randn(3).half()}


def assert_hosts(daemon, name, expected):
    with daemon.attach(name) as model:
        views = model.state_dict()
    assert views.keys() == expected.keys()
    for key, view in views.items():
        assert stock.digest(view.cpu()) == stock.digest(expected[key]), key
        assert view.untyped_storage().data_ptr() % 512 == 0
    return views


def load(daemon, kind, source, **options):
    return daemon.client.load(source, device=kind.device, handles=kind.handles, **options)


def every_dtype():
    noise = torch.randint(0, 2, (3 * 5 * 16,), dtype=torch.uint8)
    dtypes = [getattr(torch, name) for name in DTYPES.values()]
    found = {str(each): noise.view(each)[:15].reshape(3, 5).clone() for each in dtypes}
    return found | {"empty": torch.empty(0, 4), "scalar": torch.tensor(2.5)}


def test_every_dtype_in_safetensors(daemon, kind, tmp_path):
    known = {}
    for name, tensor in every_dtype().items():
        try:
            safetensors.torch.save({name: tensor})
        except (KeyError, safetensors.SafetensorError):
            continue  # This release of safetensors lacks it.
        known[name] = tensor
    assert len(known) >= 17
    safetensors.torch.save_file(known, path := tmp_path / "all.safetensors")
    load(daemon, kind, path)
    assert_hosts(daemon, "all", safetensors.torch.load_file(path))


def test_a_tensor_is_aligned_whatever_its_offset_in_the_file(daemon, kind, tmp_path):
    values = torch.randn(4, dtype=torch.float64)
    header = json.dumps(
        {
            "odd": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
            "wide": {"dtype": "F64", "shape": [4], "data_offsets": [3, 35]},
        }
    ).encode()
    data = len(header).to_bytes(8, "little") + header + b"abc" + values.numpy().tobytes()
    (tmp_path / "odd").write_bytes(data)
    load(daemon, kind, tmp_path / "odd")
    odd = torch.tensor([*b"abc"], dtype=torch.uint8)
    assert_hosts(daemon, "odd", {"odd": odd, "wide": values})


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_any_strides_and_views_of_one_storage(daemon, kind, tmp_path, zipped):
    whole = torch.randn(64, 64)
    saved = {"whole": whole, "turned": whole.t(), "sparse": whole[3::2, 1::3], "tied": whole}
    saved |= {"spread": whole[5].expand(9, 64), "parameter": torch.nn.Parameter(whole[7])}
    saved |= every_dtype() if zipped else {"empty": torch.empty(0)}
    torch.save(saved, path := tmp_path / "views.pth", _use_new_zipfile_serialization=zipped)
    assert load(daemon, kind, path).bytes < 1.1 * whole.nbytes
    views = assert_hosts(daemon, "views", torch.load(path, weights_only=True))
    assert all(views[key].stride() == saved[key].stride() for key in saved)
    assert views["spread"].data_ptr() == views["whole"][5].data_ptr()


@pytest.mark.parametrize(
    ("nest", "prefix"),
    [("state_dict", "module."), ("model", "_orig_mod."), ("net", ""), (None, "module.")],
)
def test_a_training_checkpoint(daemon, tmp_path, nest, prefix):
    saved = {prefix + key: value for key, value in weights().items()}
    if nest:
        saved = {"epoch": 3, "optimizer": {"state": {0: {"exp_avg": torch.ones(9)}}}, nest: saved}
        saved["loss"] = torch.tensor(0.5)
    torch.save(saved, tmp_path / "run.safetensors")  # The extension means nothing.
    daemon.client.load(tmp_path / "run.safetensors")
    assert_hosts(daemon, "run", weights())


def test_the_tied_name_that_save_model_drops_is_there(daemon, tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    module[1].weight = module[0].weight
    safetensors.torch.save_model(module, tmp_path / "tied")
    assert daemon.client.load(tmp_path / "tied").bytes == 4 * (16 + 4 + 4)
    assert_hosts(daemon, "tied", module.state_dict())


def sharded(folder, save=safetensors.torch.save_file, index="model.safetensors.index.json"):
    folder.mkdir(parents=True)
    places = {key: f"part {number}" for number, key in enumerate(weights())}
    for key, file in places.items():
        save({key: weights()[key]}, folder / file)
    (folder / index).write_text(json.dumps({"weight_map": places}))
    return folder / index


def test_shards_by_their_folder_or_their_index(daemon, tmp_path):
    daemon.client.load(sharded(tmp_path / "größe 1").parent)
    daemon.client.load(sharded(tmp_path / "b", torch.save, "pytorch_model.bin.index.json"))
    for name in ("größe 1", "pytorch_model"):
        assert_hosts(daemon, name, weights())


def test_shards_that_are_missing_or_elsewhere(daemon, tmp_path):
    index = sharded(tmp_path / "m")
    safetensors.torch.save_file({"c": torch.ones(1)}, tmp_path / "m/part 1")
    assert_fails(daemon.ctl("load", index), "a.steps in part 1")
    (tmp_path / "m/part 1").unlink()
    assert_fails(daemon.ctl("load", index), "m/part 1", "No such file")
    index.write_text(json.dumps({"weight_map": {"b": "../m/part 2"}}))
    assert_fails(daemon.ctl("load", index), "outside its own folder")
    (tmp_path / "none").mkdir()
    assert_fails(daemon.ctl("load", tmp_path / "none"), "holds no weights")
    daemon.assert_holds_nothing()


@pytest.mark.downloads
def test_the_hub_and_its_cache_of_links(daemon):
    from huggingface_hub import hf_hub_download

    repository = "sentence-transformers/all-MiniLM-L6-v2"
    assert "all-MiniLM-L6-v2@1 is ready" in daemon.ctl("load", f"hf://{repository}@main").stdout
    file = hf_hub_download(repository, "model.safetensors")
    assert_hosts(daemon, "all-MiniLM-L6-v2", safetensors.torch.load_file(file))
    assert os.path.islink(file)
    assert "already loaded" in daemon.ctl("load", os.path.dirname(file)).stdout
    assert_fails(daemon.ctl("load", repository), f"write hf://{repository}")
    assert_fails(daemon.ctl("load", "hf://not a name"), "cannot download hf://not a name")


def test_dtype_converts_floating_point_weights_only(daemon, kind, tmp_path):
    saved = weights() | {"large": torch.randn(3_000_001), "none": torch.empty(0)}
    saved["view"] = saved["a.weight"].t()[2:]
    torch.save(saved, tmp_path / "w")
    load(daemon, kind, tmp_path / "w", dtype=torch.bfloat16)
    expected = {k: v.bfloat16() if v.is_floating_point() else v for k, v in saved.items()}
    assert_hosts(daemon, "w", expected)
    assert_fails(daemon.ctl("load", tmp_path / "w", "--dtype", "int8"), "cannot be made 'int8'")
    assert_fails(daemon.ctl("load", tmp_path / "w"), "with other options")


def test_weights_without_code_cannot_be_called(daemon, tmp_path):
    safetensors.torch.save_file(weights(), tmp_path / "w")
    daemon.client.load(tmp_path / "w")
    with daemon.attach("w") as model, pytest.raises(weighthost.UsageError, match="bind"):
        model()


def hollow_safetensors(path, size):
    header = json.dumps({"w": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}})
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(file.tell() + size)


def hollow_torch_save(path, size):
    with torch.serialization.skip_data():
        torch.save({"w": torch.empty(size // 4)}, path)


@pytest.mark.parametrize(
    ("write", "options"),
    [(hollow_safetensors, []), (hollow_safetensors, ["--dtype=bfloat16"]), (hollow_torch_save, [])],
)
@pytest.mark.slow
def test_the_loader_streams(new_daemon, tmp_path, write, options):
    write(tmp_path / "large", size := 1 << 30)
    daemon = new_daemon("--device", "cpu")
    # Started by a small process, since a child inherits its parent's peak.
    # On two cores, since each has a thread with a buffer.
    peak = "import os, subprocess, sys; os.sched_setaffinity(0, [*os.sched_getaffinity(0)][:2]); "
    peak += "child = subprocess.Popen(sys.argv[1:]); input(); "
    peak += "child.terminate(); print(os.wait4(child.pid, 0)[2].ru_maxrss * 1024)"
    command = [sys.executable, "-c", peak, *daemon.command]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        try:
            daemon.client.wait()
            done = daemon.ctl("load", tmp_path / "large", *options)
        finally:
            largest = int(parent.communicate(b"\n")[0])
    assert done.returncode == 0, done.stderr
    # The loader maps the segment that it fills. To convert, it also imports torch.
    segment, spare = size // 2 if options else size, size // 4
    if options:  # A CUDA build takes several times as much as a CPU build.
        code = "import psutil, torch; print(psutil.Process().memory_info().rss)"
        spare += int(subprocess.check_output([sys.executable, "-c", code]))
    assert segment < largest < segment + spare


def test_the_storage_classes_are_torch_s():
    theirs = torch.storage._storage_type_to_dtype_map()
    assert {f"{name}Storage" for name in pickled.STORAGES} == {"UntypedStorage", *theirs}
    for name, dtype in theirs.items():
        ours = getattr(torch, pickled.STORAGES[name.removesuffix("Storage")])
        assert ours == dtype or (name.startswith("Q") and ours.itemsize == dtype.itemsize)
