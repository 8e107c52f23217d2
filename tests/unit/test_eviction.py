"""Who gives way under a budget, and where to. There is no daemon, and no segment has any bytes.

As a program, this stands in for the loader that parks: it answers each Exchange with empty files.
"""

import asyncio
import dataclasses
import os
from pathlib import Path

import pytest

from load_results import load_result
from processes import TESTS
from weighthost import ClientInfo, OutOfMemoryError, WeightHostError
from weighthost._protocol import messages
from weighthost._protocol.manifest import Part
from weighthostd.common import job_channel
from weighthostd.config.parse import Flags, read_settings
from weighthostd.config.settings import Size
from weighthostd.core import jobs
from weighthostd.core.history import Version
from weighthostd.core.pool import PARKED
from weighthostd.core.replicas import (
    Lease,
    ProcessId,
    Program,
    ReloadSpec,
    Replica,
    Residency,
    Source,
)
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.lifecycle.unparking import unpark
from weighthostd.loader.daemon_channel import DaemonChannel
from weighthostd.state.notify import Notifier
from weighthostd.workers.subprocesses import Subprocess

GPU, SIZE = "GPU-00000000-1111-2222-3333-444444444444", 100
DEVICE, HOST, DROPPED = Residency.DEVICE, Residency.HOST, Residency.DROPPED


def answer_exchanges():
    daemon, empty = DaemonChannel(job_channel.to_daemon()), os.open(os.devnull, os.O_RDONLY)
    while True:
        job, _ = daemon.receive()
        if isinstance(job, jobs.Ping):
            daemon.send(job)
        elif job.name == "faulty" or (job.name == "stuck" and job.back):
            daemon.send(messages.Failure("failed", "the copy failed"))
        else:
            for index in range(len(job.out)):
                daemon.ask(jobs.Parked(index), messages.Reserved, [empty])
            daemon.send(jobs.Done(), [empty] * len(job.back))
            daemon.send(jobs.Idle((GPU,), (int(os.environ.get("CONTEXT_BYTES", 0)),)))


