"""`share`: any module, found by its content. Writes to it, and the figures that it reports."""

import copy
import gc
import io
import multiprocessing
import subprocess
import sys
import types
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import programs
import weighthost
from processes import eventually, together
from weighthost._model.model import attached_of
from weighthost._publish import steps
from weighthost._segments import layout
from weighthost.demo import memory

MiB = 1 << 20


def net(device="cpu", seed=0):
    torch.manual_seed(seed)
    return programs.net().to(device)


def client_of(daemon):
    (client,) = [client for model in daemon.client.list() for client in model.clients]
    return client


class Scaled(torch.nn.Parameter):
    pass


def test_equal_weights_end_on_one_copy_and_others_do_not(daemon, device):
    ids = torch.tensor([1, 2], device=device)
    modules = [net(device), net(device), net(device, seed=1)]
    expected = [module(ids) for module in modules]
    for module in modules:
        assert weighthost.share(module, socket=daemon.socket) is module
        assert programs.private_share(module) == 0
    assert all(map(torch.equal, expected, (module(ids) for module in modules)))
    hosted = daemon.client.list()
    assert sorted(len(each.clients) for each in hosted) == [1, 2]
    assert all(each.transient for each in hosted)
    weighthost.share(modules[0], socket=daemon.socket)
    assert len(daemon.client.list()) == 2


def test_weights_with_the_same_checksum_stay_apart(daemon, device):
    first, second = net(device), net(device)
    second[0].weight.data[[10, 11]] = second[0].weight.data[[11, 10]]
    expected = second[0].weight.clone()
    weighthost.share([first, second], socket=daemon.socket)
    assert torch.equal(second[0].weight, expected) and not torch.equal(first[0].weight, expected)
    assert len(daemon.client.list()) == 2


