"""A stand-in for the kubelet, which runs a pod's containers as processes in namespaces.

Every container's image is this machine's /usr and this Python, read-only. Unlike a real pod's, the
containers do not even share a network or an IPC namespace.
"""

import contextlib
import ctypes
import fcntl
import functools
import os
import shlex
import socket
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from chart import cannot_run, tool
from processes import TESTS, Worker, eventually

NAMESPACES = {"mount": "mnt", "pid": "pid", "ipc": "ipc", "net": "net", "uts": "uts"}
WORKER = [sys.executable, str(TESTS / "worker.py")]

_PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/ssl/certs"]
_DEVICES = ["/dev/null", "/dev/zero", "/dev/urandom"]
_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1


@functools.cache
def _refusal():
    if os.geteuid() != 0:
        return "only root can run containers as other users"
    for kind in NAMESPACES:
        command = [tool("unshare"), f"--{kind}", "--fork", "true"]
        if error := subprocess.run(command, capture_output=True, text=True).stderr:
            return f"this machine refuses a {kind} namespace: {error.strip()}"
    return None


def _image():
    paths = {*_SYSTEM, sys.prefix, sys.base_prefix, *sys.path}
    paths = {Path(path) for path in paths if os.path.isabs(path) and os.path.exists(path)}
    return [str(path) for path in sorted(paths) if paths.isdisjoint(path.parents)]


def _new_network():
    """Moves this thread, and so whatever it starts, to a network with nothing but loopback."""
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _directory(path, mode):
    if not path.exists():
        path.mkdir(parents=True)
        path.chmod(mode)
    return path


class Node(contextlib.ExitStack):
    """Owns the containers, and what outlives a pod: host paths, claimed volumes and Secrets."""

    def __init__(self, directory):
        super().__init__()
        if reason := _refusal():
            cannot_run(reason)
        self.directory, self.secrets = directory, {}

    def claim(self, name):
        return _directory(self.directory / "claims" / name, 0o755)

    def host(self, path):
        return self.directory / "host" / path.lstrip("/")


class Pod:
    def __init__(self, node, spec, config_map=None):
        self.node, self.spec = node, spec
        self.directory = Path(tempfile.mkdtemp(prefix="pod-", dir=node.directory))
        self.volumes = {each["name"]: self._volume(each, config_map) for each in spec["volumes"]}

    def _volume(self, volume, config_map):
        if host := volume.get("hostPath"):
            path = self.node.host(host["path"])
            assert host["type"] == "DirectoryOrCreate" or path.is_dir(), f"{path} is missing"
            return _directory(path, 0o755)
        if claim := volume.get("persistentVolumeClaim"):
            path = self.node.claim(claim["claimName"])
        else:
            path = _directory(self.directory / volume["name"], 0o777)
            if volume.keys() != {"name", "emptyDir"}:
                assert volume["configMap"]["name"] == config_map["metadata"]["name"]
                for name, text in config_map["data"].items():
                    (path / name).write_text(text)
                    (path / name).chmod(0o644)
        if group := self.spec["securityContext"].get("fsGroup"):
            os.chown(path, -1, group)
            path.chmod(path.stat().st_mode | 0o2770)
        return path

    def container(self, name):
        """Not yet started."""
        every = self.spec.get("initContainers", []) + self.spec["containers"]
        (spec,) = [each for each in every if each["name"] == name]
        return self.node.enter_context(contextlib.closing(Container(self, spec)))

    def initialize(self):
        """Run the init containers in order, as the kubelet does. Returns the sidecars."""
        sidecars = []
        for spec in self.spec.get("initContainers", []):
            container = self.container(spec["name"]).start()
            if spec.get("restartPolicy") == "Always":
                sidecars.append(container.started())
            else:
                assert container.process.wait(120) == 0
        return sidecars


