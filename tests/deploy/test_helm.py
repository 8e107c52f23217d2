"""The chart: rendered by helm, and installed into a real control plane."""

import json
import re
from urllib.parse import urlencode

import pytest
import yaml

import weighthost
from chart import CHART, CPU, GUIDE, MODES, VOLUME, Rendered, example, helm
from cluster import Cluster

GIB = 2**30
NODE = MODES["daemonset-none"]
EVERYTHING = {
    "models": {"a": {"source": "a.pt2"}, "org/b.1": {"source": "hf://org/b.1"}},
    "modelVolume": VOLUME,
    "hub": {"tokenSecret": {"name": "hub"}},
    "daemon": {"env": [{"name": "HF_HOME", "value": "/var/cache/weighthost/mine"}]},
    "metrics": {"podMonitor": {"enabled": True, "interval": "30s", "labels": {"team": "shop"}}},
    "podLabels": {"team": "shop"},
    "podAnnotations": {"team": "shop"},
}


def environment(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


def model(**keys):
    return {"models": {"a": keys}, "modelVolume": VOLUME}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.start()


@pytest.mark.parametrize(
    "values", [{}, *(EVERYTHING | each for each in MODES.values())], ids=["default", *MODES]
)
def test_lint(values):
    result = helm("lint", "--strict", values=values)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_default_image_has_the_package_s_version():
    images = {container["image"] for container in Rendered({}).containers}
    assert images == {f"weighthost:{weighthost.__version__}"}


def test_the_guide_lists_every_value():
    table = GUIDE[GUIDE.index("## Values") :]
    for key, value in yaml.safe_load((CHART / "values.yaml").read_text()).items():
        rows = "".join(re.findall(rf"^\| (?:`\w+`, )?`{key}\b[^|]*", table, re.M))
        assert rows, key
        if isinstance(value, dict) and key != "podSpec":
            assert [inner for inner in value if f".{inner}" not in rows] == []


@pytest.mark.parametrize(
    ("values", "culprit"),
    [
        ({"model": {}}, "model"),
        ({"mode": "deployment"}, "mode"),
        ({"image": {"repository": ""}}, "repository"),
        ({"gpu": {"mode": "cuda"}}, "mode"),
        ({"application": {"containers": [{"image": "shop"}]}}, "name"),
        ({"application": {"containers": [{"name": "weighthostd"}]}}, "name"),
        (model(), "source"),
        (model(source="ftp://models/a.pt2"), "source"),
        (model(source="https://host/a.pt2?X-Amz-Signature=1"), "source"),
        (model(source="https://me:secret@host/a.pt2"), "source"),
        (model(source="a.pt2", devices=["gpu0"]), "devices"),
        (model(source="a.pt2", attachGroups=["staff"]), "attachGroups"),
        ({"models": {"a@2": {"source": "/a.pt2"}}}, "a@2"),
        ({"modelVolume": {**VOLUME, "emptyDir": {}}}, "modelVolume"),
        ({"budget": {"cpu": "80%"}}, "cpu"),
        ({"budget": {"gpu": "120%"}}, "gpu"),
        ({"daemon": {"resources": {"limits": {"memory": "512m"}}}}, "memory"),
        ({"daemon": {"startupTimeoutSeconds": 0}}, "startupTimeoutSeconds"),
        ({"metrics": {"port": 80}}, "port"),
        ({"daemonSet": {"hostPath": "/run"}}, "hostPath"),
        ({"daemonSet": {"hostPath": "/run/weighthost/.."}}, "hostPath"),
        ({"podSpec": {"containers": [{"name": "shop"}]}}, "containers"),
    ],
)
def test_the_schema_refuses(values, culprit):
    result = helm("template", "shop", values=values)
    assert result.returncode != 0
    assert culprit in result.stderr.partition("specifications of the schema")[2]


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"mode": "daemonSet"}, "set gpu.mode to runtimeClass or none"),
        (NODE | {"application": {"containers": [{"name": "web"}]}}, "runs no application"),
        ({"models": {"a": {"source": "a.pt2"}}}, "models.a.source is a relative path"),
        (CPU | {"daemon": {"resources": {"limits": {"memory": "4Gi"}}}}, "add up to 5120Mi"),
        (
            {"application": {"containers": example("pod.yaml")["spec"]["containers"]}},
            "web asks for nvidia.com/gpu",
        ),
    ],
)
def test_values_that_do_not_go_together_are_refused(values, advice):
    result = helm("template", "shop", values=values)
    assert result.returncode != 0
    assert advice in result.stderr


