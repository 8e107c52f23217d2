"""The user unit under a real systemd, which needs a machine of its own, as a kubelet does."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from node import SECONDS, is_isolated

import weighthost
from chart import ROOT
from processes import eventually

MANAGER = "/lib/systemd/systemd"


class Systemd:
    def __init__(self, home):
        units, runtime = home / "units", Path("/run") / home.name
        for directory in (units / "weighthost.service.d", runtime, Path("/run/systemd/system")):
            directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / "systemd/user/weighthost.service", units)
        path = f"[Service]\nEnvironment=PATH={Path(sys.executable).parent}:/usr/bin:/bin\n"
        (units / "weighthost.service.d/path.conf").write_text(path)
        for target in ("basic", "default"):
            (units / f"{target}.target").write_text("[Unit]\n")
        self.file = home / ".config/weighthost/weighthost.toml"
        self.socket = runtime / "weighthost/weighthost.sock"
        self._environment = {"HOME": home, "XDG_RUNTIME_DIR": runtime, "SYSTEMD_UNIT_PATH": units}
        self._environment["PATH"] = os.defpath
        self.process = subprocess.Popen([MANAGER, "--user"], env=self._environment)
        eventually((runtime / "systemd/private").exists)

    def control(self, verb, *options, check=True):
        command = ["systemctl", "--user", verb, *options, "weighthost"]
        streams = {"stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, env=self._environment, check=check, **streams).stdout

    def show(self, name):
        return self.control("show", "--value", f"--property={name}").strip()

    def segments(self):
        """The inodes of the segments in the store."""
        fds = Path(f"/proc/{self.process.pid}/fd").iterdir()
        return {fd.stat().st_ino for fd in fds if "weighthost-segment" in os.path.realpath(fd)}


@pytest.fixture
def systemd(tmp_path):
    """With a model in its store."""
    assert is_isolated(), "run `make test-kubernetes`"
    systemd = Systemd(tmp_path)
    try:
        systemd.control("start")
        weighthost.publish("net", {"weight": torch.arange(4.0)}, socket=systemd.socket)
        eventually(systemd.segments)
        yield systemd
        systemd.control("stop")
    finally:
        systemd.process.kill()
        systemd.process.wait()


def test_a_mistake_in_the_file_does_not_cost_the_store(systemd):
    before = systemd.segments()
    systemd.file.write_text("modles = 1")
    systemd.control("restart", check=False)
    # systemd's default is to give up after five starts.
    eventually(lambda: int(systemd.show("NRestarts")) > 5, SECONDS)
    assert systemd.show("StartLimitIntervalUSec") == "0"

    systemd.file.unlink()
    weighthost.Client(systemd.socket).wait("net", timeout=SECONDS)
    assert systemd.segments() == before


def test_a_stop_keeps_the_store_until_it_is_cleaned(systemd):
    if int(subprocess.check_output([MANAGER, "--version"]).split()[1]) < 254:
        pytest.skip("this systemd cannot keep the store of a stopped unit")
    before = systemd.segments()
    systemd.control("stop")
    systemd.control("start")
    weighthost.Client(systemd.socket).wait("net", timeout=SECONDS)
    assert systemd.segments() == before

    systemd.control("stop")
    systemd.control("clean", "--what=fdstore")
    eventually(lambda: not systemd.segments())
