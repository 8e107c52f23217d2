"""A follower reaches the newest version however it is called, and whatever gets in its way."""

import asyncio
import contextlib
import functools
import gc
import inspect
import itertools
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weighthost
from followers import Twice, behind, values
from processes import eventually
from weighthost._model import fetch, follower, idle
from weighthost._protocol import messages
from weighthost._rpc import connection, lease_monitor
from weighthost._rpc.deadline import Deadline
from weighthost._rpc.lease import Lease


@pytest.fixture(autouse=True)
def only_calls_update(monkeypatch):
    monkeypatch.setattr(idle, "QUIET_SECONDS", 600)


@pytest.fixture
def publish(daemon, device):
    return lambda value: weighthost.publish("net", Twice(value).to(device), socket=daemon.socket)


@pytest.fixture
def model(daemon, publish):
    publish(1)
    with daemon.attach("net", follow=True) as model:
        yield model


@pytest.fixture
def x(device):
    return torch.ones(1, device=device)


def held(model):
    return values(torch.cat([*model.state_dict().values()]))


@contextlib.contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def compiled(module):
    return torch.compile(module, backend="eager", fullgraph=True)


@pytest.mark.filterwarnings("error::weighthost.UpdateWarning")
def test_every_way_of_calling_a_module_follows(model, publish, x):
    module = model.bind(Twice())
    before, after = Twice(), model.bind(Twice())
    for each in (before, after):
        each.compile(backend="eager", fullgraph=True)
    ways = [module, module.forward, module.decoder, compiled(module), model.bind(before), after]
    ways += [compiled(torch.nn.Sequential(module)), compiled(module.encoder)]
    ways += [compiled(module.forward), compiled(lambda x: x * module.encoder.weight[0])]
    for value, call in enumerate(ways, 2):
        assert values(call(x)) == {value - 1}
        publish(value)
        assert values(call(x)) == {value}


def test_a_compiled_function_is_one_call(model, publish, x):
    module = model.bind(Twice())

    @torch.compile(backend="eager")
    def twice(between):
        first = module(x)
        between()
        return torch.cat([first, module(x)])

    @torch.compiler.disable
    def update():
        publish(model.version + 1)
        module(x)

    assert [values(twice(update)) for _ in range(2)] == [{1}, {2}]


def test_one_generate_sees_one_version(model, publish, x):
    module = model.bind(Twice())
    publish(2)
    assert values(module.generate(x, lambda: publish(3))) == {2}
    assert values(module.generate(x, lambda: None)) == {3}


class Direct(Twice):
    """Uses a weight before any layer is called."""

    def forward(self, x, between=lambda: None):
        first = x * self.decoder.weight[0]
        between()
        return torch.cat([first, self.encoder(x)])

    def stream(self, x):
        for _ in range(2):
            yield self.encoder(x)

    def _private(self, x, between):
        return self.forward(x * self.decoder.weight[0], between).sqrt()


def test_a_method_is_one_call_from_its_first_line(model, publish, x):
    module = model.bind(Direct())
    publish(2)
    assert values(module.forward(x, lambda: publish(3))) == {2}
    # Its start is seen only from its second call on.
    assert values(module._private(x, lambda: None)) == {2}
    assert values(module._private(x, lambda: publish(4))) == {3}
    assert inspect.getfullargspec(Direct.forward).args == ["self", "x", "between"]


def test_a_stream_is_one_call_until_it_ends(model, publish, x):
    module = model.bind(Direct())
    assert inspect.isgeneratorfunction(module.stream)
    for value, end in ((1, list), (2, lambda stream: stream.close())):
        stream = module.stream(x)
        assert values(next(stream)) == {value}
        publish(value + 1)
        assert values(module(x)) | values(next(stream)) == {value}
        end(stream)
    assert values(module(x)) == {3}