def test_values_become_the_daemon_s_file():
    awkward = 'it\'s "$(A)" \\ <é>\n.pt2'
    given = {"dtype": "float16", "devices": ["cuda:1"], "handles": "vmm", "pin": False}
    values = {
        "models": {
            "org/a.1": {"source": awkward, "weights": "w", "attachUsers": [2_000_000_000], **given},
            "b": {"source": "hf://org/b@main"},
            "c": {"source": "/opt/c.pt2"},
        },
        "modelVolume": VOLUME,
        "budget": {"gpu": "80%", "cpu": "1.5Gi", "parked": "20 GB"},
        "daemon": {"logFormat": "json", "limits": {"clients": 1_000_000, "leasesPerUser": 8}},
        "metrics": {"enabled": True, "port": 9000},
    }
    expected = {
        "socket": "/run/weighthost/weighthost.sock",
        "state": "/var/lib/weighthost",
        "device": "auto",
        "log_format": "json",
        "metrics": "0.0.0.0:9000",
        "access": {"attach_groups": [10701], "load_groups": [10702]},
        "limits": {"clients": 1_000_000, "leases_per_user": 8},
        "budget": {"default": "80%", "cpu": 3 * GIB // 2, "parked": 20 * 10**9},
        "models": {
            "org/a.1": {
                "source": f"/models/{awkward}",
                "weights": "/models/w",
                "attach_users": [2_000_000_000],
                **given,
            },
            "b": {"source": "hf://org/b@main"},
            "c": {"source": "/opt/c.pt2"},
        },
    }
    # As text, in which a float is not equal to a whole number.
    found = Rendered(values).config
    assert json.dumps(found, sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize(
    ("values", "requested", "limit"),
    [
        ({}, 3, 3),
        (CPU, 5, 5),
        (CPU | {"budget": {"cpu": 0}}, 1, 1),
        (CPU | {"budget": {"cpu": 20 * GIB}, "daemon": {"memoryOverhead": "3GiB"}}, 23, 23),
        ({"budget": {"gpu": "70Gi", "parked": "30Gi"}}, 33, 33),
        ({"daemon": {"resources": {"limits": {"memory": "8Gi"}}}}, 3, 8),
        ({"daemon": {"resources": {"requests": {"memory": "1Gi"}}}}, 1, 3),
        ({"daemon": {"resources": {"requests": {"memory": "8Gi"}}}}, 8, 8),
    ],
)
def test_the_memory_limit_covers_the_weights_in_host_memory(values, requested, limit):
    resources = Rendered(values).daemon["resources"]
    assert resources["requests"]["memory"] == f"{requested * 1024}Mi"
    assert resources["limits"]["memory"] == f"{limit * 1024}Mi"


@pytest.mark.parametrize(
    ("given", "requested", "limit"),
    [
        ({"limits": {"memory": "1Gi"}}, "1Gi", "5120Mi"),
        ({"limits": {"memory": "129e6"}, "requests": {"memory": "64Mi"}}, "64Mi", "4220Mi"),
        ({"requests": {"memory": "64Mi"}}, "64Mi", None),
    ],
)
def test_an_application_has_room_for_the_weights_that_it_writes(given, requested, limit):
    application = {"containers": [{"name": "web", "resources": given}]}
    (web,) = Rendered(CPU | {"application": application}).spec["containers"]
    assert web["resources"]["requests"] == {"memory": requested}
    assert web["resources"].get("limits", {}).get("memory") == limit


def test_an_update_needs_no_spare_gpu():
    strategy = Rendered({}).workload["spec"]["strategy"]
    assert strategy["rollingUpdate"]["maxSurge"] == 0
    assert "strategy" not in Rendered(CPU).workload["spec"]


def test_without_claims_every_container_sees_the_same_gpus():
    for none in ("", None):
        bare = Rendered({"gpu": {"mode": "runtimeClass", "runtimeClassName": none}})
        assert "runtimeClassName" not in bare.spec
    chart = Rendered({"gpu": {"mode": "runtimeClass", "visibleDevices": 0}})
    assert chart.spec["runtimeClassName"] == "nvidia"
    assert [environment(each)["NVIDIA_VISIBLE_DEVICES"] for each in chart.containers] == ["0", "0"]
    assert "claim" not in json.dumps(chart.objects).lower()


def test_the_cpu_mode_asks_for_no_gpu_and_opens_no_port():
    chart = Rendered(CPU)
    assert chart.config["device"] == "cpu"
    assert not re.search("claim|nvidia|metrics|port", json.dumps(chart.objects).lower())


@pytest.mark.parametrize(("handles", "shared"), [("vmm", None), ("ipc", True)])
def test_only_ipc_handles_share_the_pod_s_processes(handles, shared):
    assert Rendered(model(source="a", handles=handles)).spec.get("shareProcessNamespace") is shared


@pytest.mark.parametrize(
    ("values", "roots"),
    [
        ({}, []),
        (NODE, ["prepare-host-path"]),
        (NODE | {"daemonSet": {"prepareHostPath": False}}, []),
    ],
)
def test_every_container_is_confined(values, roots):
    chart = Rendered(values)
    for container in chart.containers:
        security = chart.spec["securityContext"] | container["securityContext"]
        assert (security["runAsUser"] == 0) == (container["name"] in roots)
        assert security["runAsNonRoot"] == (container["name"] not in roots)
        assert security["readOnlyRootFilesystem"] and not security["allowPrivilegeEscalation"]
        assert security["capabilities"] == {"drop": ["ALL"]}


def test_what_the_user_gives_is_kept():
    given = {
        "name": "web",
        "image": "shop:3",
        "env": [{"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "all"}],
        "securityContext": {"readOnlyRootFilesystem": False},
        "volumeMounts": [{"name": "scratch", "mountPath": "/tmp"}],
    }
    extra = {
        "initContainers": [{"name": "download", "image": "download:1"}],
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "securityContext": {"supplementalGroups": [44]},
    }
    application = {"containers": [given], "replicas": None}
    chart = Rendered(MODES["sidecar-runtimeclass"] | {"application": application, "podSpec": extra})
    (web,) = chart.spec["containers"]
    assert web["image"] == "shop:3"
    assert [each for each in web["env"] if "DRIVER" in each["name"]] == given["env"]
    assert web["securityContext"]["readOnlyRootFilesystem"] is False
    assert [each["name"] for each in web["volumeMounts"]] == ["scratch", "weighthost-socket"]
    assert extra["volumes"][0] in chart.spec["volumes"]
    assert chart.spec["securityContext"]["supplementalGroups"] == [44, 10701]
    order = [(each["name"], each.get("restartPolicy")) for each in chart.spec["initContainers"]]
    assert order == [("download", None), ("weighthostd", "Always")]
    assert "replicas" not in chart.workload["spec"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_every_mode_installs_and_its_pod_is_scheduled_and_monitored(cluster, mode):
    cluster.namespace(mode, "restricted" if mode.startswith("sidecar") else "privileged")
    cluster.install(mode, EVERYTHING | MODES[mode])
    (pod,) = cluster.scheduled(mode)

    monitor = cluster.get(f"/apis/monitoring.coreos.com/v1/namespaces/{mode}/podmonitors/shop")
    assert monitor["metadata"]["labels"]["team"] == "shop"
    selector = urlencode(monitor["spec"]["selector"]["matchLabels"]).replace("&", ",")
    (selected,) = cluster.get(f"/api/v1/namespaces/{mode}/pods?labelSelector={selector}")["items"]
    assert selected["metadata"]["uid"] == pod["metadata"]["uid"]
    containers = pod["spec"]["initContainers"] + pod["spec"]["containers"]
    ports = [port["name"] for each in containers for port in each.get("ports", [])]
    assert ports == [endpoint["port"] for endpoint in monitor["spec"]["podMetricsEndpoints"]]


@pytest.mark.slow
def test_a_pod_s_containers_are_allocated_one_gpu_between_them(cluster):
    cluster.namespace("shared", "restricted")
    application = {"containers": [{"name": "web"}, {"name": "worker"}], "replicas": 2}
    cluster.install("shared", {"application": application})
    devices = set()
    for pod in cluster.scheduled("shared", 2):
        (claim,) = pod["status"]["resourceClaimStatuses"]
        containers = pod["spec"]["initContainers"] + pod["spec"]["containers"]
        assert [each["resources"]["claims"] for each in containers] == 3 * [
            [{"name": claim["name"]}]
        ]
        claims = "/apis/resource.k8s.io/v1/namespaces/shared/resourceclaims"
        allocation = cluster.get(f"{claims}/{claim['resourceClaimName']}")["status"]["allocation"]
        (result,) = allocation["devices"]["results"]
        devices.add(result["device"])
    assert len(devices) == 2


@pytest.mark.slow
def test_an_upgrade_may_change_the_models_and_the_device_class(cluster):
    def template_after(values):
        cluster.install("upgrade", values | {"application": {"replicas": 0}})
        return cluster.get("/apis/apps/v1/namespaces/upgrade/deployments/shop")["spec"]["template"]

    cluster.namespace("upgrade", "restricted")
    first, second = template_after(model(source="1.pt2")), template_after(model(source="2.pt2"))
    assert first["spec"] == second["spec"] and first["metadata"] != second["metadata"]
    third = template_after({"gpu": {"deviceClassName": "mig.nvidia.com"}})
    templates = "/apis/resource.k8s.io/v1/namespaces/upgrade/resourceclaimtemplates"
    (claim,) = cluster.get(templates)["items"]
    assert (
        claim["metadata"]["name"] == third["spec"]["resourceClaims"][0]["resourceClaimTemplateName"]
    )
    assert "mig.nvidia.com" in json.dumps(claim["spec"])


@pytest.mark.slow
def test_the_guide_s_sidecar_with_models_from_the_hub(cluster):
    cluster.namespace("guide", "restricted")
    cluster.install(
        "guide", example("sidecar.yaml") | example("hub.yaml") | example("storage.yaml")
    )
    (pod,) = cluster.scheduled("guide")
    (daemon, _), (web,) = pod["spec"]["initContainers"], pod["spec"]["containers"]
    assert environment(daemon)["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
    assert daemon["envFrom"] == [{"secretRef": {"name": "models"}}]
    assert list(environment(web)) == ["WEIGHTHOST_SOCKET"]


@pytest.mark.slow
def test_the_guide_s_pod_lands_beside_the_node_s_daemon(cluster):
    cluster.namespace("node", "privileged")
    cluster.install("node", example("node.yaml"))
    cluster.create("/api/v1/namespaces/node/pods", "web", spec=example("pod.yaml")["spec"])
    volumes = [each for pod in cluster.scheduled("node", 2) for each in pod["spec"]["volumes"]]
    paths = [each["hostPath"]["path"] for each in volumes if "hostPath" in each]
    assert sorted(paths) == [*2 * ["/run/weighthost"], "/var/lib/weighthost/run/weighthost"]


def test_only_the_daemon_gets_the_credentials_for_object_storage():
    sources = {"a": "s3://b/k?1", "b": "gs://b/k", "c": "az://c/k/", "d": "https://host:8/a@b"}
    models = {name: {"source": source} for name, source in sources.items()}
    rendered = Rendered({"models": models, "storage": {"credentialsSecret": "keys"}})
    assert rendered.config["models"] == models
    assert rendered.daemon["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert [each for each in rendered.containers if "envFrom" in each] == [rendered.daemon]


@pytest.mark.slow
def test_the_guide_s_ray_worker_may_load_into_the_node_s_daemon(cluster):
    spec, node = example("raycluster.yaml")["spec"], Rendered(example("node.yaml"))
    head, worker = (
        each["template"]["spec"] for each in (spec["headGroupSpec"], *spec["workerGroupSpecs"])
    )
    cluster.namespace("ray", "privileged")
    for name, pod in (("head", head), ("worker", worker)):
        path = "/api/v1/namespaces/ray/pods"
        # A gate, so that it does not take the GPUs of the other tests' node.
        cluster.create(path, name, spec=pod | {"schedulingGates": [{"name": "never"}]})
    (volume,), (mount,) = worker["volumes"], worker["containers"][0]["volumeMounts"]
    (theirs,) = (v["hostPath"] for v in node.spec["volumes"] if v["name"] == "weighthost-socket")
    assert volume["hostPath"]["path"] == theirs["path"]
    assert node.config["socket"] == f"{mount['mountPath']}/weighthost.sock"
    assert worker["securityContext"]["supplementalGroups"] == node.config["access"]["load_groups"]
    assert worker["nodeSelector"] == node.spec["nodeSelector"]
