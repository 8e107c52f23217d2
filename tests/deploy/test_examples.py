"""The programs in examples/, as real processes, and under real gunicorn and Ray."""

import contextlib
import importlib.util
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import hub
import stock
import unix_http
import weighthost
import zoo
from processes import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"
WORKERS = 2

default_kinds = pytest.mark.parametrize("kind", ["memfd", "vmm"], indirect=True)


def need(*modules):
    for module in modules:
        if importlib.util.find_spec(module) is None:
            (pytest.fail if "CI" in os.environ else pytest.skip)(f"{module} is not installed")


def question(path, kind, seed):
    """A batch, and what the stock loader says to it."""
    (batch,), _ = zoo.inputs("relu", kind.device, seed)
    return batch.tolist(), stock.load(path)(batch).tolist()


def assert_share_one_copy(daemon, kind, pids):
    (model,) = daemon.client.list()
    assert daemon.pids(model.name) == sorted(pids)
    assert (model.handles, model.private_bytes) == (kind.name, 0)
    assert daemon.client.status().saved_bytes == (len(pids) - 1) * model.bytes


@default_kinds
@pytest.mark.slow
def test_running_workers_follow_the_trainer(daemon, kind):
    def start(*arguments):
        process = subprocess.Popen(
            [sys.executable, EXAMPLES / "training.py", *arguments],
            env=os.environ | {"WEIGHTHOST_SOCKET": daemon.socket},
            stdout=subprocess.PIPE,
            text=True,
        )
        processes.enter_context(process)
        processes.callback(process.kill)
        return process

    def losses(lines):
        found = (re.fullmatch(r"\w+ version (\d+): loss (.+)\n", line) for line in lines)
        return {int(each[1]): float(each[2]) for each in found}

    with contextlib.ExitStack() as processes:
        workers = [start("work", "--until=6") for _ in range(WORKERS)]
        # A first version, so that the workers are running by the time the others come.
        example = runpy.run_path(str(EXAMPLES / "training.py"))
        net = example["network"]().to(kind.device)
        weighthost.publish("sine", net, socket=daemon.socket)
        expected = {1: example["validate"](net, kind.device)}
        seen = [losses([worker.stdout.readline()]) for worker in workers]
        assert_share_one_copy(daemon, kind, [worker.pid for worker in workers])

        trainer = start("train", f"--device={kind.device}", "--rounds=5", "--steps=20")
        expected |= losses(trainer.stdout)
        assert trainer.wait() == 0
        assert list(expected) == [1, 2, 3, 4, 5, 6]
        assert expected[6] < expected[2]
        for worker, served in zip(workers, seen, strict=True):
            served |= losses(worker.stdout)
            assert worker.wait() == 0
            assert {1, 6} <= served.keys()
            assert served == pytest.approx({each: expected[each] for each in served}, rel=1e-4)
    eventually(lambda: daemon.states() == {"sine@6": "ready"})


@pytest.mark.slow
def test_an_unchanged_service_sleeps_and_wakes(daemon, device, tmp_path):
    need("fastapi", "uvicorn")
    (model := hub.llama(device, **hub.SMALL)).save_pretrained(tmp_path / "lm")
    expected = model.generate(torch.tensor([[5, 6]], device=device), max_new_tokens=8).tolist()[0]
    address = daemon.directory / "http.sock"
    command = [sys.executable, "-m", "weighthost._cli", "run", "--sleep-after=0.5", "--strict"]
    command += ["--", sys.executable, "-m", "uvicorn", "idle_service:app", f"--uds={address}"]
    settings = {"WEIGHTHOST_SOCKET": daemon.socket, "MODEL": str(tmp_path / "lm")}

    def sleeps():
        assert server.poll() is None, "the service has exited"
        clients = [client for each in daemon.client.list() for client in each.clients]
        is_whole = device == "cpu" or "stays" not in str(daemon.client.ps())
        return clients and all(client.asleep for client in clients) and is_whole

    with subprocess.Popen(command, cwd=EXAMPLES, env=os.environ | settings) as server:
        try:
            for _ in range(2):
                eventually(lambda: sleeps() and address.exists(), seconds=120)
                assert unix_http.request(str(address), "/continue", [5, 6]) == (200, expected)
            eventually(sleeps)
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            server.kill()