class Async(Twice):
    """Uses a weight before any layer is called, and calls one on another thread."""

    async def answer(self, x, between):
        first = x * self.decoder.weight[0]
        await between()
        return torch.cat([first, await asyncio.to_thread(self.encoder, x)])

    async def stream(self, x):
        try:
            sent = yield x * self.decoder.weight[0]
            yield self.encoder(sent)
        except KeyError:
            yield self.decoder(x)


def test_a_coroutine_is_one_call_from_its_first_line(model, publish, x):
    module = model.bind(Async())
    assert inspect.iscoroutinefunction(module.answer) and inspect.isasyncgenfunction(module.stream)

    async def main():
        publish(2)
        assert values(await module.answer(x, lambda: asyncio.to_thread(publish, 3))) == {2}
        stream = module.stream(x)
        assert values(await anext(stream)) == {3}
        publish(4)
        assert values(await stream.asend(x)) | values(await stream.athrow(KeyError())) == {3}
        await stream.aclose()
        assert [values(module(x)), *[values(each) async for each in stream]] == [{4}]

    asyncio.run(main())


def test_coroutines_that_always_overlap_let_an_update_in(model, publish, x):
    module, seen = model.bind(Async()), []

    async def request():
        answer = module.answer(x, lambda: asyncio.sleep(0.02))
        seen.append(values(await answer))
        if len(seen) == 1:
            publish(2)

    serve_overlapping(request, lambda: {2} in seen)
    assert all(len(each) == 1 for each in seen)


def test_the_first_call_of_a_pipeline_that_reads_a_weight_has_one_version(model, publish, x):
    module = model.bind(Twice())

    class Reading(Server):
        def __call__(self, x):
            return torch.cat([x * self.module.encoder.weight[0], self.module(x)])

    publish(2)
    assert [values(Reading(module)(x)) for _ in range(2)] == [{1}, {2}]


class Server:
    def __init__(self, module):
        self.module = module

    def run(self, x, between):
        first = self.module(x)
        between()
        return torch.cat([first, self.module(x)])


class Pipeline(Server):
    __call__ = Server.run


class Encoder(Server):
    def encode(self, x, between):
        return self.run(x, between)


class Around(torch.nn.Sequential):
    def predict(self, x, between):
        return Server(self[0]).run(x, between)


def test_a_pipeline_or_an_encoder_is_one_call_and_a_server_is_not(model, publish, x):
    module = model.bind(Twice())
    ways = [Pipeline(module), Encoder(module).encode, Around(module).predict] * 2
    for value, call in enumerate(ways, 1):
        assert values(call(x, functools.partial(publish, value + 1))) == {value}
    assert values(Server(module).run(x, lambda: publish(8))) == {7, 8}
    # A pipeline that asks for an update gets it.
    assert values(Pipeline(module)(x, lambda: (publish(9), model.refresh()))) == {8, 9}


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_pipeline_is_one_call_on_code_that_was_compiled_for_a_twin(model, publish, x, is_bound):
    step = compiled(lambda module, x: module(x))

    class Stepping(torch.nn.Module):
        def forward(self, x, between):
            first = step(self.inner, x)
            between()
            return torch.cat([first, step(self.inner, x)])

    stepping = Stepping()
    stepping.inner = model.bind(Twice()) if is_bound else Twice().to(x.device).requires_grad_(False)
    stepping(x, lambda: None)
    other = model.bind(Twice())
    stepping(x, lambda: None)  # That finds it unrelated.
    stepping.inner = other
    gc.collect()
    assert [values(stepping(x, functools.partial(publish, n + 1))) for n in (1, 2)] == [{1}, {2}]


def test_a_follower_s_class_can_still_be_scripted_copied_and_exported(model, publish, x):
    module = model.bind(Twice())
    scripted, copied = torch.jit.script(module), pickle.loads(pickle.dumps(module))
    other = torch.jit.script(Twice(5).to(x.device))
    exported = torch.export.export(copied, (x,)).module()
    publish(2)
    assert [values(each(x)) for each in (scripted, copied, other, exported)] == [{2}, {1}, {5}, {1}]


