"""Updates of four nodes, while nodes and daemons are killed and links are cut at random.

Each node has its own namespaces, daemon and followers. UPDATES, SEED and TIMEOUT may be set.
"""

import collections
import contextlib
import os
import random
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import buckets
import marked
import weighthost
from chart import tool
from marked import NAME
from network import Network
from processes import WorkerError, eventually

UPDATES = int(os.getenv("UPDATES", 50))
SEED = int(os.getenv("SEED", 0))
HARMS = ["none", "crash", "power", "daemon", "cut", "cut"]
# After so long a silence, a group or a fleet gives a node up. Cuts are shorter and longer.
TIMEOUT = int(os.getenv("TIMEOUT", 10))
ATTEMPTS = 12
# Only ends a hang.
PATIENCE = 300

pytestmark = pytest.mark.timeout(600 + 120 * UPDATES)


class Node:
    def __init__(self, machine):
        self.machine, self.name, self.lives = machine, machine.name, []
        machine.environment["WEIGHTHOST_SOCKET"] = str(machine.network.local / "s.sock")

    def repair(self):
        machine = self.machine
        if not machine.is_up:
            machine.boot()
            self.lives.append(machine.directory)
            self.client, self.daemon = weighthost.Client(machine.directory / "s.sock"), None
            self.followers = machine.start(sys.executable, marked.__file__, machine.directory)
        assert self.followers.poll() is None, f"a follower on {self.name} has died"
        if self.daemon is None:
            self.daemon = machine.start(
                sys.executable, "-m", "weighthostd", "--device=cpu", log="daemon"
            )
            self.client.wait(timeout=PATIENCE)
        assert self.daemon.poll() is None, f"the daemon on {self.name} has died"

    def harm(self, how, seconds):
        if how == "cut":
            self.machine.cut()
            time.sleep(seconds)
            self.machine.mend()
        elif how == "daemon":
            psutil.Process(self.daemon.pid).children()[0].kill()
            self.daemon.wait()
            self.daemon = None
        elif how != "none":
            self.machine.kill(silently=how == "power")

    def digest(self):
        with contextlib.suppress(weighthost.ModelNotFoundError):
            return next((v.digest for v in self.client.history(NAME) if v.state == "current"), None)

    def calls(self, lives=slice(None)):
        """For each follower, its answers."""
        logs = (log for life in self.lives[lives] for log in life.glob("follower*"))
        return [log.read_text().split("\n")[:-1] for log in logs]

    def answers(self, mark):
        return [each[-1:] for each in self.calls(slice(-1, None))] == [
            [str(mark)]
        ] * marked.FOLLOWERS


class Broadcasts:
    """A trainer on some node publishes, and all broadcast. After a failure they meet anew."""

    def __init__(self, head, nodes, rng):
        self.nodes, self.rng, self.ranks = nodes, rng, {}
        self.port, self.met = 20000, False
        for node in nodes:
            node.machine.environment["GLOO_SOCKET_IFNAME"] = "eth0"

    def prepare(self, mark):
        for node in self.nodes:
            if node not in self.ranks or self.ranks[node].process.poll() is not None:
                self.ranks[node], self.met = node.machine.worker(), False
                self.ranks[node].send(
                    "import datetime, marked, torch.distributed as dist\n"
                    "from weighthost.integrations.distributed import broadcast"
                )
                self.ranks[node].result()
        if not self.met:
            self.port += 1
            store = f"dist.TCPStore({self.nodes[0].machine.address!r}, {self.port}, 4, RANK == 0)"
            meet = (
                "dist.is_initialized() and dist.destroy_process_group()\n"
                f"dist.init_process_group('gloo', store={store}, rank=RANK, world_size=4,"
                f" timeout=datetime.timedelta(seconds={TIMEOUT}))"
            )
            assert self._all(meet) == []
        self.source = self.rng.randrange(len(self.nodes))
        publish = f"weighthost.publish({NAME!r}, marked.weights({mark}), stage=True).version"
        self.version = self.ranks[self.nodes[self.source]](publish)

    def _all(self, code):
        """The errors."""

        def call(rank):
            try:
                self.ranks[self.nodes[rank]](f"RANK = {rank}\n{code}\nNone")
            except (WorkerError, OSError, ValueError) as error:
                return str(error) if isinstance(error, WorkerError) else "the worker died"

        with ThreadPoolExecutor(len(self.nodes)) as pool:
            return [*filter(None, pool.map(call, range(len(self.nodes))))]

    def update(self, mark):
        name = f"'{NAME}@{self.version}' if RANK == {self.source} else {NAME!r}"
        errors = self._all(f"broadcast({name}, src={self.source})")
        for error in errors:  # torch's own errors say that the group is broken.
            assert any(
                s in error
                for s in (
                    "weighthost.errors",
                    "RuntimeError",
                    "torch.distributed.Dist",
                    "worker died",
                )
            ), error
        self.met = all("\nweighthost.errors" in error for error in errors)
        unchanged = self.met and all("no daemon's current version has changed" in e for e in errors)
        return "unchanged" if errors and unchanged else "failed" if errors else "done"

    def check(self, digest):
        """The daemons have been asked already."""


