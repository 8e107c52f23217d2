"""Staging, promoting and rolling back, and what the daemon says of versions and followers."""

import json
import os
import pwd
import re
import shutil
import threading

import pytest
import torch

import stock
import weighthost
from processes import assert_fails, eventually
from weighthost._protocol import messages
from weighthost._rpc.connection import Connection


def weights(value, size=4):
    return {"w": torch.full((size,), float(value))}


def value(model):
    return int(model.state_dict()["w"][0])


def metric(daemon, name):
    lines = re.findall(rf"^weighthost_model_{name}{{.*}} (.*)$", daemon.client.metrics(), re.M)
    return sum(map(float, lines))


def test_a_staged_version_is_tried_and_then_promoted(new_daemon, checkpoint, device):
    daemon = new_daemon("--device", "cpu" if device == "cpu" else "auto").start()
    daemon.client.load(checkpoint("net", weights(1)))
    follower, second = daemon.attach("net", follow=True), checkpoint("second", weights(2))
    for _ in range(2):
        assert "net@2 is staged" in daemon.ctl("load", second, "--name=net", "--stage").stdout
    daemon.kill().start().client.wait("net")
    assert daemon.states() == {"net@2": "staged", "net@1": "ready"}
    assert [value(m) for m in (daemon.attach("net@2"), daemon.attach("net"), follower)] == [2, 1, 1]
    assert (daemon.client.show("net").version, daemon.client.show("net@2").version) == (1, 2)

    assert_fails(daemon.ctl("promote", "net@7"), "net@7 is not staged", "(staged: 2)")
    waited = daemon.ctl("promote", "net", "--wait", "--timeout", "0.1")
    assert_fails(waited, "net@2 is current", f"pid {os.getpid()}", "has not begun a call")
    assert metric(daemon, "followers_behind") == 1 and "behind:" in daemon.ctl("show", "net").stdout
    (call := threading.Timer(0.2, value, [follower])).start()
    assert daemon.client.promote("net@2", wait=True).version == 2
    call.join()
    assert follower.version == 2 and metric(daemon, "followers_behind") == 0
    assert_fails(daemon.ctl("promote", "net"), "no staged version")
    assert daemon.client.rollback("net").version == 1


def test_repeating_a_promotion_does_not_go_back(daemon):
    for number in (1, 2):
        weighthost.publish("net", weights(number), stage=True, socket=daemon.socket)
    assert daemon.client.promote("net").version == 2
    assert_fails(daemon.ctl("promote", "net"), "no staged version newer than its current one")
    assert daemon.client.promote("net@1").version == 1


def test_a_lost_staged_version_does_not_make_way_for_an_older_one(daemon, checkpoint):
    daemon.keep_nothing_on_disk()
    daemon.client.load(checkpoint("net", weights(1)), stage=True)
    daemon.client.load(checkpoint("second", weights(2)), "net")
    weighthost.publish("net", weights(3), stage=True, socket=daemon.socket)
    daemon.kill().start().client.wait("net")
    assert_fails(daemon.ctl("promote", "net"), "net@3", "publish it again")
    assert value(daemon.attach("net")) == 2


def test_a_follower_warns_if_the_newer_version_was_lost(daemon):
    daemon.keep_nothing_on_disk()
    weighthost.publish("net", weights(1), socket=daemon.socket)
    follower = daemon.attach("net", follow=True)
    weighthost.publish("net", weights(2), socket=daemon.socket)
    daemon.kill().start()
    eventually(lambda: daemon.states() == {"net@2": "lost", "net@1": "draining"})
    with pytest.warns(weighthost.UpdateWarning, match="stays at version 1: net is lost"):
        assert value(follower) == 1


def test_a_publisher_is_told_of_the_current_version_alone(daemon):
    held = []
    for number in (1, 2, 3):
        weighthost.publish("net", weights(number), stage=number == 3, socket=daemon.socket)
        held.append(daemon.attach(f"net@{number}"))
    assert {each.version for each in daemon.client.show("net").others} == {1, 3}
    with Connection(daemon.socket) as connection:
        shown = connection.request(messages.Show("net", current=True), weighthost.ModelDetails)
    assert (shown.version, shown.others) == (2, ())


def test_a_follower_that_a_restart_has_cut_off_counts_as_behind(daemon, new_worker):
    weighthost.publish("net", weights(1), socket=daemon.socket)
    (worker := new_worker())("model = weighthost.attach('net', follow=True)")
    shutil.rmtree(f"{daemon.kill().socket}.state")
    daemon.start()
    eventually(lambda: "which this daemon does not hold" in daemon.log)
    weighthost.publish("net", weights(2), stage=True, socket=daemon.socket)
    waited = daemon.ctl("promote", "net", "--wait", "--timeout", "0.1")
    assert_fails(waited, f"pid {worker.pid}", "runs version 1")
    assert metric(daemon, "followers_behind") == 1
    worker("model.refresh()")
    assert "its 1 follower(s)" in daemon.ctl("promote", "net@2", "--wait").stdout


def test_a_staged_version_is_discarded_alone(daemon):
    weighthost.publish("net", weights(1), stage=True, socket=daemon.socket)
    with pytest.raises(weighthost.ModelNotFoundError, match="attach net@1, which is staged"):
        daemon.attach("net")
    weighthost.publish("net", weights(2), socket=daemon.socket)
    assert_fails(daemon.ctl("unload", "net@2"), "net@2 is not staged")
    daemon.client.unload("net@1")
    assert daemon.states() == {"net@2": "ready"}


