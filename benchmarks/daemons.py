"""A daemon of the benchmark's own, on a socket of its own."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import psutil

import weighthost
from benchmarks.workers import STEP_SECONDS

_LOG_LINES = 20
_IDLE_SECONDS = 0.1
_WARM_SECONDS = 600


def _wait(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + STEP_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {STEP_SECONDS:g} s for {what}")


def await_idle(listing: Callable[[], list[psutil.Process]]) -> None:
    """Wait until a moment passes in which none of the listed processes comes, goes or works."""

    def processor_seconds() -> dict[int, float]:
        seconds = {}
        for process in listing():
            with contextlib.suppress(psutil.Error):
                seconds[process.pid] = sum(process.cpu_times()[:2])
        return seconds

    def is_idle() -> bool:
        before = processor_seconds()
        time.sleep(_IDLE_SECONDS)
        return processor_seconds() == before

    _wait(is_idle, "the processes to become idle")


class Daemon:
    """Its loaders stay only if `warm`, since their contexts would blur a measurement of memory.

    `variables` may choose another release's code, to which only `weightctl` can talk.
    """

    def __init__(
        self,
        device: str,
        *options: str,
        warm: bool = False,
        variables: Mapping[str, str] | None = None,
        launch: Callable[..., "subprocess.Popen[bytes]"] = subprocess.Popen,
    ) -> None:
        # TMPDIR may be too deep for a Unix socket's path.
        self.directory = Path(tempfile.mkdtemp(prefix="weighthost-bench-", dir="/tmp"))
        self.socket = str(self.directory / "weighthost.sock")
        self.client = weighthost.Client(self.socket)
        self.variables = {**(variables or {}), "WEIGHTHOST_SOCKET": self.socket}
        self.command = [sys.executable, "-m", "weighthostd", "--socket", self.socket, *options]
        self.command += ["--device", "auto" if device == "cuda" else "cpu"]
        configuration = self.directory / "weighthost.toml"
        configuration.write_text(f"loader_idle = {_WARM_SECONDS * warm}\n")
        self.command += ["--config", str(configuration)]
        self._launch = launch
        self._log = self.directory / "log"

    def start(self) -> None:
        with self._log.open("a") as log:
            self.process = self._launch(self.command, stderr=log, env=os.environ | self.variables)

    def weightctl(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "weighthost._cli", *arguments]
        variables = os.environ | self.variables
        done = subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=STEP_SECONDS
        )
        if done.returncode:
            raise RuntimeError(f"`weightctl {' '.join(arguments)}` failed: {done.stderr}")

    def fill_seconds(self, name: str) -> float:
        """From first byte to ready, for the last load or return."""
        seconds = self.client.show(name).fill_seconds
        assert seconds, f"the daemon has no time for filling {name}"
        return seconds

    def rest(self) -> None:
        """Wait until the digests are taken, and the daemon's subprocesses are gone or idle."""
        for name in {model.name for model in self.client.list()}:
            self.client.history(name)
        self.await_idle()

    def await_idle(self) -> None:
        await_idle(lambda: psutil.Process(self.process.pid).children(recursive=True))

    def await_no_clients(self, name: str) -> None:
        _wait(lambda: not self.client.show(name).clients, f"the clients of {name} to leave")

    def __enter__(self) -> Self:
        self.start()
        try:
            self.weightctl("wait")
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
