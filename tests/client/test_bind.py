"""Eager modules on shared weights, and weights from a running process."""

import gc

import pytest
import safetensors.torch
import torch
from torch import nn

import guarded
import stock
import weighthost
import zoo
from processes import eventually


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros(16))
        self.register_buffer("ramp", torch.linspace(0, 1, 16), persistent=False)

    def forward(self, x):
        return self.head(self.embed(x) * self.ramp + self.calls.add_(1))


@pytest.fixture
def save(daemon, kind, tmp_path):
    def host(module, name="net"):
        torch.save(module.state_dict(), tmp_path / name)
        daemon.client.load(tmp_path / name, device=kind.device, handles=kind.handles)
        return module.to(kind.device).eval().requires_grad_(False)

    return host


def test_tied_weights_and_both_kinds_of_buffer(daemon, kind, save):
    original, x = save(Tied()), torch.arange(9, device=kind.device)
    expected = [stock.digest(original(x)) for _ in range(3)]
    with weighthost.empty_parameters():
        empty = Tied()
    assert empty.head.weight.is_meta
    with daemon.attach("net") as model:
        shared = model.state_dict()["embed.weight"]
        modules = model.bind(Tied()), model.bind(empty)
    for module in modules:
        assert module.head.weight is module.embed.weight
        assert guarded.is_on(module.head.weight, shared)
        assert [stock.digest(module(x)) for _ in range(3)] == expected


def test_a_buffer_that_cannot_be_computed_again_is_an_error(daemon, save):
    save(Tied())
    with torch.device("meta"):
        module = Tied()
    with pytest.raises(weighthost.MismatchError, match=r"empty_parameters.*: ramp"):
        daemon.attach("net").bind(module)


def test_rotary_tables_of_a_model_built_on_the_meta_device(daemon, kind, save):
    original = save(zoo.build("llama", "cpu"))
    with torch.device("meta"):
        module = zoo.llama()
    daemon.attach("net").bind(module).eval()
    assert stock.answers(module, "llama", kind.device) == stock.answers(
        original, "llama", kind.device
    )


def test_every_misfit_is_in_one_error_and_nothing_changes(daemon, save):
    save(nn.ModuleDict({key: nn.Linear(4, 4, bias=False) for key in "abcd"}))
    module = nn.ModuleDict({key: nn.Linear(4, 4 + (key == "b"), bias=False) for key in "abce"})
    module.c.half()
    before = module.a.weight
    with daemon.attach("net") as model, pytest.raises(weighthost.MismatchError) as caught:
        model.bind(module)
    for phrase in ("missing: e.weight", "unexpected: d.weight", "[5, 4] in", "float16 in"):
        assert phrase in str(caught.value)
    assert module.a.weight is before


@pytest.mark.parametrize("name", ["resnet", pytest.param("llama", marks=pytest.mark.slow)])
def test_a_package_s_constants_cover_its_module(daemon, host, kind, name):
    host(name, kind)
    with torch.device("meta"):
        module = zoo.RECIPES[name].module()
    daemon.attach(name).bind(module).eval()
    original = zoo.build(name, kind.device).requires_grad_(False)
    assert stock.answers(module, name, kind.device) == stock.answers(original, name, kind.device)


@pytest.mark.slow
def test_under_torch_compile(daemon, kind, save):
    original = save(zoo.Mlp())
    module = daemon.attach("net").bind(zoo.Mlp())
    ours, theirs = (torch.compile(each, fullgraph=True) for each in (module, original))
    assert stock.answers(ours, "relu", kind.device) == stock.answers(theirs, "relu", kind.device)


def test_in_a_cuda_graph(daemon, gpu_kind, tmp_path):
    original, x = zoo.build("relu", "cuda"), torch.randn(4, 64, device="cuda")
    torch.save(original.state_dict(), tmp_path / "net")
    daemon.client.load(tmp_path / "net", handles=gpu_kind.handles)
    module = daemon.attach("net").bind(zoo.Mlp())
    module(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, original(x))


def test_a_writer_harms_nobody_and_private_is_its_way_out(daemon, kind, save, new_worker):
    original = save(zoo.Mlp())
    write = "import zoo; net = weighthost.attach('net', private={}).bind(zoo.Mlp()); "
    write += "float(net.first.weight{}.zero_().sum())"
    worker = new_worker()
    assert worker(write.format([], "")) == 0
    assert worker(write.format([], ".detach()")) == 0
    raw = "float(__import__('torch').from_dlpack(net.first.weight.detach()).zero_().sum())"
    assert worker(write.partition("float")[0].format(["first.*"]) + raw) == 0
    assert torch.equal(daemon.attach("net").state_dict()["first.weight"], original.first.weight)
    with pytest.raises(weighthost.UsageError, match="matches no tensor"):
        daemon.attach("net", private=["third.*"])


def test_a_bound_module_keeps_the_lease_until_it_goes(daemon, save, request):
    save(zoo.Mlp())
    gc.disable()  # A collection would hide a cycle that keeps the views.
    request.addfinalizer(gc.enable)
    with daemon.attach("net") as model:
        module = model.bind(zoo.Mlp())
    assert len(daemon.pids("net")) == 1
    del module, model
    eventually(lambda: not daemon.pids("net"))


def test_published_weights_outlive_their_process(daemon, device, new_worker):
    worker = new_worker()
    publish = (
        f"import zoo; weighthost.publish('net', zoo.build('signature', {device!r}){{}}).version"
    )
    assert worker(publish.format("")) == 1
    assert worker(publish.format(".state_dict()")) == 2
    worker.close()
    original = zoo.build("signature", device)
    with daemon.attach("net") as model:
        assert model.device.type == device
        views = model.state_dict()
    assert stock.digest(dict(sorted(views.items()))) == stock.digest(
        dict(sorted(original.state_dict().items()))
    )
    assert views["transposed"].stride() == original.transposed.stride()
    assert views["k"].data_ptr() - views["q"].data_ptr() == views["q"].nbytes
    del views, model
    daemon.client.unload("net")
    daemon.assert_holds_nothing()


def test_publish_moves_weights_between_devices_with_cuda(daemon, cuda):
    for start, end in (("cpu", "cuda"), ("cuda", "cpu")):
        weights = {"w": torch.randn(3_000_000, device=start)}
        weighthost.publish(end, weights, device=end, socket=daemon.socket)
        assert torch.equal(daemon.attach(end).state_dict()["w"], weights["w"].to(end))


@pytest.mark.parametrize(
    ("value", "phrase"),
    [({}, "0 tensors"), ([1], "got list"), ({"a": 1}, "'a' is of type int"), (None, "meta device")],
)
def test_what_cannot_be_published(daemon, value, phrase):
    value = nn.Linear(2, 2, device="meta") if value is None else value
    with pytest.raises(weighthost.UsageError, match=phrase):
        weighthost.publish("net", value, socket=daemon.socket)


def test_tensors_that_differ_are_not_tied_silently(daemon, tmp_path):
    weights = {key: torch.rand_like(value) for key, value in Tied().state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "net")
    daemon.client.load(tmp_path / "net")
    with pytest.raises(weighthost.MismatchError, match="hosted apart"):
        daemon.attach("net").bind(Tied())
