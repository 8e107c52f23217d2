"""A module that lies on several devices.

Without a GPU, both pieces are on the CPU. accelerate takes the object `torch.device("cpu")` for an
accelerator, so it then offloads to "cpu" as it does beside a GPU.
"""

import accelerate
import pytest
import torch
import transformers

import programs
import ranks
import weighthost
from processes import WorkerError, eventually
from weighthost._publish import replica
from weighthost.integrations._huggingface.placement import shortest_map

TOKENS = [[1, 2, 3, 4]]


@pytest.fixture(params=["cpu cpu", "cuda:0 cpu", "cuda:0 cuda:1"])
def devices(request):
    return request.param.split()


@pytest.fixture
def in_two_pieces(devices, monkeypatch):
    if "cuda:0" not in devices:
        is_first = ("first.", "model.embed_tokens.", "model.layers.0.", "model.rotary_emb.")
        monkeypatch.setattr(replica, "by_device", ranks.split_on_the_cpu(is_first))


def mapped(devices):
    """As a device map names them."""
    if "cuda:0" not in devices:
        return torch.device("cpu"), "cpu"
    return [int(each[5:]) if each.startswith("cuda") else each for each in devices]


def rows(daemon):
    return [(each.version, each.piece, each.device) for each in daemon.client.list()]


def close(answer):
    return pytest.approx(answer, abs=1e-4)


def test_tensors_on_the_cpu_do_not_split_a_dict(devices, in_two_pieces, daemon):
    weights = ranks.Split(devices, 1).state_dict()
    published = weighthost.publish("net", weights, socket=daemon.socket)
    assert published.pieces == (1 if "cpu" in devices else 2)
    # Unless it updates a module that is split.
    for source in (ranks.Split(devices, 1), weights):
        assert weighthost.publish("split", source, socket=daemon.socket).pieces == 2


def test_a_split_module_is_published_followed_and_recovered(
    devices, in_two_pieces, daemon, new_worker
):
    def publish(seed, **more):
        module = ranks.Split(devices, seed)
        for name, tensor in more.items():
            module.first.register_buffer(name, tensor.to(devices[0]))
        weighthost.publish("net", module, socket=daemon.socket)
        return close(ranks.answer(module))

    expected, worker = publish(1), new_worker()
    assert rows(daemon) == [(1, at, name) for at, name in enumerate(devices)]
    worker("import ranks; model = weighthost.attach('net', follow=True)")
    worker("net = model.bind(ranks.Split(), strict=False)")
    assert worker("[str(each.weight.device) for each in net.children()]") == devices
    assert worker("ranks.answer(net), ranks.all_hosted(net)") == (expected, True)

    expected = publish(2)
    assert worker("ranks.answer(net), model.rebuilds") == (expected, 0)
    expected = publish(3, further=torch.ones(3))
    assert worker("ranks.answer(net), model.rebuilds, ranks.all_hosted(net)") == (expected, 1, True)
    eventually(lambda: {version for version, *_ in rows(daemon)} == {3})

    daemon.kill().start()
    with daemon.attach("net") as again:
        assert ranks.answer(again.bind(ranks.Split(), strict=False)) == expected
    eventually(lambda: daemon.pids("net") == [worker.pid] * 2)

    worker("weighthost.sleep()")
    assert all(client.asleep for each in daemon.client.list() for client in each.clients)
    if "cuda:0" in devices:
        assert daemon.client.park("net").state == "parked"
    assert worker("ranks.answer(net)") == expected
    worker.close()
    eventually(lambda: not daemon.pids("net"))
    daemon.client.unload("net")
    daemon.assert_holds_nothing()


def test_what_makes_a_module_on_cuda_split(cuda, daemon):
    module = ranks.Split(["cuda", "cuda"])
    module.register_buffer("counts", torch.zeros(4))
    assert weighthost.publish("net", module, socket=daemon.socket).pieces == 1
    split = ranks.Split(["cuda", "cpu"])
    assert weighthost.publish("net", split, socket=daemon.socket).pieces == 1  # As the current one.
    assert weighthost.publish("other", split, device="cuda", socket=daemon.socket).pieces == 1


def test_a_follower_stays_if_a_layer_moves_to_another_piece(daemon, monkeypatch):
    monkeypatch.setattr(replica, "by_device", ranks.split_on_the_cpu(("first.",)))
    weighthost.publish("net", first := ranks.Split(["cpu"] * 2, 1), socket=daemon.socket)
    net = daemon.attach("net", follow=True).bind(ranks.Split())
    monkeypatch.undo()
    assert weighthost.publish("net", ranks.Split(["cpu"] * 2, 2), socket=daemon.socket).pieces == 1
    with pytest.warns(weighthost.UpdateWarning, match="split over ranks or devices in another way"):
        assert ranks.answer(net) == close(ranks.answer(first))