class Fleets:
    """The head has no daemon. It runs Ray's head, the operator's commands, and MinIO."""

    def __init__(self, head, nodes, rng):
        self.head, self.nodes, self.rng, self.rays = head, nodes, rng, {}
        shared = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_health_check_period_ms": "1000",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://{head.address}:9000",
            "AWS_ACCESS_KEY_ID": buckets.USER,
            "AWS_SECRET_ACCESS_KEY": buckets.PASSWORD,
        }
        for machine in (head, *(node.machine for node in nodes)):
            machine.environment |= shared
        head.environment |= {"MINIO_ROOT_USER": buckets.USER, "MINIO_UPDATE": "off"}
        head.environment |= {"MINIO_ROOT_PASSWORD": buckets.PASSWORD, "MINIO_BROWSER": "off"}
        head.environment["WEIGHTHOST_SOCKET"] = str(head.network.local / "none.sock")
        head.boot()
        (data := head.directory / "minio").joinpath("models").mkdir(parents=True)
        head.start(tool("minio"), "server", "--quiet", "--address", f"{head.address}:9000", data)
        self.address = f"{head.address}:6379"
        self._start_ray(head)
        self.operator = head.worker()
        self.operator(
            "import marked, obstore, ray, safetensors.torch\n"
            "from weighthost.integrations.ray import Fleet\n"
            "store = obstore.store.S3Store('models', client_options={'allow_http': True})\n"
            f"ray.init({self.address!r}, _node_ip_address={head.address!r}, log_to_driver=False)\n"
            f"fleet = Fleet(timeout={TIMEOUT})"
        )

    def _start_ray(self, machine, *head):
        # Without this file Ray asks the clouds' metadata servers, even with usage statistics off.
        (machine.directory / "ray_bootstrap_config.yaml").write_text("{}")
        command = sys.executable, "-m", "ray_node", machine.address, *head
        self.rays[machine] = machine.start(*command, stdout=subprocess.PIPE)
        assert b"started\n" in self.rays[machine].stdout, f"Ray did not start on {machine.name}"

    def prepare(self, mark):
        def all_have_joined():
            """Ray ends a node that it has given up."""
            for machine in (node.machine for node in self.nodes):
                if machine not in self.rays or self.rays[machine].poll() is not None:
                    self._start_ray(machine, self.address)
            time.sleep(0.2)
            alive = self.operator("[n['NodeManagerAddress'] for n in ray.nodes() if n['Alive']]")
            return sorted(alive) == sorted(machine.address for machine in self.rays)

        eventually(all_have_joined, PATIENCE)
        self.keep_going = self.rng.random() < 0.3
        self.operator(
            f"_ = obstore.put(store, 'v{mark}', safetensors.torch.save(marked.weights({mark})))"
        )

    def update(self, mark):
        load = f"fleet.load('s3://models/v{mark}', {NAME!r}, keep_going={self.keep_going})"
        try:
            reached = self.operator(
                f"sum(n.outcome in ('promoted', 'unchanged') for n in {load}.nodes)"
            )
        except WorkerError as error:
            assert "\nweighthost." in str(error).rpartition("Traceback")[2], error
            print(str(error).rpartition("\nweighthost.")[2])
            promises = "every node is on the version that it had", "no node has changed"
            return "unchanged" if any(each in str(error) for each in promises) else "failed"
        return "done" if reached == len(self.nodes) else "partly done"

    def check(self, digest):
        held = self.operator(
            "[(v.state, v.digest) for n in fleet.list().nodes for v in n.versions]"
        )
        assert [each for each in held if each[0] in ("ready", "staged")] == [("ready", digest)] * 4


