"""The fault test's model `policy`: what was acknowledged of it, and its unedited followers."""

import collections
import contextlib
import functools
import multiprocessing
import subprocess
import sys
from multiprocessing.reduction import send_handle

import psutil
import torch

import unedited_server
import weighthost
from processes import eventually
from unedited_server import Twice

WORKERS = 2


class Policy:
    """Only a kill of the daemon may lose a version, and only one that was not on disk yet."""

    def __init__(self, daemon, device, rng):
        self._daemon, self._device, self._rng = daemon, device, rng
        torch.save(Twice(0).state_dict(), file := daemon.directory / "policy.pt")
        self.current = daemon.client.load(file).version
        # How often a check has found a worker "current", or "behind".
        self.found = collections.Counter()
        # By version: its weights' value.
        self._marks = {self.current: 0}
        # The version that a rollback must be able to reach.
        self._way_back = None
        self._workers = []
        run = [sys.executable, "-m", "weighthost._cli", "run", "--follow"]
        run += ["--socket", daemon.socket]
        program = [sys.executable, "-W", "ignore", unedited_server.__file__, file, device]
        self._requests, theirs = multiprocessing.Pipe()
        with theirs:
            self._server = subprocess.Popen([*run, "--", *program], stdin=theirs.fileno())
        for _ in range(WORKERS):
            self.add_worker()

    def add_worker(self):
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            send_handle(self._requests, theirs.fileno(), self._server.pid)
        ours.send(self._rng.random() < 0.7)
        assert ours.poll(120), "the server starts no worker"
        self._workers.append((psutil.Process(ours.recv()), ours))

    def end_worker(self):
        process, pipe = self._workers.pop(self._rng.randrange(len(self._workers)))
        try:
            self._answer(pipe)  # It may have failed since it was last asked.
        finally:
            _end(process, pipe)

    def close(self):
        while self._workers:
            _end(*self._workers.pop())
        self._server.kill()
        self._server.wait()
        self._requests.close()

    def change(self):
        """Publish or roll back. Returns which was done, or None if the budget was full."""
        try:
            if self._way_back and self._rng.random() < 0.4:
                assert self._daemon.client.rollback("policy").version == self._way_back
                self.current, self._way_back = self._way_back, None
                return "rollbacks"
            self._publish()
            return "publishes"
        except weighthost.OutOfMemoryError:
            return None

    def _publish(self):
        mark = len(self._marks)
        # A publish under a full budget takes the memory of a version that is not on disk yet.
        self._way_back = None
        weights = Twice(mark).to(self._device)
        version = weighthost.publish("policy", weights, socket=self._daemon.socket).version
        assert version not in self._marks
        self._marks[version], self._way_back, self.current = mark, self.current, version

    @contextlib.contextmanager
    def through_a_kill(self):
        is_safe = self._daemon.client.show("policy").on_disk is not False
        self._way_back = None
        yield
        if not is_safe and self._settled().state == "lost":
            self.current = None
            eventually(self.change, 120)

    def _settled(self):
        def shown():
            model = self._daemon.client.show("policy")
            return model.state != "recovering" and model

        return eventually(shown, 60)

    def _answer(self, pipe):
        with contextlib.suppress(BrokenPipeError):
            pipe.send(True)
        assert pipe.poll(120), "a worker's call hangs"
        answer = pipe.recv()
        assert answer in self._marks.values(), answer
        return answer

    def check(self, *, may_be_behind=True):
        """Nothing is missing, and each worker is on the current version or shows as behind."""
        model = self._settled()
        assert (model.version, model.state != "lost") == (self.current, True), model
        with contextlib.suppress(weighthost.OutOfMemoryError), self._daemon.attach("policy") as new:
            assert {each.item() for each in new.state_dict().values()} == {self._mark}

        def standing(process, pipe):
            rows = [each for each in self._daemon.client.ps() if each.pid == process.pid]
            uses = [use for each in rows for use in each.models if use.name == "policy"]
            if self._answer(pipe) == self._mark:
                return "current"
            is_behind = any(use.behind for use in uses)
            assert is_behind or not uses, f"a worker gave an old answer, and shows as {rows}"
            return is_behind and may_be_behind and "behind"

        # A worker needs a moment to find a daemon that has just started. `ps` lacks it until then.
        for worker in self._workers:
            seconds = 10 if may_be_behind else 120
            self.found[eventually(functools.partial(standing, *worker), seconds)] += 1

    @property
    def _mark(self):
        return self._marks[self.current]


def _end(process, pipe):
    with pipe, contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
        process.wait(60)
