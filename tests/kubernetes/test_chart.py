"""The image and both forms of the chart, under a real kubelet."""

import json
import shutil
import time
import urllib.request
from pathlib import Path

import application
import pytest
import safetensors.torch
import torch
from node import IMAGE, SECONDS, Node, packets_astray

from chart import CPU, example
from processes import eventually

# The node has no NVIDIA runtime, so the daemon finds no GPU and uses the CPU.
AS_WITH_A_GPU = {"gpu": {"mode": "runtimeClass", "runtimeClassName": ""}}
PROGRAM = Path(application.__file__).read_text()


def server(name, port, **fields):
    command = ["weightctl", "run", "--strict", "--", "python", "-c", PROGRAM, str(port)]
    probe = {"tcpSocket": {"port": port}, "periodSeconds": 2}
    ports = [{"containerPort": port}]
    return {"name": name, "command": command, "ports": ports, "readinessProbe": probe, **fields}


def statuses(pod):
    status = pod["status"]
    every = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    return {each["name"]: each for each in every}


def is_ready(pod):
    conditions = pod["status"].get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


class Release:
    """The chart in a namespace of its own, and an application that uses it."""

    def __init__(self, node, mode, namespace):
        self.node, self.mode, self.namespace = node, mode, namespace
        self.models = Path("/var/lib/models") / namespace
        self.models.mkdir(parents=True)
        self.workload = "deployment/shop" if mode == "sidecar" else "daemonset/shop"
        self._host_path = f"/run/weighthost/{namespace}"
        node.namespace(namespace, "restricted" if mode == "sidecar" else "privileged")
        node.claim(namespace, "weights", self.models)
        node.set_status(f"--namespace={namespace}", "pvc/weights", phase="Bound")

    def kubectl(self, *arguments, **options):
        return self.node.kubectl(f"--namespace={self.namespace}", *arguments, **options)

    def add_model(self, file):
        safetensors.torch.save_file({file: torch.arange(4.0)}, self.models / "part")
        (self.models / "part").chmod(0o644)
        (self.models / "part").rename(self.models / file)

    def install(self, containers=(), **values):
        given = CPU | {"mode": self.mode, "image": IMAGE}
        given["modelVolume"] = {"persistentVolumeClaim": {"claimName": "weights"}}
        if self.mode == "sidecar":
            given["application"] = {"containers": list(containers)}
        else:
            given["daemonSet"] = {"hostPath": self._host_path}
        self.node.install(self.namespace, given | values)
        for container in containers if self.mode == "daemonSet" else ():
            self._add_pod(container)

    def _add_pod(self, container):
        """The guide's pod, with this container."""
        spec = example("pod.yaml")["spec"] | {"automountServiceAccountToken": False}
        spec["volumes"][0]["hostPath"]["path"] = self._host_path
        spec["containers"][0] |= {"resources": {}} | container
        for each in spec["initContainers"] + spec["containers"]:
            each |= {"image": "{repository}:{tag}".format(**IMAGE), "imagePullPolicy": "Never"}
        self.node.create(f"/api/v1/namespaces/{self.namespace}/pods", container["name"], spec=spec)

    def pods(self):
        time.sleep(0.5)  # Tests ask in a loop.
        return self.node.get(f"/api/v1/namespaces/{self.namespace}/pods")["items"]

    def pod_with(self, container):
        def find():
            return next((pod for pod in self.pods() if container in statuses(pod)), None)

        return eventually(find, SECONDS)

    def status(self, container):
        return statuses(self.pod_with(container))[container]

    def restarts(self):
        counts = (
            (name, each["restartCount"])
            for pod in self.pods()
            for name, each in statuses(pod).items()
        )
        return {name: count for name, count in counts if count}

    def await_ready(self):
        self.kubectl("rollout", "status", self.workload, f"--timeout={SECONDS}s")
        eventually(lambda: all(map(is_ready, self.pods())), SECONDS)

    def execute(self, container, *command):
        pod = self.pod_with(container)["metadata"]["name"]
        return self.kubectl("exec", pod, "--container", container, "--", *command)

    def hosted(self):
        return json.loads(self.execute("weighthostd", "weightctl", "list", "--json"))

    def ask(self, container, mebibytes=0):
        pod = self.pod_with(container)
        (spec,) = (each for each in pod["spec"]["containers"] if each["name"] == container)
        url = f"http://{pod['status']['podIP']}:{spec['ports'][0]['containerPort']}/{mebibytes}"
        with urllib.request.urlopen(url, timeout=SECONDS) as response:
            return json.load(response)

    def segment(self, container):
        """The inode of the memfd in which the server's weights lie."""
        found = self.ask(container)
        for line in self.execute(container, "cat", f"/proc/{found['pid']}/maps").splitlines():
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= found["at"] < end:
                assert "/memfd:weighthost-segment" in line
                return line.split()[4]
        raise AssertionError("the weights are not mapped")

    def events(self):
        found = self.node.get(f"/api/v1/namespaces/{self.namespace}/events")["items"]
        return "\n".join(f"{each['reason']}: {each.get('message')}" for each in found)

    def close(self):
        print(self.events())
        for pod in self.pods():
            print(json.dumps(pod["status"], indent=1))
        for log in sorted(Path("/var/log/pods").glob(f"{self.namespace}_*/*/*.log")):
            print(f"--- {log}\n{log.read_text()[-3000:]}")
        self.kubectl("delete", "--cascade=foreground", "deployments,daemonsets,pods", "--all")
        shutil.rmtree(self.models)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("node")) as node:
        yield node.start()
        assert "Pulling" not in node.kubectl("get", "events", "--all-namespaces")
        assert packets_astray() == 0


