"""The steps that `benchmarks.versus` times. They use only documented names, so any release fits.

As a program, this reads a step from each line, runs it in a forked child, and prints its seconds.
"""

import importlib
import json
import os
import statistics
import sys
import time
import traceback
from typing import Any

import torch

_CALLS = 500
_FURTHER_ATTACHES = 9
# For the daemon to free memory or take digests, which no later sample should pay for.
_REST_SECONDS = 0.5


class Steps:
    def __init__(self, device: str) -> None:
        self._weighthost: Any = importlib.import_module("weighthost")
        self._device, self._client = device, self._weighthost.Client()

    def _finish(self) -> float:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def host(self, path: str, name: str) -> dict[str, float]:
        self._client.wait()
        self._client.load(path, name)
        self._client.history(name)  # Waits for the digests.
        return {}

    def unload(self, name: str) -> dict[str, float]:
        self._client.unload(name, force=True)
        time.sleep(_REST_SECONDS)
        return {}

    def load(self, path: str) -> dict[str, float]:
        began = time.perf_counter()
        self._client.load(path, "loaded")
        return {"load": time.perf_counter() - began} | self.unload("loaded")

    def attach_and_call(self, name: str) -> dict[str, float]:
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
            "first attach": attaches[0],
            "later attach": statistics.median(attaches[1:]),
            "call": (self._finish() - began) / calls,
        }

    def switch(self, *names: str) -> dict[str, float]:
        waits = []
        for name in names:
            assert self._client.show(name).state == "parked", f"{name} is not parked"
            began = self._finish()
            with self._weighthost.attach(name) as model:
                model.state_dict()
                waits.append(self._finish() - began)
            time.sleep(_REST_SECONDS / 2)
        return {"switch": statistics.mean(waits)}


def main(device: str) -> None:
    for line in sys.stdin:
        if child := os.fork():
            if os.waitpid(child, 0)[1]:
                sys.exit(1)
            continue
        try:
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(Steps(device), name)(*arguments)), flush=True)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
