"""The manual's code, run as it stands, in a folder that has the files which it names.

Other tests run the recipes, the protocol's client and the chart's examples.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fleets
import programs
import stock
import zoo
from manual import blocks, prose
from processes import Worker, WorkerError, eventually, together

SET_UP = """
import torch
from zoo import Mlp as Net
def mark(net):
    with torch.no_grad():
        return round(net(torch.ones(64))[0].item())
def marked(value):
    net = Net().requires_grad_(False)
    net.second.weight.zero_(), net.second.bias.fill_(value)
    return net
"""


def marked(value):
    """Weights of a `Net` that answers `value`."""
    exec(SET_UP, names := {})
    return names["marked"](value).state_dict()


class Reader:
    """Somebody who types in what a page says: into a shell, and into one Python."""

    def __init__(self, folder, daemon, new_worker):
        self.folder, self.daemon = folder, daemon
        self.python = new_worker(daemon.socket, cwd=folder)
        self.python(SET_UP)
        self.environment = os.environ | programs.OFFLINE
        self.environment["WEIGHTHOST_SOCKET"] = daemon.socket
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def start(self, code, **options):
        command = ["bash", "-ec", code]
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, **options)

    def shell(self, code):
        process = self.start(code, stdout=subprocess.PIPE, text=True)
        output, _ = process.communicate()
        assert process.returncode == 0, code
        return output

    def follow(self, page, heading):
        """Returns what the commands print."""
        output = ""
        for language, code in blocks(page, heading):
            if language == "python":
                self.python(code + "None")
            elif language == "sh":
                output += self.shell(code)
        return output

    def save(self, name, weights):
        save = safetensors.torch.save_file if name.endswith(".safetensors") else torch.save
        save(weights, self.folder / name)
        return self.folder / name


@pytest.fixture
def daemon(new_daemon):
    return new_daemon("--device", "cpu").start()


@pytest.fixture
def reader(tmp_path, daemon, new_worker):
    return Reader(tmp_path, daemon, new_worker)


@pytest.fixture
def resnet(reader, package):
    """A small package under that name. Returns what it says to `images`."""
    (reader.folder / "resnet.pt2").symlink_to(path := package("relu", "cpu"))
    reader.python("images = torch.ones(4, 64)")
    return stock.load(path)(torch.ones(4, 64)).tolist()


@pytest.fixture
def gpt2(reader):
    """A small model under that name, in the cache of a hub that cannot be reached."""
    repository = reader.folder / "hub/models--openai-community--gpt2"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit := "a" * 40)
    (model := programs.llama()).save_pretrained(snapshot := repository / "snapshots" / commit)
    programs.make(reader.folder, "bert")
    for file in reader.folder.glob("bert/tokenizer*"):
        file.rename(snapshot / file.name)
    reader.environment["HF_HUB_CACHE"] = str(repository.parent)
    reader.python(f"os.environ |= {programs.OFFLINE}")
    return pytest.approx(model(torch.tensor([[5, 6]])).logits.sum().item(), rel=1e-4)


@pytest.mark.slow
def test_the_readmes_two_commands(reader):
    reader.save("net.pt", marked(7))
    (reader.folder / "app.py").write_text(
        "import torch\n"
        "net = torch.nn.Module()\n"
        "net.first, net.second = torch.nn.Linear(64, 128), torch.nn.Linear(128, 32)\n"
        "net.load_state_dict(torch.load('net.pt'))\n"
        "def app(environ, start_response): ...\n"
    )
    daemon = reader.daemon
    daemon.stop()
    address = daemon.directory / "http.sock"
    reader.environment["GUNICORN_CMD_ARGS"] = f"-b unix:{address} -t 300 --no-control-socket"
    _, (_, commands) = blocks("README.md", "weighthost")
    shell = reader.start(commands, start_new_session=True)
    try:
        daemon.client.wait()
        eventually(lambda: [len(each.clients) for each in daemon.client.list()] == [8], seconds=300)
        assert [each.private_bytes for each in daemon.client.ps() if each.shared_bytes] == [0] * 8
    finally:
        os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()


@pytest.mark.slow
def test_models_by_name(reader, resnet, gpt2):
    reader.follow("README.md", "Models by name")
    assert reader.python("logits.tolist()") == resnet
    assert reader.python("gpt2(torch.tensor([[5, 6]])).logits.sum().item()") == gpt2
    reader.follow("docs/loading.md", "Starting from a hub model or a folder")
    reader.python("ids = tokenizer.encode('hello world', add_special_tokens=False)")
    assert reader.python("model(torch.tensor([ids])).logits.sum().item()") == gpt2


def test_a_package_and_new_weights_for_it(reader, resnet):
    reader.follow("docs/loading.md", "Starting from a .pt2")
    assert reader.python("logits.tolist(), model(images).tolist()") == (resnet, resnet)
    reader.save("retrained.safetensors", marked(7))
    reader.follow("docs/updates.md", "New weights for a package")
    assert reader.python("weighthost.attach('resnet')(images).unique().tolist()") == [7]


@pytest.mark.slow
def test_a_package_without_weights(reader):
    options = re.findall(r'`("[\w.]+": \w+)`', prose("docs/loading.md"))
    reader.python(
        "exported = torch.export.export(Net(), (torch.ones(64),))\n"
        "torch._inductor.aoti_compile_and_package(\n"
        f"    exported, package_path='model.pt2', inductor_configs={{{', '.join(options)}}})"
    )
    reader.save("model.safetensors", marked(7))
    reader.follow("docs/loading.md", "Packages without weights")
    assert reader.python("mark(weighthost.attach('model'))") == 7


def test_checkpoints_and_modules(reader):
    reader.save("last.ckpt", {"model": marked(1), "ema": marked(2), "epoch": 3})
    reader.follow("docs/loading.md", "Starting from a trainer's checkpoint")
    assert reader.python("mark(weighthost.attach('last').bind(Net()))") == 2
    reader.save("net.safetensors", marked(3))
    reader.follow("docs/loading.md", "Starting from a module of your own")
    assert reader.python("mark(net)") == 3
    reader.python("load_my_model = lambda: marked(4)")
    reader.follow("docs/recipes.md", "Sharing without `run`")
    assert reader.python("import programs; mark(model), programs.private_share(model)") == (4, 0)


def test_equal_tensors(reader):
    reader.save("base.safetensors", base := marked(1))
    reader.save("finetune.safetensors", base | {"second.bias": torch.zeros(32)})
    assert "COMMON" in reader.follow("docs/memory.md", "Equal tensors are stored once")
    assert reader.daemon.client.status().deduplicated_bytes >= base["first.weight"].nbytes


def test_updates(reader):
    page = "docs/updates.md"
    reader.daemon.client.load(reader.save("policy.safetensors", marked(1)))
    reader.save("step-2000.safetensors", marked(2))
    reader.python("module = marked(3)")
    reader.follow(page, "Updating weights")
    assert reader.python("mark(net), model.version") == (3, 3)

    reader.save("step-3000.safetensors", marked(4))
    (reader.folder / "evaluate.py").write_text(
        "import sys, weighthost; print('got', weighthost.Client().show(sys.argv[1]).state)"
    )
    assert "got staged" in reader.follow(page, "Trying a version first")
    assert reader.python("mark(net)") == 4

    reader.follow(page, "History")
    assert reader.python("mark(net), model.version") == (3, 5)
    reader.python("net.cache = {'stale': 1}; batches = [torch.ones(64)] * 2")
    reader.follow(page, "What was made from the weights")
    reader.follow(page, "Rolling back")
    reader.follow(page, "One call, one version")
    assert reader.python("[each[0].item() for each in answers], net.cache") == ([4, 4], {})


@pytest.mark.slow
def test_an_unedited_follower(reader):
    reader.save("policy.pt", marked(1))
    reader.save("next.pt", marked(2))
    reader.environment["PYTHONPATH"] = str(Path(zoo.__file__).parent)
    (reader.folder / "serve.py").write_text(
        f"import os{SET_UP}"
        "(model := Net()).load_state_dict(torch.load('policy.pt'))\n"
        "before = mark(model)\n"
        "os.system('weightctl load next.pt --name policy')\n"
        "print('marks', before, mark(model))\n"
    )
    assert "marks 1 2" in reader.follow("docs/updates.md", "Unedited programs")


@pytest.mark.slow
def test_the_imports_that_a_warm_start_skips(reader):
    (_, command), (_, program) = blocks("docs/recipes.md", "Starting warm")
    (reader.folder / "my_models.py").write_text(
        "import sys, torch\nprint(id(torch), 'sqlite3' in sys.modules)"
    )
    (reader.folder / "worker.py").write_text(program)
    reader.environment["WEIGHTHOST_WARM_IDLE"] = "20"
    _, second, third = (reader.shell(command).split() for _ in range(3))
    # Only forks of one parent have torch at one address.
    assert second == third and third[1:] == ["False", "starting"]


def test_the_configuration(reader):
    (_, settings), (_, commands) = blocks(
        "docs/operating.md", "Configuring and watching the daemon"
    )
    # A machine need not have the example's users and groups.
    (reader.folder / "weighthost.toml").write_text(re.sub(r'\["\w+"\]', '["root"]', settings))
    check, _ = commands.splitlines()
    reader.shell(check)


@pytest.fixture
def ranks(reader, new_daemon, new_worker):
    """Starts two ranks of one process group: on the reader's daemon, or on one each."""

    def start(apart):
        daemons = [reader.daemon, new_daemon("--device", "cpu").start() if apart else reader.daemon]
        settings = {"GLOO_SOCKET_IFNAME": "lo"}
        workers = [new_worker(each.socket, environment=settings) for each in daemons]
        for rank, worker in enumerate(workers):
            worker(f"{SET_UP}rank, step = {rank}, 1")
        together(workers, f"import ranks; ranks.join('{reader.folder}/store', rank); None")
        return workers

    return start


