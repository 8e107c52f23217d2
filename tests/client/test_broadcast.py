"""`broadcast`, between real daemons, over a real process group."""

import contextlib
import json
import os

import pytest
import torch

import stock
import weighthost
from processes import Daemon, Worker, WorkerError, eventually, together
from weighthost._segments import layout
from weighthost._segments.cuda import gpus
from weighthost._segments.vmm import Vmm

MiB = 1 << 20
RANKS = 3

SET_UP = """
import dataclasses, datetime, torch, torch.distributed as dist
from weighthost.integrations.distributed import broadcast

def send(name, *arguments, **options):
    try:
        model = broadcast(name, *arguments, **options)
    except weighthost.WeightHostError as error:
        return type(error).__name__, str(error)
    return model.version, model.state, model.received_bytes
"""

DIE_HALF_WAY = """
real, calls = dist.batch_isend_irecv, []
def dying(operations):
    calls.append(0)
    return os._exit(1) if len(calls) == 5 else real(operations)
dist.batch_isend_irecv = dying
"""


@contextlib.contextmanager
def group(count, backend, store, environment=lambda rank: {}):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
    loopback |= {"NCCL_NET_PLUGIN": "none", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    with contextlib.ExitStack() as owned:
        workers = [
            owned.enter_context(contextlib.closing(Worker("", loopback | environment(rank))))
            for rank in range(count)
        ]
        for rank, worker in enumerate(workers):
            worker.send(
                f"{SET_UP}\ndist.init_process_group({backend!r}, 'file://{store}', rank={rank}, "
                f"world_size={count}, timeout=datetime.timedelta(seconds=40))"
            )
        for worker in workers:
            worker.result()
        yield workers


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with group(RANKS, "gloo", tmp_path_factory.mktemp("group") / "store") as workers:
        yield workers


@pytest.fixture(scope="module")
def running():
    with contextlib.ExitStack() as owned:
        yield [owned.enter_context(contextlib.closing(Daemon())).start() for _ in range(RANKS)]


@pytest.fixture
def nodes(running, ranks):
    """A daemon for each rank. They are emptied between tests, which is quicker than a start."""
    use(ranks, running)
    yield running
    for node in running:
        for name in {model.name for model in node.client.list()}:
            node.client.unload(name, force=True)


@pytest.fixture
def name(request):
    """Of this test's own, so that its versions count from 1."""
    return request.node.name[-40:]


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(layout.lay_out, "__defaults__", (2 * MiB,))


def use(ranks, daemons):
    for rank, daemon in zip(ranks, daemons, strict=True):
        rank(f"os.environ['WEIGHTHOST_SOCKET'] = {daemon.socket!r}")


def weights(device="cpu", count=10, seed=0):
    """Each tensor fills a segment."""
    random = torch.Generator().manual_seed(seed)
    return {f"w{at}": torch.randn(MiB // 2, generator=random).to(device) for at in range(count)}


def assert_hosts(daemon, name, tensors, **options):
    with daemon.attach(name, **options) as model:
        hosted = model.state_dict()
        assert hosted.keys() == tensors.keys()
        for key, tensor in tensors.items():
            assert hosted[key].device == tensor.device and torch.equal(hosted[key], tensor), key


def digests(daemons, name):
    current = (v for d in daemons for v in d.client.history(name) if v.state == "current")
    return {(each.digest, each.files_digest) for each in current}


def test_only_what_a_node_lacks_is_sent(ranks, nodes, name, device):
    first = weights(device) | {"large": torch.rand(9 * MiB + 3, device=device)}
    first |= {"odd": torch.rand(5, device=device), "empty": torch.rand(0, device=device)}
    first["tied"] = first["w0"][8:]
    weighthost.publish(name, first, socket=nodes[0].socket, metadata={"step": 1})
    (_, _, none), *received = together(ranks, f"send({name!r})")
    assert none == 0 and received[0] == received[1]
    assert received[0] == (1, "ready", pytest.approx(56 * MiB, abs=1024))
    for node in nodes:
        assert_hosts(node, name, first)
        assert node.client.history(name)[0].metadata == {"step": 1}

    # The change is at the end of a tensor, where the prefix hashes do not see it.
    second = first | {"w3": first["w3"].clone()}
    second["w3"][-1] += 1
    with nodes[2].attach(name, follow=True) as follower:
        weighthost.publish(name, second, socket=nodes[0].socket)
        sent = together(ranks, f"send({name!r})")
        assert sent == [(2, "ready", 0), (2, "ready", 2 * MiB), (2, "ready", 2 * MiB)]
        with follower.hold():
            assert torch.equal(follower.state_dict()["w3"], second["w3"])
        assert follower.rebuilds == 0

    # One node is level, and the other has lost everything.
    nodes[1].client.unload(name, force=True)
    sent = together(ranks, f"send({name!r})")
    assert sent == [(2, "ready", 0), (3, "ready", received[0][2]), (2, "ready", 0)]
    assert_hosts(nodes[1], name, second)
    assert len(digests(nodes, name)) == 1


def test_segments_of_another_name_are_used_and_its_other_tensors_stay(ranks, nodes, name):
    base = weights(count=2) | {"kept": torch.rand(MiB // 4), "secret": torch.rand(MiB // 4)}
    tune = {key: tensor for key, tensor in base.items() if key != "secret"}
    for node in nodes[:2]:
        weighthost.publish("base", base, socket=node.socket)
    assert weighthost.publish(name, tune, socket=nodes[0].socket).common_bytes == 5 * MiB
    assert [each[2] for each in together(ranks, f"send({name!r})")] == [0, 0, 5 * MiB]
    for node in nodes:
        assert_hosts(node, name, tune)


def test_ranks_that_share_a_daemon_receive_once(ranks, nodes, name):
    weighthost.publish(name, tensors := weights(count=2), socket=nodes[0].socket)
    use(ranks, [nodes[1], nodes[1], nodes[0]])
    sent = together(ranks, f"send({name!r}, src=2)")
    assert sent == [(1, "ready", 4 * MiB), (1, "ready", 0), (1, "ready", 0)]
    assert_hosts(nodes[1], name, tensors)

    use(ranks, [nodes[0], nodes[0], nodes[0]])
    assert together(ranks, f"send({name!r}, src=1)") == [(1, "ready", 0)] * RANKS


def test_a_subgroup_takes_a_global_rank_as_its_source(ranks, nodes, name):
    together(ranks, "pair = dist.new_group([1, 2])")
    weighthost.publish(name, tensors := weights(count=1), socket=nodes[2].socket)
    outsider, *members = together(ranks, f"send({name!r}, 2, pair)")
    assert outsider[0] == "UsageError" and "not in the group" in outsider[1]
    assert members == [(1, "ready", 2 * MiB), (1, "ready", 0)]
    assert_hosts(nodes[1], name, tensors)
    assert nodes[0].client.list() == []


def test_a_staged_version_is_promoted_everywhere_or_left_staged(ranks, nodes, name):
    weighthost.publish(name, weights(count=1), socket=nodes[0].socket, stage=True)
    for kind, message in together(ranks, f"send({name!r})"):
        assert kind == "ModelNotFoundError" and f"{name}@1" in message
    sent = together(ranks, f"send('{name}@1', stage=True)")
    assert [state for _, state, _ in sent] == ["staged"] * RANKS
    weighthost.publish(name, second := weights(count=1, seed=1), socket=nodes[0].socket, stage=True)
    assert [state for _, state, _ in together(ranks, f"send('{name}@2')")] == ["ready"] * RANKS
    for node in nodes:
        assert_hosts(node, name, second)


def test_promoting_what_was_broadcast_as_staged_leaves_no_twin(ranks, nodes, name):
    for seed in (1, 2):
        weighthost.publish(name, weights(count=1, seed=seed), socket=nodes[0].socket, stage=True)
        together(ranks, f"send('{name}@{seed}', stage=True)")
    together(ranks, f"send('{name}@2')")
    for node in nodes:
        assert_hosts(node, name, weights(count=1, seed=2))
        assert [each.version for each in node.client.history(name) if each.state == "staged"] == [1]


@pytest.mark.parametrize("model", ["stateful", pytest.param("frozen", marks=pytest.mark.slow)])
def test_a_package_travels_with_its_code(ranks, nodes, name, package, model, device):
    if (model, device) == ("frozen", "cuda"):
        pytest.skip("only the CPU has opaque layouts")
    path = package(model, device)
    weighthost.publish(name, weights(count=1), socket=nodes[1].socket)
    ours = nodes[0].client.load(path, name)
    assert [state for _, state, _ in together(ranks, f"send({name!r})")] == ["ready"] * RANKS
    expected = stock.expected(path, model, device)
    for node in nodes[1:]:
        theirs = node.client.show(name)
        for field in ("runners", "unshared", "bytes", "private_bytes", "device"):
            assert getattr(theirs, field) == getattr(ours, field), field
        with node.attach(name) as attached:
            assert stock.answers(attached, model, device) == expected
    assert len(digests(nodes, name)) == 1
    assert [received for _, _, received in together(ranks, f"send({name!r})")] == [0] * RANKS


def test_a_package_is_read_from_any_kind_of_segment(ranks, nodes, name, package, kind):
    path = package("relu", kind.device)
    nodes[0].client.load(path, name, handles=kind.handles)
    together(ranks, f"send({name!r})")
    with nodes[2].attach(name) as attached:
        assert stock.answers(attached, "relu", kind.device) == stock.expected(
            path, "relu", kind.device
        )


def test_a_package_is_refused_where_its_code_cannot_run(ranks, nodes, name, package):
    nodes[0].client.load(package("relu", "cpu"), name)
    ranks[1]("import platform; real, platform.machine = platform.machine, lambda: 's390x'")
    try:
        answers = together(ranks, f"send({name!r})")
    finally:
        ranks[1]("platform.machine = real")
    for kind, message in answers:
        assert kind == "IncompatibleError" and "rank 1: " in message and "s390x" in message
    assert nodes[2].client.list() == []


def test_small_files_travel(ranks, nodes, name, checkpoint, tmp_path):
    checkpoint("model.safetensors", weights(count=1))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "none"}))
    (tmp_path / "tokenizer.json").write_text('{"first": 1}')
    (tmp_path / "merges.txt").write_text("")
    nodes[0].client.load(tmp_path, name, device="cpu")
    together(ranks, f"send({name!r})")
    (before,) = digests(nodes, name)

    (tmp_path / "tokenizer.json").write_text('{"other": 2}')
    nodes[0].client.load(tmp_path, name)
    assert 0 < together(ranks, f"send({name!r})")[1][2] < 100
    (after,) = digests(nodes, name)
    assert after[0] == before[0] and after[1] != before[1]


def test_a_set_of_shards_travels(ranks, nodes, name, device):
    def publish(seeds):
        for rank, seed in enumerate(seeds):
            ranks[rank].send(
                f"torch.manual_seed({seed}); shard = {{'w': torch.rand({MiB}).to({device!r})}}\n"
                f"weighthost.publish({name!r}, shard, rank={rank}, world_size=2,"
                f" socket={nodes[0].socket!r}).version"
            )
        return [rank.result() for rank in ranks[:2]]

    for seeds, version, size in (((0, 1), 1, 8), ((0, 2), 2, 4)):
        assert publish(seeds) == [version] * 2
        assert together(ranks, f"send({name!r})")[2] == (version, "ready", size * MiB)
        for rank, seed in enumerate(seeds):
            torch.manual_seed(seed)
            assert_hosts(nodes[2], name, {"w": torch.rand(MiB).to(device)}, rank=rank)
    assert together(ranks, f"send({name!r})") == [(2, "ready", 0)] * RANKS
    assert len(digests(nodes, name)) == 1


def test_a_version_goes_to_cuda_and_cpu_as_named_and_stays_there(ranks, nodes, name, cuda):
    weighthost.publish(name, weights(count=2), socket=nodes[0].socket)
    for rank, device in zip(ranks, ([], ["cuda:0", "cpu"], "cuda"), strict=True):
        rank.send(f"send({name!r}, device={device!r})")
    assert [rank.result()[2] for rank in ranks] == [0, 4 * MiB, 4 * MiB]
    weighthost.publish(name, second := weights(count=2, seed=1), socket=nodes[0].socket)
    together(ranks, f"send({name!r})")
    assert {model.device for model in nodes[1].client.list()} == {"cuda:0", "cpu"}
    for node in nodes[1:]:
        assert_hosts(node, name, {key: each.cuda() for key, each in second.items()})
    assert len(digests(nodes, name)) == 1


def test_damage_on_the_way_is_noticed_and_changes_nothing(ranks, nodes, name, device):
    weighthost.publish(name, first := weights(device, 2), socket=nodes[0].socket)
    together(ranks, f"send({name!r})")
    weighthost.publish(name, weights(device, 2, seed=1), socket=nodes[0].socket)
    ranks[2](
        """
        real = dist.batch_isend_irecv
        def damaging(operations):
            for work in real(operations):
                work.wait()
            operations[0].tensor[-1] ^= 1
            return []
        dist.batch_isend_irecv = damaging
        """
    )
    try:
        answers = together(ranks, f"send({name!r})")
    finally:
        ranks[2]("dist.batch_isend_irecv = real")
    for kind, message in answers:
        assert kind == "MismatchError" and "rank 2: " in message and "rank 1" not in message
    for node in nodes[1:]:
        assert node.states() == {f"{name}@1": "ready"}
        assert_hosts(node, name, first)


def test_a_failure_on_one_rank_is_raised_on_all(ranks, nodes, name, new_daemon):
    def assert_all_say(kind, *phrases):
        for rank in ranks:
            theirs, message = rank.result()
            assert theirs == kind and all(phrase in message for phrase in phrases), message

    def send(*calls):
        for rank, call in zip(ranks, calls * (RANKS // len(calls)), strict=True):
            rank.send(f"send({call})")

    send(repr(name))
    assert_all_say("ModelNotFoundError", f"rank 0: no model called {name}")
    weighthost.publish(name, weights(count=2), socket=nodes[0].socket)
    send(repr(name), "'other'", repr(name))
    assert_all_say("UsageError", "same name", "rank 1")
    send(repr(name), repr(name), "5")
    assert_all_say("UsageError", "rank 2: ", "must be a string")
    send(repr(name), f"{name!r}, device='tpu'", repr(name))
    assert_all_say("UsageError", "rank 1: ", "not a device")
    send(f"{name!r}, src=7")
    assert_all_say("UsageError", "src must be")

    small = new_daemon().configure('budget.cpu = "3MiB"')
    use(ranks, [nodes[0], nodes[1], small])
    send(repr(name))
    assert_all_say("DaemonUnavailableError", "rank 2: no daemon is listening")
    small.start()
    send(repr(name))
    assert_all_say("OutOfMemoryError", "rank 2: ", "no daemon's current version has changed")
    assert nodes[1].client.list() == []
    eventually(lambda: nodes[1].client.status().resident_bytes == 0)


def test_without_a_process_group_it_says_so():
    from weighthost.integrations.distributed import broadcast

    with pytest.raises(weighthost.UsageError, match="init_process_group"):
        broadcast("policy")


@pytest.mark.slow
def test_a_rank_that_dies_half_way_leaves_the_old_version(running, name, tmp_path):
    weighthost.publish(name, first := weights(count=1), socket=running[1].socket)
    weighthost.publish(name, weights(seed=1), socket=running[0].socket)
    with group(2, "gloo", tmp_path / "store") as pair:
        use(pair, running[:2])
        pair[0](DIE_HALF_WAY)
        pair[0].send(f"send({name!r})")
        with pytest.raises(WorkerError, match="RuntimeError"):
            pair[1](f"send({name!r})")
        assert running[1].states() == {f"{name}@1": "ready"}
        assert_hosts(running[1], name, first)
        eventually(lambda: running[1].client.status().resident_bytes == 2 * MiB)
    for node in running[:2]:
        node.client.unload(name, force=True)


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "as two hosts"])
def test_cuda_and_host_segments_over_nccl(cuda, running, name, tmp_path, count):
    """NCCL refuses two ranks on one GPU of one host, so each gets a host's name of its own."""
    nodes = running[:count]
    hosts = lambda rank: {"NCCL_HOSTID": f"{os.getpid()}-{rank}"}  # noqa: E731
    with group(count, "nccl", tmp_path / "store", hosts) as members:
        use(members, nodes)
        for device in ("cuda", "cpu"):
            tensors = weights(device, 3) | {"large": torch.rand(9 * MiB, device=device)}
            weighthost.publish(each := f"{name}-{device}", tensors, socket=nodes[0].socket)
            sent = together(members, f"send({each!r})")
            assert sent == [(1, "ready", 0), (1, "ready", 42 * MiB)][:count]
            for node in nodes:
                assert_hosts(node, each, tensors)
                node.client.unload(each, force=True)


@pytest.mark.slow
def test_a_receiver_that_dies_is_an_error_in_the_trainer(running, name, tmp_path, device):
    backend = "nccl" if device == "cuda" else "gloo"
    weighthost.publish(name, weights(device), socket=running[0].socket)
    hosts = lambda rank: {"NCCL_HOSTID": f"{os.getpid()}-{rank}"}  # noqa: E731
    with group(2, backend, tmp_path / "store", hosts) as pair:
        use(pair, running[:2])
        trainer, receiver = pair
        receiver(DIE_HALF_WAY)
        receiver.send(f"send({name!r})")
        with pytest.raises(WorkerError, match=r"RuntimeError|DistBackendError"):
            trainer(f"send({name!r})")
        step = f"weighthost.publish({name!r}, {{'w': torch.ones(9, device={device!r})}}).version"
        assert trainer(step) == 2
        if backend == "nccl":  # Its watchdog would end the trainer a minute after seeing an error.
            own = "dist.group.WORLD._get_backend(torch.device('cuda'))"
            assert trainer(f"{own}.get_error().name") == "SUCCESS"
    assert running[1].client.list() == []
    running[0].client.unload(name, force=True)


def test_a_broadcast_goes_over_a_twin_of_the_group(ranks, nodes, name):
    """As it does with NCCL. This fails if the private calls that make a twin change."""
    together(
        ranks,
        """
        from unittest import mock
        from weighthost.integrations._nccl import twin_of
        pair = dist.new_group([1, 2])
        def over_a_twin(name, group):
            with twin_of(group, torch.device("cpu"), dist.ProcessGroupGloo) as twin:
                with mock.patch.object(dist, "get_backend_config", return_value="cpu:gloo"):
                    return send(name, 2, twin), twin is not group, id(twin)
        """,
    )
    weighthost.publish(name, tensors := weights(count=1), socket=nodes[2].socket)
    first, second = (together(ranks[1:], f"over_a_twin({name!r}, pair)")[0] for _ in range(2))
    assert first[:2] == ((1, "ready", 2 * MiB), True) and second[1:] == first[1:]
    assert_hosts(nodes[1], name, tensors)


def test_vmm_segments_are_fit_for_rdma_where_the_device_allows_it(cuda):
    from cuda.bindings import driver

    capable = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
    with Vmm(gpu := gpus()[0]) as kind, gpu.current():
        status, answer = driver.cuPointerGetAttribute(capable, kind.create(MiB).address)
    assert (status, bool(answer)) == (driver.CUresult.CUDA_SUCCESS, gpu.has_rdma)
