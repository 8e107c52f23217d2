"""A build is its user's own, and without clients it is a cache."""

import gc
import os

import pytest
import torch

import weighthost
from processes import WorkerError, eventually
from weighthost._protocol import messages
from weighthost._rpc.connection import Connection

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become other users")

MiB, USERS, ALICE, BOB = 1 << 20, 64001, 64010, 64011

# A layer of 1 MiB, whose last weight is `last`.
LAYER = """
    import torch
    def layer(last):
        made = torch.nn.Linear(1024, 256, bias=False).requires_grad_(False)
        made.weight.fill_(1)[-1, -1] = last
        return made
"""


@pytest.fixture
def user(new_worker):
    def become(daemon, uid):
        daemon.directory.chmod(0o755)
        worker = new_worker(daemon.socket)
        worker(LAYER)
        # Once as root, since that user may not be able to read this Python's modules.
        worker("weighthost.share(layer(0)); import gc; gc.collect()")
        worker("weighthost.Client().metrics()")
        eventually(lambda: not daemon.client.status().clients)
        for each in daemon.client.list():
            if each.transient:
                daemon.client.unload(each.name)
        worker(f"os.setgroups([{USERS}]); os.setgid({uid}); os.setuid({uid})")
        return worker

    return become


def builds_of(daemon, uid):
    return [each for each in daemon.client.list() if each.publisher_uid == uid]


@needs_root
def test_users_share_only_bytes_that_each_holds(new_daemon, user, checkpoint):
    daemon = new_daemon("--attach-group", str(USERS), "--device", "cpu").start()
    alice, bob = user(daemon, ALICE), user(daemon, BOB)
    alice("secret = weighthost.share(layer(7))")
    (secret,) = builds_of(daemon, ALICE)

    assert bob("weighthost.Client().list()") == bob("weighthost.Client().ps()") == []
    assert secret.name not in bob("weighthost.Client().metrics()")
    bob("from weighthost._rpc.connection import Connection, messages")
    unbuilt = f"Net-{'0' * 32}-u{ALICE}"
    for code in (
        f"weighthost.attach({secret.name!r})",
        f"weighthost.Client().unload({secret.name!r}, force=True)",
        f"weighthost.publish({unbuilt!r}, layer(0))",
        f"Connection(None).request(messages.Build({unbuilt!r}), messages.Models)",
    ):
        with pytest.raises(WorkerError, match=r"AccessDeniedError.*another user's build"):
            bob(code)
    with pytest.raises(WorkerError, match="a build is transient"):
        alice(f"weighthost.publish({unbuilt!r}, layer(0))")

    # The same first bytes, and what `list` shows, open nothing.
    digest = daemon.client.history(secret.name)[0].digest.removeprefix("sha256:")
    bob(f"""
        from weighthost._segments.hashing import prefix_hash
        samples = prefix_hash(1 << 20, layer(0).weight[0, :64].numpy().tobytes())
        name, proof = 'Net-{"0" * 32}-u{BOB}', bytes.fromhex({digest!r})
        borrow = messages.Borrow(name, None, 'memfd', samples, proof=proof)
    """)
    assert bob("Connection(None).request(borrow, messages.Lent).parts") == ()

    bob("same = weighthost.share(layer(7))")
    assert [each.common_bytes for each in builds_of(daemon, BOB)] == [MiB]
    assert bob("len(Connection(None).request(borrow, messages.Lent).parts)") == 1

    # What the operator has loaded for all is not held again either.
    weight = torch.ones(256, 1024)
    weight[-1, -1] = 9
    daemon.client.load(checkpoint("net.safetensors", {"weight": weight}))
    bob("loaded = weighthost.share(layer(9))")
    assert daemon.client.status().resident_bytes == 2 * MiB

    eventually(lambda: daemon.log.count("recorded the digests of") >= 4)
    daemon.kill().start()
    eventually(lambda: daemon.client.status().clients == 3)
    assert daemon.client.status().resident_bytes == 2 * MiB


