"""After an update a module answers as a new one would, whatever was made from its weights."""

import functools
import gc
import json
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import programs
import weighthost
from followers import Twice, shows_as_behind, values
from weighthost._eager import hooks
from weighthost._model import idle

AUTO = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def only_calls_update(monkeypatch):
    monkeypatch.setattr(idle, "QUIET_SECONDS", 600)


@pytest.fixture
def publish(daemon, device):
    def publish(value, **more):
        weights = Twice(value).state_dict() | more
        weighthost.publish("net", weights, device=device, socket=daemon.socket)

    publish(1)
    return publish


@pytest.fixture
def x(device):
    return torch.ones(1, device=device)


class Caching(Twice):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def forward(self, x):
        return x * self.cache.setdefault("weight", self.encoder.weight[0] * 1)


class Watching(Twice):
    key = None

    def forward(self, x):
        if self.key != self.encoder.weight._version:
            self.key, self.copy = self.encoder.weight._version, self.encoder.weight[0] * 1
        return x * self.copy


def test_a_cache_refuses_an_update_until_a_callback_renews_it(daemon, publish, x):
    model = daemon.attach("net", follow=True)
    module, watching = model.bind(Caching()), model.bind(Watching())
    assert values(module(x)) == values(watching(x)) == {1}
    publish(2)
    with pytest.warns(weighthost.UpdateWarning, match="has got cache since.*on_update"):
        assert values(module(x)) == values(module.decoder(x)) == {1}
    shows_as_behind(daemon, "has got cache")
    model.on_update(module.cache.clear)
    assert values(module(x)) == values(watching(x)) == {2}
    with pytest.raises(weighthost.UsageError, match="takes a function"):
        model.on_update(None)


def test_a_cache_counts_in_a_layer_that_has_outlived_its_module(daemon, publish, x):
    model = daemon.attach("net", follow=True)
    layer = model.bind(Twice()).encoder
    gc.collect()
    publish(2)
    assert values(layer(x)) == {2}
    layer.cache = layer.weight * 2
    publish(3)
    with pytest.warns(weighthost.UpdateWarning, match="has got cache"):
        assert values(layer(x)) == {2}


SEEN, LARGEST = [], 0.0


def keep_largest(weight):
    global LARGEST
    LARGEST = weight.max().item()


def scaling_by(factor):
    return lambda layer, inputs, output: output * factor


def test_which_changes_to_a_module_count_as_derived(daemon, publish, x):
    def updates(change):
        class Own(Twice):
            @torch.no_grad()
            def remember(self):
                keep_largest(self.encoder.weight)

            @functools.lru_cache  # noqa: B019
            def fused(self):
                return self.encoder.weight * self.decoder.weight

        module = Watching() if change is None else Own()
        module.register_buffer("table", torch.zeros(1), persistent=False)
        module.rotary, module.scale = torch.nn.Identity(), torch.nn.Identity()
        with daemon.attach("net") as model:
            model.bind(module)(x)
            change and change(module)
            publish(model.version + 1)
            try:
                return model.refresh() and values(module(x)) == {model.version}
            except weighthost.MismatchError as error:
                assert "since it was loaded" in str(error)
                return False

    def setting(make):
        return lambda module: setattr(module, "more", make(module.encoder.weight))

    derived = [
        setting(lambda weight: weight * 2),
        setting(lambda weight: [{"deep": (weight.cpu().numpy().copy(),)}]),
        setting(lambda weight: torch.nn.Linear(1, 1)),
        setting(lambda weight: types.SimpleNamespace(deep=[weight * 2])),
        setting(lambda weight: weight[0].repeat(3).argsort(descending=True) * 2),
        setting(lambda weight: weight.item()),
        setting(lambda weight: functools.partial(torch.mul, weight * 2)),
        lambda module: module.decoder.register_forward_hook(scaling_by(module.encoder.weight * 2)),
        lambda module: module.remember(),
        lambda module: module.fused(),
        lambda module: setattr(type(module), "cache", {"weight": module.encoder.weight * 2}),
        lambda module: setattr(module.scale, "factor", module.encoder.weight * 2),
        lambda module: module.table.add_(1),
        lambda module: setattr(module.encoder.weight, "norm", torch.ones(1)),
    ]
    harmless = [
        None,
        setting(lambda weight: weight.t()),
        setting(lambda weight: torch.arange(3)),
        setting(lambda weight: 5),
        setting(lambda weight: torch.nn.Dropout(0.25)),
        setting(lambda weight: transformers.GenerationConfig(length_penalty=0.5)),
        lambda module: module.register_forward_hook(lambda *_: SEEN.append(len(SEEN))),
        lambda module: setattr(module.rotary, "cos", torch.ones(3)),
    ]
    assert [*map(updates, derived)] == [False] * len(derived)
    assert [*map(updates, harmless)] == [True] * len(harmless)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_frozen_module_refuses_an_update_while_it_lives(daemon, publish, x):
    model = daemon.attach("net")
    module = model.bind(Twice()).eval()
    frozen = torch.jit.freeze(traced := torch.jit.trace(module, x))
    publish(2)
    with pytest.raises(weighthost.MismatchError, match="frozen"):
        model.refresh()
    assert values(frozen(x)) == {1}
    del frozen
    gc.collect()
    assert model.refresh() and values(traced(x)) == {2}
    _function = torch.jit.trace(lambda x: module(x), x)
    publish(3)
    with pytest.raises(weighthost.MismatchError, match="traced"):
        model.refresh()


