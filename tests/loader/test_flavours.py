"""Every flavour of .pt2 beyond the default one, against stock PyTorch."""

import json
import zipfile

import pytest
import safetensors.torch
import torch

import architectures
import stock
import tamper
import weighthost
import zoo
from processes import assert_fails, weightctl
from weighthost._segments.spans import read
from weighthost._source.request import load_request
from weighthostd.loader import formats
from weighthostd.loader.formats.pt2 import exported
from weighthostd.loader.formats.pt2.external_weights import ExternalWeights
from weighthostd.loader.formats.pt2.table import Entry


def other_weights():
    """Not those that the package was compiled with, but for the bias that it has inlined."""
    weights = zoo.build("weightless", "cpu").state_dict()
    return {
        name: (torch.rand(each.shape) if each.ndim and name != "head.bias" else each)
        for name, each in weights.items()
    }


def stock_answers(path, weights, device):
    model, module = stock.load(path), zoo.build("weightless", device)
    module.load_state_dict(weights)
    needed = {name: module.state_dict()[name] for name in model.get_constant_fqns()}
    model.load_constants(needed, check_full_update=True)
    return stock.answers(model, "weightless", device)


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_a_weightless_package_takes_a_checkpoint(daemon, package, kind, tmp_path, save):
    path, weights = package("weightless", kind.device), other_weights()
    save(weights, tmp_path / "w")
    done = daemon.ctl("load", path, "--weights", tmp_path / "w", *kind.flags)
    assert "has inlined head.bias" in done.stdout, done.stderr
    with daemon.attach("weightless") as model:
        answers = stock.answers(model, "weightless", kind.device)
    assert answers == stock_answers(path, weights, kind.device)


@pytest.mark.slow
def test_weights_that_do_not_fit_a_package(daemon, package, tmp_path):
    path, file = package("weightless", "cpu"), tmp_path / "w.safetensors"

    def load(weights, *options):
        safetensors.torch.save_file(weights, file)
        return daemon.ctl("load", path, "--weights", file, *options)

    assert_fails(daemon.ctl("load", path), "holds no weights", "--weights")
    good = other_weights()
    for bias in (torch.randn(4), -good["head.bias"], good["head.bias"].roll(1)):
        assert_fails(load(good | {"head.bias": bias}), "head.bias", "always_keep_tensor_constants")
    assert_fails(load(good | {"head.bias": torch.zeros(4)}), "head.bias", "too round")
    wrong = good | {"head.weight": torch.randn(5, 32)}
    del wrong["weight"]
    assert_fails(load(wrong), "they lack weight", "head.weight is float32 [5, 32]")
    wide = {name: each.double() if each.ndim else each for name, each in good.items()}
    assert_fails(load(wide), "float64", "--dtype")
    assert_fails(daemon.ctl("load", package("relu", "cpu"), "--weights", file), "its own weights")
    assert_fails(daemon.ctl("load", file, "--weights", file), "is a checkpoint")
    daemon.assert_holds_nothing()

    assert load(wide, "--dtype", "float32").returncode == 0
    with daemon.attach("weightless") as model:
        assert stock.answers(model, "weightless", "cpu") == stock_answers(path, good, "cpu")


@pytest.mark.parametrize(
    ("kind_name", "part"), [("mixtral", ""), ("gemma", "model"), ("wav2vec2", "")]
)
def test_a_package_s_table_takes_what_save_pretrained_wrote(tmp_path, kind_name, part):
    """Fused experts, computed buffers, a head that the package lacks, and weight_norm's names."""
    (model := architectures.build(kind_name)).save_pretrained(tmp_path)
    module = model.get_submodule(part)
    wanted = module.state_dict() | dict(module.named_buffers())
    entries = [
        Entry("", name, "float32", "cpu", "strided", (*t.shape,), t.stride(), 0, t.nbytes, False)
        for name, t in wanted.items()
    ]
    with load_request(tmp_path) as (request, fds):
        found = formats.read(request, fds)
        views = ExternalWeights(found.views, None, (tmp_path / "config.json").read_bytes()).fit(
            entries
        )
        fitted = {view.name: bytes(read(view.storage.span)) for view in views}
    assert fitted == {name: each.numpy().tobytes() for name, each in wanted.items()}


def test_a_lone_file_for_a_package_brings_the_configuration_beside_it(package, tmp_path):
    safetensors.torch.save_file(other_weights(), file := tmp_path / "tuned.safetensors")
    for config, expected in (('{"model_type": "llama"}', ("config.json",)), ("{}", ())):
        (tmp_path / "config.json").write_text(config)
        asking = load_request(package("weightless", "cpu"), weights=file)
        with asking as (request, fds):
            assert tuple(dict(formats.read(request, fds).files)) == expected


