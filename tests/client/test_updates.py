"""Moving between versions while calls go on."""

import copy
import gc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch
import transformers

import hub
import stock
import weighthost
import zoo
from processes import assert_fails, eventually, together
from steady import capture


def variant(name, device, seed):
    """The zoo's module, with other values in every floating-point tensor."""
    module = zoo.build(name, device).requires_grad_(False)
    torch.manual_seed(seed)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand(tensor.shape) / 8)
    return module


def stock_with(path, module, name, device):
    model = stock.load(path)
    listed = model.get_constant_fqns()  # A tied pair is there under one name.
    constants = {key: value.clone() for key, value in module.state_dict().items() if key in listed}
    model.load_constants(constants, check_full_update=False, user_managed=True)
    return stock.answers(model, name, device)


def addresses(model):
    return [view.data_ptr() for view in model.state_dict().values()]


def test_refresh_follow_and_pin(daemon, host, kind):
    first = stock.expected(host("relu", kind, "net"), "relu", kind.device)
    kept, follower = daemon.attach("net"), daemon.attach("net", follow=True)
    assert not kept.refresh()
    second = stock.expected(host("tanh", kind, "net"), "relu", kind.device)
    pinned = daemon.attach("net@1")
    eventually(lambda: stock.answers(follower, "relu", kind.device) == second)
    assert stock.answers(kept, "relu", kind.device) == first
    assert (kept.refresh(), pinned.refresh()) == (True, False)
    assert (kept.version, follower.version, pinned.version, kept.rebuilds) == (2, 2, 1, 1)
    assert stock.answers(pinned, "relu", kind.device) == first
    pinned.close()
    eventually(lambda: daemon.states() == {"net@2": "ready"})
    for name, phrase in (("net@1", "no longer held"), ("net@3", "no version 3")):
        with pytest.raises(weighthost.ModelNotFoundError, match=phrase):
            daemon.attach(name)
    assert_fails(daemon.ctl("park", "net@2"), "this takes a name without a version")
    with pytest.raises(weighthost.UsageError, match="cannot be followed"):
        daemon.attach("net@2", follow=True)
    with kept.hold(), pytest.raises(weighthost.UsageError, match="inside hold"):
        kept.refresh()


def test_rollback(daemon, host, kind, checkpoint):
    first = stock.expected(host("relu", kind, "net"), "relu", kind.device)
    assert_fails(daemon.ctl("rollback", "net"), "replaced no other")
    follower = daemon.attach("net", follow=True)
    for held in (True, False):
        host("tanh", kind, "net")
        if not held:
            follower.refresh()
            assert daemon.states() == {"net@3": "ready"}
        assert daemon.ctl("rollback", "net").stdout == "net is back at version 1\n"
        eventually(lambda: stock.answers(follower, "relu", kind.device) == first)
        assert daemon.states() == {"net@1": "ready"}

    daemon.client.load(file := checkpoint("w", {"w": torch.ones(3)}))
    for _ in range(2):
        weighthost.publish("w", {"w": torch.zeros(3)}, socket=daemon.socket)
    assert daemon.client.rollback("w").version == 2
    daemon.client.load(file, "w")
    weighthost.publish("w", {"w": torch.zeros(3)}, socket=daemon.socket)
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    for _ in range(2):
        with pytest.raises(weighthost.ModelNotFoundError, match=r"again: .* has changed since it"):
            daemon.client.rollback("w")
    assert_fails(daemon.ctl("rollback", "w"), "has changed since it was read")
    assert daemon.client.show("w").version == 5


def test_rollback_to_a_version_that_a_client_holds_keeps_the_pin(daemon):
    def publish(value, **options):
        weighthost.publish("w", {"w": torch.full((3,), value)}, socket=daemon.socket, **options)

    daemon.keep_nothing_on_disk()
    publish(1.0)
    with daemon.attach("w"):
        publish(2.0)
        publish(3.0, pin=True)
        for name, phrase in (("w", "w@2 is no"), ("w@3", "is the current"), ("w@0", "not held")):
            with pytest.raises(weighthost.ModelNotFoundError, match=f"{phrase}.*rollback w@1`"):
                daemon.client.rollback(name)
        assert daemon.ctl("rollback", "w@1").stdout == "w is back at version 1\n"
    assert daemon.attach("w").state_dict()["w"].tolist() == [1, 1, 1]
    assert (daemon.states(), daemon.client.show("w").pinned) == ({"w@1": "ready"}, True)


