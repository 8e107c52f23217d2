"""The programs of docs/recipes.md, with and without weighthost."""

import contextlib
import importlib.util
import re

import pytest
import torch

import programs
from processes import Worker, WorkerError, eventually

RECIPES = programs.recipes()

# These import a further large library, or compile.
SLOW = ("torch.compile", "bitsandbytes", "timm", "A cross-encoder")

NEEDS = {
    "device_map": "accelerate",
    "BitsAndBytes": "bitsandbytes",
    "llama-int8": "torchao",
}

# A worker that only has to attach must not run the library's step.
WITHOUT_READING = """
from weighthost._share import loads
def refuse(*_, **__):
    raise AssertionError("a further worker has read the weights")
# With a GPU about, each worker maps the file, which reads nothing yet.
if not torch.cuda.device_count():
    loads.SharedLoad._run = refuse
"""


@pytest.fixture(scope="module")
def parent():
    """It imports each library once, and forks the programs. So it must not start CUDA."""
    environment = programs.OFFLINE | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    options = programs.WITH_LIBRARIES | {"environment": environment}
    with contextlib.closing(Worker("/nonexistent", **options)) as worker:
        worker("import programs")
        yield worker


def prepare(parent, code, folder):
    imports = re.findall(r"^(?:from|import) .*", code, re.MULTILINE)
    libraries = {line.split()[1].partition(".")[0] for line in imports}
    for library in libraries | {each for word, each in NEEDS.items() if word in code}:
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    if "timm" in libraries:
        try:
            parent("import timm")
        except WorkerError:
            pytest.skip("timm's torchvision does not fit this torch")
    if "transformers" in libraries:
        imports.append("from transformers import LlamaForCausalLM")
    parent("\n".join([*imports, "None"]))
    names = [name for name in programs.FILES if f'"{name}"' in code]
    parent(f"programs.forked({f'programs.make({str(folder)!r}, *{names})'!r})")


def run(
    parent, code, folder, device, socket=None, before="", ending="programs.private_share(model)"
):
    program = f"""
import os, torch, weighthost
os.chdir({str(folder)!r})
device = {device!r}
ids = torch.tensor([[5, 6, 7]], device=device)
torch.set_grad_enabled(False)
{f"weighthost.install(socket={socket!r}, strict=True)" if socket else ""}
{before}
{code}
torch.as_tensor(answer).float().flatten().tolist(), {ending}
"""
    return parent(f"programs.forked({program!r})")


@pytest.mark.parametrize(
    "title",
    [
        pytest.param(title, marks=[pytest.mark.slow] * (title in SLOW))
        for title in RECIPES
        if "package" not in title
    ],
)
def test_a_recipe(parent, daemon, tmp_path, title, device):
    code = RECIPES[title]
    if ".cuda" in code and device == "cpu":
        pytest.skip("needs a GPU")
    prepare(parent, code, tmp_path)
    expected, own = run(parent, code, tmp_path, device)
    assert own > 0.95 or torch.cuda.device_count()
    first, _ = run(parent, code, tmp_path, device, daemon.socket)
    hosted = daemon.states()
    further, own = run(parent, code, tmp_path, device, daemon.socket, WITHOUT_READING)
    assert own < 0.05 and daemon.states() == hosted
    assert further == first or device == "cuda"
    # The stock loader leaves tensors at a file's odd offsets, where the BLAS rounds differently.
    torch.testing.assert_close([first, further], [expected] * 2, rtol=1e-4, atol=1e-5)


def test_a_further_worker_gets_the_settings_that_quantising_changes(parent, daemon, tmp_path):
    prepare(parent, code := RECIPES["Quantising while loading"], tmp_path)
    ending = (
        "torch._inductor.config.coordinate_descent_tuning, torch.get_float32_matmul_precision()"
    )
    (_, *first), (_, *further) = (
        run(parent, code, tmp_path, "cpu", daemon.socket, before, ending)
        for before in ("", WITHOUT_READING)
    )
    assert further == first and first[0]


def test_the_recipe_for_a_package(parent, daemon, package, tmp_path):
    import zoo

    (tmp_path / "model.pt2").symlink_to(package("relu", "cpu"))
    torch.save(zoo.inputs("relu", "cpu"), tmp_path / "inputs.pt")
    code, ending = RECIPES["An AOTInductor package"], "type(model).__name__"
    expected, _ = run(parent, code, tmp_path, "cpu", ending=ending)
    assert run(parent, code, tmp_path, "cpu", daemon.socket, ending=ending) == (
        expected,
        "SharedPackage",
    )
    assert [model.runners[0].route != "private" for model in daemon.client.list()] == [True]


def test_a_package_has_the_stock_class_and_keeps_its_state(parent, daemon, package, tmp_path):
    code = f"""
import copy, zoo
from torch.export.pt2_archive._package import AOTICompiledModel
model = torch._inductor.aoti_load_package({str(package("stateful", "cpu"))!r})
call = lambda model: torch.utils._pytree.tree_leaves(model(*zoo.inputs("stateful", "cpu")))[0]
answers = [call(model), call(copy.deepcopy(model))]
facts = isinstance(model, AOTICompiledModel), model.get_metadata()
facts += (sorted(model.get_constant_fqns()),)
answer = torch.stack([*answers, call(model)])
"""
    stock = run(parent, code, tmp_path, "cpu", ending="facts")
    install = f"weighthost.install(socket={daemon.socket!r})"
    assert run(parent, code, tmp_path, "cpu", before=install, ending="facts") == stock
    assert len(daemon.client.list()) == 1


def test_a_package_joins_a_daemon_that_starts_late(new_daemon, new_worker, package):
    daemon = new_daemon()
    worker = new_worker(daemon.socket)
    worker("import torch._inductor, zoo; weighthost.install(); inputs = zoo.inputs('relu', 'cpu')")
    worker(f"model = torch._inductor.aoti_load_package({str(package('relu', 'cpu'))!r})")
    expected = worker("model(*inputs).tolist()")
    daemon.start()

    def has_joined():
        assert worker("model(*inputs).tolist()") == expected
        return any(each.shared_bytes and not each.reasons for each in daemon.client.ps())

    eventually(has_joined)
