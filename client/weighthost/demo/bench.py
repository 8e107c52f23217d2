"""A scratch directory in which commands are run, shown, and all ended afterwards."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from weighthost._common.closing import Closing
from weighthost.errors import WeightHostError

# By module, so that they work where the environment's scripts are not on the PATH.
_PROGRAMS = {
    "python": [sys.executable],
    "weightctl": [sys.executable, "-m", "weighthost._cli"],
    "weighthostd": [sys.executable, "-m", "weighthostd"],
}


class Bench(Closing):
    """The commands' errors go to one log, which is shown only if a command fails."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self.show = show
        self._owned = contextlib.ExitStack()
        self.directory = self._temporary(None)
        # TMPDIR may be too deep for a Unix socket's path.
        deep = len(str(self.directory)) > 80
        self.socket = (self._temporary("/tmp") if deep else self.directory) / "weighthost.sock"
        self._log = self.directory / "log"
        self._environment = os.environ | {
            "WEIGHTHOST_SOCKET": str(self.socket),
            "TMPDIR": str(self.directory),
            "TORCHINDUCTOR_CACHE_DIR": str(self.directory / "inductor"),
        }

    def _temporary(self, parent: str | None) -> Path:
        directory = tempfile.TemporaryDirectory(prefix="weighthost-demo-", dir=parent)
        return Path(self._owned.enter_context(directory))

    @contextlib.contextmanager
    def start(self, program: str, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
        """Run a command in the background, until the block ends."""
        with self._log.open("a") as errors:
            process = subprocess.Popen(
                [*_PROGRAMS[program], *arguments],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=self.directory,
                env=self._environment,
            )
        with process:
            try:
                yield process
            finally:
                process.terminate()
                try:
                    process.wait(30)
                except subprocess.TimeoutExpired:
                    process.kill()

    def run(self, *command: str) -> str:
        self.show(f"$ {shlex.join(command)}")
        with self.start(*command) as process:
            output = process.communicate()[0].decode().rstrip()
        if process.returncode:
            raise self._failure(process)
        if output:
            self.show(output)
        return output

    def step(self, worker: subprocess.Popen[bytes]) -> Any:
        """Let a worker take its next step, and return what it reports."""
        assert worker.stdin and worker.stdout
        with contextlib.suppress(BrokenPipeError):  # The log says why it has gone.
            worker.stdin.write(b"\n")
        for line in worker.stdout:
            if line.startswith(b"{"):
                return json.loads(line)
        raise self._failure(worker)

    def _failure(self, process: subprocess.Popen[bytes]) -> WeightHostError:
        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-15:])
        return WeightHostError(f"that command failed with status {process.wait()}:\n{tail}")

    def close(self) -> None:
        self._owned.close()