def serve_overlapping(request, until):
    """Keep starting requests, so that one's block is always open."""

    async def serve():
        async with asyncio.timeout(60), asyncio.TaskGroup() as requests:
            while True:
                requests.create_task(request())
                await asyncio.sleep(0)
                if until():
                    return

    asyncio.run(serve())


@pytest.mark.filterwarnings("error::weighthost.UpdateWarning")
def test_overlapping_coroutines_update_and_keep_their_versions(model, publish, x):
    module, finished, published = model.bind(Twice()), [], [1]

    async def request():
        async with model.hold():
            seen = values(module(x)) | {model.version}
            await asyncio.sleep(0.02)
            finished.append(seen | values(module(x)) | held(model) | {model.version})

    def has_served_three_versions():
        if {published[-1]} in finished and len(published) < 3:
            published.append(publish(len(published) + 1).version)
        return {3} in finished

    serve_overlapping(request, has_served_three_versions)
    assert all(len(seen) == 1 for seen in finished)
    assert model.rebuilds == 0
    assert values(module(x)) == {3}


def test_plain_holds_that_always_overlap_keep_a_follower_behind(
    daemon, model, publish, x, monkeypatch
):
    monkeypatch.setattr(follower, "_STARVED_SECONDS", 0.05)
    module, seen, blocks = model.bind(Twice()), set(), []

    async def request():
        with model.hold():
            blocks.append(None)
            if (count := len(blocks)) == 1:
                publish(2)
            while len(blocks) == count and not caught:  # noqa: ASYNC110
                await asyncio.sleep(0)
            seen.update(values(module(x)), held(model), {model.version})

    with pytest.warns(
        weighthost.UpdateWarning, match="always overlap; write `async with"
    ) as caught:
        serve_overlapping(request, lambda: len(caught))
    assert seen == {1} and len(caught) == 1
    eventually(lambda: "always overlap" in "".join(behind(daemon)))
    assert values(module(x)) == {2} and model.rebuilds == 0


@contextlib.contextmanager
def interrupted_at(step):
    """Raise where a signal's handler could: as a function begins, or after a C function."""
    steps, happened = itertools.count(), []

    def profile(frame, event, argument):
        ours = "weighthost" in frame.f_code.co_filename and "tests" not in frame.f_code.co_filename
        if ours and event in ("call", "c_return") and next(steps) == step:
            happened.append(True)
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield happened
    except KeyboardInterrupt as error:
        happened.append(error)  # Like an interactive shell, keep the frames alive.
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", ["hold", "module", "refresh"])
def test_an_interrupt_at_any_step_leaves_a_follower_following(daemon, model, publish, x, way):
    module, kept = model.bind(Twice()), []

    def hold():
        with model.hold():
            pass

    call = {"hold": hold, "module": lambda: module(x), "refresh": model.refresh}[way]
    for step in itertools.count():
        publish(step + 2)
        with interrupted_at(step) as happened:
            call()
        kept.append(happened)
        assert values(module(x)) == {step + 2}, step
        if not happened:
            break
    assert step > 30
    eventually(lambda: len(daemon.pids("net")) == 1)


def test_a_stopped_daemon_holds_up_one_call_once(daemon, model, publish):
    publish(2)
    with stopped(daemon.process):
        with pytest.warns(weighthost.UpdateWarning, match="has not handed over"):
            assert held(model) == {1}
        for _ in range(2000):  # At a second each, the test would time out.
            assert held(model) == {1}
    eventually(lambda: held(model) == {2})


