"""Published weights are written behind, and come back after a restart or a reboot."""

import json
import os
import re
import resource
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import safetensors.torch
import torch

import ranks
import stock
import weighthost
from processes import assert_fails, eventually
from weighthost._model.model import attached_of

BASE = torch.arange(1 << 18, dtype=torch.float32)


@pytest.fixture
def daemon(new_daemon):
    return new_daemon().configure('state = "kept"').start()


def files(daemon):
    return [each for each in (daemon.directory / "kept/saved").glob("*") if not each.suffix]


def publish(daemon, mark, name="net", device="cpu", **options):
    weights = {"base": BASE, "own": torch.full((9,), float(mark))}
    return weighthost.publish(name, weights, device=device, socket=daemon.socket, **options)


def mark_of(daemon, name="net"):
    with daemon.attach(name) as model:
        views = model.state_dict()
        assert torch.equal(views["base"].cpu(), BASE)
        return int(views["own"].unique())


def reboot(daemon):
    shutil.rmtree(f"{daemon.socket}.state")
    os.remove(f"{daemon.socket}.versions")
    return daemon.start()


def written(daemon, name="net"):
    eventually(lambda: daemon.client.show(name).on_disk)


def test_what_was_acknowledged_outlasts_a_stop_and_a_reboot(daemon, device, tmp_path):
    (folder := tmp_path / "model").mkdir()
    safetensors.torch.save_file({"base": BASE, "own": torch.zeros(9)}, folder / "model.safetensors")
    small = {"config.json": json.dumps({"size": 9}), "tokenizer.json": json.dumps({"a": 1})}
    for name, text in small.items():
        (folder / name).write_text(text)
    daemon.client.load(folder, "net", device=device)
    for mark in (2, 3, 4):
        publish(daemon, mark, device=device)
    publish(daemon, 5, device=device, stage=True)
    with ThreadPoolExecutor() as pool:
        options = {"socket": daemon.socket}
        list(pool.map(lambda rank: ranks.publish("split", 7, rank, device, **options), (0, 1)))
    assert daemon.stop() == 0
    shutil.rmtree(folder)
    assert {stat.S_IMODE(each.stat().st_mode) for each in files(daemon)} == {0o600}
    assert stat.S_IMODE((daemon.directory / "kept/saved").stat().st_mode) == 0o700

    reboot(daemon)
    assert "on disk     yes" in daemon.ctl("show", "net@4").stdout
    assert (mark_of(daemon), mark_of(daemon, "net@5")) == (4, 5)
    with daemon.attach("net") as model:
        lease = attached_of(model).lease
        found = {
            each.name: os.pread(lease.fds[each.descriptor], each.size, each.offset).decode()
            for each in lease.manifest.files
        }
        assert found == small
    for rank in (0, 1):
        with daemon.attach("split", rank=rank) as model:
            assert ranks.mark_of(model, rank) == 7
    assert daemon.client.rollback("net").version == 3 == mark_of(daemon)
    assert daemon.stop() == 0
    assert mark_of(reboot(daemon)) == 3 and publish(daemon, 6, device=device).version == 6

    for name in ("net", "split"):
        daemon.client.unload(name, force=True)
    eventually(lambda: not list((daemon.directory / "kept/saved").iterdir()))
    assert reboot(daemon.kill()).client.list() == []


def test_a_rollback_needs_no_client_and_a_kill_leaves_the_last_version_on_disk(daemon, device):
    publish(daemon, 1, device=device)
    publish(daemon, 2, device=device)
    one = daemon.client.status().resident_bytes // 2
    assert daemon.client.rollback("net").version == 1 == mark_of(daemon)  # Still in memory.
    publish(daemon, 3, device=device)
    eventually(lambda: daemon.client.status().resident_bytes == one)
    assert daemon.client.rollback("net").version == 1 == mark_of(daemon)  # From the disk.

    # Versions that come faster than they are written: here, none can be.
    daemon.configure('state = "kept"\nstate_limit = "3MB"')
    written(daemon)
    large = {"w": torch.ones(1 << 20)}
    for _ in range(3):
        weighthost.publish("net", large, device=device, socket=daemon.socket)
    eventually(lambda: "state_limit allows" in daemon.client.show("net").disk_note)
    daemon.kill().start()
    with pytest.raises(weighthost.ModelNotFoundError, match=r"is lost.*rollback net@1"):
        daemon.attach("net")
    assert daemon.client.rollback("net@1").version == 1 == mark_of(daemon)


