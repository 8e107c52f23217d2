"""The service that sleeps. It uses only documented names, so that it runs on a release's code too.

Each line of input is a number to answer for, or `sleep`.
"""

import json
import math
import sys
from collections.abc import Callable, Mapping

import torch

import weighthost

MODEL = "weights"


def total(tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Reads every weight."""
    return torch.stack([each.view(torch.int64).sum() for each in tensors.values()]).sum()


def _prepare(tensors: Mapping[str, torch.Tensor], device: str) -> Callable[[int], int]:
    if device == "cpu":
        return lambda x: int(total(tensors)) ^ x
    given, graph = torch.zeros((), dtype=torch.int64, device=device), torch.cuda.CUDAGraph()
    total(tensors) ^ given
    with torch.cuda.graph(graph):
        answer = total(tensors) ^ given

    def replay(x: int) -> int:
        given.fill_(x)
        graph.replay()
        return int(answer)

    return replay


def main() -> None:
    weighthost.sleep_when_idle(math.inf)
    model = weighthost.attach(MODEL)
    with model.hold():
        answer = _prepare(model.state_dict(), model.device.type)
    print(json.dumps(weighthost.__file__), flush=True)
    for line in sys.stdin:
        if line == "sleep\n":
            weighthost.sleep()
            print("null", flush=True)
        else:
            with model.hold():
                print(answer(int(line)), flush=True)


if __name__ == "__main__":
    main()
