"""An upgrade: today's code is installed under a running released daemon, which then restarts."""

import contextlib
import os
from pathlib import Path

import msgpack
import pytest
import torch

import stock
import weighthost
from processes import Worker, WorkerError, eventually
from releases import RELEASES, TODAY, install

# With a user who may attach but not load, the daemon records each model's digests.
WANTS_DIGESTS = "access.attach_users = [54321]\n"


@pytest.fixture
def daemon(new_daemon, release):
    """The released daemon, not yet started."""
    return install(release, new_daemon())


def device_name(device):
    return "cuda:0" if device == "cuda" else device


def entry(name, source, device, **options):
    """The configuration of one model."""
    options |= {"source": str(source), "devices": [device_name(device)]}
    return "".join(f"models.{name}.{key} = {value!r}\n" for key, value in options.items() if value)


def weights(daemon, name):
    with daemon.attach(name) as model:
        return model.state_dict()["w"].tolist()


def wait_until_idle(daemon, released):
    released("client.wait(ready=True)")
    eventually(lambda: not daemon.children())


# Between `pip install` and the restart.


def test_our_client_asks_for_the_restart(daemon):
    with pytest.raises(weighthost.IncompatibleError, match="restart"):
        daemon.start().client.list()


def test_our_loader_asks_for_the_restart_and_loses_nothing(device, daemon, released, checkpoint):
    first, second = (
        checkpoint(name, {"w": torch.full((2,), 1.0 + at)}) for at, name in enumerate("ab")
    )
    daemon.supervised().start()
    released(f"client.load({str(first)!r}, device={device!r}); client.park('a'); None")
    install(TODAY, daemon).cool_down()
    with pytest.raises(WorkerError, match="restart"):
        released(f"client.load({str(second)!r}, device={device!r}).state")
    with contextlib.suppress(WorkerError):  # On the CPU, this may need no loader.
        released("weighthost.attach('a').close()")
    daemon.stop()
    assert weights(daemon.start(), "a") == [1, 1]


# The restart.


def test_digests_are_those_of_the_release(device, daemon, released, checkpoint):
    """Otherwise today's daemon would refuse what a client without the right to load hands back."""
    path = checkpoint("a", {"w": torch.randn(1 << 20)})
    daemon.supervised().configure(WANTS_DIGESTS).start()
    released(f"client.load({str(path)!r}, device={device!r}); None")
    (file,) = eventually(lambda: list(Path(f"{daemon.socket}.state").glob("*.model")))

    def record():
        stored = msgpack.unpackb(file.read_bytes())
        return stored if stored["format"] == 1 else msgpack.unpackb(stored["record"])

    def digests():
        return record()["copies"][0]["digests"]

    before = eventually(digests)
    daemon.stop()
    # The daemon takes the same memory from the store, and has to compute its digests again.
    without = record() | {"format": 1}
    without["copies"][0]["digests"] = []
    file.write_bytes(msgpack.packb(without))
    install(TODAY, daemon).start()
    assert eventually(digests) == before


def test_our_loader_finds_the_equal_tensors_that_the_release_loaded(
    device, daemon, released, checkpoint
):
    base = {"large": torch.randn(1 << 20), "w": torch.ones(2)}
    daemon.supervised().start()
    released(f"client.load({str(checkpoint('base', base))!r}, device={device!r}); None")
    daemon.stop()
    install(TODAY, daemon).start()
    tune = daemon.client.load(checkpoint("tune", base | {"w": torch.zeros(2)}), device=device)
    assert tune.common_bytes >= 4 << 20 and weights(daemon, "tune") == [0, 0]