def test_a_version_on_its_way_to_the_disk_gives_way_to_the_next(new_daemon):
    daemon = new_daemon("--budget", "2200kB").start()
    for mark in range(1, 6):
        publish(daemon, mark)
    assert daemon.client.status().resident_bytes <= 2_200_000 and daemon.stop() == 0
    assert mark_of(daemon.start()) == 5
    daemon.client.rollback("net")
    assert mark_of(daemon) == 4


def test_a_write_that_fails_for_a_moment_costs_no_way_back(daemon):
    folder = daemon.directory / "kept/saved"
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    folder.touch()
    for mark in (1, 2):
        publish(daemon, mark)
    eventually(lambda: "net@2 on cpu is not on disk" in daemon.log)
    folder.unlink()
    eventually(lambda: "wrote net@1" in daemon.log)
    assert daemon.client.rollback("net").version == 1 == mark_of(daemon)


def test_staged_versions_are_written_together_as_far_as_they_fit(daemon):
    daemon.configure('state = "kept"\nstate_limit = "5MB"')
    for mark in range(1, 13):
        publish(daemon, mark, stage=True)
    for _ in range(2):  # Only one of these fits.
        weights = {"w": torch.randn(3 << 18)}
        weighthost.publish("large", weights, stage=True, socket=daemon.socket)
    assert daemon.stop() == 0
    reboot(daemon)
    assert [mark_of(daemon, f"net@{mark}") for mark in range(1, 13)] == [*range(1, 13)]
    assert sorted(daemon.states()[f"large@{each}"] for each in (1, 2)) == ["lost", "staged"]


def test_a_full_disk_is_reported_and_a_damaged_file_is_never_served(daemon):
    for name in ("cut", "flipped", "cleaned"):
        weighthost.publish(name, {"w": torch.randn(len(name) << 10)}, socket=daemon.socket)
    process = psutil.Process(daemon.process.pid)
    limits = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (1 << 19, limits[1]))  # Its loaders inherit this.
    publish(daemon, 1)
    eventually(lambda: "File too large" in daemon.client.show("net").disk_note)
    assert "no: cannot write to" in daemon.ctl("show", "net").stdout and mark_of(daemon) == 1
    assert "net@1 on cpu is not on disk" in daemon.log
    process.rlimit(resource.RLIMIT_FSIZE, limits)
    written(daemon, "cleaned")
    (daemon.directory / "kept").rename(daemon.directory / "gone")  # In one step: it is in use.
    assert daemon.stop() == 0

    cut, *others = sorted(files(daemon), key=lambda each: each.stat().st_size)[:3]
    os.truncate(cut, 4096)
    for each in others:
        with open(each, "r+b") as file:
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, 5000)[0] ^ 1]), 5000)
    assert mark_of(reboot(daemon)) == 1
    for name in ("cut", "flipped"):
        with pytest.raises(weighthost.ModelNotFoundError, match=r"is lost: its files .* damaged"):
            daemon.attach(name)


def test_a_configured_models_updates_are_kept_and_builds_are_not(new_daemon, package, checkpoint):
    path = package("relu", "cpu")
    first = checkpoint("first", {"base": BASE, "own": torch.zeros(9)})
    text = f'state = "kept"\nmodels.relu.source = "{path}"\nmodels.net.source = "{first}"'
    daemon = new_daemon("--device", "cpu").configure(text).start()
    daemon.client.wait(ready=True)
    weighthost.share(torch.nn.Linear(512, 512).eval(), socket=daemon.socket)
    assert {each.on_disk for each in daemon.client.list()} == {None}
    with daemon.attach("relu") as model:
        original = {name: view.clone() for name, view in model.state_dict().items()}
    weighthost.publish("relu", {n: v * 0 for n, v in original.items()}, socket=daemon.socket)
    weighthost.publish("relu", original, socket=daemon.socket)
    daemon.client.load(second := checkpoint("second", {"base": BASE, "own": torch.ones(9)}), "net")
    second.unlink()
    assert daemon.stop() == 0
    reboot(daemon).client.wait(ready=True)
    assert daemon.states() == {"net@2": "ready", "relu@3": "ready"} and mark_of(daemon) == 1
    with daemon.attach("relu") as model:
        assert stock.answers(model, "relu", "cpu") == stock.expected(path, "relu", "cpu")
    assert not any(each.fell_back for each in daemon.client.list())


