"""The fault test's model `policy`: what was acknowledged of it, and its unedited followers."""

import contextlib
import os
import time
import traceback
import warnings

import torch

import weighthost
from followers import Twice
from processes import eventually

WORKERS = 2


def serve(file, device, pipe):
    """A program that knows nothing of weighthost. It is busy, or idle until it is asked."""
    net, x = Twice(), torch.ones(1, device=device)
    net.load_state_dict(torch.load(file))
    net.to(device).eval()
    net.encoder.register_forward_hook(lambda *_: time.sleep(0.002))  # For an update to get in.
    is_busy = pipe.recv()
    while True:
        is_asked = pipe.poll(0.02 if is_busy else None) and pipe.recv()
        with torch.no_grad():
            first, second = net(x).tolist()
        assert first == second, f"one call had the weights {first} and {second}"
        if is_asked:
            pipe.send(first)


def under_run(socket, file, device, pipe):
    """As `weightctl run --follow` starts it, but forked, since a round has no time for imports."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    os.environ["WEIGHTHOST_SOCKET"] = socket
    weighthost.install(follow=True)
    try:
        serve(file, device, pipe)
    except BaseException:
        pipe.send(traceback.format_exc())


class Policy:
    """Only a kill of the daemon may lose a version, and only one that was not on disk yet."""

    def __init__(self, daemon, device, nursery, rng):
        self._daemon, self._device, self._nursery, self._rng = daemon, device, nursery, rng
        self._file = daemon.directory / "policy.pt"
        torch.save(Twice(0).state_dict(), self._file)
        self.current = daemon.client.load(self._file).version
        # By version: its weights' value.
        self._marks = {self.current: 0}
        # The version that a rollback must be able to reach.
        self._way_back = None
        self._workers = []
        for _ in range(WORKERS):
            self.add_worker()

    def add_worker(self):
        ours, theirs = self._nursery.Pipe()
        arguments = self._daemon.socket, self._file, self._device, theirs
        (process := self._nursery.Process(target=under_run, args=arguments)).start()
        theirs.close()
        ours.send(self._rng.random() < 0.7)
        self._workers.append((process, ours))

    def end_worker(self):
        process, pipe = self._workers.pop(self._rng.randrange(len(self._workers)))
        self._answer(pipe)  # It may have failed since it was last asked.
        process.kill()
        process.join()
        pipe.close()

    def close(self):
        while self._workers:
            process, pipe = self._workers.pop()
            process.kill()
            process.join()
            pipe.close()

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

        def is_right(process, pipe):
            if self._answer(pipe) == self._marks[self.current]:
                return True
            rows = (each for each in self._daemon.client.ps() if each.pid == process.pid)
            return may_be_behind and any(use.behind for each in rows for use in each.models)

        # A worker needs a moment to find a daemon that has just started.
        for worker in self._workers:
            eventually(lambda worker=worker: is_right(*worker), 10 if may_be_behind else 120)
