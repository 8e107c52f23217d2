"""`vllm serve` as a user starts it, on the CPU or on a GPU."""

import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest
from engines import OFFLINE, ON_THE_CPU, PROMPTS, end_group

from processes import eventually

HOSTED = "--load-format", "weighthost"
FOLLOW = *HOSTED, "--model-loader-extra-config", '{"follow": "policy"}'

_SMALL = "--max-model-len=512", "--max-num-seqs=32", "--max-num-batched-tokens=2048"
_FOR_THE_CPU = "--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}'


def need_vllm_for_a_gpu():
    if not importlib.util.find_spec("triton"):
        pytest.skip("this vLLM was installed for the CPU; see `make test-vllm-gpu`")


class Server:
    """Starts at once, and answers when it is `ready`."""

    def __init__(self, daemon, device, folder, *flags):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        command = [
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder),
            *("--host=127.0.0.1", f"--port={self._port}", "--skip-tokenizer-init"),
            *_SMALL,
            *flags,
        ]
        environment = {key: value for key, value in os.environ.items() if key not in ON_THE_CPU}
        # The second gives the server its routes for sleep.
        environment |= OFFLINE | {"WEIGHTHOST_SOCKET": daemon.socket, "VLLM_SERVER_DEV_MODE": "1"}
        if device == "cpu":
            command += _FOR_THE_CPU
            environment |= ON_THE_CPU
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command, env=environment, stdout=self._log, stderr=self._log, start_new_session=True
        )

    def ready(self):
        def is_up():
            assert self._process.poll() is None, self.log[-20000:]
            with contextlib.suppress(OSError):
                self.call("/health")
                return True

        eventually(is_up, 600)
        return self

    def call(self, path, body=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}{path}",
            None if body is None else json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.loads(reply.read() or "null")

    def complete(self, prompts, tokens, **more):
        body = {"prompt": prompts, "temperature": 0, "max_tokens": tokens, "ignore_eos": True}
        reply = self.call("/v1/completions", body | {"return_token_ids": True} | more)
        return [choice["token_ids"] for choice in reply["choices"]]

    def ask(self, tokens=8, **more):
        """One prompt at a time, past the prefix cache, so that the arithmetic is the same."""
        salt = os.urandom(8).hex()
        return [self.complete([each], tokens, cache_salt=salt, **more)[0] for each in PROMPTS]

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def close(self):
        if not self._log.closed:
            end_group(self._process.pid)
            self._process.wait()
            self._log.close()