@pytest.fixture
def network():
    with Network(["head", "node1", "node2", "node3", "node4"], "100mbit") as network:
        yield network
        for log in sorted(network.directory.glob("*.log")):
            print(f"{log.name} ends:", *log.read_text().splitlines()[-5:], sep="\n  ")


@pytest.mark.parametrize("route", [Broadcasts, Fleets])
def test_updates_under_faults(network, route):
    rng, (head, *machines) = random.Random(SEED), network.machines
    nodes = [Node(machine) for machine in machines]
    route, counts = route(head, nodes, rng), collections.Counter()
    durations, marks = [0.0], {}

    def attempt(mark, harm):
        for node in nodes:
            node.repair()
        route.prepare(mark)
        before, victim = {node: node.digest() for node in nodes}, rng.choice(nodes)
        with ThreadPoolExecutor(1) as pool:
            began = time.monotonic()
            update = pool.submit(lambda: (route.update(mark), time.monotonic() - began))
            time.sleep(rng.uniform(0, durations[-1]))
            counts[f"{harm}, during an update"] += not update.done()
            victim.harm(harm, rng.uniform(0, 2 * TIMEOUT))
            outcome, seconds = update.result()
        print(f"update {mark}, {harm} on {victim.name}: {outcome} in {seconds:.1f} s", flush=True)
        counts[outcome] += 1
        if (harm, outcome) == ("none", "done"):
            durations.append(seconds)
        after = {node: node.digest() for node in nodes if node.machine.is_up and node.daemon}
        if outcome == "unchanged":  # But a node that was behind may have caught up with the others.
            moved = {digest for node, digest in after.items() if before[node] not in (None, digest)}
            assert moved <= {*before.values()}
        if outcome == "done":
            (digest,) = {*after.values()}
            assert digest and marks.setdefault(digest, mark) == mark
        return outcome == "done"

    def bring_level(mark):
        assert any(attempt(mark, "none") for _ in range(ATTEMPTS)), "running it again does not help"
        eventually(lambda: all(node.answers(mark) for node in nodes), PATIENCE)

    bring_level(0)
    for mark in range(1, UPDATES + 1):
        # Now and then, the next update meets the nodes as a failed one has left them.
        if not attempt(mark, rng.choice(HARMS)) and rng.random() < 0.7:
            bring_level(mark)
    bring_level(UPDATES)

    (digest,) = {node.digest() for node in nodes}
    route.check(digest)
    calls = [each for node in nodes for each in node.calls()]
    assert [line for each in calls for line in each if not line.isdecimal()] == []
    # Updates only go forward, and so must each follower.
    assert all(each == sorted(each, key=int) for each in calls)
    assert not any("Traceback" in log.read_text() for log in network.directory.glob("*.daemon.log"))
    print(f"{sum(map(len, calls))} calls, none failed or mixed; {dict(sorted(counts.items()))}")
    for machine in network.machines:
        machine.kill()
    assert network.astray == 0
