"""What runs inside an engine's processes. `Engine` sends calls of these."""

import contextlib
import gc
import hashlib
import os
import signal
import sys
from pathlib import Path

import torch
import vllm.model_executor.models.llama  # noqa: F401 (so that each engine need not)
from engines import PROMPTS
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.cpu_worker import CPUWorker

from weighthost._segments import pages
from weighthost._weights import mapping

SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 16 << 20,
    "compilation_config": {"custom_ops": ["none"]},
    "worker_extension_cls": "inside.Probes",
}


def _forking(update_config):
    """A GPU's workers are forked, which is much quicker. The CPU platform asks for spawning."""

    def update(config):
        update_config(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    return staticmethod(update)


CpuPlatform.check_and_update_config = _forking(CpuPlatform.check_and_update_config)


def start(names, model, **options):
    stop(names)
    names["llm"] = LLM(model, **SMALL | options)
    if options.get("pipeline_parallel_size"):
        names["llm"].collective_rpc("prepare_pipeline")


def stop(names):
    if "llm" in names:
        names.pop("llm").llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()


def requests(tokens):
    prompts = [{"prompt_token_ids": each} for each in PROMPTS]
    return prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


def generate(llm, adapter=None):
    lora = adapter and LoRARequest("tuned", 1, adapter)
    return llm.generate(*requests(8), lora_request=lora, use_tqdm=False)


def ask(llm, adapter=None):
    return [list(each.outputs[0].token_ids) for each in generate(llm, adapter)]


def cached_tokens(llm):
    return generate(llm)[0].num_cached_tokens


def ask_around(llm, meanwhile, tokens=24):
    """Call `meanwhile` when a few tokens are out. Returns those that were, and then all."""
    engine, (prompts, sampling) = llm.llm_engine, requests(tokens)
    engine.add_request("long", prompts[0], sampling)
    before, so_far = None, []
    while engine.has_unfinished_requests():
        for output in engine.step():
            so_far = list(output.outputs[0].token_ids)
        if before is None and len(so_far) >= 4:
            before = so_far
            meanwhile()
    return before, so_far


def continuation(llm, so_far, tokens):
    prompt = {"prompt_token_ids": PROMPTS[0] + so_far}
    (answer,) = llm.generate(prompt, requests(tokens)[1], use_tqdm=False)
    return list(answer.outputs[0].token_ids)


def shared_ranges():
    """Where the kernel says that segments lie, but for those mapped again for private copies."""
    copies = {region.address for each in mapping.in_use() for region in each._further}
    lines = Path("/proc/self/maps").read_text().splitlines()
    rows = (line.split() for line in lines if "memfd:weighthost" in line)
    ranges = (range(*(int(end, 16) for end in row[0].split("-"))) for row in rows)
    shared = [each for each in ranges if each.start not in copies]
    assert not any(pages.save(each.start, len(each)) for each in shared), "a GPU would have faulted"
    return shared


class Probes:
    """vLLM adds these methods to each worker."""

    def probe_memory(self):
        """The model's tensors by where the kernel says they lie, and the process's own memory."""
        gc.collect()
        model, ranges, sizes = self.get_model(), shared_ranges(), {True: 0, False: 0}
        storages = (each.untyped_storage() for each in (*model.parameters(), *model.buffers()))
        for address, size in {each.data_ptr(): each.nbytes() for each in storages}.items():
            sizes[any(address in each for each in ranges)] += size
        status = dict(
            line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines()
        )
        anonymous = int(status["RssAnon"].split()[0]) << 10
        return {"shared": sizes[True], "private": sizes[False], "anonymous": anonymous}

    def prepare_pipeline(self):
        """vLLM allocates these as it warms up, which it skips on the CPU."""
        runner = self.model_runner
        if runner.intermediate_tensors is None:
            runner.intermediate_tensors = self.get_model().make_empty_intermediate_tensors(
                runner.max_num_tokens, self.model_config.dtype, self.device
            )

    def probe_mapped(self):
        return sum(map(len, shared_ranges()))

    def probe_state(self):
        """Each module's tensors and numbers."""
        state = {}
        for prefix, module in self.get_model().named_modules(remove_duplicate=False):
            for key, value in (vars(module) | module._parameters | module._buffers).items():
                if isinstance(value, torch.Tensor) and "kv_cache" not in key:
                    data = value.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
                    form = type(value).__name__, value.dtype, value.shape, value.stride()
                    state[f"{prefix}.{key}"] = repr((*form, hashlib.sha256(data).hexdigest()))
                elif type(value) in (bool, int, float):
                    state[f"{prefix}.{key}"] = repr(value)
        return state

    def probe_load_weights(self):
        """As vLLM's examples for reinforcement learning do."""
        self.get_model().load_weights([("model.norm.weight", torch.ones(1024))])

    def probe_budget(self):
        return self.external_bytes


class BudgetingWorker(CPUWorker):
    """Asks the loader what a GPU's worker asks it, before the model is loaded."""

    def init_device(self):
        super().init_device()
        loader = get_model_loader(self.load_config)
        charges = getattr(self, "_external_weight_charges", None)  # 0.32 has none.
        with charges.track() if charges else contextlib.nullcontext():
            self.external_bytes = loader.get_external_weight_memory(self.vllm_config)
        assert charges is None or charges.current_bytes == self.external_bytes


class TwoHostsWorker(CPUWorker):
    """Each rank has a daemon of its own, under one path, as two sidecars on a node have."""

    def init_device(self):
        socket = Path(os.environ["SOCKETS"].split()[self.rank])
        os.chdir(socket.parent)
        os.environ["WEIGHTHOST_SOCKET"] = f"/proc/self/cwd/{socket.name}"
        super().init_device()


class StallingWorker(CPUWorker):
    """Never gets through its checkpoint."""

    def init_device(self):
        def stall(*_):
            print("stalled", file=sys.stderr, flush=True)
            signal.pause()

        DefaultModelLoader.load_weights = stall
        super().init_device()
