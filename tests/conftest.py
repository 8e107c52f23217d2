import contextlib
import os

import hypothesis
import pytest

import packages
from kinds import Kind
from processes import Daemon, Worker
from weighthost._segments import cuda

# Tests run side by side, where OpenMP's spinning threads would take the cores from each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The same cases in every run, and no verdict that depends on the machine's speed.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_other_daemon(monkeypatch):
    """A test that forgets to name its socket must not reach somebody's real daemon."""
    monkeypatch.setenv("WEIGHTHOST_SOCKET", f"/tmp/wh-nobody-{os.getpid()}.sock")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run only the tests that need a GPU.")


def pytest_configure(config):
    """A load goes to a GPU if there is one, so the other tests must see none on any machine.

    A process cannot hide its GPUs once it has started CUDA, hence the two runs.
    """
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def gpus_needed(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if "two_gpus" in item.fixturenames:
        return 2
    if {"cuda", "gpu_kind"} & set(item.fixturenames) or given.get("kind") in ("vmm", "ipc"):
        return 1
    devices = f"{given.get('device')} {given.get('devices')}".split()
    return len({each for each in devices if each.startswith("cuda")})


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if gpus_needed(item) and item.get_closest_marker("alone_on_a_gpu"):
            item.add_marker("alone")
    if config.getoption("gpu"):
        config.hook.pytest_deselected(items=[each for each in items if not gpus_needed(each)])
        items[:] = filter(gpus_needed, items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Skip a GPU's test before any fixture has started a daemon or imported a library."""
    if needed := gpus_needed(item):
        import torch

        if not item.config.getoption("gpu"):
            pytest.skip("needs a GPU, and --gpu")
        if not torch.version.cuda or cuda.no_gpu() or len(cuda.gpus()) < needed:
            pytest.skip(f"needs {needed} GPU(s) and a CUDA build of torch")


@pytest.fixture(params=["memfd", "vmm", "ipc"])
def kind(request):
    return Kind(request.param)


@pytest.fixture(params=["vmm", "ipc"])
def gpu_kind(request):
    return Kind(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture(name="cuda")
def one_gpu():
    """A test that takes this runs only on a GPU."""


@pytest.fixture
def two_gpus():
    """A test that takes this runs only on two GPUs."""


@pytest.fixture(scope="session")
def package():
    return packages.compiled


@pytest.fixture
def new_daemon():
    with contextlib.ExitStack() as daemons:
        yield lambda *options: daemons.enter_context(contextlib.closing(Daemon(*options)))


@pytest.fixture
def daemon(new_daemon):
    return new_daemon().start()


@pytest.fixture
def checkpoint(tmp_path):
    """Save tensors under a name, and return the file's path."""

    def save(name, tensors):
        import safetensors.torch

        safetensors.torch.save_file(
            {k: v.contiguous() for k, v in tensors.items()}, tmp_path / name
        )
        return tmp_path / name

    return save


@pytest.fixture
def host(daemon, package):
    """Load one of the zoo's models, and return its package's path."""

    def load(model, kind, name=None):
        path = package(model, kind.device)
        daemon.client.load(path, name, handles=kind.handles)
        return path

    return load


@pytest.fixture
def new_worker(daemon):
    with contextlib.ExitStack() as workers:

        def start(socket=daemon.socket, **options):
            return workers.enter_context(contextlib.closing(Worker(socket, **options)))

        yield start
