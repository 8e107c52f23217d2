"""The Helm chart, and the examples in its guide."""

import json
import os
import shutil
import subprocess
import tempfile
import tomllib

import pytest
import yaml

from manual import ROOT, blocks

CHART = ROOT / "helm/weighthost"
GUIDE = (ROOT / "docs/kubernetes.md").read_text()

VOLUME = {"persistentVolumeClaim": {"claimName": "models"}}
CPU = {"gpu": {"mode": "none"}}
MODES = {
    f"{mode}-{gpu}".lower(): {"mode": mode, "gpu": {"mode": gpu}}
    for mode in ("sidecar", "daemonSet")
    for gpu in ("claim", "runtimeClass", "none")
    if (mode, gpu) != ("daemonSet", "claim")
}


def cannot_run(reason):
    (pytest.fail if "CI" in os.environ else pytest.skip)(reason)


def tool(name):
    path = os.pathsep.join([str(ROOT / ".cache/tools/bin"), os.environ["PATH"]])
    return shutil.which(name, path=path) or cannot_run(f"{name} is missing; run `make tools`")


def example(name):
    files = (code for kind, code in blocks("docs/kubernetes.md") if kind == "yaml")
    (text,) = (code for code in files if code.startswith(f"# {name}\n"))
    return yaml.safe_load(text)


def helm(*arguments, values, kubeconfig=os.devnull):
    """With nothing of the user's environment, so that it can never reach their cluster."""
    with tempfile.TemporaryDirectory() as home:
        return subprocess.run(
            [tool("helm"), *arguments, CHART, "--values", "-"],
            input=json.dumps(values),
            env={"KUBECONFIG": str(kubeconfig), "HOME": home},
            capture_output=True,
            text=True,
        )


class Rendered:
    def __init__(self, values):
        result = helm("template", "shop", values=values)
        assert result.returncode == 0, result.stderr
        self.objects = {each["kind"]: each for each in yaml.safe_load_all(result.stdout) if each}
        self.workload = self.objects.get("Deployment") or self.objects["DaemonSet"]
        self.spec = self.workload["spec"]["template"]["spec"]
        self.containers = self.spec.get("initContainers", []) + self.spec["containers"]
        (self.daemon,) = [each for each in self.containers if each["name"] == "weighthostd"]
        self.config = tomllib.loads(self.objects["ConfigMap"]["data"]["weighthost.toml"])
