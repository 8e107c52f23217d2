"""Unedited CUDA programs sleep behind the real gate. Run these side by side, with `-n 8`."""

import contextlib
import random
import shutil
import time

import psutil
import pytest

import gates
import llama_server
import sleepers
from gates import GIB, gpu_bytes
from processes import eventually

pytestmark = pytest.mark.slow

MIB = 1 << 20


@pytest.fixture
def command(cuda, tmp_path):
    def command(name, ballast=1):
        if name != "native":
            pytest.importorskip(sleepers.PYTHON[name][0])
        elif not shutil.which("nvcc"):
            pytest.skip("needs nvcc")
        return sleepers.command(name, tmp_path, ballast)

    gates.build_real()
    return command


def stock_answers(command):
    with sleepers.running(command) as stock:
        return [stock.ask(n) for n in range(4)]


def listed(daemon, program):
    return next((each for each in daemon.client.ps() if each.pid == program.pid), None)


def await_sleep(daemon, program):
    def sleeps():
        found = listed(daemon, program)
        is_whole = found and found.asleep and "stays" not in str(found.reasons)
        return is_whole and gpu_bytes(program.pid) <= 16 * MIB

    with contextlib.suppress(AssertionError):
        eventually(sleeps, seconds=20)
    assert sleeps(), (listed(daemon, program), gpu_bytes(program.pid))


def check_through_sleeps(daemon, program, expected):
    for cycle in range(20):
        await_sleep(daemon, program)
        if cycle % 5 == 4:  # These wakes need the daemon, if the program shares weights.
            for model in daemon.client.list():
                gates.park(daemon, model.name)
        assert program.ask(cycle % 4) == expected[cycle % 4]
        time.sleep(0.2)  # For `ps` to hear of the wake.


@pytest.mark.parametrize("name", [*sleepers.PYTHON, "native"])
def test_a_program_sleeps_and_wakes_with_its_stock_answers(command, daemon, name):
    expected = stock_answers(command(name))
    with sleepers.running(command(name), daemon.socket, 0.5) as program:
        assert program.ask(0) == expected[0]
        check_through_sleeps(daemon, program, expected)
        assert name != "eager" or listed(daemon, program).shared_bytes
        await_sleep(daemon, program)
        program.stdin.close()
        assert program.wait(30) == 0


def test_a_real_server_without_torch_sleeps_and_wakes(cuda, daemon, tmp_path):
    pytest.importorskip("gguf")
    if not shutil.which("llama-server"):
        pytest.skip("needs a CUDA build of llama.cpp")
    gates.build_real()
    model = llama_server.write_model(tmp_path / "m.gguf")
    with llama_server.running(model) as stock:
        expected = [stock.ask(n) for n in range(4)]
        assert gpu_bytes(stock.pid) > 16 * MIB and expected[0] != expected[1]
    with llama_server.running(model, daemon.socket, 0.5) as server:
        check_through_sleeps(daemon, server, expected)
        await_sleep(daemon, server)
        server.terminate()
        assert server.wait(60) == 0


@pytest.mark.parametrize("name", ["eager", "streams", "threads", "graph", "native"])
def test_calls_race_the_gate_while_the_daemon_dies(command, daemon, name):
    """Forty cycles for each program. A request comes about when the idle time ends."""
    expected, rng = stock_answers(command(name)), random.Random(name)
    with sleepers.running(command(name), daemon.socket, 0.01) as program:
        for cycle in range(40):
            assert program.ask(cycle % 4) == expected[cycle % 4]
            time.sleep(rng.uniform(0.08, 0.4))
            if cycle % 10 == 5:
                daemon.kill()
            elif cycle % 10 == 7:
                daemon.start()
        await_sleep(daemon, program)


def test_a_context_with_managed_memory_stays_and_ps_says_why(command, daemon):
    with sleepers.running(command("native"), daemon.socket, 0.1, MANAGED="1") as program:
        assert program.ask(2) == 14
        eventually(lambda: "it uses managed memory" in str(listed(daemon, program)))
        assert not listed(daemon, program).asleep and program.ask(3) == 21


@contextlib.contextmanager
def gpu_of(size, command):
    """Leaves only `size` bytes free, so that twice the GPU fits in host memory and in minutes."""
    import pynvml

    pynvml.nvmlInit()
    free = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).free
    with sleepers.running(command("native", free - size - GIB // 2)) as filler:
        filler.ask(0)
        yield


@pytest.mark.alone
def test_four_programs_that_need_twice_the_gpu_all_answer(command, daemon):
    names, rng = ["eager", "graph", "native", "native"], random.Random(0)
    expected = {name: stock_answers(command(name)) for name in set(names)}
    assert psutil.virtual_memory().available > 16 * GIB
    with gpu_of(6 * GIB, command), contextlib.ExitStack() as owned:
        programs = []
        for name in names:
            started = sleepers.running(command(name, 5 * GIB // 2), daemon.socket, 3600)
            programs.append(program := owned.enter_context(started))
            assert program.ask(0) == expected[name][0]
        for _ in range(16):
            at, n = rng.randrange(4), rng.randrange(4)
            assert programs[at].ask(n) == expected[names[at]][n]
        assert sum(listed(daemon, each).asleep for each in programs) >= 2


@pytest.mark.alone
def test_a_sleeper_without_room_gets_an_error_and_keeps_its_exit_status(command, daemon):
    with sleepers.running(command("native", 2 * GIB), daemon.socket, 0.1) as program:
        assert program.ask(1) == 7
        await_sleep(daemon, program)
        with gpu_of(GIB, command):
            program.stdin.close()
            assert program.wait(60) == 0
