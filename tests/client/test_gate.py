"""The gate and its supervisor, before a plain library that aborts if a call gets past the gate."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import gates
import weighthost
from gates import GIB
from processes import eventually, weightctl
from weighthost._gate import environment, rules

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="the gate is for x86-64")

UNAVAILABLE = 46

USER = """
    import ctypes, signal, threading, time
    from concurrent.futures import ThreadPoolExecutor

    plain, with_the_gil = ctypes.CDLL({library!r}), ctypes.PyDLL({library!r})
    allocate = lambda size: plain.plainMemAlloc(None, ctypes.c_long(size))
    plain.plainInit()
    allocate({size})
"""


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return gates.build(tmp_path_factory.mktemp("gate"))


@pytest.fixture
def start(built, tmp_path, new_worker):
    def start(seconds=0.1, size=1 << 20, wake_seconds=30, **options):
        variables = gates.variables(built, tmp_path, seconds, wake_seconds)
        worker = new_worker(environment=variables, imports=(), **options)
        assert worker(USER.format(library=str(built / "libplain.so"), size=size)) == 0
        return worker

    return start


@pytest.fixture
def sleeps(tmp_path):
    return lambda process: (tmp_path / f"{process.pid}.away").exists()


@pytest.fixture
def linked(built, tmp_path, daemon):
    @contextlib.contextmanager
    def linked(name, **changes):
        env = os.environ | gates.variables(built, tmp_path, 0.1, 0.3) | changes
        env["WEIGHTHOST_SOCKET"] = daemon.socket
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen([built / name], env=env, text=True, **pipes) as program:
            try:
                assert program.stdout.readline() == "0 -1\n"  # It has no child to wait for.
                yield program
            finally:
                program.kill()

    return linked


def supervisor_of(process, pool):
    file = pool / f"{process.pid}.supervisor"
    return psutil.Process(int(eventually(lambda: file.exists() and file.read_text())))


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def listed(daemon, process):
    return next((each for each in daemon.client.ps() if each.pid == process.pid), None)


def reasons(daemon, process):
    return " ".join(found.reasons) if (found := listed(daemon, process)) else ""


@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_a_linked_program_sleeps_and_ends_as_it_would(
    linked, binding, built, sleeps, daemon, tmp_path
):
    both = [str(built / "auditor.so"), str(built / "gate.so")]
    with linked(binding, LD_AUDIT=":".join(both if binding == "now" else both[::-1])) as program:
        eventually(lambda: (found := listed(daemon, program)) and found.asleep)
        assert listed(daemon, program).label.endswith(f":{binding}") and sleeps(program)
        supervisor = supervisor_of(program, tmp_path)
        print(file=program.stdin, flush=True)
        assert program.stdout.readline() == "0 -1\n"
        eventually(lambda: sleeps(program))
        assert program.communicate() == ("handler\n", "audited\n") and program.returncode == 3
    eventually(lambda: has_ended(supervisor) and not daemon.client.ps())


def test_a_library_that_can_call_past_the_gate_keeps_the_program_awake(start, built, daemon):
    worker = start()
    assert worker(f"ctypes.CDLL({str(built / 'bypass.so')!r}); plain.plainWork(0)") == 0
    eventually(lambda: "without -fno-plt" in reasons(daemon, worker))
    assert not listed(daemon, worker).asleep


def test_calls_arrive_intact_by_every_way(start, sleeps):
    worker = start()
    worker("""
        from ctypes import byref, c_double, c_float, c_long, c_void_p

        class Wide(ctypes.Structure):
            _fields_ = [('values', c_long * 8)]

        plain.plainMix.restype = c_long
        plain.plainMix.argtypes = c_long, c_float, *[c_long] * 6, c_double, Wide, c_long
        mix = lambda: plain.plainMix(1, 0.5, 3, 4, 5, 6, 7, 8, 2.25, Wide((*range(10, 18),)), -1)

        def look_up(name):
            plain.plainGetProcAddress(name, byref(found := c_void_p()))
            return found.value

        hidden = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(look_up(b'plainHidden'))
    """)
    expected = sum(n * 13**at for at, n in enumerate([-1, 17, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1]))
    assert worker("mix(), ctypes.c_int.in_dll(plain, 'plainData').value") == (expected, 7)
    found = worker("len({look_up(b'plainHidden') for _ in range(5000)}), look_up(b'plainNone')")
    assert found == (1, None)
    for call, result in {"mix()": expected, "hidden(0)": 0, "with_the_gil.plainWork(0)": 0}.items():
        eventually(lambda: sleeps(worker))
        assert worker(call) == result
    assert worker("plain.plainWork(500_000)") == 0  # A call that runs is no idleness.


def test_calls_that_race_the_gate_wait_for_it_even_if_the_supervisor_dies(start, tmp_path):
    worker = start(seconds=None)
    worker("""
        from weighthost._gate.requests import Requests

        supervisor, going = Requests.behind(plain.plainInit), True
        assert Requests.behind(ctypes.CDLL(None).getpid) is None
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)

        def call(microseconds):
            results = set()
            while going:
                results.add(plain.plainWork(microseconds))
                time.sleep(microseconds / 1e5)
            return results

        callers = [ThreadPoolExecutor().submit(call, each) for each in (0, 20, 300)]

        def race(cycles):
            while cycles:
                cycles -= supervisor.ask('sleep', {}, {}, None)
                assert plain.plainWork(0) == 0
    """)
    for _ in range(3):
        worker.send("race(70)")
        time.sleep(0.03)
        (killed := supervisor_of(worker, tmp_path)).kill()
        worker.result()
        eventually(lambda killed=killed: supervisor_of(worker, tmp_path) != killed)
    assert worker("going = False; [each.result() for each in callers]") == [{0}] * 3


def test_a_sleep_is_whole_when_it_returns_even_if_the_supervisor_dies(start, sleeps, tmp_path):
    worker = start(seconds=None)
    (tmp_path / "dies-once").touch()
    (tmp_path / "is-slow").touch()
    worker("""
        from weighthost._gate.requests import Requests
        from weighthost._sleep import gated

        gated._requests = Requests.behind(plain.plainInit)
        weighthost.sleep()
    """)
    assert sleeps(worker) and not (tmp_path / "dies-once").exists()


def test_the_calls_of_more_threads_than_have_a_tally_are_counted(start, sleeps):
    worker = start()
    worker("""
        together = threading.Barrier(300)
        call = lambda _: (plain.plainWork(0), together.wait(), plain.plainWork(1000))[::2]
        pool = ThreadPoolExecutor(300)
    """)
    assert worker("set(pool.map(call, range(300)))") == {(0, 0)}
    eventually(lambda: sleeps(worker))
    assert worker("ThreadPoolExecutor().submit(plain.plainWork, 500_000).result()") == 0


def test_a_sleeper_is_an_ordinary_process(start, sleeps, daemon, tmp_path):
    worker = start()
    worker("seen = []; signal.signal(signal.SIGUSR1, lambda *_: seen.append(1)); pass")
    eventually(lambda: sleeps(worker))
    os.kill(worker.pid, signal.SIGUSR1)
    assert worker("seen") == [1]
    child = "os._exit(5) if not (pid := os.fork()) else os.waitpid(pid, 0)[1] >> 8"
    assert worker(child) == 5 and sleeps(worker)
    daemon.kill()
    supervisor_of(worker, tmp_path).kill()
    assert worker("plain.plainWork(0)") == 0
    daemon.start()
    eventually(lambda: (found := listed(daemon, worker)) and found.asleep)
    supervisor = supervisor_of(worker, tmp_path)
    worker.process.terminate()
    assert worker.process.wait() == -signal.SIGTERM
    eventually(lambda: has_ended(supervisor))


def test_a_wake_that_cannot_succeed_ends_in_an_error(start, sleeps, daemon, tmp_path):
    (tmp_path / "host-is-full").touch()
    worker = start(wake_seconds=0.2)
    eventually(lambda: "of host memory" in reasons(daemon, worker))
    assert not listed(daemon, worker).asleep
    (tmp_path / "host-is-full").unlink()
    eventually(lambda: sleeps(worker))
    with open(tmp_path / "other.held", "w") as other:
        other.truncate(4 * GIB)
    assert worker("plain.plainWork(0)") == UNAVAILABLE
    eventually(lambda: "cannot wake: waking needs" in reasons(daemon, worker))
    (tmp_path / "other.held").unlink()
    assert worker("plain.plainWork(0)") == 0
    eventually(lambda: sleeps(worker))
    (tmp_path / "broken").touch()
    assert worker("plain.plainWork(0)") == UNAVAILABLE
    (tmp_path / "broken").unlink()
    assert worker("plain.plainWork(0)") == UNAVAILABLE
    eventually(lambda: "restart this process" in reasons(daemon, worker))


@pytest.mark.slow
def test_a_sleeper_without_room_keeps_its_exit_status_and_handlers(linked, sleeps, tmp_path):
    with linked("now") as program:
        eventually(lambda: sleeps(program))
        with open(tmp_path / "other.held", "w") as other:
            other.truncate(4 * GIB)
        output, said = program.communicate()
    assert (output, program.returncode) == ("handler\n", 3) and "cannot wake" in said


def test_a_program_runs_on_without_a_supervisor(linked):
    with linked("now", WEIGHTHOST_GATE_PYTHON="/nowhere") as program:
        assert "its supervisor does not start" in program.stderr.readline()
        assert program.communicate("\n")[0] == "0 -1\nhandler\n"


def test_the_program_that_was_used_longest_ago_makes_room(start, sleeps, daemon):
    first, second = (start(seconds=None, size=3 * GIB // 2) for _ in range(2))
    eventually(lambda: listed(daemon, first) and listed(daemon, second))
    time.sleep(3 * rules.TICK_SECONDS)
    assert first("plain.plainWork(300_000)") == 0
    third = start(seconds=None, size=3 * GIB // 2)
    assert list(map(sleeps, (first, second, third))) == [False, True, False]
    assert third("allocate(5 << 30)") == 2 and not sleeps(first)
    assert second("plain.plainWork(0)") == 0
    assert list(map(sleeps, (first, second, third))) == [True, False, False]
    assert second("plain.plainLoad(), plain.plainLoad()") == (0, 0) and sleeps(third)


@pytest.mark.slow
def test_busy_programs_that_do_not_fit_take_turns(start, daemon):
    workers = [start(seconds=None, size=3 * GIB) for _ in range(2)]
    for worker in workers:
        worker.send("""
            times = [time.monotonic()]
            while times[-1] < times[0] + 6:
                assert plain.plainWork(1000) == 0
                times.append(time.monotonic())
            len(times), sum(later - at > 0.3 for at, later in zip(times, times[1:]))
        """)
    for waiting, other in (workers, workers[::-1]):
        eventually(lambda w=waiting, o=other: f"(pid {o.pid}, " in reasons(daemon, w))
    for calls, waits in (worker.result() for worker in workers):
        assert waits >= 2 and calls > 50 * waits


def test_shared_weights_come_back_for_a_caller_that_holds_the_gil(
    start, sleeps, new_daemon, checkpoint
):
    daemon = new_daemon("--device", "cpu").start()
    daemon.client.load(checkpoint("one", {"w": torch.full((1 << 18,), 1.0)}), "net")
    worker = start(seconds=None, socket=daemon.socket)
    worker("""
        from weighthost._gate.requests import Requests
        from weighthost._sleep import gated
        from weighthost._weights import awake, mapping

        mapping.LEAVING_KINDS.add('memfd')
        gated._requests = Requests.behind(plain.plainInit)
        model = weighthost.attach('net', follow=True)
        table = model.state_dict()['w']
        read = lambda: with_the_gil.plainRead(ctypes.c_void_p(table.data_ptr()))
        weighthost.sleep()
    """)
    assert sleeps(worker) and listed(daemon, worker).asleep
    daemon.kill()
    assert worker("read()") == 1
    assert worker("weighthost.sleep()") is None and sleeps(worker)
    daemon.start()
    eventually(lambda: daemon.pids("net") and listed(daemon, worker).asleep)
    assert gates.park(daemon, "net").state == "parked"
    assert worker("'weighthost-segment' in os.popen(f'ls -l /proc/{os.getpid()}/fd').read()") == 0
    assert worker("read()") == 1

    worker("weighthost.sleep_when_idle(0.5)")
    eventually(lambda: daemon.pids("net") == [worker.pid] and sleeps(worker))
    daemon.client.park("net")
    weighthost.publish("net", {"w": torch.full((1 << 18,), 2.0)}, socket=daemon.socket)
    assert worker("with model.hold(): value = read()\nvalue, model.version") == (2, 2)
    eventually(lambda: daemon.pids("net") == [worker.pid] and sleeps(worker))
    worker.send("sys.exit(7)")
    assert worker.process.wait(60) == 7


def test_a_program_without_cuda_gets_no_thread_file_or_process():
    gates.build_real()
    script = "set -- /proc/$$/task/* /proc/$$/fd/*; echo $#; grep -c gate.so /proc/$$/maps; exit 4"
    stock, gated = (
        weightctl("run", *options, "--", "sh", "-c", script)
        for options in ([], ["--sleep-after", "1"])
    )
    (counts, without), (same, with_gate) = stock.stdout.split(), gated.stdout.split()
    assert (counts, gated.returncode, gated.stderr) == (same, 4, "")
    assert without == "0" != with_gate


def test_the_gate_is_passed_on_once_or_its_absence_is_explained(monkeypatch, tmp_path):
    gates.build_real()
    monkeypatch.setenv("LD_AUDIT", "other.so")
    variables = environment.variables()
    assert variables["LD_AUDIT"] == f"other.so:{environment.LIBRARY}"
    imports = variables["WEIGHTHOST_GATE_CODE"].replace("main()", "print('torch' in sys.modules)")
    assert subprocess.check_output([sys.executable, "-I", "-S", "-c", imports]) == b"False\n"
    with monkeypatch.context() as patch:
        patch.setenv("WEIGHTHOST_GATE_CODE", "")
        assert environment.variables() == {}
    monkeypatch.setattr(environment, "LIBRARY", str(tmp_path / "gate.so"))
    assert environment.variables() == {} and "C compiler" in environment.why_no_gate()
