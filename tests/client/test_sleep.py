"""A sleeping process holds no model's memory, and its next call gives the right answer.

Sleep concerns the whole process, so every sleeper is a worker. On a GPU the workers are behind the
gate. On the CPU, `SERVICE` has host segments leave as a GPU's do, so that the same code runs.
"""

import contextlib
import functools
import math
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch

import gates
import stock
import weighthost
from gates import gpu_bytes
from kinds import Kind
from processes import WorkerError, eventually, short_of_descriptors

MIB = 1 << 20

LEAVING = "import weighthost._weights.mapping as mapping; mapping.LEAVING_KINDS.add('memfd')"

ON_THE_CPU = """
    import asyncio, math, threading, time, torch
    from concurrent.futures import ThreadPoolExecutor

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding.from_pretrained(torch.empty(1 << 20, 1, device='meta'))
            self.register_buffer('calls', torch.zeros(1))

        def forward(self, index):
            self.calls += 1
            return self.table(index).sum()

    def serve(name, **options):
        model = weighthost.attach(name, **options)
        net = model.bind(Net())
        return model, net, lambda: int(net(torch.tensor([999_999], device=model.device)))

    def held_segments():
        links = [os.path.realpath(f'/proc/self/fd/{fd}') for fd in os.listdir('/proc/self/fd')]
        return str([*links, open('/proc/self/maps').read()]).count('weighthost-segment')
"""
SERVICE = f"{ON_THE_CPU}\n    {LEAVING}"


@pytest.fixture
def new_worker(new_worker, request):
    """Behind the gate in the tests that use a GPU, unless they pass an environment."""
    device = request.getfixturevalue("device") if "device" in request.fixturenames else None
    if device != "cuda" and "cuda" not in request.fixturenames:
        return new_worker
    return functools.partial(new_worker, environment=gates.real(), imports=())


def weights(value):
    return {"table.weight": torch.full((1 << 20, 1), float(value)), "calls": torch.zeros(1)}


@pytest.fixture
def load(daemon, checkpoint, device):
    def load(value, name="net", to=daemon):
        to.client.load(checkpoint(f"{name}{value}", weights(value)), name, device=device)

    return load


def asleep(daemon):
    clients = ((each.name, client) for each in daemon.client.list() for client in each.clients)
    return sorted(name for name, client in clients if client.asleep)


def let_go(daemon, name="net"):
    """Have the model's sleeping clients give up its memory, as they do when it is to be parked."""
    with contextlib.suppress(weighthost.OutOfMemoryError):  # Published weights stay on the CPU.
        gates.park(daemon, name)


def test_a_sleeper_lets_its_model_be_parked_and_wakes_as_it_was(daemon, load, new_worker, device):
    load(1)
    (worker := new_worker())(SERVICE)
    worker("model, net, ask = serve('net'); address = net.table.weight.data_ptr()")
    assert worker("ask(), weighthost.wake(), weighthost.sleep(), weighthost.sleep()")[0] == 1
    assert device == "cpu" or gpu_bytes(worker.pid) <= 16 * MIB
    assert daemon.client.park("net").state == "parked"
    assert worker("held_segments()") == 0
    (client,) = daemon.client.show("net").clients
    assert client.asleep and not client.sleep_note
    load(2)
    assert worker("ask(), int(net.calls), net.table.weight.data_ptr() == address") == (1, 2, True)
    assert asleep(daemon) == [] and daemon.pids("net") == [worker.pid]
    eventually(lambda: any(c.wake_seconds for m in daemon.client.list() for c in m.clients))

    # A submodule's call, a refresh and an attach wake the process too.
    worker("index = torch.tensor([0], device=model.device); weighthost.sleep()")
    assert worker("int(net.table(index))") == 1
    assert worker("weighthost.sleep(); model.refresh(), ask(), int(net.calls)") == (True, 2, 1)
    worker("weighthost.sleep(); follower, _, follow = serve('net', follow=True)")
    assert worker("weighthost.sleep()") is None and asleep(daemon) == ["net", "net"]
    load(3)
    assert worker("follow(), ask(), follower.rebuilds") == (3, 2, 0)
    load(4)
    assert worker("follow()") == 4
    with pytest.raises(WorkerError, match="inside hold"):
        worker("with model.hold(): weighthost.sleep()")

    worker("weighthost.sleep(); model.close(); del model, net, ask")
    eventually(lambda: daemon.pids("net") == [worker.pid])
    other_layout = {"calls": torch.zeros(1), "table.weight": torch.full((1 << 20, 2), 5.0)[:, :1]}
    weighthost.publish("net", other_layout, device=device, socket=daemon.socket)
    assert worker("follow()") == 5
    worker("weighthost.sleep()")
    worker.send("sys.exit(7)")
    assert worker.process.wait(60) == 7


