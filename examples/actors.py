"""Ray actors that share one copy of the weights per node.

In this folder, with a daemon running:

    pip install ray
    python compile_model.py model.pt2
    python actors.py model.pt2 --actors 4

With a package for CUDA, `--gpus 0.25` puts the four on one GPU. On a cluster, every node needs a
daemon, and the package at the same path. A node's first actor loads the package, so it needs the
right to load. For another socket than the default, start Ray with WEIGHTHOST_SOCKET.
"""

import argparse
import os
import socket

import ray
import torch
from ray.actor import ActorProxy

import weighthost


class Predictor:
    def __init__(self, package: str) -> None:
        # Each node has its own daemon. The node's first actor has it load the file, and the
        # others attach to that copy. A model cannot be pickled, so the actor gets the path.
        self.model = weighthost.load_package(package, timeout=30)

    @ray.method
    def predict(self, batch: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.model(batch.to(self.model.device))
        return outputs.cpu()

    @ray.method
    def describe(self) -> str:
        hosted = weighthost.Client().show(self.model.name)
        return (
            f"pid {os.getpid()} on {socket.gethostname()}: "
            f"{len(hosted.clients)} clients share {hosted.bytes} bytes on {self.model.device}"
        )


def start(package: str, count: int, gpus: float = 0) -> list[ActorProxy[Predictor]]:
    """Start `count` actors. With a fraction for `gpus`, Ray puts several on one GPU."""
    # Without num_cpus=0 Ray reserves a core for each, and actors beyond the last core never start.
    actor = ray.remote(Predictor).options(num_cpus=0, num_gpus=gpus)
    return [actor.remote(os.path.abspath(package)) for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a model in several Ray actors.")
    parser.add_argument("package", help="a .pt2 file, at the same path on every node")
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--gpus", type=float, default=0, help="each actor's share of a GPU")
    arguments = parser.parse_args()

    ray.init()
    actors = start(arguments.package, arguments.actors, arguments.gpus)
    outputs = ray.get([actor.predict.remote(torch.ones(4, 64)) for actor in actors])
    for actor, output in zip(actors, outputs, strict=True):
        print(f"{ray.get(actor.describe.remote())}; the output sums to {output.sum():.4f}")


if __name__ == "__main__":
    main()