@pytest.mark.slow
def test_inductor_s_freezing_refuses_an_update(daemon, publish, x):
    model = daemon.attach("net")
    compiled = torch.compile(model.bind(Twice()).eval())
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        assert values(compiled(x)) == {1}
    publish(2)
    with pytest.raises(weighthost.MismatchError, match="frozen"):
        model.refresh()


def test_views_refuse_a_rebuild_while_they_live(daemon, publish, x):
    publish(1, a=torch.ones(9))
    model = daemon.attach("net")
    module = model.bind(Twice(), strict=False)
    publish(3)
    for make in (model.state_dict, module.state_dict, lambda: module.encoder.weight.detach()[0]):
        views = make()
        with pytest.raises(weighthost.UsageError, match="new addresses, and the program's views"):
            model.refresh()
        del views
    assert model.refresh() and model.rebuilds == 1 and values(module(x)) == {3}


def test_no_call_passes_a_callback_that_runs_or_has_failed(daemon, publish, x):
    model = daemon.attach("net", follow=True)
    module, made, errors = model.bind(Twice()), [], [ValueError("not yet")] * 2

    @model.on_update
    def rebuild():
        if errors:
            raise errors.pop()
        others.append(pool.submit(lambda: (module(x), made[:])[1]))
        threading.Event().wait(0.1)
        made.append(values(module(x)))

    publish(2)
    with ThreadPoolExecutor(1) as pool:
        others = []
        for _ in range(2):
            with pytest.raises(ValueError, match="not yet"):
                module(x)
        module(x)
        assert [each.result() for each in others] == [[{2}]]


def test_a_write_by_any_route_refuses_an_update(daemon, publish, x):
    model = daemon.attach("net")
    module = model.bind(Twice())
    module.encoder.weight.detach()[0].zero_()
    publish(2)
    with pytest.raises(weighthost.MismatchError, match=r"after a write.*encoder\.weight"):
        model.refresh()
    assert values(module(x)) == {0, 1}


BEAMS = {"num_beams": 2, "length_penalty": 2.0}


def save(folder, *words, **settings):
    model = programs.llama()
    model.generation_config.update(**settings)
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join([*programs.WORDS[:5], *words]))
    transformers.BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    return folder


def test_generation_settings_follow_and_another_vocabulary_is_refused(daemon, tmp_path, device):
    first = save(tmp_path / "1", "yes", "no", max_new_tokens=2, min_new_tokens=2, **BEAMS)
    daemon.client.load(first, "lm", device=device)
    model = weighthost.from_pretrained(AUTO, "lm", follow=True, socket=daemon.socket)
    ids = torch.tensor([[5, 6]], device=device)
    model.generate(ids, num_beams=1, cache_implementation="static", disable_compile=True)
    model.generation_config.num_beams = 1
    model.generation_config.length_penalty = 2.0  # As it is hosted.

    second = save(tmp_path / "2", "yes", "no", max_new_tokens=4, min_new_tokens=4, num_beams=3)
    saved = second / "tokenizer_config.json"
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"from_a_later_release": 1}))
    daemon.client.load(second, "lm")
    expected = AUTO.from_pretrained(second).to(device).generate(ids, num_beams=1)
    assert torch.equal(model.generate(ids), expected) and expected.shape == (1, 6)
    assert (model.generation_config.num_beams, model.generation_config.length_penalty) == (1, 2)

    daemon.client.load(save(tmp_path / "3", "no", "yes"), "lm")
    with pytest.warns(weighthost.UpdateWarning, match=r"has changed in tokenizer\.json"):
        assert torch.equal(model.generate(ids), expected)

    def tokenizer(name):
        return weighthost.from_pretrained(transformers.AutoTokenizer, name, socket=daemon.socket)

    with pytest.raises(weighthost.MismatchError, match=r"stays on an earlier version.*lm@3"):
        tokenizer("lm")
    assert tokenizer("lm@3").encode("no") == tokenizer("lm@2").encode("yes")

    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"padding_side": "left"}))
    daemon.client.load(second, "lm")
    with pytest.warns(weighthost.UpdateWarning, match=r"has changed in tokenizer_config\.json"):
        model(ids)


def test_a_compiled_module_rebuilds_unless_a_graph_lives(daemon, publish, x):
    publish(1, a=torch.ones(9))
    model = daemon.attach("net")
    for _ in range(2):  # The second runs the code that was traced for the first.
        compiled = torch.compile(model.bind(Twice(), strict=False), backend="eager")
        compiled(x)
    assert values(compiled(x)) == {1}
    publish(2)
    gc.collect()
    assert model.refresh() and model.rebuilds == 1 and values(compiled(x)) == {2}
    publish(3, a=torch.ones(9))  # A further tensor moves no other.
    assert model.refresh() and model.rebuilds == 1 and values(compiled(x)) == {3}
    publish(4)
    if x.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x + 1
        with pytest.raises(weighthost.UsageError, match="CUDA graphs"):
            model.refresh()
        del graph
        gc.collect()
    assert model.refresh() and model.rebuilds == 2 and values(compiled(x)) == {4}


def test_code_that_was_traced_ahead_of_its_calls_counts_as_compiled(daemon, publish, x):
    module = daemon.attach("net").bind(Twice())
    (watch,) = (each for each in hooks._watches if each.module() is module)
    assert not watch.is_compiled
    torch.export.export(module, (x,), strict=True)
    assert watch.is_compiled
