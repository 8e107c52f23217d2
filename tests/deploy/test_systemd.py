"""The units, checked by systemd's own tools and run as processes under a stand-in manager."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import weighthost
from manager import Manager
from processes import eventually

FOLDER = Path(__file__).parents[2] / "systemd"
UNITS = {"system": FOLDER / "weighthost.service", "user": FOLDER / "user/weighthost.service"}
SYSUSERS = FOLDER / "weighthost.sysusers"
BIN = Path(sys.executable).parent

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

# It imports first: the other user may not be able to read this Python's files.
RIGHTS = """
import os, sys
import weighthost
from weighthost.errors import AccessDeniedError, ModelNotFoundError

client = weighthost.Client(sys.argv[1])
client.status()
uid, gid, *groups = map(int, sys.argv[2:])
os.setgroups(groups)
os.setgid(gid)
os.setuid(uid)
try:
    client.list()
    print("attach")
    client.unload("absent")
except AccessDeniedError:
    pass
except ModelNotFoundError:
    print("load")
"""


def rights(socket, uid, gid, groups):
    """What the daemon lets a process with these credentials do."""
    command = [sys.executable, "-c", RIGHTS, socket, *map(str, [uid, gid, *groups])]
    return subprocess.check_output(command, text=True).split()


def program(name):
    if path := shutil.which(name):
        return path
    (pytest.fail if "CI" in os.environ else pytest.skip)(f"{name} is not on PATH")


@contextlib.contextmanager
def running(command, **options):
    """A process in a group of its own, which ends with it as a service or a container does."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def runtime():
    """Stands for /run, or the user's runtime directory."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


class Unit:
    """A unit's commands and environment, with `runtime` for %t and this Python's programs."""

    def __init__(self, scope, runtime):
        self._lines = UNITS[scope].read_text().replace("%t", str(runtime)).splitlines()
        self.environment = dict(each.split("=", 1) for each in self.values("Environment"))
        self.environment["PATH"] = self.environment["PATH"].replace("/opt/weighthost/bin", str(BIN))
        self.socket = self.environment["WEIGHTHOST_SOCKET"]
        # Numbers stand for the groups that the sysusers file would make.
        entries = [shlex.split(line, comments=True) for line in SYSUSERS.read_text().splitlines()]
        names = [entry[1] for entry in entries if entry[:1] == ["g"]]
        self.groups = {name: 61000 + index for index, name in enumerate(names)}

        directory = runtime / self.value("RuntimeDirectory")
        directory.mkdir()
        directory.chmod(int(self.value("RuntimeDirectoryMode"), 8))
        self.configuration = runtime / "etc" / self.value("ConfigurationDirectory")
        self.configuration.mkdir(parents=True)
        self.environment["CONFIGURATION_DIRECTORY"] = str(self.configuration)
        assert self.value("Type") == "notify"
        self.manager = Manager(runtime, int(self.value("FileDescriptorStoreMax")))

    def values(self, key):
        return [line.split("=", 1)[1] for line in self._lines if line.startswith(f"{key}=")]

    def value(self, key):
        (value,) = self.values(key)
        return value

    def command(self, key):
        return [str(self.groups.get(word, word)) for word in shlex.split(self.value(key))]

    @contextlib.contextmanager
    def started(self):
        with self.manager.start(self.command("ExecStart"), self.environment, cwd="/") as daemon:
            try:
                eventually(lambda: "READY=1" in self.manager.said)
                yield daemon
            finally:
                daemon.kill()

    def reload(self, daemon):
        for line in self.values("ExecReload"):
            command = shlex.split(line.replace("$MAINPID", str(daemon.pid)))
            subprocess.run(command, env=self.environment, check=True)


def verify(scope, path, runtime):
    """Everything that systemd has to say of the unit. It exits with 0 after a warning."""
    result = subprocess.run(
        [program("systemd-analyze"), f"--{scope}", "verify", "--recursive-errors=no", path],
        env={**os.environ, "XDG_RUNTIME_DIR": str(runtime)},
        capture_output=True,
        text=True,
    )
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize("scope", UNITS)
def test_systemd_accepts_the_unit_without_a_warning(scope, runtime, tmp_path):
    text, unit = UNITS[scope].read_text(), tmp_path / "weighthost.service"
    release = subprocess.check_output([program("systemd-analyze"), "--version"]).split()[1]
    if int(release) < 254:  # It warns of this line, and ignores it.
        text = text.replace("FileDescriptorStorePreserve=yes", "")
    unit.write_text(text)
    assert verify(scope, unit, runtime) == (0, "")


@pytest.mark.parametrize("scope", UNITS)
def test_a_misspelt_setting_would_be_noticed(scope, runtime, tmp_path):
    broken = tmp_path / "weighthost.service"
    broken.write_text(UNITS[scope].read_text().replace("KillMode=", "KilMode="))
    assert "KilMode" in verify(scope, broken, runtime)[1]


def test_the_system_unit_s_exposure_is_low():
    command = [program("systemd-analyze"), "security", "--offline=yes", UNITS["system"]]
    report = subprocess.check_output(command, text=True)
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 3.0


@needs_root
def test_sysusers_makes_the_user_and_groups_that_the_unit_names(runtime, tmp_path):
    (tmp_path / "etc").mkdir()
    subprocess.run([program("systemd-sysusers"), f"--root={tmp_path}", SYSUSERS], check=True)

    def names(table):
        return {line.split(":")[0] for line in (tmp_path / "etc" / table).read_text().splitlines()}

    unit = Unit("system", runtime)
    assert names("passwd") == {unit.value("User")}
    assert names("group") == {unit.value("Group"), "weighthost-load"}


@pytest.mark.parametrize("scope", UNITS)
def test_a_started_unit_serves_where_clients_look_and_stops_cleanly(scope, runtime, package):
    unit = Unit(scope, runtime)
    # The client is not told the socket. The system's lies under /run as the user's does here.
    client = {"XDG_RUNTIME_DIR": str(runtime)}
    with unit.started() as daemon:
        assert (runtime / "weighthost/weighthost.sock").is_socket()
        subprocess.run([BIN / "weightctl", "load", package("relu", "cpu")], env=client, check=True)
        daemon.terminate()
        assert daemon.wait() == 0


@pytest.mark.parametrize("scope", UNITS)
def test_a_reload_and_a_restart_after_a_kill(scope, runtime, package):
    unit = Unit(scope, runtime)
    client, file = weighthost.Client(unit.socket), unit.configuration / "weighthost.toml"
    with unit.started() as daemon:
        file.write_text("modles = 1")
        with pytest.raises(subprocess.CalledProcessError):
            unit.reload(daemon)
        file.write_text(f'models.relu.source = "{package("relu", "cpu")}"')
        unit.reload(daemon)
        client.wait("relu")
    with unit.started():
        assert [(model.version, model.state) for model in client.list()] == [(1, "ready")]


@needs_root
def test_each_group_of_the_system_unit_has_its_right(runtime):
    unit = Unit("system", runtime)
    attach, load = unit.groups["weighthost"], unit.groups["weighthost-load"]
    with unit.started():
        assert rights(unit.socket, 62000, 62000, []) == []
        assert rights(unit.socket, 62000, 62000, [attach]) == ["attach"]
        assert rights(unit.socket, 62000, 62000, [load]) == ["attach", "load"]
