import contextlib
import functools
import os
import sys
from pathlib import Path

import pytest

SUPPORT = Path(__file__).parent / "support"
sys.path.insert(0, str(SUPPORT))

import engines  # noqa: E402
import servers  # noqa: E402

import processes  # noqa: E402

os.environ.update(engines.ON_THE_CPU | engines.OFFLINE)


@pytest.fixture(scope="session", autouse=True)
def cpu_kernels(tmp_path_factory):
    """Have every process of vLLM's find `cpu_kernels` as a plugin."""
    folder = tmp_path_factory.mktemp("plugin")
    (info := folder / "cpu_kernels-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: cpu_kernels\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu = cpu_kernels:register\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{folder}:{SUPPORT}:{processes.TESTS}", prepend=":")
        patch.syspath_prepend(folder)
        patch.setenv("VLLM_CONFIG_ROOT", str(folder / "config"))
        yield


@pytest.fixture(scope="session")
def llamas(tmp_path_factory):
    """Folders of one architecture, by the seed of their weights."""

    @functools.cache
    def folder(seed):
        engines.llama(seed).save_pretrained(path := tmp_path_factory.mktemp(f"llama{seed}-"))
        return path

    return folder


@pytest.fixture(scope="session")
def stock_engine(llamas):
    engine = engines.Engine("/nonexistent", llamas(1), load_format="auto")
    with contextlib.closing(engine):
        yield engine.ready()


@pytest.fixture(scope="session")
def stock(stock_engine):
    """Stock vLLM's tokens for a folder."""

    @functools.cache
    def tokens(folder, **options):
        return stock_engine.begin(folder, load_format="auto", **options).ready().ask()

    return tokens


@pytest.fixture
def new_engine(daemon):
    with contextlib.ExitStack() as running:

        def start(model, extra=None, **options):
            engine = engines.Engine(daemon.socket, model, extra, **options)
            return running.enter_context(contextlib.closing(engine))

        yield start


@pytest.fixture
def new_server(daemon):
    with contextlib.ExitStack() as running:
        yield lambda *given: running.enter_context(
            contextlib.closing(servers.Server(daemon, *given))
        )
