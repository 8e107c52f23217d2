"""A new daemon serves the same memory again, or says why it cannot."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch

import stock
import weighthost
from kinds import Kind
from processes import assert_fails, eventually
from weighthost._protocol import messages
from weighthost._rpc.connection import Connection


@pytest.fixture
def lasting(device):
    return Kind("memfd" if device == "cpu" else "vmm")


def parts(model):
    return model._attached.lease.parts


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_from_the_descriptor_store(new_daemon, package, device, ending):
    daemon, path = new_daemon().supervised().start(), package("relu", device)
    daemon.client.load(path, pin=True)
    for _ in range(2):
        getattr(daemon, ending)()
        daemon.start()
    (model,) = daemon.client.list()
    assert (model.version, model.state, model.pinned) == (1, "ready", True)
    assert daemon.log.count("loading relu") == 1
    assert "already loaded" in daemon.ctl("load", path).stdout
    with daemon.attach("relu") as model:
        assert stock.answers(model, "relu", device) == stock.expected(path, "relu", device)
    daemon.client.unload("relu")
    daemon.assert_holds_nothing()


def test_from_the_clients(daemon, host, lasting):
    expected = stock.expected(host("relu", lasting), "relu", lasting.device)
    with daemon.attach("relu", label="old hand") as old:
        for ending in (daemon.kill, daemon.stop):
            ending()
            assert stock.answers(old, "relu", lasting.device) == expected
            with daemon.start().attach("relu") as new:
                assert parts(new) == parts(old)
                assert stock.answers(new, "relu", lasting.device) == expected
        assert [client.label for client in daemon.client.show("relu").clients] == ["old hand"]
    assert daemon.log.count("loading relu") == 1
    host("relu", lasting)
    assert daemon.client.park("relu").state == "parked"
    daemon.client.unload("relu")
    daemon.assert_holds_nothing()


def test_a_model_is_idle_as_soon_as_the_client_that_handed_it_back_has_left(daemon):
    for _ in range(4):
        weighthost.publish("net", {"w": torch.ones(4)}, socket=daemon.socket)
        with daemon.attach("net"):
            daemon.kill().start().client.wait("net")
        daemon.client.unload("net")
        assert daemon.client.list() == []


def test_what_nobody_held_is_read_again_if_it_is_the_same_file(new_daemon, package, checkpoint):
    daemon = new_daemon().configure(f'models.kept.source = "{package("tanh", "cpu")}"').start()
    files = {name: checkpoint(name, {"w": torch.full((4,), 2.0)}) for name in ("idle", "swapped")}
    for file in files.values():
        daemon.client.load(file, device="cpu")
    daemon.client.wait(ready=True)
    weighthost.load_package(package("appended", "cpu"), socket=daemon.socket).close()
    daemon.client.history("idle")
    daemon.kill()
    os.utime(files["idle"], (1, 1))
    shutil.copy(files["swapped"], copy := files["swapped"].with_name("copy"))
    copy.replace(files["swapped"])
    daemon.start().client.wait(ready=True)
    assert daemon.states() == {"kept@1": "ready", "idle@1": "parked", "swapped@1": "lost"}
    assert daemon.attach("idle").state_dict()["w"].sum() == 8
    assert "swapped@1 is lost: the daemon restarted, and no client" in daemon.ctl("list").stdout
    with pytest.raises(weighthost.ModelNotFoundError, match="swapped is lost"):
        daemon.attach("swapped")
    assert daemon.client.load(files["swapped"]).version == 2


def test_the_cause_and_remedy_fit_what_was_lost(new_daemon, checkpoint, tmp_path):
    daemon = new_daemon("--device", "cpu").configure("state_limit = 0").start()
    weighthost.publish("trained", {"w": torch.ones(3)}, socket=daemon.socket)
    for step in range(3):
        daemon.client.load(checkpoint(f"step{step}", {"w": torch.randn(3)}), "net")
    daemon.client.rollback("net")
    with pytest.raises(weighthost.ModelNotFoundError, match=r"net@1 .* only one version back"):
        daemon.client.rollback("net")
    daemon.client.load(checkpoint("last", {"w": torch.randn(3)}), "net")
    (tmp_path / "step1").unlink()
    with daemon.attach("net"):
        daemon.kill().start().client.wait("net")
        with pytest.raises(weighthost.ModelNotFoundError, match=r"net@2 .*: the daemon restarted"):
            daemon.client.rollback("net")
    with pytest.raises(
        weighthost.ModelNotFoundError, match=r"is lost: .*; publish it again$"
    ) as why:
        daemon.attach("trained")
    assert why.value.lost
    with pytest.raises(weighthost.ModelNotFoundError) as why:
        daemon.attach("unheard-of")
    assert not why.value.lost
    publishers = {each.name: each.publisher_uid for each in daemon.client.list()}
    assert publishers == {"trained": os.getuid(), "net": None}


@pytest.mark.parametrize("same_code", [True, False])
def test_new_weights_for_a_lost_package_take_its_code_from_a_client(daemon, package, same_code):
    daemon.keep_nothing_on_disk()
    daemon.client.load(package("relu", "cpu"), "net")
    with daemon.attach("net") as model:
        original = {name: view.clone() for name, view in model.state_dict().items()}
        if not same_code:
            daemon.client.load(package("tanh", "cpu"), "net")
        zeros = {name: torch.zeros_like(each) for name, each in original.items()}
        weighthost.publish("net", zeros, socket=daemon.socket)
        daemon.kill().start().client.wait("net@1")
        with pytest.raises(
            weighthost.ModelNotFoundError, match=rf"is lost.*rollback net@{2 - same_code}"
        ):
            daemon.attach("net")
        if same_code:
            weighthost.publish("net", original, socket=daemon.socket)
            expected = stock.expected(package("relu", "cpu"), "relu", "cpu")
            assert stock.answers(daemon.attach("net@3"), "relu", "cpu") == expected
        else:
            with pytest.raises(weighthost.ModelNotFoundError, match="the package net is lost"):
                weighthost.publish("net", original, socket=daemon.socket)


def test_an_attach_without_a_version_is_told_how_to_get_a_parked_model(daemon, checkpoint):
    daemon.client.load(checkpoint("w", {"w": torch.ones(3)}), device="cpu")
    daemon.client.park("w")
    with Connection(daemon.socket) as connection:
        with pytest.raises(weighthost.ModelNotFoundError, match="name the version from Find"):
            connection.request(messages.Attach("w"), messages.Attached)
        assert connection.request(messages.Attach("w", 1), messages.Attached).version == 1


def test_a_death_is_noticed_while_descriptors_lie_unread(daemon, checkpoint):
    daemon.client.load(checkpoint("w", {"w": torch.ones(3)}), device="cpu")
    with Connection(daemon.socket) as connection:
        connection.request(messages.Attach("w"), messages.Attached)
        waiting = messages.Find("never", wait=True)
        (death := threading.Timer(0.2, daemon.kill)).start()
        with pytest.raises(weighthost.DaemonUnavailableError, match="went away"):
            connection.request(waiting, messages.Models)
        death.join()


def test_a_lost_model_has_nothing_in_common(daemon):
    daemon.keep_nothing_on_disk()
    weighthost.publish("base", base := {"w": torch.ones(99)}, socket=daemon.socket)
    assert weighthost.publish(
        "tune", base | {"x": torch.ones(1)}, socket=daemon.socket
    ).common_bytes
    with daemon.attach("base"):
        daemon.kill().start().client.wait("base")
        found = [(each.state, each.common_bytes) for each in daemon.client.list()]
    assert found == [("ready", 0), ("lost", 0)]


def test_a_slow_client_is_waited_for_rather_than_a_second_copy_made(
    new_daemon, package, new_worker
):
    daemon = new_daemon().configure(f'models.relu.source = "{package("relu", "cpu")}"').start()
    worker = new_worker(daemon.socket)
    worker("model = weighthost.attach('relu')")
    daemon.client.wait(ready=True)
    eventually(lambda: not daemon.children())
    worker.process.send_signal(signal.SIGSTOP)
    daemon.kill().start()
    assert_fails(daemon.ctl("wait", "--ready", "--timeout", "0.5"), "relu is not ready")
    assert daemon.states() == {"relu@1": "recovering"}
    worker.process.send_signal(signal.SIGCONT)
    daemon.client.wait(ready=True)
    assert daemon.pids("relu") == [worker.pid] and daemon.log.count("loading relu") == 1


def test_versions_shared_tensors_and_parked_models(new_daemon, checkpoint, device):
    daemon = new_daemon("--device", "cpu" if device == "cpu" else "auto").supervised().start()
    base = {"shared": torch.randn(1 << 20), "own": torch.zeros(9)}
    daemon.client.load(checkpoint("base", base))
    daemon.client.load(checkpoint("tune", base | {"own": torch.ones(9)}))
    daemon.client.load(checkpoint("idle", other := {"w": torch.randn(99)}))
    daemon.client.park("idle")
    with daemon.attach("base") as old, daemon.attach("base", follow=True) as follower:
        weighthost.publish(
            "base", base | {"own": torch.ones(9)}, device=device, socket=daemon.socket
        )
        before = daemon.client.list(), daemon.client.status().resident_bytes
        assert before[0][0].common_bytes == 0 < before[0][1].common_bytes
        daemon.kill().start()
        eventually(lambda: len(daemon.pids("base")) == 2)
        assert [(m.name, m.version, m.state, m.common_bytes) for m in daemon.client.list()] == [
            (m.name, m.version, m.state, m.common_bytes) for m in before[0]
        ]
        assert daemon.client.status().resident_bytes == before[1]
        eventually(lambda: follower.state_dict()["own"].sum() == 9)
        assert old.version == 1
    assert torch.equal(daemon.attach("idle").state_dict()["w"].cpu(), other["w"])
    assert daemon.kill().start().client.rollback("base").version == 1


def test_ipc_lasts_as_long_as_its_holder_and_is_not_taken_back(daemon, host, cuda):
    expected = stock.expected(host("relu", Kind("ipc")), "relu", "cuda")
    (holder,) = (
        each for each in daemon.children() if "weighthostd.loader.holder" in each.cmdline()
    )
    with daemon.attach("relu") as model:
        assert daemon.kill().start().states() == {"relu@1": "parked"}
        assert stock.answers(model, "relu", "cuda") == expected
    eventually(lambda: not holder.is_running() or holder.status() == "zombie")


def test_it_tells_systemd_when_it_is_ready_and_that_it_lives(new_daemon, package):
    daemon = new_daemon().configure(f'models.relu.source = "{package("relu", "cpu")}"')
    said = daemon.supervised().start().manager.said
    eventually(lambda: "READY=1" in said)
    assert daemon.states() == {"relu@1": "ready"}
    eventually(lambda: said.count("WATCHDOG=1") > 2)
    daemon.stop()
    daemon.manager.catch_up()
    assert "STOPPING=1" in said


def test_a_store_that_is_too_small_parks_the_model_and_leaks_nothing(new_daemon, package):
    daemon = new_daemon().supervised()
    daemon.manager._store_max = 1
    daemon.start().client.load(package("relu", "cpu"))
    assert daemon.kill().start().states() == {"relu@1": "parked"}
    daemon.client.unload("relu")
    daemon.assert_holds_nothing()


def records(daemon):
    return sorted(Path(f"{daemon.socket}.state").glob("*.model"))


def test_with_a_full_disk_it_serves_and_records_later(daemon, package):
    daemon.client.load(package("relu", "cpu"))
    (record,) = records(daemon)
    record.with_suffix(".new").symlink_to("/dev/full")
    assert daemon.client.load(package("tanh", "cpu"), "relu").version == 2
    assert "cannot record relu" in daemon.log and "No space left" in daemon.log
    eventually(record.exists)
    assert daemon.kill().start().client.show("relu").version == 2


def test_when_descriptors_run_out(daemon, package):
    import psutil

    daemon.client.load(package("relu", "cpu"))
    process, idle = psutil.Process(daemon.process.pid), daemon.descriptors()
    limits, failures = process.rlimit(psutil.RLIMIT_NOFILE), 0
    for spare in range(2, 40):
        process.rlimit(psutil.RLIMIT_NOFILE, (idle + spare, limits[1]))
        try:
            daemon.client.load(package("tanh", "cpu"))
            break
        except weighthost.WeightHostError:
            failures += 1
        finally:
            process.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert eventually(lambda: daemon.states() == {"relu@1": "ready"})
        eventually(lambda: daemon.descriptors() <= idle)
    assert failures > 3 and daemon.states() == {"relu@1": "ready", "tanh@1": "ready"}


def test_a_forked_child_hands_back_too(daemon, host, new_worker):
    host("relu", Kind("memfd"))
    worker = new_worker()
    child = worker("""
        import signal
        model = weighthost.attach('relu')
        if not (child := os.fork()):
            model.state_dict()
            signal.pause()
        child
    """)
    try:
        eventually(lambda: len(daemon.pids("relu")) == 2)
        worker.close()
        daemon.kill().start().client.wait("relu")
        assert daemon.pids("relu") == [child]
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_configured_model_that_was_handed_back_can_make_room_again(new_daemon, checkpoint):
    files = {name: checkpoint(name, {"w": torch.randn(1 << 20)}) for name in "ab"}
    daemon = new_daemon("--device", "cpu", "--budget", "6MiB")
    daemon.configure("\n".join(f"models.{name}.source = '{file}'" for name, file in files.items()))
    daemon.start().client.wait(ready=True)
    with daemon.attach("a"):
        daemon.kill().start().client.wait("a")
    daemon.client.wait(ready=True)
    daemon.attach("b").close()
    assert daemon.states() == {"a@1": "parked", "b@1": "ready"}


def test_a_configured_load_does_not_replace_what_overtakes_it(
    new_daemon, checkpoint, tmp_path, monkeypatch
):
    # Python runs this in every subprocess, which so waits until the test lets it go on.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if 'weighthostd.loader' in sys.orig_argv:\n"
        f"    open({str(tmp_path / 'waiting')!r}, 'w').close()\n"
        f"    while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.02)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    entry = f"models.a.source = '{checkpoint('a', {'w': torch.ones(1)})}'"
    daemon = new_daemon().configure(entry).start()
    eventually((tmp_path / "waiting").exists)
    made = weighthost.publish("a", {"w": torch.tensor([2.0])}, socket=daemon.socket)
    (tmp_path / "go").touch()
    eventually(lambda: "a stays as it is" in daemon.log)
    assert daemon.attach("a").state_dict()["w"] == 2
    assert daemon.client.show("a").version == made.version and "ERROR" not in daemon.log


def test_followers_do_not_go_back_to_the_configured_file(new_daemon, checkpoint):
    daemon = new_daemon().configure(f"models.a.source = '{checkpoint('a', {'w': torch.ones(1)})}'")
    daemon.start().client.wait(ready=True)
    eventually(lambda: not daemon.children())
    weighthost.publish("a", {"w": torch.tensor([2.0])}, socket=daemon.socket)
    with daemon.attach("a", follow=True) as follower:
        weighthost.publish("a", {"w": torch.tensor([3.0])}, socket=daemon.socket)
        daemon.kill().start().client.wait(ready=True)
        assert "a@3 is lost" in daemon.client.show("a").fell_back
        assert daemon.states() == {"a@2": "ready"} and follower.state_dict()["w"] == 2
