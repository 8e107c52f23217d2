"""Content, and not a file's times, says whether a source has changed."""

import mmap
import os

import pytest
import torch

import weighthost


@pytest.fixture
def daemon(new_daemon):
    return new_daemon("--device", "cpu", "--budget", "6MiB").start()


def ones():
    return {"w": torch.ones(1 << 20)}


def test_a_touch_loses_nothing(daemon, checkpoint):
    daemon.client.load(file := checkpoint("net", ones()))
    steps = [
        lambda: daemon.client.load(file),
        lambda: daemon.client.park("net"),
        lambda: daemon.attach("net").close(),
        lambda: daemon.client.load(checkpoint("other", {"w": torch.zeros(1 << 20)})),
        lambda: daemon.client.load(checkpoint("net", ones())),
    ]
    for number, step in enumerate(steps):
        os.utime(file, (number, number))
        step()
    assert daemon.states() == {"net@1": "ready", "other@1": "parked"}
    assert daemon.attach("net").state_dict()["w"].sum() == 1 << 20


def test_a_write_that_moves_no_time_does_not_come_back_under_the_old_number(daemon, checkpoint):
    with (
        open(path := checkpoint("net", ones()), "r+b") as file,
        mmap.mmap(file.fileno(), 0) as data,
    ):
        # A page that is dirty already can be written again without the kernel's noticing.
        data[1 << 20] = data[1 << 20]
        daemon.client.load(path)
        daemon.client.park("net")
        data[1 << 20] ^= 1
        with pytest.raises(weighthost.ModelNotFoundError, match=r"is lost: .* has changed"):
            daemon.attach("net")
    assert daemon.client.load(path).version == 2


def test_other_content_at_the_same_path_is_another_version(daemon, checkpoint):
    daemon.client.load(checkpoint("net", {"w": torch.ones(4)}))
    changed = checkpoint("net", {"w": torch.zeros(4)})
    with pytest.raises(weighthost.NameConflictError, match="as it was before"):
        daemon.client.load(changed)
    assert daemon.client.load(changed, "net").version == 2
    daemon.client.load(changed, "net", dtype="bfloat16")
    with pytest.raises(weighthost.NameConflictError, match="keeps `--dtype bfloat16`"):
        daemon.client.load(changed)


def test_another_tokenizer_is_another_version(daemon, checkpoint, tmp_path):
    checkpoint("model.safetensors", {"w": torch.ones(4)})
    versions = []
    for text in ("{}", "{}", '{"other": 1}'):
        (tmp_path / "tokenizer_config.json").write_text(text)
        versions.append(daemon.client.load(tmp_path, "net").version)
    assert versions == [1, 1, 2]


def test_weights_alone_keep_an_inherited_tokenizer_when_they_are_read_again(daemon, checkpoint):
    folder = checkpoint("model.safetensors", {"w": torch.ones(4)}).parent
    (folder / "tokenizer_config.json").write_text("{}")
    daemon.client.load(folder, "net")
    daemon.client.load(update := checkpoint("update", {"w": torch.zeros(4)}), "net")
    daemon.client.park("net")
    os.utime(update, (1, 1))
    assert daemon.attach("net@2")._attached.lease.files() == {"tokenizer_config.json": b"{}"}
