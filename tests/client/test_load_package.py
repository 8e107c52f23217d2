"""`load_package`: a file is known by its identity, and is loaded once."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stock
import weighthost
from processes import eventually, together


def answers(daemon, path, device):
    with weighthost.load_package(path, socket=daemon.socket) as model:
        return stock.answers(model, "relu", device)


def test_two_files_of_one_name(daemon, package, tmp_path, device):
    for name in ("relu", "tanh"):
        (tmp_path / name).mkdir()
        shutil.copy(package(name, device), tmp_path / name / "model.pt2")
    for name in ("relu", "tanh", "relu"):
        expected = stock.expected(package(name, device), name, device)
        assert answers(daemon, tmp_path / name / "model.pt2", device) == expected
    assert daemon.log.count("loading ") == 2


def test_a_file_overwritten_in_place_with_its_times_kept(daemon, package, tmp_path, device):
    path = tmp_path / "model.pt2"
    original = package("relu", device).read_bytes()
    path.write_bytes(original)
    before, status = answers(daemon, path, device), path.stat()

    weights = stock.zoo.build("relu", "cpu").second.bias.detach().numpy().tobytes()
    with path.open("r+b") as file:
        file.seek(original.index(weights))
        file.write(bytes(len(weights)))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert answers(daemon, path, device) != before


def test_a_hosted_file_is_found_under_any_name_and_path(daemon, host, tmp_path, kind):
    (tmp_path / "link.pt2").symlink_to(host("relu", kind, "production"))
    with weighthost.load_package(tmp_path / "link.pt2", socket=daemon.socket) as model:
        assert model.name == "production"
    assert len(daemon.client.list()) == 1


def test_sixteen_workers_cause_one_load(daemon, package, new_worker):
    path = package("resnet", "cpu")
    workers = [new_worker() for _ in range(16)]
    together(workers, "import torch")
    names = together(workers, f"model = weighthost.load_package({str(path)!r}); model.name")
    (model,) = daemon.client.list()
    assert (set(names), model.version, len(model.clients)) == ({model.name}, 1, 16)
    assert daemon.log.count("loading ") == 1


def test_everybody_who_waits_for_a_failed_load_is_told(daemon, tmp_path):
    (path := tmp_path / "bad.pt2").write_text("not a package")
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(answers, daemon, path, "cpu") for _ in range(8)]
    assert {type(future.exception()) for future in futures} == {weighthost.SourceError}
    daemon.assert_holds_nothing()


def test_a_checkpoint_is_no_package(daemon, checkpoint):
    path = checkpoint("w.safetensors", {"w": torch.ones(3)})
    with pytest.raises(weighthost.SourceError, match=r"is a checkpoint.*weightctl load"):
        weighthost.load_package(path, socket=daemon.socket)
    daemon.assert_holds_nothing()
    daemon.client.load(path, "hosted")
    with pytest.raises(weighthost.SourceError, match=r"is a checkpoint.*attach it as hosted"):
        weighthost.load_package(path, socket=daemon.socket)


def test_the_model_goes_a_while_after_its_last_client(new_daemon, package):
    daemon = new_daemon("--linger", "0.2").start()
    daemon.client.load(package("tanh", "cpu"))
    weighthost.load_package(package("tanh", "cpu"), socket=daemon.socket).close()
    with weighthost.load_package(package("relu", "cpu"), socket=daemon.socket) as model:
        assert daemon.client.show(model.name).transient
    eventually(lambda: [model.name for model in daemon.client.list()] == ["tanh"])
