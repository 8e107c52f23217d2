"""A follower that makes no call updates all the same, but never under the program's feet."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weighthost
from followers import Twice, shows_as_behind, values
from processes import eventually
from weighthost._model import attached_model, idle


@pytest.fixture
def publish(daemon, device, monkeypatch):
    monkeypatch.setattr(idle, "QUIET_SECONDS", 0.05)

    def publish(value, **options):
        weighthost.publish("net", Twice(value).to(device), socket=daemon.socket, **options)

    publish(1)
    return publish


@pytest.fixture
def model(daemon, publish):
    with daemon.attach("net", follow=True) as model:
        yield model


def test_promote_waits_for_an_idle_follower_and_its_callback_runs(daemon, model, publish):
    module, seen = model.bind(Twice()), []
    model.on_update(lambda: seen.append(values(module.encoder.weight)))
    publish(2, stage=True)
    daemon.client.promote("net", wait=True, timeout=30)
    eventually(lambda: seen == [{2}] and daemon.states() == {"net@2": "ready"})
    assert type(module.decoder.weight) is torch.nn.Parameter


def test_what_may_be_using_the_weights_keeps_an_idle_follower_behind(
    daemon, model, publish, device
):
    module, x = model.bind(Twice()), torch.ones(1, device=device)

    def stays(reason):
        version = model.version
        publish(version + 1)
        shows_as_behind(daemon, reason)
        assert model.version == version

    def catches_up():
        eventually(lambda: model.version == daemon.client.show("net").version)

    for make in (model.state_dict, module.state_dict, lambda: module.encoder.weight[0]):
        views = make()
        stays("the program's views")
        del views
        catches_up()
    with model.hold():
        stays("a hold() is still running")
    catches_up()
    reasons = ["a call of Twice.generate"]
    module.generate(x, lambda: reasons and stays(reasons.pop()))
    catches_up()
    torch.compile(module, backend="eager")(x)
    publish(7)
    catches_up()
    scale = torch.compile(lambda x: x * module.encoder.weight, backend="eager")
    assert values(scale(x)) == {7}
    publish(8)
    catches_up()
    assert values(scale(x)) == {8}


def test_direct_use_of_a_parameter_puts_an_idle_update_off(daemon, model, publish, monkeypatch):
    module, seen = model.bind(Twice()), set()
    # The next look comes only after a further use.
    used = threading.Semaphore(0)
    monkeypatch.setattr(idle.IdleUpdates, "_pause", lambda _: (used.acquire(), used.acquire()))
    monkeypatch.setattr(idle, "is_computing", lambda: False)
    publish(2)

    def use():
        seen.update(values(module.encoder.weight + 0))
        used.release()
        return "outside any call" in daemon.ctl("show", "net").stdout

    try:
        eventually(use)
        assert seen == {1}
    finally:
        used.release(1 << 10)
    eventually(lambda: model.version == 2)


@pytest.mark.parametrize("way", ["parameter", "call"])
def test_a_use_that_begins_during_an_idle_update_waits_for_it(
    model, publish, monkeypatch, device, way
):
    module, x = model.bind(Twice()), torch.ones(1, device=device)
    uses = {"parameter": lambda: module.encoder.weight + 0, "call": lambda: module(x)}
    commit, answers = attached_model.AttachedModel._commit, []

    def commit_late(self, fetch):
        answers.append(pool.submit(uses[way]))
        threading.Event().wait(0.1)
        commit(self, fetch)

    monkeypatch.setattr(attached_model.AttachedModel, "_commit", commit_late)
    with ThreadPoolExecutor(1) as pool:
        publish(2)
        assert values(eventually(lambda: answers)[0].result()) == {2}


def test_a_call_waits_for_an_idle_update_that_overtakes_it(model, publish, monkeypatch, device):
    module, begun = model.bind(Twice()), threading.Event()
    attached = attached_model.AttachedModel
    follow, try_update = attached._follow, attached._try_update

    def update_slowly(self, fetch):
        begun.set()
        threading.Event().wait(0.1)
        return try_update(self, fetch)

    monkeypatch.setattr(attached, "_try_update", update_slowly)
    monkeypatch.setattr(attached, "_follow", lambda *args: begun.wait(60) and follow(*args))
    publish(2)
    assert values(module(torch.ones(1, device=device))) == {2}


def test_a_process_that_computes_is_not_idle(daemon, model, publish):
    _module, done = model.bind(Twice()), threading.Event()

    def compute():
        while not done.is_set():
            os.urandom(1 << 24)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(compute)
        try:
            publish(2)
            shows_as_behind(daemon, "the process is computing")
        finally:
            done.set()
    eventually(lambda: model.version == 2)
