"""Under `--follow`, a program that has loaded its own files moves to the current version."""

import contextlib
import shutil
import signal

import psutil
import pytest
import safetensors.torch
import torch
import transformers

import programs
import stock
import weighthost
from followers import Twice, shows_as_behind, start_following
from processes import eventually
from weighthost._run.joining import checksum, checksums

SETUP = """
import copy, gc, safetensors.torch
weighthost._model.idle.QUIET_SECONDS = 0.05
"""


@pytest.fixture
def start(new_worker, tmp_path):
    return lambda code, **options: start_following(new_worker, tmp_path, SETUP + code, **options)


def publish(daemon, value, device="cpu", **options):
    weighthost.publish("net", Twice(value).to(device), socket=daemon.socket, **options)


def test_load_state_dict_follows_the_file_s_name(daemon, start, tmp_path, device):
    torch.save({"step": 1, "state_dict": Twice(1).state_dict()}, tmp_path / "net.pt")
    daemon.client.load(tmp_path / "net.pt", device=device)
    load = f"net.load_state_dict(torch.load('net.pt')['state_dict']); net.to({device!r})"
    # With the guard that a GPU has, a write that it misses would be fatal.
    guard = "import guarded; guarded.turn_on()" if device == "cpu" else "pass"
    early = start(f"{guard}; weight = net.encoder.weight; {load}")
    assert early("ask()") == [1]
    publish(daemon, 2, device)
    assert daemon.ctl("ps", "--json").stdout.count("not given") == 0
    assert early("ask(), weight is net.encoder.weight, weight.requires_grad") == ([2], True, True)
    assigns = f"state = torch.load('net.pt', {device!r})['state_dict']\n"
    assert start(f"{assigns}net.load_state_dict(state, assign=True)")("ask()") == [2]
    # This one is never called, and has other names for the tensors.
    idle = start(f"""
net = torch.nn.ModuleDict({{"body": net}})
state = torch.load("net.pt")["state_dict"]
net.load_state_dict({{f"body.{{key}}": each for key, each in state.items()}})
net.to({device!r})
""")
    eventually(lambda: idle.pid in daemon.pids("net"))
    publish(daemon, 3, device, stage=True)
    daemon.client.promote("net", wait=True, timeout=30)
    assert idle("net.body.decoder.weight.item()") == 3
    assert early("ask(), weight.detach().mul_(2).item(), ask()") == ([3], 6, [3, 6])


def test_a_worker_that_starts_while_its_name_is_recovering_joins(daemon, start, tmp_path):
    torch.save(Twice(1).state_dict(), tmp_path / "net.pt")
    daemon.client.load(tmp_path / "net.pt", device="cpu")
    publish(daemon, 2)
    holder = start("model = weighthost.attach('net')")
    holder.process.send_signal(signal.SIGSTOP)
    daemon.kill().start()
    assert daemon.states() == {"net@2": "recovering"}
    worker = start("net.load_state_dict(torch.load('net.pt'))")
    holder.process.send_signal(signal.SIGCONT)
    eventually(lambda: worker("ask()") == [2])


CHANGES = [
    (
        "net.encoder.weight.data = net.decoder.weight.data = state['encoder.weight']",
        "not given",
        [1],
    ),
    ("net.load_state_dict(state); net = copy.deepcopy(net)", "a copy of the module", [1]),
    ("state['encoder.weight'] *= 5; net.load_state_dict(state)", "changed encoder", [1, 5]),
    ("net.load_state_dict(state); net.decoder.weight.data *= 5", "changed decoder", [1, 5]),
    ("net.load_state_dict(state); net.unit = net.encoder.weight / 2", "has got unit", [1]),
    ("net.load_state_dict(state); view = net.encoder.weight[0]", "views", [1]),
    (
        "net.load_state_dict(state); kept = torch.jit.freeze(torch.jit.script(net.eval()))\n"
        "net = followers.Twice(1); gc.collect()",
        "a copy of the module",
        [1],
    ),
    (
        "net.load_state_dict(state); kept = torch.export.export(net, (x,)).module()\n"
        "net = followers.Twice(1); gc.collect()",
        "a copy of the module",
        [1],
    ),
    ("net.load_state_dict(state); net.half()", "float32 hosted", [1]),
]


