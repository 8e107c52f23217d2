"""The chart's pods as processes: each container in its own namespaces, as its own user."""

import contextlib
import http.client
import http.server
import json
import os
import re
import shutil
import signal
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

from chart import CPU, MODES, ROOT, VOLUME, Rendered, example
from pods import NAMESPACES, WORKER, Node, Pod
from processes import assert_fails, eventually, together

# A file whose name a shell, the kubelet or TOML could mangle.
FILE = 'it\'s "$$" $(HOME).pt2'
SERVING = CPU | {"models": {"team/net.1": {"source": FILE}}, "modelVolume": VOLUME}

ATTACH = """
model = weighthost.attach("team/net.1")
x = torch.linspace(-1, 1, 256).reshape(4, 64)
model(x).tolist()
"""
KEEP_CALLING = """
import concurrent.futures, threading
expected, stop = model(x), threading.Event()
def call():
    count = 0
    while not stop.wait(0.005):
        assert torch.equal(model(x), expected)
        count += 1
    return count
calls = concurrent.futures.ThreadPoolExecutor().submit(call)
"""


@pytest.fixture
def node(tmp_path):
    with Node(tmp_path) as node:
        yield node


@pytest.fixture
def model_file(node, package):
    path = node.claim("models") / FILE
    shutil.copyfile(package("relu", "cpu"), path)
    path.chmod(0o644)
    return path


@pytest.fixture(scope="module")
def expected(package):
    stock = torch._C._aoti.AOTIModelPackageLoader(
        str(package("relu", "cpu")), "model", False, 1, -1
    )
    return stock.run([torch.linspace(-1, 1, 256).reshape(4, 64)])[0].tolist()


def pod_of(node, values):
    chart = Rendered(values)
    return Pod(node, chart.spec, chart.objects["ConfigMap"])


def weights_mapped(container):
    """The inodes of the memfds that it shares with others, which is to say not its code's."""
    lines = Path(f"/proc/{container.first.pid}/maps").read_text().splitlines()
    memfds = [line.split() for line in lines if "/memfd:" in line]
    code = {fields[4] for fields in memfds if "x" in fields[1]}
    return {fields[4] for fields in memfds} - code


def assert_apart(*containers):
    for link in NAMESPACES.values():
        pids = [os.getpid(), *(each.first.pid for each in containers)]
        assert len({os.readlink(f"/proc/{pid}/ns/{link}") for pid in pids}) == len(pids)
    users = {each.first.uids().effective for each in containers}
    assert len(users) == len(containers) and 0 not in users
    for each in containers:
        assert "CapEff:\t0000000000000000" in Path(f"/proc/{each.first.pid}/status").read_text()
    volumes = [
        {each.pod.volumes[mount["name"]] for mount in each.spec["volumeMounts"]}
        for each in containers
    ]
    (shared,) = set.intersection(*volumes)
    assert (shared / "weighthost.sock").is_socket()


def assert_survives(daemon, replace, new_application, model_file, expected):
    """`replace` ends the daemon and starts another."""
    first, second = new_application(), new_application()
    together([first, second], "import torch")
    assert first(ATTACH) == expected
    assert_apart(daemon, first)
    weights = weights_mapped(first)
    assert weights
    eventually(lambda: "recorded the digests of team/net.1" in daemon.log)

    # So that the new daemon can have the weights from nowhere but the application.
    model_file.unlink()
    first(KEEP_CALLING)
    daemon = replace()
    eventually(lambda: daemon.passes("readiness"))
    assert daemon.passes("liveness")
    assert second(ATTACH) == expected
    assert weights_mapped(second) == weights_mapped(first) == weights
    assert first("stop.set(); calls.result()") > 0
    assert "Traceback" not in daemon.log
    return daemon


def test_a_sidecar_serves_the_same_memory_after_it_is_killed(node, model_file, expected):
    pod = pod_of(node, SERVING)
    (daemon,) = pod.initialize()

    def replace():
        assert daemon.signal(signal.SIGKILL) != 0
        return pod.container("weighthostd").start().started()

    def new_application():
        return pod.container("app").start(WORKER)

    last = assert_survives(daemon, replace, new_application, model_file, expected)
    assert last.signal(signal.SIGTERM) == 0