class Gunicorn:
    def __init__(self, daemon, *options):
        self.daemon = daemon
        self.socket = str(daemon.directory / "http.sock")
        command = [sys.executable, "-m", "gunicorn", "service:app", f"--workers={WORKERS}"]
        command += ["--worker-class=uvicorn_worker.UvicornWorker", f"--bind=unix:{self.socket}"]
        # Its control socket would be in the user's home, where another gunicorn's may be.
        command += ["--no-control-socket", "--timeout=120", *options]
        self.process = subprocess.Popen(
            command,
            cwd=EXAMPLES,
            env=os.environ | {"WEIGHTHOST_SOCKET": daemon.socket},
            start_new_session=True,
        )

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def workers(self):
        """Their pids, once they, and nobody else, are the model's clients."""

        def attached():
            assert self.process.poll() is None, "gunicorn has exited"
            pids = sorted(child.pid for child in psutil.Process(self.process.pid).children())
            return len(pids) == WORKERS and self.daemon.pids("model") == pids and pids

        return eventually(attached, seconds=120)

    def predict(self, rows):
        return unix_http.request(self.socket, "/predict", {"rows": rows})

    def predict_in(self, pid, rows):
        """Any worker may accept a connection, so the others are stopped meanwhile."""
        with contextlib.ExitStack() as stopped:
            for other in map(psutil.Process, set(self.workers()) - {pid}):
                other.suspend()
                stopped.callback(other.resume)
                eventually(lambda other=other: other.status() == psutil.STATUS_STOPPED)
            return self.predict(rows)


@pytest.fixture
def gunicorn(daemon):
    need("fastapi", "gunicorn", "uvicorn_worker")
    with contextlib.ExitStack() as servers:
        yield lambda *options: servers.enter_context(contextlib.closing(Gunicorn(daemon, *options)))


@default_kinds
@pytest.mark.parametrize("options", [(), ("--preload",)], ids=["plain", "preload"])
def test_gunicorns_workers_share_one_copy(daemon, host, kind, gunicorn, options):
    path = host("relu", kind, "model")
    server = gunicorn(*options)

    def check_workers():
        pids = server.workers()
        for seed, pid in enumerate(pids):
            rows, answer = question(path, kind, seed)
            assert server.predict_in(pid, rows) == (200, {"rows": answer, "worker": pid})
        assert_share_one_copy(daemon, kind, pids)
        return pids

    killed = check_workers()[0]
    os.kill(killed, signal.SIGKILL)
    eventually(lambda: killed not in daemon.pids("model"))
    assert killed not in check_workers()

    server.process.terminate()
    assert server.process.wait(60) == 0
    eventually(lambda: daemon.pids("model") == [])


def test_the_service_refuses_other_shapes(daemon, package, gunicorn):
    daemon.client.load(package("relu", "cpu"), "model")
    server = gunicorn("--preload")
    server.workers()
    row = [1.0] * 64
    for rows in ([], [row] * 3, [row] * 5, [row[1:]] * 4, [row] * 3 + [[*row, 1.0]]):
        assert server.predict(rows)[0] == 422
    assert server.predict([row] * 4)[0] == 200


@pytest.fixture
def ray_environment(daemon):
    """Keeps Ray to loopback and to the daemon's directory."""
    need("ray")
    home = daemon.directory / "home"
    home.mkdir()
    # Without this file Ray asks the clouds' metadata servers, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(EXAMPLES), os.getenv("PYTHONPATH")])),
        "RAY_TMPDIR": str(daemon.directory),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this is what makes Ray use the loopback address on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@pytest.fixture
def driver(new_worker, ray_environment, kind):
    """A Python that runs a Ray node of its own. The node ends with it."""
    driver = new_worker(environment=ray_environment)
    driver(
        "import ray, torch\n"
        "node = ray.init('local', include_dashboard=False, log_to_driver=False, num_cpus=2,"
        f" num_gpus={int(kind.device == 'cuda')}, resources={{'TPU': 0}},"
        " object_store_memory=100 << 20)"
    )
    yield driver
    driver("ray.shutdown()")


@default_kinds
@pytest.mark.slow
def test_ray_actors_share_one_copy(daemon, package, kind, driver, ray_environment):
    path = package("relu", kind.device)
    gpus = 0.25 if kind.device == "cuda" else 0
    driver(f"import actors; pool = actors.start({str(path)!r}, {WORKERS}, {gpus})")
    for index in range(WORKERS):
        rows, answer = question(path, kind, index)
        call = f"pool[{index}].predict.remote(torch.tensor({rows}))"
        assert driver(f"ray.get({call}).tolist()") == answer
    described = driver("ray.get([actor.describe.remote() for actor in pool])")
    pids = [int(line.split()[1]) for line in described]
    assert_share_one_copy(daemon, kind, pids)

    # The program itself, as a second job on the node: its actor joins the first job's.
    address = driver("node.address_info['gcs_address']")
    assert address.startswith("127.0.0.1:")
    done = subprocess.run(
        [sys.executable, EXAMPLES / "actors.py", path, "--actors=1", f"--gpus={gpus}"],
        env=os.environ | ray_environment | {"RAY_ADDRESS": address},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=120,
    )
    (model,) = daemon.client.list()
    total = stock.load(path)(torch.ones(4, 64, device=kind.device)).cpu().sum()
    assert f": {WORKERS + 1} clients share {model.bytes} bytes" in done.stdout
    assert f"sums to {total:.4f}" in done.stdout

    driver("del pool")
    eventually(lambda: daemon.pids(model.name) == [])