def test_a_program_that_changes_what_it_loads_shows_as_behind(daemon, start, tmp_path):
    safetensors.torch.save_file(Twice(1).state_dict(), tmp_path / "net.safetensors")
    daemon.client.load(tmp_path / "net.safetensors", device="cpu")
    publish(daemon, 2)
    worker = start("weighthost._model.idle.QUIET_SECONDS = 600")
    for change, reason, answer in CHANGES:
        worker("net = kept = view = None; gc.collect()")
        eventually(lambda: "a copy of the module" not in str(daemon.client.ps()))
        worker("net, state = followers.Twice(), safetensors.torch.load_file('net.safetensors')")
        assert worker(f"{change}; ask()") == answer
        shows_as_behind(daemon, reason)
    with pytest.raises(weighthost.WaitTimeoutError, match=reason):
        daemon.client.promote("net@2", wait=True, timeout=0.1)


def test_news_from_the_daemon_leaves_the_reason_for_being_behind(daemon, start, tmp_path):
    torch.save(Twice(1).state_dict(), tmp_path / "net.pt")
    daemon.client.load(tmp_path / "net.pt", device="cpu")
    publish(daemon, 2)
    worker = start("""
weighthost._model.idle.QUIET_SECONDS = 600
net.load_state_dict(torch.load("net.pt"))
view = net.encoder.weight[0]
""")
    assert worker("ask()") == [1]
    shows_as_behind(daemon, "views")
    worker("[each.look() for each in weighthost._run.latecomers.waiting]")
    worker("weighthost._rpc.presence.report(0, 'marker', behind='sent later')")
    shows_as_behind(daemon, "sent later")
    assert "views" in daemon.ctl("ps", "--json").stdout


def test_tensors_that_are_copied_by_hand_show_as_behind(daemon, start, tmp_path):
    safetensors.torch.save_file(Twice(1).state_dict(), tmp_path / "net.safetensors")
    daemon.client.load(tmp_path / "net.safetensors", device="cpu")
    publish(daemon, 2)
    worker = start("""
with safetensors.safe_open("net.safetensors", "pt") as file:
    for name, parameter in net.named_parameters():
        parameter.data.copy_(file.get_tensor(name))
""")
    assert worker("ask()") == [1]
    shows_as_behind(daemon, "has not given it to load_state_dict")
    with pytest.raises(weighthost.WaitTimeoutError, match="has not given it"):
        daemon.client.promote("net@2", wait=True, timeout=0.1)


def test_a_checkpoint_that_is_a_tuple_shows_as_behind(daemon, start, tmp_path):
    torch.save((Twice(1).state_dict(), 7), tmp_path / "net.pt")
    daemon.client.load(tmp_path / "net.pt", device="cpu")
    publish(daemon, 2)
    worker = start("state, epoch = torch.load('net.pt'); net.load_state_dict(state)")
    assert worker("ask()") == [1]
    shows_as_behind(daemon, "only weights in dicts can follow")


def test_a_checksum_shows_rows_that_a_program_has_put_in_another_order(device):
    weight = torch.randn(128, 64)
    interleaved = weight.view(2, 2, 32, 64).transpose(1, 2).reshape(128, 64)
    assert checksum(weight) == checksum(weight.to(device, copy=True)) != checksum(interleaved)
    assert len({checksum(weight.flatten()[1:size]) for size in (1, 2, 8, 5000)}) == 4
    large = torch.randn(5 << 20, device=device)
    assert checksum(large.half().cpu()) in checksums(large)
    assert checksum(large.roll(1).half()) not in checksums(large)


def test_a_module_that_a_graph_may_read_does_not_join(daemon, start, tmp_path, cuda):
    torch.save(Twice(1).state_dict(), tmp_path / "net.pt")
    daemon.client.load(tmp_path / "net.pt", device="cuda")
    publish(daemon, 2, "cuda")
    worker = start("""
weighthost._model.idle.QUIET_SECONDS = 600
net.load_state_dict(torch.load("net.pt"))
net.cuda()
with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    doubled = net.encoder.weight * 2
""")
    assert worker("ask(), graph.replay(), doubled.item()") == ([1], None, 2)
    shows_as_behind(daemon, "CUDA graphs")


