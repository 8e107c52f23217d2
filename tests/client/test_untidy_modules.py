"""Modules with state outside their parameters and buffers. Stock loading says what is right."""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing._internal.two_tensor import TwoTensor

import architectures
import guarded
import weighthost


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.register_buffer("shift", torch.randn(4))
        self.listed, self.nested = [self.weight], ({"w": self.weight}, self.shift)

    def forward(self, x):
        return x @ self.listed[0] @ self.nested[0]["w"] + self.nested[1]


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.temperature = float(torch.rand((), device="cpu"))

    def get_extra_state(self):
        return torch.tensor(self.temperature, device="cpu")

    def set_extra_state(self, state):
        self.temperature = float(state)

    def forward(self, x):
        return super().forward(x) * self.temperature


class Renormed(nn.Embedding):
    def __init__(self):
        super().__init__(4, 4, max_norm=0.1)

    def forward(self, x):
        return super().forward(x.argmax(-1))


BUILDS = contextlib.nullcontext, weighthost.empty_parameters, lambda: torch.device("meta")


@pytest.mark.parametrize("cls", [Aliased, Tempered, Renormed])
def test_it_answers_as_after_load_state_dict_also_after_a_move(daemon, device, cls):
    def made():
        return nn.Sequential(cls())

    x, bound = torch.randn(3, 4, device=device), []
    for form in (lambda module: module, nn.Module.state_dict):
        weighthost.publish("net", form(original := made()), device=device, socket=daemon.socket)
        with torch.device(device):  # `.to()` would leave the buffer in the tuple behind.
            (expected := made()).load_state_dict(original.state_dict())
        for model, _ in bound:
            assert model.refresh()
        for build in BUILDS:
            with build():
                module = made()
            bound.append((model := daemon.attach("net"), model.bind(module)))
        answer = expected.requires_grad_(False)(x)
        assert all(torch.equal(module(x), answer) for _, module in bound)


