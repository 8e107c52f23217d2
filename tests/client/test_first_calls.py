"""Under `run`, a module is shared at its first call, however it was made."""

import contextlib
import textwrap

import pytest

from processes import Worker, WorkerError, eventually

START = """
import copy, io, os, pickle, threading, time, warnings, torch, weighthost
from torch import nn
from processes import eventually
from programs import private_share as own
from weighthost._run import calls, look

torch.manual_seed(0)
x = torch.ones(2, 160, device=device)

def net(layers=2):
    return nn.Sequential(*(nn.Linear(160, 160) for _ in range(layers))).to(device)

def saved(save, load, value):
    save(value, file := io.BytesIO())
    file.seek(0)
    return load(file)

def pickled(module):
    return saved(torch.save, lambda file: torch.load(file, weights_only=False), module)

def builds():
    return len(weighthost.Client(socket).list())

class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.ParameterList(torch.randn(160, device=device) for _ in range(160))

    def table(self):
        return torch.stack([*self.rows])

    def forward(self, x):
        return x @ self.table()

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(net(80))
        self.table = nn.Parameter(torch.randn(4000, 160, device=device))

    def encode(self, x):
        for layer in self.layers:
            x = layer(x)
        return x @ self.table.t()
"""


@pytest.fixture(scope="module")
def parent():
    environment = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    with contextlib.closing(Worker("/nonexistent", environment=environment)) as worker:
        worker("import programs, torch._dynamo, torch.export")
        yield worker


@pytest.fixture
def program(parent, daemon, device):
    def run(code, *, stock=False, **given):
        options = {"socket": daemon.socket, "strict": True} | given
        lines = [f"device, socket = {device!r}, {options['socket']!r}", START]
        lines += ["" if stock else f"weighthost.install(**{options!r})", textwrap.dedent(code)]
        return parent("programs.forked({!r})".format("\n".join(lines)))

    return run


def test_a_module_is_shared_however_it_was_made_and_is_called(program):
    code = """
        def filled():
            module = net()
            [each.data.copy_(torch.rand_like(each)) for each in module.parameters()]
            return module

        def in_place(module):
            module.compile(backend="eager")
            return module

        script = lambda: saved(torch.jit.save, torch.jit.load, torch.jit.script(net()))
        exported = lambda: torch.export.export(net(), (x,)).module()
        swapped = lambda m: torch.func.functional_call(m, net().state_dict(), x) + m(x)
        gapped = lambda: net().insert(1, nn.ReLU())
        swapped_in = lambda m: torch.func.functional_call(m, gapped().state_dict(), x) + m(x)
        ways = {
            "pickled": (lambda: pickled(net()), lambda m: m(x)),
            "copied": (lambda: copy.deepcopy(net()), lambda m: m(x)),
            "filled": (filled, lambda m: m(x)),
            "loaded script": (script, lambda m: m(x)),
            "a script's method": (script, lambda m: m.forward(x)),
            "scripted": (net, lambda m: torch.jit.script(m)(x)),
            "traced": (net, lambda m: torch.jit.trace(m, x)(x)),
            "exported": (exported, lambda m: m(x)),
            "lazy": (lambda: nn.LazyLinear(160, device=device), lambda m: m(x) + m(x)),
            "forward": (net, lambda m: m.forward(x)),
            "forward alone": (lambda: net()[0], lambda m: m.forward(x)),
            "forward through a helper": (Parts, lambda m: m.forward(x)),
            "a layer": (lambda: copy.deepcopy(net()), lambda m: m[1](x)),
            "a slice": (net, lambda m: m[1:](m[:1](x))),
            "a method": (lambda: copy.deepcopy(Encoder()), lambda m: m.encode(x)),
            "compiled": (net, lambda m: torch.compile(m, backend="eager", fullgraph=True)(x)),
            "compiled in place": (lambda: in_place(net()), lambda m: m(x)),
            "in a function": (net, lambda m: torch.compile(lambda: m(x), backend="eager")()),
            "after functional_call": (net, swapped),
            "after functional_call of an activation": (gapped, swapped_in),
            "after vmap": (net, lambda m: torch.vmap(m)(x) + m(x)),
        }
        found = {}
        for way, (make, call) in ways.items():
            found[way] = call(module := make()).sum().item(), own(module)
        found
    """
    stock = program(code, stock=True)
    assert program(code) == {way: (answer, 0) for way, (answer, _) in stock.items()}


