"""The memory that a process's own weights took goes back to the host, as the kernel counts it."""

import contextlib
import textwrap
from pathlib import Path

import pytest

from processes import Worker

pytestmark = pytest.mark.skipif(
    "RssAnon" not in Path("/proc/self/status").read_text(),
    reason="the kernel does not report anonymous memory",
)

LAYERS = 64

# Each layer has 1 MiB. Once a larger block has been freed, glibc takes such blocks from its heap.
START = f"""
import re, torch, weighthost
def own_mib():
    return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
def net():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range({LAYERS})))
torch.set_num_threads(1)
torch.empty(16 << 20, dtype=torch.uint8)
"""


@pytest.fixture(scope="module")
def parent():
    with contextlib.closing(Worker("/nonexistent")) as worker:
        worker("import programs")
        yield worker


@pytest.fixture
def program(parent, daemon, tmp_path):
    def run(code):
        place = f"import os; os.chdir({str(tmp_path)!r}); socket = {daemon.socket!r}"
        return parent(f"programs.forked({START + place + textwrap.dedent(code)!r})")

    return run


@pytest.mark.parametrize(
    "use",
    [
        "weighthost.share(model, socket=socket)",
        "weighthost.attach('net', socket=socket).bind(model)",
        "model.load_state_dict(torch.load('net.pt'))",
        "model.load_state_dict(torch.load('net.pt'), assign=True)",
        "model.load_state_dict(torch.load('net.pt')); model.half()",
    ],
)
def test_a_worker_ends_without_the_memory_of_its_weights(program, daemon, tmp_path, use):
    program("\ntorch.save(net().state_dict(), 'net.pt')")
    daemon.client.load(tmp_path / "net.pt", device="cpu")
    code = f"""
        weighthost.install(socket=socket, strict=True)
        before, model = own_mib(), net()
        built = own_mib()
        {use}
        built - before, own_mib() - before
    """
    for _ in ("the first worker", "a further one"):
        built, left = program(code)
        assert built > 0.9 * LAYERS and left < 0.15 * LAYERS


def test_the_host_never_holds_the_model_twice(program):
    held = program("""
        from weighthost._publish import steps
        from weighthost._segments import layout
        real, held = steps._step, []
        steps._step = lambda *step: (real(*step), held.append(own_mib()))[0]
        layout.lay_out.__defaults__ = (16 << 20,)
        weighthost.share(model := net(), socket=socket)
        assert all(map(torch.equal, model.parameters(), net().parameters()))
        held
    """)
    assert [round((held[0] - each) / 16) for each in held] == [0, 1, 2, 3]