def test_tensors_keep_their_identity_class_ties_and_layout(daemon, device):
    module = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8)).to(device)
    module.to(memory_format=torch.channels_last)
    module.scale = module.tied = Scaled(torch.ones(8, device=device))
    module.scale.gain = 0.25
    before = [(id(p), type(p), p.stride(), p.requires_grad) for p in module.parameters()]
    weighthost.share(types.SimpleNamespace(parts={"net": module}), socket=daemon.socket)
    assert [(id(p), type(p), p.stride(), p.requires_grad) for p in module.parameters()] == before
    assert module.tied is module.scale and module.scale.gain == 0.25
    assert programs.private_share(module) == 0
    module(torch.randn(2, 8, 5, 5, device=device)).sum().backward()
    assert module[1].num_batches_tracked == 1 and module[0].weight.grad is not None
    torch.save(module, file := io.BytesIO())
    assert b"weighthost" not in file.getvalue()
    for other in (
        copy.deepcopy(module),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert torch.equal(other[0].weight, module[0].weight)
        other[0].weight.detach().zero_()
    assert module[0].weight.any()


class QuantisationState:
    pass


def test_the_scales_in_a_packed_parameter_s_attributes_are_shared_too(daemon, device):
    module, state = torch.nn.Module(), QuantisationState()
    state.scales = scales = torch.arange(8.0, device=device)
    module.weight = torch.nn.Parameter(torch.ones(4, 4, dtype=torch.uint8, device=device), False)
    module.weight.state = state
    weighthost.share(module, socket=daemon.socket)
    assert module.weight.state.scales is scales and scales.tolist() == list(range(8))
    assert eventually(lambda: client_of(daemon).shared_bytes) == 16 + 32


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_before_or_after_sharing(daemon, device):
    ids = torch.tensor([1], device=device)
    expected, shared = net(device)(ids), weighthost.share(net(device), socket=daemon.socket)
    for module in (
        torch.jit.script(shared),
        torch.jit.trace(shared, ids),
        weighthost.share(torch.jit.script(net(device)), socket=daemon.socket),
    ):
        assert programs.private_share(module) == 0 and torch.equal(module(ids), expected)
        torch.jit.save(module, file := io.BytesIO())
        assert torch.equal(torch.jit.load(io.BytesIO(file.getvalue()))(ids), expected)


def test_a_module_that_was_made_in_inference_mode(daemon, device):
    with torch.inference_mode():
        module = weighthost.share(net(device), socket=daemon.socket)
        assert module(torch.tensor([1], device=device)).shape == (1, 128)
    assert programs.private_share(module) == 0


def test_the_copy_goes_after_its_last_client(new_daemon, device):
    daemon = new_daemon("--linger", "0.5").start()
    module = weighthost.share(net(device), socket=daemon.socket)
    module(torch.tensor([1], device=device))
    # The module lives on, but without any shared tensor.
    module.half()
    eventually(lambda: gc.collect() is None or daemon.client.list() == [])
    assert not module._forward_pre_hooks


def test_a_call_wakes_the_process_on_the_same_copy(daemon, new_worker, device):
    worker = new_worker()
    worker(f"""
        import programs, torch
        module = weighthost.share(programs.net().to({device!r}))
        ids = torch.tensor([1], device={device!r})
        expected = module(ids).tolist()
        weighthost.sleep()
    """)
    assert client_of(daemon).asleep
    assert worker("module(ids).tolist() == expected, programs.private_share(module)") == (True, 0)


def test_what_cannot_be_shared_is_refused(daemon):
    with pytest.raises(weighthost.UsageError, match="not dict"):
        weighthost.share({"w": torch.ones(1)}, socket=daemon.socket)
    with pytest.raises(weighthost.UsageError, match="load its weights first"):
        weighthost.share(net("meta"), socket=daemon.socket)
    with pytest.raises(weighthost.DaemonUnavailableError):
        weighthost.share(net())


def shared_by(way, daemon, device):
    if way == "share":
        return weighthost.share(net(device), socket=daemon.socket)
    if not daemon.client.list():
        weighthost.publish("net", net(device), socket=daemon.socket)
    return daemon.attach("net").bind(net(device)).requires_grad_()


@pytest.mark.parametrize("way", ["share", "bind"])
def test_a_writer_gets_its_own_copy_and_reports_it(daemon, device, way):
    reader, writer = shared_by(way, daemon, device), shared_by(way, daemon, device)
    writer.state_dict()["1.weight"].zero_()
    assert not writer[1].weight.any() and reader[1].weight.any()
    (unshared,) = eventually(
        lambda: [each for client in daemon.client.list()[0].clients for each in client.unshared]
    )
    assert (unshared.tensors, unshared.bytes) == (("1.weight",), 128 * 128 * 4)
    assert "wrote" in unshared.reason


def test_modules_and_views_of_one_attached_model_stay_apart(daemon, device):
    weighthost.publish("net", net(device), socket=daemon.socket)
    model, stock = daemon.attach("net"), net(device)[1].weight
    first, second, state = model.bind(net(device)), model.bind(net(device)), model.state_dict()
    first[1].weight.detach().add_(1)
    state["1.weight"].add_(2)
    assert torch.equal(first[1].weight, stock + 1) and torch.equal(state["1.weight"], stock + 2)
    assert torch.equal(second[1].weight, stock)
    assert torch.equal(model.bind(net(device))[1].weight, stock)


def test_a_swap_to_more_segments_can_be_taken_back(daemon, monkeypatch):
    def together(step):
        step()
        raise weighthost.OutOfMemoryError("another rank has failed")

    def attached(tensors):
        weighthost.publish("net", tensors, socket=daemon.socket)
        return attached_of(daemon.attach("net")).mapped.weights

    monkeypatch.setattr(layout.lay_out, "__defaults__", (4096,))
    weights = attached({"a": torch.ones(1024)})
    larger = attached({"a": torch.zeros(1024), "b": torch.full((1024,), 2.0)})
    assert weights.mapping.fits(larger.manifest) and len(larger.manifest.segments) == 2
    with pytest.raises(weighthost.OutOfMemoryError):
        weights.swap(larger.lease, together)
    assert weights.view(0).all()
    weights.swap(larger.lease)
    assert (weights.view(0).sum(), weights.view(1).sum()) == (0, 2048)


def test_a_raw_write_on_a_gpu_names_the_cure(daemon, cuda):
    code = f"""
import torch, weighthost
module = weighthost.share(torch.nn.Linear(64, 64).cuda(), socket={daemon.socket!r})
torch.from_dlpack(module.weight.detach()).zero_()
torch.cuda.synchronize()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "illegal memory access" in done.stderr and "private=[PATTERN]" in done.stderr


def test_torch_multiprocessing_can_send_a_shared_module(daemon, new_worker, device):
    module = shared_by("share", daemon, device)
    message = bytes(ForkingPickler.dumps(module[1].weight))
    key = bytes(multiprocessing.current_process().authkey)
    worker = new_worker()
    worker(f"import multiprocessing, pickle; multiprocessing.current_process().authkey = {key!r}")
    assert worker(f"pickle.loads({message!r})[0].tolist()") == net()[1].weight[0].tolist()


def test_compiled_code_may_read_a_shared_parameter_s_data(daemon):
    module = shared_by("share", daemon, "cpu")
    doubled = torch.compile(lambda: module[1].bias.data * 2, backend="eager", fullgraph=True)()
    assert type(doubled) is torch.Tensor and torch.equal(doubled, net()[1].bias * 2)


def test_private_tensors_and_the_figures(daemon, device):
    module = net(device)
    module.register_buffer("table", torch.ones(10, device=device), persistent=False)
    weighthost.share(module, private="1.*", socket=daemon.socket)
    module[1].weight.detach().zero_()
    client = eventually(lambda: (found := client_of(daemon)).shared_bytes and found)
    assert client.shared_bytes == 64 * 128 * 4
    assert {each.reason: (each.tensors, each.bytes) for each in client.unshared} == {
        "the process asked for private copies": (("1.weight", "1.bias"), 129 * 128 * 4),
        "not among the hosted weights": (("table",), 40),
    }


def test_workers_that_start_together_build_once(daemon, new_worker):
    workers = [new_worker() for _ in range(2)]
    together(workers, "import programs, torch; torch.manual_seed(0); module = programs.net()")
    assert together(workers, "programs.private_share(weighthost.share(module))") == [0, 0]
    assert daemon.log.count("was published") == 1
    assert len(daemon.client.list()[0].clients) == 2


def test_the_tensors_stay_whole_if_publishing_fails_midway(daemon, device, monkeypatch):
    module, expected, real = net(device), net(device).state_dict(), steps._step
    taken = []

    def fail_at_the_second(gpu, plan):
        if taken:
            raise weighthost.OutOfMemoryError("no room")
        taken.append(plan)
        return real(gpu, plan)

    monkeypatch.setattr(layout.lay_out, "__defaults__", (1024,))
    monkeypatch.setattr(steps, "_step", fail_at_the_second)
    with pytest.raises(weighthost.OutOfMemoryError):
        weighthost.share(module, socket=daemon.socket)
    gc.collect()
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)
    assert taken and daemon.client.list() == []


@pytest.mark.alone
@pytest.mark.parametrize("in_one_block", [False, True])
def test_a_gpu_holds_under_2_gib_beyond_the_model(daemon, cuda, in_one_block):
    count, size = 24, 256 * MiB
    torch.cuda.empty_cache()
    if in_one_block:
        torch.empty(count * size, dtype=torch.uint8, device="cuda")
    values = (torch.full((size // 4,), float(at), device="cuda") for at in range(count))
    module = torch.nn.ParameterList(values)
    torch.cuda.synchronize()
    with memory.sampling("cuda", memory.gpu_bytes) as samples:
        weighthost.share(module, socket=daemon.socket)
    assert max(samples) - samples[0] <= 2048 * MiB and samples[-1] - samples[0] < 256 * MiB
    assert [float(each[-1].detach()) for each in module] == [*range(count)]
    assert programs.private_share(module) == 0


def test_publish_takes_subclasses_of_parameter(daemon):
    weighthost.publish("net", {"w": Scaled(torch.ones(3))}, socket=daemon.socket)
    assert daemon.attach("net").state_dict()["w"].tolist() == [1, 1, 1]


def test_publish_keeps_the_name_on_each_of_its_devices(daemon, checkpoint, device):
    devices = {"cpu", "cuda:0" if device == "cuda" else "cpu"}
    daemon.client.load(checkpoint("net", {"w": torch.zeros(3)}), device=sorted(devices))
    published = weighthost.publish("net", {"w": torch.ones(3)}, socket=daemon.socket)
    replicas = [published, *published.others]
    assert {(each.device, each.version) for each in replicas} == {(each, 2) for each in devices}
    assert daemon.attach("net").state_dict()["w"].tolist() == [1, 1, 1]