@pytest.mark.parametrize("dispatched", [False, True], ids=["by hand", "by accelerate"])
def test_share(dispatched, devices, daemon):
    def load():
        if not dispatched:
            return ranks.Split(devices)
        places = dict(zip(("first", "second"), mapped(devices), strict=True))
        return accelerate.dispatch_model(ranks.Split(["cpu"] * 2), places)

    first, second = load(), load()
    assert first.second.weight.is_meta == (dispatched and "cpu" in devices)
    expected = close(ranks.answer(first))
    assert not any(map(ranks.is_hosted, ranks.weights_of(first)))
    weighthost.share(first, socket=daemon.socket)
    hosted = daemon.client.status().resident_bytes
    weighthost.share(second, socket=daemon.socket)
    assert ranks.all_hosted(first) and ranks.all_hosted(second)
    assert daemon.client.status().resident_bytes == hosted
    assert {each.device for each in daemon.client.list()} == {*devices}
    assert ranks.answer(first) == expected and ranks.answer(second) == expected


def llama_map(devices):
    first, second = mapped(devices)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.rotary_emb"], first)
    return places | dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], second)


@torch.no_grad()
def logits(model, devices):
    return model(torch.tensor(TOKENS, device=devices[0])).logits.flatten().tolist()


@pytest.fixture
def stock(devices, tmp_path):
    """A saved Llama as transformers loads it onto the devices, and its folder."""

    def load(seed):
        torch.manual_seed(seed)
        programs.llama(num_hidden_layers=2).save_pretrained(folder := tmp_path / f"llama-{seed}")
        cls = transformers.AutoModelForCausalLM
        return cls.from_pretrained(folder, device_map=llama_map(devices)), folder

    return load


def test_from_pretrained_takes_a_published_model_as_it_lies(devices, in_two_pieces, daemon, stock):
    assert weighthost.publish("net", first := stock(1)[0], socket=daemon.socket).pieces == 2
    cls, options = transformers.AutoModelForCausalLM, {"socket": daemon.socket, "follow": True}
    models = [
        weighthost.from_pretrained(cls, "net", **options),
        weighthost.from_pretrained(cls, "net", device_map=llama_map(devices), **options),
    ]
    assert models[1].lm_head.weight.is_meta == ("cpu" in devices)
    for model in models:
        assert [each.device for each in ranks.weights_of(model)] == [
            each.device for each in ranks.weights_of(first)
        ]
        assert ranks.all_hosted(model) and logits(model, devices) == close(logits(first, devices))
    assert {each.name for each in daemon.client.list()} == {"net"}

    weighthost.publish("net", second := stock(2)[0], socket=daemon.socket)
    for model in models:
        assert logits(model, devices) == close(logits(second, devices))
    assert weighthost.from_pretrained(transformers.AutoConfig, "net", socket=daemon.socket)


def test_from_pretrained_spreads_a_whole_model(devices, daemon, stock):
    first, folder = stock(1)
    daemon.client.load(folder, "net", device="cpu")
    cls, options = transformers.AutoModelForCausalLM, {"socket": daemon.socket, "follow": True}
    model = weighthost.from_pretrained(cls, "net", device_map=llama_map(devices), **options)
    assert model.hf_device_map == first.hf_device_map
    assert ranks.all_hosted(model) and logits(model, devices) == close(logits(first, devices))

    second, folder = stock(2)
    daemon.client.load(folder, "net")
    eventually(lambda: logits(model, devices) == close(logits(second, devices)))
    assert ranks.all_hosted(model)


@pytest.mark.slow
def test_under_run_a_second_load_reads_no_weights(devices, daemon, stock, new_worker):
    worker = new_worker()
    worker.send("weighthost.install(strict=True); import ranks, torch, transformers")
    original, folder = stock(1)
    worker.result()
    if "cuda:0" not in devices:
        worker("from weighthost._publish import replica; from weighthost._share import loads")
        worker("replica.by_device = ranks.split_on_the_cpu(('model.layers.0.',))")
        worker("loads.is_staging = lambda: False")
    worker("cls, device = transformers.AutoModelForCausalLM, torch.device")
    load = f"cls.from_pretrained('{folder}', device_map={llama_map(devices)})"
    worker(f"first = {load}; transformers.modeling_utils.safe_open = None; second = {load}")
    for net in ("first", "second"):
        call = f"{net}(torch.tensor({TOKENS}, device={devices[0]!r})).logits.flatten().tolist()"
        assert worker(f"ranks.all_hosted({net}), {call}") == (
            True,
            close(logits(original, devices)),
        )
    listed = [(each.device, len(each.clients)) for each in daemon.client.list()]
    assert listed == [(name, 2) for name in devices]
    with pytest.raises(WorkerError, match="NoneType"):  # A load that does read the file.
        worker(f"cls.from_pretrained('{folder}', dtype=torch.float64)")


def test_the_shortest_device_map():
    gpu, cpu = torch.device("cuda", 1), torch.device("cpu")
    tensors = {"a.0.w": gpu, "a.0.b": gpu, "a.1.w": cpu, "b.x.w": cpu, "b.y.w": cpu, "scale": gpu}
    assert shortest_map(tensors) == {"a.0": 1, "a.1": "cpu", "b": "cpu", "scale": 1}
    assert shortest_map({"a.w": cpu}) == {"": "cpu"}
