"""`weightctl run` and `install`: the command, and what happens where sharing cannot."""

import contextlib
import os
import signal
import sys
import textwrap

import pytest
import torch

import programs
import weighthost
from processes import TESTS, Worker, WorkerError, assert_fails, weightctl

LOADS = """
import torch, programs
def load():
    module = programs.net()
    module.load_state_dict(torch.load("net.pt"))
    module(torch.tensor([1]))
    return module
"""


def python(code, *options, environment=None, **more):
    environment = os.environ | (environment or {})
    path = os.pathsep.join(filter(None, (environment.get("PYTHONPATH"), str(TESTS))))
    environment["PYTHONPATH"] = path
    return weightctl("run", *options, "--", sys.executable, "-c", code, env=environment, **more)


def test_the_command_runs_as_it_is():
    done = weightctl("run", "sh", "-c", 'cat; echo "$0" >&2; exit 7', "--strict", input="hello")
    assert (done.returncode, done.stdout, done.stderr) == (7, "hello", "--strict\n")
    assert weightctl("run", "--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    assert_fails(missing := weightctl("run", "--", "no-such-command"), "cannot run")
    assert missing.returncode == 127
    assert_fails(weightctl("run"), "COMMAND")
    assert_fails(weightctl("run", "--sleep-after", "0", "true"), "above 0")


def test_a_program_without_torch_imports_nothing_and_keeps_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("greeting = 'theirs'")
    code = "import sys, sitecustomize as s; print(s.greeting, 'weighthost' in sys.modules)"
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    done = python(code, environment={"PYTHONPATH": path})
    assert (done.stdout, done.stderr) == ("theirs False\n", "")


def test_spawned_and_forked_workers_take_part(daemon, tmp_path):
    programs.make(tmp_path, "net.pt")
    (tmp_path / "app.py").write_text(f"""{LOADS}
def report():
    print(programs.private_share(load()), flush=True)
""")
    code = """
import multiprocessing, app
for method in ("spawn", "fork"):
    (worker := multiprocessing.get_context(method).Process(target=app.report)).start()
    worker.join()
"""
    done = python(code, "--strict", "--socket", daemon.socket, cwd=tmp_path)
    assert done.stdout.split() == ["0.0", "0.0"], done.stderr
    assert daemon.log.count("was published") == 1


@pytest.fixture(scope="module")
def parent():
    with contextlib.closing(Worker("/nonexistent", **programs.WITH_LIBRARIES)) as worker:
        worker("import programs; from transformers import AutoModelForCausalLM, LlamaForCausalLM")
        yield worker


@pytest.fixture
def program(parent, daemon, tmp_path):
    """Run code under `install`, in the test's folder."""

    def run(code, **given):
        options = {"socket": daemon.socket, "strict": True} | given
        start = f"""{LOADS}
import os, warnings, weighthost, transformers
from transformers import AutoModelForCausalLM as Auto
os.chdir({str(tmp_path)!r})
ids = torch.tensor([[5, 6, 7]])
weighthost.install(**{options!r})
"""
        return parent(f"programs.forked({start + textwrap.dedent(code)!r})")

    return run


def test_the_children_of_a_program_that_installs_take_part(program, daemon, tmp_path):
    child = "import torch; print(torch.nn.Module.to.__code__.co_filename)"
    code = f"subprocess.check_output([sys.executable, '-c', {child!r}], text=True)"
    assert "weighthost" in program(f"import subprocess, sys\n{code}")


def test_a_library_that_the_program_has_blocked_is_ignored(new_worker, daemon, tmp_path):
    programs.make(tmp_path, "net.pt")
    worker = new_worker(cwd=tmp_path)
    worker("import sys; sys.modules['torchao'] = None; weighthost.install(strict=True)")
    assert worker(f"{LOADS}\nprograms.private_share(load())") == 0


def test_with_no_daemon_a_program_runs_with_one_warning(program, tmp_path):
    programs.make(tmp_path, "net.pt", "llama")
    code = """
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            load().half()
            logits = Auto.from_pretrained("llama").bfloat16()(ids).logits
        [*logits.shape], [str(each.message) for each in seen if "weighthost" in str(each.message)]
    """
    shape, (warning,) = program(code, socket="/tmp/wh-none.sock", strict=False)
    assert shape == [1, 3, 64] and "no daemon is listening" in warning
    with pytest.raises(WorkerError, match="DaemonUnavailableError"):
        program(code, socket="/tmp/wh-none.sock")


def test_the_key_covers_the_files_the_options_and_what_was_written(program, daemon, tmp_path):
    def head(code):
        return program(f"{code}\nmodel.lm_head.weight[0, :4].tolist(), str(model.dtype)")

    load = "model = Auto.from_pretrained('llama')"
    for seed in range(2):
        torch.manual_seed(seed)
        (saved := programs.llama()).save_pretrained(tmp_path / "llama")
        row = saved.lm_head.weight[0, :4].detach()
        assert head(load) == (row.tolist(), "torch.float32")
    assert head(load.replace(")", ", dtype='bfloat16')")) == (
        row.bfloat16().tolist(),
        "torch.bfloat16",
    )
    assert head(f"{load}.half()") == (row.half().tolist(), "torch.float16")
    unseen = f"{load}; model.lm_head.weight.detach().zero_(); model.half()"
    assert head(unseen) == ([0] * 4, "torch.float16")


def test_a_new_head_is_each_process_s_own(program, tmp_path):
    programs.make(tmp_path, "llama")
    code = """
        torch.manual_seed({})
        cls = transformers.AutoModelForSequenceClassification
        model, report = cls.from_pretrained("llama", output_loading_info=True)
        model.score.weight[0, :4].tolist(), [*report["missing_keys"]], programs.private_share(model)
    """
    first, second = (program(code.format(seed)) for seed in range(2))
    assert first[0] != second[0] and first[1] == second[1] == ["score.weight"]
    assert second[2] < 0.05


def test_on_the_way_to_a_gpu_the_cpu_hosts_nothing_before_a_call(program, daemon, tmp_path):
    programs.make(tmp_path, "llama", "net.pt")
    staging = "from weighthost._share import loads; loads.is_staging = lambda: True\n"
    count = f"len(weighthost.Client({daemon.socket!r}).list())"
    assert program(f"{staging}model = Auto.from_pretrained('llama')\n{count}") == 0
    converted = f"""{staging}
model = Auto.from_pretrained('llama').half()
programs.private_share(model), {count}"""
    assert program(converted) == program(converted) == (0, 1)
    code = f"""{staging}
module = programs.net()
module.load_state_dict(torch.load("net.pt"))
before = programs.private_share(module)
module(ids)
before, programs.private_share(module)"""
    assert program(code) == (1, 0)


def test_what_the_program_holds_of_a_module_stays_joined_to_it(program, tmp_path):
    programs.make(tmp_path, "net.pt")
    code = """
        module = programs.net()
        held = module.state_dict()
        module.load_state_dict(torch.load("net.pt"))
        module(ids)
        own = programs.private_share(module)
        [each.zero_() for each in held.values()]
        own, bool(module(ids).any())
    """
    assert program(code) == (0, False)
    code = "module = programs.net().share_memory(); module.load_state_dict(torch.load('net.pt'))"
    with pytest.raises(WorkerError, match="share_memory"):
        program(f"{code}; module(ids)")


def test_an_assigned_checkpoint_is_shared_at_once(program, tmp_path):
    programs.make(tmp_path, "net.pt")
    code = """
        (module := programs.net()).load_state_dict(state := torch.load("net.pt"), assign=True)
        programs.private_share(module)
    """
    assert program(code) == 0


UNUSUAL = """
nn = torch.nn

def holding(*tensors):
    module = nn.Linear(4, 4)
    module.further = nn.ParameterList(nn.Parameter(each, requires_grad=False) for each in tensors)
    return module

def overlapping():
    whole = torch.randn(8, 8)
    return holding(whole[1:3], whole.t(), whole[0].expand(3, 8))

MODULES = [
    lambda: nn.Sequential(nn.Linear(4, 4), nn.LazyBatchNorm1d(), nn.LazyLinear(2)),
    lambda: holding(torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()),
    lambda: holding(torch.ones(0), torch.tensor(1.0), torch.ones(3, dtype=torch.bool)),
    lambda: holding(torch.ones(3, dtype=torch.complex64), torch.ones(1, dtype=torch.int8)),
    overlapping,
    lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
    lambda: torch.jit.script(nn.Linear(4, 4)),
    lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
    nn.ReLU,
]

def answers():
    for make in MODULES:
        torch.manual_seed(0)
        module = make()
        module.load_state_dict((module if make is overlapping else make()).state_dict())
        x = torch.randn(3, 4, dtype=torch.float64)
        module.to(device="cpu", non_blocking=True).double()
        yield [module(x).tolist() for _ in range(2)]
        module.to("meta") if make is overlapping else module.cpu()
"""


def test_unusual_modules_answer_as_without_weighthost(parent, program, daemon):
    code = f"{UNUSUAL}\n[*answers()]"
    any_size = "from weighthost._run import weights; weights.TINY_BYTES = 1\n"
    stock = parent(f"programs.forked({'import torch' + code!r})")
    assert program(any_size + code, strict=False) == stock
    assert daemon.log.count("was published") >= 16


def test_follow_updates_an_unchanged_program(program, daemon, tmp_path):
    programs.make(tmp_path, "llama")
    daemon.client.load(tmp_path / "llama", device="cpu")
    weighthost.publish("llama", programs.llama(), socket=daemon.socket)
    code = f"""
        import processes
        model, trainer = Auto.from_pretrained("llama"), programs.llama()
        weighthost.publish("llama", trainer, socket={daemon.socket!r})
        processes.eventually(lambda: torch.equal(model(ids).logits, trainer(ids).logits))
    """
    assert program(code, follow=True)
    programs.make(tmp_path, "mixtral")
    with pytest.raises(WorkerError, match="no name to follow"):
        program("Auto.from_pretrained('mixtral')", follow=True)


def test_a_new_follower_gets_the_hosted_configuration_with_its_own_options(
    program, daemon, tmp_path
):
    programs.make(tmp_path, "llama")
    daemon.client.load(tmp_path / "llama", device="cpu")
    (newer := programs.llama()).config.hidden_act = "relu"
    newer.save_pretrained(tmp_path / "newer")
    daemon.client.load(tmp_path / "newer", "llama")
    code = """
        model = Auto.from_pretrained({!r}, rms_norm_eps=0.5)
        model.config.hidden_act, model.config.rms_norm_eps, model(ids).logits.tolist()
    """
    followed = program(code.format("llama"), follow=True)
    assert followed[:2] == ("relu", 0.5) and followed == program(code.format("newer"))


def test_a_follower_with_quantised_layers_stays_whole(program, daemon, tmp_path):
    programs.make(tmp_path, "llama")
    daemon.client.load(tmp_path / "llama", device="cpu")
    code = f"""
        model = Auto.from_pretrained("llama")
        torch.ao.quantization.quantize_dynamic(model, {{torch.nn.Linear}}, inplace=True)
        before = model(ids).logits
        weighthost.publish("llama", programs.llama(), socket={daemon.socket!r})
        with warnings.catch_warnings(record=True) as seen:
            after = model(ids).logits
        torch.equal(before, after), str([str(each.message) for each in seen])
    """
    is_same, said = program(code, follow=True, strict=False)
    assert is_same and "may be made from its weights" in said


def test_a_follower_stays_with_layers_that_no_update_reaches(program, daemon, tmp_path):
    programs.make(tmp_path, "llama")
    daemon.client.load(tmp_path / "llama", device="cpu")
    code = f"""
        model = Auto.from_pretrained("llama")
        model.folded = torch.nn.Linear(2, 2)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            weighthost.publish("llama", programs.llama(), socket={daemon.socket!r})
            model(ids), model(ids)
        [str(each.message) for each in seen if each.category is weighthost.UpdateWarning]
    """
    (warning,) = program(code, follow=True)
    assert "stays at version 1" in warning and "has got folded.bias, folded.weight" in warning


def test_another_worker_builds_if_the_builder_dies(program, daemon, tmp_path):
    programs.make(tmp_path, "llama")
    code = """
        import time
        from weighthost._share.checkpoint import Checkpoint
        reading, writing = os.pipe()
        if not os.fork():
            def die(*_, **__):
                os.write(writing, b"building")
                time.sleep(0.5)
                os._exit(1)
            Checkpoint.reading = die
            Auto.from_pretrained("llama")
        os.read(reading, 1)
        programs.private_share(Auto.from_pretrained("llama"))
    """
    assert program(code) == 0 and daemon.log.count("was published") == 1


def test_a_further_worker_s_peak(program, tmp_path):
    programs.llama(vocab_size=1 << 17).save_pretrained(tmp_path / "large")
    programs.make(tmp_path, "llama")
    code = """
        import resource
        Auto.from_pretrained("llama", dtype="bfloat16")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        model = Auto.from_pretrained("large", dtype="bfloat16")
        rise = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        1024 * rise / sum(each.nbytes for each in model.parameters())
    """
    assert program(code) > 0.5 and program(code) < 0.05