@pytest.mark.slow
def test_a_node_s_daemon_serves_the_same_memory_after_an_update(node, model_file, expected):
    def new_daemon():
        pod = pod_of(node, SERVING | {"mode": "daemonSet"})
        pod.initialize()
        return pod.container("weighthostd").start()

    def replace():
        assert daemon.signal(signal.SIGTERM) == 0
        return new_daemon().started()

    users = iter([1000, 2000])

    def new_application():
        spec = example("pod.yaml")["spec"]
        spec["securityContext"]["runAsUser"] = next(users)
        pod = Pod(node, spec)
        pod.initialize()
        return pod.container("web").start(WORKER)

    # Not waited for: that is the job of the application's init container.
    daemon = new_daemon()
    assert_survives(daemon, replace, new_application, model_file, expected)
    assert node.host("/run/weighthost").stat().st_mode & 0o777 == 0o775


def test_a_node_s_own_directory_needs_no_root_and_strangers_are_refused(node):
    directory = node.host("/run/weighthost")
    directory.mkdir(parents=True)
    directory.chmod(0o755)
    os.chown(directory, 10700, 10700)
    pod = pod_of(node, MODES["daemonset-none"] | {"daemonSet": {"prepareHostPath": False}})
    assert "initContainers" not in pod.spec
    pod.container("weighthostd").start().started()

    spec = example("pod.yaml")["spec"]
    del spec["securityContext"]["supplementalGroups"]
    stranger = Pod(node, spec).container("web").start(["weightctl", "list"])
    assert stranger.process.wait() != 0
    assert "may not" in stranger.log


@pytest.mark.slow
def test_the_application_waits_for_a_model_that_comes_late(node, model_file):
    aside = model_file.rename(node.directory / "aside")
    pod = pod_of(node, SERVING)
    # Once the startup probe has passed, no time limit restarts the daemon.
    daemon = pod.container("weighthostd").start().started()
    waiting = pod.container("wait-for-models").start()
    eventually(lambda: "cannot load" in daemon.log)
    assert_fails(daemon.probe("readiness"), "No such file")
    assert daemon.passes("liveness")
    assert waiting.process.poll() is None
    aside.rename(model_file)
    assert waiting.process.wait() == 0
    assert daemon.passes("readiness")


@pytest.mark.slow
def test_a_model_beyond_the_budget_is_refused_and_the_daemon_lives(node, model_file):
    daemon = pod_of(node, SERVING | {"budget": {"cpu": "4Ki"}}).container("weighthostd").start()
    eventually(lambda: "cannot load" in daemon.log)
    assert_fails(daemon.probe("readiness"), "budget")
    assert daemon.passes("liveness")


@pytest.mark.slow
def test_the_application_may_attach_and_only_the_load_group_may_unload(node, model_file):
    idle = Rendered({}).spec["containers"][0]["command"]
    containers = [
        {"name": "web", "command": idle},
        {"name": "admin", "command": idle, "securityContext": {"runAsGroup": 10702}},
    ]
    pod = pod_of(node, SERVING | {"application": {"containers": containers}})
    pod.initialize()
    web, admin = (pod.container(name).start() for name in ("web", "admin"))
    assert "team/net.1" in web.execute("weightctl", "list").stdout
    assert_fails(web.execute("weightctl", "unload", "team/net.1"), "not unload")
    assert_fails(web.execute("rm", "/run/weighthost/weighthost.sock"), "Read-only")
    assert admin.execute("weightctl", "unload", "team/net.1").returncode == 0
    assert web.signal(signal.SIGTERM) == 0


@pytest.mark.parametrize("mode", [mode for mode in MODES if not mode.endswith("none")])
def test_the_gpu_modes_files_are_valid_and_their_daemons_start(node, mode):
    values = {
        "budget": {"gpu": "80%", "parked": "8Gi"},
        "daemon": {"logFormat": "json", "limits": {"clients": 64, "leasesPerUser": 8}},
    }
    pod = pod_of(node, values | MODES[mode])
    (daemon,) = pod.initialize() or [pod.container("weighthostd").start().started()]
    lines = [json.loads(line) for line in daemon.log.splitlines()]
    assert lines and daemon.first.net_connections("inet") == []


