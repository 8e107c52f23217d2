"""What torch makes of a bound module is called like the module: one call has one version."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weighthost
from followers import Twice, values
from weighthost._model import idle

# What the next calls do between their two uses of the weights.
interruptions = []


@torch.library.custom_op("weighthost_tests::interrupt", mutates_args=())
def interrupt(x: torch.Tensor) -> torch.Tensor:
    if interruptions:
        interruptions.pop()()
    return x.clone()


interrupt.register_fake(torch.empty_like)


class Interrupted(Twice):
    def forward(self, x):
        first = torch.ops.weighthost_tests.interrupt(self.encoder(x))
        return torch.cat([first, self.decoder(first / first)])


class Repeating(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return torch.cat([self.inner(x), self.inner(x)])


def step(module, x):
    return module(x)


def precompiled(module, x):
    with torch._dynamo.config.patch(enable_aot_compile=True):  # torch 2.11 has it off.
        compiled = torch.compile(step, fullgraph=True, backend="eager")
        return functools.partial(compiled.aot_compile(((module, x), {})), module)


def exported(module, x, **options):
    return torch.export.export(module, (x,), **options).module()


WAYS = {
    "precompiled": precompiled,
    "exported": exported,
    "strict": functools.partial(exported, strict=True),
    "fx": lambda module, x: torch.fx.symbolic_trace(module),
    "fx-forward": lambda module, x: torch.fx.symbolic_trace(module).forward,
    "interpreted": lambda module, x: torch.fx.Interpreter(exported(module, x)).run,
    "fx-scripted": lambda module, x: torch.jit.script(torch.fx.symbolic_trace(module)),
    "export-traced": lambda module, x: torch.jit.trace(exported(module, x), x),
    "export-compiled": lambda module, x: torch.compile(exported(module, x), backend="eager"),
    "around-export": lambda module, x: Repeating(exported(module, x)),
    "around-script": lambda module, x: Repeating(torch.jit.script(module)),
}
every_way = pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)


@pytest.fixture(autouse=True)
def only_calls_update(monkeypatch):
    monkeypatch.setattr(idle, "QUIET_SECONDS", 600)
    interruptions.clear()
    with torch.no_grad():
        yield
    # A follower that lived on would take part in later tests' compiled calls.
    torch.compiler.reset()
    gc.collect()


@pytest.fixture
def publish(daemon, device):
    def publish(value, **more):
        weights = Twice(value).state_dict() | more
        weighthost.publish("net", weights, device=device, socket=daemon.socket)

    return publish


@pytest.fixture
def x(device):
    return torch.ones(1, device=device)


@every_way
def test_a_follower_updates_between_calls_only(daemon, publish, x, make):
    publish(1)
    module = daemon.attach("net", follow=True).bind(Interrupted())
    call = make(module, x)
    for version in (1, 2):
        interruptions.append(functools.partial(publish, version + 1))
        assert values(call(x)) == {version}
    assert values(call(x)) == {3}


# Only a follower's layers have hooks, by which a direct call of `forward` is seen.
@pytest.mark.parametrize("way", [each for each in WAYS if each != "fx-forward"])
def test_another_thread_s_update_waits_for_the_call(daemon, publish, x, way):
    publish(1)
    model = daemon.attach("net")
    module = model.bind(Interrupted())
    call, refreshes = WAYS[way](module, x), []
    publish(2)

    def refresh_meanwhile():
        refreshes.append(pool.submit(model.refresh))
        with pytest.raises(TimeoutError):
            refreshes[0].result(0.3)

    with ThreadPoolExecutor(1) as pool:
        interruptions.append(refresh_meanwhile)
        assert values(call(x)) == {1}
    assert refreshes[0].result() and values(call(x)) == {2}


@every_way
def test_new_addresses_reach_it(daemon, publish, x, make):
    publish(1, a=torch.ones(9))
    model = daemon.attach("net")
    module = model.bind(Interrupted(), strict=False)
    call = make(module, x)
    assert values(call(x)) == {1}
    publish(2)
    gc.collect()
    assert model.refresh() and model.rebuilds == 1 and values(call(x)) == {2}


class Flat(torch.nn.Module):
    """Has no layer, and no parameter."""

    def __init__(self, value=0.0):
        super().__init__()
        self.register_buffer("weight", torch.full((1,), float(value)))

    def forward(self, x):
        first = torch.ops.weighthost_tests.interrupt(x * self.weight)
        return torch.cat([first, first / first * self.weight])


@pytest.mark.parametrize("way", ["exported", "fx", "around-export"])
def test_a_graph_of_buffers_follows_to_new_addresses(daemon, device, x, way):
    def publish(value, **more):
        weights = more | Flat(value).state_dict()
        weighthost.publish("net", weights, device=device, socket=daemon.socket)

    publish(1, a=torch.ones(9))
    model = daemon.attach("net", follow=True)
    module = model.bind(Flat(), strict=False)
    call = WAYS[way](module, x)
    interruptions.append(functools.partial(publish, 2))
    gc.collect()
    assert [values(call(x)) for _ in range(2)] == [{1}, {2}] and model.rebuilds == 1


def test_the_graph_of_another_module_is_no_call(daemon, publish, x):
    publish(1)
    model = daemon.attach("net", follow=True)
    module, other = model.bind(Twice()), exported(Twice(5).to(x.device), x)
    publish(2)
    assert values(other(x)) == {5} and model.version == 1
    assert values(module(x)) == {2}


def test_graphs_compile_as_they_would_without_a_bound_module(daemon, publish, x):
    publish(1)
    module = daemon.attach("net").bind(Twice())
    graph = exported(module, x)
    for each in (graph, lambda x: graph(x), torch.fx.symbolic_trace(module)):
        assert values(torch.compile(each, backend="eager", fullgraph=True)(x)) == {1}


def test_inductor_runs_its_own_graphs_beside_a_bound_module(daemon, publish, x):
    publish(1)
    module = daemon.attach("net").bind(Twice())
    # With a cached result, it would run none.
    assert values(torch.compile(module, options={"fx_graph_cache": False})(x)) == {1}


def holding(tensor):
    (module := torch.nn.Module()).register_buffer("held", tensor)
    return module


NEIGHBOURS = {
    "lazy": lambda: torch.nn.LazyLinear(1),
    "meta": lambda: torch.nn.Linear(1, 1, device="meta"),
    "empty": lambda: holding(torch.ones(0)),
    "sparse": lambda: holding(torch.eye(2).to_sparse()),
    "nested": lambda: holding(torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)),
    "quantised": lambda: holding(torch.quantize_per_tensor(torch.ones(1), 1, 0, torch.qint8)),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(torch.nn.Linear(1, 1).eval())),
    "traced": lambda: torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)),
}


class Calling:
    """Has a module, and calls something else."""

    def __init__(self, module):
        self.module = module

    def __call__(self, other, x, between):
        first = other(x)
        between()
        return torch.cat([first, other(x)])


@pytest.mark.parametrize("make", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_a_caller_s_own_module_may_be_of_any_kind(daemon, publish, x, make):
    publish(1)
    module = daemon.attach("net", follow=True).bind(Twice())
    assert values(Calling(make())(module, x, lambda: publish(2))) == {1, 2}


def test_a_graph_can_be_transformed_beside_a_bound_module(daemon, publish, x):
    publish(1)
    graph = torch.fx.symbolic_trace(module := daemon.attach("net").bind(Twice()))
    stacked = {name: torch.stack([each, 2 * each]) for name, each in module.named_parameters()}
    answers = torch.vmap(lambda weights: torch.func.functional_call(graph, weights, x))(stacked)
    assert answers.tolist() == [[1, 1], [2, 2]]