def test_a_newer_version_ends_the_wait_for_one_that_cannot_come(model, publish, monkeypatch):
    lease, asked = fetch.Lease, []

    def stuck_once(to, *more):
        asked.append(to)
        return fetch.find(to, "never", Deadline(600)) if len(asked) == 1 else lease(to, *more)

    monkeypatch.setattr(fetch, "Lease", stuck_once)
    publish(2)
    with pytest.warns(weighthost.UpdateWarning, match="has not handed over"):
        assert held(model) == {1}
    publish(3)
    assert held(model) == {3}


def test_a_call_waits_for_one_request_only(model, publish, monkeypatch):
    request, sent = connection.Connection.request, []

    def noted(self, body, *more, **options):
        sent.append(type(body))
        return request(self, body, *more, **options)

    publish(2)
    monkeypatch.setattr(connection.Connection, "request", noted)
    assert held(model) == {2} and sent == [messages.Attach]


def test_a_version_that_was_rolled_back_before_the_next_call_is_not_taken(daemon, model, publish):
    publish(2)
    with daemon.attach("net"):  # Which keeps it in memory.
        daemon.client.rollback("net")
        assert held(model) == {1} and model.version == 1


def test_a_follower_that_stays_tells_the_daemon_why(daemon, model, device):
    _module = model.bind(Twice())
    weighthost.publish("net", {"other": torch.ones(1)}, device=device, socket=daemon.socket)
    with pytest.warns(weighthost.UpdateWarning, match="further tensors other"):
        assert held(model) == {1}
    assert "further tensors other" in eventually(lambda: behind(daemon))[0]


def test_usage_is_sent_again_after_an_update_and_a_restart(daemon, model, publish):
    def reported():
        return [client.shared_bytes for client in daemon.client.show("net").clients] == [7]

    names = tuple(f"layer.{n}.weight" for n in range(20_000))
    model._attached.lease.notify(messages.Usage(7, (weighthost.Unshared("why", 1, names),)))
    publish(2)
    assert model.refresh()
    eventually(reported)
    daemon.kill().start().client.wait("net")
    eventually(reported)


def test_a_follower_does_not_go_back_unasked(daemon, publish, new_daemon, device):
    for value in (1, 2, 3):
        publish(value)
    model = daemon.attach("net", follow=True)
    # A daemon that knows nothing of the first one takes its place, with a version 1 of its own.
    other = new_daemon().start()
    weighthost.publish("net", Twice(9).to(device), socket=other.socket)
    model._attached.lease.socket = other.socket
    daemon.kill()
    with pytest.warns(weighthost.UpdateWarning, match="lost this version") as caught:
        eventually(lambda: held(model) == {3} and len(caught))
    assert model.refresh() and held(model) == {9}


def test_a_follower_does_not_update_to_a_version_that_fell_back(new_daemon, checkpoint):
    source = checkpoint("first", {"w": torch.ones(1)})
    daemon = new_daemon("--device", "cpu").configure(f'models.net.source = "{source}"').start()
    model = daemon.attach("net", follow=True)
    weighthost.publish("net", {"w": torch.full((1,), 2.0)}, socket=daemon.socket)
    with model, daemon.attach("net"):
        weighthost.publish("net", {"w": torch.full((1,), 3.0)}, socket=daemon.socket)
        daemon.kill().start().client.wait(ready=True)
        with pytest.warns(weighthost.UpdateWarning, match="fell back") as caught:
            eventually(lambda: held(model) == {1} and "fell back" in str([*map(str, caught)]))
        assert model.refresh() and held(model) == {2}


@pytest.fixture
def slow_to_reconnect(daemon, monkeypatch):
    renew = Lease.renew

    def slowly(lease):
        # Earlier tests' leases use the same thread until they are collected.
        if lease.socket == daemon.socket:
            time.sleep(0.2)
        renew(lease)

    monkeypatch.setattr(Lease, "renew", slowly)


def test_an_update_just_after_a_restart_reaches_the_next_call(
    daemon, model, publish, slow_to_reconnect
):
    for value in range(2, 6):
        daemon.kill().start()
        publish(value)
        assert held(model) == {value}


