"""The configuration file, and watching the daemon."""

import http.client
import json
import shutil
import socket
import subprocess

import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import weighthost
from processes import assert_fails, eventually
from weighthostd.config.parse import Flags, read_settings
from weighthostd.config.settings import parse_size


@pytest.mark.parametrize(
    ("written", "size"),
    [
        *[(each, 20 << 30) for each in ("20GiB", "20Gi", " 20 gib ", "20\xa0GiB")],
        *[(each, 20 * 10**9) for each in ("20 GB", "20G", "20000mb", 20 * 10**9)],
        ("1.5KiB", 1536),
        ("80%", 800),
        ("12.5 %", 125),
    ],
)
def test_sizes(written, size):
    assert parse_size(written).of(1000) == size


@pytest.mark.parametrize("written", ["", "-1", "101%", "0.8", 0.8, "1,5GB", "20 GX", True, "%"])
def test_what_is_no_size(written):
    with pytest.raises(weighthost.UsageError, match="is not a size"):
        parse_size(written)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    text = '[budget]\r\ndefault = "1Ki"\r\n[models."größe 1.5"]\r\nsource = "a b.pt2"\r\n'
    (tmp_path / "c").write_bytes(text.encode(encoding))
    settings = read_settings(Flags(config=str(tmp_path / "c")))
    assert settings.budgets["default"].of(0) == 1024
    assert settings.preloads["größe 1.5"].source == str(tmp_path / "a b.pt2")


def test_flags_override_the_file_and_groups_add_up(tmp_path, monkeypatch):
    (tmp_path / "weighthost.toml").write_text("linger = 5\naccess.load_groups = ['root', 7]")
    monkeypatch.setenv("CONFIGURATION_DIRECTORY", str(tmp_path))
    assert read_settings(Flags()).linger == 5
    settings = read_settings(Flags(linger=0, load_group=("9",)))
    assert settings.linger == 0
    assert settings.access.default.load == {("group", gid) for gid in (0, 7, 9)}


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("lingr = 1", "lingr: there is no such key; did you mean linger?"),
        ("[models.llama-3.1]\npin = true", 'needs quotes, as in [models."llama-3.1"]'),
        ("linger = '1'", "linger: expected a number"),
        ("budget = '1GiB'", "budget: expected a table"),
        ("budget.default = 'lots'", "budget.default: 'lots' is not a size"),
        ("budget.gpu = 1", "budget.gpu: 'gpu' is not a device"),
        ("limits.clients = 0", "limits.clients: expected a whole number"),
        ("access.load_users = 'root'", "access.load_users: expected a list"),
        ("access.attach_groups = ['no such']", "access.attach_groups: there is no group"),
        ("models.'a b'.pin = true", 'models."a b".source: it is missing'),
        ("models.a = {source = 'x', dtype = 'int8'}", "models.a.dtype: weights cannot"),
        ("models.'a@1'.source = 'x'", 'models."a@1": '),
        ("metrics = 9464", "metrics: expected HOST:PORT"),
        ("\ndevice = cpu", "line 2, column 10)"),
    ],
)
def test_a_mistake_names_its_key(tmp_path, text, phrase):
    (tmp_path / "c").write_text(text)
    with pytest.raises(weighthost.UsageError) as caught:
        read_settings(Flags(config=str(tmp_path / "c")))
    assert phrase in str(caught.value) and str(tmp_path / "c") in str(caught.value)


def test_sighup(new_daemon, package):
    daemon = new_daemon()
    file = shutil.copy(package("relu", "cpu"), daemon.directory / "a.pt2")
    daemon.configure(first := "models.a.source = 'a.pt2'\n").start().client.wait(ready=True)

    daemon.configure(first + "models.b.source = 'a.pt2'\nbudget.cpu = 'much'")
    assert "stays as it was" in daemon.log and daemon.states() == {"a@1": "ready"}
    check = subprocess.run([*daemon.command, "--check"], capture_output=True, text=True)
    assert_fails(check, "budget.cpu")

    daemon.configure(first + "models.b.source = 'b.pt2'\nbudget.cpu = '1MiB'")
    eventually(lambda: "cannot load b as configured" in daemon.log)
    assert_fails(daemon.ctl("wait", "--ready", "--timeout", "0"), "b.pt2: No such file")
    assert daemon.client.status().devices[0].budget_bytes == 1 << 20
    shutil.copy(file, daemon.directory / "b.pt2")
    daemon.client.wait(ready=True)
    assert daemon.states() == {"a@1": "ready", "b@1": "ready"}

    # A changed file is loaded, but a version that somebody has put on top stays.
    daemon.client.load(package("tanh", "cpu"), "b")
    shutil.copy(package("tanh", "cpu"), file)
    daemon.configure(first + "models.b.source = 'b.pt2'")
    eventually(lambda: daemon.states() == {"a@2": "ready", "b@2": "ready"})