@pytest.mark.slow
def test_workers_that_start_while_the_daemon_is_away_join(daemon, start, tmp_path):
    torch.save(Twice(1).state_dict(), tmp_path / "net.pt")
    torch.save(Twice(2).state_dict(), tmp_path / "next.pt")
    programs.make(tmp_path, "llama")
    (newer := programs.llama()).generation_config.max_new_tokens = 3
    newer.save_pretrained(tmp_path / "newer")
    for name, *sources in (("net", "net.pt", "next.pt"), ("lm", "llama", "newer")):
        for source in sources:
            daemon.client.load(tmp_path / source, name, device="cpu")
    daemon.stop()
    worker = start(
        """
import transformers
net.load_state_dict(torch.load("net.pt"))
lm = transformers.AutoModelForCausalLM.from_pretrained("llama")
logits = lambda: lm(torch.tensor([[1, 2]])).logits.tolist()
""",
        **programs.WITH_LIBRARIES,
    )
    assert worker("ask()") == [1]
    before = worker("logits()")
    daemon.start()
    eventually(lambda: daemon.pids("net") == daemon.pids("lm") == [worker.pid])
    assert worker("logits()") != before
    assert worker("ask(), lm.generation_config.max_new_tokens") == ([2], 3)
    ids = torch.tensor([[1, 2]])
    for _ in range(2):
        torch.testing.assert_close(torch.tensor(worker("logits()")), newer(ids).logits)
        weighthost.publish("lm", newer := programs.llama(), socket=daemon.socket)


def test_a_call_does_not_share_the_old_weights_while_they_join(daemon, start, tmp_path):
    for name, value in (("net.pt", 1.0), ("next.pt", 2.0)):
        torch.save({"weight": torch.full((256, 256), value)}, tmp_path / name)
        daemon.client.load(tmp_path / name, "net", device="cpu")
    daemon.stop()
    worker = start("""
import threading, time
from weighthost._run import joining
from weighthost._share import content
net, is_joining = torch.nn.Linear(256, 256, bias=False), threading.Event()
net.load_state_dict(torch.load("net.pt"))
ask = lambda: net(torch.ones(256))[0].item() / 256
ask()
follow, share = joining._follow, content.share_slots
joining._follow = lambda *given: is_joining.set() or time.sleep(0.3) or follow(*given)
content.share_slots = lambda *given: time.sleep(1) or share(*given)
""")
    daemon.start()
    assert worker("is_joining.wait(30), ask(), ask()") == (True, 2, 2)
    weighthost.publish("net", {"weight": torch.full((256, 256), 3.0)}, socket=daemon.socket)
    assert worker("ask()") == 3


def test_a_followed_model_knows_its_path_and_keeps_to_its_tokenizer(daemon, start, tmp_path):
    programs.make(tmp_path, "bert")
    daemon.client.load(tmp_path / "bert", "encoder", device="cpu")
    load = "model = transformers.AutoModel.from_pretrained('./bert')"
    worker = start(f"import transformers; {load}", **programs.WITH_LIBRARIES)
    assert worker("model.name_or_path, model.config.name_or_path") == ("./bert", "./bert")
    assert daemon.pids("encoder") == [worker.pid]

    transformers.AutoModel.from_pretrained(tmp_path / "bert").save_pretrained(tmp_path / "other")
    (tmp_path / "other/vocab.txt").write_text("\n".join(reversed(programs.WORDS)))
    daemon.client.load(tmp_path / "other", "encoder")
    worker("said = []; warnings.simplefilter('always')")
    worker("warnings.showwarning = lambda message, *_: said.append(str(message))")
    worker(load)
    assert "has another vocab.txt" in str(worker("said"))
    shows_as_behind(daemon, "what has changed in tokenizer.json, tokenizer_config.json, vocab.txt")


