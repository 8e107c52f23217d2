"""The steps that `benchmarks.versus` times. They use only documented names, so any release fits.

As a program, this reads a step from each line, runs it in a forked child, and prints its seconds,
or null if it has failed.
"""

import importlib
import json
import multiprocessing
import os
import signal
import statistics
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.checkpoints import Checkpoint

_CALLS = 500
_FURTHER_ATTACHES = 9
# For the daemon to free memory or take digests, which no later sample should pay for.
_REST_SECONDS = 0.5
_BETWEEN_USES_SECONDS = 0.001
_UPDATES = 5
# A step that hangs is ended, and counts as failed.
_MOST_STEP_SECONDS = 45

Samples = dict[str, list[float]]


class Steps:
    def __init__(self, device: str) -> None:
        self._weighthost: Any = importlib.import_module("weighthost")
        self._device, self._client = device, self._weighthost.Client()

    def _finish(self) -> float:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def wait(self) -> Samples:
        self._client.wait()
        return {}

    def host(self, path: str, name: str) -> Samples:
        self._client.load(path, name)
        self._client.history(name)  # Waits for the digests.
        return {}

    def unload(self, name: str) -> Samples:
        self._client.unload(name, force=True)
        time.sleep(_REST_SECONDS)
        return {}

    def load(self, path: str) -> Samples:
        began = time.perf_counter()
        self._client.load(path, "loaded")
        return {"load": [time.perf_counter() - began]} | self.unload("loaded")

    def attach_and_call(self, name: str) -> Samples:
        x = importlib.import_module("weighthost.demo.__main__").example(self._device)
        attaches = []
        for _ in range(1 + _FURTHER_ATTACHES):
            model = None
            began = self._finish()
            model = self._weighthost.attach(name)
            attaches.append(time.perf_counter() - began)
        assert model is not None
        model(x)
        calls = _CALLS if self._device == "cuda" else _CALLS // 50
        began = self._finish()
        for _ in range(calls):
            model(x)
        return {
            "first attach": attaches[:1],
            "later attach": [statistics.median(attaches[1:])],
            "call": [(self._finish() - began) / calls],
        }

    def switch(self, *names: str) -> Samples:
        """The later switches. A process's first `state_dict` has work of its own."""
        waits = []
        for name in names * 2:
            assert self._client.show(name).state == "parked", f"{name} is not parked"
            began = self._finish()
            with self._weighthost.attach(name) as model:
                model.state_dict()
                waits.append(self._finish() - began)
            time.sleep(_REST_SECONDS / 2)
        return {"switch": waits[1:]}

    def update(self, size: int) -> Samples:
        """Publish versions, with every byte changed, while another process follows."""
        versions = [Checkpoint.of(size, seed=seed) for seed in range(1 + _UPDATES)]
        context = multiprocessing.get_context("fork")  # CUDA has not started yet.
        ours, theirs = context.Pipe()
        follower = context.Process(target=self._follow, args=(versions[1:], theirs, ours))
        follower.start()
        theirs.close()
        publishes, pauses = [], []
        with ours:
            self._weighthost.publish("updated", versions[0].tensors(self._device))
            ours.send("published")
            for version in versions[1:]:
                tensors = version.tensors(self._device)
                self._finish()
                time.sleep(_REST_SECONDS / 2)
                ours.send("begin")
                ours.recv()
                began = time.perf_counter()
                self._weighthost.publish("updated", tensors)
                publishes.append(time.perf_counter() - began)
                pauses.append(ours.recv())
                del tensors
        follower.join()
        return {"publish": publishes, "update's pause": pauses} | self.unload("updated")

    def _follow(self, versions: list[Checkpoint], pipe: Connection, other_end: Connection) -> None:
        """Use a bound module until it has each version in turn. Sends the longest use's time."""
        other_end.close()
        signal.alarm(_MOST_STEP_SECONDS)
        self._finish()
        awaited = versions[0]
        module = torch.nn.ModuleDict({"layers": torch.nn.ModuleDict()})
        columns = awaited.tensor_bytes // awaited.rows // torch.bfloat16.itemsize
        for name in awaited.names:
            layer = torch.nn.Embedding(awaited.rows, columns, dtype=torch.bfloat16, device="meta")
            module["layers"].add_module(name.split(".")[1], layer)
        pipe.recv()
        model = self._weighthost.attach("updated", follow=True)
        model.bind(module)

        def use() -> float:
            began = time.perf_counter()
            with model.hold():
                next(module.parameters())[0, 0].item()
            return time.perf_counter() - began

        for awaited in versions:
            use()
            pipe.recv()
            first, longest = model.version, 0.0
            pipe.send("begun")
            while model.version == first and not pipe.poll(_BETWEEN_USES_SECONDS):
                longest = max(longest, use())
            awaited.check(dict(module.named_parameters()), self._device)
            pipe.send(longest)


def main(device: str) -> None:
    for line in sys.stdin:
        if child := os.fork():
            if os.waitpid(child, 0)[1]:
                print("null", flush=True)
            continue
        try:
            signal.alarm(_MOST_STEP_SECONDS)
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(Steps(device), name)(*arguments)), flush=True)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