@pytest.mark.parametrize("name", ["relu", "signature", "stateful", "folded"])
def test_weights_alone_update_a_package(daemon, host, checkpoint, kind, name):
    path = host(name, kind)
    model = daemon.attach(name)
    stock.answers(model, name, kind.device)
    before = addresses(model)
    for version in (2, 3):
        module = variant(name, kind.device, version)
        if version == 2:
            daemon.client.load(checkpoint("w", module.state_dict()), name)
        else:
            weighthost.publish(name, module, socket=daemon.socket)
        assert model.refresh() and model.version == version
        args, kwargs = zoo.inputs(name, kind.device)
        with daemon.attach(name) as fresh:
            eager = copy.deepcopy(module)(*args, **kwargs)
            torch.testing.assert_close(fresh(*args, **kwargs), eager, rtol=1e-3, atol=1e-3)
        assert stock.answers(model, name, kind.device) == stock_with(
            path, module, name, kind.device
        )
        if name in ("relu", "stateful") and kind.name != "ipc":
            assert (addresses(model), model.rebuilds) == (before, 0)
    assert name != "folded" or model.rebuilds == 2


def test_a_package_compiled_again_with_other_weights_swaps_in_place(daemon, host, kind):
    def kernels(path):
        return {Path(name).name for name in ZipFile(path).namelist() if name.endswith(".cubin")}

    first = host("relu", kind, "net")
    with daemon.attach("net") as model:
        expected = stock.expected(second := host("retrained", kind, "net"), "relu", kind.device)
        # On a GPU, the autotuner may choose another kernel each time.
        in_place = kind.name != "ipc" and kernels(first) == kernels(second)
        assert stock.answers(model, "relu", kind.device) != expected
        assert model.refresh() and model.rebuilds == (not in_place)
        assert stock.answers(model, "relu", kind.device) == expected


def test_an_exported_program_swaps_in_place(daemon, device, tmp_path):
    torch.export.save(zoo.export("relu", device), tmp_path / "net.pt2")
    daemon.client.load(tmp_path / "net.pt2")
    with daemon.attach("net") as model:
        weighthost.publish("net", module := variant("relu", device, 1), socket=daemon.socket)
        assert model.refresh() and not model.rebuilds
        assert stock.answers(model, "relu", device) == stock.answers(module, "relu", device)


@pytest.mark.slow
def test_an_update_that_does_not_fit_leaves_the_package_serving(daemon, package, checkpoint):
    good = zoo.build("weightless", "cpu").state_dict()
    daemon.client.load(package("weightless", "cpu"), "net", weights=checkpoint("w", good))
    listed = {key: value for key, value in good.items() if key != "head.bias"}
    for weights, phrase in [
        (good, "head.bias: not in the package's table.*always_keep_tensor_constants"),
        (listed | {"weight": torch.ones(2, 2)}, r"weight is float32 \[2, 2\] instead"),
        ({"weight": good["weight"]}, "head.weight, .*: missing"),
    ]:
        with pytest.raises(weighthost.MismatchError, match=phrase):
            weighthost.publish("net", weights, socket=daemon.socket)
        with pytest.raises(weighthost.MismatchError, match=phrase):
            daemon.client.load(checkpoint("bad", weights), "net")
    (cut := checkpoint("cut", listed)).write_bytes(cut.read_bytes()[:-4])
    assert_fails(daemon.ctl("load", cut, "--name", "net"), "cut off")
    assert daemon.states() == {"net@1": "ready"}
    daemon.client.load(package("frozen", "cpu"))
    with pytest.raises(weighthost.MismatchError, match="inside its code"):
        weighthost.publish("frozen", zoo.Mlp(), socket=daemon.socket)


def test_a_bound_module_moves_with_its_buffers(daemon, checkpoint, kind):
    first, second = (variant("weightless", kind.device, seed) for seed in (1, 2))
    daemon.client.load(
        checkpoint("net", first.state_dict()), device=kind.device, handles=kind.handles
    )
    with daemon.attach("net", follow=True) as model:
        module = model.bind(zoo.Classifier()).eval()
    twin, x = copy.deepcopy(module), torch.randn(4, 64, device=kind.device)
    before = module(x)
    daemon.client.load(checkpoint("two", second.state_dict()), "net")
    second.weight.data = second.weight.contiguous()
    eventually(lambda: torch.equal(module(x), second(x)))
    assert torch.equal(twin(x), before)
    assert daemon.states() == {"net@2": "ready"}


