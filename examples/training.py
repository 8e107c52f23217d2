"""A training loop that publishes its weights, and workers that follow it without stopping.

In this folder, with a daemon running:

    python training.py work --until 10 &
    python training.py train

A worker prints each version that it serves, with a loss that matches the trainer's. It always
takes the newest version, so it may skip some. Numbers go on counting even after an unload, so a
second run needs `--until 20`.
"""

import argparse
import time

import torch
from torch import nn

import weighthost

NAME = "sine"


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(1, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)
    )


def loss_at(net: nn.Module, points: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(net(points), points.sin())


@torch.no_grad()
def validate(net: nn.Module, device: torch.device) -> float:
    return loss_at(net, torch.linspace(-3, 3, 128, device=device).unsqueeze(1)).item()


def train(device: torch.device, rounds: int, steps: int) -> None:
    net = network().to(device)
    optimizer = torch.optim.Adam(net.parameters(), lr=3e-4)
    for _ in range(rounds):
        for _ in range(steps):
            optimizer.zero_grad()
            loss_at(net, torch.rand(64, 1, device=device) * 6 - 3).backward()
            optimizer.step()
        # This makes a copy, so the training goes on at once, and may end before the workers do.
        version = weighthost.publish(NAME, net).version
        print(f"published version {version}: loss {validate(net, device):.6g}", flush=True)


def work(last: int | None) -> None:
    model = weighthost.attach(NAME, follow=True, timeout=600)
    with weighthost.empty_parameters():
        net = network()
    model.bind(net).eval()

    seen = 0
    while last is None or seen < last:
        # One call sees one version by itself. The block makes `model.version` that one too.
        with model.hold():
            version, loss = model.version, validate(net, model.device)
        if version != seen:
            seen = version
            print(f"serving version {version}: loss {loss:.6g}", flush=True)
        time.sleep(0.01)  # A server would wait for its next request here.


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a model while other processes run it.")
    roles = parser.add_subparsers(dest="role", required=True)
    trainer = roles.add_parser("train", help="train, and publish after each round")
    trainer.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    trainer.add_argument("--rounds", type=int, default=10)
    trainer.add_argument("--steps", type=int, default=200, help="in each round")
    worker = roles.add_parser("work", help="run the newest version, over and over")
    worker.add_argument("--until", type=int, metavar="VERSION", help="stop at this version")
    arguments = parser.parse_args()

    if arguments.role == "train":
        train(torch.device(arguments.device), arguments.rounds, arguments.steps)
    else:
        work(arguments.until)


if __name__ == "__main__":
    main()
