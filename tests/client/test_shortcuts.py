"""The short cut through `from_pretrained` is taken only where it gives what the loader would."""

import contextlib
import json
import tempfile
import textwrap
from pathlib import Path

import numpy
import pytest

import programs
from processes import Worker, together

START = """
__name__ = "app"
import os, sys, torch, weighthost, diffusers, transformers
from transformers import LlamaForCausalLM as Llama, modeling_utils
from weighthost._share import builds, checkpoint

reads, reading = [], checkpoint.Checkpoint.reading
checkpoint.Checkpoint.reading = lambda self: reads.append(self) or reading(self)

def head(model):
    return model.lm_head.weight[0, 0].item()

class Net(diffusers.ModelMixin, diffusers.ConfigMixin):
    @diffusers.configuration_utils.register_to_config
    def __init__(self):
        super().__init__()
        self.lm_head = torch.nn.Linear(64, 64)

def filled(model, value):
    torch.nn.init.constant_(model.lm_head.weight, value)
    return model
"""


@pytest.fixture(scope="module")
def parent():
    with contextlib.closing(Worker("/nonexistent", **programs.WITH_LIBRARIES)) as worker:
        worker("import programs; from diffusers import ModelMixin")
        yield worker


@pytest.fixture
def program(parent, daemon, tmp_path):
    """Run code in the test's folder, under `install` unless it is `stock`."""

    def run(code, *, stock=False):
        start = f"{START}\nos.chdir({str(tmp_path)!r})\n"
        if not stock:
            start += f"weighthost.install(socket={daemon.socket!r}, strict=True)\n"
        return parent(f"programs.forked({start + textwrap.dedent(code)!r})")

    return run


def test_code_of_the_program_s_own_on_the_loading_path_always_runs(program):
    program("filled(Net(), 1).save_pretrained('net')", stock=True)
    program("filled(programs.llama(), 1).save_pretrained('llama')", stock=True)
    net = "head(Net.from_pretrained('net', low_cpu_mem_usage=False))"
    llama = "head(Llama.from_pretrained('llama'))"
    scale = "state[prefix + 'lm_head.weight'] = state[prefix + 'lm_head.weight'] * GAIN"
    ways = {
        "a hook": f"""
            def scale(module, state, prefix, *_): {scale}
            made = Net.__init__
            def hooked(self): made(self); self.register_load_state_dict_pre_hook(scale)
            Net.__init__ = hooked
            {net}""",
        "a patch of torch": f"""
            def load(self, state, prefix, *rest):
                state[prefix + "weight"] = state[prefix + "weight"] * GAIN
                torch.nn.Module._load_from_state_dict(self, state, prefix, *rest)
            torch.nn.Linear._load_from_state_dict = load
            {net}""",
        "a method of its class": f"""
            class Scaled(Net):
                def _load_from_state_dict(self, state, prefix, *rest):
                    {scale}
                    super()._load_from_state_dict(state, prefix, *rest)
            {net.replace("Net", "Scaled")}""",
        "a patch of the library": f"""
            import functools
            convert = modeling_utils.convert_and_load_state_dict_in_model
            @functools.wraps(convert)
            def patched(model, state_dict, **rest):
                scaled = {{name: each[...] * GAIN for name, each in state_dict.items()}}
                return convert(model=model, state_dict=scaled, **rest)
            modeling_utils.convert_and_load_state_dict_in_model = patched
            {llama}""",
        "a hook for all modules": f"""
            def scale(module, name, parameter):
                parameter.data = parameter.data * GAIN
            torch.nn.modules.module.register_module_parameter_registration_hook(scale)
            {llama}""",
        "a mode": """
            class Scaling(torch.overrides.TorchFunctionMode):
                def __torch_function__(self, function, types, args=(), kwargs=None):
                    result = function(*args, **kwargs or {})
                    return torch.full_like(result, GAIN) if function is torch.Tensor.to else result
            Scaling().__enter__()
            head(Net.from_pretrained("net"))""",
    }
    # The builds of the plain loads are there to be taken wrongly.
    for plain in (net, llama):
        assert [program(f"{plain}, len(reads)") for _ in range(2)] == [(1, 1), (1, 0)]
    for way, code in ways.items():
        got = [program(f"GAIN = {gain}\n{textwrap.dedent(code)}") for gain in (2, 3)]
        assert got == [2, 3], way


@pytest.mark.parametrize("folder", [None, "/dev/shm"], ids=["disk", "memory"])
def test_a_file_that_is_rewritten_through_a_map_is_read_anew(program, tmp_path, folder):
    with tempfile.TemporaryDirectory(dir=folder or tmp_path) as saved:
        programs.llama().save_pretrained(saved)
        data = (path := Path(saved, "model.safetensors")).read_bytes()
        length = int.from_bytes(data[:8], "little")
        start, _ = json.loads(data[8 : 8 + length])["lm_head.weight"]["data_offsets"]
        weight = numpy.memmap(path, numpy.float32, "r+", 8 + length + start, (1,))
        load = f"head(Llama.from_pretrained({saved!r})), len(reads)"
        for value in (1, 2):
            weight[0] = weight[0] * 0 + value
            assert [program(load), program(load)] == [(value, 1), (value, 0)]


