"""Many clients, and clients that misbehave."""

import contextlib
import os
import resource
import socket

import psutil
import pytest
import torch
import zmq

import weighthost
from processes import eventually
from raw_client import Raw, router_of

MiB = 1 << 20


def footprint(daemon):
    both = psutil.Process(daemon.process.pid), router_of(daemon)
    return daemon.descriptors() + both[1].num_fds(), sum(each.memory_info().rss for each in both)


@pytest.mark.slow
def test_five_hundred_clients_and_many_cycles_leave_it_flat(daemon):
    """CYCLES=10000 makes it the long run."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    weighthost.publish("net", {"w": torch.ones(4)}, socket=daemon.socket)
    models = [daemon.attach("net") for _ in range(500)]

    def cycles(count):
        for _ in range(count):
            daemon.attach("net").close()
        assert daemon.client.status().clients == 500

    cycles(100)
    descriptors, resident = footprint(daemon)
    cycles(int(os.environ.get("CYCLES", 1000)))
    eventually(lambda: footprint(daemon)[0] <= descriptors)
    print(f"descriptors and resident bytes: {descriptors, resident}, then {footprint(daemon)}")
    assert footprint(daemon)[1] - resident < 2 * MiB

    daemon.kill().start()
    eventually(lambda: daemon.client.status().clients == len(models), 120)


def test_the_limits_of_clients_and_of_leases(new_daemon):
    daemon = new_daemon().configure("limits.leases_per_user = 2").start()
    weighthost.publish("net", {"w": torch.ones(4)}, socket=daemon.socket)
    held = [daemon.attach("net") for _ in range(2)]
    with pytest.raises(weighthost.LimitError, match=r"limits\.leases_per_user"):
        daemon.attach("net")
    daemon.configure("limits.clients = 3")
    with pytest.raises(weighthost.LimitError, match=r"limits\.clients"):
        while len(held) < 99:
            held.append(daemon.attach("net"))
    assert daemon.log.count("refused") == 2
    held.clear()
    eventually(lambda: daemon.descriptors() < 30)
    daemon.attach("net").close()


def test_silent_and_flooding_clients_hold_nobody_up(daemon):
    weighthost.publish("net", {"w": torch.ones(4)}, socket=daemon.socket)
    resident = footprint(daemon)[1]
    with contextlib.ExitStack() as rude:
        for path, start in [(daemon.socket, b"\xff"), (f"{daemon.socket}.fd", b"\0\0\1")] * 10:
            silent = rude.enter_context(socket.socket(socket.AF_UNIX))
            silent.connect(path)
            silent.send(start)
        flooder = rude.enter_context(contextlib.closing(Raw(daemon.socket)))
        for _ in range(20):
            with contextlib.suppress(zmq.Again):
                for number in range(1000):  # It never reads an answer.
                    body = {"type": "List" if number % 2 else "Nonsense"}
                    flooder.dealer.send(flooder.pack(body), zmq.NOBLOCK)
            assert daemon.attach("net").state_dict()["w"].sum() == 4
        assert footprint(daemon)[1] - resident < 16 * MiB
    assert 0 < daemon.log.count("refused") < 2000


def test_at_its_limit_of_open_files_the_daemon_refuses_and_goes_on(daemon):
    weighthost.publish("net", {"w": torch.ones(4)}, socket=daemon.socket)
    psutil.Process(daemon.process.pid).rlimit(psutil.RLIMIT_NOFILE, (128, 128))
    with contextlib.ExitStack() as held:
        with pytest.raises(weighthost.LimitError, match="limit of 128 open files"):
            for _ in range(128):
                held.enter_context(daemon.attach("net"))
        for _ in range(200):
            held.enter_context(socket.socket(socket.AF_UNIX)).connect(daemon.socket)
    eventually(lambda: daemon.descriptors() < 30)
    assert daemon.attach("net").state_dict()["w"].sum() == 4


def test_the_router_refuses_peers_before_it_runs_out_of_files(daemon):
    router = router_of(daemon)
    router.rlimit(psutil.RLIMIT_NOFILE, (128, 128))
    with contextlib.ExitStack() as held:
        for _ in range(200):
            peer = held.enter_context(socket.socket(socket.AF_UNIX))
            peer.settimeout(30)
            peer.connect(daemon.socket)
            peer.recv(64)
            eventually(lambda: router.num_fds() < 110)
        while peer.recv(64):
            pass
    eventually(lambda: router.num_fds() < 30)
    assert daemon.client.list() == [] and router_of(daemon) == router


def test_the_daemon_outlives_an_abort_of_its_router_which_ends_with_it(daemon):
    weighthost.publish("net", {"w": torch.ones(4)}, socket=daemon.socket)
    idle, waiting = Raw(daemon.socket), Raw(daemon.socket)
    with contextlib.closing(idle), contextlib.closing(waiting), daemon.attach("net"):
        waiting.dealer.send(waiting.pack({"type": "Find", "name": "later", "wait": True}))
        waiting.dealer.recv()
        router_of(daemon).rlimit(psutil.RLIMIT_CORE, (0, 0))
        router_of(daemon).rlimit(psutil.RLIMIT_NOFILE, (8, 8))
        with contextlib.closing(Raw(daemon.socket)) as new:  # libzmq cannot accept it, and aborts.
            assert new.ask({"type": "Status"})["clients"] == 1
        assert "router ended with status -6" in daemon.log
        assert waiting.plain.recv(1) == b""
        assert daemon.pids("net") == [os.getpid()]
        assert idle.ask({"type": "Status"})["clients"] == 1
    router = router_of(daemon)
    daemon.kill()
    eventually(lambda: not router.is_running() or router.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
def test_a_stopped_router_is_replaced_and_an_idle_one_is_not(daemon, new_daemon):
    idle = new_daemon().start()
    kept = router_of(idle)
    router_of(daemon).suspend()
    eventually(lambda: "router ended with status -9" in daemon.log, 60)
    assert daemon.client.list() == []
    assert router_of(idle) == kept and "router" not in idle.log


def test_a_message_of_endless_frames_takes_bounded_memory(daemon):
    router = router_of(daemon)
    assert router.rlimit(psutil.RLIMIT_DATA)[0] == 1024 * MiB
    router.rlimit(psutil.RLIMIT_CORE, (0, 0))
    router.rlimit(psutil.RLIMIT_DATA, (router.memory_info().data + 16 * MiB, 1024 * MiB))
    with contextlib.closing(Raw(daemon.socket)) as raw:
        ended = raw.dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        raw.dealer.send_multipart([bytes(60_000)] * 1000)
        with ended:
            assert ended.poll(30_000)
    with contextlib.suppress(psutil.NoSuchProcess):
        router.rlimit(psutil.RLIMIT_DATA, (1024 * MiB, 1024 * MiB))
    daemon.client.wait()


def test_a_client_s_first_request_at_its_limit_of_open_files(daemon, new_worker):
    """Each try is a new child, so each starts ZeroMQ afresh."""
    worker = new_worker(imports=())
    worker("""
        import os, resource, weighthost

        def with_spare(count):
            if child := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
            taken = []
            try:
                while True:
                    taken.append(os.dup(0))
            except OSError:
                [os.close(taken.pop()) for _ in range(count)]
            try:
                os._exit(len(weighthost.Client().list()))
            except Exception as error:
                os._exit(1 if 'used up its 100 file descriptors' in str(error) else 2)
    """)
    assert worker("[with_spare(count) for count in range(12)]") == [1] * 9 + [0] * 3


def test_a_child_that_is_forked_during_another_thread_s_request_works(daemon, new_worker):
    worker = new_worker()
    worker("""
        from concurrent.futures import ThreadPoolExecutor

        waited = ThreadPoolExecutor().submit(weighthost.Client().wait, 'net')

        def ask_in_a_child():
            if child := os.fork():
                return os.waitpid(child, 0)[1]
            try:
                os._exit(weighthost.Client().status().models)
            finally:
                os._exit(1)
    """)
    assert worker("[ask_in_a_child() for _ in range(10)]") == [0] * 10
    weighthost.publish("net", {"w": torch.ones(4)}, socket=daemon.socket)
    assert worker("waited.result(30)") is None


def test_a_child_that_native_code_has_forked_can_make_requests(daemon, new_worker):
    worker = new_worker()
    worker("""
        import ctypes

        def ask_in_a_child():
            weighthost.Client().status()
            if child := ctypes.PyDLL(None).fork():  # As uWSGI does: Python's hooks do not run.
                return os.waitpid(child, 0)[1]
            try:
                os._exit(weighthost.Client().status().models)
            finally:
                os._exit(1)
    """)
    assert worker("ask_in_a_child()") == 0


def test_a_forked_child_has_no_connection_in_its_parent_s_name(daemon, new_worker):
    weighthost.publish("net", {"w": torch.ones(4)}, socket=daemon.socket)
    worker = new_worker()
    worker(f"""
        import contextlib, socket

        model = weighthost.attach('net')

        def connections():
            peers = []
            for fd in os.listdir('/proc/self/fd'):
                with contextlib.suppress(OSError), socket.fromfd(int(fd), 1, 1) as sock:
                    peers.append(sock.getpeername())
            return peers.count({str(daemon.socket)!r})

        def connections_of_a_child():
            if child := os.fork():
                return os.waitpid(child, 0)[1]
            os._exit(connections())
    """)
    assert worker("connections(), connections_of_a_child(), connections()") == (1, 0, 1)
    assert worker("weighthost.Client().status().models") == 1