def test_layers_are_seen_beside_the_guard_against_writes(program):
    code = """
        import guarded
        guarded.turn_on()
        models = [net(), net(), nn.Linear(160, 160).to(device).eval()]
        models[0](x), models[1].eval().forward(x), models[2](x)
        [*map(own, models)]
    """
    assert program(code) == [0, 0, 0]


def test_a_frozen_script_is_shared(program, daemon):
    code = """
        frozen = torch.jit.freeze(torch.jit.script(net().eval()))
        frozen = saved(torch.jit.save, torch.jit.load, frozen)
        answers = [frozen(x).sum().item() for _ in range(3)]
        nodes = frozen.graph.findAllNodes("prim::Constant")
        constants = [each.output().toIValue() for each in nodes]
        answers, own(nn.ParameterList(filter(torch.is_tensor, constants)))
    """
    assert program(code) == (program(code, stock=True)[0], 0)


@pytest.mark.slow
def test_a_model_takes_one_build_and_any_number_of_models_are_shared(program):
    code = """
        (model := Encoder()).layers.load_state_dict(net(80).state_dict())
        for layer in model.layers:
            layer.double()
        model.table.data = model.table.double()
        before = builds()
        model.encode(x.double())
        added = builds() - before
        models = [net(1) for _ in range(70)]
        [each(x) for each in models]
        before, added, own(model), max(map(own, models))
    """
    before, *after = program(code, strict=False)
    assert before <= 1 and after == [1, 0, 0]


def test_watching_leaves_no_trace(program):
    code = """
        import traceback
        from unittest import mock
        from torch._dynamo.testing import CompileCounter
        module, counter = net(), CompileCounter()
        module[0].register_forward_hook(lambda *_: None)
        keys = [sorted(vars(each)) for each in module.modules()]
        compiled = torch.compile(lambda x: module(x), backend=counter, fullgraph=True)
        for _ in range(3):
            compiled(x), module(x), calls.mark_all_unseen()
        try:
            module(x[:, :3])
        except RuntimeError as error:
            files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        graph = f"{torch.export.export(module, (x,)).graph}{torch.fx.symbolic_trace(net()).graph}"
        is_clean = keys == [sorted(vars(each)) for each in module.modules()]
        traces = b"weighthost" in pickle.dumps(module[1]), "/weighthost/" in str(files)
        layer = nn.TransformerEncoderLayer(160, 2, batch_first=True, device=device).eval()
        fused = mock.Mock(wraps=torch._transformer_encoder_layer_fwd)
        with torch.no_grad(), mock.patch("torch._transformer_encoder_layer_fwd", fused):
            layer(x[None]), layer(x[None])
        counter.frame_count, counter.op_count, graph, is_clean, traces, fused.call_count
    """
    guard = "import guarded; guarded.turn_on()\n" + textwrap.dedent(code)
    assert program(code) == program(guard) == program(code, stock=True)