@pytest.mark.slow
def test_a_program_with_a_tied_head_is_updated_from_save_pretrained(daemon, tmp_path):
    first, tuned = architectures.build("gemma"), architectures.build("gemma")
    ids, options = torch.tensor([[5, 9, 3]]), {"use_cache": False}
    with torch.no_grad():
        torch.export.save(torch.export.export(first, (ids,), options), tmp_path / "net.pt2")
        tuned.save_pretrained(tmp_path / "tuned")
        daemon.client.load(tmp_path / "net.pt2")
        daemon.client.load(tmp_path / "tuned", "net")
        with daemon.attach("net") as model:
            torch.testing.assert_close(model(ids, **options).logits, tuned(ids).logits)


@pytest.mark.parametrize("name", ["pickled", "blob"])
@pytest.mark.slow
def test_weights_beside_the_library(daemon, host, package, kind, name):
    host(name, kind)
    # The stock loader does not run these, so it runs the same model with its weights inside.
    expected = stock.expected(package("relu", kind.device), "relu", kind.device)
    with daemon.attach(name) as model:
        assert stock.answers(model, "relu", kind.device) == expected
    assert daemon.client.show(name).unshared == ()


@pytest.mark.slow
def test_several_models_hold_their_common_tensors_once(daemon, host, kind):
    path = host("pair", kind)
    for name in ("relu", "tanh"):
        expected = stock.answers(stock.load(path, model_name=name), name, kind.device)
        with daemon.attach("pair", model_name=name) as model:
            assert stock.answers(model, name, kind.device) == expected
    assert daemon.client.show("pair").bytes == sum(each.nbytes for each in zoo.Mlp().parameters())
    with pytest.raises(weighthost.ModelNotFoundError, match=r"'relu', 'tanh'"):
        daemon.attach("pair")


def test_a_compressed_and_renamed_package(daemon, package, tmp_path):
    path = package("relu", "cpu")
    packed = tamper.repack(path, tmp_path / "my modèle.bin", compression=zipfile.ZIP_DEFLATED)
    assert daemon.client.load(packed).name == "my modèle"
    with daemon.attach("my modèle") as model:
        assert stock.answers(model, "relu", "cpu") == stock.expected(path, "relu", "cpu")


@pytest.mark.parametrize("name", ["llama", "signature", "stateful", "custom", "branching"])
def test_an_exported_program(daemon, kind, tmp_path, name):
    with torch.no_grad():
        torch.export.save(zoo.export(name, kind.device), path := tmp_path / "program.pt2")
        expected = stock.answers(torch.export.load(path).module(), name, kind.device)
    assert daemon.client.load(path, handles=kind.handles).runners[0].route == "exported"
    with daemon.attach("program") as first, daemon.attach("program") as second:
        for model in (first, second):
            assert stock.answers(model, name, kind.device) == expected


def test_the_archive_s_numbers_for_dtypes_are_torch_s():
    from torch._export.serde import schema, serialize

    theirs = {
        int(number): str(dtype) for dtype, number in serialize._TORCH_TO_SERIALIZE_DTYPE.items()
    }
    assert theirs.items() <= {(n, f"torch.{name}") for n, name in exported.DTYPES.items()}
    assert schema.Layout.Strided == exported.STRIDED


def test_inspect_needs_no_daemon(package, tmp_path):
    def inspect(*arguments):
        return json.loads(weightctl("inspect", "--json", *arguments).stdout)

    found = inspect(package("stateful", "cpu"))
    shared = {tensor["name"] for tensor in found["tensors"] if tensor["shared"]}
    assert shared == {"linear.weight", "linear.bias", "quantised", "table"}
    assert found["shared_bytes"] == 2 * 64 * 64 * 4 + 64 * 64 + 64 * 4
    assert (found["format"], found["obstacle"]) == ("AOTInductor package", None)
    assert found["target"].startswith("cpu") and "writes" in found["unshared"][0]["reason"]
    assert "--weights" in inspect(package("weightless", "cpu"))["obstacle"]

    foreign = tamper.with_metadata(package("relu", "cpu"), tmp_path / "a", AOTI_MACHINE="s390x")
    assert "no: a was compiled for s390x" in weightctl("inspect", foreign).stdout

    safetensors.torch.save_file({"a\x1b[2J": torch.ones(2, 3)}, tmp_path / "b")
    assert "a\\x1b[2J  float32  [2, 3]" in weightctl("inspect", tmp_path / "b").stdout
    assert_fails(weightctl("inspect", tmp_path / "none"), "No such file")