def test_a_parked_version_is_written_from_host_memory(daemon, cuda):
    publish(daemon, 1, device="cuda")
    assert daemon.client.park("net").state == "parked" and daemon.stop() == 0
    assert mark_of(reboot(daemon)) == 1


def test_history_has_every_change_the_dtype_stays_and_nan_is_named(daemon, checkpoint, package):
    first = checkpoint("first", {"w": torch.ones(4)})
    (link := first.with_name("latest")).symlink_to(first)
    daemon.client.load(link, "net", dtype="bfloat16", device="cpu")
    daemon.client.load(checkpoint("second", {"w": torch.zeros(4)}), "net", stage=True)
    daemon.client.promote("net")
    assert daemon.client.show("net").dtype == "bfloat16"
    with daemon.attach("net") as old, daemon.attach("net", follow=True) as follower:
        with follower.hold():
            assert_fails(daemon.ctl("rollback", "net", "--wait", "--timeout", "0"), "not updated")
        daemon.client.promote("net@1", wait=True)
        assert daemon.client.rollback("net@2", wait=True).version == follower.version == old.version
    history = daemon.client.history("net")
    assert [[(c.action, c.replaced) for c in each.changes] for each in history] == [
        [("rolled back to", 2)],
        [("promoted", 1), ("rolled back to", 1)],
    ]
    text = daemon.ctl("history", "net").stdout
    assert f"{link} -> {first}" in text and text.count("rolled back to") == 2
    assert daemon.client.load(package("relu", "cpu"), "net").runners

    kinds = ["float64", "float32", "bfloat16", "float16", "float8_e5m2", "float8_e4m3fn"]
    for kind in kinds:
        dtype = getattr(torch, kind)
        fine = torch.tensor([0, torch.finfo(dtype).min, torch.finfo(dtype).max], dtype=torch.double)
        if "fn" not in kind:
            fine = torch.cat([fine, torch.tensor([torch.inf, -torch.inf])])
        bad = torch.ones(99_999).index_fill(0, torch.tensor(77_777), -torch.nan)
        weights = {"fine": fine.to(dtype), "bad": bad.to(dtype), "count": torch.tensor([-1])}
        weighthost.publish(kind, weights, socket=daemon.socket)
    with ThreadPoolExecutor() as pool:
        assert [each.nan for (each,) in pool.map(daemon.client.history, kinds)] == ["bad"] * 6
    assert "version 1 has NaN in bad" in daemon.ctl("history", "float16").stdout
    assert "NaN in      bad" in daemon.ctl("show", "float16").stdout


def test_ranks_at_different_steps_make_no_version(daemon):
    def publish(rank, step, **options):
        return ranks.publish("split", step, rank, socket=daemon.socket, **options)

    with pytest.raises(weighthost.WaitTimeoutError):
        publish(0, 1, timeout=0)
    with ThreadPoolExecutor() as pool:
        ahead = pool.submit(publish, 0, 2, timeout=60)
        with pytest.raises(weighthost.UsageError, match="different steps"):
            publish(1, 1, timeout=60)
        assert publish(1, 2, timeout=60).version == ahead.result().version == 1
    for rank in (0, 1):
        with daemon.attach("split", rank=rank) as model:
            assert ranks.mark_of(model, rank) == 2