class Container(Worker):
    """Started with the command WORKER, it runs what it is sent."""

    def __init__(self, pod, spec):
        self.pod, self.spec, self.process = pod, spec, None
        self._directory = Path(tempfile.mkdtemp(prefix=spec["name"], dir=pod.directory))
        self._network = ThreadPoolExecutor(1, initializer=_new_network)
        self._security = pod.spec["securityContext"] | spec.get("securityContext", {})
        self._environment = {"PATH": _PATH, "HOME": "/"}
        for variable in spec.get("env", []):
            if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
                variable = variable | {"value": pod.node.secrets[secret["name"]][secret["key"]]}
            self._environment[variable["name"]] = variable["value"]

    def in_network(self, function, *arguments, **options):
        return self._network.submit(function, *arguments, **options).result()

    def _as_its_user(self):
        security = self._security
        groups = [security["runAsGroup"], *security.get("supplementalGroups", [])]
        groups += [security["fsGroup"]] if "fsGroup" in security else []
        return [
            "setpriv",
            f"--reuid={security['runAsUser']}",
            f"--regid={security['runAsGroup']}",
            f"--groups={','.join(map(str, groups))}",
            "--bounding-set=-all",
            "--inh-caps=-all",
            "--no-new-privs",
            "--pdeathsig=keep",
            "--",
        ]

    def _script(self, command):
        root = self._directory / "root"
        root.mkdir()
        steps = [["umask", "022"], ["mount", "-t", "tmpfs", "-o", "mode=755", "root", root]]

        def bind(source, target, read_only):
            target = root / target.lstrip("/")
            steps.append(["mkdir", "-p", target if os.path.isdir(source) else target.parent])
            steps.extend([] if os.path.isdir(source) else [["touch", target]])
            steps.append(["mount", "-o", "bind,ro" if read_only else "bind", source, target])

        mounts = {each["mountPath"]: each for each in self.spec["volumeMounts"]}
        for path, mount in mounts.items():
            bind(self.pod.volumes[mount["name"]], path, mount.get("readOnly"))
        writable = ["dev/shm"]
        if not self._security.get("readOnlyRootFilesystem") and "/tmp" not in mounts:
            writable.append("tmp")
        for path in writable:
            steps += [["mkdir", "-p", root / path], ["mount", "-t", "tmpfs", "own", root / path]]
        # After the volumes, since this Python may be in /tmp.
        for path in _image():
            bind(path, path, True)
        for path in _DEVICES:
            bind(path, path, False)
        bind("/sys", "/sys", True)
        steps += [
            ["mkdir", root / "proc"],
            ["mount", "-t", "proc", "proc", root / "proc"],
            ["mount", "-o", "remount,bind,ro", root],
            ["exec", "chroot", root, *self._as_its_user(), *command],
        ]
        return "\n".join(shlex.join(map(str, step)) for step in steps)

    def start(self, command=None):
        unshare = ["unshare", "--mount", "--pid", "--ipc", "--uts", "--fork", "--kill-child"]
        with open(self._directory / "log", "w") as log:
            self.process = self.in_network(
                subprocess.Popen,
                [*unshare, "sh", "-ec", self._script(command or self.spec["command"])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=self._environment,
            )
        return self

    @functools.cached_property
    def first(self):
        """Its process 1, once the runtime's part is over."""

        def find():
            assert self.process.poll() is None, self.log
            for child in psutil.Process(self.process.pid).children():
                if "NoNewPrivs:\t1" in Path(f"/proc/{child.pid}/status").read_text():
                    return child if child.uids().real == self._security["runAsUser"] else None

        return eventually(find)

    def execute(self, *command):
        """As `kubectl exec` does."""
        enter = ["nsenter", f"--target={self.first.pid}", *(f"--{kind}" for kind in NAMESPACES)]
        command = [*enter, "--root", "--wd", *self._as_its_user(), *command]
        return subprocess.run(command, env=self._environment, capture_output=True, text=True)

    def probe(self, kind):
        return self.execute(*self.spec[f"{kind}Probe"]["exec"]["command"])

    def passes(self, kind):
        return self.probe(kind).returncode == 0

    def started(self):
        def passed():
            assert self.process.poll() is None, self.log
            return self.passes("startup")

        eventually(passed, 120)
        return self

    def signal(self, number):
        """Returns its exit status. The kernel ends its other processes with it."""
        self.first.send_signal(number)
        return self.process.wait(60)

    @property
    def log(self):
        return (self._directory / "log").read_text()

    def close(self):
        if self.process:
            super().close()
            print(f"--- {self.spec['name']}\n{self.log}")
        self._network.shutdown()
