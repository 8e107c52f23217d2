"""Who may attach and who may load, as real processes of other users."""

import os

import pytest

import stock
from processes import WorkerError, eventually
from weighthost._rpc.connection import Connection

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become other users")

NOBODY, ATTACHERS, LOADERS = 65534, 64001, 64002


@pytest.fixture
def stranger(new_worker, package):
    """A client of `daemon` that runs as another user, in `groups`."""

    def become(daemon, *groups, first="pass", device="cpu"):
        daemon.directory.chmod(0o755)
        for name in ("relu", "tanh"):
            (daemon.directory / f"{name}.pt2").write_bytes(package(name, device).read_bytes())
        daemon.client.load(daemon.directory / "relu.pt2")
        worker = new_worker(daemon.socket, cwd=daemon.directory)
        # Once as root, since that user may not be able to read this Python's modules.
        worker("import encodings.cp437; weighthost.load_package('relu.pt2').close()")
        worker(first)
        worker(f"os.setgroups({groups}); os.setgid({NOBODY}); os.setuid({NOBODY})")
        return worker

    return become


@pytest.fixture
def shared(new_daemon):
    return new_daemon("--attach-group", str(ATTACHERS), "--load-group", str(LOADERS)).start()


def test_by_default_only_the_daemon_s_user_gets_in(daemon, stranger):
    with pytest.raises(WorkerError, match="AccessDeniedError: uid 65534 may not open"):
        stranger(daemon, ATTACHERS)("weighthost.attach('relu')")


def test_a_user_in_neither_group_is_refused(shared, stranger):
    with pytest.raises(WorkerError, match="AccessDeniedError: uid 65534 may not use"):
        stranger(shared)("weighthost.Client().list()")
    assert "refused" in shared.log


def test_a_stranger_cannot_stay_connected_to_the_router(shared, stranger):
    worker = stranger(shared)
    worker(f"""
        import socket
        peer = socket.socket(socket.AF_UNIX)
        peer.settimeout(20)
        peer.connect({shared.socket!r})
        while peer.recv(64):
            pass
    """)


def test_attaching_is_a_lower_right_than_loading(shared, stranger):
    worker = stranger(shared, *range(63000, 63500), ATTACHERS)
    assert worker("model = weighthost.load_package('relu.pt2'); model.name") == "relu"
    assert [client.uid for client in shared.client.show("relu").clients] == [NOBODY]
    with pytest.raises(WorkerError, match=f"run `weightctl load {shared.directory}/tanh.pt2`"):
        worker("weighthost.load_package('tanh.pt2')")
    with pytest.raises(WorkerError, match="may attach models but not unload them"):
        worker("weighthost.Client().unload('relu', force=True)")
    assert [model.name for model in shared.client.list()] == ["relu"]


def test_the_load_group_loads_only_what_it_can_read_itself(shared, stranger):
    worker = stranger(shared, LOADERS)
    (shared.directory / "tanh.pt2").chmod(0o600)
    with pytest.raises(WorkerError, match="Permission denied"):
        worker("weighthost.Client().load('tanh.pt2')")
    assert worker("weighthost.Client().load('relu.pt2', 'again').state") == "ready"
    assert worker("len(weighthost.Client().unload('again'))") == 1


def test_rights_by_user_and_by_model_change_with_sighup(new_daemon, stranger, package):
    daemon = new_daemon().configure("").start()
    daemon.client.load(package("tanh", "cpu"), "secret")
    worker = stranger(daemon)
    daemon.configure(f"""
        access.attach_users = [{NOBODY}]
        models.secret.attach_groups = [{ATTACHERS}]
        models.mine.load_users = [{NOBODY}]
    """)
    assert worker("[model.name for model in weighthost.Client().list()]") == ["relu"]
    assert "secret" not in worker("weighthost.Client().metrics()")
    for code in (
        "weighthost.attach('secret')",
        "weighthost.Client().show('secret')",
        "weighthost.Client().load('relu.pt2', 'other')",
        "weighthost.Client().park('relu')",
        "weighthost.Client().rollback('relu')",
        "import torch; weighthost.publish('relu', {'w': torch.ones(1)})",
    ):
        with pytest.raises(WorkerError, match="AccessDeniedError"):
            worker(code)
    with pytest.raises(WorkerError, match=r"\(loaded: relu\)"):
        worker("weighthost.attach('absent')")
    assert daemon.log.count(f"refused uid {NOBODY}") == 6
    assert worker("weighthost.Client().load('tanh.pt2', 'mine').state") == "ready"


def test_a_session_serves_only_the_user_who_opened_it(shared, stranger):
    worker = stranger(shared, ATTACHERS)
    with Connection(shared.socket) as ours, pytest.raises(WorkerError, match="another user's"):
        worker(f"""
            from weighthost._rpc.connection import Connection, messages
            theirs = Connection(None)
            theirs._session = {ours._session!r}
            theirs.request(messages.Unload('relu'), messages.Models)
        """)


def test_memory_from_a_mere_attacher_is_taken_back_once_checked(
    new_daemon, stranger, package, device
):
    daemon = new_daemon("--attach-group", str(ATTACHERS)).start()
    daemon.client.load(package("tanh", device), "net")
    worker = stranger(daemon, ATTACHERS, first="weighthost.attach('net').close()", device=device)
    worker("model = weighthost.attach('net')")
    eventually(lambda: "recorded the digests of net@1" in daemon.log)
    with daemon.kill().start().attach("net") as model:
        expected = stock.expected(package("tanh", device), "relu", device)
        assert stock.answers(model, "relu", device) == expected
    assert worker.pid in eventually(lambda: daemon.pids("net"))
    assert daemon.log.count("loading net") == 1


def test_other_bytes_from_a_mere_attacher_are_refused(shared, stranger, package):
    worker, path = stranger(shared, ATTACHERS), package("relu", "cpu")
    worker("""
        from weighthost._segments.memfd import Memfd
        model = weighthost.attach('relu')
        library = model._attached.lease.fds[-1]
        code = bytearray(os.pread(library, 1 << 30, 0))
        code[-1] ^= 1
        os.dup2(Memfd().sealed(bytes(code)).fd, library)
    """)
    eventually(lambda: "recorded the digests of relu@1" in shared.log)
    with shared.kill().start().attach("relu") as model:
        assert stock.answers(model, "relu", "cpu") == stock.expected(path, "relu", "cpu")
    assert f"refused uid {NOBODY}" in shared.log and "not those recorded" in shared.log
    assert "read relu@1 on cpu again" in shared.log
