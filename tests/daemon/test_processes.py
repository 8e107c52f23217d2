"""`weightctl ps`: every process that uses weighthost, sharing or not."""

import json
import os
import subprocess
import sys

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from processes import eventually
from weighthost._protocol import MAX_REQUEST_BYTES, messages
from weighthost._protocol.reports import (
    DaemonStatus,
    ModelUse,
    ProcessInfo,
    Unshared,
    within_limits,
)
from weighthostd.common.metrics import MAX_LABELS, Metrics

REGISTER = """
    from weighthost._protocol.reports import Unshared
    from weighthost._rpc import presence
    from weighthost._rpc.contact import Contact
    presence.register(Contact(label="fraud"))
"""


def seen(daemon):
    return {each.pid: each for each in daemon.client.ps()}


def test_a_process_shows_with_its_leases_and_reports(daemon, new_worker, checkpoint):
    daemon.client.load(checkpoint("net.safetensors", {"w": torch.ones(1024)}), device="cpu")
    worker = new_worker()
    pid = worker("os.getpid()")
    worker(REGISTER)
    worker("model = weighthost.attach('net')")
    worker("presence.report(1, 'Head', [Unshared('no\\nroom', 2048, ())])")
    worker("presence.report(2, 'net', behind='it was frozen')")
    eventually(lambda: pid in seen(daemon) and len(seen(daemon)[pid].reasons) == 2)

    (found,) = json.loads(daemon.ctl("ps", "--json").stdout)
    assert (found["pid"], found["label"], found["uid"]) == (pid, "fraud", os.getuid())
    assert (found["shared_bytes"], found["private_bytes"]) == (4096, 2048)
    assert found["reasons"] == [
        "net is behind: it was frozen",
        "2.0 KiB of Head is private: no\\nroom",
    ]
    assert "net@1" in daemon.ctl("ps").stdout.splitlines()[1]
    assert "is behind: it was frozen" in daemon.client.show("net").cut_off[0]
    assert f"fraud (pid {pid}," in daemon.ctl("status").stdout
    metrics = daemon.client.metrics()
    assert 'weighthost_process_private_bytes{label="fraud"} 2048.0' in metrics
    assert 'weighthost_processes_behind{label="fraud"} 1.0' in metrics

    before = worker("presence.chances")
    worker("model.close()")
    eventually(lambda: worker("presence.chances") > before)
    worker("presence.report(1, 'Head'); presence.report(2, 'net')")
    eventually(lambda: seen(daemon)[pid].models == ())
    worker.close()
    eventually(lambda: not seen(daemon))


def test_a_process_registers_with_each_daemon_that_comes(new_daemon, new_worker):
    late = new_daemon()
    worker = new_worker(late.socket)
    pid = worker("os.getpid()")
    worker(REGISTER)
    worker("calls = []; presence.on_chance(lambda: calls.append(presence.chances))")
    for count in (1, 2):
        late.start()
        eventually(lambda: pid in seen(late))
        eventually(lambda count=count: worker("len(calls)") == count)
        late.stop()


def test_a_parent_registers_without_a_thread_and_a_child_for_itself(daemon, new_worker):
    worker = new_worker()
    worker("threads = len(os.listdir('/proc/self/task'))")
    worker(REGISTER.replace('"fraud")', '"fraud"), "warm parent", background=False'))
    assert worker("len(os.listdir('/proc/self/task')) - threads") == 0
    child = worker("""
        theirs, ours = os.pipe()
        child = os.fork()
        if not child:
            os.close(ours)
            presence.register(Contact(label="child"))
            os.read(theirs, 1)
            os._exit(0)
        child
    """)
    eventually(lambda: len(seen(daemon)) == 2)
    roles = {pid: each.role for pid, each in seen(daemon).items()}
    assert roles == {worker("os.getpid()"): "warm parent", child: None}
    worker("os.close(ours); os.waitpid(child, 0)")
    eventually(lambda: len(seen(daemon)) == 1)


def test_any_report_fits_a_frame_and_keeps_its_bytes():
    long = "\N{SNOWMAN}" * 2000
    parts = tuple(Unshared(f"{at}{long}", 10, (long,) * 30) for at in range(20))
    uses = within_limits([ModelUse(name=long, unshared=parts, behind=long)] * 40)
    present = messages.Present(messages.Process(bytes(8), 1), long[:200], "", uses)
    assert len(messages.FRAME.pack(present)) <= MAX_REQUEST_BYTES
    assert sum(part.bytes for use in uses for part in use.unshared) == 40 * 20 * 10


def test_sessions_are_joined_where_the_daemon_cannot_see_the_process(new_daemon, checkpoint):
    unshare = ["unshare", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs the right to make a PID namespace")
    hidden = new_daemon()
    command = [*unshare, sys.executable, "-m", "weighthostd", "--socket", hidden.socket]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            hidden.client.wait()
            hidden.client.load(checkpoint("net", {"w": torch.ones(4)}), device="cpu")
            with hidden.attach("net"), hidden.attach("net"):
                (found,) = hidden.client.ps()
                assert (found.pid, found.own_pid, len(found.models)) == (None, os.getpid(), 2)
        finally:
            process.kill()


def test_absurd_figures_from_a_client_break_no_answer(daemon, checkpoint):
    daemon.client.load(checkpoint("net", {"w": torch.ones(4)}), device="cpu")
    with daemon.attach("net") as model:
        parts = (Unshared("huge", 2**64 - 1, ()),) * 3
        model._attached.lease.notify(messages.Usage(0, parts))
        eventually(lambda: daemon.client.ps()[0].private_bytes == 3 << 40)
        assert daemon.client.show("net").private_bytes == 3 << 40


def test_labels_beyond_the_limit_are_summed():
    running = [ProcessInfo(pid=n, uid=0, user="", label=f'"{n}') for n in range(MAX_LABELS + 7)]
    status = DaemonStatus(
        **dict.fromkeys(["version", "socket", "device"], ""),
        **dict.fromkeys(["pid", "uptime_seconds", "models", "clients"], 0),
        **dict.fromkeys(["resident_bytes", "saved_bytes"], 0),
    )
    families = text_string_to_metric_families(Metrics().text(status, [], running))
    (counts,) = [each.samples for each in families if each.name == "weighthost_processes"]
    assert len(counts) == MAX_LABELS + 1
    assert (counts[-1].labels, counts[-1].value) == ({"label": "other"}, 7)
