"""The daemon's life, and loads that are slow, interrupted or killed."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import weighthost
from processes import assert_fails, eventually
from weighthost._transport.address import SYSTEM_SOCKET, candidates


def run(daemon):
    return subprocess.run(daemon.command, capture_output=True, text=True, timeout=60)


def test_sigterm_stops_it_cleanly(daemon, package):
    daemon.client.load(package("relu", "cpu"))
    with daemon.attach("relu"):
        assert daemon.stop() == 0
    assert {path.name for path in daemon.directory.iterdir()} == {
        "log",
        "s.sock.lock",
        "s.sock.state",
        "s.sock.versions",
    }
    assert daemon.log.endswith("stopped\n")


def test_a_second_daemon_is_refused(daemon):
    assert_fails(run(daemon), f"pid {daemon.process.pid}", "already serving")
    assert daemon.client.status().pid == daemon.process.pid


def test_a_stale_socket_is_cleared(daemon):
    daemon.process.kill()
    daemon.process.wait()
    assert os.path.exists(daemon.socket)
    assert_fails(daemon.ctl("list"), "no daemon is listening")
    assert daemon.start().client.status().pid == daemon.process.pid


def test_a_file_in_the_socket_s_place_is_left_alone(new_daemon):
    daemon = new_daemon()
    Path(daemon.socket).write_text("precious")
    assert_fails(run(daemon), "is not a socket")
    assert Path(daemon.socket).read_text() == "precious"


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--socket", "/tmp/" + "x" * 120], "too long for a Unix socket"),
        (["--socket", "/proc/nowhere/s.sock"], "cannot listen at /proc/nowhere/s.sock"),
        (["--device", "tpu"], "'tpu' is not a device"),
        (["--attach-group", "no-such-group"], "no group called no-such-group"),
    ],
)
def test_wrong_options(new_daemon, options, phrase):
    assert_fails(run(new_daemon(*options)), phrase)


def test_the_sockets_are_its_own_user_s(daemon):
    for path in (daemon.socket, f"{daemon.socket}.fd"):
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o600


def test_where_the_socket_is_looked_for(monkeypatch):
    def paths(socket=None):
        return [address.path for address in candidates(socket)]

    monkeypatch.setenv("WEIGHTHOST_SOCKET", "/a/b.sock")
    assert (paths("/c.sock"), paths()) == (["/c.sock"], ["/a/b.sock"])
    assert paths("ipc:///c.sock") == ["/c.sock"]
    monkeypatch.delenv("WEIGHTHOST_SOCKET")
    monkeypatch.setenv("XDG_RUNTIME_DIR", "/tmp")
    assert paths() == ["/tmp/weighthost/weighthost.sock", SYSTEM_SOCKET]
    monkeypatch.setenv("XDG_RUNTIME_DIR", "/proc/nowhere")
    assert paths() == [SYSTEM_SOCKET]


def test_neither_the_daemon_nor_the_import_brings_torch(daemon, package):
    daemon.client.load(package("relu", "cpu"))
    assert "libtorch" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()
    code = "import sys, weighthost; weighthost.Client(sys.argv[1]).list(); print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", code, daemon.socket], text=True
    ).split()
    assert "weighthost._rpc.connection" in modules and "torch" not in modules


@pytest.fixture
def stalled(daemon, package, tmp_path):
    """A `weightctl load` whose loader has been stopped in its tracks."""
    path = shutil.copy(package("resnet", "cpu"), tmp_path)
    command = [sys.executable, "-m", "weighthost._cli", "load", path, "--socket", daemon.socket]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as load:
        (loader,) = eventually(lambda: "loading resnet" in daemon.log and daemon.children())
        # Stopped before its exec, it would stop the daemon too.
        eventually(lambda: "weighthostd.loader" in loader.cmdline())
        loader.suspend()
        yield load, loader
        load.kill()


def test_it_answers_during_a_load(daemon, package, stalled):
    load, loader = stalled
    daemon.client.load(package("relu", "cpu"))
    daemon.attach("relu").close()
    assert [model.state for model in daemon.client.list()] == ["ready", "loading"]
    assert "loading" in daemon.ctl("show", "resnet").stdout
    assert_fails(daemon.ctl("unload", "resnet"), "being loaded")
    with pytest.raises(weighthost.WaitTimeoutError, match="resnet is not ready"):
        daemon.attach("resnet", timeout=0.1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(daemon.attach, "resnet")
        loader.resume()
        waiting.result().close()
    assert load.wait() == 0


def test_a_load_that_nobody_waits_for_is_stopped(daemon, stalled):
    stalled[0].terminate()
    daemon.assert_holds_nothing()


def test_a_killed_loader_is_an_error(daemon, stalled):
    load, loader = stalled
    loader.kill()
    assert "ended early (Killed)" in load.stderr.read() and load.wait() == 1
    daemon.assert_holds_nothing()


def test_a_file_that_changes_during_its_load_is_refused(daemon, stalled, tmp_path):
    load, loader = stalled
    with (tmp_path / "resnet.pt2").open("r+b") as file:
        file.seek(20 << 20)
        file.write(b"new weights")
    loader.resume()
    assert "changed while it was being read" in load.stderr.read()
    daemon.assert_holds_nothing()


def test_sigterm_during_a_load(daemon, stalled):
    load, loader = stalled
    assert daemon.stop() == 0
    assert "went away" in load.stderr.read()
    assert not loader.is_running()


def test_a_timeout_waits_for_the_daemon_and_then_the_model(new_daemon, package):
    daemon = new_daemon()
    with ThreadPoolExecutor() as pool:
        attached = pool.submit(daemon.attach, "relu", timeout=120)
        waited = pool.submit(daemon.ctl, "wait", "relu", "--timeout", "120")
        daemon.start().client.load(package("relu", "cpu"))
        attached.result().close()
        assert waited.result().returncode == 0
    assert_fails(daemon.ctl("wait", "other", "--timeout", "0.1"), "other is not ready")
    assert daemon.ctl("wait", "relu", "--timeout", "0").returncode == 0


def test_a_stopped_daemon_does_not_hang_its_clients(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        assert_fails(daemon.ctl("wait", "--timeout", "0.1"), "does not answer")
        impatient = "import weightctl, weighthost._rpc.connection as c; c.SILENCE_SECONDS = 0.3"
        command = [
            sys.executable,
            "-c",
            f"{impatient}; weightctl.main()",
            "--socket",
            daemon.socket,
        ]
        done = subprocess.run([*command, "list"], capture_output=True, text=True, timeout=30)
        assert_fails(done, "does not answer")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert daemon.client.list() == []


def test_the_import_grows_the_descriptor_table_and_leaves_no_thread():
    code = "import os, weighthost; print(len(os.listdir('/proc/self/task')))\n"
    code += "print(open('/proc/self/status').read())"
    threads, *status = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert threads == "1" and int(status[status.index("FDSize:") + 1]) >= 256