def test_what_would_stay_behind_is_refused(daemon):
    def pruned():
        return prune.identity(nn.Linear(4, 4), "weight")

    weighthost.publish("net", nn.Linear(4, 4), socket=daemon.socket)
    viewing = nn.Linear(4, 4)
    viewing.weight.share_memory_()  # So its storage cannot take other memory.
    viewing.halves = viewing.weight.data.chunk(2)
    with pytest.raises(weighthost.MismatchError, match=r"views of .*: halves"):
        daemon.attach("net").bind(viewing)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(nn.Linear(4, 4))
    with pytest.raises(weighthost.UsageError, match="TorchScript"):
        daemon.attach("net").bind(scripted)

    weighthost.publish("net", original := pruned(), socket=daemon.socket)
    with weighthost.empty_parameters():
        empty = pruned()
    with pytest.raises(weighthost.MismatchError, match=r"as usual\): weight"):
        daemon.attach("net").bind(empty)
    x = torch.randn(4)
    assert torch.equal(daemon.attach("net").bind(pruned())(x), original(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_weights_that_a_hook_computes_may_stay_behind(daemon, norm):
    def made():
        return norm(nn.LSTM(4, 4), "weight_hh_l0").eval()

    weighthost.publish("net", original := made().requires_grad_(False), socket=daemon.socket)
    x = torch.randn(3, 4)
    for build in BUILDS:
        with build():
            module = made()
        assert torch.equal(daemon.attach("net").bind(module)(x)[0], original(x)[0])


class Settled(Tempered):
    def get_extra_state(self):
        return {"temperature": self.temperature}


class Packed(nn.Linear):
    """It saves what is neither a parameter nor a buffer, as torch's quantised layers do."""

    def __init__(self):
        super().__init__(4, 4)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}packed"] = torch.ones(1)


@pytest.mark.parametrize(("cls", "key"), [(Settled, "_extra_state"), (Packed, "packed")])
def test_state_that_cannot_be_hosted_is_not_dropped_silently(daemon, cls, key):
    with pytest.raises(weighthost.UsageError, match=f"also has 0.{key}"):
        weighthost.publish("net", nn.Sequential(cls()), socket=daemon.socket)
    weighthost.publish("net", original := nn.Linear(4, 4), socket=daemon.socket)
    with pytest.raises(weighthost.MismatchError, match=f"strict=False.*: {key}"):
        daemon.attach("net").bind(cls())
    assert torch.equal(daemon.attach("net").bind(cls(), strict=False).weight, original.weight)


class Normalised(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *args):
        super()._load_from_state_dict(state, prefix, *args)
        self.scale = float(self.weight.detach().max())


def test_bind_runs_the_module_s_own_loading_code(daemon, device):
    def made():
        return nn.Sequential(
            Normalised(4, 4), nn.Linear(4, 4), parametrizations.weight_norm(nn.Linear(4, 4))
        ).to(device)

    def double(layer, state, prefix, *_):
        state[f"{prefix}weight"].mul_(2)

    def clear(layer, _):
        layer.bias.data.zero_()

    def blend(layer, state, prefix, *_):
        state[f"{prefix}bias"] = (state[f"{prefix}bias"] + layer.bias) / 2

    weighthost.publish("net", first := made(), socket=daemon.socket)
    model = daemon.attach("net")
    plain, state = model.bind(made()), model.state_dict()
    assert plain[0].scale == first[0].weight.max()
    assert all(guarded.is_on(each, state[name]) for name, each in plain.state_dict().items())

    (hooked := made())[1].register_load_state_dict_pre_hook(double)
    hooked[1].register_load_state_dict_post_hook(clear)
    daemon.attach("net").bind(hooked)
    assert torch.equal(hooked[1].weight, first[1].weight * 2) and not hooked[1].bias.any()
    assert torch.equal(plain[1].weight, first[1].weight)

    (blending := made())[1].register_load_state_dict_pre_hook(blend)
    with pytest.raises(weighthost.MismatchError, match=r"values that 1\.bias had before"):
        daemon.attach("net").bind(blending)

    weighthost.publish("net", second := made(), socket=daemon.socket)
    assert model.refresh() and plain[0].scale == second[0].weight.max()


def test_views_follow_a_bind_or_it_is_refused(daemon, device):
    def made(device):
        layer = nn.Linear(4, 4, device=device)
        layer.register_buffer("decoder", layer.weight.detach().t(), persistent=False)
        return layer

    weighthost.publish("net", (original := made(device)).state_dict(), socket=daemon.socket)
    earlier = (module := made(device)).state_dict()
    daemon.attach("net").bind(module)
    assert torch.equal(module.decoder, original.decoder)
    earlier["weight"].zero_()
    assert not (module.weight.any() or module.decoder.any())
    assert daemon.attach("net").state_dict()["weight"].any()

    array = (escaped := made("cpu")).weight.detach().numpy()
    with pytest.raises(weighthost.MismatchError, match=r"views of tensors.*: decoder"):
        daemon.attach("net").bind(escaped)
    assert array.ctypes.data == escaped.weight.data_ptr()


class Returning(nn.Linear):
    def forward(self, x):
        return x + 1, self.bias, self.weight.split(2)[1]


def test_what_an_exported_program_returns_may_be_written(daemon, device, tmp_path, new_worker):
    original = Returning(4, 4).to(device)
    program = torch.export.export(original, (torch.ones(4, device=device),))
    torch.export.save(program, tmp_path / "net.pt2")
    daemon.client.load(tmp_path / "net.pt2")
    call = f"weighthost.attach('net')(torch.ones(4, device={device!r}))"
    assert new_worker()(f"import torch; [float(y.zero_().sum()) for y in {call}]") == [0] * 3
    assert torch.equal(daemon.attach("net").state_dict()["weight"], original.weight)


class Scaled(nn.Parameter):
    def __new__(cls, data, gain):
        self = super().__new__(cls, data)
        self.gain = gain
        return self


class Dressed(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.weight, self.bias.shift = Scaled(self.weight.data, 0.25), 3

    def forward(self, x):
        assert type(self.weight) is Scaled
        return super().forward(x) * self.weight.gain + self.bias.shift


def test_a_parameter_keeps_its_class_and_attributes(daemon, device):
    x, bound = torch.randn(4, device=device), []
    for _ in range(2):
        original = Dressed().to(device)
        weighthost.publish("net", original.state_dict(), socket=daemon.socket)
        assert all(model.refresh() for model, _ in bound)
        for build in BUILDS:
            with build():
                module = Dressed()
            bound.append((model := daemon.attach("net"), model.bind(module)))
            assert guarded.is_on(module.weight, model.state_dict()["weight"])
        assert all(torch.equal(module(x), original(x)) for _, module in bound)


def test_a_wrapper_subclass_gets_shared_inner_tensors(daemon, device):
    inner = {"weight.a": torch.randn(4), "weight.b": torch.randn(4)}
    weighthost.publish("net", inner, device=device, socket=daemon.socket)
    for build in BUILDS:
        with build():
            module = nn.Module()
            module.weight = nn.Parameter(TwoTensor(torch.ones(4), torch.ones(4)))
        weight = (model := daemon.attach("net")).bind(module).weight
        assert isinstance(weight, TwoTensor) and isinstance(weight, nn.Parameter)
        assert weight.device == model.device
        assert guarded.is_on(weight.b, model.state_dict()["weight.b"])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_s_older_names(daemon):
    original = nn.utils.weight_norm(nn.Conv1d(4, 4, 3))
    weighthost.publish("net", original.state_dict(), socket=daemon.socket)
    bound = daemon.attach("net").bind(parametrizations.weight_norm(nn.Conv1d(4, 4, 3)))
    assert torch.equal(bound(x := torch.randn(4, 9)), original(x))


def test_a_bind_that_matches_nothing_fails_even_without_strict(daemon):
    weighthost.publish("net", nn.Linear(4, 4), socket=daemon.socket)
    with pytest.raises(weighthost.MismatchError, match=r"no hosted name.*weight, bias against 0\."):
        daemon.attach("net").bind(nn.Sequential(nn.Linear(4, 4)), strict=False)


def test_a_transformers_model_takes_the_names_that_transformers_does(daemon):
    original = architectures.build("bert")
    older = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor
        for name, tensor in original.state_dict().items()
    }
    weighthost.publish("net", older, socket=daemon.socket)
    bound = (model := daemon.attach("net")).bind(architectures.build("bert"))
    assert torch.equal(architectures.answer("bert", bound), architectures.answer("bert", original))
    hosted = model.state_dict()["bert.embeddings.LayerNorm.gamma"]
    assert guarded.is_on(bound.bert.embeddings.LayerNorm.weight, hosted)

    del older["bert.embeddings.LayerNorm.bias"]
    weighthost.publish("net", older | {"stray": torch.ones(1)}, socket=daemon.socket)
    with pytest.raises(
        weighthost.MismatchError, match=r"missing: \S+Norm.bias\n  unexpected: stray\n"
    ):
        daemon.attach("net").bind(architectures.build("bert"))