def test_what_is_added_to_a_module_after_its_first_calls_takes_part_in_the_next(program):
    code = """
        from unittest import mock
        from torch.nn.modules import module as everyone
        module, heard = net(), []

        def hear(*_):
            heard[-1] += 1

        def call_with(addition):
            heard.append(0)
            module(x), module(x)
            with addition():
                module(x.clone().requires_grad_()).sum().backward()

        for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
            call_with(lambda: getattr(module, f"register_{kind}_hook")(hear))
            call_with(lambda: getattr(everyone, f"register_module_{kind}_hook")(hear))
        for owner in (module, nn.Sequential, nn.Module):
            for name in ("_call_impl", "_compiled_call_impl", "forward"):
                call_with(lambda: mock.patch.object(owner, name, lambda *args: hear() or args[-1]))
        with mock.patch.object(nn.Module, "_slow_forward", lambda *args: hear() or args[-1] + 1):
            heard.append(0)
            torch.jit.trace(module, x, check_trace=False)
        heard
    """
    stock = program(code, stock=True)
    # Only `Module.forward` is not reached, since the class has its own.
    assert program(code) == stock and stock.count(0) == 1


def test_what_only_borrows_from_a_module_is_called_as_on_stock(program):
    code = """
        class Proxy:
            __call__, inner = nn.Module.__call__, net()
            __getattr__ = lambda self, name: getattr(self.inner, name)

        class Adding(nn.Sequential):
            def __getattribute__(self, name):
                found = super().__getattribute__(name)
                return (lambda x: found(x) + 1) if name == "_call_impl" else found

        class Unfinished(nn.Module):
            __init__ = forward = lambda *_: None

        try:
            Unfinished()(x)
        except AttributeError as error:
            said = str(error)
        said, [each(x).sum().item() for each in [Proxy(), Adding(*net())] * 3]
    """
    assert program(code) == program(code, stock=True)


def test_a_further_call_runs_none_of_our_functions_until_the_process_may_sleep(program):
    code = """
        import sys
        from weighthost._run import program
        from weighthost._weights import awake
        module = nn.Sequential(nn.Linear(160, 160, bias=False), nn.Tanh()).to(device)
        ours, ids = [], []  # `id` is slow in a process that has an audit hook.
        def note(frame, event, _):
            if event == "call" and frame.f_globals["__name__"].startswith("weighthost."):
                ours.append(frame.f_code.co_name)
        program.FIRST_PAUSE_SECONDS = 1000  # No look is to come in between.
        module(x), sys.setprofile(note), module(x), sys.setprofile(None)
        sys.addaudithook(lambda event, _: event == "builtins.id" and ids.append(event))
        module(x)
        ours += ids
        weighthost.sleep_when_idle(1000), module(x)
        before = awake.entries
        [module(x) for _ in range(3)]
        own(module), ours, awake.entries - before
    """
    assert program(code) == (0, [], 3)


@pytest.mark.parametrize("members", ["{}", "{'__eq__': lambda *_: True, '__hash__': lambda _: 0}"])
def test_no_module_is_taken_for_one_that_has_been_called(program, members):
    """The second one has the first one's attributes, and may be equal to it."""
    code = f"""
        import copy
        kind = type("Layer", (nn.Linear,), dict({members}, __module__="app"))
        first, second = kind(160, 160, device=device), kind.__new__(kind)
        first(x), first(x)
        vars(second).update(vars(first), _parameters=copy.deepcopy(first._parameters))
        before = own(second)
        second(x)
        before, own(second)
    """
    assert program(code) == (1, 0)


def test_a_module_finds_its_attributes_as_on_stock(program):
    code = """
        module, found = nn.Module(), []
        for table in ("_modules", "_buffers", "_parameters"):
            vars(module)[table] |= {"all": table, f"no{table}": None}
            found.append((module.all, getattr(module, f"no{table}")))
        for each in (module, nn.Module.__new__(nn.Module)):
            try:
                each.absent
            except AttributeError as error:
                found.append(str(error))
        found
    """
    assert program(code) == program(code, stock=True)


def test_a_new_module_s_tensors_may_be_swapped(program):
    code = """
        torch.__future__.set_swap_module_params_on_conversion(True)
        (module := net().double())(x.double()).sum().item(), own(module)
    """
    assert program(code) == (program(code, stock=True)[0], 0)