@pytest.mark.filterwarnings("error::weighthost.UpdateWarning")
def test_a_rollback_just_before_a_restart_reaches_the_next_call(
    daemon, checkpoint, slow_to_reconnect
):
    for value in (1.0, 2.0):
        daemon.client.load(checkpoint(f"{value}", {"w": torch.full((1,), value)}), "net")
    with daemon.attach("net", follow=True) as model:
        daemon.client.rollback("net")
        daemon.kill().start()
        assert held(model) == {1}


@contextlib.contextmanager
def busy_monitor():
    """Meanwhile no lease hears of its daemon's end, and none is renewed."""
    began, ended = threading.Event(), threading.Event()
    lease_monitor.call_later(0, lambda: began.set() or ended.wait())
    try:
        began.wait()
        yield
    finally:
        ended.set()


def stays_and_says(model, value, words):
    with warnings.catch_warnings(record=True) as said:

        def has_said():
            assert held(model) == {value}
            return any(words in str(each.message) for each in said)

        eventually(has_said)


def test_a_follower_that_has_not_heard_of_a_restart_does_not_go_back(daemon, new_daemon):
    other = new_daemon().start()
    for value, each in ((1, daemon), (2, daemon), (9, other)):
        weighthost.publish("net", Twice(value), socket=each.socket)
    with daemon.attach("net", follow=True) as model:
        with busy_monitor():
            weighthost.publish("net", Twice(3), socket=daemon.socket)
            model._attached.lease.socket = other.socket
            daemon.kill()
            stays_and_says(model, 2, "has not taken this version back")
        stays_and_says(model, 2, "lost this version")


def test_a_slow_renewal_is_not_taken_for_a_lost_version(daemon, checkpoint):
    for value in (1.0, 2.0):
        daemon.client.load(checkpoint(f"{value}", {"w": torch.full((1,), value)}), "net")
    with daemon.attach("net", follow=True) as model:
        daemon.client.rollback("net")
        daemon.kill()
        eventually(lambda: not model._attached.lease.connected)
        with busy_monitor():
            daemon.start()
            stays_and_says(model, 2, "has not taken this version back")
        eventually(lambda: held(model) == {1})


def test_a_follower_says_that_the_daemon_left_with_its_update(daemon, model, publish):
    publish(2)
    daemon.kill()
    with pytest.warns(weighthost.UpdateWarning, match="the daemon went away"):
        assert held(model) == {1}


def test_a_forked_child_says_so_too_after_its_parent_has(daemon, new_worker):
    weighthost.publish("net", Twice(1), socket=daemon.socket)
    (worker := new_worker())("""
import os, warnings
model = weighthost.attach("net", follow=True)

def count_warnings():
    with warnings.catch_warnings(record=True) as said, model.hold():
        return len(said)
""")
    worker.process.send_signal(signal.SIGSTOP)
    weighthost.publish("net", Twice(2), socket=daemon.socket)
    daemon.kill()
    worker.process.send_signal(signal.SIGCONT)
    assert worker("count_warnings()") == 1
    assert worker("os.waitpid(os.fork() or os._exit(count_warnings()), 0)[1] >> 8") == 1


def test_a_lost_staged_version_is_not_shown_as_the_model(daemon, model, device):
    weighthost.publish("net", Twice(2).to(device), socket=daemon.socket, stage=True)
    daemon.kill().start()
    eventually(lambda: daemon.pids("net"))
    assert daemon.client.show("net").version == 1


def test_a_hold_may_be_a_decorator_or_end_on_another_thread(model, publish):
    @model.hold()
    def across(value):
        publish(value)
        return held(model)

    assert (across(2), across(3)) == ({1}, {2})
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        pool.submit(stack.enter_context, model.hold()).result()
    publish(4)
    assert held(model) == {4}


