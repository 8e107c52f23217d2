"""The daemon's side of builds, of usage reports and of sleeping leases."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weighthost
from processes import eventually
from weighthost._protocol import messages
from weighthost._rpc.connection import Connection


def test_when_a_builder_dies_the_next_takes_over(daemon):
    def build(connection):
        return connection.request(messages.Build("net"), messages.Models).models

    first, *others = (Connection(daemon.socket) for _ in range(3))
    assert build(first) == ()
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(build, each) for each in others]
        first.close()
        eventually(lambda: any(each.done() for each in waiting))
        weighthost.publish("net", {"w": torch.ones(1)}, socket=daemon.socket)
        assert sorted(len(each.result()) for each in waiting) == [0, 1]
    for each in others:
        each.close()


def test_a_sleeping_lease_keeps_its_version_but_no_memory(new_daemon, checkpoint):
    daemon = new_daemon("--device", "cpu").supervised().start()
    daemon.client.load(checkpoint("net", {"w": torch.ones(4)}))
    with Connection(daemon.socket) as sleeper:
        sleeper.request(messages.Sleep("net", 1, None, note="why"), messages.Reserved)
        assert daemon.client.park("net").clients[0].sleep_note == "why"
        with pytest.raises(weighthost.ModelInUseError):
            daemon.client.unload("net")
        for _ in range(2):
            weighthost.publish("net", {"w": torch.zeros(4)}, device="cpu", socket=daemon.socket)
        daemon.kill().start()
    assert daemon.attach("net@1").state_dict()["w"].sum() == 4


def test_a_version_that_awaits_its_sleeper_can_be_parked(new_daemon, checkpoint):
    daemon = new_daemon("--device", "cpu", "--budget", "10MiB").supervised().start()
    files = [checkpoint(f"v{n}", {"w": torch.full((1 << 20,), float(n))}) for n in range(3)]
    daemon.client.load(files[0], "net")
    with Connection(daemon.socket) as sleeper:
        sleeper.request(messages.Sleep("net", 1, None), messages.Reserved)
        daemon.client.load(files[1], "net")
        daemon.kill().start()
    with pytest.raises(weighthost.ModelInUseError):
        daemon.client.unload("net")
    with daemon.attach("net"):
        daemon.client.load(files[2], "other")
    assert daemon.attach("net@1").state_dict()["w"].sum() == 0


@pytest.mark.parametrize("restart", [False, True])
def test_a_sleeper_s_model_keeps_its_place_in_host_memory(new_daemon, checkpoint, cuda, restart):
    daemon = new_daemon().supervised().configure("budget.parked = '8MiB'").start()

    def load(name, number):
        return daemon.client.load(checkpoint(name, {"w": torch.full((1 << 20,), float(number))}))

    with Connection(daemon.socket) as sleeper:
        sleeper.request(messages.Sleep("slept", 1, load("slept", 0).gpu_uuid), messages.Reserved)
        load("older", 1)
        load("newer", 2)
        daemon.client.park("slept")
        daemon.client.park("older")
        if restart:
            daemon.kill().start()
        daemon.client.park("newer")
        kept = {each.name for each in daemon.client.list() if each.reason == "in host memory"}
    assert kept == {"slept", "newer"}
