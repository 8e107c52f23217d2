"""NVIDIA's Multi-Process Service, and the driver's states that `doctor` tells apart."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import weighthost
from processes import TESTS, assert_fails, eventually, weightctl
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


@pytest.fixture
def stand_in(monkeypatch):
    """A pipe directory for a stand-in of NVIDIA's control program."""
    with tempfile.TemporaryDirectory(prefix="wh-", dir="/tmp") as directory:
        program = Path(directory, mps.CONTROL)
        program.write_text(f'#!/bin/sh\nexec {sys.executable} {TESTS}/mps_control.py "$@"')
        program.chmod(0o755)
        monkeypatch.setenv("PATH", directory, prepend=os.pathsep)
        monkeypatch.setenv(PIPES, directory)
        yield Path(directory)
        control(directory, "quit")


def command_under_mps():
    """It runs until its input is closed."""
    command = [sys.executable, "-m", "weighthost._cli", "run", "--mps", "sh", "-c", "echo; cat"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"\n"
    return process


def test_mps_has_none_of_a_command_s_limits_and_ends_with_the_last(stand_in, monkeypatch):
    limits = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_VISIBLE_DEVICES"
    for name in limits:
        monkeypatch.setenv(name, "1")
    with command_under_mps() as first, command_under_mps():
        assert json.loads((stand_in / "environment").read_text()).keys().isdisjoint(limits)
        (stand_in / "environment").unlink()
        first.communicate()
        assert weightctl("run", "--mps", "true").returncode == 0
        assert (stand_in / "control").exists() and not (stand_in / "environment").exists()
    eventually(lambda: not (stand_in / "control").exists())


def test_mps_that_serves_another_user_is_refused(stand_in):
    if os.geteuid():
        pytest.skip("needs root")
    with command_under_mps(), subprocess.Popen("cat", stdin=subprocess.PIPE, user=NOBODY) as server:
        (stand_in / "clients").write_text(str(server.pid))
        assert_fails(weightctl("run", "--mps", "true"), f"serves uid {NOBODY}", PIPES)
        (stand_in / "clients").unlink()
        assert weightctl("run", "--mps", "true").returncode == 0


@pytest.mark.alone
def test_mps_ends_with_its_last_command_on_cuda(cuda, monkeypatch):
    if not shutil.which(mps.CONTROL):
        pytest.skip(f"needs {mps.CONTROL}")
    with tempfile.TemporaryDirectory(prefix="wh-", dir="/tmp") as directory:
        monkeypatch.setenv(PIPES, directory)
        code = "import torch; print(int(torch.ones(2, device='cuda').sum()))"
        assert weightctl("run", "--mps", "--", sys.executable, "-c", code).stdout == "2\n"
        eventually(lambda: not mps.mps.is_running(Path(directory)))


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