def test_a_bound_module_moves_to_another_layout_or_stays(daemon, device):
    first, second = (variant("relu", device, seed) for seed in (1, 2))
    weighthost.publish("net", first.state_dict() | {"x": torch.ones(9)}, socket=daemon.socket)
    model = daemon.attach("net", follow=True)
    module, x = model.bind(zoo.Mlp(), strict=False), torch.randn(4, 64, device=device)
    weighthost.publish("net", second, socket=daemon.socket)
    assert model.refresh() and model.rebuilds == 1 and torch.equal(module(x), second(x))

    weighthost.publish("net", {"first.weight": torch.ones(2, device=device)}, socket=daemon.socket)
    with pytest.raises(weighthost.MismatchError, match="no longer fit"):
        model.refresh()
    with warnings.catch_warnings(record=True, action="always") as caught:
        eventually(lambda: torch.equal(module(x), second(x)) and caught)
    assert "net stays at version 2" in str(caught[0].message)


def test_compiled_code_goes_on_with_no_compiling(daemon, device):
    first, second = (variant("relu", device, seed) for seed in (1, 2))
    weighthost.publish("net", first, socket=daemon.socket)
    model, x = daemon.attach("net"), torch.randn(4, 64, device=device)
    compiled = torch.compile(model.bind(zoo.Mlp()), fullgraph=True)
    torch.testing.assert_close(compiled(x), first(x))
    weighthost.publish("net", second, socket=daemon.socket)
    assert model.refresh()
    with torch.compiler.set_stance("fail_on_recompile"), model.hold():
        torch.testing.assert_close(compiled(x), second(x))


def test_a_transformers_model_follows_a_trainer(daemon, device, tmp_path):
    trained = hub.llama(device, **hub.SMALL)
    trained.save_pretrained(tmp_path / "lm")
    daemon.client.load(tmp_path / "lm", device=device)
    model = daemon.attach("lm")
    served = weighthost.from_pretrained(transformers.AutoModelForCausalLM, model)
    before = hub.answer(served)
    trained.lm_head.weight.data.normal_()
    weighthost.publish("lm", trained, socket=daemon.socket)
    assert model.refresh() and not model.rebuilds
    assert hub.answer(served) == hub.answer(trained) != before


def test_a_new_version_shares_its_unchanged_segments(daemon, device, monkeypatch):
    from weighthost._segments import layout

    monkeypatch.setattr(layout.lay_out, "__defaults__", (4 << 20,))
    weights = {key: torch.randn(1 << 20, device=device) for key in "abc"}
    weighthost.publish("net", weights, socket=daemon.socket)
    with daemon.attach("net") as model:
        views = model.state_dict()
        weights["b"][-1] += 1
        assert weighthost.publish("net", weights, socket=daemon.socket).common_bytes == 8 << 20
        assert daemon.client.status().resident_bytes == 16 << 20
        model.refresh()
        assert stock.digest(views) == stock.digest(weights)
        eventually(lambda: daemon.client.status().resident_bytes == 12 << 20)


def test_hold_keeps_a_version_and_cannot_deadlock_its_helpers(daemon):
    weighthost.publish("net", {"w": torch.zeros(4)}, socket=daemon.socket)
    model = daemon.attach("net", follow=True)
    with ThreadPoolExecutor(2) as pool:
        with model.hold():
            weighthost.publish("net", {"w": torch.ones(4)}, socket=daemon.socket)
            moved = pool.submit(model.refresh)
            eventually(lambda: len(daemon.pids("net")) == 2)
            assert pool.submit(lambda: model.state_dict()["w"].sum()).result() == 0
            assert not moved.done() and model.version == 1
        moved.result()
    assert model.version == 2


def test_a_graph_never_reads_freed_memory_after_a_rebuild(daemon, host, gpu_kind):
    old, x = stock.load(host("relu", gpu_kind, "net")), torch.randn(4, 64, device="cuda")
    model = daemon.attach("net", run_single_threaded=True)
    graph, y = capture(model, x)
    new = stock.load(host("tanh", gpu_kind, "net"))
    with pytest.raises(weighthost.UsageError, match="CUDA graphs would go on with the old"):
        model.refresh()
    assert torch.equal(model(x), old(x))
    model.on_update(lambda: None)  # It fails to capture the graph again.
    assert model.refresh()
    gc.collect()
    x.normal_()
    graph.replay()
    assert torch.equal(y, old(x)) and torch.equal(model(x), new(x))
    assert daemon.states() == {"net@2": "ready", "net@1": "draining"}
    del graph
    eventually(lambda: model.state_dict() and daemon.states() == {"net@2": "ready"})


def test_work_queued_on_cuda_sees_the_old_version(daemon, cuda):
    weighthost.publish("net", {"w": torch.zeros(1 << 20, device="cuda")}, socket=daemon.socket)
    model = daemon.attach("net")
    view = model.state_dict()["w"]
    weighthost.publish("net", {"w": torch.ones(1 << 20, device="cuda")}, socket=daemon.socket)
    float(view.sum())
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        queued = view.sum()
    model.refresh()
    assert (float(queued), float(view.sum())) == (0, 1 << 20)