def test_the_daemon_knows_every_key_of_a_model(node):
    ids = {key: [7] for key in ("attachUsers", "attachGroups", "loadUsers", "loadGroups")}
    keys = {"weights": "/w", "dtype": "float16", "devices": ["cuda:1"], "handles": "vmm"}
    pod = pod_of(node, {"models": {"a": {"source": "/a.pt2", "pin": True, **keys, **ids}}})
    daemon = pod.container("weighthostd")
    assert daemon.start([*daemon.spec["command"], "--check"]).process.wait() == 0


def test_the_pod_monitor_s_endpoint_serves_metrics(node, model_file):
    chart = Rendered(SERVING | {"metrics": {"podMonitor": {"enabled": True}}})
    (daemon,) = Pod(node, chart.spec, chart.objects["ConfigMap"]).initialize()
    (endpoint,) = chart.objects["PodMonitor"]["spec"]["podMetricsEndpoints"]
    ports = {port["name"]: port["containerPort"] for port in daemon.spec["ports"]}
    # Not 127.0.0.1: Prometheus comes to the pod's address.
    connection = http.client.HTTPConnection("127.0.0.2", ports[endpoint["port"]])
    with contextlib.closing(connection):
        daemon.in_network(connection.request, "GET", endpoint["path"])
        response = connection.getresponse()
        assert response.status == 200
        assert re.search(r'^weighthost_\w+\{.*"team/net\.1"', response.read().decode(), re.M)


class Hub(http.server.BaseHTTPRequestHandler):
    """Has one file, for the holder of one token."""

    TOKEN = "made-up"
    WEIGHTS = safetensors.torch.save({"weight": torch.arange(4.0)})

    def do_HEAD(self):
        allowed = self.headers["Authorization"] == f"Bearer {self.TOKEN}"
        found = allowed and self.path.endswith("/model.safetensors")
        self.send_response(200 if found else 404 if allowed else 401)
        self.send_header("X-Repo-Commit", 40 * "a")
        self.send_header(*(("ETag", 40 * "b") if found else ("X-Error-Code", "EntryNotFound")))
        self.send_header("Content-Length", len(self.WEIGHTS) if found else 0)
        self.end_headers()
        return found

    def do_GET(self):
        if self.do_HEAD():
            self.wfile.write(self.WEIGHTS)


@pytest.mark.slow
def test_a_hub_model_is_fetched_with_the_token_and_then_comes_from_the_cache(node):
    node.secrets["hub"] = {"token": Hub.TOKEN}
    endpoint = {"name": "HF_ENDPOINT", "value": "http://127.0.0.1:8080"}
    values = example("hub.yaml") | CPU | {"daemon": {"env": [endpoint]}}
    daemon = pod_of(node, values).container("weighthostd")
    with daemon.in_network(http.server.ThreadingHTTPServer, ("127.0.0.1", 8080), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            daemon.start().started()
            eventually(lambda: daemon.passes("readiness"), 120)
        finally:
            hub.shutdown()
    assert Hub.TOKEN not in daemon.log

    # The next pod's network has no hub in it.
    offline = {"daemon": {"env": [endpoint, {"name": "HF_HUB_OFFLINE", "value": "1"}]}}
    del values["models"]["gpt2"]["dtype"]
    pod = pod_of(node, values | offline)
    pod.initialize()
    listed = pod.container("app").start().execute("weightctl", "list")
    assert re.search(r"gpt2.*ready", listed.stdout)


def test_the_dockerfile_s_command_passes_its_health_check_and_serves_the_chart_s_groups(node):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    last = dict(line.split(" ", 1) for line in text.splitlines() if line[:1].isupper())
    user, group = map(int, last["USER"].split(":"))
    security = Rendered({}).daemon["securityContext"]
    assert (user, group) == (security["runAsUser"], security["runAsGroup"])

    pod = pod_of(node, CPU)
    variables = [each.split("=") for each in last["ENV"].split()]
    (spec,) = pod.spec["initContainers"]
    spec["env"] = [{"name": name, "value": value} for name, value in variables if name != "PATH"]
    daemon = pod.container("weighthostd").start(json.loads(last["CMD"]))
    check = json.loads(last["HEALTHCHECK"].partition("CMD")[2])
    eventually(lambda: daemon.execute(*check).returncode == 0)
    assert pod.container("app").start(["weightctl", "list"]).process.wait() == 0
