"""Real programs, unedited: each gives its stock output, and its workers share one copy."""

import contextlib
import functools
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from processes import eventually

PROGRAMS = Path(__file__).with_name("programs")

# No program may send telemetry, look for updates, or download anything.
ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONFAULTHANDLER": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
    "YOLO_VERBOSE": "false",
}


@pytest.fixture
def start(daemon, device, tmp_path):
    """Start Python with these arguments, for the length of a block. `shared` puts it under run."""

    @contextlib.contextmanager
    def started(*arguments, shared=False):
        run = ["-m", "weighthost._cli", "run", "--strict", "--", sys.executable] if shared else []
        own = {"DEVICE": device, "WEIGHTHOST_SOCKET": daemon.socket, "YOLO_CONFIG_DIR": tmp_path}
        path = os.pathsep.join(filter(None, [str(PROGRAMS), os.environ.get("PYTHONPATH")]))
        with subprocess.Popen(
            [sys.executable, *run, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | ENVIRONMENT | own | {"PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if arguments[-1] == device else None,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    return started


def assert_shared(daemon, device, stock, replies):
    """The replies are the stock one, and their processes hold one copy of the weights."""
    assert stock["answer"] and all(each["answer"] == stock["answer"] for each in replies)
    pids, weights = {each["pid"] for each in replies}, stock["weights"]
    assert len(pids) == 2 and weights > 1 << 20

    def all_share():
        rows = json.loads(daemon.ctl("ps", "--json").stdout)
        print(rows)
        sharing = {
            row["pid"]
            for row in rows
            if row["shared_bytes"] >= 0.95 * weights and row["private_bytes"] <= 0.05 * weights
        }
        return pids <= sharing

    eventually(all_share, 5)
    # On the way to a GPU, the host may hold a copy too.
    assert daemon.client.status().resident_bytes < (1.25 if device == "cpu" else 2.5) * weights


def ask(process):
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline()) | {"pid": process.pid}


@pytest.mark.parametrize("script", ["detect", "transcribe", "draw"])
def test_a_script(start, daemon, device, script):
    with start("-m", script, "make") as making:
        assert making.wait() == 0
    with start("-m", script, device) as process:
        stock = ask(process)
    with start("-m", script, device, shared=True) as first:
        replies = [ask(first)]
        with start("-m", script, device, shared=True) as further:
            # Often enough for a model that is offloaded to have come and gone many times.
            replies += [ask(each) for _ in range(8) for each in (further, first)]
            assert_shared(daemon, device, stock, replies)


def post(port):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/predict", b"{}", {"Content-Type": "application/json"}
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(request, timeout=120) as response:
        return json.load(response)
    return None


def from_two_workers(server, request):
    replies = []

    def have_both_answered():
        assert server.poll() is None
        with ThreadPoolExecutor() as pool:
            replies.extend(filter(None, pool.map(lambda _: request(), range(4))))
        return len({each["pid"] for each in replies}) > 1

    eventually(have_both_answered, 180)
    return replies


GUNICORN = "-m gunicorn -k gevent -w 2 -t 180 --no-control-socket -b 127.0.0.1:{port} wsgi"
SERVERS = {
    "litserve": "-m lit {port}",
    "gunicorn": GUNICORN,
    "gunicorn-preloaded": f"{GUNICORN} --preload",
    "celery": "-m celery -A tasks worker -c 2 --without-gossip --without-mingle",
}


@pytest.mark.parametrize("server", SERVERS)
def test_a_server(start, daemon, device, server, tmp_path, monkeypatch):
    if device == "cuda" and "preloaded" in server:
        pytest.skip("CUDA does not survive a fork")
    if "preloaded" in server:  # On stock, a worker would wait for its parent's OpenMP threads.
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with start("-m", "classifier") as making:
        assert making.wait() == 0

    @contextlib.contextmanager
    def replies(shared):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        request = functools.partial(post, port)
        if server == "celery":
            monkeypatch.setenv("QUEUE", str(tmp_path / f"queue-{shared}"))
            task = runpy.run_path(PROGRAMS / "tasks.py")["classify"]

            def request():
                return task.delay().get(120, interval=0.05)

        with start(*SERVERS[server].format(port=port).split(), shared=shared) as process:
            yield from_two_workers(process, request)

    with replies(shared=False) as (stock, *_):
        pass
    with replies(shared=True) as shared:
        assert_shared(daemon, device, stock, shared)