def test_any_use_of_a_module_s_tensors_wakes_the_process(daemon, load, new_worker):
    load(3)
    (worker := new_worker(environment={}))(SERVICE)
    worker("import copy, pickle; model, net, ask = serve('net'); table = net.table")
    worker("index = torch.tensor([0], device=model.device)")
    worker("scripted, traced = torch.jit.script(table), torch.jit.trace(table, index)")
    worker("weighthost.sleep(); str((table.weight.shape, table.weight.device, net)); 0")
    assert asleep(daemon) == ["net"]
    for use in (
        "(2 * table.weight - table.weight)[0]",
        "table.weight.data[0]",
        "net.state_dict()['table.weight'][0]",
        "copy.deepcopy(table)(index)",
        "pickle.loads(pickle.dumps(table))(index)",
        "scripted(index)",
        "traced(index)",
    ):
        assert worker(f"weighthost.sleep(); mapping.in_use()[0].asleep, int({use})") == (True, 3)
    assert worker("type(table.weight) is torch.nn.Parameter and type(net.calls) is torch.Tensor")


def test_weights_in_host_memory_stay_readable_and_outlast_the_daemon(daemon, new_worker):
    (worker := new_worker())(ON_THE_CPU)
    worker("""
        kept = weighthost.share(torch.nn.Linear(512, 512)).weight.detach().numpy()
        weighthost.publish('net', {'table.weight': torch.ones(1 << 20, 1), 'calls': torch.zeros(1)})
        model, net, ask = serve('net', follow=True)
        values, before = net.table.weight.detach().numpy(), kept.sum()
        weighthost.sleep_when_idle(0)
    """)
    eventually(lambda: len(asleep(daemon)) == 2)
    assert "net stays mapped: it is in host memory" in str(daemon.client.ps()[0].reasons)
    with pytest.raises(weighthost.ModelInUseError):
        daemon.client.park("net")
    daemon.kill()
    assert worker("float(values.sum()), bool(kept.sum() == before), ask()") == (MIB, True, 1)
    daemon.start()
    eventually(lambda: len(asleep(daemon)) == 2)
    weighthost.publish("net", weights(2), socket=daemon.socket)
    assert worker("del values; ask()") == 2


def test_what_a_process_wrote_unseen_outlasts_its_sleep(daemon, new_worker):
    weighthost.publish("net", weights(1), socket=daemon.socket)
    (worker := new_worker())(SERVICE)
    worker("model, net, ask = serve('net'); net.table.weight.detach().numpy()[999_999] = 5")
    worker("weighthost.sleep()")
    let_go(daemon)
    assert worker("held_segments(), ask()") == (0, 5)


def test_a_model_that_is_collected_during_a_sleep_is_kept_until_its_end(daemon, new_worker):
    weighthost.publish("net", weights(1), socket=daemon.socket)
    (worker := new_worker())(SERVICE)
    worker("""
        import gc
        kept, dropped = serve('net'), [weighthost.attach('net')]
        dropped[0]._attached.mapped.weights.mapping.before_sleep = lambda _: (
            dropped.clear(), gc.collect()
        )
        weighthost.sleep()
    """)
    assert worker("dropped, kept[2]()") == ([], 1)
    eventually(lambda: daemon.pids("net") == [worker.pid])