@pytest.mark.slow
def test_a_package_that_is_loaded_while_the_daemon_is_away_joins(daemon, start, package, device):
    daemon.client.load(first := package("relu", device), "net")
    daemon.client.load(second := package("tanh", device), "net")
    daemon.stop()
    worker = start(f"import stock; model = torch._inductor.aoti_load_package({str(first)!r})")
    ask = f"stock.answers(model, 'relu', {device!r})"
    assert worker(ask) == stock.expected(first, "relu", device)
    daemon.start()
    eventually(lambda: daemon.pids("net") == [worker.pid])
    assert worker(ask) == stock.expected(second, "relu", device)


def test_a_stuck_loader_is_waited_for_aloud_and_not_for_ever(daemon, new_worker, package):
    daemon.client.load(package("tanh", "cpu"), "other")
    (loader,) = eventually(lambda: not daemon.children() and daemon.idle_loaders())
    path, worker = package("relu", "cpu"), new_worker()
    loader.suspend()
    try:
        said = worker(f"""
            import logging, stock, torch, warnings
            from weighthost._rpc import waiting
            weighthost.install()
            waiting._QUIET_SECONDS, waiting.STALL_SECONDS, said = 0, 0.5, []
            logging.getLogger("weighthost").addFilter(lambda record: said.append(record.msg))
            with warnings.catch_warnings(record=True) as seen:
                model = torch._inductor.aoti_load_package({str(path)!r})
            said + [str(each.message) for each in seen if "weighthost:" in str(each.message)]
        """)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            loader.resume()
    assert [f"waiting for the daemon to load {path}" in each for each in said] == [True, True]
    assert worker("stock.answers(model, 'relu', 'cpu')") == stock.expected(path, "relu", "cpu")


def test_a_worker_that_starts_before_its_file_is_hosted_joins(daemon, start, tmp_path):
    for name, value in (("net.pt", 1.0), ("next.pt", 2.0)):
        torch.save({"weight": torch.full((256, 256), value)}, tmp_path / name)
    worker = start("""
net = torch.nn.Linear(256, 256, bias=False)
net.load_state_dict(torch.load("net.pt"))
""")
    # Until then it shares as without `--follow`, also before a call.
    assert [each.transient for each in daemon.client.list()] == [True]
    assert worker(ask := "net(torch.ones(256))[0].item() / 256") == 1
    worker("weighthost._rpc.presence._registration._step()")  # It would within a moment.
    worker.process.send_signal(signal.SIGSTOP)
    daemon.client.load(tmp_path / "net.pt", device="cpu")
    daemon.client.load(tmp_path / "next.pt", "net", stage=True)
    with pytest.raises(weighthost.WaitTimeoutError, match="has not yet noticed"):
        daemon.client.promote("net", wait=True, timeout=0)
    shows_as_behind(daemon, "has not yet noticed")
    worker.process.send_signal(signal.SIGCONT)
    daemon.client.promote("net@2", wait=True, timeout=30)
    assert worker(ask) == 2


def test_a_program_that_reads_many_files_awaits_only_the_latest(daemon, start, tmp_path):
    for number in range(30):
        torch.save(Twice(number).state_dict(), tmp_path / f"{number}.pt")
    worker = start("states = [torch.load(f'{number}.pt') for number in range(30)]")
    awaited = worker("weighthost._rpc.presence._awaited_sources()")
    assert sorted(awaited) == [str(tmp_path / f"{number}.pt") for number in range(22, 30)]
    daemon.client.load(tmp_path / "29.pt", "last", device="cpu")
    shows_as_behind(daemon, "has not given it to load_state_dict")
    daemon.client.load(tmp_path / "1.pt", "net", device="cpu")
    publish(daemon, 50)
    assert worker("net.load_state_dict(states[1]); ask()") == [50]


@pytest.mark.parametrize(("hosted", "opened"), [("link.pt", "net.pt"), ("net.pt", "link.pt")])
def test_a_symbolic_link_means_its_target(daemon, start, tmp_path, hosted, opened):
    torch.save(Twice(1).state_dict(), tmp_path / "net.pt")
    (tmp_path / "link.pt").symlink_to("net.pt")
    daemon.client.load(tmp_path / hosted, "net", device="cpu")
    publish(daemon, 2)
    assert start(f"net.load_state_dict(torch.load({opened!r}))")("ask()") == [2]