def test_a_module_in_training_and_a_tiny_one_are_left_alone(program, daemon):
    code = """
        module = net()
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(2):
            with torch.no_grad():
                module.eval()(x)
            module.train()(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            module.load_state_dict(module.state_dict())
            calls.mark_all_unseen()
        (tiny := nn.Linear(160, 8).to(device)).load_state_dict(tiny.state_dict())
        tiny(x), torch.jit.script(tiny)(x), module(x)
        ps = lambda: [each.reasons for each in weighthost.Client(socket).ps() if each.reasons]
        builds(), [*eventually(ps)[0]]
    """
    count, (reason,) = program(code, strict=False)
    assert count == 0 and "being trained" in reason
    # The tiny module has been loaded, which is enough for strict.
    count, (reason,) = program(code)
    assert count == 1 and "being trained" in reason


@pytest.mark.slow
def test_a_model_that_changes_after_a_call_is_shared_again(program):
    code = """
        (module := net())(x)
        found = []
        module[1] = net(1)
        found.append((module(x), own(module))[1])
        module[0].weight = nn.Parameter(module[0].weight + 1)
        found.append((module(x), own(module))[1])
        [each.data.add_(1) for each in module.parameters()]
        found.append(eventually(lambda: (module(x), own(module))[1] == 0))
        found
    """
    assert program(code) == [0, 0, True]


def test_weights_that_do_not_last_soon_cost_no_builds(program, daemon):
    code = """
        look.WASTED_PART, look.Waste.seconds_to_settle = 0, 3600
        module = net()
        with warnings.catch_warnings(record=True) as seen:
            for _ in range(20):
                module.load_state_dict(net().state_dict())
                module(x), net()(x)
            calls.mark_all_unseen()
            module(x)
        look.Waste.seconds_to_settle = 0
        calls.mark_all_unseen()
        module(x)
        [str(each.message) for each in seen], own(module)
    """
    (warning, *_), private = program(code, strict=False)
    assert "keeps changing" in warning and private == 0
    assert daemon.log.count("was published") < 20


def test_a_module_that_cannot_be_looked_at_runs_as_usual(program):
    code = """
        class WithoutHash(nn.Linear):
            __hash__ = None

        module, looped = WithoutHash(160, 160, device=device), net()
        module.load_state_dict(module.state_dict())
        looped[0].whole = looped
        with warnings.catch_warnings(record=True) as seen:
            answers = module.double()(x.double()).sum().item(), looped(x).sum().item()
        answers, len(seen)
    """
    assert program(code, strict=False) == (program(code, stock=True)[0], 2)


def test_a_layer_that_converts_itself_does_so(program):
    code = """
        class KeptInFloat32(nn.Linear):
            def _apply(self, fn, recurse=True):
                return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)

        (module := net().append(KeptInFloat32(160, 160).to(device)))(x)
        [str(layer.weight.dtype) for layer in module.half()], own(module)
    """
    assert program(code) == (["torch.float16"] * 2 + ["torch.float32"], 0)


def test_a_model_that_is_offloaded_finds_its_builds_again(program):
    code = """
        from weighthost._share import content, conversions
        if device == "cpu":  # There is nowhere to go, so each `to` counts as a move.
            conversions.Conversion.alters = lambda *_: True
        (module := net())(x)
        content.share_slots, found = None, []  # No trip may hash the weights.
        for _ in range(20):
            module.to("cpu", torch.float32).to(device)(x)
            found.append((own(module), builds()))
        found[1], found[-1]
    """
    early, late = program(code, strict=False)
    assert early == late and early[0] == 0 and 1 < early[1] <= 3