def test_a_package_sleeps(daemon, host, new_worker, device):
    path = host("stateful", Kind("memfd" if device == "cpu" else "vmm"))
    worker = new_worker()
    worker(LEAVING)
    worker("import stock; model = weighthost.attach('stateful'); weighthost.sleep()")
    assert daemon.client.park("stateful").state == "parked"
    expected = stock.expected(path, "stateful", device)
    assert worker(f"stock.answers(model, 'stateful', {device!r})") == expected
    if device == "cuda":
        return
    in_child = "os._exit(len(model.state_dict())) if not (pid := os.fork()) else os.waitpid(pid, 0)"
    worker("weighthost.sleep()")
    assert worker(in_child)[1] >> 8 == worker("len(model.state_dict())") > 0


def test_threads_and_coroutines_call_while_the_process_falls_asleep(load, new_worker, device):
    load(1)
    (worker := new_worker())(SERVICE)
    answers, awake_after = worker(f"""
        model, net, ask = serve('net')
        going, answers = True, set()

        def call():
            while going:
                with model.hold():
                    answers.add(ask())
                time.sleep(0.002)

        async def request():
            while going:
                async with model.hold():
                    await asyncio.sleep(0.001)
                    answers.add(ask())
                await asyncio.sleep(0.02)

        with ThreadPoolExecutor() as pool:
            callers = [pool.submit(call), pool.submit(call), pool.submit(asyncio.run, request())]
            for _ in range({20 if device == "cpu" else 2}):
                weighthost.sleep()
                while weighthost._weights.awake.wake:
                    time.sleep(0.001)
            going = False
        answers, [each.result() for each in callers]
    """)
    assert (answers, awake_after) == ({1}, [None] * 3)


def test_services_take_turns_and_a_call_without_room_can_be_repeated(new_daemon, load, new_worker):
    daemon = new_daemon("--budget", "7MiB").start()
    workers = {"a": new_worker(daemon.socket), "b": new_worker(daemon.socket)}
    for worker in workers.values():
        worker.send(SERVICE)
    for value, name in enumerate(workers):
        load(value, name, daemon)
    for name, worker in workers.items():
        worker.result()
        worker(f"weighthost.sleep_when_idle(math.inf); model, _, ask = serve({name!r}, timeout=60)")
    for value, name, other in ((0, "a", "b"), (1, "b", "a")):
        assert workers[name]("ask()") == value and asleep(daemon) == [other]

    workers["b"]("weighthost.sleep()")
    with daemon.attach("b"), pytest.raises(WorkerError, match=r"OutOfMemoryError.* sleeps on"):
        workers["a"]("weighthost.wake(0.2)")
    assert workers["a"]("weighthost.sleep_when_idle(0.2); ask()") == 0
    eventually(lambda: asleep(daemon) == ["a", "b"])


def test_a_sleeper_outlasts_a_restart_or_says_what_was_lost(daemon, load, new_worker, device):
    load(1)
    (worker := new_worker())(SERVICE)
    worker("model, net, ask = serve('net'); weighthost.sleep()")
    daemon.kill()
    assert worker("ask(), weighthost.sleep()")[0] == 1
    daemon.start()
    eventually(lambda: asleep(daemon) == ["net"])
    let_go(daemon)
    daemon.kill()
    with pytest.raises(WorkerError, match=r"DaemonUnavailableError.* sleeps on"):
        worker("weighthost.wake(0)")
    daemon.start()
    eventually(lambda: asleep(daemon) == ["net"])
    assert worker("ask()") == 1

    # A sleeper hands a build back to the next daemon, unless it has had to let go of it.
    worker(f"other = weighthost.share(torch.nn.Linear(512, 512, device={device!r}))")
    worker("x = torch.ones(512, device=model.device); y = other(x).tolist(); weighthost.sleep()")
    daemon.kill().start()
    eventually(lambda: len(asleep(daemon)) == 2)
    assert worker("other(x).tolist() == y, weighthost.sleep()")[0]
    let_go(daemon, *set(asleep(daemon)) - {"net"})
    daemon.kill().start()
    with pytest.raises(WorkerError, match="@1 was lost while this process slept"):
        worker("net(None)")
    if device == "cuda":  # The input is made first, and a driver's call has only its own errors.
        with pytest.raises(WorkerError, match="busy or unavailable"):
            worker("ask()")
    assert worker("del other; weighthost.wake(); ask()") == 1


