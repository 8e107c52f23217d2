"""Whatever befalls the state directory, no update is undone in silence and no number is reused."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import weighthost
from processes import eventually
from weighthostd.state import notify
from weighthostd.state.records import Ledger, Records


def publish(daemon, value):
    return weighthost.publish("net", {"w": torch.full((4,), float(value))}, socket=daemon.socket)


def test_no_flipped_bit_is_taken_for_a_record(daemon, tmp_path):
    publish(daemon, 1)
    (record,) = Path(f"{daemon.kill().socket}.state").glob("*.model")
    sound, rng = record.read_bytes(), random.Random(0)
    for bit in [*range(8 * 40), *rng.sample(range(8 * len(sound)), 300)]:
        flipped = bytearray(sound)
        flipped[bit // 8] ^= 1 << bit % 8
        (tmp_path / record.name).write_bytes(flipped)
        assert list(Records(tmp_path).read()) == []
    (tmp_path / record.name).write_bytes(sound)
    assert [each.name for each in Records(tmp_path).read()] == ["net"]


def test_a_removed_directory_is_made_again(daemon):
    publish(daemon, 1)
    with daemon.attach("net"):
        shutil.rmtree(state := Path(f"{daemon.socket}.state"))
        eventually(lambda: list(state.glob("*.model")))
        daemon.kill().start()
        eventually(lambda: daemon.states() == {"net@1": "ready"})


@pytest.mark.parametrize("ledger_too", [False, True])
def test_numbers_are_not_used_again(daemon, ledger_too):
    for value in range(3):
        publish(daemon, value)
    holder = daemon.attach("net") if ledger_too else None
    shutil.rmtree(f"{daemon.kill().socket}.state")
    if ledger_too:  # Then only a client knows.
        os.remove(f"{daemon.socket}.versions")
    daemon.start()
    eventually(lambda: os.path.exists(f"{daemon.socket}.versions"))
    assert publish(daemon, 9).version == 4
    assert holder is None or holder.version == 3


def test_the_ledger_stays_small_and_survives_a_damaged_line(tmp_path):
    ledger = Ledger(path := tmp_path / "s.versions")
    for number in range(1, 5000):
        ledger.note("a b", number)
    ledger.note("ü", 7)
    assert len(path.read_text().splitlines()) < 1100
    path.write_bytes(b"\xff\n" + path.read_bytes() + b"12")
    assert Ledger(path).numbers == {"a b": 4999, "ü": 7}


def test_a_restart_keeps_an_update_or_says_that_it_fell_back(new_daemon, checkpoint):
    files = [checkpoint(name, {"w": torch.full((4,), float(name))}) for name in "12"]
    daemon = new_daemon().configure(f"state_limit = 0\nmodels.net.source = '{files[0]}'").start()
    daemon.client.wait(ready=True)
    daemon.client.load(files[1], "net")

    def after_a_restart():
        daemon.kill().start().client.wait(ready=True)
        with daemon.attach("net") as model:
            return int(model.state_dict()["w"][0]), daemon.client.show("net").fell_back

    assert after_a_restart() == (2, None)
    publish(daemon, 3)
    value, why = after_a_restart()
    assert value == 2 and "net@3 is lost" in why and f"earlier weights: {why}" in daemon.log
    assert (
        'fell_back{device="' in daemon.client.metrics() and why in daemon.ctl("show", "net").stdout
    )
    assert after_a_restart() == (2, why)
    assert publish(daemon, 4).fell_back is None
    shutil.rmtree(f"{daemon.kill().socket}.state")
    assert after_a_restart() == (1, "its record was lost, and with that any update")


def test_the_stored_names_fit_one_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "notify"))
    notifier, stored = notify.Notifier(), []
    monkeypatch.setattr(notifier, "say", lambda *lines, fds=(): stored.append(lines[1][7:]))
    for number in range(5000):
        notifier.store(f"{number:032x}", 0)
    assert 3900 < len(stored) < 5000
    subprocess.run(["true"], env={"LISTEN_FDNAMES": ":".join(stored)}, check=True)
