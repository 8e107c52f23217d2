"""A real Ray cluster on this machine's loopback address, with a daemon for each node."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import psutil

from processes import Daemon, Worker, weightctl

# `ray start` joins no cluster while it is kept to loopback, so Ray's own class for tests does.
_SET_UP = """
from ray.cluster_utils import Cluster

cluster, nodes = Cluster(), []

def add(socket, path=os.environ.get("PYTHONPATH", "")):
    os.environ.update(WEIGHTHOST_SOCKET=socket, PYTHONPATH=path)
    # With a figure for TPUs, Ray does not ask a metadata server whether there are any.
    nodes.append(node := cluster.add_node(
        num_cpus=0, resources={"TPU": 0}, object_store_memory=400 << 20, include_dashboard=False
    ))
    (raylet,) = node.all_processes["raylet"]
    return node.node_id, raylet.process.pid
"""


class Node:
    def __init__(self, id, pid, daemon):
        self.id, self.raylet, self.daemon = id, psutil.Process(pid), daemon

    def processes(self):
        return [self.raylet, *self.raylet.children(recursive=True)]

    def send_signal(self, number):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends workers at any time.
                process.send_signal(number)


class Cluster(contextlib.ExitStack):
    """A head without a daemon, and the nodes that `add` starts."""

    def __enter__(self):
        # Not under pytest's directory, whose path is too long for Ray's sockets.
        home = Path(tempfile.mkdtemp(prefix="wh-", dir="/tmp"))
        self.callback(shutil.rmtree, home, ignore_errors=True)
        # Without this file Ray asks the clouds' metadata servers, even with usage statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.nowhere = str(home / "none.sock")
        self.environment = os.environ | {
            "HOME": str(home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name, this is what makes Ray use the loopback address on Linux too.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "WEIGHTHOST_SOCKET": self.nowhere,
        }
        self._ray = self.enter_context(contextlib.closing(Worker(self.nowhere, self.environment)))
        self._ray(_SET_UP)
        self.callback(self._ray, "cluster.shutdown()")
        self.head = Node(*self._ray(f"add({self.nowhere!r})"), None)
        self.address = self._ray("cluster.address")
        assert self.address.startswith("127.0.0.1:")
        return self

    def add(self, daemon=None):
        """A node with a new daemon, or one that shares `daemon`."""
        daemon = daemon or self.enter_context(contextlib.closing(Daemon())).start()
        return Node(*self._ray(f"add({daemon.socket!r})"), daemon)

    def add_bare(self, directory):
        """A node whose Python lacks weighthost."""
        (directory / "sitecustomize.py").write_text("import sys; sys.modules['weighthost'] = None")
        return Node(*self._ray(f"add({self.nowhere!r}, {str(directory)!r})"), None)

    def remove(self, node):
        self._ray(f"cluster.remove_node(next(n for n in nodes if n.node_id == {node.id!r}))")

    def ctl(self, *arguments, beside=None, **options):
        """`weightctl fleet`, on a machine that has the daemon of the node `beside`, or none."""
        own = {"WEIGHTHOST_SOCKET": beside.daemon.socket} if beside else {}
        arguments = "fleet", "--ray", self.address, *arguments
        return weightctl(*arguments, env=self.environment | own, **options)

    def report(self, *arguments, status=0, **options):
        done = self.ctl(*arguments, "--json", **options)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return json.loads(done.stdout)