def code_under(heading):
    return [code + "None" for kind, code in blocks("docs/clusters.md", heading) if kind == "python"]


def test_shards(ranks):
    publish, attach = code_under("One shard for each rank")
    together(workers := ranks(apart=False), "shard = marked(10 + rank); build_my_shard = Net")
    together(workers, publish)
    together(workers, "def step(net): raise RuntimeError(f'got {mark(net)}')")
    for worker in workers:
        worker.send(attach)
    for rank, worker in enumerate(workers):
        with pytest.raises(WorkerError, match=f"got {10 + rank}"):
            worker.result()


def test_a_broadcast(ranks):
    workers = ranks(apart=True)
    for value, code in enumerate(code_under("From a trainer"), 1):
        together(workers, f"policy = marked({value})\n{code}")
        assert together(workers, "mark(weighthost.attach('policy').bind(Net()))") == [value] * 2


@pytest.mark.slow
def test_a_module_as_its_device_map_lays_it_out(reader):
    programs.make(reader.folder, "llama")
    reader.python(
        f"os.environ |= {programs.OFFLINE}; from transformers import AutoModelForCausalLM"
    )
    reader.follow("docs/clusters.md", "A module on several devices")
    assert reader.python("import programs; programs.private_share(model)") == 0


@pytest.mark.slow
def test_a_fleet(reader):
    pytest.importorskip("ray")
    reader.save("step-2000.safetensors", marked(2))
    reader.save("step-3000.safetensors", marked(3))
    with fleets.Cluster() as cluster:
        cluster.add(reader.daemon)
        other = cluster.add().daemon
        own = {name: reader.environment[name] for name in ("PATH", "WEIGHTHOST_SOCKET")}
        reader.environment = cluster.environment | own | {"RAY_ADDRESS": cluster.address}
        python = Worker(reader.daemon.socket, reader.environment, cwd=reader.folder)
        with contextlib.closing(python) as reader.python:
            assert "2/2" in reader.follow("docs/clusters.md", "From a file or object storage")
        with other.attach("policy") as model:
            assert model.state_dict()["second.bias"][0] == 3
