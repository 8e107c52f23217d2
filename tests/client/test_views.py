"""`state_dict()`: the right values, never freed under a reader, and a write harms nobody."""

import gc
import io
import os

import pytest
import torch

import stock
import zoo
from processes import eventually


@pytest.mark.parametrize("name", ["relu", "appended", "signature"])
def test_views_are_the_module_s_tensors(daemon, host, kind, name):
    host(name, kind)
    original = zoo.build(name, kind.device).state_dict()
    with daemon.attach(name) as model:
        views = model.state_dict()
    assert views.keys() == original.keys()
    for key, view in views.items():
        assert torch.equal(view, original[key])
        assert (view.dtype, view.stride()) == (original[key].dtype, original[key].stride())
        assert view.untyped_storage().data_ptr() % 512 == 0


def test_a_view_keeps_the_memory_and_the_lease(daemon, host, kind):
    host("relu", kind)
    with daemon.attach("relu") as model:
        row = model.state_dict()["first.weight"][3]
    del model
    gc.collect()
    assert daemon.pids("relu") == [os.getpid()]
    daemon.client.unload("relu", force=True)
    daemon.stop()
    assert torch.equal(row, zoo.build("relu", kind.device).first.weight[3])


def test_closing_gives_everything_back(daemon, host, kind):
    host("stateful", kind)

    def cycle():
        with daemon.attach("stateful") as model:
            stock.answers(model, "stateful", kind.device, calls=1)
            model.state_dict()

    def held():
        with open("/proc/self/maps") as maps:
            segments = maps.read().count("weighthost-segment")
        on_gpu = torch.cuda.memory_allocated() if kind.device == "cuda" else 0
        return len(os.listdir("/proc/self/fd")), segments, on_gpu

    cycle()
    gc.collect()
    before, in_daemon = held(), daemon.descriptors()
    gc.disable()  # Nothing may depend on the cycle collector.
    try:
        for _ in range(20):
            cycle()
        assert held() == before
    finally:
        gc.enable()
    assert daemon.pids("stateful") == []
    eventually(lambda: daemon.descriptors() <= in_daemon)


def test_a_model_that_is_dropped_is_closed(daemon, host, kind):
    host("relu", kind)
    daemon.attach("relu")
    assert daemon.pids("relu") == []


def test_queued_work_ends_before_the_unmap(daemon, host, gpu_kind):
    expected = stock.load(host("relu", gpu_kind))(*(args := zoo.inputs("relu", "cuda")[0]))
    with daemon.attach("relu") as model, torch.cuda.stream(torch.cuda.Stream()):
        model(*args)
        torch.cuda._sleep(500_000_000)
        output, total = model(*args), model.state_dict()["first.bias"].sum()
    torch.cuda.synchronize()
    assert torch.equal(output, expected)
    assert torch.equal(total, zoo.build("relu", "cuda").first.bias.sum())


def test_saving_a_view_takes_its_own_bytes_only(daemon, host, kind):
    host("relu", kind)
    with daemon.attach("relu") as model:
        torch.save(bias := model.state_dict()["second.bias"], file := io.BytesIO())
    assert len(file.getvalue()) < 4096
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), bias)


def test_a_writer_harms_nobody(daemon, host, new_worker, kind):
    expected = stock.expected(host("relu", kind), "relu", kind.device)
    write = "float(weighthost.attach('relu').state_dict()['first.weight'].zero_().sum())"
    assert new_worker()(write) == 0
    with daemon.attach("relu") as model:
        assert stock.answers(model, "relu", kind.device) == expected
