"""Sharing, as measured from outside: device-wide on a GPU, and by PSS on the CPU."""

import functools
from pathlib import Path

import pytest
import torch

import stock
import weighthost
from kinds import Kind
from processes import assert_fails, eventually, together
from weighthost._segments import cuda
from weighthost._segments.vmm import Vmm
from weighthost.demo import memory, trial
from weighthost.demo.bench import Bench

MiB = 1 << 20
pytestmark = pytest.mark.alone


@functools.cache
def stock_trial(path, device):
    with Bench(print) as bench:
        return trial.stock_trial(bench, str(path), device, 2)


@pytest.mark.slow
def test_a_further_client_of_the_reference_model_adds_no_copy_on_the_cpu(package):
    assert_adds_no_copy(package, Kind("memfd"))


def test_a_further_client_of_the_reference_model_adds_no_copy(package, gpu_kind):
    assert_adds_no_copy(package, gpu_kind)


def assert_adds_no_copy(package, kind):
    path = package("reference", kind.device)
    private = stock_trial(path, kind.device)
    with Bench(print) as bench:
        shared = trial.shared_trial(bench, str(path), kind.device, 4, kind.handles)
    print(shared, private, sep="\n")

    assert shared.outputs == private.outputs and len(shared.outputs) == 1
    # The same measure sees a private copy where there is one.
    assert private.further_bytes >= shared.weight_bytes * 0.95
    assert shared.further_peak_bytes < (128 if kind.device == "cuda" else 24) * MiB
    if kind.name == "vmm":
        assert abs(shared.host_bytes) <= 8 * MiB


@pytest.mark.slow
@pytest.mark.downloads
def test_a_further_client_of_a_pretrained_model_adds_no_copy_on_the_cpu(daemon, host, new_worker):
    host("minilm", Kind("memfd"))
    weights = daemon.client.show("minilm").bytes
    workers = [new_worker(imports=()) for _ in range(4)]
    together(workers, "import stock")
    pids, added = [worker.pid for worker in workers], []
    for worker in workers:
        with memory.sampling("cpu", lambda: memory.proportional_bytes(pids)) as samples:
            worker("model = weighthost.attach('minilm'); stock.answers(model, 'minilm', 'cpu')")
            # A few tokens touch little of the embedding table, so read every page.
            worker("[float(view.max()) for view in model.state_dict().values()]")
        added.append(max(samples) - samples[0])
    assert added[0] > 0.95 * weights > 80 * MiB
    assert max(added[1:]) < 0.2 * weights


def test_gpu_memory_goes_with_the_last_client(daemon, host, new_worker, gpu_kind):
    worker = new_worker()
    worker("import torch; float(torch.ones(1, device='cuda').sum())")
    idle = memory.gpu_bytes()
    host("reference", gpu_kind)
    worker("model = weighthost.attach('reference')")
    daemon.client.unload("reference", force=True)
    daemon.cool_down()
    assert memory.gpu_bytes() - idle >= 1824 * MiB
    worker("model.close()")
    eventually(lambda: memory.gpu_bytes() - idle < 32 * MiB)
    daemon.assert_holds_nothing()
    assert "libcuda" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()


def test_a_smaller_context_takes_less_and_answers_the_same(host, new_worker, cuda):
    path, worker = host("relu", Kind("vmm")), new_worker()
    expected = stock.expected(path, "relu", "cuda")
    worker("import stock, torch; torch.cuda.synchronize()")
    before = memory.gpu_bytes()
    worker("weighthost.shrink_context()")
    assert before - memory.gpu_bytes() > 100 * MiB
    assert worker("stock.answers(weighthost.attach('relu'), 'relu', 'cuda')") == expected


def test_a_model_larger_than_the_free_gpu_memory(daemon, host, package, gpu_kind):
    host("relu", gpu_kind)
    daemon.cool_down()
    path = package("reference", "cuda")
    with Vmm(cuda.gpus()[0]) as ballast:
        ballast.create(ballast.free_bytes() - 1800 * MiB)
        before = memory.gpu_bytes()
        failed = daemon.ctl("load", path, "--handles", gpu_kind.name)
        assert_fails(failed, "not enough memory on cuda:0 for reference", "1.78 GiB")
        eventually(lambda: memory.gpu_bytes() - before < 8 * MiB)
    assert [model.name for model in daemon.client.list()] == ["relu"]
    daemon.attach("relu").close()


@pytest.mark.usefixtures("cuda")
def test_a_publish_without_room_does_not_count_what_it_took(daemon):
    gpu, tensors = cuda.gpus()[0], {name: torch.ones(1 << 28) for name in "ab"}
    torch.ones(1, device="cuda")
    with Vmm(gpu) as ballast:
        ballast.create(ballast.free_bytes() - 1800 * MiB)
        with pytest.raises(weighthost.OutOfMemoryError, match=r"needs 2.00 GiB, and 1.7\d GiB is"):
            weighthost.publish("net", tensors, device="cuda", socket=daemon.socket)
    daemon.assert_holds_nothing()