def samples(text):
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_metrics_and_top_with_no_tcp_port(daemon, package):
    size = daemon.client.load(package("relu", "cpu")).bytes
    daemon.ctl("show", "absent")
    with daemon.attach("relu", label="web", follow=True), daemon.attach("relu"):
        found, top = samples(daemon.ctl("metrics").stdout), daemon.ctl("top").stdout
    assert found["weighthost_saved_bytes",] == size <= found["weighthost_resident_bytes", "cpu"]
    assert found["weighthost_model_clients", "cpu", "relu", "ready", "1"] == 2
    assert found["weighthost_attach_seconds_count",] == 2
    assert found["weighthost_load_seconds_count",] == 1
    assert found["weighthost_errors_total", "not_found"] == 1
    assert ["yes", "web"] in [line.split()[-2:] for line in top.splitlines() if "relu@1" in line]
    assert psutil.Process(daemon.process.pid).net_connections("inet") == []


def test_probes_and_json_logs(new_daemon, package):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    daemon = new_daemon("--metrics", f"127.0.0.1:{port}", "--log-format", "json")
    daemon.configure("models.a.source = 'a.pt2'").start()

    def get(path):
        (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", path)
        with connection.getresponse() as response:
            return response.status, response.read().decode()

    silent = [socket.create_connection(("127.0.0.1", port)) for _ in range(40)]
    assert [get(path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 503, 404]
    daemon.client.load(package("relu", "cpu"), "a")
    assert get("/readyz")[0] == 200 and samples(get("/metrics")[1])["weighthost_ready",] == 1
    daemon.stop()
    for connection in silent:
        connection.close()
    lines = [json.loads(line) for line in daemon.log.splitlines()]
    assert (lines[-1]["level"], lines[-1]["message"]) == ("info", "stopped")


def test_a_pin_keeps_what_was_published_and_no_sighup_is_missed(new_daemon, checkpoint):
    entry = f"models.a.source = '{checkpoint('a', {'w': torch.zeros(1)})}'\n"
    daemon = new_daemon("--device", "cpu").configure(entry).start()
    daemon.client.wait("a")
    checkpoint("new", {"w": torch.ones(1)}).rename(daemon.client.show("a").source)
    daemon.configure(entry)  # Most likely before the first load's `weightctl` has ended.
    eventually(lambda: daemon.states() == {"a@2": "ready"} and not daemon.children())
    weighthost.publish("a", {"w": torch.ones(2)}, socket=daemon.socket)
    daemon.configure(entry + "models.a.pin = true")
    eventually(lambda: "a@3 on cpu stays" in daemon.log)
    assert (daemon.client.show("a").version, daemon.client.show("a").pinned) == (3, True)


def test_settings_that_are_probably_not_meant_get_a_warning(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (1 << 20, 1 << 20))
    assert read_settings(Flags(budget="60GiB")).warnings == ()
    assert "60 bytes; for gibibytes, write 60GiB" in read_settings(Flags(budget="60")).warnings[0]
    monkeypatch.setattr("resource.getrlimit", lambda _: (1024, 1024))
    settings = read_settings(Flags())
    assert settings.limits.clients == 448 and "allows only 448 clients" in settings.warnings[0]


def test_a_mig_instance_is_named_as_nvidia_smi_prints_it():
    uuid = "5c89852c-d268-c3f3-1b07-005d5ae1dc3f"
    assert read_settings(Flags(device=f"MIG-{uuid}")).device == f"GPU-{uuid}"
