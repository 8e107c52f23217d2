"""NVIDIA's Multi-Process Service, and the driver's states that `doctor` tells apart."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weighthost
from processes import eventually, weightctl
from weighthost._cli import doctor
from weighthost._run import mps
from weighthost._segments import cuda as driver

PIPES = "CUDA_MPS_PIPE_DIRECTORY"
NOBODY = 65534


def control(pipes, command):
    variables = os.environ | {PIPES: pipes}
    done = subprocess.run(
        mps.CONTROL, input=f"{command}\n", env=variables, text=True, capture_output=True, timeout=60
    )
    return done.stdout.split()


def clients(pipes):
    servers = control(pipes, "get_server_list")
    return {int(pid) for each in servers for pid in control(pipes, f"get_client_list {each}")}


@pytest.fixture
def pipes(cuda, monkeypatch):
    """A running MPS, which the processes that the test starts find by their environment."""
    if not shutil.which(mps.CONTROL):
        pytest.skip(f"needs {mps.CONTROL}")
    with tempfile.TemporaryDirectory(prefix="wh-", dir="/tmp") as directory:
        monkeypatch.setenv(PIPES, directory)
        try:
            with ThreadPoolExecutor() as pool:
                started = [pool.submit(mps.environment) for _ in range(3)]
            assert [each.result() for each in started] == [{PIPES: directory}] * 3
            yield directory
        finally:
            control(directory, "quit -t 10")


def test_without_the_control_program_the_error_says_where_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv(PIPES, str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(weighthost.DeviceError, match="not on the PATH; it comes with NVIDIA's"):
        mps.environment()
    monkeypatch.setenv(PIPES, "/proc/nowhere")
    with pytest.raises(weighthost.DeviceError, match="cannot start MPS in /proc/nowhere"):
        mps.environment()


@pytest.mark.alone
def test_clients_join_mps_and_loaders_do_not_on_cuda(pipes, new_daemon, new_worker, checkpoint):
    daemon = new_daemon().start()
    daemon.client.load(checkpoint("m", {"w": torch.ones(1 << 20)}))
    first, second = workers = [new_worker(daemon.socket) for _ in range(2)]
    total = "float(model.state_dict()['w'].sum())"
    for worker in workers:
        worker.send(f"model = weighthost.attach('m'); {total}")
    assert [worker.result() for worker in workers] == [1 << 20] * 2
    assert eventually(daemon.idle_loaders) and clients(pipes) == {first.pid, second.pid}
    assert "ok    mps" in weightctl("doctor", "--socket", daemon.socket).stdout

    first.process.kill()
    eventually(lambda: clients(pipes) == {second.pid})
    assert second(total) == 1 << 20
    second.close()


@pytest.mark.alone
def test_another_user_s_loader_does_not_wait_for_mps_on_cuda(pipes, new_worker):
    if os.geteuid():
        pytest.skip("needs root")
    os.chmod(pipes, 0o755)
    (worker := new_worker())("import torch; float(torch.ones(1, device='cuda').sum())")
    assert clients(pipes) == {worker.pid}
    # The imports come first, since that user may not be able to read this Python's modules.
    code = f"""
import os
from weighthost._segments import cuda, mps, nvml, vmm
os.setgid({NOBODY}); os.setuid({NOBODY})
assert mps.avoid()
vmm.Vmm(cuda.gpus()[0]).create(1).export()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    worker.close()


@pytest.mark.parametrize(("version", "verdict"), [(11080, "FAIL"), (12000, "ok"), (13000, "ok")])
def test_doctor_refuses_too_old_a_driver(version, verdict):
    finding = doctor.driver_finding(version, "cuda:0")
    assert finding.verdict == verdict
    assert ("CUDA 11.8 is too old; install driver 525" in finding.text) == (verdict == "FAIL")


def test_doctor_accepts_an_exclusive_gpu_only_under_mps():
    def verdicts(mode):
        return [doctor.mode_finding(mode, "cuda:0", under_mps=on).verdict for on in (False, True)]

    assert verdicts(0) == ["ok", "ok"]
    assert verdicts(driver.COMPUTE_MODE_EXCLUSIVE_PROCESS) == ["FAIL", "ok"]
    assert verdicts(driver.COMPUTE_MODE_PROHIBITED) == ["FAIL", "FAIL"]


def test_a_hidden_gpu_is_no_gpu_on_cuda(cuda, new_daemon, checkpoint, monkeypatch):
    assert not driver.no_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert new_daemon().start().client.load(checkpoint("m", {"w": torch.ones(1)})).device == "cpu"


def test_a_driver_that_fails_puts_no_model_on_the_cpu_on_cuda(
    cuda, new_daemon, checkpoint, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,0")  # The driver refuses to start with this.
    with pytest.raises(weighthost.DeviceError, match="cannot start the NVIDIA driver"):
        new_daemon().start().client.load(checkpoint("m", {"w": torch.ones(1)}))