def test_a_follower_whose_version_was_lost_wakes_on_another_layout(daemon, new_worker, device):
    def publish(tensors):
        weighthost.publish("net", tensors, device=device, socket=daemon.socket)

    def transposed(value):
        return weights(value) | {"table.weight": torch.full((1, 1 << 20), float(value)).t()}

    publish(weights(1))
    (worker := new_worker())(SERVICE)
    worker("model, net, ask = serve('net', follow=True); ask()")
    worker("weighthost.sleep()")
    let_go(daemon)
    shutil.rmtree(f"{daemon.kill().socket}.state")
    daemon.start()
    publish({"table.weight": torch.ones(2, 1), "calls": torch.zeros(1)})
    with pytest.raises(WorkerError, match="net@1 was lost while this process slept"):
        worker("net(None)")
    publish(transposed(3))
    assert worker("weighthost.wake(); ask(), model.version, model.rebuilds") == (3, 3, 1)
    worker("weighthost.sleep()")
    let_go(daemon)
    assert worker("held_segments()") == 0 and asleep(daemon) == ["net"]
    publish(transposed(4))
    worker("weighthost.wake()")
    assert worker("ask(), model.rebuilds, type(net.table.weight).__name__") == (4, 1, "Parameter")


def test_a_follower_whose_package_was_lost_wakes_on_new_code(daemon, new_worker, package, tmp_path):
    daemon.client.load(first := shutil.copy(package("relu", "cpu"), tmp_path), "net")
    (worker := new_worker())("import stock; model = weighthost.attach('net', follow=True)")
    worker(f"{LEAVING}; weighthost.sleep()")
    let_go(daemon)
    os.remove(first)
    daemon.kill().start().client.load(second := package("tanh", "cpu"), "net")
    assert worker("stock.answers(model, 'tanh', 'cpu')") == stock.expected(second, "tanh", "cpu")


def test_what_was_loaded_on_demand_is_read_again_for_a_sleeper(daemon, new_worker, package):
    (worker := new_worker())(f"""
        model = weighthost.load_package({str(package("relu", "cpu"))!r})
        total = lambda: sum(float(each.sum()) for each in model.state_dict().values())
    """)
    before = worker("total()")
    eventually(lambda: daemon.client.history(worker("model.name"))[0].digest)
    worker(f"{LEAVING}; weighthost.sleep()")
    let_go(daemon, worker("model.name"))
    daemon.stop()
    daemon.start()
    assert worker("total()") == before


def test_a_sleeper_that_knows_no_digest_wakes_on_weights_that_were_read_again(
    new_daemon, checkpoint, new_worker
):
    daemon = new_daemon("--device", "cpu").start()
    daemon.client.load(checkpoint("net", weights(1)))
    (worker := new_worker(daemon.socket))(SERVICE)
    worker("model, net, ask = serve('net')")
    for _ in range(2):
        worker("weighthost.sleep()")
        daemon.client.park("net")
        worker("model._attached.lease.digest = None")
        assert worker("ask()") == 1
    assert daemon.log.count("read net@1 on cpu again") == 2


def test_a_sleeper_does_not_wake_on_other_weights_with_its_number(daemon, load, new_worker):
    (worker := new_worker())(SERVICE)
    load(1)
    worker("model, net, ask = serve('net'); weighthost.sleep()")
    let_go(daemon)
    worker("model._attached.lease.digest = None")  # As if it slept before the digest was taken.
    os.kill(worker.pid, signal.SIGSTOP)
    shutil.rmtree(f"{daemon.kill().socket}.state")
    os.remove(f"{daemon.socket}.versions")
    daemon.start()
    load(2)
    os.kill(worker.pid, signal.SIGCONT)
    eventually(lambda: asleep(daemon) == ["net"])
    with pytest.raises(WorkerError, match="other weights under that number"):
        worker("net(None)")