def test_our_daemon_takes_over_the_descriptor_store(device, daemon, released, package, checkpoint):
    path = package("relu", device)
    files = [
        str(checkpoint(f"net{value}", {"w": torch.tensor([value])})) for value in (1.0, 2.0, 3.0)
    ]
    client = daemon.supervised().start().client
    released(f"""
        client.load({str(path)!r}, pin=True)
        for file, name in zip({files!r}, ('net', 'net', 'idle')):
            client.load(file, name, device={device!r})
        client.park('idle')
        weighthost.publish('trained', dict(w=torch.tensor([4.0])), device={device!r})
        def catalog():
            rows = client.list()
            models = [(m.name, m.version, m.state, m.source, m.pinned, m.bytes) for m in rows]
            return models, client.status().resident_bytes
    """)
    wait_until_idle(daemon, released)
    before = released("catalog()")
    daemon.stop()
    install(TODAY, daemon).start()
    assert released("catalog()") == before
    with daemon.attach("relu") as model:
        assert stock.answers(model, "relu", device) == stock.expected(path, "relu", device)
    assert client.load(path).version == 1, "the file's identity has changed"
    assert [weights(daemon, name) for name in ("net", "idle", "trained")] == [[2], [3], [4]]
    assert client.rollback("net").version == 1 and weights(daemon, "net") == [1]
    for name in ("relu", "net", "idle", "trained"):
        client.unload(name, force=True)
    daemon.assert_holds_nothing()


def test_configured_models_stay_as_they_were(daemon, released, checkpoint):
    path = checkpoint("a", {"w": torch.ones(1)})
    text = entry("kept", path, "cpu") + entry("updated", path, "cpu", dtype="float32")
    wait_until_idle(daemon.supervised().configure(text).start(), released)
    released("weighthost.publish('updated', dict(w=torch.tensor([2.0])), device='cpu'); None")
    daemon.stop()
    # If an entry's key had changed, the daemon would load its file over the published version.
    wait_until_idle(install(TODAY, daemon).start(), released)
    # On SIGHUP the daemon compares files by their identity, and loads any that differ.
    daemon.configure(text)
    eventually(lambda: "updated@2 on cpu stays" in daemon.log or "updated@3" in daemon.states())
    wait_until_idle(daemon, released)
    assert daemon.states() == {"kept@1": "ready", "updated@2": "ready"}
    assert "ERROR" not in daemon.log


def test_a_released_client_keeps_its_model_through_the_restart(
    release, kind, daemon, released, package
):
    path, device = package("relu", kind.device), kind.device
    expected = stock.expected(path, "relu", device)
    daemon.start()
    released(f"""
        client.load({str(path)!r}, handles={kind.handles!r})
        weighthost.publish('unheld', dict(w=torch.ones(1)), device='cpu')
        model = weighthost.attach('relu')
    """)
    daemon.stop()
    install(TODAY, daemon).start()
    if kind.name == "ipc":  # The released holder goes on serving the clients that it has.
        # The first release did not record how to open a file again.
        relu = "lost" if release == RELEASES[0] else "parked"
        assert daemon.states() == {"relu@1": relu, "unheld@1": "lost"}
    else:
        with daemon.attach("relu") as model:
            assert stock.answers(model, "relu", device) == expected
        eventually(lambda: daemon.states() == {"relu@1": "ready", "unheld@1": "lost"})
        eventually(lambda: daemon.pids("relu") == [released.pid])
    assert released(f"stock.answers(model, 'relu', {device!r})") == expected
    with pytest.raises(weighthost.ModelNotFoundError, match="publish it again"):
        daemon.attach("unheld")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_a_release_s_build_opens_for_its_user_alone(daemon, released, release):
    daemon.configure(WANTS_DIGESTS).supervised().start().directory.chmod(0o755)
    if not released("hasattr(weighthost, 'share')"):
        pytest.skip(f"{release} made no builds")
    weight = released("layer = weighthost.share(torch.nn.Linear(64, 64)); layer.weight.tolist()")
    (name,) = released("[each.name for each in client.list()]")
    daemon.stop()
    with install(TODAY, daemon).start().attach(name) as model:
        assert model.state_dict()["weight"].tolist() == weight
    with contextlib.closing(Worker(daemon.socket)) as other:
        other(f"weighthost.attach({name!r}).close(); weighthost.Client().list(); os.setuid(54321)")
        assert other("weighthost.Client().list()") == []
        with pytest.raises(WorkerError, match="another user's build"):
            other(f"weighthost.attach({name!r})")
