"""`weightctl fleet` and `Fleet`, on a real Ray cluster with a daemon for each node."""

import contextlib
import signal

import pytest
import torch

import stock
import weighthost
from fleets import Cluster
from processes import Worker, WorkerError, assert_fails, eventually

MiB = 1 << 20
# Only ends a hang.
PATIENCE = 120

DRIVER = """
import dataclasses
from weighthost.integrations.ray import Fleet, FleetError, _keeper

def do(verb, *arguments, timeout=60, **options):
    fleet._timeout = timeout
    try:
        report, error = getattr(fleet, verb)(*arguments, **options), None
    except FleetError as failure:
        report, error = failure.report, str(failure)
    return {node.id: dataclasses.asdict(node) for node in report.nodes}, report.digest, error

def forget(*names):
    fleet._connect()
    for name in names:
        _keeper.forget(name)
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as running:
        running.nodes = [running.add() for _ in range(3)]
        yield running


@pytest.fixture(scope="module")
def driver(cluster):
    with contextlib.closing(Worker(cluster.nowhere, cluster.environment)) as worker:
        worker(f"{DRIVER}\nfleet = weighthost.Client().fleet({cluster.address!r})")
        yield worker
        worker("fleet.close()")


@pytest.fixture
def nodes(cluster, driver):
    yield cluster.nodes
    driver("forget('policy', 'mlp')")
    for node in cluster.nodes:
        if node.daemon.process.poll() is not None:
            node.daemon.start()
        for name in {model.name for model in node.daemon.client.list()}:
            node.daemon.client.unload(name, force=True)


class Done:
    def __init__(self, nodes, reports, digest, error):
        self.all, self.digest, self.error = reports, digest, error
        self.reports = [reports[node.id] for node in nodes]

    def __getitem__(self, field):
        return [report[field] for report in self.reports]


@pytest.fixture
def do(driver, nodes):
    """A verb of `Fleet`, in a process on a machine that has no daemon."""

    def call(verb, *arguments, **options):
        arguments = [str(each) for each in arguments]
        return Done(nodes, *driver(f"do({verb!r}, *{arguments!r}, **{options!r})"))

    return call


@pytest.fixture
def version(checkpoint):
    def save(value, file=None, size=MiB):
        tensors = {"w": torch.full((size // 4,), float(value))}
        return checkpoint(file or f"v{value}.safetensors", tensors)

    return save


def serving(nodes, name="policy"):
    def value(node):
        with contextlib.suppress(weighthost.ModelNotFoundError), node.daemon.attach(name) as model:
            (only,) = model.state_dict()["w"].unique().tolist()
            return only

    return [value(node) for node in nodes]


def states(nodes):
    return [sorted(node.daemon.states().values()) for node in nodes]


def test_the_command_line(cluster, nodes, version, tmp_path):
    # More than one of Ray's objects.
    version(1, "policy.safetensors", 80 * MiB)
    done = cluster.ctl("load", "policy.safetensors", beside=nodes[1], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    digest = nodes[0].daemon.client.history("policy")[-1].digest.removeprefix("sha256:")[:12]
    assert f"policy@{digest} is current on 3 of 3 node(s)" in done.stdout
    rows = {
        node.id[:8]: line
        for node in nodes
        for line in done.stdout.splitlines()
        if node.id[:8] in line
    }
    assert ["read the source" in row for row in rows.values()] == [False, True, False]
    assert ["80.0 MiB" in row for row in rows.values()] == [True, False, True]
    assert "it has no daemon" in done.stdout
    assert serving(nodes) == [1, 1, 1]

    nodes[2].daemon.client.load(version(2), "policy")
    lines = cluster.ctl("list").stdout.splitlines()
    assert digest in lines[1] and "2/3" in lines[1] and nodes[2].id[:8] not in lines[1]
    assert digest not in lines[2] and "1/3" in lines[2] and nodes[2].id[:8] in lines[2]

    nodes[0].daemon.kill()
    report = cluster.report("unload", "policy", status=1)
    assert [node["id"] for node in report["nodes"] if node["outcome"] == "failed"] == [nodes[0].id]
    assert serving(nodes[1:]) == [1, 2]
    assert_fails(cluster.ctl("unload", "policy", "--keep-going"), nodes[0].id[:8], "left behind")
    assert serving(nodes[1:]) == [None, None]
    assert_fails(cluster.ctl("promote", "policy@3"), "Each node numbers its own versions")


def test_a_late_node_catches_up_and_a_repeat_sends_nothing(cluster, do, nodes, version):
    done = do("load", first := version(1), "policy", metadata={"step": 7})
    assert sorted(done["received_bytes"]) == [0, MiB, MiB] and sum(done["read_source"]) == 1
    assert {node.daemon.client.history("policy")[-1].metadata["step"] for node in nodes} == {7}
    before = [node.daemon.states() for node in nodes]

    late, twin = cluster.add(), cluster.add(nodes[0].daemon)
    try:
        eventually(lambda: serving([late]) == [1], PATIENCE)
        assert late.daemon.client.history("policy")[-1].metadata["step"] == 7
        done = do("load", first, "policy")
        assert {each["received_bytes"] for each in done.all.values()} == {0}
        assert not any(each["missed"] for each in done.all.values())
        assert [node.daemon.states() for node in nodes] == before
        pair = sorted(done.all[node.id]["outcome"] for node in (twin, nodes[0]))
        assert pair == ["skipped", "unchanged"]
    finally:
        cluster.remove(late)
        cluster.remove(twin)


def test_a_failed_node_stops_the_promotion_unless_told_to_go_on(do, nodes, version):
    do("load", version(1), "policy")
    nodes[2].daemon.kill()
    with nodes[0].daemon.attach("policy", follow=True) as follower:
        done = do("load", second := version(2), "policy")
        assert done["outcome"] == ["staged", "staged", "failed"]
        assert done["node"][2] in done.error and "no daemon is listening" in done.error
        assert serving(nodes[:2]) == [1, 1] and follower.state_dict()["w"][0] == 1

    # What a failed command has staged does not pile up.
    do("load", version(3), "policy")
    assert states(nodes[:2]) == [["ready", "staged"]] * 2

    done = do("load", second, "policy", keep_going=True)
    assert done["outcome"] == ["promoted", "promoted", "failed"] and done.error is None
    nodes[2].daemon.start()
    eventually(lambda: serving(nodes) == [2, 2, 2], PATIENCE)
    assert states(nodes[:2]) == [["ready"]] * 2


def test_the_keeper_s_round_mends_a_restarted_daemon_and_leaves_a_local_change(
    driver, do, nodes, version
):
    do("load", version(1), "policy")
    nodes[1].daemon.client.load(version(2), "policy")
    nodes[2].daemon.client.unload("policy")
    nodes[2].daemon.kill().start()

    def after_a_round():
        driver("_keeper._look_at(_keeper._alive(), _keeper._targets())")
        return serving(nodes)

    eventually(lambda: after_a_round() == [1, 2, 1], PATIENCE)
    do("unload", "policy")
    assert driver("len(_keeper._targets())") == 0


def test_a_skipped_node_gives_a_status_and_catches_up(
    cluster, nodes, version, new_daemon, tmp_path
):
    idle, bare = cluster.add(new_daemon()), cluster.add_bare(tmp_path)
    try:
        report = cluster.report("load", version(1), "--name", "policy", status=3)
        missed = {node["id"]: node["reason"] for node in report["nodes"] if node["missed"]}
        assert missed == {idle.id: "it has no daemon", bare.id: "weighthost is not installed there"}
        # The command has ended, and the cluster goes on by itself.
        idle.daemon.start()
        eventually(lambda: serving([idle]) == [1], PATIENCE)
    finally:
        cluster.remove(idle)
        cluster.remove(bare)
    assert serving(nodes) == [1, 1, 1]


def test_a_dead_node_is_missed_unless_it_was_removed_or_has_come_back(monkeypatch):
    from weighthost.integrations.ray import _nodes

    def node(host, death=None):
        reason = _nodes.NodeDeathInfo.Reason.Value(death or "UNSPECIFIED")
        place = {"NodeManagerHostname": host, "NodeManagerAddress": host, "Resources": {}}
        return place | {"NodeID": f"{host}{death}", "Alive": not death, "DeathReason": reason}

    known = [node("a", "UNEXPECTED_TERMINATION"), node("b", "AUTOSCALER_DRAIN_IDLE")]
    known += [node("c", "UNEXPECTED_TERMINATION"), node("c"), node("d", "EXPECTED_TERMINATION")]
    monkeypatch.setattr(_nodes.ray, "nodes", lambda: known)
    missed = {each.report.node: each.report.missed for each in _nodes.listed()}
    assert missed == {"a": True, "c": False, "d": True}


def test_a_node_reads_only_the_files_that_are_here(checkpoint, tmp_path):
    from weighthost.integrations.ray._agent import Agent

    def digest(middle, tokens="a"):
        weights = torch.zeros(MiB)
        weights[MiB // 2] = middle
        checkpoint("unet/model.safetensors", {"w": weights})
        (tmp_path / "unet/config.json").write_text("{}")
        (tmp_path / "unet/text/vocab.txt").write_text(tokens)
        return Agent(None).digest_of(str(tmp_path), None, "unet")

    (tmp_path / "unet/text").mkdir(parents=True)
    first = digest(0)
    (tmp_path / "unet/optimizer.pt").write_text("no load takes this")
    assert digest(0) == first and len({first, digest(1), digest(0, "b")}) == 3


def test_a_node_without_room_or_without_an_answer_is_named(do, nodes, version):
    do("load", version(1), "policy")
    reader = max(
        nodes, key=lambda node: "published" not in node.daemon.client.show("policy").source
    )
    small, frozen = (node for node in nodes if node is not reader)
    small.daemon.stop()
    small.daemon.configure('budget.cpu = "3MiB"').start()
    frozen.send_signal(signal.SIGSTOP)
    try:
        done = do("load", version(2, "v1.safetensors", 4 * MiB), "policy", timeout=8)
    finally:
        frozen.send_signal(signal.SIGCONT)
        small.daemon.configure("")
    assert "did not answer for 30 s" in done.all[frozen.id]["reason"]
    assert done.all[small.id]["outcome"] == "failed" and "budget" in done.error
    assert serving([reader, frozen]) == [1, 1]


def test_staging_promoting_and_discarding(do, nodes, version):
    do("load", version(1), "policy")
    second = do("load", version(2), "policy", stage=True).digest
    third = do("load", version(3), "policy", stage=True).digest
    assert serving(nodes) == [1, 1, 1] and states(nodes) == [["ready", "staged", "staged"]] * 3

    with nodes[1].daemon.attach("policy", follow=True) as follower:
        with follower.hold():
            done = do("promote", "policy", wait=True, timeout=8)
        assert done.digest == third and "followers have not updated" in done["reason"][1]
        assert do("promote", "policy", wait=True).error is None
        assert "in use by 1 client" in do("unload", "policy").error
    # A repeat does not go on to the older staged version.
    assert do("promote", "policy")["outcome"] == ["unchanged"] * 3
    assert serving(nodes) == [3, 3, 3]
    assert do("unload", f"policy@{second[7:19]}")["outcome"] == ["unloaded"] * 3
    assert states(nodes) == [["ready"]] * 3


def test_rolling_back(do, nodes, version):
    first = do("load", version(1), "policy", dtype="float16").digest
    do("load", second := version(2), "policy")
    do("load", version(3), "policy")
    second.unlink()  # The node that read the file still has it open.
    done = do("rollback", "policy")
    assert done["outcome"] == ["promoted"] * 3 and serving(nodes) == [2, 2, 2]

    nodes[1].daemon.client.unload("policy")
    # The name has kept its float16.
    assert do("rollback", "policy")["received_bytes"] == [0, MiB // 2, 0]
    assert serving(nodes) == [2, 2, 2]

    version(9, "v1.safetensors")
    with pytest.raises(WorkerError, match=r"v1\.safetensors has changed since"):
        do("rollback", f"policy@{first}")
    assert states(nodes) == [["ready"]] * 3
    version(1)
    assert do("rollback", f"policy@{first}").digest == first and serving(nodes) == [1, 1, 1]


def test_new_weights_keep_a_package_s_code_even_if_an_empty_node_reads_them(
    cluster, do, nodes, package, checkpoint
):
    do("load", package("relu", "cpu"), "mlp")
    nodes[0].daemon.client.load(retrained := package("retrained", "cpu"), "other")
    with nodes[0].daemon.attach("other") as model:
        weights = checkpoint("weights.safetensors", model.state_dict())
    nodes[0].daemon.client.unload("mlp")
    cluster.report("load", weights, "--name", "mlp", beside=nodes[0])
    for node in nodes:
        with node.daemon.attach("mlp") as model:
            assert stock.answers(model, "relu", "cpu") == stock.expected(retrained, "relu", "cpu")


def test_bad_input_changes_nothing(do, nodes, version, tmp_path):
    do("load", version(1, "policy.safetensors"))
    (broken := tmp_path / "broken.safetensors").write_text("nonsense")
    for verb, arguments, error in [
        ("load", [version(2, "policy.safetensors")], "NameConflictError.*--name policy"),
        ("load", [tmp_path / "absent"], "SourceError.*no node with a daemon has"),
        ("load", [broken, "policy"], "SourceError: on "),
        ("rollback", ["policy"], "ModelNotFoundError.*no way back"),
        ("promote", ["absent"], "ModelNotFoundError.*no node has"),
        ("promote", ["policy@0123456789"], "ModelNotFoundError.*no node knows"),
        ("unload", ["absent"], "ModelNotFoundError.*no node has"),
    ]:
        with pytest.raises(WorkerError, match=error):
            do(verb, *arguments)
    assert serving(nodes) == [1, 1, 1] and states(nodes) == [["ready"]] * 3


def test_commands_for_one_name_take_turns(cluster, driver, do, nodes, version):
    do("load", version(1), "policy")
    with contextlib.closing(Worker(cluster.nowhere, cluster.environment)) as other:
        other(
            f"block = weighthost.Client().fleet({cluster.address!r})._rollout()\n"
            "len(block.__enter__().survey('policy'))"
        )
        with pytest.raises(WorkerError, match="another fleet command"):
            do("load", version(2), "policy", timeout=8)
    # The other command was killed, and cleaned nothing up.
    do("load", version(2), "policy")
    assert serving(nodes) == [2, 2, 2]
