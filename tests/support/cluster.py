"""A real control plane on loopback, with one made-up node. No kubelet runs, so no pod starts."""

import contextlib
import http.client
import json
import secrets
import shutil
import socket
import ssl
import subprocess

from chart import helm, tool
from processes import eventually

NODE = "node"


def _object(**properties):
    return {"type": "object", "properties": properties}


# The fields of the Prometheus Operator's definition that the chart uses. Any other is refused.
_TEXT = {"type": "string"}
_POD_MONITOR = _object(
    spec=_object(
        selector=_object(matchLabels={"type": "object", "additionalProperties": _TEXT}),
        podMetricsEndpoints={
            "type": "array",
            "items": _object(port=_TEXT, path=_TEXT, interval=_TEXT),
        },
    )
)


def _free_ports(count):
    with contextlib.ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


class Cluster(contextlib.ExitStack):
    CONTROLLERS = "deployment,replicaset,daemonset,serviceaccount,resource-claim-controller"

    def __init__(self, directory):
        super().__init__()
        self._directory, self._processes = directory, {}
        self._token = secrets.token_hex()
        self._certificate = directory / "apiserver.crt"
        self._kubeconfig = directory / "kubeconfig"

    def start(self):
        directory = self._directory
        self._port, *ports = _free_ports(3)
        store, peer = (f"http://127.0.0.1:{port}" for port in ports)
        self._run(
            "etcd",
            f"--data-dir={directory}/etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        key = directory / "accounts.key"
        subprocess.run([tool("openssl"), "genrsa", "-out", key, "2048"], check=True)
        (directory / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        self._run(
            "kube-apiserver",
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self._port}",
            f"--cert-dir={directory}",
            f"--token-auth-file={directory}/tokens",
            "--authorization-mode=RBAC",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.0.0.0/24",
            # Only a kubelet's reports would lift the taint that this puts on a new node.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        self._await("/readyz")

        server = {
            "server": f"https://127.0.0.1:{self._port}",
            "certificate-authority": str(self._certificate),
        }
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.touch(0o600)
        self._kubeconfig.write_text(json.dumps(config))
        common = (f"--kubeconfig={self._kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self._run("kube-controller-manager", *common, f"--controllers={self.CONTROLLERS}")
        self._run("kube-scheduler", *common)
        self._furnish()
        return self

    def _furnish(self):
        """What the GPU's and Prometheus's operators would have made."""
        room = {"cpu": "64", "memory": "256Gi", "pods": "110", "nvidia.com/gpu": "2"}
        labels = {"nvidia.com/gpu.present": "true"}
        self.create("/api/v1/nodes", NODE, labels, status={"capacity": room, "allocatable": room})
        self.create("/apis/node.k8s.io/v1/runtimeclasses", "nvidia", handler="nvidia")
        self.create("/apis/resource.k8s.io/v1/deviceclasses", "gpu.nvidia.com", spec={})
        gpus = {
            "driver": "gpu.nvidia.com",
            "nodeName": NODE,
            "pool": {"name": NODE, "generation": 1, "resourceSliceCount": 1},
            "devices": [{"name": f"gpu-{index}"} for index in range(8)],
        }
        self.create("/apis/resource.k8s.io/v1/resourceslices", NODE, spec=gpus)
        version = {"name": "v1", "served": True, "storage": True}
        definition = {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": "PodMonitor", "plural": "podmonitors"},
            "versions": [version | {"schema": {"openAPIV3Schema": _POD_MONITOR}}],
        }
        definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        self.create(definitions, "podmonitors.monitoring.coreos.com", spec=definition)
        self._await("/apis/monitoring.coreos.com/v1/podmonitors")

    def _run(self, name, *arguments, path=None):
        program = shutil.which(name, path=path) if path else tool(name)
        with open(self._directory / f"{name}.log", "w") as log:
            environment = {"PATH": path, "TMPDIR": str(self._directory)} if path else {}
            process = subprocess.Popen(
                [program, *arguments], stdout=log, stderr=log, env=environment
            )
        self._processes[name] = process
        self.callback(process.wait)
        self.callback(process.kill)

    def _request(self, method, path, body=None):
        for name, process in self._processes.items():
            assert process.poll() is None, (self._directory / f"{name}.log").read_text()[-3000:]
        context = ssl.create_default_context(cafile=self._certificate)
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        connection = http.client.HTTPSConnection("127.0.0.1", self._port, context=context)
        with contextlib.closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()

    def _await(self, path):
        def answers():
            with contextlib.suppress(OSError):
                return self._request("GET", path)[0] == 200

        eventually(answers, 120)

    def get(self, path):
        status, body = self._request("GET", path)
        assert status == 200, body
        return json.loads(body)

    def create(self, path, name, labels=None, annotations=None, **fields):
        metadata = {"name": name, "labels": labels, "annotations": annotations}
        body = fields | {"metadata": metadata}
        status, answer = self._request("POST", f"{path}?fieldValidation=Strict", body)
        assert status == 201, answer

    def namespace(self, name, level):
        """One at this Pod Security level, with the volume claims that the examples name."""
        labels = {f"pod-security.kubernetes.io/{verb}": level for verb in ("enforce", "warn")}
        self.create("/api/v1/namespaces", name, labels)
        for claim in ("models", "hub-cache"):
            self.claim(name, claim, "/nonexistent")
        self._await(f"/api/v1/namespaces/{name}/serviceaccounts/default")

    def claim(self, namespace, name, path):
        """Bound from the start to this path on the node, since no controller of volumes runs."""
        common = {"accessModes": ["ReadWriteMany"]}
        size, volume = {"storage": "1Gi"}, f"{namespace}-{name}"
        claims = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
        self.create(
            claims,
            name,
            annotations={"pv.kubernetes.io/bind-completed": "yes"},
            spec=common | {"resources": {"requests": size}, "volumeName": volume},
        )
        uid = self.get(f"{claims}/{name}")["metadata"]["uid"]
        owner = {"claimRef": {"namespace": namespace, "name": name, "uid": uid}}
        spec = common | owner | {"capacity": size, "hostPath": {"path": str(path)}}
        self.create("/api/v1/persistentvolumes", volume, spec=spec)

    def install(self, namespace, values):
        """Install or upgrade. A warning, of Pod Security or of an unknown field, is a failure."""
        arguments = ("upgrade", "--install", "--namespace", namespace, "shop")
        result = helm(*arguments, values=values, kubeconfig=self._kubeconfig)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr

    def scheduled(self, namespace, count=1):
        """The namespace's pods, once this many have been given the node."""

        def pods():
            found = self.get(f"/api/v1/namespaces/{namespace}/pods")["items"]
            bound = [pod for pod in found if pod["spec"].get("nodeName") == NODE]
            return bound if len(bound) == count else None

        try:
            return eventually(pods, 60)
        except AssertionError as error:
            events = self.get(f"/api/v1/namespaces/{namespace}/events")["items"]
            error.add_note("\n".join(event.get("message", "") for event in events))
            raise
