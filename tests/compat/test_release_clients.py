"""A released client works with today's daemon, and what a release pickled opens."""

import dataclasses
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ranks
import stock
import weighthost
from processes import WorkerError, eventually
from releases import RELEASES


def linear(value):
    return {"weight": torch.full((2, 4), value), "bias": torch.zeros(2)}


def test_load_call_park_and_unload_a_package(kind, daemon, released, package):
    path, device = package("relu", kind.device), kind.device
    expected = stock.expected(path, "relu", device)
    call = f"stock.answers(model, 'relu', {device!r})"
    assert released(f"client.load({str(path)!r}, handles={kind.handles!r}).state") == "ready"
    assert released(f"model = weighthost.attach('relu'); {call}") == expected
    assert released("[each.pid for each in client.show('relu').clients]") == [released.pid]
    released("model.close()")
    eventually(lambda: not daemon.pids("relu"))
    assert released("client.park('relu').state") == "parked"
    assert released(f"model = weighthost.load_package({str(path)!r}); {call}") == expected
    assert released("[each.name for each in client.unload('relu', force=True)]") == ["relu"]


def test_bind_publish_follow_and_roll_back(device, daemon, released, checkpoint):
    released(f"""
        client.load({str(checkpoint("net", linear(1.0)))!r}, device={device!r})
        model, first = weighthost.attach('net', follow=True), weighthost.attach('net@1')
        net = model.bind(torch.nn.Linear(4, 2, device='meta'))
        answer = lambda: (net(torch.ones(4, device=model.device)).tolist(), model.version)
    """)
    assert released("answer()") == ([4, 4], 1)
    published = released(f"""
        weights = dict(weight=torch.full((2, 4), 2.0), bias=torch.zeros(2))
        weighthost.publish('net', weights, device={device!r}).version
    """)
    assert published == 2
    eventually(lambda: released("answer()") == ([8, 8], 2))
    assert released("first.state_dict()['weight'].sum().item()") == 8
    assert released("client.rollback('net').version") == 1
    eventually(lambda: released("answer()") == ([4, 4], 1))


def test_a_publisher_finds_the_equal_tensors_that_the_other_side_loaded(
    device, released, checkpoint
):
    """This needs both sides to compute the same prefix hash."""
    path = checkpoint("base", {"w": torch.arange(1 << 20, dtype=torch.float32)})
    common_bytes = released(f"""
        client.load({str(path)!r}, device={device!r})
        weights = dict(w=torch.arange(1 << 20, dtype=torch.float32), own=torch.ones(3))
        weighthost.publish('tune', weights, device={device!r}).common_bytes
    """)
    assert common_bytes >= 4 << 20


def test_hand_back_after_a_restart(device, daemon, released):
    released(f"""
        weighthost.publish('net', dict(w=torch.arange(3.0)), device={device!r})
        model = weighthost.attach('net')
    """)
    daemon.kill().start().client.wait("net")
    assert daemon.states() == {"net@1": "ready"} and daemon.pids("net") == [released.pid]
    with daemon.attach("net") as model:
        assert model.state_dict()["w"].tolist() == [0, 1, 2]


def test_weightctl_and_errors(release, daemon, released, checkpoint):
    def weightctl(*arguments):
        return release.weightctl("--socket", daemon.socket, *arguments)

    weightctl("load", checkpoint("net", linear(1.0)), "--device", "cpu", "--pin")
    (listed,) = json.loads(weightctl("list", "--json"))
    assert (listed["name"], listed["state"], listed["pinned"]) == ("net", "ready", True)
    assert json.loads(weightctl("show", "net", "--json"))["tensors"] == 2
    assert json.loads(weightctl("status", "--json"))["pid"] == daemon.process.pid
    assert "weighthost_ready 1" in released("client.metrics()")
    raised = released("""
        try:
            client.show('absent')
        except weighthost.WeightHostError as error:
            raised = type(error).__name__
        raised
    """)
    assert raised == "ModelNotFoundError"


def test_a_bound_module_that_the_release_saved(release, device, released, tmp_path):
    released(f"""
        weights = dict(weight=torch.ones(2, 4), bias=torch.zeros(2))
        weighthost.publish('net', weights, device={device!r})
        net = weighthost.attach('net').bind(torch.nn.Linear(4, 2, device='meta'))
        torch.save(net, {str(tmp_path / "net.pt")!r})
    """)
    net = torch.load(tmp_path / "net.pt", weights_only=False)
    if release == RELEASES[0]:  # Later releases leave their hooks out of the file.
        assert net._forward_pre_hooks, "the file names none of the project's classes"
    assert net(torch.ones(4, device=device)).tolist() == [4, 4]


def test_pickles_that_the_release_made(daemon, released, package):
    daemon.client.load(package("relu", "cpu"))
    client = pickle.loads(released(f"pickle.dumps(weighthost.Client({daemon.socket!r}))"))
    assert client.status().pid == daemon.process.pid

    released("""
        model = weighthost.attach('relu')
        details, status = client.show('relu'), client.status()
        reports = [details, *details.clients, *details.runners, status, *status.devices]
        reports += [*client.list(), weighthost.Unshared('why', 1, ('w',))]
        reports += client.history('relu') if hasattr(client, 'history') else []
        public = [getattr(weighthost, name) for name in weighthost.__all__]
        classes = [each for each in public if isinstance(each, type)]
        errors = [cls('why') for cls in classes if issubclass(cls, Exception)]
    """)
    assert released("{*map(type, reports)} == {*filter(dataclasses.is_dataclass, classes)}")
    for name, text, data in released(
        "[(type(each).__name__, str(each), pickle.dumps(each)) for each in errors]"
    ):
        error = pickle.loads(data)
        assert (type(error), str(error)) == (getattr(weighthost, name), text)
    for name, fields, data in released(
        "[(type(each).__name__, dataclasses.asdict(each), pickle.dumps(each)) for each in reports]"
    ):
        report = pickle.loads(data)
        assert type(report) is getattr(weighthost, name)
        assert cut_to(fields, dataclasses.asdict(report)) == fields


def cut_to(released, today):
    """Today's report, without the fields that have been added since the release."""
    if isinstance(released, dict):
        return {name: cut_to(value, today[name]) for name, value in released.items()}
    if isinstance(released, tuple):
        return tuple(cut_to(*pair) for pair in zip(released, today, strict=True))
    return today


def test_a_client_from_before_shards_never_takes_one_for_the_model(release, daemon, released):
    if release != RELEASES[0]:
        pytest.skip("this release knows shards")
    weighthost.publish("ranks", ranks.shard(1, 0), socket=daemon.socket)
    released("follower = weighthost.attach('ranks', follow=True)")
    with ThreadPoolExecutor(2) as pool:
        [*pool.map(lambda rank: ranks.publish("ranks", 2, rank, socket=daemon.socket), (0, 1))]
    for name in ("ranks", "ranks@2"):
        with pytest.raises(WorkerError, match=r"IncompatibleError: .* 2 shards.*upgrade"):
            released(f"weighthost.attach({name!r})")
    assert released("float(follower.state_dict()['w'][0]), follower.version") == (10, 1)
    assert released("[each.version for each in client.list()].count(2)") == 2


def test_a_released_client_falls_asleep_and_wakes(release, device, daemon, released):
    if release == RELEASES[0]:
        pytest.skip("this release cannot sleep")
    weighthost.publish("net", linear(1.0), device=device, socket=daemon.socket)
    released("model = weighthost.attach('net'); weighthost.sleep()")
    assert daemon.client.show("net").clients[0].asleep
    assert released("model.state_dict()['weight'].sum().item()") == 8