UPDATES = 100


@pytest.mark.alone_on_a_gpu
@pytest.mark.slow
def test_eight_clients_under_load_go_through_a_hundred_updates(daemon, package, new_worker, device):
    daemon.client.load(path := package("relu", device), "net")
    styles = ["package", "package graph", "module", "module graph"] * 2
    workers = [new_worker() for _ in styles]
    for worker, style in zip(workers, styles, strict=True):
        worker.send(f"import steady; client = steady.Steady({device!r}, {style!r})")
    reference, ((x,), _) = stock.load(path), zoo.inputs("relu", device)
    modules = [zoo.build("relu", device), *(variant("relu", device, n) for n in range(UPDATES))]
    expected = {"package": [], "module": []}
    for module in modules:
        reference.load_constants(module.state_dict(), check_full_update=True)
        expected["package"].append(stock.digest(reference(x)))
        expected["module"].append(stock.digest(module.requires_grad_(False)(x)))
    assert len(set(expected["package"])) == UPDATES + 1
    for worker in workers:
        worker.result()

    for version, module in enumerate(modules[1:], 2):
        weighthost.publish("net", module, socket=daemon.socket)
        eventually(lambda: daemon.states() == {f"net@{version}": "ready"})  # noqa: B023
    for style, (seen, rebuilds, calls) in zip(
        styles, together(workers, "client.finish()"), strict=True
    ):
        print(f"{style}: {calls} calls saw {len(seen)} versions")
        assert set(seen) <= set(expected[style.split()[0]])
        assert len(seen) > 0.9 * UPDATES and rebuilds == 0


def test_a_follower_s_first_call_after_an_update_has_it(daemon, monkeypatch):
    # The thread that listens may be any time in coming round to it.
    monkeypatch.setattr(weighthost._rpc.lease_monitor, "listen", lambda *_: None)
    weighthost.publish("net", {"w": torch.zeros(1)}, socket=daemon.socket)
    with daemon.attach("net", follow=True) as model:
        for value in (1.0, 2.0):
            weighthost.publish("net", {"w": torch.tensor([value])}, socket=daemon.socket)
            assert model.state_dict()["w"] == value


@pytest.mark.slow
def test_a_llama_updates_its_package(daemon, package, device):
    daemon.client.load(path := package("llama", device))
    module = variant("llama", device, 1)
    assert sum("inv_freq" in name for name, _ in module.named_buffers()) == 2
    with daemon.attach("llama") as model:
        before = stock.answers(model, "llama", device)
        weighthost.publish("llama", module, socket=daemon.socket)
        assert model.refresh() and not model.rebuilds
        after = stock.answers(model, "llama", device)
    assert before != after == stock_with(path, module, "llama", device)
    module.register_buffer("other", torch.rand(99, device=device), persistent=False)
    with pytest.raises(weighthost.MismatchError, match="other: not in the package's table"):
        weighthost.publish("llama", module, socket=daemon.socket)


def test_weights_alone_keep_the_configuration(new_daemon, checkpoint, tmp_path):
    daemon = new_daemon("--device", "cpu").start()

    def epsilon():
        cls = transformers.AutoModelForCausalLM
        found = weighthost.from_pretrained(cls, "lm", socket=daemon.socket).config.rms_norm_eps
        gc.collect()
        eventually(lambda: not daemon.pids("lm"))
        return found

    for name, value in (("lm", 0.25), ("other", 0.5)):
        (original := hub.llama("cpu", **hub.SMALL, rms_norm_eps=value)).save_pretrained(
            tmp_path / name
        )
    daemon.client.load(tmp_path / "lm")
    daemon.client.park("lm")
    daemon.client.load(checkpoint("step", original.state_dict()), "lm")
    daemon.client.park("lm")
    assert epsilon() == 0.25
    daemon.client.load(tmp_path / "other", "lm")
    assert epsilon() == 0.5
    daemon.client.rollback("lm")
    assert epsilon() == 0.25
    daemon.client.park("lm")
    weighthost.publish("lm", original.state_dict(), socket=daemon.socket)
    assert epsilon() == 0.25


def test_a_transformers_model_refuses_another_configuration(daemon):
    weighthost.publish("lm", hub.llama("cpu", **hub.SMALL), socket=daemon.socket)
    model = daemon.attach("lm")
    _kept = weighthost.from_pretrained(transformers.AutoModelForCausalLM, model)
    weighthost.publish("lm", hub.llama("cpu", **hub.SMALL, rms_norm_eps=1.0), socket=daemon.socket)
    with pytest.raises(weighthost.MismatchError, match="another rms_norm_eps"):
        model.refresh()