@needs_root
def test_a_share_of_the_budget_and_a_right_that_is_taken_away(new_daemon, user, checkpoint):
    rights = f"access.attach_users = [{ALICE}, {BOB}]\nbudget.cpu = '4MiB'\nbuild_share = '60%'\n"
    daemon = new_daemon("--device", "cpu").configure(rights).start()
    alice, bob = user(daemon, ALICE), user(daemon, BOB)
    alice("models = [weighthost.share(layer(last)) for last in (1, 2)]")
    with pytest.raises(WorkerError, match=r"OutOfMemoryError.*may have 2\.4 MiB"):
        alice("weighthost.share(layer(3))")
    alice("del models[0]; gc.collect()")
    eventually(lambda: daemon.client.status().clients == 1)
    alice("models.append(weighthost.share(layer(3)))")

    pinned = checkpoint("pinned", {"w": torch.zeros(MiB // 2)})
    daemon.client.load(pinned, pin=True)
    with pytest.raises(WorkerError, match=r"pinned\n  others, .*: 2\.0 MiB") as refusal:
        bob("weighthost.share(layer(4))")
    assert str(ALICE) not in str(refusal.value)

    bob("model = weighthost.attach('pinned')")
    daemon.configure(rights + f"models.pinned.attach_users = [{ALICE}]")
    eventually(lambda: not daemon.pids("pinned"))
    assert daemon.client.status().clients == 2
    daemon.configure("")
    eventually(lambda: not daemon.client.ps())


def share_and_leave(daemon, value, device="cpu"):
    layer = torch.nn.Linear(1024, 1024, bias=False, device=device).requires_grad_(False)
    layer.weight.fill_(value)
    weighthost.share(layer, socket=daemon.socket)
    (name,) = [each.name for each in daemon.client.list() if each.clients]
    del layer
    eventually(lambda: gc.collect() >= 0 and not daemon.client.status().clients)
    return name


def names(daemon):
    return {each.name for each in daemon.client.list()}


def test_idle_builds_make_room_within_a_budget(new_daemon, device):
    daemon = new_daemon("--budget", "10MiB", "--linger", "600").start()
    made = [share_and_leave(daemon, value, device) for value in range(3)]
    assert names(daemon) == set(made[1:])


def test_idle_builds_do_not_pile_up_and_give_way_to_a_full_device(new_daemon, device):
    daemon = new_daemon("--linger", "600").start()
    made = [share_and_leave(daemon, value, device) for value in range(6)]
    assert names(daemon) == set(made[2:])

    uuid = daemon.client.show(made[-1]).gpu_uuid
    with Connection(daemon.socket) as publisher:
        publisher.request(messages.Borrow("new", uuid, "vmm" if uuid else "memfd"), messages.Lent)
        short = messages.Reserve("new", uuid, 7 * MiB, 1 << 40, free=MiB)
        publisher.request(short, messages.Reserved)
    assert names(daemon) == set(made[4:])


@needs_root
def test_a_builder_cannot_hand_back_other_bytes_for_a_common_segment(new_daemon, user, checkpoint):
    daemon = new_daemon("--attach-group", str(USERS), "--device", "cpu").start()
    bob = user(daemon, BOB)
    daemon.client.load(checkpoint("net.safetensors", {"weight": torch.ones(256, 1024)}))
    bob("""
        from weighthost._rpc import lease
        from weighthost._segments.memfd import Memfd
        model = weighthost.share(layer(1))
        (held,) = [each for each in lease._all if each.connected]
        os.dup2(Memfd().sealed(bytes(1 << 20)).fd, held.fds[0])
    """)
    eventually(lambda: f"recorded the digests of {builds_of(daemon, BOB)[0].name}" in daemon.log)
    daemon.kill().start()
    eventually(lambda: "not those recorded" in daemon.log)
    with daemon.attach("net") as model:
        assert model.state_dict()["weight"].eq(1).all()
