"""The ranks of a process group: moving in step, and DTensors."""

import contextlib
import select
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import programs
import ranks
import weighthost
from processes import Worker, WorkerError, eventually, together

ATTACH = "model = weighthost.attach('net', rank=rank, group=world)"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two ranks, shared by the tests because torch is slow to import."""
    file = tmp_path_factory.mktemp("group") / "store"
    with contextlib.ExitStack() as stack:
        started = (Worker("/nonexistent.sock", {"GLOO_SOCKET_IFNAME": "lo"}) for _ in range(2))
        workers = [stack.enter_context(contextlib.closing(each)) for each in started]
        for rank, worker in enumerate(workers):
            worker.send(f"import gc, ranks, torch; world = ranks.join('{file}', rank := {rank})")
        for worker in workers:
            worker.result()
        together(workers, "known = {*globals(), 'known'}")
        yield workers


@pytest.fixture
def group(pair, daemon):
    together(pair, f"os.environ['WEIGHTHOST_SOCKET'] = {daemon.socket!r}")
    yield pair
    together(pair, "[globals().pop(name) and 0 for name in globals().keys() - known]; gc.collect()")


@pytest.fixture
def publish(daemon):
    with ThreadPoolExecutor(2) as pool:

        def both(mark, devices=("cpu", "cpu"), sizes=(1024, 1024), **options):
            def one(rank):
                place = {"device": devices[rank], "size": sizes[rank], "socket": daemon.socket}
                return ranks.publish("net", mark, rank, **place, **options).version

            return max(pool.map(one, (0, 1)))

        yield both


def failures(group, code):
    """Each rank's error."""
    for worker in group:
        worker.send(code)
    errors = []
    for worker in group:
        with pytest.raises(WorkerError) as caught:
            worker.result()
        errors.append(str(caught.value).splitlines()[-1])
    return errors


def marks(group):
    return together(group, "model.version, ranks.mark_of(model, rank)")


@pytest.mark.parametrize("devices", ["cpu cpu", "cuda:0 cuda:0", "cuda:0 cuda:1"])
@pytest.mark.slow
def test_two_ranks_through_100_updates(devices, daemon, group, publish):
    publish(mark := 1, devices.split())
    together(group, ATTACH)
    for worker in group:
        worker.send("ranks.steps(model, rank, updates=100)")
    # The trainer waits for nobody, so versions also appear in the middle of an update.
    while not select.select([worker.process.stdout for worker in group], [], [], 0)[0]:
        mark += 1
        assert publish(mark, devices.split()) == mark
    first, second = (worker.result() for worker in group)

    assert first == second
    assert all(version == lowest == highest for version, lowest, highest in first)
    assert len({*first}) >= 100
    assert together(group, "model.rebuilds") == [0, 0]
    together(group, "model.refresh()")
    eventually(lambda: {each.version for each in daemon.client.list()} == {mark})


def test_ranks_that_attach_on_either_side_of_an_update(daemon, group, publish):
    publish(1)
    group[0].send(ATTACH)
    eventually(lambda: daemon.pids("net"))
    publish(2)
    group[1](ATTACH)
    group[0].result()
    assert marks(group) == [(2, 2)] * 2


def test_a_version_that_appears_in_the_middle_of_an_update(daemon, group, publish, tmp_path):
    publish(1)
    together(group, ATTACH)
    publish(2)
    group[1](f"ranks.hold_up_the_next_fetch_until('{tmp_path}/go')")
    for worker in group:
        worker.send("model.refresh()")
    eventually(lambda: len(clients(daemon)) == 3)  # Rank 0 has taken version 2.
    publish(3)
    (tmp_path / "go").touch()
    assert [worker.result() for worker in group] == [True] * 2
    assert marks(group) == [(3, 3)] * 2


def test_promote_waits_for_the_group_and_a_rollback_moves_it(daemon, group, publish):
    publish(1)
    together(group, ATTACH)
    publish(2, stage=True)
    assert together(group, "model.refresh()") == [False] * 2
    with pytest.raises(weighthost.WaitTimeoutError, match="is on version 1"):
        daemon.client.promote("net", wait=True, timeout=0)
    assert marks(group) == [(1, 1)] * 2  # Using the model updates no rank by itself.
    with daemon.attach("net@1", rank=0):
        assert together(group, "model.refresh()") == [True] * 2
        daemon.client.promote("net@2", wait=True)
        daemon.client.rollback("net")
    assert together(group, "model.refresh()") == [True] * 2
    assert marks(group) == [(1, 1)] * 2


def test_if_one_rank_cannot_update_none_does(daemon, group, publish):
    publish(1)
    together(group, f"{ATTACH}; layer = model.bind(ranks.Layer(rank))")
    publish(2, sizes=(1024, 2048))
    for error in failures(group, "model.refresh()"):
        assert "MismatchError: on rank 1 of the group" in error
    assert together(group, "model.refresh(), model.rebuilds") == [(False, 0)] * 2
    assert marks(group) == [(1, 1)] * 2
    eventually(lambda: sum("rank 1" in (c.behind or "") for c in clients(daemon)) == 2)

    publish(3)
    group[1]("weights = model._attached.mapped.weights; weights.swap = lambda new: 1 / 0")
    assert all("ZeroDivisionError" in error for error in failures(group, "model.refresh()"))
    assert marks(group) == [(1, 1)] * 2
    group[1]("del weights.swap")
    assert together(group, "model.refresh()") == [True] * 2
    assert together(group, "int(layer()[0])") == [3, 3]
    assert all("different versions" in e for e in failures(group, "model.refresh(3 + rank)"))