LM = """
import transformers
ids = torch.tensor([[1, 2]])
load = lambda: transformers.AutoModelForCausalLM.from_pretrained("llama")
"""


def assert_answers_as(worker, model):
    logits = torch.tensor(worker("lm(ids).logits.tolist()"))
    torch.testing.assert_close(logits, model(torch.tensor([[1, 2]])).logits)


def test_from_pretrained_joins_a_name_that_comes_later_or_was_lost(daemon, start, tmp_path):
    programs.make(tmp_path, "llama")
    worker = start(f"{LM}lm = load(); lm(ids)", **programs.WITH_LIBRARIES)
    daemon.client.load(tmp_path / "llama", "lm", device="cpu")
    weighthost.publish("lm", newer := programs.llama(), socket=daemon.socket)
    eventually(lambda: daemon.pids("lm") == [worker.pid])
    assert_answers_as(worker, newer)

    worker.close()
    weighthost.publish("lm", programs.llama(), socket=daemon.socket)
    daemon.kill()
    shutil.rmtree(f"{daemon.socket}.state/saved", ignore_errors=True)
    daemon.start()
    worker = start(f"{LM}lm = load(); lm(ids)", **programs.WITH_LIBRARIES)
    shows_as_behind(daemon, "lm is lost")
    (newer := programs.llama()).save_pretrained(tmp_path / "newer")
    daemon.client.load(tmp_path / "newer", "lm", device="cpu")
    eventually(lambda: daemon.pids("lm") == [worker.pid])
    assert_answers_as(worker, newer)


def test_a_worker_takes_no_version_whose_weights_it_would_make_up(daemon, start, tmp_path):
    (own := programs.llama()).save_pretrained(tmp_path / "llama")
    daemon.client.load(tmp_path / "llama", "lm", device="cpu")
    worker, state = start(LM, **programs.WITH_LIBRARIES), programs.llama().state_dict()
    misfits = {
        "lacks LlamaForCausalLM.model.layers.0.mlp": {
            key: each for key, each in state.items() if "0.mlp" not in key
        },
        "none of the weights": {f"net.{key}": each for key, each in state.items()},
        "mismatched_sizes": state | {"model.norm.weight": torch.ones(3)},
    }
    for reason, tensors in misfits.items():
        weighthost.publish("lm", tensors, socket=daemon.socket)
        worker("lm = load()")
        assert_answers_as(worker, own)
        shows_as_behind(daemon, reason)
        weighthost.publish("lm", newer := programs.llama(), socket=daemon.socket, stage=True)
        daemon.client.promote("lm", wait=True, timeout=30)
        assert_answers_as(worker, newer)
        worker("del lm; gc.collect()")


def test_a_version_may_lack_what_the_program_s_files_lack_too(daemon, start, tmp_path):
    programs.make(tmp_path, "llama")
    daemon.client.load(tmp_path / "llama", "lm", device="cpu")
    worker = start(LM, **programs.WITH_LIBRARIES)
    norm = "transformers.AutoModelForSequenceClassification.from_pretrained('llama').model.norm"
    assert worker(f"{norm}.weight[0].item()") == 1
    (newer := programs.llama()).model.norm.weight.data.fill_(2)
    weighthost.publish("lm", newer, socket=daemon.socket)
    for _ in range(2):  # The second load of its own files takes the short cut.
        assert worker(f"{norm}.weight[0].item()") == 2


@pytest.mark.slow
def test_a_pipeline_that_is_hosted_later_joins_or_shows_as_behind(daemon, start, tmp_path):
    programs.make(tmp_path, "ddpm")
    load = "import diffusers; pipe = diffusers.DiffusionPipeline.from_pretrained('ddpm')"
    whole = start(load, **programs.WITH_LIBRARIES)
    daemon.client.load(tmp_path / "ddpm/unet", "unet", device="cpu")
    shows_as_behind(daemon, "it has loaded the whole pipeline")
    parts = start(load, **programs.WITH_LIBRARIES)
    assert daemon.pids("unet") == [parts.pid]
    daemon.client.load(tmp_path / "ddpm", "pipe", device="cpu")
    eventually(lambda: daemon.pids("pipe") == [whole.pid])
    shows_as_behind(daemon, "its components follow names of their own")