class Host:
    """Room for two models on the GPU, and for `parked` more in host memory."""

    def __init__(self, directory, parked=9, **settings):
        budgets = {GPU: Size(2 * SIZE), PARKED: Size(parked * SIZE)}
        now = dataclasses.replace(read_settings(Flags()), budgets=budgets, **settings)
        self.state = Daemon(directory, Notifier(), now)
        self.evictor, self.budgets = self.state.evictor, self.state.budgets
        self.budgets.names[GPU] = "cuda:0"

    async def load(self, name, *, readable=True, pinned=False):
        await self.evictor.reserve(name, GPU, SIZE)
        self.budgets.reserved[GPU] -= SIZE
        parts = tuple(Part(os.urandom(16), "vmm", SIZE // 2) for _ in range(2))
        loaded = load_result(parts, "cuda:0", GPU)
        reload = ReloadSpec(messages.Load(name, messages.Origin(name)), ()) if readable else None
        replica = Replica(os.urandom(16), name, 1, Source(b"", name), loaded, reload, pinned=pinned)
        empty = os.open(os.devnull, os.O_RDONLY)
        self.state.take(replica, parts, GPU, [empty, empty])
        os.close(empty)
        self.state.catalog.add([replica], Version(source=name))
        return replica

    async def idle_build(self, name, *, by_content=False):
        build = await self.load(name, readable=False)
        build.source = Source(bytes(32), "published by a worker (uid 0)")
        build.transient, build.used_at = True, 1.0
        build.loaded = dataclasses.replace(build.loaded, bytes=SIZE)
        self.state.catalog.version(build).by_content = by_content
        return build

    async def use(self, replica):
        with self.state.in_use(replica):
            await unpark(self.state, replica)
            self.state.catalog.touch(replica)

    def attach(self, replica, *, may_sleep=False):
        def sleep(frame):
            assert frame == messages.PleaseSleep()
            lease.client = dataclasses.replace(lease.client, asleep=True)
            self.state.catalog.attach(lease)

        client = ClientInfo(0, 1, f"{replica.name}-user")
        lease = Lease(replica, client, sleep, ProcessId(0, 1), may_sleep=may_sleep)
        self.state.catalog.attach(lease)
        return lease

    def places(self):
        assert self.state.pool.usage[GPU] <= 2 * SIZE and not self.budgets.reserved[GPU]
        return {replica.name: replica.residency for replica in self.state.catalog}


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    start = Subprocess.__init__
    monkeypatch.setattr(Subprocess, "__init__", lambda self, *_: start(self, Path(__file__).stem))
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parent}{os.pathsep}{TESTS}")


def on_a_host(**options):
    """Run an async test on a Host, which has to close every descriptor that it opens."""

    def decorate(test):
        async def run(directory):
            host, before = Host(directory, **options), len(os.listdir("/proc/self/fd"))
            async with asyncio.timeout(30):
                await test(host)
                for name in host.state.catalog.names():
                    host.state.catalog.withdraw(host.state.catalog.listed(name))
                await host.state.close()
            assert len(os.listdir("/proc/self/fd")) <= before

        def in_a_loop(tmp_path):
            (directory := tmp_path / "s.state").mkdir()
            asyncio.run(run(directory))

        return in_a_loop

    return decorate


@on_a_host()
async def test_the_least_recently_used_model_is_parked(host):
    a, b = await host.load("a"), await host.load("b")
    await host.use(a)
    await host.load("c")
    assert host.places() == {"a": DEVICE, "b": HOST, "c": DEVICE}
    await host.use(b)
    assert host.places() == {"a": HOST, "b": DEVICE, "c": DEVICE}
    assert host.evictor.mover.kept_bytes == SIZE, "a model that returns keeps its host copy"


@on_a_host(parked=1, loader_idle=0)
async def test_two_full_budgets_trap_no_model(host):
    a, b, _ = [await host.load(name, readable=False) for name in "abc"]
    with pytest.raises(OutOfMemoryError, match="not enough can be parked"):
        await host.load("d")
    for replica in (a, b, a):
        await asyncio.gather(host.use(replica), host.use(replica))
        assert host.places()[replica.name] == DEVICE and not replica.busy
    assert host.state.pool.usage[PARKED] == SIZE and not host.evictor.mover.kept_bytes


@on_a_host(parked=1)
async def test_only_what_can_be_read_again_is_dropped(host):
    await host.load("a")
    await host.load("b", readable=False)
    for name in "cde":
        await host.load(name)
    assert host.places() == {"a": DROPPED, "b": HOST, "c": DROPPED, "d": DEVICE, "e": DEVICE}


@on_a_host()
async def test_a_model_whose_copy_fails_is_dropped_if_it_can_be(host):
    await host.load("faulty")
    await host.load("b")
    await host.load("c")
    assert host.places() == {"faulty": DROPPED, "b": DEVICE, "c": DEVICE}


@on_a_host()
async def test_a_model_whose_copy_fails_stays_if_it_must(host):
    await host.load("faulty", readable=False)
    await host.load("b")
    await host.load("c")
    assert host.places() == {"faulty": DEVICE, "b": HOST, "c": DEVICE}


@on_a_host()
async def test_a_model_that_fails_to_return_stays_parked(host):
    replica = await host.load("stuck", readable=False)
    await host.evictor.park("stuck")
    with pytest.raises(WeightHostError, match="the copy failed"):
        await host.use(replica)
    assert host.places() == {"stuck": HOST}


@on_a_host()
async def test_what_is_pinned_or_in_use_stays(host):
    await host.load("a", pinned=True)
    lease = host.attach(await host.load("b"))
    with pytest.raises(OutOfMemoryError, match=r"(?s)a@1: 100 B, pinned.*in use by b-user"):
        await host.load("c")
    host.state.catalog.release(lease)


@on_a_host()
async def test_clients_are_asked_to_sleep_in_the_same_order(host):
    a, b = await host.load("a"), await host.load("b")
    leases = [host.attach(each, may_sleep=True) for each in (a, b)]
    await host.use(a)
    await host.load("c", pinned=True)
    assert host.places() == {"a": DEVICE, "b": HOST, "c": DEVICE}
    leases.append(host.attach(a))
    with pytest.raises(OutOfMemoryError):  # One client that stays awake keeps the model.
        await host.load("d")
    assert [lease.client.asleep for lease in leases] == [False, True, False]
    for lease in leases:
        host.state.catalog.release(lease)


@on_a_host()
async def test_a_waking_client_s_room_is_kept_from_the_next(host):
    await host.load("a")
    await host.load("b", pinned=True)
    await host.evictor.reserve_context("first", messages.MakeRoom(GPU, SIZE, 0))
    assert host.places() == {"a": HOST, "b": DEVICE}
    with pytest.raises(OutOfMemoryError, match="waking needs 100 B more"):
        await host.evictor.reserve_context("second", messages.MakeRoom(GPU, SIZE, SIZE))
    host.evictor.end("first")
    await host.evictor.reserve_context("second", messages.MakeRoom(GPU, SIZE, SIZE))


@on_a_host()
async def test_programs_and_models_give_way_in_one_order(host):
    def start(pid):
        def sleep(_):
            asked.append(waiter.waits_for)
            program.asleep, program.contexts = True, {}

        client, use = ClientInfo(0, pid, f"p{pid}"), host.state.catalog.next_use()
        ids = ProcessId(0, pid), ProcessId(0, -pid)
        program = Program(*ids, client, sleep, contexts={GPU: SIZE}, last_used=use)
        return host.evictor.programs.setdefault(pid, program)

    async def make_room(size):
        request = messages.MakeRoom(GPU, size, 0)
        await host.evictor.reserve_context("waker", request, waiter.supervisor)

    asked, waiter, old = [], start(7), start(8)
    lease = host.attach(model := await host.load("a"), may_sleep=True)
    host.state.catalog.touch(model)
    new = start(9)
    with pytest.raises(OutOfMemoryError):  # Nobody is asked in vain.
        await make_room(4 * SIZE)
    await make_room(2 * SIZE)
    assert [each.asleep for each in (waiter, old, lease.client, new)] == [False, True, True, False]
    assert asked == ["room on the GPU, until p8 (pid 8, uid 0) sleeps"] and not waiter.waits_for
    host.state.catalog.release(lease)


@on_a_host()
async def test_an_idle_loader_goes_if_its_context_passes_the_budget(host):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTEXT_BYTES", str(SIZE + 1))
        await host.load("a")
        await host.load("b")
        await host.evictor.park("a")
    watching = asyncio.create_task(host.evictor.watch_loaders())
    for _ in range(3000):
        await asyncio.sleep(0.01)
        if not host.state.loaders.live:
            break
    watching.cancel()
    assert host.state.loaders.context_bytes(GPU) == 0 and host.places()["b"] == DEVICE


@on_a_host()
async def test_an_idle_build_goes_before_a_model_is_parked(host):
    await host.load("a")
    await host.idle_build("idle")
    host.attach(await host.idle_build("used"))
    assert host.places() == {"a": DEVICE, "used": DEVICE}
    await host.load("b")
    assert host.places() == {"a": HOST, "used": DEVICE, "b": DEVICE}
    host.state.catalog.release(*host.state.catalog.ready("used")[0].leases)
    await host.evictor.reserve_context("waker", messages.MakeRoom(GPU, SIZE, 0))
    assert host.places() == {"a": HOST, "b": DEVICE}


@on_a_host()
async def test_large_idle_builds_leave_room_for_a_process_s_own_load(host):
    host.budgets.totals[GPU] = 20 * SIZE
    await host.idle_build("keyed")
    await host.idle_build("found", by_content=True)
    host.evictor.builds.trim(GPU)
    await host.evictor.clear_for_a_load(GPU)
    assert host.places().keys() == {"keyed", "found"}
    host.budgets.totals[GPU] = 2 * SIZE
    host.evictor.builds.trim(GPU)
    assert host.places().keys() == {"keyed"}
    await host.evictor.clear_for_a_load(GPU)
    assert not host.places()


if __name__ == "__main__":
    answer_exchanges()
