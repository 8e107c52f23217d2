"""Finding the right GPU, and the holder that ipc segments need."""

import dataclasses
import subprocess

import pytest
import torch

import stock
import tamper
import weighthost
import zoo
from kinds import Kind
from processes import WorkerError, assert_fails, eventually
from weighthost._segments import cuda

pytestmark = pytest.mark.usefixtures("cuda")

ANOTHER_GPU = "GPU-00000000-1111-2222-3333-444444444444"


@pytest.fixture
def gpu():
    return cuda.gpus()[0]


def test_a_gpu_is_named_by_number_or_uuid(daemon, package, gpu):
    assert gpu.uuid == f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    path = package("relu", "cuda")
    model = daemon.client.load(path, device=[gpu.uuid, "cuda:0", "cuda"])
    assert (model.device, model.gpu_uuid, model.handles) == ("cuda:0", gpu.uuid, "vmm")
    assert "already loaded" in daemon.ctl("load", path, "--device", gpu.uuid).stdout
    assert len(daemon.client.list()) == 1
    assert_fails(daemon.ctl("load", path, "--device", "cuda:99"), "no cuda:99", gpu.uuid)
    assert_fails(daemon.ctl("load", path, "--handles", "ipc"), "already loaded", "vmm")
    assert_fails(daemon.ctl("load", path, "--name", "b", "--device", "cpu"), "compiled for CUDA")


def test_clients_match_by_uuid(daemon, host, gpu):
    from weighthost._weights.devices import choose_replica

    host("relu", Kind("vmm"))
    (ours,) = daemon.client.list()
    elsewhere = dataclasses.replace(ours, gpu_uuid=ANOTHER_GPU)
    renumbered = dataclasses.replace(ours, device="cuda:7")
    assert choose_replica([elsewhere, renumbered], -1) == (renumbered, gpu)
    with pytest.raises(weighthost.IncompatibleError, match=f"--device {gpu.uuid}"):
        choose_replica([elsewhere], -1)
    with pytest.raises(weighthost.UsageError, match="device_index is 99"):
        daemon.attach("relu", device_index=99)


def test_a_copy_on_each_of_two_gpus(daemon, package, new_worker, gpu_kind, two_gpus):
    path = package("relu", "cuda")
    daemon.client.load(path, device=["cuda:0", "cuda:1"], handles=gpu_kind.handles)
    worker = new_worker(environment={"CUDA_VISIBLE_DEVICES": cuda.gpus()[1].uuid})
    answers = worker("import stock; stock.answers(m := weighthost.attach('relu'), 'relu', 'cuda')")
    assert answers == stock.expected(path, "relu", "cuda")
    assert [len(copy.clients) for copy in daemon.client.list()] == [0, 1]
    with daemon.attach("relu", device_index=1) as model:
        assert stock.answers(model, "relu", "cuda:1") == answers


def test_a_client_without_a_gpu(host, new_worker):
    host("relu", Kind("vmm"))
    with pytest.raises(WorkerError, match=r"IncompatibleError.*CUDA_VISIBLE_DEVICES"):
        new_worker(environment={"CUDA_VISIBLE_DEVICES": ""})("weighthost.attach('relu')")


def test_a_package_for_another_gpu(daemon, package, tmp_path):
    path = tmp_path / "old.pt2"
    tamper.with_metadata(package("relu", "cuda"), path, AOTI_COMPUTE_CAPABILITY="52")
    assert_fails(daemon.ctl("load", path), "old was compiled for sm_52, but cuda:0 is sm_")
    daemon.assert_holds_nothing()


def test_the_daemon_s_device(new_daemon, package):
    path = package("relu", "cuda")
    assert new_daemon("--device", "cuda:0").start().client.load(path).device == "cuda:0"
    assert_fails(new_daemon("--device", "cpu").start().ctl("load", path), "--device cuda:N")
    absent = new_daemon("--device", "cuda:99").command
    assert_fails(subprocess.run(absent, capture_output=True, text=True), "no cuda:99")


def test_one_holder_serves_all_ipc_models_and_takes_them_with_it(daemon, host):
    for name in ("relu", "tanh"):
        host(name, Kind("ipc"))
    host("appended", Kind("vmm"))
    for name in ("relu", "tanh", "appended"):
        daemon.client.history(name)  # Or a digest's loader could start at any moment.
    daemon.cool_down()
    (holder,) = daemon.children()
    model = daemon.attach("relu")
    bound = model.bind(zoo.Mlp())
    holder.kill()
    eventually(lambda: [*daemon.states().values()] == ["ready", "lost", "lost"])
    for call in (model, bound):
        with pytest.raises(weighthost.DeviceError, match="held these ipc weights"):
            call(torch.ones(4, 64, device="cuda"))
    expected = stock.expected(host("relu", Kind("ipc")), "relu", "cuda")
    with daemon.attach("relu") as again:
        assert stock.answers(again, "relu", "cuda") == expected


def test_doctor_tries_both_kinds_of_handle(daemon, host, gpu):
    host("relu", Kind("vmm"))
    done = daemon.ctl("doctor")
    assert done.returncode == 0, done.stdout
    for phrase in (gpu.uuid, "ok    vmm", "ok    ipc"):
        assert phrase in done.stdout