def test_a_first_call_during_a_capture_leaves_the_graph_right(program, device, cuda):
    if device == "cpu":
        pytest.skip("a CUDA graph needs a model on the GPU")
    code = """
        torch.set_grad_enabled(False)
        expected = copy.deepcopy(module := net())(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            answer = module(x)
        calls.mark_all_unseen()
        module(x)
        others = [torch.zeros(160, 160, device=device) for _ in range(8)]
        graph.replay()
        torch.allclose(answer, expected, atol=1e-4)
    """
    assert program(code, strict=False)
    with pytest.raises(WorkerError, match="being captured"):
        program(code)


def test_threads_that_make_the_first_call_together_make_one_build(program, daemon):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        module = net(8)
        expected = x
        for layer in module:
            expected = nn.functional.linear(expected, layer.weight, layer.bias)

        def work(_):
            return all(torch.equal(module(x), expected) for _ in range(20))

        [*ThreadPoolExecutor(4).map(work, range(4))], own(module)
    """
    assert program(code) == ([True] * 4, 0) and daemon.log.count("attached") == 1


def test_weights_stay_where_another_thread_is_reading_them(program):
    code = """
        from weighthost._run import pinned
        pinned._LAYER_SECONDS = 0.05
        inside, go_on = threading.Event(), threading.Event()

        class Slow(nn.Sequential):
            def forward(self, x):
                inside.set()
                go_on.wait()

        module = Slow(net())
        (thread := threading.Thread(target=module.forward, args=[x])).start()
        inside.wait()
        during = module[0](x), own(module)
        go_on.set(), thread.join(), calls.mark_all_unseen()
        during[1], (module[0](x), own(module))[1]
    """
    assert program(code) == (1, 0)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        ("torch.ao.quantization.quantize_dynamic(net(4).cpu())", "packed"),
        ("torch.jit.script(torch.ao.quantization.quantize_dynamic(net(4).cpu()))", "packed"),
        ("net(4).cpu().share_memory()", "share_memory"),
    ],
    ids=["quantised", "scripted", "share_memory"],
)
def test_strict_fails_at_each_call_where_weights_stay_private(program, module, reason):
    code = f"""
        module, errors = {module}, []
        for _ in range(2):
            try:
                module(x.cpu())
            except weighthost.WeightHostError as error:
                errors.append(str(error))
        errors
    """
    first, second = program(code)
    assert first == second and reason in first


def test_strict_allows_what_private_asks_for(program):
    code = """
        torch.compile(module := net(), backend="eager")(x)
        round(own(module), 1)
    """
    assert program(code, private=["0.*"]) == 0.5 and program(code, private=["*"]) == 1


def test_weights_in_plain_attributes_are_shared_or_fail_strict(program, device):
    code = """
        class Tables(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.more = net(1)[0].weight.data, [net(1)[0].weight.data]

            def forward(self, x):
                return x @ self.first @ self.more[0]

        answer = (module := Tables())(x).sum().item()
        answer, own(nn.ParameterList([module.first, *module.more]))
    """
    if device == "cpu":
        assert program(code) == (program(code, stock=True)[0], 0)
    with pytest.raises(WorkerError, match=r"first, more\.0 stay private: they are plain attr"):
        program(f"\n        import guarded; guarded.turn_on(){code}")


def test_a_model_that_is_kept_is_shared_at_another_s_call(program):
    code = """
        from weighthost._share import uncalled
        uncalled.LASTING_SECONDS = 3600
        loaded, empty, viewed = pickled(net()), net(), pickled(net())
        values, view = copy.deepcopy(loaded.state_dict()), viewed[0].weight.data
        uncalled.LASTING_SECONDS = 0.01
        lasting, called = net(), net()
        def call():
            return calls.mark_all_unseen(), called(x)
        eventually(lambda: call() and own(loaded) + own(lasting) == 0)
        torch.testing.assert_close(loaded.state_dict(), values)
        own(empty), own(viewed), {type(each).__name__ for each in viewed.parameters()}
    """
    assert program(code) == (1, 1, {"Parameter"})


def test_a_kept_model_loses_no_write_of_another_thread(program):
    code = """
        from weighthost._share import content
        kept, take, writers = pickled(net()), content._take_equal, []
        def write():
            with torch.no_grad():
                kept[0].weight.fill_(7)
        def take_during_a_write(stem, tensors, *more):
            if any(each is kept[0].weight for each in tensors.values()):
                writers.append(threading.Thread(target=write))
                writers[0].start(), writers[0].join(0.2)
                assert writers[0].is_alive()
            return take(stem, tensors, *more)
        content._take_equal, called = take_during_a_write, net()
        eventually(lambda: (calls.mark_all_unseen(), called(x), writers)[2])
        writers[0].join()
        kept[0].weight.unique().tolist(), own(kept[1])
    """
    assert program(code) == ([7], 0)


def test_the_counts_of_uncalled_weights_come_to_an_end(program):
    code = """
        import math
        from weighthost._share import uncalled
        uncalled.LASTING_SECONDS, uncalled._LONGEST_PAUSE_SECONDS = 0.01, 0.05
        def shown():
            return sum(each.private_bytes for each in weighthost.Client(socket).ps())
        module = net()
        eventually(lambda: shown() and uncalled._next_count == math.inf)
        del module
        eventually(lambda: not shown())
    """
    assert program(code)


def test_ps_counts_each_private_byte_once_and_the_warning_names_the_caller(program):
    code = """
        from weighthost._share import uncalled
        uncalled.LASTING_SECONDS, module = 0.05, net().cpu()
        array, module.cache = module[0].weight.detach().numpy(), torch.ones(160, 160)
        with warnings.catch_warnings(record=True) as seen:
            module(x.cpu())
        idle = nn.Linear(160, 160, bias=False)

        def shown(size):
            found = weighthost.Client(socket).ps()
            return [each.reasons for each in found if each.private_bytes == size * 160 * 160 * 4]

        (reasons,) = eventually(lambda: shown(3))
        idle(x.cpu())
        eventually(lambda: shown(2))
        [*reasons], [each.filename for each in seen]
    """
    reasons, files = program(code, strict=False)
    assert len(reasons) == 3 and files == ["<program>"]
    assert all(word in str(reasons) for word in ("numpy", "plain attributes", "not been called"))


@pytest.mark.slow
def test_ps_forgets_a_write_once_the_weight_is_shared_again(program):
    code = """
        def shown():
            return [(p.shared_bytes, p.private_bytes) for p in weighthost.Client(socket).ps()]

        (module := net())(x)
        module[0].weight.data.add_(1)
        weight, whole = 160 * 160 * 4, 2 * 161 * 160 * 4
        eventually(lambda: shown() == [(whole - weight, weight)])
        module.load_state_dict({}, strict=False), module(x)
        eventually(lambda: shown() == [(whole, 0)])
    """
    assert program(code)


def test_a_worker_joins_when_the_daemon_comes_and_when_it_has_room(new_daemon, new_worker):
    daemon = new_daemon("--budget", "24MiB")
    start = "import programs, torch; weighthost.install(); x = torch.ones(2048)"
    load = "(module := torch.nn.Linear(2048, 2048))(x); programs.private_share(module)"
    ask = "module(x); programs.private_share(module)"
    early, refused = new_worker(daemon.socket), new_worker(daemon.socket)
    assert early(f"{start}; torch.manual_seed(0); {load}") == 1
    daemon.start()
    eventually(lambda: early(ask) == 0)
    assert refused(f"{start}; torch.manual_seed(1); {load}") == 1

    def shown():
        return next(each for each in daemon.client.ps() if each.pid == refused.pid)

    eventually(lambda: "budget" in str(shown().reasons))
    assert shown().private_bytes >= 16 << 20
    early.close()
    for build in daemon.client.list():
        daemon.client.unload(build.name, force=True)
    eventually(lambda: refused(ask) == 0)
    eventually(lambda: not shown().reasons)