def test_a_stop_writes_the_loads_whose_files_have_gone(daemon, device, tmp_path):
    def save(mark, file):
        file.parent.mkdir(exist_ok=True)
        weights = {"base": BASE, "own": torch.full((9,), float(mark))}
        file.write_bytes(safetensors.torch.save(weights))

    changes = {
        "kept": lambda file: None,
        "deleted": lambda file: file.unlink(),
        "renamed": lambda file: file.rename(file.with_suffix(".done")),
        "moved": lambda file: file.parent.rename(tmp_path / "elsewhere"),
        "overwritten": lambda file: save(99, file),
        "parked": lambda file: (daemon.client.park("parked"), file.unlink()),
    }
    for mark, (name, change) in enumerate(changes.items()):
        save(mark, file := tmp_path / name / "step.safetensors")
        daemon.client.load(file, name, device=device)
        change(file)
    assert daemon.stop() == 0
    daemon.start()
    assert [daemon.client.show(name).on_disk for name in changes] == [None, *[True] * 5]
    assert [mark_of(daemon, name) for name in changes] == [0, 1, 2, 3, 4, 5]


def test_a_stop_passes_a_full_budget_to_write_what_was_dropped(new_daemon, checkpoint, device):
    size = 8 << 20
    daemon = new_daemon("--budget", str(size * 3 // 2))
    daemon.configure('state = "kept"\nbudget.parked = 0').start()
    names = ["first", "second", "busy"]
    for mark, name in enumerate(names):
        file = checkpoint(name, {"w": torch.full((size // 4,), float(mark))})
        daemon.client.load(file, device=device)
        if name != "busy":
            daemon.client.park(name)
            file.unlink()
    with daemon.attach("busy"):
        assert daemon.stop() == 0
    first, second = re.findall(r"passing the budget by (.+?),", daemon.log)
    assert first == second != "0 B", "the first must leave memory before the second comes"
    assert "ERROR" not in daemon.log
    daemon.start()
    for mark, name in enumerate(names):
        with daemon.attach(name) as model:
            assert model.state_dict()["w"].unique().tolist() == [mark]
        daemon.client.unload(name, force=True)


def test_a_rollback_can_be_undone_until_the_next_version(daemon, device):
    def states():
        return [each.state for each in daemon.client.history("net")]

    for mark in (1, 2):
        publish(daemon, mark, device=device)
    daemon.client.rollback("net")
    assert daemon.stop() == 0
    assert mark_of(reboot(daemon)) == 1 and states() == ["current", "retired"]
    assert daemon.client.rollback("net@2").version == 2 == mark_of(daemon)
    daemon.client.rollback("net")
    publish(daemon, 3, device=device)
    assert states() == ["retired", "gone", "current"]


def test_a_configured_model_does_not_fall_back_to_what_a_rollback_left(new_daemon, checkpoint):
    first = checkpoint("first", {"base": BASE, "own": torch.ones(9)})
    daemon = new_daemon("--device", "cpu")
    daemon.configure(f'state = "kept"\nmodels.net.source = "{first}"').start()
    daemon.client.wait(ready=True)
    publish(daemon, 2)
    written(daemon)
    of_the_second = files(daemon)
    weighthost.publish("net", {"bad": BASE + 3}, socket=daemon.socket)
    daemon.client.rollback("net")
    assert daemon.stop() == 0
    for file in of_the_second:
        file.write_bytes(bytes(file.stat().st_size))
    daemon.start().client.wait(ready=True)
    assert mark_of(daemon) == 1 and "net@2 is lost" in daemon.client.show("net").fell_back


def test_a_full_disk_keeps_the_last_version_that_it_has(new_daemon, tmp_path):
    """Another name's record would take some of the room that giving the version up has made."""
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", tmp_path]).returncode:
        pytest.skip("needs the right to mount")
    try:
        daemon = new_daemon().configure(f'state = "{tmp_path}/kept"').start()
        publish(daemon, 1)
        written(daemon)
        with pytest.raises(OSError, match="No space"):
            (tmp_path / "rest").write_bytes(bytes(8 << 20))
        weighthost.publish("net", {"other": BASE + 1}, socket=daemon.socket)
        publish(daemon, 3, "second")
        daemon.stop()
        assert "net@2 on cpu is not on disk" in daemon.log
        (tmp_path / "rest").unlink()
        assert daemon.start().client.rollback("net@1").version == 1 == mark_of(daemon)
        daemon.stop()
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