def test_history_and_digests(daemon, checkpoint, kind):
    tensors = {"a": torch.randn(3, 5), "b": torch.randn(5 << 18).half()}
    file = checkpoint("net", tensors)
    daemon.keep_nothing_on_disk()  # A replaced version that is on disk in time is not gone.
    daemon.client.load(file, handles=kind.handles, device=kind.device)
    daemon.client.history("net")
    for other in (dict(reversed(tensors.items())), tensors | {"a": tensors["a"] + 1}):
        weighthost.publish("net", other, metadata={"step": 1 << 70}, socket=daemon.socket)
        daemon.client.history("net")
    first, same, changed = json.loads(daemon.kill().start().ctl("history", "net", "--json").stdout)
    assert first["digest"] == same["digest"] != changed["digest"]
    assert re.fullmatch("sha256:[0-9a-f]{64}", changed["digest"])
    assert (first["version"], first["source"], first["metadata"]) == (1, str(file), {})
    assert (same["state"], same["metadata"]) == ("gone", {"step": 1 << 70})
    assert first["user"] == pwd.getpwuid(os.getuid()).pw_name and first["time"] <= same["time"]
    assert changed["digest"][7:19] in daemon.ctl("history", "net").stdout


@pytest.mark.parametrize("metadata", [[1], {"loss": float("nan")}, {"a": b""}, {"a": "x" * 5000}])
def test_metadata_that_cannot_be_stored(metadata):
    with pytest.raises(weighthost.UsageError, match="metadata must be"):
        weighthost.publish("net", weights(1), metadata=metadata)


def test_show_gives_the_dtype_the_last_use_and_a_configured_failure(new_daemon, checkpoint):
    daemon = new_daemon().configure("models.absent.source = 'absent.pt'").start()
    daemon.client.load(checkpoint("net", {"w": torch.ones(99).half(), "steps": torch.ones(1)}))
    assert (shown := daemon.client.show("net")).dtype == "float16" and shown.last_used is None
    daemon.attach("net").close()
    assert daemon.client.show("net").last_used
    eventually(lambda: "cannot load absent" in daemon.log)
    assert_fails(daemon.ctl("show", "absent"), "did not load", "No such file")


def test_a_load_that_does_not_fit_the_followers_says_so(daemon, checkpoint):
    daemon.client.load(checkpoint("net", weights(1)))
    with daemon.attach("net", follow=True):
        assert daemon.client.load(checkpoint("same", weights(2)), "net").notes == ()
        said = daemon.ctl("load", checkpoint("wider", weights(3, 8)), "--name=net")
    assert said.returncode == 0 and "does not fit 1 follower(s) of net@1" in said.stdout
    assert "w is float32 [8] instead of float32 [4]" in said.stdout


def test_a_file_may_lack_the_buffers_of_a_published_module(daemon, checkpoint):
    module = torch.nn.Linear(4, 4)
    module.register_buffer("computed", torch.ones(4), persistent=False)
    weighthost.publish("net", module, socket=daemon.socket)
    with daemon.attach("net", follow=True) as model:
        assert "computed" in model.state_dict()
        assert daemon.client.load(checkpoint("next", module.state_dict()), "net").notes == ()


def test_each_update_of_a_package_can_be_rolled_back(daemon, host, checkpoint, kind):
    host("relu", kind, "net")
    with daemon.attach("net") as model:
        original = {name: view.cpu().clone() for name, view in model.state_dict().items()}
    # A published version in between passes the package on, though it cannot be read itself.
    if kind.name != "ipc":
        weighthost.publish("net", original, device=kind.device, socket=daemon.socket)
    wanted = daemon.client.load(checkpoint("two", {k: 2 * v for k, v in original.items()}), "net")
    with daemon.attach("net") as model:
        expected = stock.answers(model, "relu", kind.device)
    daemon.client.history("net")
    daemon.client.load(checkpoint("three", {k: 3 * v for k, v in original.items()}), "net")
    assert daemon.kill().start().client.rollback("net").version == wanted.version
    with daemon.attach("net") as model:
        assert stock.answers(model, "relu", kind.device) == expected
    daemon.client.unload("net")
    daemon.assert_holds_nothing()


def test_a_publish_during_a_package_s_load_keeps_the_new_code(daemon, package):
    daemon.client.load(package("relu", "cpu"), "net")
    with daemon.attach(daemon.client.load(package("tanh", "cpu")).name) as tanh:
        theirs = {name: view.clone() for name, view in tanh.state_dict().items()}
    (
        load := threading.Thread(target=daemon.client.load, args=(package("tanh", "cpu"), "net"))
    ).start()
    eventually(lambda: "net@2" in daemon.states())
    weighthost.publish("net", theirs, socket=daemon.socket)
    load.join()
    expected = stock.expected(package("tanh", "cpu"), "tanh", "cpu")
    assert stock.answers(daemon.attach("net@3"), "tanh", "cpu") == expected


def test_a_publish_that_a_package_overtakes_does_not_bring_the_old_code_back(
    daemon, package, monkeypatch
):
    from weighthost._rpc.connection import Connection

    daemon.client.load(package("relu", "cpu"), "net")
    with daemon.attach("net") as relu:
        ours = {name: view.clone() for name, view in relu.state_dict().items()}
    request = Connection.request

    def overtaken(connection, body, *arguments, **options):
        if body.TAG == "Publish":
            monkeypatch.undo()
            daemon.client.load(package("tanh", "cpu"), "net")
        return request(connection, body, *arguments, **options)

    monkeypatch.setattr(Connection, "request", overtaken)
    assert weighthost.publish("net", ours, socket=daemon.socket).version == 3
    relu_answers = stock.expected(package("relu", "cpu"), "relu", "cpu")
    assert stock.answers(daemon.attach("net"), "relu", "cpu") != relu_answers
