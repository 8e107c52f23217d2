"""The demo's steps that need torch, each a process of its own."""

import hashlib
import json
import os
import shutil
import sys
import time
from typing import Any

import click
import torch

import weighthost
from weighthost._common import torch_private

# The widths of the reference model's layers: 1,824 MiB of weights on a GPU, 114 on the CPU.
WIDTHS = {"cuda": (16384, 16384, 12800), "cpu": (4096, 4096, 3200)}


def example(device: str) -> torch.Tensor:
    return torch.linspace(-1, 1, 4 * WIDTHS[device][0]).reshape(4, -1).to(device)


@click.group()
def main() -> None:
    """The steps of `weightctl demo`."""


@main.command("compile")
@click.argument("path")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
def compile_(path: str, device: str) -> None:
    """Compile the reference model to PATH, with default settings."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device == "cuda" and not torch.cuda.is_available():
        raise click.ClickException("torch finds no GPU; run `weightctl doctor`")
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        raise click.ClickException(f"{compiler} was not found; install a C++ compiler, or set CXX")
    first, second, third = WIDTHS[device]
    torch.manual_seed(0)
    with torch.device(device):
        layers = torch.nn.Linear(first, second), torch.nn.ReLU(), torch.nn.Linear(second, third)
    with torch.no_grad():
        exported = torch.export.export(torch.nn.Sequential(*layers).eval(), (example(device),))
        torch._inductor.aoti_compile_and_package(exported, package_path=path)
    click.echo(f"Compiled for {device}")


@main.command()
@click.argument("model")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), required=True)
@click.option("--stock", is_flag=True, help="MODEL is a file, for PyTorch's own loader.")
def worker(model: str, device: str, stock: bool) -> None:
    """Start, attach MODEL and run it once, and exit. Each step waits for a line of input."""
    x = example(device)
    sys.stdin.readline()
    click.echo("{}")
    sys.stdin.readline()
    began = time.perf_counter()
    runner: Any
    if stock:
        # Without the seconds that aoti_load_package adds by importing the compiler.
        runner = torch_private.aoti().AOTIModelPackageLoader(model, "model", False, 1, -1)
    else:
        runner = weighthost.attach(model)
    seconds = time.perf_counter() - began
    output = runner.run([x])[0] if stock else runner(x)
    digest = hashlib.sha256(str(output.tolist()).encode())
    click.echo(json.dumps({"seconds": seconds, "output": digest.hexdigest()}))
    sys.stdin.readline()


if __name__ == "__main__":
    main(prog_name="python -m weighthost.demo")
