"""`weightctl`, as people and scripts use it."""

import contextlib
import json
import os
import pty
import re
import shutil
import socket
import subprocess
import sys

import pytest

import weighthost
from processes import assert_fails, eventually, weightctl


def test_the_main_job(daemon, package):
    assert "No models" in daemon.ctl("list").stdout
    path = package("relu", "cpu")
    assert daemon.ctl("load", path).stdout == "relu@1 is ready on cpu: 48.6 KiB (memfd)\n"
    assert "relu@1 is already loaded" in daemon.ctl("load", path).stdout
    assert "relu@1 is already loaded" in daemon.ctl("load", path, "--name", "relu").stdout
    with daemon.attach("relu"), daemon.attach("relu"), daemon.attach("relu"):
        head, row = (re.split(r"\s\s+", line) for line in daemon.ctl("list").stdout.splitlines())
        assert (
            " ".join(head) == "NAME VERSION STATE DEVICE HANDLES SIZE CLIENTS SAVED COMMON PINNED"
        )
        assert row == [
            "relu",
            "1",
            "ready",
            "cpu",
            "memfd",
            "48.6 KiB",
            "3",
            "97.2 KiB",
            "0 B",
            "no",
        ]
        assert re.search(r"clients +3\n", daemon.ctl("status").stdout)
        assert daemon.ctl("show", "relu").stdout.count(f"pid {os.getpid()}") == 3
    assert "48.6 KiB freed" in daemon.ctl("unload", "relu").stdout
    daemon.assert_holds_nothing()


def test_json(daemon, package):
    path = package("relu", "cpu")
    daemon.client.load(path)
    eventually(lambda: daemon.client.show("relu").digest)  # It is taken in the background.
    with daemon.attach("relu"):
        (listed,) = json.loads(daemon.ctl("list", "--json").stdout)
        shown = json.loads(daemon.ctl("show", "relu", "--json").stdout)
    assert shown == listed | {"others": [], "dtype": "float32"}
    weights = 4 * (64 * 128 + 128 + 128 * 32 + 32)
    facts = {"name": "relu", "version": 1, "state": "ready", "device": "cpu", "bytes": weights}
    assert listed.items() >= (facts | {"source": str(path)}).items()
    (client,) = listed["clients"]
    assert (client["uid"], client["pid"]) == (os.getuid(), os.getpid())
    assert client["label"].startswith(f"{socket.gethostname()}:")
    status = json.loads(daemon.ctl("status", "--json").stdout)
    assert (status["pid"], status["version"]) == (daemon.process.pid, weighthost.__version__)
    assert weights <= status["resident_bytes"] < weights + 65536


def test_a_name_is_taken_over_only_when_asked(daemon, package, tmp_path):
    daemon.client.load(package("relu", "cpu"))
    other = shutil.copy(package("tanh", "cpu"), tmp_path / "relu.pt2")
    assert_fails(daemon.ctl("load", other), "relu is in use for", "--name relu")
    assert "relu@2 is ready" in daemon.ctl("load", other, "--name", "relu").stdout


def test_odd_paths_and_names(daemon, package, tmp_path):
    folder = tmp_path / os.fsdecode(b"not utf-8 \xff")
    folder.mkdir()
    path = shutil.copy(package("relu", "cpu"), folder / "mödel [bold] v2.pt2")
    assert "mödel [bold] v2@1 is ready" in daemon.ctl("load", path).stdout
    with daemon.attach("mödel [bold] v2", label="a\x1b[2J\nb"):
        assert r"a\x1b[2J\nb" in daemon.ctl("show", "mödel [bold] v2").stdout
    assert "\x1b" not in daemon.log
    for name in ("", "a@b", "a\nb", "x" * 201):
        assert_fails(daemon.ctl("load", path, "--name", name), "cannot be a model's name")


def test_load_draws_a_progress_bar_on_a_terminal(daemon, package):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "weighthost._cli", "load", package("resnet", "cpu")]
    environment = os.environ | {"WEIGHTHOST_SOCKET": daemon.socket, "TERM": "xterm"}
    with subprocess.Popen(command, stderr=terminal, env=environment) as load:
        os.close(terminal)
        drawn = b""
        with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as reader:
            while chunk := reader.read(4096):
                drawn += chunk
    assert load.returncode == 0
    assert re.search(rb"resnet\.pt2.* \S*?(\d+\.\d)/\1 MiB", drawn)


def test_doctor(daemon):
    healthy = weightctl("doctor", "--socket", daemon.socket)
    assert healthy.returncode == 0
    for subject in ("socket", "permissions", "memfd", "torch"):
        assert f"ok    {subject}" in healthy.stdout
    assert "driver" in healthy.stdout
    assert re.search(r"patches +transformers \S+ PreTrainedModel._load_pretrained", healthy.stdout)
    daemon.directory.chmod(0o777)
    assert f"chmod o-w {daemon.directory}" in weightctl("doctor", "--socket", daemon.socket).stdout

    absent = weightctl("doctor")
    assert_fails(absent, "socket")
    assert re.search(r"FAIL  socket .*start `weighthostd`", absent.stdout)


def test_doctor_says_that_torch_cannot_be_imported(daemon, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('it is damaged')")
    done = weightctl("doctor", "--socket", daemon.socket, cwd=tmp_path)
    assert_fails(done, "torch")
    assert "cannot be imported (it is damaged)" in done.stdout


@pytest.mark.alone
@pytest.mark.slow
def test_demo(tmp_path, device):
    done = weightctl("demo", env=os.environ | {"TMPDIR": str(tmp_path)}, cwd=tmp_path)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    for phrase in ("$ weighthostd &", "$ weightctl load model.pt2", "8 outputs are bit-identical"):
        assert phrase in done.stdout
    figures = re.search(r"further worker's model +(\S+) MiB +(\S+) MiB", done.stdout).groups()
    ours, theirs = (int(figure.replace(",", "")) for figure in figures)
    assert ours < theirs / 4
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_demo_without_a_compiler(tmp_path):
    done = weightctl("demo", env=os.environ | {"CXX": str(tmp_path / "c++")})
    assert_fails(done, "install a C++ compiler")


def test_ctrl_c_during_the_import_prints_no_traceback():
    program = """if True:
        import os, signal, sys, weightctl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt(event, arguments):
            if event == "import" and arguments[0] == "msgpack":
                os.kill(os.getpid(), signal.SIGINT)
        sys.addaudithook(interrupt)
        weightctl.main()
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-2, "")
