"""Programs that start in unusual ways: under gevent, or from a script that changes PYTHONPATH."""

import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

import weighthost
from processes import eventually, weightctl

CLIENT = Path(weighthost.__file__).parents[1]


@pytest.mark.parametrize(
    ("script", "site"),
    [
        ('PYTHONPATH=src "$0" app.py', "None"),
        ('PYTHONPATH=site:$PYTHONPATH "$0" app.py', "theirs"),
        ('PYTHONPATH=$PYTHONPATH:site "$0" app.py', "theirs"),
        ('"$0" -I app.py', "None"),
    ],
)
def test_a_launcher_does_not_turn_sharing_off(tmp_path, script, site):
    """Here `torch` is empty, and `weighthost.install` only says that it was called."""
    venv.create(tmp_path / "env")
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    for file in (
        "weighthost.pth",
        "_weighthost_start.py",
        "weighthost/_common/_weighthost_imports.py",
    ):
        (packages / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CLIENT / file, packages / file)
    (packages / "torch.py").touch()
    (packages / "weighthost/__init__.py").write_text("def install(**given): print(given['strict'])")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os; os.environ['SITE'] = 'theirs'")
    (tmp_path / "app.py").write_text("import os, torch; print(os.environ.get('SITE'))")
    python = tmp_path / "env/bin/python"
    done = weightctl("run", "--strict", "--", "sh", "-c", script, python, cwd=tmp_path)
    assert (done.stdout.split(), done.stderr) == (["True", site], "")
    assert subprocess.check_output([python, "app.py"], cwd=tmp_path, text=True) == "None\n"


@pytest.mark.parametrize("flags", [(), ("--strict",)])
def test_a_python_without_weighthost_is_named(tmp_path, flags):
    venv.create(tmp_path / "env")
    (tmp_path / "torch.py").touch()
    python = tmp_path / "env/bin/python"
    done = weightctl("run", *flags, "--", python, "-c", "import torch", cwd=tmp_path)
    assert f"{python} cannot import it" in done.stderr and done.returncode == len(flags)


def test_under_gevent_other_greenlets_run_and_leases_are_renewed(daemon, new_worker, checkpoint):
    path = checkpoint("m", {"w": torch.ones(4)})
    daemon.client.load(path, device="cpu")
    worker = new_worker()
    worker("import gevent.monkey; gevent.monkey.patch_all(ssl=False)")
    worker("model = weighthost.attach('m')")
    child = """
        if not (child := os.fork()):
            total = weighthost.attach("m").state_dict()["w"].sum()
            gevent.sleep(0.1)
            os._exit(int(total))
        os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    """
    assert worker(child) == 4
    worker.send("""
        waiter = gevent.spawn(weighthost.attach, "later", timeout=60)
        ticks = 0
        while not waiter.ready():
            gevent.sleep(0.01)
            ticks += 1
        ticks > 1, waiter.get().name
    """)
    daemon.kill().start()
    eventually(lambda: daemon.pids("m") == [worker.pid])
    daemon.client.load(path, "later", device="cpu")
    assert worker.result() == (True, "later")


def test_under_gevent_no_greenlet_runs_within_a_first_call(new_worker):
    """torch's modes are the thread's, so two requests would switch each other's off."""
    worker = new_worker()
    worker("import gevent.monkey; gevent.monkey.patch_all(ssl=False)")
    code = """
        import programs, torch
        weighthost.install(strict=True)
        module, order = programs.net(), []
        def request(number):
            with torch.inference_mode():
                order.append(number)
                module(torch.tensor([1]))
                order.append(number)
        gevent.joinall([gevent.spawn(request, number) for number in range(2)], raise_error=True)
        order, programs.private_share(module)
    """
    assert worker(code) == ([0, 0, 1, 1], 0)


def test_under_gevent_an_update_waits_for_another_greenlet_s_call(new_worker):
    worker = new_worker()
    worker("import gevent.monkey; gevent.monkey.patch_all(ssl=False)")
    code = """
        from weighthost._common.read_write_lock import Entry, ReadWriteLock
        lock, may_end = ReadWriteLock(), gevent.event.Event()
        def call():
            lock.enter(entry := Entry())
            entry.frame = id(sys._getframe())
            may_end.wait()
            return lock.entered
        caller = gevent.spawn(call)
        gevent.sleep(0)
        during = lock.exclusively(list, 0)
        may_end.set()
        during, caller.get(), lock.exclusively(list, 0)
    """
    assert worker(code) == (False, True, True)
