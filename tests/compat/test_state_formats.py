"""Stored records of earlier formats open, and those of a later format are left alone."""

import dataclasses
import json
import shutil
import subprocess
import zlib
from pathlib import Path

import msgpack
import torch

import weighthost
from processes import assert_fails


def test_a_record_that_is_damaged_or_from_a_later_release(daemon, package):
    daemon.client.load(package("relu", "cpu"))
    (record,) = Path(f"{daemon.kill().socket}.state").glob("*.model")
    later = msgpack.packb({"format": 3, "checksum": zlib.crc32(b"new", 3), "record": b"new"})
    record.write_bytes(later)
    refused = subprocess.run(daemon.command, capture_output=True, text=True, timeout=60)
    assert_fails(refused, "has format 3", "later weighthostd")
    assert record.read_bytes() == later
    record.write_bytes(later[:-9])
    assert daemon.start().client.list() == [] and "is damaged" in daemon.log


def test_the_records_of_format_1_open(new_daemon):
    daemon = new_daemon()
    shutil.copytree(Path(__file__).with_name("formats") / "1", f"{daemon.socket}.state")
    (model,) = daemon.start().client.list()
    assert (model.name, model.version, model.state, model.pinned) == ("net", 2, "lost", True)
    assert (model.source, model.bytes, model.tensors) == ("/tmp/net.safetensors", 24, 1)
    assert weighthost.publish("net", {"w": torch.ones(1)}, socket=daemon.socket).version == 3


def test_the_records_of_format_2_open(new_daemon):
    daemon = new_daemon()
    stored = Path(__file__).with_name("formats") / "2"
    shutil.copytree(stored / "state", f"{daemon.socket}.state")
    shutil.copy(stored / "versions", f"{daemon.socket}.versions")
    client = daemon.start().client
    # What the release itself printed when it opened these files.
    for verb, opened in (("list", client.list()), ("history", client.history("net"))):
        expected = json.loads((stored / f"{verb}.json").read_text())
        found = json.loads(json.dumps(opened, default=dataclasses.asdict))
        assert expected and len(found) == len(expected)
        for before, now in zip(expected, found, strict=True):
            assert {field: now[field] for field in before} == before
    assert weighthost.publish("net", {"w": torch.ones(1)}, socket=daemon.socket).version == 4
    assert weighthost.publish("gone", {"w": torch.ones(1)}, socket=daemon.socket).version == 2


def test_saved_weights_of_format_2_open(new_daemon):
    daemon = new_daemon()
    shutil.copytree(Path(__file__).with_name("formats") / "2/saved", f"{daemon.socket}.state/saved")
    with daemon.start().attach("net") as model:
        assert (model.version, model.state_dict()["w"].tolist()) == (2, [2, 2])
    assert daemon.client.rollback("net").version == 1
    assert daemon.attach("net").state_dict()["w"].tolist() == [1, 1]