@pytest.fixture(params=["sidecar", "daemonSet"])
def release(request, node, tmp_path):
    name = tmp_path.name.replace("_", "-").lower()
    release = Release(node, request.param, name)
    yield release
    release.close()


@pytest.fixture(scope="module")
def expected():
    return pytest.approx(application.answer(application.new_model()), abs=1e-6)


def test_unedited_servers_share_a_model_and_outlive_the_daemon(release, expected):
    release.install([server("first", 8001), server("second", 8002)])
    release.await_ready()
    assert release.ask("first")["answer"] == release.ask("second")["answer"] == expected
    segment = release.segment("first")
    assert release.segment("second") == segment
    assert release.execute("weighthostd", "find", "/opt/weighthost", "-name", "gate.so")

    release.node.kill(release.status("weighthostd")["containerID"])

    def is_back():
        assert release.ask("first")["answer"] == release.ask("second")["answer"] == expected
        daemon = release.status("weighthostd")
        return daemon["restartCount"] and daemon["ready"]

    eventually(is_back, SECONDS)
    eventually(lambda: [each["state"] for each in release.hosted()] == ["ready"], SECONDS)

    # A server that starts now gets the same memory from the new daemon.
    release.node.kill(release.status("second")["containerID"])
    eventually(lambda: (s := release.status("second"))["restartCount"] and s["ready"], SECONDS)
    assert release.segment("second") == release.segment("first") == segment
    assert release.restarts() == {"weighthostd": 1, "second": 1}


def test_a_rolling_update_ends_with_no_spare_gpu(release, expected):
    web = server("web", 8000, resources={"limits": {"nvidia.com/gpu": 1}})
    for name in "old", "new":
        release.add_model(name)
    release.install([web], **AS_WITH_A_GPU, models={"net": {"source": "old"}})
    release.await_ready()
    before = release.pod_with("weighthostd")["metadata"]["uid"]

    stays = release.mode == "daemonSet"
    release.install([] if stays else [web], **AS_WITH_A_GPU, models={"net": {"source": "new"}})
    if stays:

        def is_replaced():
            assert release.ask("web")["answer"] == expected
            daemon = release.pod_with("weighthostd")
            return daemon["metadata"]["uid"] != before and is_ready(daemon)

        eventually(is_replaced, SECONDS)
    release.await_ready()
    assert release.pod_with("weighthostd")["metadata"]["uid"] != before
    assert [each["source"] for each in release.hosted() if each["name"] == "net"] == ["/models/new"]
    assert release.ask("web")["answer"] == expected
    assert release.restarts() == {}


def test_one_bad_model_restarts_nothing(release):
    release.add_model("good")
    (release.models / "bad").write_text("not a model")
    models = {name: {"source": name} for name in ("good", "bad")}
    release.install(models=models, daemon={"startupTimeoutSeconds": 30})

    # A startup probe that has passed is never run again, so its time limit cannot end the daemon.
    eventually(lambda: release.status("weighthostd").get("started"), SECONDS)
    eventually(lambda: "bad is not ready" in release.events(), SECONDS)
    release.execute("weighthostd", "weightctl", "wait", "good")
    (pod,) = release.pods()
    assert not is_ready(pod)
    if release.mode == "sidecar":
        assert "waiting" in release.status("app")["state"]

    release.add_model("bad")
    release.await_ready()
    assert release.restarts() == {}


def test_a_server_is_not_killed_for_what_it_wrote_for_the_daemon(release, expected):
    own, working, budget = 640, 384, 768
    # The guide has this sum for pods beside a DaemonSet. For a sidecar's pod, the chart does it.
    limit = own if release.mode == "sidecar" else own + budget
    web = server("web", 8000, resources={"limits": {"memory": f"{limit}Mi"}})
    release.install([web], budget={"cpu": f"{budget}Mi"})
    release.await_ready()

    figures = release.execute("web", "cat", "/sys/fs/cgroup/memory/memory.stat").splitlines()
    written = int(dict(map(str.split, figures))["shmem"]) >> 20
    assert written + working >= own
    assert release.ask("web", working)["answer"] == expected
    assert release.restarts() == {}