def test_closing_ends_a_lease_that_is_being_renewed(daemon, publish, monkeypatch):
    publish(1)
    model, granted, go_on = daemon.attach("net"), threading.Event(), threading.Event()
    take_fds = connection.Connection.take_fds

    def late(self, count):
        granted.set()
        go_on.wait()
        return take_fds(self, count)

    monkeypatch.setattr(connection.Connection, "take_fds", late)
    daemon.kill().start()
    try:
        assert granted.wait(60) and daemon.pids("net") == [os.getpid()]
        model.close()
        assert daemon.pids("net") == []
    finally:
        go_on.set()


def test_closing_ends_a_lease_whose_socket_is_still_polled(daemon, model):
    polled = os.dup(model._attached.lease._connection.fileno())
    try:
        model.close()
        eventually(lambda: daemon.pids("net") == [])
    finally:
        os.close(polled)


def test_a_timeout_covers_the_wait_for_room(new_daemon, checkpoint):
    daemon = new_daemon("--device", "cpu", "--budget", "3MiB").start()
    for name in "ab":
        daemon.client.load(checkpoint(name, {"w": torch.randn(1 << 19)}))
    with ThreadPoolExecutor() as pool, daemon.attach("b") as occupant:
        with pytest.raises(weighthost.OutOfMemoryError, match=r"gave up after 0\.3 s"):
            daemon.attach("a", timeout=0.3)
        waiting = pool.submit(daemon.attach, "a", timeout=120)
        assert not waiting.done()
        occupant.close()
        waiting.result().close()


def test_a_timeout_covers_a_daemon_that_stops_after_its_greeting(daemon):
    gives_up = pytest.raises(weighthost.WaitTimeoutError, match="gave up after 0 s")
    with connection.Connection(daemon.socket) as session, stopped(daemon.process), gives_up:
        session.request(messages.List(), messages.Models, deadline=Deadline(0))


def test_few_descriptors_a_suspension_and_a_fork(daemon, new_worker):
    def publish(value):
        weighthost.publish("net", {"w": torch.full((1,), value)}, socket=daemon.socket)

    publish(0)
    worker = new_worker()
    worker("""
        import resource, signal, time, warnings
        model = weighthost.attach('net', follow=True)
        value = lambda: int(model.state_dict()['w'])
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)

        def with_spare(count, action):
            resource.setrlimit(resource.RLIMIT_NOFILE, (100, limits[1]))
            taken = []
            try:
                while True:
                    taken.append(os.dup(0))
            except OSError:
                [os.close(taken.pop()) for _ in range(count)]
            try:
                with warnings.catch_warnings(record=True, action='always') as caught:
                    return action(), ' '.join(str(each.message) for each in caught)
            except weighthost.WeightHostError as error:
                return None, str(error)
            finally:
                [*map(os.close, taken)]
    """)
    for spare in range(8):
        publish(spare + 1)
        got, said = worker(f"with_spare({spare}, value)")
        assert got == spare + 1 or "used up its 100 file descriptors" in said
        assert spare or got == 0
        got, said = worker(f"with_spare({spare}, lambda: weighthost.attach('net').version)")
        assert got == spare + 2 or "ulimit -n" in said
    assert got and worker("value()") == 8

    with stopped(daemon.process):
        forked = "os._exit(value()) if not (child := os.fork()) else os.waitpid(child, 0)[1] >> 8"
        assert worker(forked) == 8
        worker("weighthost._rpc.connection.SILENCE_SECONDS = 1.5")
        worker.send("weighthost.Client().status().models")
        threading.Event().wait(0.2)
        with stopped(worker.process):
            threading.Event().wait(1.6)
    assert worker.result() == 1


def test_compiled_code_may_make_modules_of_its_own(model, x):
    layers = torch.nn.Sequential(torch.nn.Identity(), model.bind(Twice()))
    assert values(compiled(lambda x: torch.nn.Sequential(*layers)[1:](x))(x)) == {1}
