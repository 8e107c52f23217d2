"""Leases and versions: who holds what, and when memory goes."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import stock
import weighthost
from kinds import Kind
from processes import WorkerError, assert_fails, eventually


@pytest.mark.parametrize("ending", ["os._exit(0)", "os.kill(os.getpid(), 9)", "sys.exit()"])
def test_a_client_that_ends_is_gone(daemon, host, new_worker, kind, ending):
    host("relu", kind)
    worker = new_worker()
    worker("model = weighthost.attach('relu')")
    assert daemon.pids("relu") == [worker.pid]
    worker.send(ending)
    assert worker.process.wait() == (-9 if "kill" in ending else 0)
    # By the kernel's notice and not by a timer, so there is nothing to wait for.
    assert daemon.pids("relu") == []


@pytest.mark.parametrize(
    "fork", ["os.fork()", "ctypes.PyDLL(None).fork()"], ids=["python", "native"]
)
def test_a_forked_child_does_not_keep_its_parent_s_lease(daemon, host, new_worker, fork):
    host("relu", Kind("memfd"))
    worker = new_worker()
    child = worker(f"""
        import ctypes, signal
        model = weighthost.attach('relu')
        if not (child := {fork}):
            signal.pause()
        child
    """)
    try:
        worker.close()
        eventually(lambda: daemon.pids("relu") == [])
    finally:
        os.kill(child, signal.SIGKILL)


IN_CHILD = """
    import faulthandler, signal, stock
    model = weighthost.attach('resnet')
    stock.answers(model, 'resnet', DEVICE)
    read, write = os.pipe()
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(120, exit=True)
        def attempt(action):
            try:
                return action()
            except weighthost.WeightHostError as error:
                return str(error)
        os.write(write, repr([attempt(action) for action in ACTIONS]).encode())
        signal.pause()
    os.close(write)
    child, eval(os.read(read, 65536))
"""


def test_a_forked_child_goes_on_with_a_lease_of_its_own_on_the_cpu(daemon, host, new_worker):
    expected = stock.expected(host("resnet", Kind("memfd")), "resnet", "cpu")
    worker = new_worker()
    worker("DEVICE = 'cpu'; ACTIONS = [lambda: stock.answers(model, 'resnet', 'cpu')]")
    child, (answers,) = worker(IN_CHILD)
    try:
        assert answers == expected
        assert daemon.pids("resnet") == sorted([worker.pid, child])
        assert worker("stock.answers(model, 'resnet', 'cpu')") == expected
        worker.close()
        assert daemon.pids("resnet") == [child]
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_forked_child_gets_a_clear_error_on_cuda(daemon, host, new_worker, gpu_kind):
    expected = stock.expected(host("resnet", gpu_kind), "resnet", "cuda")
    worker = new_worker()
    worker("DEVICE = 'cuda'; ACTIONS = [lambda: model(), lambda: weighthost.attach('resnet')]")
    worker("ACTIONS.append(lambda: model.close())")
    child, (call, attach, closed) = worker(IN_CHILD)
    os.kill(child, signal.SIGKILL)
    assert "attach after the fork" in call and "attach after the fork" in attach and not closed
    assert worker("stock.answers(model, 'resnet', 'cuda')") == expected


def test_new_clients_get_the_new_version_and_attached_ones_keep_theirs(daemon, host, kind):
    first = stock.expected(host("relu", kind, "net"), "relu", kind.device)
    old = daemon.attach("net")
    second = stock.expected(host("appended", kind, "net"), "relu", kind.device)
    assert first != second
    with daemon.attach("net") as new:
        assert (old.version, new.version) == (1, 2)
        assert stock.answers(old, "relu", kind.device) == first
        assert stock.answers(new, "relu", kind.device) == second
        states = [(model.version, model.state) for model in daemon.client.list()]
        assert states == [(2, "ready"), (1, "draining")]
        both = daemon.client.status().resident_bytes
        old.close()
        assert [model.version for model in daemon.client.list()] == [2]
        assert daemon.client.status().resident_bytes == both / 2


def test_unload_refuses_a_model_in_use_unless_forced(daemon, host, kind):
    expected = stock.expected(host("relu", kind), "relu", kind.device)
    with daemon.attach("relu", label="night shift") as model:
        assert_fails(daemon.ctl("unload", "relu"), "night shift", f"pid {os.getpid()}", "--force")
        assert "will be freed" in daemon.ctl("unload", "relu", "--force").stdout
        assert daemon.client.list() == []
        with pytest.raises(weighthost.ModelNotFoundError):
            daemon.attach("relu")
        assert daemon.client.status().resident_bytes > 0
        assert stock.answers(model, "relu", kind.device) == expected
    daemon.assert_holds_nothing()
    host("relu", kind)
    assert daemon.client.show("relu").version == 2


def test_clients_outlive_the_daemon(daemon, host, kind):
    expected = stock.expected(host("relu", kind), "relu", kind.device)
    with daemon.attach("relu") as model:
        daemon.process.kill()
        daemon.process.wait()
        assert stock.answers(model, "relu", kind.device) == expected


def test_a_client_needs_no_file_and_outlasts_a_failed_attach(daemon, package, new_worker, tmp_path):
    path = tmp_path / "gone.pt2"
    path.write_bytes(package("relu", "cpu").read_bytes())
    daemon.client.load(path)
    path.unlink()
    worker = new_worker(environment={"TMPDIR": "/proc/nowhere"})
    with pytest.raises(WorkerError, match="ModelNotFoundError"):
        worker("weighthost.attach('other')")
    answers = worker("import stock; stock.answers(weighthost.attach('gone'), 'relu', 'cpu')")
    assert answers == stock.expected(package("relu", "cpu"), "relu", "cpu")


EXITS_DURING_A_COLLECTION = """
import gc, os, signal, sys, time, torch, weighthost
model = weighthost.attach("net", socket=sys.argv[1])
gc.disable()
garbage = [torch.ones(1) for _ in range(100_000)]
garbage.append(garbage)
del garbage
begun = []
gc.callbacks.append(lambda *_: begun.append(True))
os.kill(int(sys.argv[2]), signal.SIGKILL)  # The lease monitor now has work, and so collects.
gc.enable()
while not begun:
    time.sleep(0.001)
"""


def test_a_client_exits_cleanly_while_its_lease_monitor_frees_tensors(daemon):
    weighthost.publish("net", {"w": torch.ones(4)}, socket=daemon.socket)
    command = [
        sys.executable,
        "-c",
        EXITS_DURING_A_COLLECTION,
        daemon.socket,
        str(daemon.process.pid),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
