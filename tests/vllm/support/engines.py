"""Real vLLM engines on the CPU, and tiny checkpoints for them."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import weighthost
from processes import WorkerError

# The first is longer than a block of the prefix cache.
PROMPTS = [[3 + 7 * at % 500 for at in range(150)], [5, 9, 2, 44]]

ON_THE_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # vLLM starts a process to inspect each new architecture, and remembers the result here.
    "VLLM_CACHE_ROOT": f"{sys.prefix}/cache",
}

# Nothing leaves this machine, and nothing listens beyond it.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


# Importing vLLM takes most of an engine's start, so one process does that and forks the engines.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["inside"])


def end_group(pid):
    """End a process that was started in a session of its own, and its children."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _serve(channel, log, environment):
    import inside

    os.setsid()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    names = {"inside": inside, "weighthost": weighthost}
    while True:
        code = channel.recv()
        try:
            channel.send((False, eval(code, names)))
        except Exception:
            channel.send((True, traceback.format_exc()))


class Engine:
    """A process that evaluates what it is sent. `llm` there is the engine, once that is `ready`."""

    def __init__(self, socket, model, extra=None, environment=None, **options):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        # Each further process takes seconds to start. The test of `vllm serve` has them all.
        ours = {"WEIGHTHOST_SOCKET": socket, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        self._channel, theirs = _forks.Pipe()
        arguments = theirs, self._log.name, ours | (environment or {})
        self._process = _forks.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        self.begin(model, extra, **options)

    def begin(self, model, extra=None, **options):
        """Start an engine in place of this process's last one."""
        options = {"load_format": "weighthost", "model_loader_extra_config": extra or {}} | options
        self._channel.send(f"inside.start(globals(), {str(model)!r}, **{options!r})")
        return self

    def ready(self):
        self._result()
        return self

    def __call__(self, expression):
        self._channel.send(expression)
        return self._result()

    def _result(self):
        failed, value = self._channel.recv()
        if failed:
            raise WorkerError(value)
        return value

    def ask(self, adapter=None):
        return self(f"inside.ask(llm, {adapter and str(adapter)!r})")

    def probe(self, what):
        return self(f"llm.collective_rpc('probe_{what}')")

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def close(self):
        if not self._log.closed:
            end_group(self._process.pid)
            self._process.kill()
            self._process.join()
            self._channel.close()
            print(self.log[-20000:])
            self._log.close()


def llama(seed, **changes):
    """112 MiB in float32, which is enough to be seen in a process's memory."""
    import torch
    import transformers

    settings = {
        "vocab_size": 2048,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 512,
        # So that the tokens depend on every layer.
        "initializer_range": 0.05,
    }
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | changes))


def without_weights(folder, target):
    return shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors"))
