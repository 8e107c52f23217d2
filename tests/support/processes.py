"""The real processes that the tests run: daemons, `weightctl`, and clients."""

import ast
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from click.testing import CliRunner

import warm
import weighthost
from manager import Manager
from weighthost._cli.main import main as commands

TESTS = Path(__file__).parent

# Some releases of Python count the parser's depth for all threads together, and then fail.
_parsing = threading.Lock()


def eventually(condition, seconds=30):
    """Wait for something that is bound to happen. The limit only ends a hang."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def weightctl(*arguments, **options):
    command = [sys.executable, "-m", "weighthost._cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def assert_fails(done, *phrases):
    assert done.returncode != 0, done.stdout
    assert "Traceback" not in done.stderr
    for phrase in phrases:
        assert phrase in done.stderr


@contextlib.contextmanager
def short_of_descriptors(process, spare):
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + spare, limits[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, limits)


def is_idle(process):
    """Whether it is a warm loader that has no job."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name() == "idle-loader" and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_router(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return "weighthostd.api.router_process" in process.cmdline()
    return False


def holds_weights(process):
    with contextlib.suppress(OSError):
        links = map(os.path.realpath, Path(f"/proc/{process.pid}/fd").iterdir())
        held = " ".join([Path(f"/proc/{process.pid}/maps").read_text(), *links])
        return any(word in held for word in ("memfd:weighthost", ".pt2", ".safetensors"))
    return False


class Daemon:
    def __init__(self, *options):
        # Not under pytest's directory, whose path is too long for a socket.
        self.directory = Path(tempfile.mkdtemp(prefix="wh-", dir="/tmp"))
        self.socket = str(self.directory / "s.sock")
        self.command = [sys.executable, "-m", "weighthostd", "--socket", self.socket, *options]
        self.client = weighthost.Client(self.socket)
        self.process = self.manager = None

    def supervised(self):
        """Start it, from now on, as systemd would: with a descriptor store."""
        self.manager = Manager(self.directory)
        return self

    def configure(self, text):
        """Write its configuration file and, if it is running, wait until it has read that."""
        (file := self.directory / "weighthost.toml").write_text(text)
        if "--config" not in self.command:
            self.command += ["--config", str(file)]
        elif self.process and self.process.poll() is None:
            before = self.log.count("the configuration")
            self.process.send_signal(signal.SIGHUP)
            eventually(lambda: self.log.count("the configuration") > before)
        return self

    def keep_nothing_on_disk(self):
        """Start it anew, so that a restart loses the published weights that no client holds."""
        return self.kill().configure("state_limit = 0").start()

    def kill(self):
        self.process.kill()
        self.process.wait()
        return self

    def states(self):
        return {f"{each.name}@{each.version}": each.state for each in self.client.list()}

    def start(self):
        with open(self.directory / "log", "a") as log:
            if self.manager:
                self.process = self.manager.start(self.command, stderr=log)
            elif self.command[0] == sys.executable:
                imports, module = ("weighthostd.command",), self.command[2:]
                self.process = warm.Forked(imports, module, {**os.environ}, stderr=log.fileno())
                self.process.stdin.close()
                self.process.stdout.close()
            else:
                self.process = subprocess.Popen(self.command, stderr=log)
        with contextlib.suppress(weighthost.IncompatibleError):  # A released daemon has answered.
            self.client.wait()
        return self

    def stop(self):
        self.process.terminate()
        return self.process.wait(120)

    def close(self):
        if self.process:
            self.stop()
            print((log := self.log)[-20000:])
            assert "Traceback" not in log
        if self.manager:
            self.manager.close()
        shutil.rmtree(self.directory)

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def ctl(self, *arguments):
        """In this process, which saves a start. `weightctl` above is the real command."""
        arguments = [*map(str, arguments), "--socket", self.socket]
        # click's runner replaces the whole process's streams.
        if threading.current_thread() is not threading.main_thread() or "doctor" in arguments:
            return weightctl(*arguments)
        done = CliRunner().invoke(commands, arguments, catch_exceptions=False)
        return subprocess.CompletedProcess(arguments, done.exit_code, done.stdout, done.stderr)

    def attach(self, name, **options):
        return weighthost.attach(name, socket=self.socket, **options)

    def pids(self, name):
        models = [model for model in self.client.list() if model.name == name]
        return sorted(client.pid for model in models for client in model.clients)

    def children(self):
        """The subprocesses that are at work."""
        return [each for each in self.all_children() if not is_idle(each)]

    def all_children(self):
        """Without the router, which lives as long as the daemon."""
        children = psutil.Process(self.process.pid).children()
        return [each for each in children if not is_router(each)]

    def idle_loaders(self):
        return [each for each in self.all_children() if is_idle(each)]

    def cool_down(self):
        """Wait for the loaders to finish, and end the warm ones, whose contexts take memory."""
        eventually(self._loaders_rest)
        for loader in self.idle_loaders():
            with contextlib.suppress(psutil.NoSuchProcess):
                loader.kill()
            eventually(lambda loader=loader: not loader.is_running())

    def _loaders_rest(self):
        for each in self.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "weighthostd.loader.holder" not in each.cmdline():
                    return False
        return True

    def descriptors(self):
        """Less the channels to warm loaders."""
        return psutil.Process(self.process.pid).num_fds() - len(self.idle_loaders())

    def assert_holds_nothing(self):
        eventually(lambda: self.client.status().resident_bytes == 0 and not self.children())
        assert self.client.list() == []
        eventually(lambda: not any(map(holds_weights, self.idle_loaders())))
        self.cool_down()
        for link in Path(f"/proc/{self.process.pid}/fd").iterdir():
            target = os.path.realpath(link)
            assert not any(word in target for word in ("memfd", "nvidia", ".pt2")), target
            assert not target.endswith(".mark")
        if self.manager:
            self.manager.catch_up()
            assert self.manager.store == []


class Worker:
    """A process of its own, which runs what it is sent.

    It is forked from a parent that has done the `imports`. With none, it is a new Python.
    """

    def __init__(self, socket, environment=None, imports=("torch", "stock"), cwd=None):
        env = os.environ | {"WEIGHTHOST_SOCKET": socket} | (environment or {})
        if imports and warm.can_fork(environment or {}):
            # Some libraries start CUDA as they are imported, which no fork survives.
            if os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
                imports = ("torch", "stock")
            self.process = warm.Forked(imports, ["worker"], env, cwd)
        else:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command = [sys.executable, TESTS / "worker.py"]
            self.process = subprocess.Popen(command, env=env, cwd=cwd, **pipes)
        self.pid = self.process.pid

    def send(self, code):
        print(repr(code), file=self.process.stdin, flush=True)

    def result(self):
        """The value of the last expression sent. An exception there is a WorkerError here."""
        line = self.process.stdout.readline()
        if not line:
            raise WorkerError(f"the worker died with status {self.process.wait()}")
        with _parsing:
            failed, value = ast.literal_eval(line)
        if failed:
            raise WorkerError(value)
        return value

    def __call__(self, code):
        self.send(code)
        return self.result()

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


class WorkerError(Exception):
    pass


def together(workers, code):
    for worker in workers:
        worker.send(code)
    return [worker.result() for worker in workers]