def test_a_package_that_is_hosted_later_joins(daemon, start, package, device):
    first, second = package("relu", device), package("tanh", device)
    worker = start(f"import stock; model = torch._inductor.aoti_load_package({str(first)!r})")
    ask = f"stock.answers(model, 'relu', {device!r})"
    assert worker(ask) == stock.expected(first, "relu", device)
    daemon.client.load(first, "net")
    daemon.client.load(second, "net", stage=True)
    daemon.client.promote("net", wait=True, timeout=30)
    assert worker(ask) == stock.expected(second, "relu", device)


def test_a_forked_worker_s_first_call_gets_a_name_that_came_meanwhile(
    daemon, start, tmp_path, package
):
    torch.save(Twice(1).state_dict(), tmp_path / "net.pt")
    first, second = package("relu", "cpu"), package("tanh", "cpu")
    worker = start(f"""
import multiprocessing, os, stock
net.load_state_dict(torch.load("net.pt"))
model = torch._inductor.aoti_load_package({str(first)!r})
pipe, theirs = multiprocessing.Pipe()
if os.fork() == 0:
    try:
        pipe.close()
        theirs.recv()
        theirs.send((ask(), stock.answers(model, "relu", "cpu")))
    finally:
        os._exit(0)
theirs.close()
""")
    daemon.client.load(tmp_path / "net.pt", device="cpu")
    publish(daemon, 2)
    for each in (first, second):
        daemon.client.load(each, "package")
    assert worker("pipe.send(1); pipe.recv()") == ([2], stock.expected(second, "relu", "cpu"))


def test_loads_that_are_never_hosted_work_as_on_stock(daemon, start, device):
    worker = start(f"""
import os
column = torch.tensor([[1.0, 2.0]], device={device!r})[:, 0]
packed = torch.ones(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
torch.save({{"one": column, "none": torch.zeros(0, 5)[:, 0], "packed": packed}}, "sample.pt")
safetensors.torch.save_file(followers.Twice(3).state_dict(), "net.safetensors")
""")
    assert worker("torch.load('sample.pt')['one'].tolist()") == [1]
    lazy = (
        "net.head = torch.nn.LazyLinear(2); state = safetensors.torch.load_file('net.safetensors')"
    )
    assert worker(f"{lazy}; net.load_state_dict(state, strict=False); ask()") == [3]
    assert worker("""
with safetensors.safe_open("net.safetensors", "pt") as file:
    state = {key: file.get_tensor(key) for key in file.keys()}
os.remove("net.safetensors")
(net := followers.Twice()).load_state_dict(state)
ask()
""") == [3]


def test_a_followed_model_that_is_cast_shows_as_behind(daemon, start, tmp_path):
    programs.make(tmp_path, "llama")
    daemon.client.load(tmp_path / "llama", "lm", device="cpu")
    worker = start(f"{LM}lm = load().to(torch.bfloat16); lm(ids)", **programs.WITH_LIBRARIES)
    weighthost.publish("lm", programs.llama(), socket=daemon.socket)
    worker("lm(ids); pass")
    shows_as_behind(daemon, "as after .to()")


@pytest.mark.slow
def test_a_base_that_joins_later_updates_under_its_adapter(daemon, start, tmp_path):
    programs.make(tmp_path, "llama")
    adapt = "import peft; lm = peft.get_peft_model(load(), peft.LoraConfig(r=2)).eval()"
    worker = start(f"{LM}{adapt}", **programs.WITH_LIBRARIES)
    daemon.client.load(tmp_path / "llama", "lm", device="cpu")
    for _ in range(2):
        weighthost.publish("lm", newer := programs.llama(), socket=daemon.socket, stage=True)
        daemon.client.promote("lm", wait=True, timeout=30)
        assert_answers_as(worker, newer)  # A new adapter adds nothing.