def test_a_sleeper_s_forked_child_keeps_its_own_version(daemon, new_worker):
    weighthost.publish("net", weights(1), socket=daemon.socket)
    (worker := new_worker())(SERVICE)
    worker("""
        model, net, ask = serve('net')
        weighthost.sleep_when_idle(math.inf)
        weighthost.sleep()
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                os.close(writing), os.read(reading, 1), os._exit(ask())
            finally:
                os._exit(99)
    """)
    eventually(lambda: asleep(daemon) == ["net", "net"])
    weighthost.publish("net", weights(2), socket=daemon.socket)
    assert worker("model.refresh(), ask()") == (True, 2)
    assert worker("os.close(writing); os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])") == 1


def test_without_a_gate_weights_stay_for_what_could_read_them_unseen(daemon, new_worker, device):
    (worker := new_worker(environment={}))(f"""
        import gc, torch, warnings
        {LEAVING}
        warnings.showwarning = lambda message, *_: said.append(str(message))
        layers = (torch.nn.Linear(512, 512, device={device!r}) for _ in range(2))
        said, net = [], weighthost.share(torch.nn.Sequential(*layers))
        total = float(net[1].weight.detach().sum())

        def has_left():
            weighthost.wake(), gc.collect(), weighthost.sleep()
            return mapping.in_use()[0].asleep
    """)
    assert not worker("state = net.state_dict(); has_left()")
    assert worker("float(state['1.weight'].sum()) == total")
    assert "stays mapped for the program's views" in worker("said")[0]
    assert worker("del state; has_left()")
    assert device == "cpu" or "since it has no gate" in str(daemon.client.ps()[0].reasons)
    for keep_a_part in ("head, net[1] = net[1], torch.nn.Identity()", "del net"):
        assert not worker(f"{keep_a_part}; has_left()")
        assert worker("float(head.weight.detach().sum()) == total")


def test_a_graph_outlasts_sleep_and_a_supervisor_killed_at_any_step(daemon, new_worker, cuda):
    weighthost.publish("net", weights(3), device="cuda", socket=daemon.socket)
    (worker := new_worker())(SERVICE)
    worker("""
        import steady
        model, net, ask = serve('net')
        graph, y = steady.capture(net, torch.tensor([0, 1], device='cuda'))
        replay = lambda: (graph.replay(), y.item(), y.zero_())[1]
    """)
    assert worker("weighthost.sleep(); replay()") == 6
    for delay in (0.02, 0.2):
        for step in ("weighthost.sleep()", "replay()"):
            pid = eventually(lambda: gates.supervisor_of(worker.pid))
            worker(f"threading.Timer({delay}, os.kill, ({pid}, {signal.SIGKILL:d})).start()")
            assert worker(step) in (None, 6)
            assert (gpu_bytes(worker.pid) <= 16 * MIB) == (step != "replay()")


def test_any_cuda_call_wakes_the_process(daemon, new_worker, cuda):
    weighthost.publish("net", weights(3), device="cuda", socket=daemon.socket)
    (worker := new_worker())(SERVICE)
    worker("""
        import faulthandler, pynvml
        faulthandler.dump_traceback_later(90, exit=True)  # Only ends a hang.
        model, net, ask = serve('net')
        x, event, stream = torch.ones(8, device='cuda'), torch.cuda.Event(), torch.cuda.Stream()
        view = net.table.weight.detach()
        event.record(); ask(); weighthost.sleep(); time.sleep(1)
    """)
    assert asleep(daemon) == ["net"]
    for call in (
        *("torch.manual_seed(1)", "event.synchronize()", "stream.synchronize()"),
        *("x += 1", "torch.cuda.mem_get_info()", "pynvml.nvmlInit()"),
        *("torch.cuda.Stream()", "assert view.sum() == 3 << 20"),
    ):
        worker("weighthost.sleep()")
        assert gpu_bytes(worker.pid) <= 16 * MIB
        worker(f"{call}; pass")
    assert worker("ask(), int(x.sum())") == (3, 16)


