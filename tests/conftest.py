import contextlib
import os

import hypothesis
import pytest

import packages
from kinds import Kind, need_gpu
from processes import Daemon, Worker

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


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Skip a GPU's test before any fixture has started a daemon or imported a library."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    on_gpu = given.get("device") == "cuda" or given.get("kind") in ("vmm", "ipc")
    if on_gpu or {"cuda", "gpu_kind"} & set(item.fixturenames):
        need_gpu()


@pytest.fixture(params=["memfd", "vmm", "ipc"])
def kind(request):
    return Kind(request.param)


@pytest.fixture(params=["vmm", "ipc"])
def gpu_kind(request):
    return Kind(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        on_gpu = getattr(item, "callspec", None) and item.callspec.params.get("device") == "cuda"
        if on_gpu and item.get_closest_marker("alone_on_a_gpu"):
            item.add_marker("alone")


@pytest.fixture(name="cuda")
def only_with_a_gpu():
    need_gpu()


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