def clients(daemon):
    return [client for each in daemon.client.list() for client in each.clients]


def test_a_group_answers_through_the_daemon_s_death(daemon, group, publish):
    publish(1)
    together(group, ATTACH)
    publish(2)
    daemon.kill()
    assert together(group, "model.refresh()") == [False] * 2
    daemon.start()
    eventually(lambda: len(daemon.pids("net")) == 2)
    assert together(group, "model.refresh()") == [False] * 2  # Nobody held version 2.
    assert marks(group) == [(1, 1)] * 2
    publish(3)
    assert together(group, "model.refresh()") == [True] * 2
    assert marks(group) == [(3, 3)] * 2


def test_a_rank_wakes_on_its_group_s_version(group, publish):
    publish(1)
    together(group, ATTACH)
    group[1]("weighthost.sleep()")
    publish(2)
    assert marks(group) == [(1, 1)] * 2
    group[0]("weighthost.sleep()")
    assert together(group, "model.refresh()") == [True] * 2
    assert marks(group) == [(2, 2)] * 2


def test_a_failed_attach_fails_on_all_ranks(daemon, new_daemon, group, publish):
    publish(1)
    code = "weighthost.attach('net', rank=2 * rank, group=world)"
    assert all("there is no rank 2" in error for error in failures(group, code))
    other = new_daemon().start()
    for each in (daemon, other):
        weighthost.publish("whole", ranks.shard(1, 0), socket=each.socket)
    code = f"weighthost.attach('whole', group=world, socket={other.socket!r} if rank else None)"
    assert all("different daemons" in error for error in failures(group, code))
    eventually(lambda: not clients(daemon) and not clients(other))


PARALLEL = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel
    mesh = init_device_mesh("cpu", (2,))
    def split(module):
        plan = {"first": parallel.ColwiseParallel(), "second": parallel.RowwiseParallel()}
        return parallel.parallelize_module(module, mesh, plan)
    def trained(seed):
        return split(ranks.Split(["cpu"] * 2, seed))
    def is_hosted(module):
        return all(ranks.is_hosted(each.to_local()) for each in module.parameters())
"""


@pytest.mark.slow
def test_a_dtensor_s_local_part_is_its_rank_s_shard(daemon, group):
    def expected(seed):
        return [pytest.approx(ranks.answer(ranks.Split(["cpu"] * 2, seed)), abs=1e-5)] * 2

    together(group, PARALLEL)
    assert together(group, "weighthost.publish('net', trained(1)).rank") == [0, 1]
    halves = [daemon.attach("net", rank=rank).state_dict()["first.weight"] for rank in (0, 1)]
    assert torch.equal(torch.cat(halves), ranks.Split(["cpu"] * 2, 1).first.weight)

    together(group, f"{ATTACH}; net = model.bind(split(ranks.Split()))")
    assert together(group, "ranks.answer(net)") == expected(1)
    together(group, "weighthost.publish('net', trained(2).state_dict()); model.refresh()")
    assert together(group, "ranks.answer(net)") == expected(2)
    assert together(group, "is_hosted(net), model.rebuilds") == [(True, 0)] * 2

    assert together(group, "is_hosted(own := trained(3))") == [False] * 2
    assert together(group, "is_hosted(weighthost.share(own))") == [True] * 2
    assert together(group, "ranks.answer(own)") == expected(3)


@pytest.mark.slow
def test_fsdp_publishes_and_is_not_bound(daemon, group):
    together(group, PARALLEL)
    together(group, "from torch.distributed.fsdp import fully_shard")
    together(group, "net = fully_shard(ranks.Split(['cpu'] * 2), mesh=mesh)")
    together(group, "ranks.answer(net)")  # That leaves the root's parameters whole.
    together(group, f"weighthost.publish('net', net); {ATTACH}")
    halves = [daemon.attach("net", rank=rank).state_dict()["second.weight"] for rank in (0, 1)]
    assert torch.equal(torch.cat(halves), ranks.Split(["cpu"] * 2).second.weight)
    for code in ("model.bind(net)", "weighthost.share(net)"):
        assert all("under FSDP" in error for error in failures(group, code))


@pytest.mark.slow
def test_tensor_parallel_transformers_under_run(daemon, new_worker, tmp_path):
    programs.make(tmp_path, "llama")
    tokens = torch.tensor([[1, 2, 3]])
    torch.manual_seed(0)
    expected = programs.llama()(tokens).logits.flatten().tolist()
    group = []
    for rank in map(str, (0, 1)):
        names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        group.append(new_worker(environment=names))
    results = together(
        group,
        f"""
        weighthost.install(strict=True)
        import ranks, torch, transformers
        ranks.join("{tmp_path}/store", int(os.environ["RANK"]))
        net = transformers.AutoModelForCausalLM.from_pretrained("{tmp_path}/llama", tp_plan="auto")
        parts = [getattr(each, "_local_tensor", each) for each in net.parameters()]
        all(map(ranks.is_hosted, parts)), net(torch.tensor([[1, 2, 3]])).logits.flatten().tolist()
        """,
    )
    assert results == [(True, pytest.approx(expected, abs=1e-4))] * 2