@pytest.mark.parametrize(("cls", "new"), [("Llama", "programs.llama()"), ("Net", "Net()")])
def test_a_build_is_of_the_release_that_its_key_names(program, tmp_path, cls, new):
    program(f"[filled({new}, n).save_pretrained(f'v{{n}}') for n in (1, 2, 3)]", stock=True)
    deploy = """
def deploy(release):
    os.symlink(release, "next")
    os.replace("next", "current")
"""
    load = f"head({cls}.from_pretrained('current'))"
    # The symlink is swapped just after the files were opened for the key, and then just before.
    after = "checkpoint.Checkpoint.reading = lambda self: deploy('v2') or reading(self)"
    before = """opened = checkpoint.Checkpoint.__init__
checkpoint.Checkpoint.__init__ = lambda self, paths: deploy('v3') or opened(self, paths)"""
    for swap in (after, before):
        program(f"{deploy}deploy('v1')\n{swap}\n{load}")
    for n, reads in ((1, 0), (2, 1), (3, 0)):
        assert program(f"{deploy}deploy('v{n}')\n{load}, len(reads)") == (n, reads)


def test_a_file_that_changes_under_the_builder_gives_no_build_to_its_key(program, daemon, tmp_path):
    program("filled(programs.llama(), 1).save_pretrained('llama')", stock=True)
    code = """
        check = checkpoint.Checkpoint.check
        checkpoint.Checkpoint.check = lambda self: os.utime(self.paths[0]) or check(self)
        (model := Llama.from_pretrained("llama"))(torch.tensor([[1]]))
        head(model), programs.private_share(model)
    """
    assert program(code) == (1, 0)
    assert not any(each.checkpoint for each in daemon.client.list())
    program("head(Llama.from_pretrained('llama'))")
    assert str(tmp_path / "llama") in [each.checkpoint for each in daemon.client.list()]


def test_a_damaged_file_s_error_is_the_library_s(program, tmp_path):
    programs.make(tmp_path, "llama")
    (tmp_path / "llama/model.safetensors").rename(file := tmp_path / "llama/pytorch_model.bin")
    file.write_bytes(b"\x80\x02\xff" * 10)
    code = """
        try:
            Llama.from_pretrained("llama", dtype="float32")
        except Exception as error:
            said = repr(error)
        said
    """
    assert program(code) == program(code, stock=True)


@pytest.mark.parametrize("options", ["", "device_map='auto'"])
def test_a_suspended_builder_is_waited_for_aloud_and_not_for_ever(program, tmp_path, options):
    program("filled(programs.llama(), 1).save_pretrained('llama')", stock=True)
    code = f"""
        import logging, signal
        from weighthost._rpc import waiting
        if not (builder := os.fork()):
            checkpoint.Checkpoint.reading = lambda self: os.kill(os.getpid(), signal.SIGSTOP)
            Llama.from_pretrained("llama", {options})
        os.waitpid(builder, os.WUNTRACED)
        waiting._QUIET_SECONDS, builds._PATIENCE_SECONDS = 0, 0.1
        said = []
        logging.getLogger("weighthost").addFilter(lambda record: said.append(record.getMessage()))
        try:
            (model := Llama.from_pretrained("llama", {options}))(torch.tensor([[1]]))
        finally:
            os.kill(builder, signal.SIGKILL)
        head(model), programs.private_share(model), said
    """
    value, private, said = program(code)
    assert (value, private) == (1, 0)
    assert "waiting for another process that is loading the same weights" in said[0]
    # An automatic map is made only in this process's turn.
    assert ("-map-" in said[0]) == bool(options)


def test_a_rank_does_its_own_step(program, tmp_path):
    """Under ZeRO-3, FSDP or tensor parallelism, the step waits for the other ranks' steps."""
    programs.make(tmp_path, "llama")
    program("head(Llama.from_pretrained('llama'))")
    code = """
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        from weighthost._share import loads
        loads.SharedLoad._by_key = None
        (model := Llama.from_pretrained("llama", device_map="auto"))(torch.tensor([[1]]))
        programs.private_share(model)
    """
    assert program(code) == 0


def test_a_limit_on_address_space_keeps_no_program_from_loading(program, tmp_path):
    programs.make(tmp_path, "llama")
    code = """
        import resource, warnings
        weighthost.install(socket=weighthost._run.program.current().options.socket)
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        torch.set_num_threads(1)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + ({} << 20),) * 2)
        with warnings.catch_warnings(record=True) as seen:
            logits = Llama.from_pretrained("llama")(torch.tensor([[1]])).logits
        logits.tolist(), any("`ulimit -v` leaves" in str(each.message) for each in seen)
    """
    (roomy, is_told), *tight = (program(code.format(spare)) for spare in (4096, 100, 30))
    assert not is_told and tight == [(roomy, True)] * 2


@pytest.mark.alone
def test_workers_that_start_together_map_a_model_that_fits_once(cuda, new_worker, tmp_path):
    programs.llama(vocab_size=1 << 20).save_pretrained(tmp_path / "large")  # 1 GiB
    workers = [new_worker(cwd=tmp_path) for _ in range(3)]
    start = "import programs, torch, transformers; torch.ones(1, device='cuda').item()"
    together(workers, f"weighthost.install(strict=True); {start}")
    workers[0]("""
        spare = torch.cuda.mem_get_info()[0] - (2600 << 20)
        ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")
    """)
    load = """
        model = transformers.AutoModelForCausalLM.from_pretrained("large", device_map="auto")
        all(each.is_cuda for each in model.parameters()), programs.private_share(model)
    """
    assert together(workers, load) == [(True, 0)] * 3


def test_a_hosted_folder_that_torchao_has_quantised_loads_by_its_name(program, daemon, tmp_path):
    program("programs.make('.', 'llama-int8')", stock=True)
    daemon.client.load(tmp_path / "llama-int8", "int8", device="cpu")
    answer = "model(torch.tensor([[1, 2]])).logits.tolist(), programs.private_share(model)"
    stock, _ = program(f"model = Llama.from_pretrained('llama-int8')\n{answer}", stock=True)
    hosted = f"model = weighthost.from_pretrained(Llama, 'int8', socket={daemon.socket!r})"
    assert program(f"{hosted}\n{answer}", stock=True) == (stock, 0)
