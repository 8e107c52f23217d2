"""A daemon of the benchmark's own, on a socket of its own."""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import psutil

import weighthost
from benchmarks.workers import STEP_SECONDS

_LOG_LINES = 20
_IDLE_SECONDS = 0.1
_WARM_SECONDS = 600


def _wait(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + STEP_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the daemon does not get there")


class Daemon:
    """Its loaders stay only if `warm`, since their contexts would blur a measurement of memory."""

    def __init__(
        self,
        device: str,
        *options: str,
        warm: bool = False,
        launch: Callable[..., "subprocess.Popen[bytes]"] = subprocess.Popen,
    ) -> None:
        # TMPDIR may be too deep for a Unix socket's path.
        self.directory = Path(tempfile.mkdtemp(prefix="weighthost-bench-", dir="/tmp"))
        self.socket = str(self.directory / "weighthost.sock")
        self.client = weighthost.Client(self.socket)
        self.command = [sys.executable, "-m", "weighthostd", "--socket", self.socket, *options]
        self.command += ["--device", "auto" if device == "cuda" else "cpu"]
        self._configuration = self.directory / "weighthost.toml"
        self._configuration.write_text(f"loader_idle = {_WARM_SECONDS * warm}\n")
        self.command += ["--config", str(self._configuration)]
        self._launch = launch
        self._log = self.directory / "log"

    def start(self) -> None:
        with self._log.open("a") as log:
            self.process = self._launch(self.command, stderr=log)

    def weightctl(self, *arguments: object) -> tuple[float, str]:
        """Seconds that the whole command takes, and what it prints."""
        command = [sys.executable, "-m", "weighthost._cli", *map(str, arguments)]
        began = time.monotonic()
        done = subprocess.run(
            [*command, "--socket", self.socket],
            capture_output=True,
            text=True,
            timeout=STEP_SECONDS,
        )
        if done.returncode:
            raise RuntimeError(f"weightctl {arguments[0]} failed: {done.stderr}")
        return time.monotonic() - began, done.stdout

    def fill_seconds(self, name: str) -> float:
        """From first byte to ready, for the last load or return."""
        seconds = self.client.show(name).fill_seconds
        assert seconds, f"the daemon has no time for filling {name}"
        return seconds

    def rest(self) -> None:
        """Wait until the digests are taken, and the daemon's subprocesses are gone or idle."""
        for name in {model.name for model in self.client.list()}:
            self.client.history(name)
        deadline, before = time.monotonic() + STEP_SECONDS, None
        while (now := self._processor_seconds()) != before:
            if time.monotonic() > deadline:
                raise TimeoutError("the daemon does not come to rest")
            time.sleep(_IDLE_SECONDS)
            before = now

    def cool_down(self) -> None:
        """End the warm loaders, as their idle time would."""
        self.rest()
        children = psutil.Process(self.process.pid).children()
        loaders = [each for each in children if each.name() == "idle-loader"]
        for loader in loaders:
            loader.kill()
        psutil.wait_procs(loaders, STEP_SECONDS)

    def set_budget(self, size: int) -> None:
        with self._configuration.open("a") as file:
            print(f"budget.default = {size}", file=file)
        self.process.send_signal(signal.SIGHUP)
        _wait(lambda: any(each.budget_bytes == size for each in self.client.status().devices))

    def await_no_clients(self, name: str) -> None:
        _wait(lambda: not self.client.show(name).clients)

    def _processor_seconds(self) -> dict[int, float]:
        seconds = {}
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                seconds[child.pid] = sum(child.cpu_times()[:2])
        return seconds

    def __enter__(self) -> Self:
        self.start()
        try:
            self.client.wait(timeout=STEP_SECONDS)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(STEP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if error:
            tail = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            error.add_note("\n  ".join(["The daemon's log ends:", *tail]))
        shutil.rmtree(self.directory)
