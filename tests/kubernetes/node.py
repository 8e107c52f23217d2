"""A cluster of one node, with a real kubelet and containerd. It runs only under isolate.sh."""

import json
import os
import socket
import subprocess
from pathlib import Path

from chart import ROOT
from cluster import NODE, Cluster
from processes import eventually

FOLDER = ROOT / ".cache/kubernetes"
PATH = f"{FOLDER}/tools/bin:{FOLDER}/debian/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin"
ADDRESS = "10.88.0.1"
IMAGE = {"repository": "localhost/weighthost", "tag": "test", "pullPolicy": "Never"}
SECONDS = 180

CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/base:test"
# When memory runs out, no container is spared at the cost of the machine's other processes.
restrict_oom_score_adj = true
cni = {{bin_dir = "{FOLDER}/tools/lib/cni", conf_dir = "/run/cni"}}
"""
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "type": "bridge",
    "bridge": "pods",
    "ipam": {"type": "host-local", "subnet": "10.88.0.0/24", "gateway": ADDRESS},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "failSwapOn": False,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    # It claims no advantage over other processes, and changes nothing in the kernel.
    "oomScoreAdj": 0,
    "maxOpenFiles": 4096,
    "protectKernelDefaults": True,
    "makeIPTablesUtilChains": False,
    # What others do to the machine's disk and memory costs no pod and no image.
    "evictionHard": {"memory.available": "0%", "nodefs.available": "0%"},
    "imageGCHighThresholdPercent": 100,
}


def run(*command, input=None):
    environment = {"PATH": PATH, "HOME": os.environ["HOME"]}
    result = subprocess.run(command, input=input, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def is_isolated():
    alone = [name for _, name in socket.if_nameindex()] == ["lo"]
    return alone and not os.access("/proc/sys/vm/swappiness", os.W_OK)


def packets_astray():
    """How often something on the node has tried to reach an address outside."""
    lines = Path("/proc/net/snmp").read_text().splitlines()
    return int(dict(zip(*map(str.split, lines[:2]), strict=True))["OutNoRoutes"])


class Node(Cluster):
    CONTROLLERS = f"{Cluster.CONTROLLERS},garbagecollector,namespace"

    def _furnish(self):
        assert is_isolated(), "a kubelet would change this machine; run `make test-kubernetes`"
        run("ip", "link", "add", "pods", "type", "bridge")
        self.callback(run, "ip", "link", "delete", "pods")
        run("ip", "address", "add", f"{ADDRESS}/24", "dev", "pods")
        run("ip", "link", "set", "pods", "up")
        Path("/run/cni").mkdir()
        Path("/run/cni/pods.conf").write_text(json.dumps(NETWORK))
        Path("/run/containerd.toml").write_text(CONTAINERD)
        Path("/run/kubelet.json").write_text(json.dumps(KUBELET))

        self._run("containerd", "--config=/run/containerd.toml", path=PATH)
        eventually(Path("/run/containerd/containerd.sock").exists, SECONDS)
        for image in (FOLDER / "images").iterdir():
            run("ctr", "--namespace=k8s.io", "images", "import", image)
        self._run(
            "kubelet",
            "--config=/run/kubelet.json",
            f"--kubeconfig={self._kubeconfig}",
            f"--node-ip={ADDRESS}",
            path=PATH,
        )
        self._await(f"/api/v1/nodes/{NODE}")
        self.kubectl("wait", "--for=condition=Ready", f"node/{NODE}", f"--timeout={SECONDS}s")
        self.set_status(f"node/{NODE}", capacity={"nvidia.com/gpu": "1"})

    def set_status(self, *what, **status):
        patch = json.dumps({"status": status})
        self.kubectl("patch", *what, "--subresource=status", "--type=merge", "--patch", patch)

    def kubectl(self, *arguments, input=None):
        return run("kubectl", f"--kubeconfig={self._kubeconfig}", *arguments, input=input)

    def kill(self, container_id):
        """As the kernel would: from outside, and with no warning."""
        task = container_id.removeprefix("containerd://")
        run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=KILL", task)