def test_a_sleeper_forks_and_ends_a_thread_that_used_cuda(new_worker, cuda):
    """The driver's own handlers for both pass no gate."""
    (worker := new_worker())("""
        import faulthandler, time, torch
        from concurrent.futures import ThreadPoolExecutor
        faulthandler.dump_traceback_later(60, exit=True)  # Only ends a hang.
        pool, total = ThreadPoolExecutor(), lambda: torch.ones(8, device='cuda').sum().item()
        pool.submit(total).result(), weighthost.sleep()
    """)
    assert gpu_bytes(worker.pid) <= 16 * MIB
    assert worker("os._exit(5) if not (pid := os.fork()) else os.waitpid(pid, 0)[1] >> 8") == 5
    assert worker("pool.shutdown(); time.sleep(0.2); total()") == 8


@pytest.mark.alone
def test_a_context_waits_for_room(daemon, new_worker, cuda):
    weighthost.publish("net", weights(3), device="cuda", socket=daemon.socket)
    (worker := new_worker())(SERVICE)
    worker("model, net, ask = serve('net'); ask(); weighthost.sleep()")
    spare = 300 * MIB
    hog = torch.empty(torch.cuda.mem_get_info()[0] - spare, dtype=torch.uint8, device="cuda")
    with pytest.raises(WorkerError, match=r"OutOfMemoryError.* sleeps on"):
        worker("weighthost.wake(0.3)")
    del hog
    torch.cuda.empty_cache()
    assert worker("ask()") == 3


def test_a_context_waits_for_descriptors(daemon, new_worker, cuda):
    weighthost.publish("net", weights(3), device="cuda", socket=daemon.socket)
    (worker := new_worker())(SERVICE)
    worker("model, net, ask = serve('net'); ask(); weighthost.sleep()")
    few = short_of_descriptors(psutil.Process(worker.pid), 8)
    with few, pytest.raises(WorkerError, match=r"cannot wake: .*descriptors"):
        worker("weighthost.wake(0.3)")
    assert worker("ask()") == 3


def test_ipc_weights_stay_and_show_says_why(daemon, checkpoint, new_worker, cuda):
    daemon.client.load(checkpoint("a", weights(1)), handles="ipc")
    daemon.client.load(checkpoint("b", weights(2)), handles="vmm")
    (worker := new_worker())(SERVICE)
    worker("a, b = serve('a'), serve('b'); weighthost.sleep()")
    assert "a is on ipc handles" in daemon.ctl("show", "a").stdout
    eventually(lambda: "its CUDA context stays on the GPU" in daemon.ctl("ps").stdout)
    assert daemon.client.park("b").state == "parked"
    assert worker("a[2](), b[2]()") == (1, 2)


def test_the_trial_says_whether_contexts_can_sleep(device):
    gates.build_real()
    code = "import weighthost._sleep as s; print(s.why_contexts_cannot_sleep())"
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert said == "None\n" if device == "cuda" else "driver" in said or "cuInit" in said


@pytest.mark.parametrize("seconds", [-1, math.nan, "3", None, True])
def test_wrong_times_are_refused(seconds):
    with pytest.raises(weighthost.UsageError, match="0 seconds or more"):
        weighthost.sleep_when_idle(seconds)


@pytest.mark.slow
@pytest.mark.alone_on_a_gpu  # Each cycle would queue for the driver behind the other tests.
def test_many_cycles_leave_memory_and_descriptors_flat(daemon, load, new_worker, device):
    """CYCLES=20 makes it a short run."""
    load(1)
    (worker := new_worker())(SERVICE)
    worker("model, net, ask = serve('net')")

    def after(cycles):
        assert worker(f"{{weighthost.sleep() or ask() for _ in range({cycles})}}") == {1}
        process = psutil.Process(worker.pid)
        on_gpu = gpu_bytes(worker.pid) if device == "cuda" else 0
        counts = process.num_fds(), len(process.children()), len(daemon.pids("net")), on_gpu
        return counts, process.memory_info().rss

    (before, first), (later, last) = after(3), after(int(os.environ.get("CYCLES", 200)))
    assert later == before and last - first < 16 * MIB
